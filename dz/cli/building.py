"""`dz build`."""

import functools
import shlex
from collections.abc import Sequence

import click
import numpy as np

import dz
from dz.cli import calls, failures, formats, options, recipe, script, terminal
from dz.cli.writing import WriteOptions
from dz.errors import quoted, warn

_SCAN_BYTES = 1 << 20

_note = functools.partial(terminal.tell, "Note")


def build(
    paths: Sequence[str], recipe_options: recipe.RecipeOptions, output: WriteOptions, reading: formats.ReadOptions
) -> None:
    """Build a store from data files, printing its recipe, or from the one Python file in `paths`."""
    storage_options = reading["storage_options"]
    if len(paths) == 1 and paths[0].endswith(".py"):
        _refuse_options_for_data_files()
        click.get_current_context().meta[failures.FROM_FILE] = True
        terminal.result(output.run(script.load(paths[0]), storage_options))
        return
    read = formats.read_call(paths, reading)
    chain = [read, *recipe.steps(read, recipe_options, output.base(storage_options), _note)]
    pipeline = calls.pipeline(chain)
    program = calls.program(chain, output.write(storage_options))
    terminal.result(program)
    if "import os" in program.splitlines():
        _note("What may be a secret is not printed: the recipe reads it from the environment.")
    outcome = output.run(pipeline, storage_options)
    # As comments, so that all of stdout is a program.
    terminal.result("\n".join(f"# {line}" for line in str(outcome).split("\n")))
    if isinstance(outcome, dz.Store) and chain[-1].name == "select":
        _check_labels(outcome, chain[-1].kwargs["y"])


def _refuse_options_for_data_files() -> None:
    ctx = click.get_current_context()
    for option in ctx.command.params:
        is_given = ctx.get_parameter_source(option.name or "") is click.core.ParameterSource.COMMANDLINE
        if is_given and options.section_of(option) in options.FOR_DATA_FILES:
            raise click.UsageError(f"{option.opts[0]} is for data files. A Python file says that in its pipeline.")


def _check_labels(store: "dz.Store", target: str) -> None:
    """Warn of what the first rows could not show: that the target has another type further on, or is not finite."""
    labels, source = store.fields["y"], store.preprocessor().columns[target]
    if source.is_text != (labels.categories is not None):
        kind, state = ("text", "not encoded") if source.is_text else ("float", "encoded")
        warn(
            f"The target {quoted(target)} is {source} over the whole input but not in its first rows, so y is "
            f"{state}. Build again with --overwrite --types {shlex.quote(f'{target}={kind}')}."
        )
    if labels.dtype.kind != "f":
        return
    nan_count = infinite_count = 0
    batch_size = max(1, _SCAN_BYTES // labels.row_bytes)
    for dataset in store.values():
        for batch in dataset.loader(batch_size, fields="y", rank=0, world_size=1):
            nan_count += int(np.isnan(batch["y"]).sum())
            infinite_count += int(np.isinf(batch["y"]).sum())
    if nan_count:
        warn(f"y is NaN in {nan_count:,} rows. To leave them out, build again with --skip-label '' --overwrite.")
    if infinite_count:
        warn(
            f"y is infinite in {infinite_count:,} rows. To leave them out, build again with --skip-label inf "
            "--skip-label -inf --overwrite."
        )
