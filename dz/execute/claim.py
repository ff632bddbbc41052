"""What lies at the target, whether this build may go ahead there, and the note that it leaves until it ends."""

import contextlib
import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from dz.core.hashing import digest
from dz.core.schema import Json
from dz.errors import CorruptStoreError, DzError, StoreError, quoted
from dz.execute import clearing
from dz.execute.recipe import input_difference, recipe_difference
from dz.storage import Location
from dz.storage.lease import LEASE_NAME
from dz.storage.local import PARTIAL
from dz.store.layout import WORK
from dz.store.manifest import ROOT, ForeignError, Manifest, find_manifest
from dz.version import __version__

_NOTE = f"{WORK}/build.json"
_LITTER = (".DS_Store", "Thumbs.db", PARTIAL)


@dataclass
class Found:
    """What an earlier build left: a store, the note of an unfinished build, both or neither."""

    manifest: Manifest | None
    note: Json
    owned: list[str]  # The arrays' folders, as `split/array`, that dz has written to.
    damaged: bool = False


def look(store: Location, mode: str) -> Found:
    """Raises, having changed nothing, if the target holds what is not dz's."""
    try:
        note = json.loads((store / _NOTE).read())
    except (FileNotFoundError, ValueError):
        note = None
    owned = note["owned"] if note else []
    try:
        manifest = find_manifest(store)
    except ForeignError:
        raise _foreign(store, "a Zarr store that dz did not write") from None
    except CorruptStoreError:
        if not re.search(rb'"dz"\s*:', (store / ROOT).read(0, 4096)):
            raise StoreError(
                f"{store / ROOT} is not valid Zarr metadata, and nothing shows that dz wrote it. Nothing was changed: "
                "delete the folder yourself, or write to another."
            ) from None
        if mode != "overwrite":
            raise
        names = (entry.url[len(store.url) + 1 :].split("/") for entry in store.walk(3))
        return Found(None, note, owned + ["/".join(name[:2]) for name in names if name[2:] == [ROOT]], damaged=True)
    if manifest:
        owned += [f"{split.path}/{array.path}" for split in manifest.splits for array in manifest.layout.arrays]
    elif not note:
        for entry in store.walk():
            name = entry.url[len(store.url) + 1 :]
            if not name.startswith(f"{WORK}/") and not name.endswith(_LITTER):
                raise _foreign(store, f"other files, such as {quoted(name)}")
    return Found(manifest, note, owned)


def _foreign(store: Location, what: str) -> StoreError:
    return StoreError(f"{store} holds {what}. Nothing was changed: write to a new or empty folder.")


def check_same(store: Location, state: str, old: Json, recipe: Json, inputs: Json | None) -> None:
    """Refuse to go on from a build that had another recipe or, if they are given, other inputs."""
    difference = recipe_difference(old["recipe"], recipe) or (inputs and input_difference(old["inputs"], inputs))
    if difference:
        raise StoreError(
            f'{store} holds {state} from another recipe or input: {difference}. Pass mode="overwrite" to replace it, '
            "or write to another path."
        )


@dataclass
class Claim:
    """This build's note. It makes the target dz's own, and tells a rerun whether it is the same build.

    Attributes
    ----------
    resuming
        Whether an earlier run of the same build has left work to go on from.
    inherits
        Whether an unfinished build, this or another, may have left files in the store.
    replacing
        Whether a committed store has to go before any shard is written.
    """

    store: Location
    scratch: Location
    note: Json
    resuming: bool
    inherits: bool
    replacing: bool
    owned: list[str] = field(default_factory=list)

    @staticmethod
    def begin(
        store: Location, scratch: Location | None, found: Found, recipe: Json, inputs: Json, base: Manifest | None
    ) -> "Claim":
        """`base` is the store that is appended to."""
        fingerprint = digest([recipe, inputs, base and base.identity, __version__])
        own = scratch / f"dz-scratch-{digest(store.public_url)[:16]}" if scratch else store / f"{WORK}/scratch"
        resuming = bool(found.note) and found.note["fingerprint"] == fingerprint
        if not resuming:
            _clean(store, found.note, keep_note=True)
        elif found.note["scratch"] != own.public_url:
            _delete_scratch(store, found.note)
        note = {"fingerprint": fingerprint, "recipe": recipe, "inputs": inputs, "scratch": own.public_url}
        claim = Claim(
            store, own, note, resuming, bool(found.note), not base and (bool(found.manifest) or found.damaged)
        )
        claim.own(found.owned)
        if scratch and not resuming:
            own.delete_tree()
        return claim

    def own(self, arrays: Iterable[str]) -> None:
        """Note these folders before anything is written to them, so that a later build knows what it may delete."""
        self.owned = sorted({*self.owned, *arrays})
        self._save(failed=False)

    def fail(self) -> None:
        """Let another recipe replace this build. The error that is on its way matters more than one from here."""
        with contextlib.suppress(DzError):
            self._save(failed=True)

    def _save(self, failed: bool) -> None:
        (self.store / _NOTE).put(json.dumps({**self.note, "owned": self.owned, "failed": failed}).encode())

    def scratch_for(self, tuning: Json) -> Location:
        """A folder for staged rows, which is the same as an earlier run's only if that one's can be trusted."""
        # Scratch files are not synced, so those on a local disk do not count after a restart of the machine.
        name = digest([self.note["fingerprint"], tuning, self.scratch.is_local and _boot()])[:16]
        if self.resuming and not (self.scratch / f"{name}/here").stat():
            self.scratch.delete_tree()
        (self.scratch / f"{name}/here").put(b"", sync=False)
        return self.scratch / name

    def finish(self) -> None:
        if not self.scratch.url.startswith((self.store / WORK).url + "/"):
            self.scratch.delete_tree()
        _clean(self.store, None)


def abandon(store: Location, found: Found) -> None:
    """Remove what an unfinished build left beside a store that stays as it is."""
    if found.note and found.manifest:
        clearing.roll_back(store, clearing.sizes_in(store), found.owned, found.manifest)
        _clean(store, found.note)


def _clean(store: Location, note: Json, *, keep_note: bool = False) -> None:
    """Delete a build's working files: its note last, and never the lock."""
    if note:
        _delete_scratch(store, note)
    work = store / WORK
    if store.is_local:
        for name in ("shards", "notes", "scratch"):
            (work / name).delete_tree()
        if not keep_note:
            work.delete_tree()
        return
    spared = {(store / LEASE_NAME).url, (store / _NOTE).url}
    if doomed := [entry.url for entry in work.walk() if entry.url not in spared]:
        store.delete(doomed)
    if not keep_note:
        (store / _NOTE).delete()


def _delete_scratch(store: Location, note: Json) -> None:
    url = note["scratch"]
    # The note is only JSON in the store, so no other folder is deleted on its word.
    if url.endswith(f"/dz-scratch-{digest(store.public_url)[:16]}"):
        with contextlib.suppress(DzError):
            Location.of(url, store.options).delete_tree()


def _boot() -> str:
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    import psutil

    return f"{os.uname().nodename} {psutil.boot_time() // 60}"
