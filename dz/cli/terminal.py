"""Results to stdout, and all else to stderr. Users' text is neither markup nor control characters."""

import sys
from collections.abc import Iterable, Sequence

import click

from dz.errors import printable


def result(text: object = "") -> None:
    click.echo(_clean(text))


def tell(kind: str, message: object) -> None:
    """A `Note`, a `Warning` or an `Error`."""
    colour = {"Note": "cyan", "Warning": "yellow"}.get(kind, "red")
    # While a progress bar is up, `sys.stderr` is a stand-in that prints above it.
    click.echo(f"{click.style(f'{kind}:', fg=colour, bold=True)} {_clean(message)}", file=sys.stderr)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], right: Sequence[int] = ()) -> None:
    """A table whose columns number `right` are aligned as numbers. In a pipe, no cell is wrapped."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    shown = Table(box=None, pad_edge=False, header_style="bold")
    for index, title in enumerate(header):
        shown.add_column(Text(printable(title)), justify="right" if index in right else "left", overflow="fold")
    for row in rows:
        shown.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 10_000, force_jupyter=False)
    with console.capture() as captured:
        console.print(shown)
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))


def _clean(text: object) -> str:
    return "\n".join(map(printable, str(text).split("\n")))
