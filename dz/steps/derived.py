"""polynomial, time_features and cast."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dz.core.schema import TEXT, Field, Json
from dz.errors import StepError
from dz.steps import kernels
from dz.steps.base import Bound, ColumnStep, Step, StepArgumentError, check_choice, whole_number
from dz.steps.columns import join
from dz.steps.expand import FLOAT32, Products
from dz.steps.inverse import Lost
from dz.steps.kernels import TIME_PARTS, Kernel
from dz.steps.selectors import Cols, resolve
from dz.steps.view import Column, View

MAX_PRODUCTS = 1_000_000
_TYPE_NAMES = {"text": "O", "datetime": "M8[us]"}


@dataclass(frozen=True)
class Polynomial(Step):
    cols: Cols
    degree: int = 2
    kind = "polynomial"

    def __post_init__(self) -> None:
        whole_number(self.kind, "degree", self.degree, 2)

    def bind(self, view: View, found: Json) -> Bound:
        if self.kind in view.columns:
            raise StepError('polynomial: there is a column "polynomial" already. Rename it first.')
        columns = {name: view.columns[name] for name in resolve(self.cols, view, self.kind)}
        dtype = np.result_type(FLOAT32, *(c.expr.type.dtype for c in columns.values() if c.kind in "biuf"))
        factors, joined = join(columns, dtype, self.kind)
        expr = Products(factors, int(self.degree))
        if expr.type.shape[-1] > MAX_PRODUCTS or joined.names is None:
            raise StepError(
                f"polynomial: {factors.type.shape[-1]:,} factors make {expr.type.shape[-1]:,} products, and the limit "
                f"is {MAX_PRODUCTS:,}. Use fewer columns or a lower degree."
            )
        names = [
            "*".join(term)
            for degree in range(2, self.degree + 1)
            for term in itertools.combinations_with_replacement(joined.names, degree)
        ]
        return Bound([], view.updated({self.kind: replace(joined, expr=expr, names=names, undo=())}))


@dataclass(frozen=True)
class TimeFeatures(ColumnStep):
    parts: tuple[str, ...] = TIME_PARTS
    kind = "time_features"
    kinds = "M"

    def __post_init__(self) -> None:
        for part in self.parts or [None]:
            check_choice(self.kind, "each of parts", part, TIME_PARTS)

    def convert(self, view: View, name: str, column: Column, found: Json) -> tuple[Kernel, Column]:
        names = [f"{name}.{part}_{wave}" for part in self.parts for wave in ("sin", "cos")]
        target = view.new_slot(name, Field(FLOAT32, (*column.expr.type.shape, len(names))))
        result = replace(column, expr=target, names=names, undo=(Lost(self.kind),))
        return kernels.Cycles(name, column.expr, target, self.parts), result


def as_dtype(dtype: Any) -> np.dtype[Any]:
    """What `cast` takes: a NumPy dtype, or one of the names that `read_csv` has for types."""
    try:
        found: np.dtype[Any] = np.dtype(_TYPE_NAMES.get(dtype, dtype) if isinstance(dtype, str) else dtype)
    except TypeError:
        found = np.dtype("V")
    if dtype is None or found.kind in "VS" or found.char in "gG":
        raise StepArgumentError(f'cast: {dtype!r} is no type that a store can hold. Pass one such as "float32".')
    if found.kind in "mM" and np.datetime_data(found)[0] == "generic":
        return np.dtype(f"{found.kind}8[us]")
    return TEXT if found.kind in "OUT" else found.newbyteorder("=")


@dataclass(frozen=True)
class Cast(ColumnStep):
    dtype: np.dtype[Any]
    kind = "cast"
    kinds = "biufcOMm"

    def convert(self, view: View, name: str, column: Column, found: Json) -> tuple[Kernel, Column]:
        if column.kind == "c" and self.dtype.kind != "c":
            raise StepError(f"cast: column {name!r} is complex. Take its real part or its magnitude with map.")
        target = view.new_slot(name, Field(self.dtype, column.expr.type.shape))
        categories = column.categories if self.dtype.kind in "iu" else None
        return kernels.Cast(name, column.expr, target), replace(column, expr=target, categories=categories)
