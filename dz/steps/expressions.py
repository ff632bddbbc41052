"""How a column is made from the arrays that rows really carry.

A table holds *slots*: plain arrays under unique names. A column is an expression over slots, and stays one until its
values are needed. So a one-hot travels as its codes, `select` fills one matrix with no dense copy of any column, and
a compact store is just the slots and the expressions.
"""

import contextlib
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dz.core.arrays import Values, code_dtype
from dz.core.matrix import LEAST_COLUMNS, fits_matrix
from dz.core.schema import Array, Batch, Field, Schema
from dz.core.table import Table, plain
from dz.steps.codec import Serializable

FLOAT32 = np.dtype(np.float32)


class Expr(Serializable, ABC):
    """How a column's values are made from slots."""

    @property
    @abstractmethod
    def type(self) -> Field:
        """The dtype and the shape of a row."""

    @abstractmethod
    def leaves(self) -> Iterator["Slot"]: ...

    @abstractmethod
    def evaluate(self, table: Table) -> Values:
        """The values. They may be the table's own array."""

    @abstractmethod
    def rebased(self, replace: Callable[["Slot"], "Slot"], new_axes: tuple[int, ...] = ()) -> "Expr":
        """The same expression over other slots, whose rows have gained the first axes `new_axes`."""

    def slots(self) -> Schema:
        return {slot.name: slot.field for slot in self.leaves()}


def slots_of(exprs: Iterable[Expr]) -> list[str]:
    """The names of the slots that any of the expressions reads, each once."""
    return list({slot.name: None for expr in exprs for slot in expr.leaves()})


@dataclass(frozen=True)
class Slot(Expr, kind="slot", stored="name field"):
    """An array of the table. A source's slot has its column's name; a derived one adds NUL and a number."""

    name: str
    field: Field

    @property
    def type(self) -> Field:
        return self.field

    def leaves(self) -> Iterator["Slot"]:
        yield self

    def slots(self) -> Schema:
        return {self.name: self.field}

    def evaluate(self, table: Table) -> Values:
        return table[self.name]

    def rebased(self, replace: Callable[["Slot"], "Slot"], new_axes: tuple[int, ...] = ()) -> "Slot":
        return replace(self)


class Expanded(Expr):
    """An expression whose values an `Expansion` writes."""

    @cached_property
    def expansion(self) -> "Expansion":
        return Expansion(self)

    def evaluate(self, table: Table) -> Array:
        rows = len(table[next(self.leaves()).name])
        out = np.empty((rows, *self.type.shape), self.type.dtype)
        self.expansion.write(table, out)
        return out

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "expansion"}


@dataclass(frozen=True)
class OneHot(Expanded, kind="one_hot", stored="codes width"):
    """A new last axis of `width`, with a 1 at each code. The code -1 gives zeros."""

    codes: Slot
    width: int

    @property
    def type(self) -> Field:
        return Field(FLOAT32, (*self.codes.field.shape, self.width))

    def leaves(self) -> Iterator[Slot]:
        yield self.codes

    def rebased(self, replace: Callable[[Slot], Slot], new_axes: tuple[int, ...] = ()) -> Expr:
        return OneHot(replace(self.codes), self.width)


@dataclass(frozen=True)
class MultiHot(Expanded, kind="multi_hot", stored="bits width", since_format=2):
    """A last axis of `width`, with a 1 for each bit that is set in the last axis of `bits`, the lowest bit first."""

    bits: Slot
    width: int

    @property
    def type(self) -> Field:
        return Field(FLOAT32, (*self.bits.field.shape[:-1], self.width))

    def leaves(self) -> Iterator[Slot]:
        yield self.bits

    def rebased(self, replace: Callable[[Slot], Slot], new_axes: tuple[int, ...] = ()) -> Expr:
        return MultiHot(replace(self.bits), self.width)


@dataclass(frozen=True)
class Concatenation(Expanded, kind="join", stored="parts field"):
    """Parts side by side on the last axis. Each has the field's other axes, and a last axis of its own or none."""

    parts: tuple[Expr, ...]
    field: Field

    @property
    def type(self) -> Field:
        return self.field

    def leaves(self) -> Iterator[Slot]:
        for part in self.parts:
            yield from part.leaves()

    def rebased(self, replace: Callable[[Slot], Slot], new_axes: tuple[int, ...] = ()) -> "Concatenation":
        parts = tuple(part.rebased(replace, new_axes) for part in self.parts)
        return Concatenation(parts, Field(self.field.dtype, (*new_axes, *self.field.shape)))


@dataclass(frozen=True)
class Products(Expanded, kind="products", stored="factors degree"):
    """The products of 2 to `degree` factors from the last axis, in the order of `combinations_with_replacement`."""

    factors: Concatenation
    degree: int

    @property
    def type(self) -> Field:
        *axes, count = self.factors.field.shape
        return Field(self.factors.field.dtype, (*axes, math.comb(count + self.degree, self.degree) - count - 1))

    def leaves(self) -> Iterator[Slot]:
        return self.factors.leaves()

    def rebased(self, replace: Callable[[Slot], Slot], new_axes: tuple[int, ...] = ()) -> Expr:
        return Products(self.factors.rebased(replace, new_axes), self.degree)

    @cached_property
    def levels(self) -> list[tuple[Array, Array]]:
        """For each degree from 2: which product of the degree before, and which factor, make each of its products."""
        count = self.factors.field.shape[-1]
        last, levels = np.arange(count), []
        for _ in range(self.degree - 1):
            parents = np.repeat(np.arange(len(last)), count - last)
            last = np.concatenate([np.arange(first, count) for first in last])
            levels.append((parents, last))
        return levels

    def multiply(self, factors: Array, out: Array) -> None:
        previous, at = factors, 0
        with np.errstate(over="ignore", invalid="ignore"):
            for parents, last in self.levels:
                previous = previous.take(parents, -1) * factors.take(last, -1)
                out[..., at : at + len(last)] = previous
                at += len(last)


class Expansion:
    """Writes an expression into a buffer, in two stages, so that rows can be cut or shuffled in between.

    `pack` gives a few row-major arrays of about the compact size. Each has the shape `(rows, depth, …)`, where `depth`
    is the product of the output's middle axes:

    - `dense`: the plain values, in the output's dtype. `runs` says where they go on the last axis.
    - `hot`: for each one-hot, the index on the last axis that is 1, or -1.
    - `factors0`, `factors1`, …: the factors of each of `products`.
    - `bits0`, `bits1`, …: the bytes of each multi-hot in `bits`.
    """

    def __init__(self, expr: Expr) -> None:
        self.type = expr.type
        self.width = self.type.shape[-1]
        self.depth = math.prod(self.type.shape[:-1])
        self.dense: list[tuple[Slot, int, int]] = []  # Each with its first index and its width.
        self.hot: list[tuple[Slot, int]] = []
        self.products: list[tuple[Products, int, int]] = []
        self.bits: list[tuple[Slot, int, int]] = []
        self._place(expr, 0)
        self.runs: list[tuple[int, int, int]] = []  # The first index in the output, in `dense`, and the width.
        packed = 0
        for _, at, width in self.dense:
            if self.runs and self.runs[-1][0] + self.runs[-1][2] == at:
                self.runs[-1] = (*self.runs[-1][:2], self.runs[-1][2] + width)
            else:
                self.runs.append((at, packed, width))
            packed += width
        self.dense_width = packed
        are_scalars = all(fits_matrix(slot.field) for slot, _, _ in self.dense)
        self._scalar_names = [slot.name for slot, _, _ in self.dense] if are_scalars else []

    def _place(self, expr: Expr, at: int) -> int:
        width = expr.type.size // self.depth
        if isinstance(expr, Concatenation):
            for part in expr.parts:
                at = self._place(part, at)
            return at
        if isinstance(expr, OneHot):
            self.hot.append((expr.codes, at))
        elif isinstance(expr, MultiHot):
            self.bits.append((expr.bits, at, width))
        elif isinstance(expr, Products):
            self.products.append((expr, at, width))
        elif isinstance(expr, Slot):
            self.dense.append((expr, at, width))
        return at + width

    @property
    def expands(self) -> bool:
        """Whether the output is much larger than what `pack` gives."""
        return bool(self.hot or self.products or self.bits)

    def write(self, table: Table, out: Array) -> None:
        """Both stages. `out` is contiguous, and its old content does not matter."""
        if self.expands:
            self.fill(self.pack(table), out)
        else:
            self._stack(table, out.reshape(len(out), self.depth, self.width))

    def _stack(self, table: Table, out: Array) -> None:
        if len(self._scalar_names) >= LEAST_COLUMNS:
            # One transposing copy, where each column's own would walk over all of `out`.
            with contextlib.suppress(TypeError), np.errstate(over="ignore"):
                scalars = [plain(table[name]) for name in self._scalar_names]
                out[:, 0] = np.concatenate(scalars, dtype=out.dtype).reshape(len(scalars), len(out)).T
                return
        # In pieces, so that `out` stays in the cache.
        step = max(1024, (256 << 10) // max(1, out[:1].nbytes))
        columns = [plain(table[slot.name]).reshape(len(out), self.depth, width) for slot, _, width in self.dense]
        if out.dtype.kind != "f":  # Whole numbers are served as floats where `impute` has filled some in.
            columns = [np.rint(values) if values.dtype.kind == "f" else values for values in columns]
        offsets = list(itertools.accumulate((width for *_, width in self.dense), initial=0))
        with np.errstate(over="ignore"):  # `float_losses` reports that, by column.
            for start in range(0, len(out), step):
                rows = slice(start, start + step)
                for values, (at, end) in zip(columns, itertools.pairwise(offsets), strict=True):
                    out[rows, :, at:end] = values[rows]

    def pack(self, table: Table) -> Batch:
        packed: Batch = {}
        if self.dense:
            rows = len(table[self.dense[0][0].name])
            packed["dense"] = np.empty((rows, self.depth, self.dense_width), self.type.dtype)
            self._stack(table, packed["dense"])
        if self.hot:
            rows = len(table[self.hot[0][0].name])
            hot = np.empty((len(self.hot), rows * self.depth), code_dtype(self.width))
            for line, (slot, _) in zip(hot, self.hot, strict=True):
                line[:] = plain(table[slot.name]).reshape(-1)
            unknown = hot < 0 if hot.size and hot.min() < 0 else None
            hot += np.array([[at] for _, at in self.hot], hot.dtype)
            if unknown is not None:
                hot[unknown] = -1
            packed["hot"] = np.ascontiguousarray(hot.T).reshape(rows, self.depth, len(self.hot))
        for index, (products, _, _) in enumerate(self.products):
            factors = products.factors.evaluate(table)
            packed[f"factors{index}"] = factors.reshape(len(factors), self.depth, factors.shape[-1])
        for index, (slot, _, _) in enumerate(self.bits):
            bits = plain(table[slot.name])
            packed[f"bits{index}"] = bits.reshape(len(bits), self.depth, bits.shape[-1])
        return packed

    def fill(self, packed: Batch, out: Array, *, zeroed: bool = False) -> Array | None:
        """Write packed rows to the contiguous `out`, and return the flat indices of the ones.

        With `zeroed`, the one-hots' places hold zeros already: a caller that reuses a buffer gets there fastest by
        clearing the indices that the last call returned.
        """
        out = out.reshape(len(out), self.depth, self.width)
        ones = None
        if self.hot and len(out):
            flat = out.reshape(-1)
            if not zeroed:
                flat.view(np.uint8).fill(0)
            hot = packed["hot"].reshape(-1, len(self.hot))
            ones = hot + np.arange(0, flat.size, self.width)[:, None]
            ones = ones[hot >= 0] if hot.min() < 0 else ones.reshape(-1)
            flat[ones] = 1
        for at, first, width in self.runs:
            out[:, :, at : at + width] = packed["dense"][:, :, first : first + width]
        for index, (products, at, width) in enumerate(self.products):
            products.multiply(packed[f"factors{index}"], out[:, :, at : at + width])
        for index, (_, at, width) in enumerate(self.bits):
            out[:, :, at : at + width] = np.unpackbits(packed[f"bits{index}"], -1, width, "little")
        return ones
