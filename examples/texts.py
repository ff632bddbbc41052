"""Made-up text for the examples, and a tokenizer for any text."""

import inputs
import numpy as np
import pyarrow as pa
import pyarrow.csv
import tokenizers

TOPICS, WORDS = 8, 400
END = "[END]"
_ROW_BYTES = 190


def write_csv(path, size):
    """Texts of very different lengths. Each `category` has its own usual word after every word."""
    rng = np.random.default_rng(0)
    words = np.array(["".join(map(chr, rng.integers(97, 123, 5))) for _ in range(WORDS)], object)
    own_words = rng.permutation(WORDS).reshape(TOPICS, -1)
    usual_next = np.array([rng.choice(own, WORDS) for own in own_words])
    with open(path, "wb") as file:
        for rows in inputs.blocks(size, _ROW_BYTES):
            topics, lengths = rng.integers(TOPICS, size=rows), rng.lognormal(3, 0.8, rows).clip(3, 128).astype(int)
            chosen = rng.integers(WORDS, size=(128, rows), dtype=np.int16)
            for place in range(1, 128):
                is_usual = rng.random(rows) < 0.85
                chosen[place, is_usual] = usual_next[topics, chosen[place - 1]][is_usual]
            texts = [" ".join(words[row[:length]]) for row, length in zip(chosen.T, lengths, strict=True)]
            table = pa.table({"text": texts, "category": [f"topic {topic}" for topic in topics]})
            pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(include_header=not file.tell()))


def train_tokenizer(rows):
    """A small byte-level BPE, from the first training rows of a pipeline. `END` has the id 0."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=2000, special_tokens=[END], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(rows.head(10_000)["text"], trainer)
    return tokenizer
