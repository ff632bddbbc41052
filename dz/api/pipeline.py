"""`Pipeline`: a source and the steps that are to be applied to it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from dz.core.display import Shown
from dz.core.schema import Array, Batch
from dz.core.units import parse_bytes
from dz.errors import ArgumentError, quoted
from dz.plan.usage import StepUsage
from dz.sources.base import Source
from dz.steps import categories, columns, derived, functions, rules, scaling
from dz.steps.base import Step, StepArgumentError, whole_number
from dz.steps.kernels import TIME_PARTS
from dz.steps.order import Shuffle, Split, SplitAt, Window
from dz.steps.selectors import Cols, frozen
from dz.steps.serving import Apply, Preprocessor
from dz.storage import Location, PathLike, StorageOptions

if TYPE_CHECKING:
    from dz.api.dataset import Dataset
    from dz.api.store import Store
    from dz.execute.plan import Plan

MEMORY = "256MB"
# A task holds its rows, their sorted copy, and what it is reading and writing.
_COPIES_IN_A_TASK = 4

Row = dict[str, Any]


@dataclass(frozen=True, repr=False, eq=False)
class Pipeline(Shown):
    """Immutable and lazy: each step returns a new one, and nothing is read until `head`, `plan`, `write` or `dataset`.

    `cols` is a name, a list of names, or a selector such as `dz.numeric()`. Steps are fitted on the `train` split
    alone. A user's function must be deterministic and treat rows independently; its step's `name` is what messages
    and `Store.preprocessor` call it, and its `version`, if given, stands for its code when a build is run again.
    """

    source: Source
    steps: tuple[Step, ...] = ()

    def summary(self) -> tuple[str, list[tuple[str, str]]]:
        return "dz.Pipeline", [("source", str(self.source)), *((str(n), str(s)) for n, s in enumerate(self.steps, 1))]

    def _used_source(self) -> Source:
        return self.source.for_usage(StepUsage(self.steps))

    def _then(self, step: Step) -> "Pipeline":
        rules.check_next(self.steps, step)
        return Pipeline(self.source, (*self.steps, step))

    def target(self, *names: str) -> "Pipeline":
        """Mark labels, which no selector matches."""
        return self._then(columns.Target(tuple(name for each in names for name in _names(each))))

    def split(self, fractions: Mapping[str, float], *, by: str | None = None, seed: int = 0) -> "Pipeline":
        """Split by a stable hash of the `by` column, which keeps a group together, or else of each row's place."""
        return self._then(Split(_copy(fractions), by, seed))

    def split_at(self, column: str, starts: Mapping[str, Any]) -> "Pipeline":
        """Begin each split at a time or a number, inclusive; earlier rows are `train`. Naive times are UTC."""
        return self._then(SplitAt(column, _copy(starts)))

    def impute(self, cols: Cols, strategy: str = "mean", *, value: Any = None) -> "Pipeline":
        """Fill gaps with the `"mean"`, the exact `"median"`, the `"most_frequent"` value, or a `"constant"`."""
        return self._then(scaling.Impute(frozen(cols), strategy, value))

    def standardize(self, cols: Cols, *, channel_axis: int | None = None) -> "Pipeline":
        """To mean 0 and population variance 1: over a whole column, or for each index of a row's `channel_axis`."""
        return self._then(scaling.Standardize(frozen(cols), channel_axis))

    def rescale(self, cols: Cols, *, channel_axis: int | None = None) -> "Pipeline":
        """Map the train split's least and greatest values to 0 and 1, without clipping."""
        return self._then(scaling.Rescale(frozen(cols), channel_axis))

    def encode(self, cols: Cols) -> "Pipeline":
        """Sorted categories to int64 codes. What is unseen or missing gets the next code, but raises in a target."""
        return self._then(categories.Encode(frozen(cols)))

    def one_hot(
        self, cols: Cols, *, max_categories: int | None = None, min_count: int | None = None, unknown: str = "zeros"
    ) -> "Pipeline":
        """Give each column a float32 last axis with a 1 at its category.

        Parameters
        ----------
        max_categories, min_count
            Keep only the most frequent categories, or those seen that often. The others count as unknown.
        unknown
            What an unseen or missing value gives: `"zeros"`, a `"bucket"` of its own at the end, or an `"error"`.
        """
        return self._then(categories.OneHotEncode(frozen(cols), max_categories, min_count, unknown))

    def bucketize(self, cols: Cols, bins: int | Sequence[float]) -> "Pipeline":
        """To int64 codes, by `bins` exact quantiles or by a list of edges. NaN gets the code after the last."""
        return self._then(
            categories.Bucketize(frozen(cols), tuple(map(float, bins)) if isinstance(bins, Iterable) else bins)
        )

    def hash_encode(self, cols: Cols, size: int) -> "Pipeline":
        """To int64 codes below `size`, by a stable hash."""
        return self._then(categories.HashEncode(frozen(cols), size))

    def polynomial(self, cols: Cols, degree: int = 2) -> "Pipeline":
        """Add the column `polynomial`: the products of 2 up to `degree` factors, squares included."""
        return self._then(derived.Polynomial(frozen(cols), degree))

    def time_features(self, cols: Cols, *, parts: str | Sequence[str] | None = None) -> "Pipeline":
        """Times to the sine and cosine of each of `parts`: by default `hour`, `weekday`, `day` and `month`."""
        return self._then(derived.TimeFeatures(frozen(cols), TIME_PARTS if parts is None else _names(parts)))

    def cast(self, cols: Cols, dtype: Any) -> "Pipeline":
        """Change the type. A value that the new one cannot hold raises."""
        return self._then(derived.Cast(frozen(cols), derived.as_dtype(dtype)))

    def drop(self, cols: Cols) -> "Pipeline":
        """Leave columns out."""
        return self._then(columns.Drop(frozen(cols)))

    def rename(self, mapping: Mapping[str, str]) -> "Pipeline":
        """Rename columns, from old to new. They keep their places and marks."""
        return self._then(columns.Rename(dict(mapping)))

    def map(self, fn: Callable[[Batch], Batch], *, name: str | None = None, version: object = None) -> "Pipeline":
        """Replace each batch by `fn(batch)`, which has the same rows."""
        return self._then(functions.MapStep(fn, *self._naming("map", fn, name, version)))

    def flat_map(
        self, fn: Callable[[Batch], Batch | Iterable[Batch]], *, name: str | None = None, version: object = None
    ) -> "Pipeline":
        """Replace each batch by the batch of any length that `fn` returns, or by those that it yields."""
        return self._then(functions.FlatMapStep(fn, *self._naming("flat_map", fn, name, version)))

    def filter(self, fn: Callable[[Batch], Array], *, name: str | None = None, version: object = None) -> "Pipeline":
        """Keep the rows where the bool array `fn(batch)` is true."""
        return self._then(functions.FilterStep(fn, *self._naming("filter", fn, name, version)))

    def augment(
        self,
        fn: Callable[[Row, int, np.random.Generator], Row],
        copies: int,
        *,
        only: str | Sequence[str] | None = "train",
        seed: int = 0,
        name: str | None = None,
        version: object = None,
    ) -> "Pipeline":
        """Replace each row of the splits `only` (None for all) by `fn(row, copy, rng)` for each `copy` from 0.

        `rng` depends on the seed, the row and the copy alone.
        """
        naming, splits = self._naming("augment", fn, name, version), None if only is None else _names(only)
        return self._then(functions.AugmentStep(fn, *naming, copies, splits, seed))

    def window(
        self,
        cols: Cols,
        size: int,
        *,
        stride: int = 1,
        by: str | Sequence[str] | None = None,
        order: str | None = None,
        max_gap: Any = None,
        target: str | None = None,
        horizon: int = 1,
    ) -> "Pipeline":
        """Make a row of every `size` neighbouring rows, in which each of `cols` gains a first axis.

        Other columns keep the last row's value. Rows come sorted by `by` and then `order`.

        Parameters
        ----------
        by, max_gap
            A window and its target never cross a group, a step in `order` above `max_gap` (a number, a duration, or
            text such as `"1h"`), or a split.
        target, horizon
            The column whose value, `horizon` rows after the window's last, becomes the new column `"target"`.
        """
        groups = () if by is None else _names(by)
        return self._then(Window(frozen(cols), size, stride, groups, order, max_gap, target, horizon))

    def shuffle(self, seed: int = 0) -> "Pipeline":
        """Shuffle each whole split uniformly."""
        return self._then(Shuffle(seed))

    def select(self, /, **fields: Cols) -> "Pipeline":
        """Name the stored fields. A column's name keeps it as it is; a list or a selector joins columns as float32."""
        return self._then(columns.Select({name: frozen(cols) for name, cols in fields.items()}))

    def apply(self, preprocessor: Preprocessor) -> "Pipeline":
        """Apply another store's fitted steps, from its `preprocessor()`, without fitting them again."""
        if not isinstance(preprocessor, Preprocessor):
            raise StepArgumentError(f"apply: expected store.preprocessor(), found {type(preprocessor).__name__}.")
        return self._then(Apply(preprocessor))

    def _naming(self, kind: str, fn: Any, name: str | None, version: object) -> tuple[str, str | None]:
        taken = {step.name: step.fn for step in self.steps if isinstance(step, functions.FunctionStep)}
        if name is None:
            own = getattr(fn, "__name__", "")
            name = base = own if own.isidentifier() else kind
            while taken.get(name, fn) is not fn:
                name = f"{base}_{2 if name == base else int(name.rpartition('_')[2]) + 1}"
        elif taken.get(name, fn) is not fn:
            raise StepArgumentError(f"{kind}: another function has the name {quoted(name)}. Give each its own.")
        return str(name), None if version is None else str(version)

    def head(self, n: int = 5) -> Batch:
        """The first `n` rows of `train`, at once. Steps are fitted on a sample, so widths may differ from a build's."""
        from dz.execute import preview

        return preview.head(self._used_source(), self.steps, whole_number("head", "n", n, 0))

    def plan(self, *, memory: int | str = MEMORY) -> "Plan":
        """Estimate a build from a sample, writing nothing."""
        from dz.execute import preview

        source = self._used_source()
        return preview.plan(source, source.list(), self.steps, _task_bytes(memory))

    def write(
        self,
        path: PathLike,
        mode: Literal["create", "append", "overwrite"] = "create",
        *,
        compact: bool = False,
        client: Any = None,
        memory: int | str | None = MEMORY,
        scratch: PathLike | None = None,
        progress: bool | None = None,
        storage_options: StorageOptions = None,
    ) -> "Store":
        """Build a store, waiting for any other writer of it.

        Parameters
        ----------
        mode
            `"create"` builds, finishes an unfinished build of the same recipe and inputs, or returns one that is
            complete. `"append"` adds the source files that the store does not hold yet, with the stored fit.
            `"overwrite"` replaces a dz store, and deletes nothing else.
        compact
            Leave the trailing `one_hot`, `polynomial`, `window` and `select` steps to the reader.
        client
            A `distributed.Client`. By default the active one, and else Dask's threaded scheduler.
        memory
            What one task may use.
        scratch
            A folder for staged files, which are gone after the commit. By default they lie inside the store.
        progress
            Whether to show a bar for each round. By default on a terminal and in a notebook.
        storage_options
            For the store and for scratch.
        """
        from dz.api.store import Store
        from dz.execute import write
        from dz.execute.progress import progress_for
        from dz.execute.runner import runner_for

        if mode not in ("create", "append", "overwrite"):
            raise ArgumentError(f'mode must be "create", "append" or "overwrite", not {mode!r}.')
        store = Location.of(path, storage_options)
        request = write.Request(
            self._used_source(),
            self.steps,
            store,
            mode,
            bool(compact),
            runner_for(client),
            _task_bytes(memory or MEMORY),
            None if scratch is None else Location.of(scratch, storage_options),
            progress_for(progress),
        )
        return Store(store, write.write(request))

    def dataset(self) -> "Dataset":
        """A `Dataset` straight over `.npy` or Zarr sources, with no copy, if no step needs staging or fitting."""
        from dz.api.dataset import Dataset
        from dz.execute.direct import direct_rows

        rows, view, identity = direct_rows(self._used_source(), self.steps)
        fields = {name: column.field for name, column in view.columns.items()}
        return Dataset.of_rows(rows, fields, {name: column.expr for name, column in view.columns.items()}, identity)


def _task_bytes(memory: int | str) -> int:
    return max(1, parse_bytes(memory, "memory") // _COPIES_IN_A_TASK)


def _names(names: str | Iterable[str]) -> tuple[str, ...]:
    return tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)


def _copy(mapping: Any) -> Any:
    return dict(mapping) if isinstance(mapping, Mapping) else mapping
