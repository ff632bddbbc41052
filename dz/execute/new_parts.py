"""Which parts of a source an append adds: those that the store does not hold, under their own name or another."""

import enum
import hashlib
import os
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from dz.errors import DzError, SourceError, listed, printable
from dz.execute.recipe import inputs_of, is_unchanged, relative
from dz.sources.base import Listing, Part
from dz.storage import File, Location
from dz.store.manifest import FileRecord, PartRecord, SourcesRecord

MOST_FINGERPRINTS = 1000  # A build of more parts keeps none, since each costs a request.
_FINGERPRINT_BYTES = 4096
_COMPARED_BYTES = 1 << 20
_MOST_LOOKALIKES = 4


def fingerprint(part: Part) -> str | None:
    """A digest of a few bytes from the middle of a part's last file; None where a range is costly to read."""
    if not part.files:
        return None
    file = part.files[-1]
    if not (file.location.is_local or file.location.capabilities.conditional_puts):
        return None
    start = max(0, (file.size - _FINGERPRINT_BYTES) // 2)
    return hashlib.blake2b(file.read(start, start + _FINGERPRINT_BYTES), digest_size=8).hexdigest()


def fingerprints(listing: Listing) -> dict[str, str]:
    """What lets a later append tell these parts from others of the same size, once they are moved or gone."""
    parts = [part for part in listing.parts if part.files]
    if not parts or len(parts) > MOST_FINGERPRINTS:
        return {}
    with ThreadPoolExecutor(parts[0].files[0].location.concurrency) as pool:
        found = zip(parts, pool.map(fingerprint, parts), strict=True)
    return {relative(part.name, listing.root): value for part, value in found if value}


class NewParts(NamedTuple):
    listing: Listing
    warnings: list[str]


class _Verdict(enum.Enum):
    """What a part is to one that the store holds under another name."""

    SAME_FILE = enum.auto()  # It was moved, or is reached through a link.
    TAKEN_AS_SAME = enum.auto()  # It seems to have been moved, but its time may be one that many files have.
    COPY = enum.auto()  # The same bytes and file name in another folder.
    DUPLICATE = enum.auto()  # The same bytes under another file name, which a new build would read too.
    LIKELY_SAME = enum.auto()
    POSSIBLY_SAME = enum.auto()


_MOVED = (_Verdict.SAME_FILE, _Verdict.TAKEN_AS_SAME)


def find_new_parts(store: Location, held: SourcesRecord, listing: Listing) -> NewParts:
    """Raises if a part that the store holds has changed, or if there is no telling whether it holds one."""
    by_name = {record.name: record for record in held["parts"]}
    root, unknown = held["root"], []
    for part, record in zip(listing.parts, inputs_of(Listing(root, listing.parts))["parts"], strict=True):
        if record.name not in by_name:
            unknown.append(part)
        elif not is_unchanged(by_name[record.name], record):
            raise _changed(store, part)
    finder = _HeldParts(held)
    new, names_by_verdict = [], defaultdict[_Verdict, list[str]](list)
    for part in unknown:
        verdict, held_name = finder.compare(part)
        if verdict is _Verdict.LIKELY_SAME:
            raise SourceError(
                f"{printable(part.name)} looks like {printable(finder.url_of(held_name))}, which {store} holds and "
                "which is no longer there, so its rows would be stored twice. Pass only the files that are new, or "
                'build again with mode="overwrite".',
                hint={"mode": "overwrite"},
            )
        if verdict in _MOVED and relative(part.name, listing.root) == held_name:
            root = listing.root  # The whole folder has moved.
        if verdict:
            names_by_verdict[verdict].append(part.name)
        if verdict not in (*_MOVED, _Verdict.COPY):
            new.append(part)
    if changed := next((part for part in new if relative(part.name, root) in by_name), None):
        raise _changed(store, changed)
    return NewParts(Listing(root, new), list(_warnings(store, names_by_verdict)))


def _changed(store: Location, part: Part) -> SourceError:
    what = printable(part.name) if part.files else "A file that the input reads"
    return SourceError(
        f"{what} has changed since it went into {store}, so its stored rows are out of date. Put new rows in new "
        'files, or build again with mode="overwrite".',
        hint={"mode": "overwrite"},
    )


def _warnings(store: Location, names_by_verdict: dict[_Verdict, list[str]]) -> Iterator[str]:
    undo = 'If that is wrong, build again from the right files with mode="overwrite".'
    messages = {
        _Verdict.TAKEN_AS_SAME: f"left out, since they have the sizes and times of files that {store} holds and that "
        f"are gone. {undo}",
        _Verdict.COPY: f"left out, being copies of files that {store} holds. To add one all the same, rename it.",
        _Verdict.DUPLICATE: f"added, though {store} holds the same bytes under other names. {undo}",
        _Verdict.POSSIBLY_SAME: f"added as new, though {store} holds files of the same names and sizes from a folder "
        f"where they no longer are. {undo}",
    }
    for verdict, message in messages.items():
        if names := names_by_verdict.get(verdict):
            yield f"{len(names):,} of the inputs ({listed(map(os.path.basename, names), 3)}) were {message}"


class _HeldParts:
    """The parts of a store, indexed by what a new name leaves as it is."""

    def __init__(self, held: SourcesRecord) -> None:
        self.root, self.fingerprints = held["root"], held.get("fingerprints", {})
        self.index = defaultdict[Hashable, list[PartRecord]](list)
        for record in held["parts"]:
            sizes, versions = _sizes_and_versions(record.files)
            file_name = os.path.basename(record.name)
            self.index[sizes].append(record)
            for key in ((versions, file_name), versions, self.fingerprints.get(record.name), file_name):
                self.index[sizes, key].append(record)

    def url_of(self, name: str) -> str:
        return name if name.startswith("/") or "://" in name else f"{self.root}/{name}"

    def compare(self, part: Part) -> tuple[_Verdict | None, str]:
        """The surest verdict on any held part, and that part's name."""
        sizes, versions = _sizes_and_versions(part.files)
        if not part.files or sizes not in self.index:
            return None, ""
        file_name = os.path.basename(part.name)
        own_fingerprint = fingerprint(part) if self.fingerprints else None
        keys = filter(None, ((versions, file_name), versions, own_fingerprint, file_name))
        lookalikes = {each.name: each for key in keys for each in self.index.get((sizes, key), [])[:_MOST_LOOKALIKES]}
        found = [(self._verdict(part, own_fingerprint, record), record) for record in lookalikes.values()]
        verdicts = [(verdict, record.name) for verdict, record in found if verdict]
        return min(verdicts, key=lambda pair: pair[0].value) if verdicts else (None, "")

    def _verdict(self, part: Part, own_fingerprint: str | None, record: PartRecord) -> _Verdict | None:
        held_fingerprint = self.fingerprints.get(record.name) if own_fingerprint else None
        if held_fingerprint and held_fingerprint != own_fingerprint:
            return None
        same_name = os.path.basename(part.name) == os.path.basename(record.name)
        if old_files := self._files_still_there(record, part):
            if all(map(_is_same_file, old_files, part.files)):
                return _Verdict.SAME_FILE
            if record.tag != part.tag or not all(map(_has_same_bytes, old_files, part.files)):
                return None
            return _Verdict.COPY if same_name else _Verdict.DUPLICATE
        sizes, versions = _sizes_and_versions(record.files)
        if versions != _sizes_and_versions(part.files)[1]:
            if held_fingerprint:
                return _Verdict.LIKELY_SAME
            return _Verdict.POSSIBLY_SAME if same_name else None
        alike = len(self.index[sizes, versions])
        if not (held_fingerprint or alike == 1 or (same_name and 2 * alike <= len(self.index[sizes]))):
            return _Verdict.LIKELY_SAME
        # An archive gives its files times in whole seconds, and often the same to all.
        is_whole_second = versions[0] == "0" or versions[0].endswith("0" * 9)
        return _Verdict.TAKEN_AS_SAME if is_whole_second else _Verdict.SAME_FILE

    def _files_still_there(self, record: PartRecord, like: Part) -> list[File]:
        """A held part's files, if they are unchanged, and lie on a local disk or in the same bucket as `like`."""
        near = like.files[0].location
        urls = [self.url_of(file.name or record.name) for file in record.files]
        if not (urls[0].startswith("/") or urls[0].split("/")[:3] == near.public_url.split("/")[:3]):
            return []
        try:
            entry = Location(urls[0], near.options).stat()
        except DzError:
            return []
        if not entry or (entry.size, entry.version) != record.files[0][:2]:
            return []
        files = zip(urls, record.files, strict=True)
        return [File(Location(url, near.options), file.size, file.version) for url, file in files]


def _sizes_and_versions(files: Sequence[File] | Sequence[FileRecord]) -> tuple[tuple[int, ...], tuple[str, ...]]:
    return tuple(file.size for file in files), tuple(file.version for file in files)


def _is_same_file(first: File, second: File) -> bool:
    try:
        return os.path.samefile(first.location.url, second.location.url)
    except (OSError, ValueError):
        return False


def _has_same_bytes(first: File, second: File) -> bool:
    starts = range(0, first.size, _COMPARED_BYTES)
    try:
        return all(first.read(at, at + _COMPARED_BYTES) == second.read(at, at + _COMPARED_BYTES) for at in starts)
    except SourceError:
        return False
