"""What a build is made from, in the form that a store keeps and that a later run is compared with."""

import itertools
import os
from collections.abc import Sequence

from dz.core.schema import Json
from dz.errors import SourceError, StoreError, printable, quoted
from dz.sources.base import Part, Source
from dz.steps.base import Step
from dz.storage import Location


def describe(source: Source, steps: Sequence[Step], compact: bool) -> Json:
    return {"source": source.describe(), "steps": [step.describe() for step in steps], "compact": compact}


def in_memory(part: Part) -> bool:
    return not part.files


def relative(name: str, root: str) -> str:
    return name.removeprefix(f"{root}/") if root else name


def part_keys(parts: Sequence[Part], root: str, *, appending: bool = False) -> list[str]:
    """What identities are made from. A first build's data in memory has no name, so only a row's number counts."""
    return ["" if in_memory(part) and not appending else relative(part.name, root) for part in parts]


def records(parts: Sequence[Part], root: str) -> list[Json]:
    """For each part: its name below `root`, its tag, and each file's size and version, and name if it is another."""

    def record(part: Part) -> Json:
        files: list[Json] = []
        for file in part.files:
            url = file.location.public_url
            files.append([file.size, file.version] + ([] if url == part.name else [relative(url, root)]))
        return [relative(part.name, root), part.tag, files]

    return list(map(record, parts))


def recipe_difference(old: Json, new: Json) -> str | None:
    """What differs, as the end of a sentence."""
    if old["source"] != new["source"]:
        return f"the source has {_changed(old['source'], new['source'])}"
    for number, (a, b) in enumerate(itertools.zip_longest(old["steps"], new["steps"]), 1):
        if a is None or b is None or a["step"] != b["step"]:
            return f"step {number} is {b['step'] if b else 'absent'} now, and was {a['step'] if a else 'absent'}"
        if a != b:
            return f"step {number} ({b['step']}) has {_changed(a, b)}"
    if old["compact"] != new["compact"]:
        return f"compact is {new['compact']} now, and was {old['compact']}"
    return None


def _changed(old: Json, new: Json) -> str:
    key = next(key for key in {**old, **new} if old.get(key) != new.get(key))
    if str(new.get(key)).startswith("unknown-"):
        return "a function that cannot be identified, so it counts as changed (pass version= to vouch for it)"
    if key == "code":
        return "a function whose code, or a value that it uses, has changed (pass version= to decide that yourself)"
    was, now = (printable(side.get(key, "the default"))[:200] for side in (old, new))
    return f"{key}={now}, which was {was}"


def input_difference(old: Json, new: Json) -> str | None:
    """What differs between two `{"root", "parts"}`, as the end of a sentence."""
    if old["root"] != new["root"]:
        return f"the inputs are in {quoted(new['root'], 200)} now, and were in {quoted(old['root'], 200)}"
    if old["parts"] == new["parts"]:
        return None
    was, now = ({record[0]: record for record in side["parts"]} for side in (old, new))
    for name, record in now.items():
        if name not in was:
            return f'the input {quoted(name)} is new (mode="append" adds new files)' if record[2] else "the data differ"
        if was[name] != record:
            return f"the input {quoted(name)} has changed"
    gone = next((name for name in was if name not in now), None)
    return "the inputs come in another order" if gone is None else f"the input {quoted(gone)} is no longer among them"


def new_parts(store: Location, sources: Json, parts: Sequence[Part]) -> list[Part]:
    """The parts that a store does not hold yet."""
    held = {record[0]: record for record in sources["parts"]}
    fresh = []
    for part, record in zip(parts, records(parts, sources["root"]), strict=True):
        if record[0] not in held:
            fresh.append(part)
        elif held[record[0]][2] != record[2]:
            raise SourceError(
                f"{printable(part.name)} has changed since it went into {store}, so its stored rows are out of date. "
                'Put new rows in new files, or build again with mode="overwrite".'
            )
    return fresh


def check_not_own_source(store: Location, parts: Sequence[Part]) -> None:
    def real(url: str) -> str:
        return url if "://" in url else os.path.realpath(url)

    urls = {url for part in parts for url in (part.name, *(file.location.public_url for file in part.files))}
    inside = real(store.public_url) + "/"
    for folder in {url.rpartition("/")[0] for url in urls} | (urls if len(urls) < 1000 else set()):
        if folder and f"{real(folder)}/".startswith(inside):
            raise StoreError(
                f"{store} holds the source {printable(folder)}, which writing there would destroy. Nothing was "
                "changed: write to another path."
            )
