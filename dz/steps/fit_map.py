"""fit_map, a fitted step of the user's own: its statistic, its op, and its state as a store keeps it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from dz.core import table as tables
from dz.core.schema import Batch, Schema
from dz.core.table import Table
from dz.errors import StepError, listed
from dz.steps.base import Bound, Findings, StepArgumentError
from dz.steps.calls import Map
from dz.steps.codec import Serializable
from dz.steps.expressions import Slot
from dz.steps.functions import MapStep
from dz.steps.lookup import LookupColumn
from dz.steps.op import Effect
from dz.steps.statistics import PACKED, Statistic
from dz.steps.trial import Trial
from dz.steps.view import View

_METHODS = ("summarize", "merge", "finalize", "transform")
_CONTAINERS = {"list": list, "set": set, "dict": dict}


class Fitter(Protocol):
    """What `Pipeline.fit_map` takes."""

    def summarize(self, batch: Batch, /) -> Any: ...

    def merge(self, a: Any, b: Any, /) -> Any: ...

    def finalize(self, summary: Any, /) -> Mapping[str, Any]: ...

    def transform(self, batch: Batch, state: dict[str, Any], /) -> Batch: ...


@dataclass(frozen=True)
class StateContainer(Serializable, kind="state_container", stored="form items", since_format=2):
    """A list, a set, or the pairs of a dict, in a state."""

    form: str
    items: tuple[Any, ...]


@dataclass(frozen=True)
class StateArray(Serializable, kind="state_array", stored="values dtype shape", since_format=2):
    """An array in a state, or with no `shape` one of NumPy's scalars."""

    values: LookupColumn  # Flat.
    dtype: str
    shape: tuple[int, ...] | None

    def restored(self) -> Any:
        array = np.array(tables.plain(self.values.values), self.dtype)
        array.flags.writeable = False
        return array[0] if self.shape is None else array.reshape(self.shape)


def _stored(value: Any, path: str) -> Any:
    """A part of a state in the form that a store keeps.

    Raises
    ------
    TypeError
        Its message says which part cannot be kept.
    """
    if isinstance(value, np.ndarray | np.generic) and not np.ma.is_masked(value):
        flat = np.ravel(np.asarray(value))
        is_text = flat.dtype.kind in "OUT" and all(isinstance(item, str) for item in flat.tolist())
        if not (is_text or (flat.dtype.kind in "biufcmM" and flat.dtype.char not in "gG")):
            raise TypeError(f"{path} is an array of {flat.dtype} that holds neither numbers, text nor times")
        shape = value.shape if isinstance(value, np.ndarray) else None
        dtype = flat.dtype.char if flat.dtype.kind == "T" else flat.dtype.str
        return StateArray(LookupColumn.of(tables.as_values(flat)), dtype, shape)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        pairs = ((_stored(key, f"a key of {path}"), _stored(item, f"{path}[{key!r}]")) for key, item in value.items())
        return StateContainer("dict", tuple(pairs))
    if type(value) in (tuple, list, set):
        # A set's own order differs from process to process.
        ordered = sorted(value, key=repr) if isinstance(value, set) else value
        items = tuple(_stored(item, f"an item of {path}") for item in ordered)
        return items if isinstance(value, tuple) else StateContainer(type(value).__name__, items)
    raise TypeError(f"{path} is a {type(value).__name__}")


def _restored(stored: Any) -> Any:
    if isinstance(stored, StateArray):
        return stored.restored()
    if isinstance(stored, StateContainer):
        return _CONTAINERS[stored.form](map(_restored, stored.items))
    return tuple(map(_restored, stored)) if isinstance(stored, tuple) else stored


@dataclass(frozen=True)
class FitMapOp(Map, kind="fit_map", stored="function inputs outputs targets absent state", since_format=2):
    """A `Map` whose function is a `Fitter`. A build too gives it the state as it comes back from a store."""

    state: StateContainer | None = None
    step = "fit_map"

    def call(self, *arguments: Any) -> Any:
        if self.function.call is None:
            return super().call(*arguments)  # It says how to pass the object.
        return self.call_method("transform", *arguments, dict(self._state))

    def call_method(self, method: str, *arguments: Any) -> Any:
        if not callable(bound := getattr(self.function.call, method, None)):
            raise StepError(f"{self.place} needs the object that it was fitted with, which has a method {method}.")
        return self.guarded(bound, *arguments)

    @cached_property
    def _state(self) -> dict[str, Any]:
        state: dict[str, Any] = _restored(self.state)
        return state

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_state"}


@dataclass(frozen=True)
class FitterState(Statistic):
    """What a `Fitter` makes of all the columns. `expr` is the widest of them."""

    op: FitMapOp = field(compare=False)
    result_type = PACKED
    depends_on_cuts = True

    def slots(self) -> Schema:
        return {name: slot for _, expr in self.op.inputs for name, slot in expr.slots().items()}

    def summarise_table(self, table: Table) -> Any:
        return self.op.call_method("summarize", self.op.batch(table))

    def merge(self, a: Any, b: Any) -> Any:
        return self.op.call_method("merge", a, b)

    def finalise(self, summary: Any) -> Any:
        state = self.op.call_method("finalize", summary)
        if not isinstance(state, Mapping):
            raise StepError(f"{self.place}: finalize returned {type(state).__name__}. It must return a dict.")
        try:
            return _stored(state, "state")
        except TypeError as error:
            raise StepError(
                f"{self.place}: {error}, which a store cannot keep. Return only arrays, numbers, text, bools and None, "
                "and lists, tuples, sets and dicts of those."
            ) from None


class FitterStateOfLargeRows(FitterState):
    """Lists and files may be of any size, so they come in batches of bounded bytes and not of a fixed length."""

    depends_on_cuts = False


@dataclass(frozen=True)
class FitMapStep(MapStep):
    """`fn` is a `Fitter`. A build fits it, tries `transform` with the `state` that it found, and then binds it."""

    state: StateContainer | None = None
    kind = "fit_map"

    def __post_init__(self) -> None:
        if isinstance(self.fn, type):
            raise StepArgumentError(f"fit_map: expected an object, not its class. Pass {self.fn.__name__}().")
        if absent := [method for method in _METHODS if not callable(getattr(self.fn, method, None))]:
            raise StepArgumentError(
                f"fit_map: expected an object with the methods {listed(_METHODS)}, but this {type(self.fn).__name__} "
                f"has no {listed(absent)}."
            )

    @property
    def fitted(self) -> bool:
        return True

    def effects(self) -> list[Effect]:
        return [Effect.FIT, Effect.TRIAL, Effect.CALL]

    def statistics(self, view: View) -> dict[str, Statistic]:
        widest = max((column.expr for column in view.columns.values()), key=lambda expr: expr.type.row_bytes)
        may_be_large = any(field.is_list or field.is_bytes or field.is_sparse for field in view.slots().values())
        statistic = FitterStateOfLargeRows if may_be_large else FitterState
        return {self.name: statistic(widest, self.place, self._op(view, None))}

    def with_state(self, found: Findings) -> "FitMapStep":
        """The step once its `statistics` are known."""
        return replace(self, state=found[self.name])

    def _op(self, view: View, outputs: tuple[tuple[str, Slot], ...] | None, targets: tuple[str, ...] = ()) -> FitMapOp:
        return FitMapOp(*self._call(view), outputs, targets, state=self.state)

    def bind(self, view: View, found: Trial) -> Bound:
        ops, after = super().bind(view, found)
        # What it changed is in units of its own, from which `inverse` knows no way back.
        changed = {
            name: replace(column, made_by=self.place)
            for name, column in after.columns.items()
            if name not in found.unchanged
        }
        return Bound(ops, after.updated(changed))
