"""load_files, and its ops. They are the only ones that read anything but their table."""

import os
import posixpath
from abc import abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

from dz.core.arrays import MAX_FILE_BYTES, TEXT, BytesArray, Values, objects
from dz.core.schema import Array, Field, Schema
from dz.core.table import Table, plain
from dz.errors import ArgumentError, BadRowError, StepError, quoted
from dz.steps.base import Bound, ColumnStep, Findings, check_choice, show
from dz.steps.codec import Function, Functions
from dz.steps.op import ColumnOp, Effect, Irreversible, Op
from dz.steps.view import Column, View
from dz.storage import Location

Result = TypeVar("Result")


class UnusablePathError(Exception):
    """A cell names no file that may be read. The message completes the sentence "The path …"."""


@dataclass(frozen=True)
class Folder:
    """What paths are relative to. If it is `confining`, none may lead out of it; links inside it are followed."""

    location: Location
    confining: bool
    storage_options: Any = field(default=None, repr=False, compare=False)

    def __call__(self, path: str) -> Location:
        """The place of the file that a cell names."""
        if not path or "\0" in path:
            raise UnusablePathError("is no file's name")
        root = self.location
        is_absolute = "://" in path or path.startswith("/")
        if not self.confining:
            return Location.of(path if is_absolute else os.path.join(root.url, path), self.storage_options)
        inside = posixpath.normpath(path.removeprefix(root.url.rstrip("/") + "/") if is_absolute else path)
        if inside.startswith("/") or ":/" in inside or "::" in inside or inside.partition("/")[0] == "..":
            raise UnusablePathError(f"leads out of root={quoted(str(root))}")
        return root / inside

    def checked(self, path: str) -> Location:
        """The same, once it is known that a file is there and is not too large."""
        try:
            location = self(path)
        except ArgumentError:
            raise UnusablePathError("is no file's name") from None
        if (entry := location.stat()) is None:
            raise UnusablePathError(f"names no file: there is none at {location}")
        if entry.size > MAX_FILE_BYTES:
            raise UnusablePathError(f"names a file of more than {MAX_FILE_BYTES >> 20} MiB, which is the limit")
        return location

    def map_paths(self, function: Callable[[Location], Result], paths: Array) -> list[Result | UnusablePathError]:
        """`function` of each path's file, many at once where they are remote."""

        def attempt(path: str) -> Result | UnusablePathError:
            try:
                return function(self.checked(path))
            except UnusablePathError as error:
                return error

        if self.location.is_local and not any("://" in path for path in paths[:1]):
            return list(map(attempt, paths))
        with ThreadPoolExecutor(32, "dz-read") as pool:
            return list(pool.map(attempt, paths))


@dataclass(frozen=True)
class LoadFiles(ColumnStep):
    folder: Folder
    on_error: str = "raise"
    kind = "load_files"
    kinds = "O"

    def __post_init__(self) -> None:
        check_choice(self.kind, "on_error", self.on_error, ("raise", "skip"))

    def arguments(self) -> dict[str, Any]:
        root = {"root": self.folder.location.public_url} if self.folder.confining else {}
        return {name: value for name, value in super().arguments().items() if name != "folder"} | root

    def effects(self) -> list[Effect]:
        return [Effect.REWRITE, Effect.CALL] if self.on_error == "skip" else [Effect.CALL]

    def functions(self) -> Functions:
        """A store keeps no storage options, so an append is handed the folder as it is handed a function."""
        return {f"{self.kind}({show(self.cols)})": self.folder}

    def convert(self, view: View, name: str, column: Column, found: Any) -> tuple[ColumnOp, Column]:
        if column.expr.type.shape:
            raise StepError(f"{self.kind}: column {quoted(name)} is {column.expr.type}. It must hold one path a row.")
        target, (function_name,) = view.new_slot(name, Field(TEXT, is_bytes=True)), self.functions()
        root, given = self.folder.location.public_url, Function(function_name, self.folder)
        op = LoadFilesOp(name, column.expr, target, root, self.folder.confining, given)
        return op, replace(column, expr=target, inverses=(Irreversible(self.kind),))

    def bind(self, view: View, found: Findings) -> Bound:
        ops, after = super().bind(view, found)
        if self.on_error == "raise":
            return Bound(ops, after)
        loads = tuple(op for op in ops if isinstance(op, LoadFilesOp))
        return Bound([FindFilesOp(loads), *ops], after.with_other_rows())


@dataclass(frozen=True)
class LoadFilesOp(ColumnOp, kind="load_files", stored="column source target root confining given", since_format=2):
    """`given` holds the pipeline's own `Folder`. Without it, as in serving, `root` is read with no storage options."""

    root: str
    confining: bool
    given: Function
    effect = Effect.CALL

    @property
    def folder(self) -> Folder:
        given = self.given.call
        return given if isinstance(given, Folder) else Folder(Location(self.root), self.confining)

    def compute(self, values: Values) -> Values:
        paths = plain(values)
        files = self.folder.map_paths(Location.read, paths)
        for row, file in enumerate(files):
            if isinstance(file, UnusablePathError):
                advice = 'Mend it, or pass on_error="skip" to leave such rows out.'
                raise BadRowError(f"{self.problem(paths[row], file)} {advice}", row, hint={"on_error": "skip"})
        return BytesArray(objects(files))

    def problem(self, path: str, error: UnusablePathError) -> str:
        return f"load_files: the path {quoted(path)} in column {quoted(self.column)} {error}."


class FileProblem(NamedTuple):
    """Why a row is left out, and the path of its file if that is known."""

    path: str | None
    reason: str


class SkipOp(Op):
    """Leaves out the rows that the ops after it would refuse. The store lists them."""

    effect = Effect.REWRITE
    serves = False
    label: ClassVar[str]  # Of its progress.
    task_rows: ClassVar[int]

    @abstractmethod
    def problems(self, table: Table) -> dict[int, FileProblem]:
        """The rows to leave out."""

    def with_paths(self, earlier: Sequence[Op], present: Schema) -> Self:
        """The op, told where to find its files' paths, given the ops before it and the slots that rows still have."""
        return self


@dataclass(frozen=True)
class FindFilesOp(SkipOp, kind="find_files", stored="loads", since_format=2):
    """Keeps the rows whose files `loads` can read."""

    loads: tuple[LoadFilesOp, ...]
    label = "Finding files"
    task_rows = 10_000  # Each takes a request.

    def reads(self) -> Sequence[str]:
        return [slot for load in self.loads for slot in load.reads()]

    def when_empty(self) -> str:
        return "None of its files was found. Check root=."

    def problems(self, table: Table) -> dict[int, FileProblem]:
        found = {}
        for load in self.loads:
            paths = plain(load.source.evaluate(table))
            for row, result in enumerate(load.folder.map_paths(lambda location: None, paths)):
                if result is not None:
                    found[row] = FileProblem(paths[row], load.problem(paths[row], result))
        return found
