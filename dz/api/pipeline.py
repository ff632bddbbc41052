"""`Pipeline`: a source and the steps that are to be applied to it, and the ways to run them."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Self

from dz.api.column_steps import ColumnSteps
from dz.api.images import ImageSteps
from dz.api.list_steps import ListSteps
from dz.api.lookup_steps import LookupSteps
from dz.api.row_steps import RowSteps
from dz.api.split_steps import SplitSteps
from dz.api.wrong_calls import LeadsToLoader
from dz.core.display import Shown
from dz.core.garbage import without_garbage_collection
from dz.core.head import Head
from dz.core.units import parse_bytes
from dz.errors import ArgumentError
from dz.plan.usage import StepUsage
from dz.sources.base import Source
from dz.steps import rules
from dz.steps.base import Step, check_step_int
from dz.storage import Location, PathLike, StorageOptions

if TYPE_CHECKING:
    from dz.api.dataset import Dataset
    from dz.api.store import Store
    from dz.plan.estimate import Plan


class _DefaultMemory(str):
    """A task's memory when the user names none. A huge build may take more, if its workers have it."""


MEMORY = _DefaultMemory("256MB")


@dataclass(frozen=True, repr=False, eq=False)
class Pipeline(ColumnSteps, ImageSteps, ListSteps, SplitSteps, LookupSteps, RowSteps, Shown, LeadsToLoader):
    """A source and the steps to apply to it. Get one from `dz.read_csv` or any other source.

    It is immutable and lazy: each step returns a new one, and nothing is read until `head`, `plan`, `write` or
    `dataset`. Steps that learn from the rows are fitted on the `train` split alone.

    Examples
    --------
    >>> pipeline = dz.from_numpy({"age": [20.0, 40.0], "paid": [0, 1]}).target("paid").standardize(dz.numeric())
    >>> pipeline.write("people.zarr")["train"][:]
    {'age': array([-1.,  1.]), 'paid': array([0, 1])}
    """

    source: Source
    steps: tuple[Step, ...] = ()
    _way_to_loader = 'pipeline.write(path)["train"].loader(batch_size)'

    def summary(self) -> tuple[str, list[tuple[str, str]]]:
        steps = [(str(number), str(step)) for number, step in enumerate(self.steps, 1)]
        return "dz.Pipeline", [("source", str(self.source)), *steps]

    def _then(self, step: Step) -> Self:
        rules.check_next(self.steps, step)
        return replace(self, steps=(*self.steps, step))

    def _used_source(self) -> Source:
        return self.source.for_usage(StepUsage(self.steps))

    def _loaded_steps(self) -> tuple[Step, ...]:
        return tuple(step.loaded() for step in self.steps)

    def head(self, n: int = 5) -> Head:
        """The first rows of `train`, at once. Steps are fitted on a sample, so widths may differ from a build's.

        Parameters
        ----------
        n
            How many rows.

        Returns
        -------
        Head
            A dict of arrays, which prints as a table.

        Examples
        --------
        >>> dz.from_numpy({"x": np.arange(1000)}).head(3)
        x
        int64
        0
        1
        2
        """
        from dz.execute import preview

        count = check_step_int("head", "n", n, 0)
        return preview.head(self._used_source(), self._loaded_steps(), count)

    def plan(self, *, memory: int | str = MEMORY) -> "Plan":
        """The stages that `write` would run, and estimates of what they take, from a sample. Nothing is written.

        Parameters
        ----------
        memory
            As for `write`.

        Returns
        -------
        Plan
            It prints as a table.

        Examples
        --------
        >>> plan = dz.from_numpy({"x": np.arange(1000.0)}).standardize("x").shuffle().plan()
        >>> plan.rows, [stage.name for stage in plan.stages]
        (1000, ['1 read', '2 fit standardize', '3 shuffle', '4 write', '5 commit'])
        """
        from dz.execute import preview

        source, task_memory = self._used_source(), parse_bytes(memory, "memory")
        return preview.plan(source, source.list(), self._loaded_steps(), task_memory)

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
        path
            A folder on disk or in a bucket.
        mode
            `"create"` builds, finishes an unfinished build of the same recipe and inputs, or returns one that is
            complete. `"append"` adds the source files that the store does not hold yet, with the stored fit.
            `"overwrite"` replaces a dz store once the new one is written, and deletes nothing else.
        compact
            Store columns as they are before `one_hot`, `multi_hot`, `polynomial`, `pad`, `decode_image`, `window` and
            `select` expand them. Readers get the same rows.
        client
            A `distributed.Client`. By default the active one, and else Dask's threaded scheduler.
        memory
            What one task may use. Left out, it grows for an input of terabytes, as far as the workers' memory allows.
        scratch
            A folder for staged files, which are gone after the commit. By default they lie inside the store.
        progress
            Whether to show progress bars. By default on a terminal and in a notebook.
        storage_options
            For the store and for scratch.

        Returns
        -------
        Store
            The finished store.

        Examples
        --------
        >>> store = dz.from_numpy({"x": np.arange(3)}).write("x.zarr")
        >>> len(dz.from_numpy({"x": np.arange(3, 5)}).write("x.zarr", mode="append")["train"])
        5
        """
        with without_garbage_collection():
            from dz.api.store import Store
            from dz.execute import job
            from dz.execute.progress import progress_for
            from dz.execute.request import WriteRequest
            from dz.execute.runner import runner_for

        if not isinstance(mode, str) or mode not in ("create", "append", "overwrite"):
            raise ArgumentError(f'mode must be "create", "append" or "overwrite", not {mode!r}.')
        request = WriteRequest(
            source=self._used_source(),
            steps=self._loaded_steps(),
            store=Location.of(path, storage_options),
            mode=mode,
            compact=bool(compact),
            runner=runner_for(client),
            memory=parse_bytes(memory or MEMORY, "memory"),
            scratch=None if scratch is None else Location.of(scratch, storage_options),
            progress=progress_for(progress),
            may_raise_memory=isinstance(memory or MEMORY, _DefaultMemory),
        )
        return Store(request.store, job.write(request))

    def dataset(self) -> "Dataset":
        """Read a source such as `.npy` or Zarr in place, with no store, if no step needs a pass over all the rows.

        Returns
        -------
        Dataset
            The steps run as its rows are read.

        Examples
        --------
        >>> np.save("x.npy", np.arange(10))
        >>> dz.read_npy("x.npy").cast("x", "float32").dataset()[3]
        {'x': np.float32(3.0)}
        """
        from dz.api.dataset import Dataset
        from dz.execute.direct import DirectRun

        run = DirectRun(self._used_source(), self.steps)
        run.run()
        return Dataset.of_rows(run.rows, run.fields, run.exprs, run.identity(), run.content_key())
