"""The interface of a source, and what a build offers it in return."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

from dz.core.rows import Rows
from dz.core.schema import Field, Schema
from dz.core.table import Table
from dz.steps.base import Step
from dz.storage import File, Location

Item = TypeVar("Item")
Result = TypeVar("Result")

# A source's `kind` and its options, by the names that users pass them under.
Description: TypeAlias = dict[str, Any]


class Part(NamedTuple):
    """The unit that `append` adds: one file, files that were paired, or data in memory.

    Attributes
    ----------
    name
        The (first) file's `public_url`; for data in memory, `memory:` and a digest of the content.
    files
        Every file that the rows depend on. A build takes the part as unchanged if these are.
    tag
        JSON for the source's own use, such as the values of placeholders. It must hold no secret.
    """

    name: str
    files: tuple[File, ...] = ()
    tag: Any = None


class Listing(NamedTuple):
    """A source's parts in order, and the public URL of the folder that their names are taken relative to."""

    root: str
    parts: list[Part]


class Sample(NamedTuple):
    """The first rows of a source.

    Attributes
    ----------
    rows
        An estimate of how many the whole source has.
    staged
        Whether a build copies the source to scratch.
    counts
        How many rows of `table` came from each of the first parts.
    path_columns
        As in `OpenedSource`.
    """

    table: Table
    rows: int
    staged: bool
    counts: Sequence[int] = ()
    path_columns: Sequence[str] = ()


@dataclass(frozen=True)
class SourceState:
    """What the first build decided. An append reads new parts the same way, or raises."""

    schema: Schema
    notes: Any = None


@dataclass(frozen=True)
class OpenedSource:
    """A source as rows of known length.

    Attributes
    ----------
    counts
        The rows that came from each part.
    skipped
        What `on_error="skip"` left out: dicts with `file`, `reason`, and for a row its `line`.
    notes
        JSON that comes back as `SourceState.notes` in an append.
    path_columns
        The columns that are there only because the paths give them and a step names them.
    """

    rows: Rows
    counts: Sequence[int]
    skipped: list[dict[str, Any]] = field(default_factory=list)
    notes: Any = None
    path_columns: Sequence[str] = ()


class TaskOutput(NamedTuple, Generic[Result]):
    """A finished task: the scratch object that was its to write, and what it returned."""

    out: Location
    result: Result


class StageRunner(Protocol):
    """Runs a source's tasks. Given the same parts, a source must ask for the same tasks in the same order."""

    scratch: Location  # The build's own folder for temporary files.
    final_checks: list[Callable[[], None]]  # Called once every row is read, before an old store is given up.

    @property
    def task_bytes(self) -> int:
        """The bytes of rows that one task may hold at a time. It must not change any result."""

    def run(
        self,
        label: str,
        task: Callable[[Item, Location], Result],
        items: Sequence[Item],
        count: Callable[[Result], int] | None = None,
        *,
        returns: Any = Any,
    ) -> list[TaskOutput[Result]]:
        """Call `task(item, out)` for each item through Dask, unless an earlier run of this build already did.

        `task` and the items are pickled. It may write the one object `out` (see `dz.storage.scratch`), and returns a
        small record of the type `returns` (see `dz.core.records`), which is kept as its checkpoint. `count` tells the
        progress bar how many rows a result stands for. Of several errors, the one from the earliest item is raised.
        """

    def compute(
        self, label: str, task: Callable[[Any, Location], Result], delayed: Sequence[Any], *, returns: Any = Any
    ) -> list[TaskOutput[Result]]:
        """Like `run`, for items that are `dask.delayed` values of one graph, which is computed once."""


class ColumnUsage(Protocol):
    """What a pipeline's steps do with its source's columns."""

    def names(self, column: str) -> bool:
        """Whether a step spells out this name while it can still only mean a column of the source."""

    def needs(self, column: str, field: Field | None) -> bool:
        """Whether the column's values may matter. `field` is None for a type that dz cannot hold.

        A column that is not needed stays in the schema, since a step may name it, but its values are never asked for.
        """

    def preceded_by(self, steps: Sequence[Step]) -> "ColumnUsage":
        """The usage if these steps came first."""


class Source(ABC):
    """An immutable description of an input. Making one reads nothing, and checks its options."""

    @abstractmethod
    def describe(self) -> Description:
        """`{"kind": "read_csv", ...}` with the options that change the rows: no paths, no tuning, no secrets."""

    @abstractmethod
    def list(self) -> Listing:
        """Find the parts, reading none of them. Finding none is a `SourceError`."""

    @abstractmethod
    def sample(self, parts: Sequence[Part], rows: int) -> Sample:
        """Up to `rows` first rows, at once, and fewer where they would pass some tens of megabytes."""

    @abstractmethod
    def open(self, parts: Sequence[Part], runner: StageRunner, state: SourceState | None = None, /) -> OpenedSource:
        """The rows of `parts`: all of a listing, or in an append the new ones, with the `state` of the first build."""

    def for_usage(self, usage: ColumnUsage) -> "Source":
        """This source as those steps need it. Every build and preview calls this first. `describe` must not change."""
        return self

    def tuning(self) -> object:
        """The options that change how `open` cuts its tasks, but not the rows. A rerun with others stages again."""
        return None

    def direct(self, parts: Sequence[Part]) -> OpenedSource | None:
        """The rows with no task and no copy, for sources that allow random access at a fair cost."""
        return None

    def __str__(self) -> str:
        """The call as a user would write it, in short, for printing a pipeline."""
        return f"{self.describe()['kind']}(…)"
