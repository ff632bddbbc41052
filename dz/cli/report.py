"""`dz info`: what a store holds and how it was made, as text, as JSON, and as the tables of the page."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any, NamedTuple, TypedDict

import dz
from dz.cli import terminal
from dz.core.schema import Field, row_bytes
from dz.core.units import format_bytes
from dz.errors import listed, printable

_MAX_LINES = 10  # Of sources and of skipped rows.
_MAX_FIELDS = 100
_HIDDEN_ARGUMENTS = ("step", "kind", "code")
_POSITIONAL_ARGUMENTS = ("cols", "fields", "fractions", "mapping")


@dataclass(frozen=True)
class SplitSize:
    """How large a split is, or all of them together. The names are those of `--json`."""

    rows: int
    shards: int
    stored_bytes: int
    batch_bytes: int


class SourceSize(TypedDict):
    """One part of the source, as `--json` gives it."""

    path: str
    bytes: int


class TextTable(NamedTuple):
    """Cells for a terminal or a page."""

    header: list[str]
    rows: list[list[str]]


def show(store: "dz.Store", *, as_json: bool) -> None:
    """Print the report."""
    if as_json:
        terminal.result(json.dumps(_as_json(store), indent=2, default=list))
        return
    total = total_size(store)
    sizes = f"{format_bytes(total.stored_bytes)} stored, {format_bytes(total.batch_bytes)} as batches"
    compact = ", compact" if store.manifest.recipe["compact"] else ""
    terminal.result(f"{store.location}\n{total.rows:,} rows, {sizes}{compact}\n")
    terminal.table(*split_table(store), right=(1, 2, 3, 4, 5))
    terminal.result()
    terminal.table(*field_table(store))
    for title, lines in sections(store).items():
        terminal.result(f"\n{title}" + "".join(f"\n  {printable(line)}" for line in lines))


def split_sizes(store: "dz.Store") -> dict[str, SplitSize]:
    """The size of each split."""
    bytes_per_row = row_bytes(store.fields)
    return {
        split.name: SplitSize(
            rows=len(split),
            shards=store.manifest.layout.shards(split.rows) * len(split.arrays),
            stored_bytes=sum(array.nbytes for array in split.arrays),
            batch_bytes=len(split) * bytes_per_row,
        )
        for split in store.manifest.splits
    }


def total_size(store: "dz.Store") -> SplitSize:
    """The size of all splits together."""
    sizes = split_sizes(store).values()
    return SplitSize(
        rows=sum(size.rows for size in sizes),
        shards=sum(size.shards for size in sizes),
        stored_bytes=store.nbytes,
        batch_bytes=sum(size.batch_bytes for size in sizes),
    )


def split_table(store: "dz.Store") -> TextTable:
    """A row for each split."""
    total_rows = max(1, total_size(store).rows)
    rows = [
        [
            name,
            f"{size.rows:,}",
            f"{size.rows / total_rows:.1%}",
            format_bytes(size.stored_bytes),
            format_bytes(size.batch_bytes),
            f"{size.shards:,}",
        ]
        for name, size in split_sizes(store).items()
    ]
    return TextTable(["split", "rows", "share", "stored", "as batches", "shards"], rows)


def field_table(store: "dz.Store") -> TextTable:
    """A row for each of the first fields."""
    fields = store.fields
    shown = islice(fields.items(), _MAX_FIELDS)
    rows = [[name, field.type_name, str(field.shape), _contents(field)] for name, field in shown]
    if len(fields) > _MAX_FIELDS:
        rows.append([f"and {len(fields) - _MAX_FIELDS:,} more", "", "", ""])
    return TextTable(["field", "type", "shape of a row", "holds"], rows)


def sections(store: "dz.Store") -> dict[str, list[str]]:
    """The recipe, the first sources and the first skipped rows, as lines under their titles."""
    source, steps = store.manifest.recipe["source"], store.manifest.recipe["steps"]
    given = {
        name: repr(value)
        for name, value in source.items()
        if value is not None and value is not False and (name, value) != ("on_error", "raise")
    }
    source_count, skipped = len(store.manifest.sources["parts"]), store.skipped
    return {
        "recipe": [_call(source["kind"], given), *(f".{_call(step['step'], step)}" for step in steps)],
        f"sources: {source_count:,}": _first_lines(map(_source_line, _sources(store)), source_count),
        f"skipped: {len(skipped):,}": _first_lines(map(_skipped_line, skipped), len(skipped)),
    }


def _as_json(store: "dz.Store") -> dict[str, object]:
    recipe, total = store.manifest.recipe, total_size(store)
    return {
        "path": store.path,
        "compact": recipe["compact"],
        "rows": total.rows,
        "stored_bytes": total.stored_bytes,
        "batch_bytes": total.batch_bytes,
        "splits": {name: asdict(size) for name, size in split_sizes(store).items()},
        "fields": {name: field.to_json() for name, field in store.fields.items()},
        "targets": store.manifest.program["targets"],
        "recipe": {"source": recipe["source"], "steps": recipe["steps"]},
        "sources": list(_sources(store)),
        "skipped": store.skipped,
    }


def _sources(store: "dz.Store") -> Iterator[SourceSize]:
    root = store.manifest.sources["root"]
    for part in store.manifest.sources["parts"]:
        path = f"{root}/{part.name}" if root and "://" not in part.name else part.name
        yield SourceSize(path=path, bytes=sum(file.size for file in part.files))


def _source_line(source: SourceSize) -> str:
    return f"{source['path']} ({format_bytes(source['bytes'])})" if source["bytes"] else source["path"]


def _skipped_line(skipped: Mapping[str, Any]) -> str:
    line = "".join(f", {unit} {skipped[unit]:,}" for unit in ("line", "row") if skipped.get(unit) is not None)
    return f"{skipped['file']}{line}: {skipped['reason']}"


def _call(name: str, arguments: Mapping[str, Any]) -> str:
    """A source or step as a call, from the description that the store keeps."""
    positional = ("names",) if name == "target" else _POSITIONAL_ARGUMENTS
    shown = (
        str(value) if key in positional else f"{key}={value}"
        for key, value in arguments.items()
        if key not in _HIDDEN_ARGUMENTS and value is not None
    )
    return f"{name}({', '.join(shown)})"


def _first_lines(lines: Iterable[str], count: int) -> list[str]:
    first = list(islice(lines, _MAX_LINES))
    return [*first, f"and {count - _MAX_LINES:,} more"] if count > _MAX_LINES else first


def _contents(field: Field) -> str:
    if field.names:
        return f"{len(field.names):,} columns: {listed(field.names, 3)}"
    return f"{len(field.categories):,} categories: {listed(field.categories, 5)}" if field.categories else ""
