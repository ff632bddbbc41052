"""From a file, a glob, a folder or a list to files in order."""

import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from dz.errors import ArgumentError, SourceError, StoreError, listed, printable
from dz.sources.base import Listing, Part
from dz.storage import Entry, File, Location, PathLike, StorageOptions

Paths: TypeAlias = PathLike | Sequence[PathLike]

_TOKEN = re.compile(r"(\*\*/|\*\*|\*|\?|\[[!^]?\]?[^\]/]*\]|\{[^\W\d]\w*\})")
_DIGITS = re.compile(r"([0-9]+)")
_HIDDEN = re.compile(r"(?:^|/)(?:\.|__MACOSX/|_temporary/)|(?:^|/)(?:_[A-Z_]+|_(?:common_)?metadata|~\$[^/]*)$")


class Match(NamedTuple):
    """A file, and the text that each `{placeholder}` of its pattern stood for.

    `wild` is the text of all wildcards, placeholders included; for a file in a folder, its path below that.
    """

    file: File
    labels: dict[str, str]
    wild: tuple[str, ...] = ()


def locate(paths: Paths, storage_options: StorageOptions) -> tuple[Location, ...]:
    """Fix what a user passed against today's working folder, touching no file."""
    single = isinstance(paths, str | bytes | os.PathLike | Mapping) or not isinstance(paths, Iterable)
    many: list[Any] = [paths] if single else list(paths)  # type: ignore[arg-type]
    if not many:
        raise ArgumentError("The list of paths is empty. Pass a file, a glob, a folder, or a list of them.")
    return tuple(Location.of(path, storage_options) for path in many)


def call(function: str, locations: Sequence[Location]) -> str:
    """A source as it is printed."""
    return f"{function}({str(locations[0])!r}{', …' * (len(locations) > 1)})"


def list_parts(locations: Sequence[Location], suffixes: Sequence[str] = ()) -> Listing:
    """One part for each file, tagged with its placeholders' values."""
    root, matches = find(locations, suffixes)
    return Listing(root, [Part(file.location.public_url, (file,), labels or None) for file, labels, _ in matches])


def find(locations: Sequence[Location], suffixes: Sequence[str] = ()) -> tuple[str, list[Match]]:
    """The root and the files. A folder gives those that end in one of `suffixes`, or all if none does."""
    try:
        found = [_expand(location, tuple(suffixes)) for location in locations]
    except StoreError as error:
        raise SourceError(str(error)) from None
    return common_folder([folder for folder, _ in found]), [match for _, matches in found for match in matches]


def common_folder(folders: Sequence[str]) -> str:
    levels = zip(*(folder.split("/") for folder in folders), strict=False)
    return "/".join(names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, levels))


def natural_key(text: str) -> tuple[list[str | int], str]:
    """Sorts `p2` before `p10`."""
    return [int(piece) if index % 2 else piece for index, piece in enumerate(_DIGITS.split(text))], text


def _expand(location: Location, suffixes: tuple[str, ...]) -> tuple[str, list[Match]]:
    def match(entry: Entry, labels: dict[str, str], wild: tuple[str, ...] = ()) -> Match:
        return Match(File(Location(entry.url, location.options), entry.size, entry.version), labels, wild)

    # A name that exists is taken as it is, whatever characters it has.
    if entry := location.stat():
        return location.public_url.rpartition("/")[0], [match(entry, {})]
    folder, pattern = _split_pattern(location)
    depth = None if not pattern or "**" in pattern else pattern.count("/") + 1
    skip = len(folder.url.rstrip("/")) + 1
    entries = {entry.url[skip:]: entry for entry in folder.walk(depth)}
    if not _HIDDEN.search(pattern):
        entries = {name: entry for name, entry in entries.items() if not _HIDDEN.search(name)}
    if pattern:
        regex = _compile(pattern)
        names = {name: (found.groupdict(), found.groups()) for name in entries if (found := regex.fullmatch(name))}
        # A folder in a bucket cannot be told from a pattern until it is listed.
        inside = [] if names or location.is_local else list(location.walk())
        if inside:
            folder, skip = location, len(location.url) + 1
            entries = {entry.url[skip:]: entry for entry in inside if not _HIDDEN.search(entry.url[skip:])}
            pattern = ""
    if not pattern:
        wanted = [name for name in entries if name.lower().endswith(suffixes)]
        names = {name: ({}, (name,)) for name in wanted or entries}
    if not names:
        near = f" {folder} holds {listed(sorted(entries, key=natural_key), 5)}." if entries else ""
        problem = "No file matches" if pattern else "There is no file, and no folder with files, at"
        raise SourceError(f"{problem} {location}.{near} Check the path.")
    return folder.public_url, [match(entries[name], *names[name]) for name in sorted(names, key=natural_key)]


def _split_pattern(location: Location) -> tuple[Location, str]:
    """The folder before the first wildcard, and the rest. A local folder such as `data [old]` is no wildcard."""
    segments = location.url.split("/")
    for index, segment in enumerate(segments):
        if _TOKEN.search(segment) and not (location.is_local and os.path.isdir("/".join(segments[: index + 1]))):
            return Location("/".join(segments[:index]) or "/", location.options), "/".join(segments[index:])
    return location, ""


def _compile(pattern: str) -> re.Pattern[str]:
    wildcards = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    regex, seen = "", set()
    for index, token in enumerate(_TOKEN.split(pattern)):
        if index % 2 == 0:
            regex += re.escape(token)
        elif token in wildcards:
            regex += f"({wildcards[token]})"
        elif token.startswith("{"):
            regex += f"(?P={token[1:-1]})" if token in seen else f"(?P<{token[1:-1]}>[^/]+)"
            seen.add(token)
        else:
            negated = token[1] in "!^"
            members = re.escape(token[1 + negated : -1]).replace("\\-", "-")
            regex += f"([{'^/' * negated}{members}]|{re.escape(token)})" if members else re.escape(token)
    try:
        return re.compile(regex, re.DOTALL)
    except re.error as error:
        raise SourceError(f"The pattern {printable(pattern)} is not valid: {error.msg}.") from None
