"""The page around the cards. It is one file, with no script and nothing to fetch."""

import itertools
from collections.abc import Sequence
from importlib import resources

import dz
from dz.cli import report
from dz.cli.page import charts, sampling
from dz.cli.writing import lies_within
from dz.core.display import escape
from dz.core.units import format_bytes
from dz.errors import ArgumentError
from dz.storage import Location, StorageOptions

_MAX_CARDS = 240
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def write(store: "dz.Store", path: str, storage_options: StorageOptions) -> None:
    """Write the page of a store to a path or URL."""
    target = Location.of(path, storage_options)
    if lies_within(path, store):
        raise ArgumentError(f"The page {target} would lie inside the store. Give it another path.")
    target.put(render(store).encode())


def render(store: "dz.Store") -> str:
    """The page as HTML."""
    total = report.total_size(store)
    name = escape(store.path.rpartition("/")[2])
    tiles = {
        "rows": f"{total.rows:,}",
        "values in a row": f"{sum(field.size for field in store.fields.values()):,}",
        "stored, compact" if store.manifest.recipe["compact"] else "stored": format_bytes(total.stored_bytes),
        "as batches": format_bytes(total.batch_bytes),
        "skipped": f"{len(store.skipped):,}",
    }
    panels = {
        "splits": _table(report.split_table(store), "splits"),
        "fields": _table(report.field_table(store), "fields"),
    }
    lists = {
        title: "<pre>" + "\n".join(map(escape, lines)) + "</pre>"
        for title, lines in report.sections(store).items()
        if lines
    }
    style = resources.files(__package__).joinpath("style.css").read_text(encoding="utf-8")
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{name} · dz</title>
<style>{style}</style>
</head>
<body>
<h1>{name}</h1>
<p class="path">{escape(store.path)}</p>
<dl>{"".join(f"<div><dt>{label}</dt><dd>{value}</dd></div>" for label, value in tiles.items())}</dl>
{_panels(panels)}
{_columns(store, store.manifest.program["targets"])}
<h2>How it was made</h2>
{_panels(lists)}
</body>
</html>
"""


def _columns(store: "dz.Store", targets: Sequence[str]) -> str:
    shown = list(store)[: sampling.SPLITS]
    legend = "".join(f'<span class="key s{index}">{escape(split)}</span>' for index, split in enumerate(shown))
    columns = sampling.columns(store)
    cards = [
        (column.field if column.name != column.field else None, charts.card(column, column.field in targets))
        for column in itertools.islice(columns, _MAX_CARDS)
    ]
    groups = [
        ("" if field is None else f"<h3>Inside <code>{escape(field)}</code></h3>")
        + f'<div class="cards">{"".join(card for _, card in group)}</div>'
        for field, group in itertools.groupby(cards, lambda pair: pair[0])
    ]
    cut = f'<p class="about">Only the first {_MAX_CARDS} columns are drawn.</p>' if next(columns, None) else ""
    return (
        f'<h2>Columns{legend}</h2><p class="about">From up to {sampling.ROWS:,} rows spread over each split, fewer '
        f"where rows are large. Scaling and encoding are undone. A bar's figure is its share of {escape(shown[0])}.</p>"
        + "\n".join(groups)
        + cut
    )


def _panels(contents: dict[str, str]) -> str:
    panels = (f"<section><h3>{escape(title.capitalize())}</h3>{body}</section>" for title, body in contents.items())
    return f'<div class="panels">{"".join(panels)}</div>'


def _table(table: report.TextTable, kind: str) -> str:
    body = "".join(f"<tr>{''.join(f'<td>{escape(cell)}</td>' for cell in row)}</tr>" for row in table.rows)
    return f'<table class="{kind}"><tr>{"".join(f"<th>{title}</th>" for title in table.header)}</tr>{body}</table>'
