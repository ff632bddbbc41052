""".npy and .npz files."""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from dz.errors import ArgumentError, SourceError, listed, quoted
from dz.sources import listing
from dz.sources.archive import StoredMember
from dz.sources.arrays import ArraySource, PartArrays, arrays_with_rows, describe_keyed, open_arrays
from dz.sources.base import Description, Listing, OpenedSource, Part, SourceState, StageRunner
from dz.sources.columns import check_row_counts
from dz.sources.members import SMALL_NPZ_BYTES, NpyArray, npy_array, npz_arrays, verify_stored_members
from dz.sources.range_checksums import noted_ranges
from dz.sources.scipy_npz import SparseNpz
from dz.sources.staging import group_by_size
from dz.storage import File, Location

_FILES_PER_TASK = 256


@dataclass(frozen=True)
class NpySource(ArraySource):
    """`patterns` maps each column to its files; the name None stands for the default."""

    patterns: Mapping[str | None, tuple[Location, ...]]
    trusted: bool = False

    @property
    def locations(self) -> tuple[Location, ...]:  # type: ignore[override]
        return next(iter(self.patterns.values()))

    @property
    def pairs_files(self) -> bool:
        return None not in self.patterns

    def describe(self) -> Description:
        return {"kind": "read_npy", "columns": [name for name in self.patterns if name is not None]}

    def list(self) -> Listing:
        if len(self.patterns) == 1:
            return listing.list_parts(self.locations, [".npy"])
        return _pair_files({str(name): locations for name, locations in self.patterns.items()})

    def arrays(self, part: Part, appending: bool = False) -> PartArrays:
        arrays = [npy_array(file, name, self.trusted) for name, file in zip(self.patterns, part.files, strict=True)]
        place = " with ".join(dict.fromkeys(map(str, part.files)))
        shapes = {array.name or "x": array.header.shape for array in arrays}
        check_row_counts(shapes, place, asked=True, remedy="Check that these files belong together.")
        return PartArrays(place, arrays, [warning for array in arrays for warning in array.warnings])


@dataclass(frozen=True)
class NpzSource(ArraySource):
    """An .npz file's members as columns.

    No task of a build sees all of an uncompressed member that several of them share. Local files have their checksums
    `verified` first, the large ones by a pass of its own. A build downloads its input once, so the reads of remote ones
    leave `notes`.
    """

    locations: tuple[Location, ...]
    keys: tuple[str, ...] | None = None
    trusted: bool = False
    verified: bool = False
    notes: Location | None = None

    def describe(self) -> Description:
        return describe_keyed("read_npz", self.keys)

    def list(self) -> Listing:
        return listing.list_parts(self.locations, [".npz"])

    def arrays(self, part: Part, appending: bool = False) -> PartArrays:
        (file,) = part.files
        found = npz_arrays(file, self.keys, self.trusted, self.verified, self.notes)
        if not self.keys and (sparse := SparseNpz.find(file, found)):
            return PartArrays(str(file), [sparse])
        shapes = {key: array.header.shape for key, array in found.items()}
        kept, warnings = arrays_with_rows(shapes, file, self.keys, appending)
        warnings += [warning for key in kept for warning in found[key].warnings]
        return PartArrays(str(file), [found[key] for key in kept], warnings)

    def open(self, parts: Sequence[Part], runner: StageRunner, state: SourceState | None = None) -> OpenedSource:
        files = [part.files[0] for part in parts]
        if not all(file.location.is_local for file in files):
            notes = runner.scratch / "checksums"
            found = replace(self, notes=notes).all_arrays(parts, appending=state is not None)
            runner.final_checks.append(partial(_check_noted, notes, found))
            return open_arrays(found, runner, state)
        large = [file for file in files if file.size > SMALL_NPZ_BYTES]
        groups = [large[group.start : group.stop] for group in group_by_size((f.size for f in large), _FILES_PER_TASK)]
        runner.run("Checking", partial(_verify_files, self.keys), groups, returns=None)
        return ArraySource.open(replace(self, verified=True), parts, runner, state)


def _check_noted(notes: Location, found: Sequence[PartArrays]) -> None:
    noted = noted_ranges(notes)
    for array in (array for part in found for array in part.arrays):
        if isinstance(array, NpyArray) and isinstance(array.reader, StoredMember):
            array.reader.check_noted(noted)


def _verify_files(keys: Sequence[str] | None, files: Sequence[File], out: Location) -> None:
    for file in files:
        verify_stored_members(file, keys)


def _pair_files(patterns: Mapping[str, tuple[Location, ...]]) -> Listing:
    """One part for each set of files whose wildcards stand for the same text, or that are listed at the same place."""
    found = {name: listing.find(locations, [".npy"]) for name, locations in patterns.items()}
    root = listing.common_folder([folder for folder, _ in found.values()])
    own_matches = _most_specific({name: matches for name, (_, matches) in found.items()})
    by_key = {name: _by_pairing_key(matches) for name, matches in own_matches.items()}
    any_file = {key: file for files in by_key.values() for key, file in files.items()}
    for key, file in any_file.items():
        for name, files in by_key.items():
            if key not in files:
                raise SourceError(
                    f"{file} has no partner among the files of {quoted(name)}. Add or remove one, or give the patterns "
                    'the same placeholder, as in {"x": "{part}.npy", "y": "{part}_labels.npy"}.'
                )
    pairs = [tuple(files[key] for files in by_key.values()) for key in any_file]
    return Listing(root, [Part(files[0].location.public_url, files) for files in pairs])


def _most_specific(matches: Mapping[str, Sequence[listing.Match]]) -> dict[str, list[listing.Match]]:
    """Leave each file only to the patterns whose wildcards stand for least of its name."""
    wild_lengths: dict[str, dict[str, int]] = collections.defaultdict(dict)
    for name, column_matches in matches.items():
        for match in column_matches:
            wild_lengths[match.file.location.url][name] = len("".join(match.wild))
    owners = {}
    for url, lengths in wild_lengths.items():
        least = min(lengths.values())
        owners[url] = [name for name, length in lengths.items() if length == least]
        if least and len(owners[url]) > 1:
            raise ArgumentError(
                f"{Location(url)} fits the patterns of {listed(owners[url])} equally well. Make one more specific."
            )
    return {name: [each for each in matches[name] if name in owners[each.file.location.url]] for name in matches}


def _by_pairing_key(matches: Sequence[listing.Match]) -> dict[object, File]:
    files: dict[object, File] = {}
    for position, match in enumerate(matches):
        key = tuple(sorted(match.labels.items())) or match.wild or position
        if key in files:
            raise SourceError(
                f"{files[key]} and {match.file} would be paired with the same files. Put a {{placeholder}} for each "
                "part of the path that varies."
            )
        files[key] = match.file
    return files
