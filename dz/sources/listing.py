"""From a file, a glob, a folder or a list to files in order."""

import itertools
import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from dz.errors import ArgumentError, SourceError, StoreError, listed, printable, warn
from dz.sources.base import Listing, Part
from dz.storage import Entry, File, Location, PathLike, StorageOptions

_log = logging.getLogger(__name__)

Paths: TypeAlias = PathLike | Sequence[PathLike]

PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")

_WILDCARD = re.compile(r"(\*\*/|\*\*|\*|\?|\[[!^]?\]?[^\]/]*\]|\{[^\W\d]\w*\})")
_WILDCARD_REGEX = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
_DIGITS = re.compile(r"([0-9]+)")
_HIDDEN = re.compile(
    r"(?:^|/)(?:\.|(?:__MACOSX|_temporary|_delta_log|_spark_metadata)/)"
    r"|(?:^|/)(?:_[A-Z_]+|_(?:common_)?metadata|_(?:started|committed)_\d+|~\$[^/]*)$"
)
_UNDERSCORE_FOLDER = re.compile(r"(?:^|/)(_[^/=]*)(?=/)")
# Files that surely are not more data of the format that is being read: documents, code, media, and other formats.
_OTHER_KIND = re.compile(
    r"(?:^|/)(?:readme|licen[cs]e|notice|citation|changelog|makefile|\w*sums)\b[^/]*$"
    r"|\.(?:md|rst|pdf|html?|docx?|xlsx?|jsonl?|ya?ml|toml|xml|ini|log|lock|crc|md5|sha\d*|py|pyc|ipynb|sh|r|sql|names"
    r"|png|jpe?g|gif|svg|tiff?|wav|mp[34]|avro|pt|[ct]sv|parquet|np[yz]|h5|hdf5|pkl|pickle)$"
    r"|\.zarr/|version-hint\.text$",
    re.IGNORECASE,
)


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


def format_call(function: str, locations: Sequence[Location]) -> str:
    """A source as it is printed."""
    more = ", …" if len(locations) > 1 else ""
    return f"{function}({str(locations[0])!r}{more})"


def list_parts(locations: Sequence[Location], suffixes: Sequence[str] = ()) -> Listing:
    """One part for each file, tagged with its placeholders' values."""
    root, matches = find(locations, suffixes)
    return Listing(root, [Part(file.location.public_url, (file,), labels or None) for file, labels, _ in matches])


def find(locations: Sequence[Location], suffixes: Sequence[str] = ()) -> tuple[str, list[Match]]:
    """The root and the files. A folder gives those that end in one of `suffixes`, or all if none does."""
    try:
        found = [_expand(location, tuple(suffixes)) for location in locations]
    except StoreError as error:
        raise SourceError(str(error), hint=error.hint) from None
    root = common_folder([folder for folder, _ in found])
    matches = [match for _, own in found for match in own]
    _log.debug("Found %d files below %s", len(matches), printable(root))
    return root, matches


def common_folder(folders: Sequence[str]) -> str:
    levels = zip(*(folder.split("/") for folder in folders), strict=False)
    return "/".join(names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, levels))


def natural_key(text: str) -> tuple[list[str | int], str]:
    """Sorts `p2` before `p10`."""
    return [int(token) if index % 2 else token for index, token in enumerate(_DIGITS.split(text))], text


def _expand(location: Location, suffixes: tuple[str, ...]) -> tuple[str, list[Match]]:
    def file_of(entry: Entry) -> File:
        return File(Location(entry.url, location.options), entry.size, entry.version)

    # A name that exists is taken as it is, whatever characters it has.
    if entry := location.stat():
        return location.public_url.rpartition("/")[0], [Match(file_of(entry), {})]
    folder, pattern = split_pattern(location)
    entries = _entries(folder, pattern)
    matches: dict[str, Match] = {}
    if pattern:
        regex = compile_pattern(pattern)
        for name, entry in entries.items():
            if found := regex.fullmatch(name):
                matches[name] = Match(file_of(entry), found.groupdict(), found.groups())
        # A folder in a bucket cannot be told from a pattern until it is listed.
        if not matches and not location.is_local and (inside := _entries(location, "")):
            folder, pattern, entries = location, "", inside
    if not pattern:
        wanted = [name for name in entries if name.lower().endswith(suffixes) and not _UNDERSCORE_FOLDER.search(name)]
        matches = {name: Match(file_of(entries[name]), {}, (name,)) for name in wanted or entries}
    names = [name for name, match in matches.items() if not _is_set_aside(name, pattern, match)]
    if not names:
        near = f" {folder} holds {listed(sorted(entries, key=natural_key), 5)}." if entries else ""
        if not pattern:
            raise SourceError(f"There is no file, and no folder with files, at {location}.{near} Check the path.")
        raise SourceError(
            f"No file matches {location}.{near} Check the path. A pattern matches files, not folders, and its "
            "wildcards are *, **, ?, [abc] and {name}."
        )
    left_out = set(matches if pattern else entries).difference(names)
    if doubtful := sorted((name for name in left_out if _may_be_data(name, suffixes)), key=natural_key):
        warn(
            f"{location}: left out {len(doubtful):,} of the files, for their extension or for a folder that starts "
            f"with _: {listed(doubtful, 5)}. Pass a glob or a list that names what to read."
        )
    return folder.public_url, [matches[name] for name in sorted(names, key=natural_key)]


def _entries(folder: Location, pattern: str) -> dict[str, Entry]:
    """The files below a folder, as deep as the pattern goes. Hidden ones only if it asks for such."""
    depth = None if not pattern or "**" in pattern else pattern.count("/") + 1
    # As `folder.name_of` does, but parsing the folder's URL only once: there may be millions of files.
    start, archive_length = len((folder / "").path), len(folder.url) - len(folder.path)
    entries = {entry.url[start : len(entry.url) - archive_length]: entry for entry in folder.walk(depth)}
    if _HIDDEN.search(pattern):
        return entries
    return {name: entry for name, entry in entries.items() if not _HIDDEN.search(name)}


def _is_set_aside(name: str, pattern: str, match: Match) -> bool:
    """Whether a file is in a folder that starts with `_`, for which neither the pattern nor a placeholder asks."""
    if "_" not in name or _UNDERSCORE_FOLDER.search(pattern):
        return False
    return any(folder not in match.labels.values() for folder in _UNDERSCORE_FOLDER.findall(name))


def _may_be_data(name: str, suffixes: tuple[str, ...]) -> bool:
    """Whether a file that was left out is worth a warning."""
    name = name.lower()
    if _UNDERSCORE_FOLDER.search(name):
        # Every reader of Parquet passes over such folders, so nobody keeps rows there.
        return name.endswith(suffixes or "") and not name.endswith(PARQUET_SUFFIXES)
    return not _OTHER_KIND.search(name) and (".csv" in suffixes or not name.endswith(".txt"))


def split_pattern(location: Location) -> tuple[Location, str]:
    """The folder before the first wildcard, and the rest. A local folder such as `data [old]` is no wildcard."""
    names = location.path.split("/")
    for index, name in enumerate(names):
        if _WILDCARD.search(name) and not (location.is_local and os.path.isdir("/".join(names[: index + 1]))):
            return location.with_path("/".join(names[:index]) or "/"), "/".join(names[index:])
    return location, ""


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """A regular expression with a group for each wildcard, and a named one for each placeholder."""
    regex, placeholders = "", set()
    for index, token in enumerate(_WILDCARD.split(pattern)):
        if index % 2 == 0:
            regex += re.escape(token)
        elif token in _WILDCARD_REGEX:
            regex += f"({_WILDCARD_REGEX[token]})"
        elif token.startswith("{"):
            regex += f"(?P={token[1:-1]})" if token in placeholders else f"(?P<{token[1:-1]}>[^/]+)"
            placeholders.add(token)
        else:
            negation, members = ("^/", token[2:-1]) if token[1] in "!^" else ("", token[1:-1])
            members = re.escape(members).replace("\\-", "-")
            regex += f"([{negation}{members}]|{re.escape(token)})" if members else re.escape(token)
    try:
        return re.compile(regex, re.DOTALL)
    except re.error as error:
        raise SourceError(f"The pattern {printable(pattern)} is not valid: {error.msg}.") from None
