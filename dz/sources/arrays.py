"""What .npy, .npz, HDF5 and Zarr have in common: each part is some named arrays of one length."""

import collections
import itertools
import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from dz.core.rows import Rows
from dz.errors import DzWarning, SourceError, listed
from dz.sources.base import Description, OpenedSource, Part, Sample, SourceState, StageRunner
from dz.sources.columns import by_column_name, check_row_counts
from dz.sources.paths import FileSource
from dz.sources.raw import gathering, side_by_side
from dz.sources.threads import map_ahead, reader_threads
from dz.sources.tiles import InputArray, stage_arrays
from dz.sources.unify import PartStart, Segment, open_segments, sample_parts

# From so many arrays whose paths differ in one place, they may be samples rather than columns; and from so many, are.
_MAYBE_SAMPLES, _SURELY_SAMPLES = 4, 10


class PartArrays(NamedTuple):
    """The arrays of one part. `place` names it in messages."""

    place: str
    arrays: Sequence[InputArray]
    warnings: Sequence[DzWarning] = ()

    def needs_staging(self) -> bool:
        return any(array.tile_copies() for array in self.arrays)

    def segment(self, rows: Sequence[Rows]) -> Segment:
        """The part, given the rows of each of its arrays."""
        by_column_name((column for each in rows for column in each.schema.items()), self.place)
        return Segment(self.place, side_by_side(rows), warnings=self.warnings)

    def first_segment(self, most_rows: int) -> Segment:
        rows = [array.rows_in_place(most_rows) for array in self.arrays]
        count = min(map(len, rows))
        return self.segment([each.slice(0, count) for each in rows])


class ArraySource(FileSource):
    """A source that only has to say which arrays a part holds."""

    @abstractmethod
    def arrays(self, part: Part, appending: bool = False) -> PartArrays:
        """A part's arrays, from its metadata alone. In an append, the store has settled that they are columns."""

    def sample(self, parts: Sequence[Part], rows: int) -> Sample:
        seen: list[PartArrays] = []

        def read_start(part: Part) -> PartStart:
            seen.append(self.arrays(part))
            return PartStart([seen[-1].first_segment(rows)], len(seen[-1].arrays[0]))

        sample = sample_parts(parts, rows, read_start, staged=False)
        return sample._replace(staged=any(found.needs_staging() for found in seen))

    def open(self, parts: Sequence[Part], runner: StageRunner, state: SourceState | None = None) -> OpenedSource:
        return open_arrays(self.all_arrays(parts, appending=state is not None), runner, state)

    def direct(self, parts: Sequence[Part]) -> OpenedSource | None:
        found = self.all_arrays(parts, appending=False)
        if any(part.needs_staging() for part in found):
            return None
        opened = open_segments([[part.first_segment(len(part.arrays[0]))] for part in found], None)
        return replace(opened, rows=gathering(opened.rows))

    def all_arrays(self, parts: Sequence[Part], appending: bool) -> list[PartArrays]:
        threads = reader_threads([part.files[0] for part in parts])
        return [*map_ahead(lambda part: self.arrays(part, appending), parts, threads)]


def open_arrays(found: Sequence[PartArrays], runner: StageRunner, state: SourceState | None) -> OpenedSource:
    rows = iter(stage_arrays([array for part in found for array in part.arrays], runner))
    return open_segments([[part.segment([*itertools.islice(rows, len(part.arrays))])] for part in found], state)


def describe_keyed(kind: str, keys: Sequence[str] | None, decode: bool = False) -> Description:
    """Released stores hold no `decode`, so it is named only where it is set."""
    return {"kind": kind, "keys": keys and [*keys], **({"decode": True} if decode else {})}


def check_not_samples(shapes: Mapping[str, tuple[int, ...]], place: object) -> list[DzWarning]:
    """Refuse, or warn of, a file with a group or an array for each sample, as in `sample_7/image` or `arr_7`."""
    alike = collections.defaultdict(list)
    for key, shape in shapes.items():
        names = key.split("/")
        for level, name in enumerate(names):
            is_group = level < len(names) - 1
            if is_group or len(shape) > 1:
                alike[is_group, "/".join([*names[:level], "*", *names[level + 1 :]])].append(name)
    warnings = []
    for (is_group, pattern), names in alike.items():
        certain = is_group and len(names) >= _SURELY_SAMPLES
        numbered_alike = len({re.sub(r"\d+", "0", name) for name in names}) == 1
        if certain or (len(names) >= _MAYBE_SAMPLES and numbered_alike):
            message = (
                f"{place} seems to have {'a group' if is_group else 'an array'} for each of {len(names):,} samples "
                f"({listed([pattern.replace('*', name) for name in names], 2)}), but dz takes each array for a column. "
                "Load them, join them with numpy.stack and pass that to dz.from_numpy, or save each sample in a file "
                "of its own for dz.read_files. If they are columns, name them in keys=."
            )
            if certain:
                raise SourceError(message, hint={"keys": ...})
            warnings.append(DzWarning(message, hint={"keys": ...}))
    return warnings[:1]


def arrays_with_rows(
    shapes: Mapping[str, tuple[int, ...]], place: object, keys: Sequence[str] | None, appending: bool
) -> tuple[list[str], list[DzWarning]]:
    """Which of a file's arrays become columns, and warnings about that."""
    samples = [] if keys or appending else check_not_samples(shapes, place)
    kept, left_out = check_row_counts(shapes, place, asked=bool(keys))
    return kept, [*samples, *left_out]
