"""What a build is made from, in the form that a store keeps, and how a later run is compared with that."""

import itertools
import os
from collections.abc import Sequence
from typing import Any, TypedDict

from dz.core import records
from dz.errors import StoreError, printable, quoted
from dz.sources.base import Listing, Part, Source
from dz.steps.base import Step
from dz.steps.identity import is_unknown
from dz.storage import Location
from dz.store.manifest import FileRecord, PartRecord, Recipe

# The keys under which a step, a source and `apply` describe the code of their functions, if they have no version.
_CODE_KEYS = ("code", "read", "fit")
_MOST_FILES_RESOLVED = 1000


class Inputs(TypedDict):
    """The parts that a build reads."""

    root: str
    parts: list[PartRecord]


def describe(source: Source, steps: Sequence[Step], compact: bool) -> Recipe:
    recipe = Recipe(source=source.describe(), steps=[step.describe() for step in steps], compact=compact)
    return records.from_plain(records.to_plain(recipe), Recipe)


def relative(name: str, root: str) -> str:
    return name.removeprefix(f"{root}/") if root else name


def identity_keys(listing: Listing, *, appending: bool = False) -> list[str]:
    """What rows' identities are made from. A first build's data in memory has no name: only a row's number counts."""
    return [relative(part.name, listing.root) if part.files or appending else "" for part in listing.parts]


def inputs_of(listing: Listing) -> Inputs:
    tags = records.to_plain([part.tag for part in listing.parts])

    def record(part: Part, tag: Any) -> PartRecord:
        files = []
        for file in part.files:
            url = file.location.public_url
            files.append(FileRecord(file.size, file.version, "" if url == part.name else relative(url, listing.root)))
        return PartRecord(relative(part.name, listing.root), tag, tuple(files))

    return Inputs(root=listing.root, parts=list(map(record, listing.parts, tags)))


def check_same_recipe(store: Location, what: str, old: Recipe, new: Recipe) -> list[str]:
    """Raise unless the recipes do the same. Returns a warning for each function that is only vouched for."""
    vouched: list[str] = []
    _refuse(store, what, _recipe_difference(_with_new_versions(old, new, vouched), new))
    return [
        f"{name} had no version when {store} was built, and has one now. It is taken to do what it did then. If it "
        'does not, build again with mode="overwrite".'
        for name in vouched
    ]


def check_same_inputs(store: Location, what: str, old: Inputs, new: Inputs) -> None:
    _refuse(store, what, _input_difference(old, new))


def _refuse(store: Location, what: str, difference: str | None) -> None:
    if difference:
        raise StoreError(
            f'{store} holds {what} from another recipe or input: {difference}. Pass mode="overwrite" to replace it, '
            "or write to another path.",
            hint={"mode": ...} if 'mode="append"' in difference else {"mode": "overwrite"},
        )


def _with_new_versions(old: Any, new: Any, vouched: list[str]) -> Any:
    """The old description as if each function that has gained a version had had it then."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [_with_new_versions(was, now, vouched) for was, now in zip(old, new, strict=True)]
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return old
    kind = new.get("step", new.get("kind"))
    if kind and "version" in new and "version" not in old and any(old.get(key) for key in _CODE_KEYS):
        vouched.append(f"The function of {kind} {printable(new.get('name', ''))}".strip())
        replaced = {key: new[key] for key in ("version", *_CODE_KEYS) if key in new}
        return {key: value for key, value in old.items() if key not in _CODE_KEYS} | replaced
    return {key: _with_new_versions(value, new.get(key), vouched) for key, value in old.items()}


def _recipe_difference(old: Recipe, new: Recipe) -> str | None:
    """What differs, as the end of a sentence."""
    if old["source"] != new["source"]:
        return f"the source has {_changed_argument(old['source'], new['source'])}"
    for number, (was, now) in enumerate(itertools.zip_longest(old["steps"], new["steps"]), 1):
        if was is None or now is None or was["step"] != now["step"]:
            return (
                f"step {number} is {now['step'] if now else 'absent'} now, and was {was['step'] if was else 'absent'}"
            )
        if was != now:
            return f"step {number} ({now['step']}) has {_changed_argument(was, now)}"
    if old["compact"] != new["compact"]:
        return f"compact is {new['compact']} now, and was {old['compact']}"
    return None


def _changed_argument(old: dict[str, Any], new: dict[str, Any]) -> str:
    key = next(key for key in {**old, **new} if old.get(key) != new.get(key))
    if is_unknown(str(new.get(key))):
        return "a function that cannot be identified, so it counts as changed (pass version= to vouch for it)"
    if key == "fit":
        return "another fit, or a function that has changed (if it still does the same, pass version= to say so)"
    if key in _CODE_KEYS and old.get(key) and new.get(key):
        return "a function whose code, or a value that it uses, has changed (pass version= to decide that yourself)"
    was, now = (printable(side.get(key, "the default"))[:200] for side in (old, new))
    return f"{key}={now}, which was {was}"


def is_unchanged(old: PartRecord, new: PartRecord) -> bool:
    return old.files == new.files and not _hidden_files_differ(old.tag, new.tag)


def _hidden_files_differ(old_tag: Any, new_tag: Any) -> bool:
    """A Dask graph that reads files has their digest in its tag, as `{"files": …}`. Older stores have None there."""
    if isinstance(old_tag, list) and isinstance(new_tag, list):
        return any(map(_hidden_files_differ, old_tag, new_tag))
    return _is_files_digest(old_tag) and _is_files_digest(new_tag) and bool(old_tag != new_tag)


def _is_files_digest(tag: Any) -> bool:
    return isinstance(tag, dict) and tag.keys() == {"files"}


def _tags_agree(old_tag: Any, new_tag: Any) -> bool:
    if isinstance(old_tag, list) and isinstance(new_tag, list) and len(old_tag) == len(new_tag):
        return all(map(_tags_agree, old_tag, new_tag))
    return bool(old_tag == new_tag) or (old_tag is None and _is_files_digest(new_tag))


def _input_difference(old: Inputs, new: Inputs) -> str | None:
    """What differs, as the end of a sentence."""
    if old["root"] != new["root"]:
        return f"the inputs are in {quoted(new['root'], 200)} now, and were in {quoted(old['root'], 200)}"
    if old["parts"] == new["parts"]:
        return None
    was, now = ({record.name: record for record in side["parts"]} for side in (old, new))
    for name, record in now.items():
        if name not in was:
            return (
                f'the input {quoted(name)} is new (mode="append" adds new files)' if record.files else "the data differ"
            )
        if _hidden_files_differ(was[name].tag, record.tag):
            return "the files that the input reads have changed"
        if was[name].files != record.files:
            return f"the input {quoted(name)} has changed in size, version or modification time"
        if not _tags_agree(was[name].tag, record.tag):
            return f"the input {quoted(name)} has changed"
    if gone := next((name for name in was if name not in now), None):
        return f"the input {quoted(gone)} is no longer among them"
    same_order = [record.name for record in old["parts"]] == [record.name for record in new["parts"]]
    return None if same_order else "the inputs come in another order"


def check_not_own_source(store: Location, parts: Sequence[Part]) -> None:
    def real(url: str) -> str:
        return url if "://" in url else os.path.realpath(url)

    urls = {url for part in parts for url in (part.name, *(file.location.public_url for file in part.files))}
    folders = {url.rpartition("/")[0] for url in urls}
    inside = real(store.public_url) + "/"
    for place in folders | urls if len(urls) < _MOST_FILES_RESOLVED else folders:
        if place and f"{real(place)}/".startswith(inside):
            raise StoreError(
                f"{store} holds the source {printable(place)}, which writing there would destroy. Nothing was "
                "changed: write to another path."
            )
