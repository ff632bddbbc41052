"""Train embedding tables on a click log that it makes, and then serve one request."""

import pickle

import inputs
import numpy as np
import pyarrow as pa
import pyarrow.csv
import torch

import dz

ID_RANGES = {"user": 1_000_000, "item": 2000, "site": 30}
ROW_BYTES = 32
WIDTH = 8


def write_clicks(path, size):
    """Ids whose frequency falls as 1/rank, a count with gaps, and a click that depends on the item, site and count."""
    rng = np.random.default_rng(0)
    appeal = {name: rng.normal(0, 3, ID_RANGES[name] + 1) for name in ("item", "site")}
    with open(path, "wb") as file:
        for block, rows in enumerate(inputs.blocks(size, ROW_BYTES)):
            ranks = {name: np.power(most + 1.0, rng.random(rows)).astype(int) for name, most in ID_RANGES.items()}
            visits = rng.lognormal(1, 1.5, rows).astype(int)
            score = sum(appeal[name][ranks[name]] for name in appeal) + np.log1p(visits) + rng.logistic(size=rows)
            columns = {name: np.char.mod("%08x", rank * 2654435761 % 2**32) for name, rank in ranks.items()}
            columns["visits"] = pa.array(visits, mask=rng.random(rows) < 0.2)
            columns["clicked"] = (score > np.median(score)).astype(int)
            options = pyarrow.csv.WriteOptions(include_header=block == 0, quoting_style="none")
            pyarrow.csv.write_csv(pa.table(columns), file, options)


class ClickModel(torch.nn.Module):
    def __init__(self, dense_width, cardinalities):
        super().__init__()
        self.tables = torch.nn.ModuleList(torch.nn.Embedding(size, WIDTH) for size in cardinalities)
        for table in self.tables:
            torch.nn.init.normal_(table.weight, std=0.01)
        joined_width = dense_width + WIDTH * len(cardinalities)
        self.top = torch.nn.Sequential(torch.nn.Linear(joined_width, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))

    def forward(self, dense, ids):
        vectors = [table(codes) for table, codes in zip(self.tables, ids.T, strict=True)]
        return self.top(torch.cat([dense, *vectors], 1))[:, 0]


def main():
    arguments = inputs.parser(__doc__, "20MB").parse_args()
    folder = inputs.folder(arguments, "clicks")
    write_clicks(f"{folder}/clicks.csv", arguments.size)
    store = (
        dz.read_csv(f"{folder}/clicks.csv")
        .target("clicked")
        .split({"train": 0.9, "val": 0.1})
        .impute("visits", "constant", value=0)
        .log1p("visits")
        .standardize("visits")
        .cross(["item", "site"], 4096)
        .encode(list(ID_RANGES), min_count=5)
        .select(dense=["visits"], ids=dz.stack(dz.codes()), y="clicked")
        .write(f"{folder}/clicks.zarr", "overwrite")
    )
    ids = store.fields["ids"]
    print("embedding tables:", dict(zip(ids.names, ids.cardinalities, strict=True)))

    torch.manual_seed(0)
    torch.set_num_threads(1)  # Enough for so small a model, and it leaves the other cores to the loader.
    model = ClickModel(*store.fields["dense"].shape, ids.cardinalities)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    loader = store["train"].loader(1024, shuffle=True)
    for epoch in range(1, arguments.epochs + 1):
        for dense, codes, y in loader.torch("dense", "ids", "y"):
            optimizer.zero_grad()
            torch.nn.functional.binary_cross_entropy_with_logits(model(dense, codes), y.float()).backward()
            optimizer.step()
        with torch.no_grad():
            batches = store["val"].loader(1024).torch("dense", "ids", "y")
            right = sum(int(((model(dense, codes) > 0) == y).sum()) for dense, codes, y in batches)
        print(f"epoch {epoch}: validation accuracy {right / len(store['val']):.3f}")

    # A server needs only this pickle, which carries the vocabularies, and the model.
    serve = pickle.loads(pickle.dumps(store.preprocessor()))
    request = {"user": "a new user", "item": "9e3779b1", "site": "9e3779b1", "visits": None}
    row = {name: torch.from_numpy(values) for name, values in serve(request).items()}
    with torch.no_grad():
        chance = model(row["dense"], row["ids"]).sigmoid().item()
    print(f"{request} has the codes {row['ids'][0].tolist()}, and a chance of {chance:.2f} to be clicked")


if __name__ == "__main__":
    main()
