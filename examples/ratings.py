"""Predict ratings from a table of them joined to a table of films, with target encoding, over five folds."""

import inputs
import numpy as np
import pyarrow as pa
import pyarrow.csv

import dz

FOLDS = 5
ROW_BYTES = 15
GENRES = np.array(["action", "comedy", "crime", "documentary", "drama", "horror", "romance", "western"])


def write_tables(folder, size):
    """A rating is its user's habit, plus its film's quality, genres and age, plus noise."""
    rng, counts = np.random.default_rng(0), inputs.blocks(size, ROW_BYTES)
    users, films = max(10, sum(counts) // 100), min(50_000, max(10, sum(counts) // 40))
    has_genre, years = rng.random((films, len(GENRES))) < 0.25, rng.integers(1950, 2026, films)
    habits = rng.normal(0, 0.6, users)
    appeal = rng.normal(0, 0.4, films) + has_genre @ rng.normal(0, 0.4, len(GENRES)) + (years - 1990) / 100
    table = {"film": np.arange(films), "year": years, "genres": ["|".join(GENRES[row]) for row in has_genre]}
    pyarrow.csv.write_csv(pa.table(table), f"{folder}/films.csv")
    with open(f"{folder}/ratings.csv", "wb") as file:
        for rows in counts:
            user, film = rng.integers(users, size=rows), rng.integers(films, size=rows)
            stars = (3 + habits[user] + appeal[film] + rng.normal(0, 0.25, rows)).round(1)
            options = pyarrow.csv.WriteOptions(include_header=not file.tell())
            pyarrow.csv.write_csv(pa.table({"user": user, "film": film, "stars": stars}), file, options)


def build(folder, fold):
    """Each fold has a store of its own, since its steps must be fitted without its validation rows."""
    return (
        dz.read_csv(f"{folder}/ratings.csv")
        .target("stars")
        .join(dz.read_csv(f"{folder}/films.csv"), on="film")
        .kfold(FOLDS, fold)
        .target_encode(["user", "film"], "stars", smoothing=5)
        .drop(["user", "film"])
        .standardize(dz.numeric())
        .multi_hot("genres", separator="|")
        .select(x=dz.features(), y="stars")
        .write(f"{folder}/fold{fold}.zarr", "overwrite")
    )


def with_intercept(x):
    return np.column_stack([x, np.ones(len(x))])


def fit_least_squares(dataset):
    products = moments = 0
    for batch in dataset.loader(1 << 16):
        x = with_intercept(batch["x"])
        products, moments = products + x.T @ x, moments + x.T @ batch["y"]
    return np.linalg.lstsq(products, moments, rcond=None)[0]


def r_squared(dataset, weights):
    squared_error = total = squares = 0
    for batch in dataset.loader(1 << 16):
        squared_error += np.square(with_intercept(batch["x"]) @ weights - batch["y"]).sum()
        total, squares = total + batch["y"].sum(), squares + np.square(batch["y"]).sum()
    return 1 - squared_error / (squares - total**2 / len(dataset))


def main():
    arguments = inputs.parser(__doc__, "5MB").parse_args()
    folder = inputs.folder(arguments, "ratings")
    write_tables(folder, arguments.size)
    scores = []
    for fold in range(FOLDS):
        store = build(folder, fold)
        weights = fit_least_squares(store["train"])
        scores.append(r_squared(store["val"], weights))
        print(f"fold {fold}: validation R2 {scores[-1]:.3f} on {len(store['val']):,} ratings")
    print(f"mean: validation R2 {np.mean(scores):.3f}")

    # The store holds the table of films and the encodings, so two ids are all that serving needs.
    x = store.preprocessor()({"user": 1, "film": 2})["x"]
    print(f"user 1 would give film 2 {(with_intercept(x) @ weights)[0]:.1f} stars")


if __name__ == "__main__":
    main()
