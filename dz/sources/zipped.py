"""Several sources side by side."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dz.core import table as tables
from dz.core.hashing import digest
from dz.core.rows import InMemory, Rows, Zipped
from dz.core.schema import Array, Json, schema_from_json, schema_to_json
from dz.core.table import Table
from dz.errors import ArgumentError, SourceError, listed
from dz.sources.base import Listing, OpenedSource, Part, Sample, Source, SourceState, StageRunner
from dz.steps.base import Step
from dz.steps.view import View
from dz.storage import File, Location


class _Side(NamedTuple):
    source: Source
    steps: tuple[Step, ...]

    def renamed(self, rows: Rows) -> Rows:
        view = View.of(rows.schema)
        for step in self.steps:
            view = step.bind(view, {}).view
        return _Renamed(rows, {name: str(column.source) for name, column in view.columns.items()})


def zip_source(pipelines: Sequence[tuple[Source, Sequence[Step]]]) -> Source:
    for number, (_, steps) in enumerate(pipelines, 1):
        for step in steps:
            if step.kind not in ("rename", "drop"):
                raise ArgumentError(
                    f"dz.zip: source {number} has the step {step.kind}, and only rename and drop may come before zip. "
                    f"Write dz.zip(…).{step.kind}(…)."
                )
    return _ZipSource(tuple(_Side(source, tuple(steps)) for source, steps in pipelines))


@dataclass(frozen=True)
class _ZipSource(Source):
    """Sources with as many parts each are paired part by part, so that a pair can be appended; others are one part.

    A part's tag lists, for each source, the name, file count and tag of the parts that went into it.
    """

    sides: tuple[_Side, ...]

    def describe(self) -> dict[str, Json]:
        sides = [[side.source.describe(), *(step.describe() for step in side.steps)] for side in self.sides]
        return {"kind": "zip", "sources": sides}

    def tuning(self) -> Json:
        return [side.source.tuning() for side in self.sides]

    def __str__(self) -> str:
        return f"zip({', '.join('.'.join(map(str, [side.source, *side.steps])) for side in self.sides)})"

    def list(self) -> Listing:
        listings = [side.source.list() for side in self.sides]
        root = next((found.root for found in listings if found.parts[0].files), "")
        if len({len(found.parts) for found in listings}) > 1:
            return Listing(root, [_joined([found.parts for found in listings])])
        rows = zip(*(found.parts for found in listings), strict=True)
        return Listing(root, [_joined([[part] for part in row]) for row in rows])

    def sample(self, parts: Sequence[Part], rows: int) -> Sample:
        samples = [side.source.sample(own, rows) for side, own in zip(self.sides, _shares(parts), strict=True)]
        count = min(tables.length(sample.table) for sample in samples)
        joined = self._zipped([InMemory(tables.cut(sample.table, 0, count)) for sample in samples])
        table = joined.read(0, count, [*joined.schema])
        return Sample(table, samples[0].rows, any(sample.staged for sample in samples))

    def open(self, parts: Sequence[Part], context: StageRunner, settled: SourceState | None = None) -> OpenedSource:
        found = []
        for number, (side, own) in enumerate(zip(self.sides, _shares(parts), strict=True)):
            before = settled and SourceState(schema_from_json(settled.notes[number][0]), settled.notes[number][1])
            found.append(side.source.open(own, context, before))
        return self._opened(parts, found)

    def direct(self, parts: Sequence[Part]) -> OpenedSource | None:
        found = [side.source.direct(own) for side, own in zip(self.sides, _shares(parts), strict=True)]
        return self._opened(parts, [one for one in found if one]) if all(found) else None

    def _opened(self, parts: Sequence[Part], found: Sequence[OpenedSource]) -> OpenedSource:
        for side, one in zip(self.sides, found, strict=True):
            if one.skipped:
                raise SourceError(
                    f"dz.zip: {side.source} skipped some of its input, first in {one.skipped[0]['file']}, so its rows "
                    "no longer line up with the others. Mend the input."
                )
        if len({len(one.rows) for one in found}) > 1:
            firsts = (own[0].name for own in _shares(parts))
            counts = ", ".join(
                f"{side.source if name.startswith('memory:') else Location(name)} has {len(one.rows):,}"
                for side, name, one in zip(self.sides, firsts, found, strict=True)
            )
            raise SourceError(
                f"dz.zip needs the same number of rows in each source, but {counts}. Check that they belong together, "
                "and that none has a header read as a row, or a row read as a header."
            )
        rows = self._zipped([one.rows for one in found])
        notes = [[schema_to_json(one.rows.schema), one.notes] for one in found]
        return OpenedSource(rows, found[0].counts if len(parts) > 1 else [len(rows)], notes=notes)

    def _zipped(self, sides: Sequence[Rows]) -> Rows:
        named = [side.renamed(rows) for side, rows in zip(self.sides, sides, strict=True)]
        for a, b in itertools.combinations(named, 2):
            if shared := [name for name in a.schema if name in b.schema]:
                raise SourceError(
                    f"dz.zip: more than one source has {listed(shared)}. Rename or drop it in one of them, as in "
                    'dz.zip(a, b.rename({"x": "y"})).'
                )
        return Zipped(named)


def _joined(sides: Sequence[Sequence[Part]]) -> Part:
    tag = [[[part.name, len(part.files), part.tag] for part in side] for side in sides]
    parts = [part for side in sides for part in side]
    files = [file for part in parts for file in part.files]
    if not files:
        return Part(f"memory:{digest([part.name for part in parts])}", (), tag)
    # Data in memory stands in as a file, so that a change in it is seen as a change in this part.
    files += [File(Location(f"memory://{n}"), 0, part.name) for n, part in enumerate(parts) if not part.files]
    return Part(next(part.name for part in parts if part.files), tuple(files), tag)


def _shares(parts: Sequence[Part]) -> list[list[Part]]:
    """Each source's own parts."""
    shares: list[list[Part]] = [[] for _ in parts[0].tag]
    for part in parts:
        files = iter(part.files)
        for share, side in zip(shares, part.tag, strict=True):
            share += [Part(name, tuple(itertools.islice(files, count)), tag) for name, count, tag in side]
    return shares


class _Renamed(Rows):
    """Some columns of other rows. `names` maps each to its name there."""

    def __init__(self, inner: Rows, names: dict[str, str]) -> None:
        self.schema = {name: inner.schema[old] for name, old in names.items()}
        self.inner, self.names = inner, names

    def __len__(self) -> int:
        return len(self.inner)

    def scan(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[Table]:
        for table in self.inner.scan(start, stop, [self.names[name] for name in columns]):
            yield {name: table[self.names[name]] for name in columns}

    def take(self, indices: Array, columns: Sequence[str]) -> Table:
        table = self.inner.take(indices, [self.names[name] for name in columns])
        return {name: table[self.names[name]] for name in columns}

    def slice(self, start: int, stop: int) -> Rows:
        return _Renamed(self.inner.slice(start, stop), self.names)
