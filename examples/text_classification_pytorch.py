"""Classify texts with PyTorch, in batches of like length, from a CSV that it makes or from one of yours."""

import inputs
import texts
import torch

import dz


class Classifier(torch.nn.Module):
    """A convolution over the tokens, of which the strongest responses decide."""

    def __init__(self, tokens, classes, width=128):
        super().__init__()
        self.embed = torch.nn.Embedding(tokens, width)
        self.convolve = torch.nn.Conv1d(width, width, 3, padding=1)
        self.classify = torch.nn.Linear(width, classes)

    def forward(self, tokens, mask):
        embedded = (self.embed(tokens) * mask[..., None]).transpose(1, 2)
        return self.classify((self.convolve(embedded).relu() * mask[:, None]).amax(2))


def main():
    parser = inputs.parser(__doc__, "5MB")
    parser.add_argument("--csv", help="a CSV with the columns text and category")
    parser.add_argument("--tokenizer", help="a tokenizer.json or a name on the hub (default: train a small one)")
    arguments = parser.parse_args()
    folder = inputs.folder(arguments, "texts")
    if not (source := arguments.csv):
        texts.write_csv(source := f"{folder}/texts.csv", arguments.size)

    rows = dz.read_csv(source).split({"train": 0.9, "val": 0.1})
    store = (
        rows.tokenize("text", arguments.tokenizer or texts.train_tokenizer(rows), max_length=256)
        .target("category")
        .encode("category")
        .shuffle()
        .write(f"{folder}/texts.zarr", "overwrite")
    )
    print(store)

    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = Classifier(*store.fields["text"].cardinalities, len(store.fields["category"].categories))
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    loader = store["train"].loader(32, shuffle=True, pad=0, bucket_by="text")
    for epoch in range(1, arguments.epochs + 1):
        real = padded = 0
        for batch in loader.torch():
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch["text"], batch["text_mask"]), batch["category"]).backward()
            optimizer.step()
            real, padded = real + int(batch["text_mask"].sum()), padded + batch["text"].numel()
        with torch.no_grad():
            batches = store["val"].loader(256, pad=0).torch()
            right = sum(int((model(b["text"], b["text_mask"]).argmax(1) == b["category"]).sum()) for b in batches)
        print(f"epoch {epoch}: validation accuracy {right / len(store['val']):.3f} ({1 - real / padded:.0%} padding)")

    serve, text = store.preprocessor(), rows.head(1)["text"][0]
    tokens = torch.from_numpy(serve({"text": text})["text"].pad())
    scores = model(tokens, torch.ones_like(tokens, dtype=torch.bool))
    print(f"{text[:60]!r} is {serve.inverse('category', scores.argmax(1).numpy())[0]!r}")


if __name__ == "__main__":
    main()
