"""The source `dz.zip`: several sources side by side."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dz.core import table as tables
from dz.core.hashing import digest
from dz.core.rows import InMemory, Rows, Zipped
from dz.core.schema import Schema, schema_from_json, schema_to_json
from dz.errors import ArgumentError, SourceError, listed, warn
from dz.sources.base import (
    ColumnUsage,
    Description,
    Listing,
    OpenedSource,
    Part,
    Sample,
    Source,
    SourceState,
    StageRunner,
)
from dz.sources.views import RenamedRows
from dz.steps.base import Step
from dz.steps.view import View
from dz.storage import File, Location


class _Side(NamedTuple):
    """One of the sources, with the `rename` and `drop` steps that came before `zip`."""

    source: Source
    steps: tuple[Step, ...]

    def source_names(self, schema: Schema) -> dict[str, str]:
        """Each column that the steps leave, with its name in the source."""
        view = View.of(schema)
        for step in self.steps:
            view = step.bind(view, {}).view
        return {name: str(column.source) for name, column in view.columns.items()}

    def name_of(self, part: Part) -> str:
        return str(Location(part.name) if part.files else self.source)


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

    def describe(self) -> Description:
        sides = [[side.source.describe(), *(step.describe() for step in side.steps)] for side in self.sides]
        return {"kind": "zip", "sources": sides}

    def tuning(self) -> object:
        return [side.source.tuning() for side in self.sides]

    def __str__(self) -> str:
        return f"zip({', '.join('.'.join(map(str, [side.source, *side.steps])) for side in self.sides)})"

    def for_usage(self, usage: ColumnUsage) -> Source:
        return _ZipSource(
            tuple(_Side(source.for_usage(usage.preceded_by(steps)), steps) for source, steps in self.sides)
        )

    def list(self) -> Listing:
        listings = [side.source.list() for side in self.sides]
        root = next((found.root for found in listings if found.parts[0].files), "")
        if len({len(found.parts) for found in listings}) > 1:
            return Listing(root, [_joined([found.parts for found in listings])])
        pairs = zip(*(found.parts for found in listings), strict=True)
        return Listing(root, [_joined([[part] for part in pair]) for pair in pairs])

    def sample(self, parts: Sequence[Part], rows: int) -> Sample:
        samples = [side.source.sample(own, rows) for side, own in zip(self.sides, _parts_by_side(parts), strict=True)]
        count = min(tables.length(sample.table) for sample in samples)
        heads = [InMemory(tables.cut(sample.table, 0, count)) for sample in samples]
        joined = self._side_by_side(heads, [sample.path_columns for sample in samples])
        table = joined.read(0, count, [*joined.schema])
        return Sample(table, samples[0].rows, any(sample.staged for sample in samples))

    def open(self, parts: Sequence[Part], runner: StageRunner, state: SourceState | None = None) -> OpenedSource:
        opened = []
        for number, (side, own) in enumerate(zip(self.sides, _parts_by_side(parts), strict=True)):
            side_state = None
            if state:
                schema, notes = state.notes[number]
                side_state = SourceState(schema_from_json(schema), notes)
            opened.append(side.source.open(own, runner, side_state))
        return self._combined(parts, opened)

    def direct(self, parts: Sequence[Part]) -> OpenedSource | None:
        opened = [side.source.direct(own) for side, own in zip(self.sides, _parts_by_side(parts), strict=True)]
        return self._combined(parts, [one for one in opened if one]) if all(opened) else None

    def _combined(self, parts: Sequence[Part], opened: Sequence[OpenedSource]) -> OpenedSource:
        self._check_alignment(parts, opened)
        rows = self._side_by_side([one.rows for one in opened], [one.path_columns for one in opened])
        notes = [[schema_to_json(one.rows.schema), one.notes] for one in opened]
        return OpenedSource(rows, opened[0].counts if len(parts) > 1 else [len(rows)], notes=notes)

    def _check_alignment(self, parts: Sequence[Part], opened: Sequence[OpenedSource]) -> None:
        def lengths(number: int, counts: Sequence[int]) -> str:
            named = zip(self.sides, _parts_by_side(parts), counts, strict=True)
            return ", ".join(f"{side.name_of(own[number])} has {count:,}" for side, own, count in named)

        for side, one in zip(self.sides, opened, strict=True):
            if one.skipped:
                raise SourceError(
                    f"dz.zip: {side.source} skipped some of its input, first in {one.skipped[0]['file']}, so its rows "
                    "no longer line up with the others. Mend the input."
                )
        totals = [len(one.rows) for one in opened]
        if len(set(totals)) > 1:
            raise SourceError(
                f"dz.zip needs the same number of rows in each source, but {lengths(0, totals)}. Check that they "
                "belong together, and that none has a header read as a row, or a row read as a header."
            )
        if len(parts) > 1:
            pairs = [*zip(*(one.counts for one in opened), strict=True)]
            if uneven := [number for number, counts in enumerate(pairs) if len(set(counts)) > 1]:
                warn(
                    f"dz.zip: {len(uneven):,} of {len(parts):,} pairs of files differ in their number of rows: "
                    f"{lengths(uneven[0], pairs[uneven[0]])}. Rows are matched by their place in the whole source, so "
                    "from there on they meet rows of another pair. If the files belong together, mend their lengths."
                )

    def _side_by_side(self, sides: Sequence[Rows], path_columns: Sequence[Sequence[str]]) -> Rows:
        names = [side.source_names(rows.schema) for side, rows in zip(self.sides, sides, strict=True)]
        # A step's name for a column reaches every source, but one that has the column is enough.
        for own, from_paths in reversed([*zip(names, path_columns, strict=True)]):
            for name in from_paths:
                if own.get(name) == name and sum(name in other for other in names) > 1:
                    del own[name]
        for first, second in itertools.combinations(names, 2):
            if shared := [name for name in first if name in second]:
                raise SourceError(
                    f"dz.zip: more than one source has {listed(shared)}. Rename or drop it in one of them, as in "
                    'dz.zip(a, b.rename({"x": "y"})).'
                )
        return Zipped([RenamedRows(rows, own) for rows, own in zip(sides, names, strict=True)])


def _joined(sides: Sequence[Sequence[Part]]) -> Part:
    tag = [[[part.name, len(part.files), part.tag] for part in side] for side in sides]
    parts = [part for side in sides for part in side]
    files = [file for part in parts for file in part.files]
    if not files:
        return Part(f"memory:{digest([part.name for part in parts])}", (), tag)
    # Data in memory stands in as a file, so that a change in it is seen as a change in this part.
    files += [File(Location(f"memory://{number}"), 0, part.name) for number, part in enumerate(parts) if not part.files]
    return Part(next(part.name for part in parts if part.files), tuple(files), tag)


def _parts_by_side(parts: Sequence[Part]) -> list[list[Part]]:
    by_side: list[list[Part]] = [[] for _ in parts[0].tag]
    for part in parts:
        files = iter(part.files)
        for own, side in zip(by_side, part.tag, strict=True):
            own += [Part(name, tuple(itertools.islice(files, count)), tag) for name, count, tag in side]
    return by_side
