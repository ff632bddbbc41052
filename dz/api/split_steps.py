"""The methods of `Pipeline` that divide the rows into splits."""

from collections.abc import Mapping
from typing import Any, Self

from dz.api.chain import Chain, own_copy
from dz.steps.random_splits import KFold, Split
from dz.steps.splits import SplitAt, SplitBy


class SplitSteps(Chain):
    """Each method returns a new pipeline."""

    def split(
        self, fractions: Mapping[str, float], *, by: str | None = None, seed: int = 0, stratify: str | None = None
    ) -> Self:
        """Divide the rows into splits, by a hash that is the same in every run.

        Parameters
        ----------
        fractions
            Each split's share. They add up to 1.
        by
            A column whose rows with one value stay together. By default each row is hashed by its place in its file.
        seed
            Another gives another division.
        stratify
            A column of classes, each of which is divided in those shares, to within one row. Missing values are one
            class. It does not go with `by`.

        Examples
        --------
        >>> rows = dz.from_numpy({"user": np.arange(1000) % 100})
        >>> store = rows.split({"train": 0.8, "val": 0.2}, by="user").write("users.zarr")
        >>> set(store["train"][:]["user"]) & set(store["val"][:]["user"])
        set()
        >>> rows = dz.from_numpy({"fraud": np.arange(1000) < 10})
        >>> store = rows.split({"train": 0.8, "val": 0.2}, stratify="fraud").write("fraud.zarr")
        >>> np.bincount(store["val"][:]["fraud"]).tolist()
        [198, 2]
        """
        return self._then(Split(own_copy(fractions), by, seed, stratify))

    def kfold(self, folds: int, fold: int, *, by: str | None = None, seed: int = 0) -> Self:
        """Hash the rows into folds, and make one of them `val` and the others `train`.

        Parameters
        ----------
        folds
            How many there are. Their sizes are equal on average.
        fold
            The one that becomes `val`, from 0. Over all of them, every row is in `val` once.
        by, seed
            As for `split`.

        Examples
        --------
        >>> rows = dz.from_numpy({"x": np.arange(100)})
        >>> stores = [rows.kfold(3, fold).write(f"fold{fold}.zarr") for fold in range(3)]
        >>> sum(len(store["val"]) for store in stores)
        100
        """
        return self._then(KFold(folds, fold, by, seed))

    def split_at(self, column: str, starts: Mapping[str, Any]) -> Self:
        """Divide the rows into splits at times or numbers. Rows before the first start are `train`.

        Parameters
        ----------
        column
            The column of times or numbers.
        starts
            The first value of each later split. Naive times are UTC.

        Examples
        --------
        >>> store = dz.from_numpy({"year": [2023, 2024, 2025]}).split_at("year", {"val": 2025}).write("years.zarr")
        >>> store["val"][:]
        {'year': array([2025])}
        """
        return self._then(SplitAt(column, own_copy(starts)))

    def split_by(self, column: str) -> Self:
        """Keep splits that the data already has, such as a publisher's `train.csv` and `test.csv`.

        Parameters
        ----------
        column
            Its text names each row's split, and it is dropped. `dz.read_csv("{split}.csv")` gives such a column.

        Examples
        --------
        >>> rows = dz.from_numpy({"x": [1, 2, 3], "part": ["test", "train", "train"]})
        >>> {name: dataset[:] for name, dataset in rows.split_by("part").write("parts.zarr").items()}
        {'train': {'x': array([2, 3])}, 'test': {'x': array([1])}}
        """
        return self._then(SplitBy(column))
