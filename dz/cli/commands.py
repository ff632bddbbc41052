"""The subcommands and their arguments."""

import dataclasses
from typing import Any, TypeVar

import click

import dz
from dz.cli import options, terminal
from dz.cli.failures import ReportingGroup
from dz.cli.options import SectionedCommand

Record = TypeVar("Record")


@click.group(cls=ReportingGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(dz.__version__, prog_name="dz", message="%(prog)s %(version)s")
@click.option("--traceback", is_flag=True, help="Show Python's traceback for an error.")
def main(traceback: bool) -> None:
    """Turn files that do not fit in memory into shuffled training batches, through Dask and Zarr."""


@main.command(cls=SectionedCommand)
@click.argument("source", nargs=-1, required=True)
@click.option("--rows", default=5, show_default=True, help="How many rows to show.", **options.POSITIVE)
@options.reading
@options.storage
def inspect(source: tuple[str, ...], rows: int, **given: Any) -> None:
    """Show a source's format, columns and first rows.

    SOURCE is a file, a folder or a quoted glob, on disk or at a URL.
    """
    from dz.cli import inspecting

    inspecting.show(source, rows, given)


@main.command(cls=SectionedCommand)
@click.argument("source", nargs=-1, required=True)
@click.argument("store")
@options.recipe
@options.writing
@options.reading
@options.storage
def build(source: tuple[str, ...], store: str, **given: Any) -> None:
    """Build a store from files, or from a pipeline in a Python file.

    A table gets the usual recipe, as fields x and y. Array files are converted as they are. Either way, what is
    printed is a Python program that builds the same store.

    \b
      dz build sales.csv sales.zarr --target churn --split train=0.8,val=0.2
      dz build 'images/{label}/*.npz' images.zarr --target label --shuffle
      dz build pipeline.py clicks.zarr --workers 4
    """
    from dz.cli import building, recipe, writing

    building.build(source, _take(recipe.RecipeOptions, given), _take(writing.WriteOptions, given, store=store), given)


@main.command(cls=SectionedCommand)
@click.argument("store")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every source and skipped row.")
@click.option("--html", metavar="FILE", help="Write a page of charts, from a sample of each split.")
@options.storage
def info(store: str, as_json: bool, html: str | None, storage_options: dict[str, Any] | None) -> None:
    """Show a store's splits, fields, recipe and sources."""
    from dz.cli import report

    opened = dz.open(store, storage_options=storage_options)
    if html is not None:
        from dz.cli.page import document

        document.write(opened, html, storage_options)
    report.show(opened, as_json=as_json)


@main.command(cls=SectionedCommand)
@click.argument("store")
@options.storage
def verify(store: str, storage_options: dict[str, Any] | None) -> None:
    """Check every shard of a store against its checksums."""
    from dz.core.units import format_bytes

    opened = dz.open(store, storage_options=storage_options)
    opened.verify()
    rows = sum(map(len, opened.values()))
    terminal.result(f"{opened.location} is intact: {rows:,} rows, {format_bytes(opened.nbytes)} checked.")


@main.command(cls=SectionedCommand)
@click.argument("store")
@click.argument("source", nargs=-1, required=True)
@click.argument("new_store")
@click.option("--functions", metavar="FILE.py", help="The file that STORE was built from, if it has map steps.")
@options.writing
@options.reading
@options.storage
def apply(store: str, source: tuple[str, ...], new_store: str, functions: str | None, **given: Any) -> None:
    """Apply a store's fitted steps to new data.

    Nothing is fitted again. NEW_STORE has one split, train, with the rows of SOURCE in their order.
    """
    from dz.cli import applying, writing

    applying.apply(store, source, functions, _take(writing.WriteOptions, given, store=new_store), given)


@main.command(cls=SectionedCommand)
@click.argument("store")
@click.option("--split", metavar="NAME", help="The split to read. [default: train]")
@click.option("--batch-size", default=None, help="[default: 1024, or fewer large rows]", **options.POSITIVE)
@click.option("--shuffle/--no-shuffle", default=True, help="[default: shuffle]")
@click.option(
    "--seconds",
    type=click.FloatRange(0),
    default=10,
    metavar="S",
    help="Stop sooner than the epoch ends. [default: 10]",
)
@click.option("--memory", default="512MB", show_default=True, help="What the loader may use.", **options.SIZE)
@click.option("--cache", metavar="FOLDER", help="A local folder for what is fetched.")
@options.storage
def bench(store: str, storage_options: dict[str, Any] | None, **settings: Any) -> None:
    """Measure the loader here, and say what limits it."""
    from dz.cli import speed

    speed.show(dz.open(store, storage_options=storage_options), **settings)


def _take(kind: type[Record], given: dict[str, Any], **more: Any) -> Record:
    """A dataclass of the options that it has fields for, which are removed from `given`."""
    names = [field.name for field in dataclasses.fields(kind) if field.name not in more]  # type: ignore[arg-type]
    return kind(**{name: given.pop(name) for name in names}, **more)
