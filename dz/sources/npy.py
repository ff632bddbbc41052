""".npy and .npz files."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from dz.core.rows import Rows
from dz.core.schema import Json
from dz.errors import ArgumentError, SourceError, listed, quoted
from dz.sources import listing
from dz.sources.base import Listing, OpenedSource, Part, Sample, Source, SourceState, StageRunner
from dz.sources.columns import by_name, choose, with_rows
from dz.sources.members import Member, first_rows, npy_member, npz_members, open_members
from dz.sources.raw import gathering, side_by_side
from dz.sources.settle import Piece, opened, sampled
from dz.sources.threads import ahead, readers
from dz.storage import File, Location

_Arrays = tuple[list[Member], tuple[str, ...]]


class _ArraySource(Source):
    """Parts that are each some arrays of one length."""

    trusted: bool

    @abstractmethod
    def _arrays(self, part: Part) -> _Arrays:
        """A part's arrays, from their headers, and warnings."""

    def _all_arrays(self, parts: Sequence[Part]) -> list[_Arrays]:
        return [*ahead(self._arrays, parts, readers([part.files[0] for part in parts]))]

    def sample(self, parts: Sequence[Part], rows: int) -> Sample:
        seen: list[Member] = []

        def pieces() -> Iterator[Piece]:
            for part in parts:
                members, _ = self._arrays(part)
                seen.extend(members)
                heads = [first_rows(member, rows, self.trusted).rows for member in members]
                count = min(map(len, heads))
                yield _piece((members, ()), [head.slice(0, count) for head in heads])
                if count < members[0].header.shape[0]:
                    return

        table = sampled(pieces(), rows)
        firsts = [member for member in seen if member.name == seen[0].name]
        total = sum(part.files[0].size for part in parts) / sum(member.file.size for member in firsts)
        estimate = round(total * sum(member.header.shape[0] for member in firsts))
        return Sample(table, estimate, not all(member.is_plain for member in seen))

    def open(self, parts: Sequence[Part], context: StageRunner, settled: SourceState | None = None) -> OpenedSource:
        found = self._all_arrays(parts)
        rows = iter(open_members([member for members, _ in found for member in members], context, self.trusted))
        return opened([[_piece(arrays, [next(rows) for _ in arrays[0]])] for arrays in found], settled)

    def direct(self, parts: Sequence[Part]) -> OpenedSource | None:
        found = self._all_arrays(parts)
        if not all(member.is_plain for members, _ in found for member in members):
            return None
        result = opened([[_piece(arrays, [member.rows() for member in arrays[0]])] for arrays in found], None)
        return replace(result, rows=gathering(result.rows))


def _piece(arrays: _Arrays, rows: Sequence[Rows]) -> Piece:
    members, warnings = arrays
    place = " with ".join(dict.fromkeys(str(member.file) for member in members))
    by_name((pair for columns in rows for pair in columns.schema.items()), place)
    return Piece(place, side_by_side(rows), warnings=[*warnings, *(w for member in members for w in member.warnings)])


def _shapes(members: Mapping[str, Member]) -> dict[str, tuple[int, ...]]:
    return {key: member.header.shape for key, member in members.items()}


@dataclass(frozen=True)
class NpySource(_ArraySource):
    """`patterns` maps each column to its files; the name None stands for the default."""

    patterns: Mapping[str | None, tuple[Location, ...]]
    trusted: bool = False

    def describe(self) -> dict[str, Json]:
        return {"kind": "read_npy", "columns": [name for name in self.patterns if name is not None]}

    def __str__(self) -> str:
        return listing.call("read_npy", sum(self.patterns.values(), ()))

    def list(self) -> Listing:
        if len(self.patterns) == 1:
            return listing.list_parts(next(iter(self.patterns.values())), [".npy"])
        return _paired({str(name): locations for name, locations in self.patterns.items()})

    def _arrays(self, part: Part) -> _Arrays:
        members = {name or "x": npy_member(file, name) for name, file in zip(self.patterns, part.files, strict=True)}
        place = " with ".join(map(str, part.files))
        with_rows(_shapes(members), place, asked=True, way_out="Check that these files belong together.")
        return [*members.values()], ()


@dataclass(frozen=True)
class NpzSource(_ArraySource):
    locations: tuple[Location, ...]
    keys: tuple[str, ...] | None = None
    trusted: bool = False

    def describe(self) -> dict[str, Json]:
        return {"kind": "read_npz", "keys": self.keys and [*self.keys]}

    def __str__(self) -> str:
        return listing.call("read_npz", self.locations)

    def list(self) -> Listing:
        return listing.list_parts(self.locations, [".npz"])

    def _arrays(self, part: Part) -> _Arrays:
        (file,) = part.files
        members = npz_members(file, lambda names: choose(names, self.keys, file))
        kept, warnings = with_rows(_shapes(members), file, asked=self.keys is not None)
        return [members[key] for key in kept], warnings


def _paired(patterns: Mapping[str, tuple[Location, ...]]) -> Listing:
    """One part for each set of files whose wildcards stand for the same text, or that are listed at the same place."""
    found = {name: listing.find(locations, [".npy"]) for name, locations in patterns.items()}
    root = listing.common_folder([folder for folder, _ in found.values()])
    claims: dict[str, list[tuple[int, str]]] = {}
    for name, (_, matches) in found.items():
        for match in matches:
            claims.setdefault(match.file.location.url, []).append((len("".join(match.wild)), name))
    for url, claim in claims.items():
        claim.sort()
        rivals = list(dict.fromkeys(name for free, name in claim if free == claim[0][0]))
        if len(rivals) > 1 and claim[0][0]:
            raise ArgumentError(
                f"{Location(url)} fits the patterns of {listed(rivals)} equally well. Make one of them more specific."
            )
    keyed: dict[str, dict[tuple[object, ...], File]] = {}
    for name, (_, matches) in found.items():
        own = [m for m in matches if len("".join(m.wild)) == claims[m.file.location.url][0][0]]
        keyed[name] = {}
        for number, match in enumerate(own):
            key: tuple[object, ...] = tuple(sorted(match.labels.items())) or match.wild or (number,)
            if (other := keyed[name].setdefault(key, match.file)) is not match.file:
                raise SourceError(
                    f"{other} and {match.file} would be paired with the same files. Put a {{placeholder}} for each "
                    "part of the path that varies."
                )
    for files in keyed.values():
        for key, file in files.items():
            for name in (name for name, others in keyed.items() if key not in others):
                raise SourceError(
                    f"{file} has no partner among the files of {quoted(name)}. Add or remove one, or give the patterns "
                    'the same placeholder, as in {"x": "{part}.npy", "y": "{part}_labels.npy"}.'
                )
    groups = [tuple(files[key] for files in keyed.values()) for key in next(iter(keyed.values()))]
    return Listing(root, [Part(files[0].location.public_url, files) for files in groups])
