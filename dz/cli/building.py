"""`dz build` and `dz apply`."""

import functools
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import click
import numpy as np

import dz
from dz.cli import calls, failures, formats, recipe, script, terminal
from dz.cli.cluster import client_for
from dz.core.display import Shown
from dz.errors import ArgumentError, quoted, warn
from dz.steps.functions import FunctionStep
from dz.storage import Location, StorageOptions
from dz.store.manifest import find_manifest
from dz.store.reader import StoreReader

# Options that say what a cell means. Others say how one file was saved, which the next need not share.
_CELL_OPTIONS = ("missing", "decimal", "date_format")
_SCAN_ROWS = 1 << 16

_note = functools.partial(terminal.tell, "Note")


@dataclass(frozen=True)
class Output:
    """The store, and the options under "Writing"."""

    store: str
    dry_run: bool
    append: bool
    overwrite: bool
    compact: bool
    workers: int | None
    scheduler: str | None
    memory: str | None
    scratch: str | None
    progress: bool | None

    def __post_init__(self) -> None:
        if self.append and self.overwrite:
            raise click.UsageError("Pass --append or --overwrite, not both.")
        if self.workers is not None and self.scheduler is not None:
            raise click.UsageError("Pass --workers or --scheduler, not both.")

    def write(self, storage_options: StorageOptions) -> calls.Call:
        remote = "://" in self.store or "://" in (self.scratch or "")
        return calls.call(
            "write",
            calls.path(self.store, "STORE_URL"),
            mode="append" if self.append else "overwrite" if self.overwrite else None,
            compact=self.compact or None,
            memory=self.memory,
            scratch=self.scratch and calls.path(self.scratch, "SCRATCH_URL"),
            storage_options=calls.storage(storage_options) if remote else None,
        )

    def run(self, pipeline: "dz.Pipeline", storage_options: StorageOptions) -> Shown:
        """The store; in a dry run, the plan."""
        if self.dry_run:
            return pipeline.plan(memory=self.memory) if self.memory else pipeline.plan()
        click.get_current_context().meta[failures.RESUMES] = True
        with client_for(self.workers, self.scheduler) as client:
            store: Shown = self.write(storage_options).on(pipeline, client=client, progress=self.progress)
        return store


def build(paths: Sequence[str], wishes: recipe.Wishes, output: Output, reading: Mapping[str, Any]) -> None:
    storage_options = reading["storage_options"]
    if len(paths) == 1 and paths[0].endswith(".py"):
        _refuse_options({**vars(wishes), **reading})
        click.get_current_context().meta[failures.FROM_FILE] = True
        terminal.result(output.run(script.load(paths[0]), storage_options))
        return
    read = formats.reader(paths, reading)
    base = find_manifest(Location.of(output.store, storage_options)) if output.append else None
    chain = [read, *recipe.steps(read, wishes, base, _note)]
    pipeline = calls.pipeline(chain)
    program = calls.program(chain, output.write(storage_options))
    terminal.result(program)
    if "\nimport os\n" in f"\n{program}":
        _note("What may be a secret is not printed: the recipe reads it from the environment.")
    outcome = output.run(pipeline, storage_options)
    # As comments, so that all of stdout is a program.
    terminal.result("\n".join(f"# {line}" for line in str(outcome).split("\n")))
    if isinstance(outcome, dz.Store) and chain[-1].name == "select":
        _check_labels(outcome, chain[-1].kwargs["y"])


def apply(store: str, paths: Sequence[str], functions: str | None, output: Output, reading: Mapping[str, Any]) -> None:
    fitted = dz.open(store, storage_options=reading["storage_options"])
    if fitted.location == Location.of(output.store):
        raise ArgumentError(f"The new store would take the place of {fitted.location}. Give it another path.")
    needed = {step["step"] for step in fitted.manifest.recipe["steps"]} & {"map", "flat_map"}
    if needed and functions is None:
        raise ArgumentError(
            f"{fitted.location} has a {min(needed)} step, and a store holds no code. Pass --functions with the Python "
            "file that defines its pipeline."
        )
    steps = script.load(functions).steps if functions else ()
    preprocessor = fitted.preprocessor({step.name: step.fn for step in steps if isinstance(step, FunctionStep)})
    read = formats.reader(paths, reading)
    if read.name == "read_csv":
        read = _as_before(read, fitted.manifest.recipe["source"], preprocessor)
    terminal.result(output.run(read.on(dz).apply(preprocessor), reading["storage_options"]))


def _as_before(read: calls.Call, source: Mapping[str, Any], preprocessor: "dz.Preprocessor") -> calls.Call:
    """Cells must mean what they meant to the fit: `-999` is missing again, and the category `7.50` is still text."""
    earlier = {name: source[name] for name in _CELL_OPTIONS if name in source}
    options = {name: value for name, value in read.kwargs.items() if name != "on_error"}
    present = replace(read, name="detect_csv", args=_first(read.args), kwargs=options).on(dz).columns
    if isinstance(formats := earlier.get("date_format"), Mapping):
        earlier["date_format"] = {name: formats[name] for name in formats if name in present} or None
    kinds = {name: {"O": "text", "M": "datetime"}.get(f.dtype.kind) for name, f in preprocessor.columns.items()}
    types = {name: kind for name, kind in kinds.items() if kind and name in present} | read.kwargs.get("types", {})
    return replace(read, kwargs={**earlier, **read.kwargs, "types": types or None})


def _first(args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (args[0][0],) if isinstance(args[0], list) else args


def _refuse_options(values: Mapping[str, Any]) -> None:
    ctx = click.get_current_context()
    for option in ctx.command.params:
        given = ctx.get_parameter_source(option.name or "") is click.core.ParameterSource.COMMANDLINE
        if given and option.name in values and option.name != "storage_options":
            raise click.UsageError(f"{option.opts[0]} is for data files. A Python file says that in its pipeline.")


def _check_labels(store: "dz.Store", target: str) -> None:
    """Warn of what the first rows could not show: that the target has another type further on, or gaps."""
    labels, source = store.fields["y"], store.preprocessor().columns[target]
    if source.is_text != (labels.categories is not None):
        kind = "text" if source.is_text else "float"
        warn(
            f"The target {quoted(target)} is {source} over the whole input but not in its first rows, so y is "
            f"{'not ' * source.is_text}encoded. Build again with --overwrite --types {shlex.quote(f'{target}={kind}')}."
        )
    if labels.dtype.kind != "f":
        return
    gaps = 0
    for split in store:
        reader = StoreReader(store.location, store.manifest, split)
        for start in range(0, len(reader), _SCAN_ROWS):
            rows = np.arange(start, min(start + _SCAN_ROWS, len(reader)))
            gaps += int(np.isnan(reader.take(rows, ["y"])["y"]).sum())
    if gaps:
        warn(f"y is NaN in {gaps:,} rows. To leave them out, build again with --skip-label '' --overwrite.")
