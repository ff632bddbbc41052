"""A store's fitted steps on new rows, by the ops that built the store."""

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import numpy as np

from dz.core import table as tables
from dz.core.arrays import DictionaryArray, Values
from dz.core.list_input import coerce_rows
from dz.core.parsing import ValueFormat, coerce
from dz.core.ragged import Ragged
from dz.core.schema import Array, Batch, Field, Schema
from dz.core.table import Table
from dz.errors import StepError, listed, quoted, suggest, warn
from dz.steps import float_losses
from dz.steps.base import StepArgumentError
from dz.steps.fusion import fused
from dz.steps.group_scaling import with_groups
from dz.steps.op import Op, invert, run_ops
from dz.steps.program import Program

_ONE_CODE = np.zeros(1, np.intp)
_ONE_CODE.flags.writeable = False
_NONE = type(None)
# What a request's JSON gives, by the dtype that holds it as it is.
_PLAIN_TYPES: dict[str, tuple[type, ...]] = {"text": (str, _NONE), "float64": (float, int, _NONE), "int64": (int,)}


class _Route(NamedTuple):
    """How input with one set of columns is served."""

    program: Program
    ops: list[Op]  # Those of the program, with like ones fused.
    plain_types: dict[str, tuple[type, ...]]  # By column: the types of which a single value needs no parsing.
    imputed: dict[str, str]
    joined: dict[str, list[float_losses.LossySlot]]  # By field.


class Preprocessor:
    """The steps of a store, as they were fitted, for new rows. Get one from `Store.preprocessor`.

    It pickles, with its vocabularies, and then needs nothing of the store.

    Attributes
    ----------
    fields
        What it returns.
    columns
        The source's columns and their types, which it coerces its input to.

    Examples
    --------
    >>> store = dz.from_numpy({"age": np.array([20.0, 40.0])}).standardize("age").write("ages.zarr")
    >>> serve = store.preprocessor()
    >>> list(serve.columns), list(serve.fields)
    (['age'], ['age'])
    """

    def __init__(
        self, program: Program, fields: Schema, value_formats: Mapping[str, ValueFormat] | None = None
    ) -> None:
        self.program, self.fields, self.columns = program, fields, program.schema
        self.value_formats = dict(value_formats or {})
        self._routes: dict[frozenset[str], _Route] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"program": self.program, "fields": self.fields, "value_formats": self.value_formats}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Preprocessor.__init__(self, state["program"], state["fields"], state.get("value_formats"))

    def __repr__(self) -> str:
        return f"<dz.Preprocessor from {listed(self.columns)} to {listed(self.fields)}>"

    def __call__(self, data: Any) -> Batch:
        """Turn new rows into the store's fields.

        Values are read as the store's source read its own. Fields whose target is absent are left out. `split`,
        `shuffle`, `filter` and `augment` are skipped. With a `window` step the result is every complete window, up to
        the last row, and so has no `target` from beyond it.

        Parameters
        ----------
        data
            A batch, a DataFrame, or one row as a dict.

        Returns
        -------
        dict
            A batch.

        Examples
        --------
        >>> store = dz.from_numpy({"age": np.array([20.0, 40.0])}).standardize("age").write("ages.zarr")
        >>> store.preprocessor()({"age": "50"})
        {'age': array([2.])}
        """
        if not (isinstance(data, Mapping) or hasattr(data, "columns")):
            found = type(data).__name__
            raise StepArgumentError(f"A preprocessor takes a dict by column name or a DataFrame, not {found}.")
        keys = {str(key): key for key in data}
        route = self._route(frozenset(self.columns.keys() & keys.keys()))
        table: Table = {}
        for name, plain_types in route.plain_types.items():
            given = data[keys[name]]
            one_row = _plain_row(given, self.columns[name].dtype) if type(given) in plain_types else None
            table[name] = self._column(name, given, name in route.imputed) if one_row is None else one_row
        if len({len(values) for values in table.values()}) > 1:
            lengths = ", ".join(f"{quoted(name)} has {len(values):,}" for name, values in table.items())
            raise StepError(f"The input's columns have different numbers of rows: {lengths}.")
        table = run_ops(route.ops, table)
        batch = {name: _as_stored(expr.evaluate(table), expr.type) for name, expr in route.program.exprs.items()}
        for name, slots in route.joined.items():
            _warn_of_losses(batch[name], slots, table)
        return batch

    def inverse(self, name: str, values: Any, *, by: Any = None) -> Array:
        """Undo scaling and encoding, to read a model's output in the source's terms.

        Parameters
        ----------
        name
            A field, or a column that was joined into one.
        values
            Its values as they are stored. For a one-hot they may be a model's scores.
        by
            After `standardize(by=)`: the key of each row, or one for all. For several `by` columns, a dict of those.

        Returns
        -------
        numpy.ndarray
            The values as the source had them.

        Raises
        ------
        StepError
            If the column went through a step that cannot be undone.

        Examples
        --------
        >>> store = dz.from_numpy({"age": np.array([20.0, 40.0])}).standardize("age").write("ages.zarr")
        >>> store.preprocessor().inverse("age", [0.0, 1.0])
        array([30., 40.])
        """
        if not isinstance(name, str) or name not in self.program.undo:
            choices = suggest(name, self.program.undo)
            raise StepArgumentError(f"inverse: there is no field or column {quoted(name)}. {choices}")
        inverses = with_groups(self.program.undo[name], by, self.program.undo)
        if isinstance(values, Ragged):
            return cast(Array, values.with_values(invert(inverses, values.values, name)))
        return invert(inverses, np.asarray(values), name)

    def _route(self, present: frozenset[str]) -> _Route:
        if present not in self._routes:
            program = self.program.for_new_rows(present, in_build=False)
            joined = {
                name: slots for name, expr in program.exprs.items() if (slots := float_losses.lossy_slots([expr]))
            }
            plain_types = {name: self._plain_types(name) for name in program.schema}
            self._routes[present] = _Route(program, list(fused(program.ops)), plain_types, program.imputed(), joined)
        return self._routes[present]

    def _plain_types(self, name: str) -> tuple[type, ...]:
        field, value_format = self.columns[name], self.value_formats.get(name)
        has_markers = value_format is not None and value_format.missing
        return () if field.shape or has_markers else _PLAIN_TYPES.get(field.type_name, ())

    def _column(self, name: str, data: Any, is_imputed: bool) -> Values:
        field, place = self.columns[name], f"Column {quoted(name)}"
        if field.kind in "LSC":
            return coerce_rows(data, field, place)
        try:
            # Python's own values stay as they are: NumPy would turn [1, "a"] into text, and round large integers.
            values = np.asarray(data, object if isinstance(data, list | tuple | str) and not field.shape else None)
            if values.dtype == object and field.shape and values.ndim == 1:
                values = np.array(values.tolist())
        except ValueError:
            raise StepError(f"{place} has rows of different shapes. Each must be {field.shape}.") from None
        if values.shape == field.shape:
            values = values[None]
        if values.shape[1:] != field.shape or not values.ndim:
            raise StepError(f"{place} has the shape {values.shape}, but a row of it must be {field.shape}.")
        return coerce(values, field, place, allow_missing=is_imputed, value_format=self.value_formats.get(name))


def _plain_row(value: Any, dtype: np.dtype[Any]) -> Values | None:
    """One value as a column, at a small part of the cost of `coerce`; None if it does not fit."""
    if dtype.kind == "O":
        return DictionaryArray(_ONE_CODE, np.array([value or ""], object))
    try:
        return np.array([value], dtype)
    except OverflowError:
        return None


def _as_stored(values: Values, field: Field) -> Array:
    array = tables.plain(values)
    return array.copy() if array.dtype == field.dtype else np.rint(array).astype(field.dtype)


def _warn_of_losses(joined: Array, slots: list[float_losses.LossySlot], table: Table) -> None:
    """NaN is left out, since the caller passed a missing value and sees it in the result."""
    if (np.abs(joined) >= float_losses.exact_limit(joined.dtype)).any():
        losses = float_losses.count_losses(slots, table)
        for message in float_losses.loss_warnings({key: count for key, count in losses.items() if key[0] != "nan"}):
            warn(message)
