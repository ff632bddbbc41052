"""`dz info`: what a store's manifest says."""

import json
from collections.abc import Mapping
from typing import Any

from dz.api.store import Store
from dz.cli import terminal
from dz.core.schema import Field, Json, row_bytes
from dz.core.units import format_bytes
from dz.errors import listed, printable

SHOWN = 10  # Of sources and of skipped rows.
_MOST_FIELDS = 100
_UNSHOWN = ("step", "kind", "code")


def gather(store: Store) -> dict[str, Json]:
    """What `--json` prints."""
    manifest, each = store.manifest, row_bytes(store.fields)
    root = manifest.sources["root"]
    splits = {
        split.name: {
            "rows": len(split),
            "shards": manifest.layout.shards(split.rows) * len(split.arrays),
            "stored_bytes": sum(array.nbytes for array in split.arrays),
            "batch_bytes": len(split) * each,
        }
        for split in manifest.splits
    }
    return {
        "path": store.path,
        "compact": manifest.recipe["compact"],
        **{key: sum(split[key] for split in splits.values()) for key in ("rows", "stored_bytes", "batch_bytes")},
        "splits": splits,
        "fields": {name: field.to_json() for name, field in store.fields.items()},
        "targets": manifest.program["targets"],
        "recipe": {"source": manifest.recipe["source"], "steps": manifest.recipe["steps"]},
        "sources": [
            {"path": f"{root}/{name}" if root and "://" not in name else name, "bytes": sum(file[0] for file in files)}
            for name, _, files in manifest.sources["parts"]
        ],
        "skipped": store.skipped,
    }


def show(store: Store, *, as_json: bool) -> None:
    facts = gather(store)
    if as_json:
        terminal.result(json.dumps(facts, indent=2))
        return
    terminal.result(f"{store.location}\n{headline(facts)}\n")
    terminal.table(*split_table(facts), right=(1, 2, 3, 4, 5))
    terminal.result()
    terminal.table(*field_table(store))
    for title, lines in sections(facts).items():
        terminal.result(f"\n{title}" + "".join(f"\n  {printable(line)}" for line in lines))


def headline(facts: Json) -> str:
    sizes = f"{format_bytes(facts['stored_bytes'])} stored, {format_bytes(facts['batch_bytes'])} as batches"
    return f"{facts['rows']:,} rows, {sizes}{', compact' * facts['compact']}"


def split_table(facts: Json) -> tuple[list[str], list[list[str]]]:
    return ["split", "rows", "share", "stored", "as batches", "shards"], [
        [
            name,
            f"{split['rows']:,}",
            f"{split['rows'] / max(1, facts['rows']):.1%}",
            format_bytes(split["stored_bytes"]),
            format_bytes(split["batch_bytes"]),
            f"{split['shards']:,}",
        ]
        for name, split in facts["splits"].items()
    ]


def field_table(store: Store) -> tuple[list[str], list[list[str]]]:
    rows = [[name, field.type_name, str(field.shape), _holds(field)] for name, field in store.fields.items()]
    more = [[f"and {len(rows) - _MOST_FIELDS:,} more", "", "", ""]] * (len(rows) > _MOST_FIELDS)
    return ["field", "type", "shape of a row", "holds"], rows[:_MOST_FIELDS] + more


def sections(facts: Json) -> dict[str, list[str]]:
    """The recipe, the first sources and the first skipped rows, as lines under their titles."""
    source, sources, skipped = facts["recipe"]["source"], facts["sources"], facts["skipped"]
    given = {
        name: repr(value)
        for name, value in source.items()
        if value is not None and value is not False and (name, value) != ("on_error", "raise")
    }
    found = {
        "recipe": [_call(source["kind"], given), *(f".{_call(s['step'], s)}" for s in facts["recipe"]["steps"])],
        f"sources: {len(sources):,}": _first(
            [f"{s['path']} ({format_bytes(s['bytes'])})" if s["bytes"] else s["path"] for s in sources]
        ),
        f"skipped: {len(skipped):,}": _first(
            [f"{s['file']}{f', line {line:,}' if (line := s.get('line')) else ''}: {s['reason']}" for s in skipped]
        ),
    }
    return found


def _call(name: str, arguments: Mapping[str, Any]) -> str:
    bare = ("cols", "fields", "fractions", "mapping") + ("names",) * (name == "target")
    shown = (
        str(value) if key in bare else f"{key}={value}"
        for key, value in arguments.items()
        if key not in _UNSHOWN and value is not None
    )
    return f"{name}({', '.join(shown)})"


def _first(lines: list[str]) -> list[str]:
    return lines[:SHOWN] + [f"and {len(lines) - SHOWN:,} more"] * (len(lines) > SHOWN)


def _holds(field: Field) -> str:
    if field.names:
        return f"{len(field.names):,} columns: {listed(field.names, 3)}"
    return f"{len(field.categories):,} categories: {listed(field.categories, 5)}" if field.categories else ""
