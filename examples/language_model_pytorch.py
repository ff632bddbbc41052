"""Train a small transformer with PyTorch to predict the next token, on texts that are packed into rows."""

import inputs
import texts
import torch

import dz

CONTEXT = 64


class LanguageModel(torch.nn.Module):
    """One causal layer, whose attention stays within each text of a row."""

    def __init__(self, tokens, width=64):
        super().__init__()
        self.embed, self.position = torch.nn.Embedding(tokens, width), torch.nn.Embedding(CONTEXT, width)
        self.layer = torch.nn.TransformerEncoderLayer(width, 1, 2 * width, dropout=0, batch_first=True)
        self.predict = torch.nn.Linear(width, tokens)

    def forward(self, tokens, segments):
        visible = (segments[:, :, None] == segments[:, None, :]).tril()
        return self.predict(self.layer(self.embed(tokens) + self.position.weight, ~visible))


def predictions(model, batch):
    """The scores and the right tokens, wherever the next token belongs to the same text."""
    tokens, segments = batch["text"].long(), batch["text_segment"]
    continues = segments[:, 1:] == segments[:, :-1]
    return model(tokens[:, :-1], segments[:, :-1])[continues], tokens[:, 1:][continues]


def main():
    arguments = inputs.parser(__doc__, "5MB").parse_args()
    folder = inputs.folder(arguments, "language")
    texts.write_csv(f"{folder}/texts.csv", arguments.size)

    rows = dz.read_csv(f"{folder}/texts.csv", columns=["text"]).split({"train": 0.9, "val": 0.1})
    tokenizer = texts.train_tokenizer(rows)
    store = (
        rows.tokenize("text", tokenizer)
        .pack("text", CONTEXT + 1, separator=tokenizer.token_to_id(texts.END))
        .shuffle()
        .write(f"{folder}/packed.zarr", "overwrite")
    )
    print(store)

    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = LanguageModel(*store.fields["text"].cardinalities)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    loader = store["train"].loader(8, shuffle=True)
    for epoch in range(1, arguments.epochs + 1):
        for batch in loader.torch():
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(*predictions(model, batch)).backward()
            optimizer.step()
        right = count = 0
        with torch.no_grad():
            for batch in store["val"].loader(32).torch():
                scores, tokens = predictions(model, batch)
                right, count = right + int((scores.argmax(1) == tokens).sum()), count + len(tokens)
        print(f"epoch {epoch}: validation accuracy {right / count:.3f} for the next token")


if __name__ == "__main__":
    main()
