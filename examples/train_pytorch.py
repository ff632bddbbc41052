"""Train a PyTorch classifier from a store with fields x and y, from a CSV, or from a CSV that it makes."""

import os
import time

import inputs
import torch

import dz


def store_for(arguments):
    path = arguments.path.rstrip("/")
    if path.endswith(".zarr") or os.path.exists(f"{path}/zarr.json"):
        return dz.open(path)
    mode = "create"  # Which returns at once if the store is there already.
    if not (os.path.isfile(path) or path.endswith(".csv")):
        path, mode = f"{inputs.folder(arguments, 'table')}/data.csv", "overwrite"
        inputs.write_table(path, arguments.size)
    return (
        dz.read_csv(path)
        .target(arguments.target)
        .split({"train": 0.9, "val": 0.1})
        .impute(dz.numeric())
        .standardize(dz.numeric())
        .one_hot(dz.categorical())
        .encode(arguments.target)
        .select(x=dz.features(), y=arguments.target)
        .write(f"{os.path.splitext(path)[0]}.zarr", mode)
    )


def main():
    parser = inputs.parser(__doc__, "20MB", "a store; a CSV, whose store goes beside it; or a folder to make both in")
    parser.add_argument("--target", default="label", help="the CSV's column of classes")
    arguments = parser.parse_args()
    store = store_for(arguments)
    print(store)

    torch.manual_seed(0)
    torch.set_num_threads(1)  # Enough for so small a model, and it leaves the other cores to the loader.
    device = "cuda" if torch.cuda.is_available() else "cpu"
    classes = 1 + max(int(batch["y"].max()) for batch in store["train"].loader(1 << 16, fields="y"))
    layers = torch.nn.Linear(*store.fields["x"].shape, 16), torch.nn.ReLU(), torch.nn.Linear(16, classes)
    model = torch.nn.Sequential(*layers).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    loader = store["train"].loader(1024, shuffle=True)
    judged, name = (store["val"], "validation") if "val" in store else (store["train"], "training")
    for epoch in range(1, arguments.epochs + 1):
        start, waited = time.perf_counter(), loader.stats.wait_seconds
        for x, y in loader.torch("x", "y", device=device):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y.long()).backward()
            optimizer.step()
        spent = (
            f"{time.perf_counter() - start:.1f} s, {loader.stats.wait_seconds - waited:.1f} s of it waiting for data"
        )
        with torch.no_grad():
            batches = judged.loader(1024).torch("x", "y", device=device)
            right = sum(int((model(x).argmax(1) == y).sum()) for x, y in batches)
        print(f"epoch {epoch}: {name} accuracy {right / len(judged):.3f} ({spent})")


if __name__ == "__main__":
    main()
