"""tokenize, with Hugging Face's `tokenizers`. The op holds the tokenizer's JSON, so nothing else is ever loaded."""

import contextlib
import functools
import importlib
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from dz.core import ragged
from dz.core import table as tables
from dz.core.arrays import DictionaryArray, Values
from dz.core.hashing import digest
from dz.core.ragged import Ragged
from dz.core.schema import Field
from dz.errors import StepError, printable, quoted
from dz.steps.base import ColumnStep, StepArgumentError, check_step_int
from dz.steps.lists import check_one_text
from dz.steps.op import ColumnOp, Effect, Irreversible
from dz.steps.view import Column, View

_HUB_NAME = re.compile(r"([\w-][\w.-]*/)?[\w-][\w.-]*")
# `tokenizers` keeps some hundred bytes for each token, so it is given this many characters at a time.
_BATCH_CHARACTERS = 1 << 20
_SURROGATE = re.compile("[\ud800-\udfff]")


def _tokenizer_class() -> Any:
    """Version 1 of `tokenizers` has another interface."""
    with contextlib.suppress(ImportError):
        tokenizer_class = importlib.import_module("tokenizers").Tokenizer
        if hasattr(tokenizer_class, "encode_batch_fast"):
            return tokenizer_class
    raise StepError(
        "tokenize needs tokenizers below version 1, dz's extra `text`, here and on every worker. Run: "
        'pip install "tokenizers>=0.21,<1"'
    )


@dataclass(frozen=True)
class TokenizerSource:
    """A tokenizer as the user gave it: its JSON, or a name on the hub, which is fetched only when a step is bound."""

    label: str  # What a recipe knows it by.
    given_json: str | None = field(default=None, repr=False)

    @staticmethod
    def of(tokenizer: Any) -> "TokenizerSource":
        tokenizer = getattr(tokenizer, "backend_tokenizer", tokenizer)  # That of `transformers`.
        if isinstance(tokenizer, str | os.PathLike):
            path = Path(tokenizer).expanduser()
            path = path / "tokenizer.json" if (path / "tokenizer.json").is_file() else path
            is_name = isinstance(tokenizer, str) and _HUB_NAME.fullmatch(tokenizer) and path.suffix != ".json"
            if is_name and not path.is_file():
                return TokenizerSource(str(tokenizer))
            try:
                text = path.read_text("utf-8")
            except (OSError, ValueError) as error:
                raise StepArgumentError(f"tokenize: cannot read {quoted(str(path))} ({printable(error)}).") from None
        elif hasattr(tokenizer, "to_str"):
            try:
                text = tokenizer.to_str()
            except Exception as error:  # `tokenizers` raises no subclass.
                raise StepArgumentError(f"tokenize: a store cannot keep this tokenizer ({printable(error)}).") from None
        else:
            raise StepArgumentError(
                "tokenize: expected a tokenizers.Tokenizer, the path of a tokenizer.json, or a name on the Hugging "
                f"Face hub, found {type(tokenizer).__name__}."
            )
        return TokenizerSource(f"<tokenizer {digest(text)[:16]}>", text)

    def __str__(self) -> str:
        return self.label

    @functools.cached_property
    def json(self) -> str:
        if self.given_json is not None:
            return self.given_json
        tokenizer_class = _tokenizer_class()
        try:
            return str(tokenizer_class.from_pretrained(self.label).to_str())
        except Exception as error:  # Those of the hub's client have no common class.
            raise StepError(
                f"tokenize: {quoted(self.label)} is no file, and the Hugging Face hub did not give it "
                f"({printable(str(error).partition(chr(10))[0])}). Check the name, or pass a tokenizer.json."
            ) from error


@functools.lru_cache(4)
def _loaded(json: str, max_length: int | None) -> Any:
    tokenizer_class = _tokenizer_class()
    try:
        tokenizer = tokenizer_class.from_str(json)
    except Exception as error:
        raise StepError(
            f"tokenize: tokenizers cannot read the tokenizer ({printable(error)}). Pass what Tokenizer.save wrote, or "
            "upgrade tokenizers."
        ) from None
    tokenizer.no_padding()  # It would depend on the other rows of a batch.
    if max_length is not None:
        tokenizer.enable_truncation(max_length, direction=(tokenizer.truncation or {}).get("direction", "right"))
    return tokenizer


@dataclass(frozen=True)
class Tokenize(ColumnStep):
    tokenizer: TokenizerSource
    max_length: int | None = None
    kind = "tokenize"
    kinds = "O"

    def __post_init__(self) -> None:
        if self.max_length is not None and check_step_int(self.kind, "max_length", self.max_length, 1) >= 2**32:
            raise StepArgumentError(f"tokenize: max_length={self.max_length:,} is too large. Leave it out.")

    def effects(self) -> list[Effect]:
        return [Effect.CALL]

    def convert(self, view: View, name: str, column: Column, found: Any) -> tuple[ColumnOp, Column]:
        check_one_text(self.kind, name, column)
        max_length = None if self.max_length is None else int(self.max_length)
        tokenizer = _loaded(self.tokenizer.json, None)
        added = tokenizer.num_special_tokens_to_add(False)
        if max_length is not None and max_length <= added:
            raise StepError(
                f"tokenize: the tokenizer adds {added} tokens of its own, so max_length={max_length} leaves none for "
                "the text. Raise it."
            )
        target = view.new_slot(name, Field(np.dtype(np.int32), (None,)))
        largest = max(tokenizer.get_vocab().values(), default=0)
        result = replace(column, expr=target, largest_code=largest, inverses=(Irreversible(self.kind),))
        return TokenizeOp(name, column.expr, target, self.tokenizer.json, max_length), result


@dataclass(frozen=True)
class TokenizeOp(ColumnOp, kind="tokenize", stored="column source target tokenizer max_length", since_format=2):
    tokenizer: str = field(repr=False)
    max_length: int | None
    effect = Effect.CALL

    @property
    def may_refuse(self) -> bool:
        return True

    def compute(self, values: Values) -> Values:
        text, tokenizer = cast(DictionaryArray, values).pruned(), _loaded(self.tokenizer, self.max_length)
        distinct = text.values.tolist()
        try:
            parts = [_encoded(tokenizer, batch) for batch in _batches(distinct)]
        except Exception as error:
            broken = np.array([bool(_SURROGATE.search(cell)) for cell in distinct]).take(text.codes)
            if broken.any():
                raise self.refuse("tokenize", text, broken, "which is not valid Unicode. Mend it with map.") from None
            raise StepError(
                f"tokenize: the tokenizer fails on column {quoted(self.column)} ({printable(error)}). Check that it "
                "has a token for unknown text."
            ) from error
        return cast(Ragged, tables.concat_values(parts)).take(text.codes)


def _batches(cells: Sequence[str]) -> Iterator[Sequence[str]]:
    """At least one."""
    sizes = np.cumsum([len(cell) + 1 for cell in cells], dtype=np.int64)
    cuts = np.flatnonzero(np.diff(sizes // _BATCH_CHARACTERS)) + 1
    return (cells[start:stop] for start, stop in itertools.pairwise([0, *cuts.tolist(), len(cells)]))


def _encoded(tokenizer: Any, cells: Sequence[str]) -> Ragged:
    rows = [encoding.ids for encoding in tokenizer.encode_batch_fast(cells)]
    lengths = list(map(len, rows))
    return ragged.of_lengths(np.fromiter(itertools.chain.from_iterable(rows), np.int32, sum(lengths)), lengths)
