"""What lies at a build's target, and the note that the build leaves there until it ends."""

import contextlib
import itertools
import logging
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from dz.core import records
from dz.core.hashing import digest
from dz.errors import CorruptStoreError, DzError, StoreError, quoted
from dz.execute import clearing
from dz.execute.recipe import Inputs
from dz.storage import Location
from dz.storage.fence import Fence
from dz.storage.lease import LEASE_NAME
from dz.storage.local import PARTIAL
from dz.store.layout import ROOT, WORK
from dz.store.manifest import ForeignError, Manifest, Recipe, find_manifest
from dz.version import __version__

_log = logging.getLogger(__name__)

FINDINGS = f"{WORK}/notes"
_NOTE = f"{WORK}/build.json"
_FENCE = f"{WORK}/run"
_DELETED_AT_A_TIME = 32_000
_LITTER = (".DS_Store", "Thumbs.db", PARTIAL)


class BuildNote(msgspec.Struct):
    """It makes the target dz's own, and tells a rerun whether it is the same build.

    Attributes
    ----------
    owned
        The arrays' folders, as `split/array`, that dz has written to and so may clear.
    failed
        Whether the build ended in an error, so that another recipe may replace it.
    """

    fingerprint: str
    recipe: Recipe
    inputs: Inputs
    scratch: str
    owned: list[str]
    failed: bool = False


@dataclass(frozen=True)
class TargetContents:
    """What earlier builds left: a store, the note of an unfinished build, both or neither."""

    manifest: Manifest | None
    note: BuildNote | None
    owned: list[str]
    damaged: bool = False  # Whether there is a store whose manifest cannot be read.


def find_store_at_rest(store: Location) -> Manifest | None:
    """The store, if it is sound and no build has begun beside it. `inspect_target` explains anything else."""
    with contextlib.suppress(ForeignError, CorruptStoreError):
        if (manifest := find_manifest(store)) and not (store / _NOTE).stat():
            return manifest
    return None


def inspect_target(store: Location, mode: str) -> TargetContents:
    """Raises, having changed nothing, if the target holds what is not dz's."""
    try:
        note = records.from_json((store / _NOTE).read(), BuildNote)
    except (FileNotFoundError, ValueError):
        note = None
    owned = note.owned if note else []
    try:
        manifest = find_manifest(store)
        if manifest:
            arrays = [f"{split.path}/{array.path}" for split in manifest.splits for array in manifest.layout.arrays]
            return TargetContents(manifest, note, owned + arrays)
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
        paths = (entry.url[len(store.url) + 1 :].split("/") for entry in store.walk(3))
        arrays = ["/".join(path[:2]) for path in paths if path[2:] == [ROOT]]
        return TargetContents(None, note, owned + arrays, damaged=True)
    if not note:
        for entry in store.walk():
            name = entry.url[len(store.url) + 1 :]
            if not name.startswith(f"{WORK}/") and not name.endswith(_LITTER):
                raise _foreign(store, f"other files, such as {quoted(name)}")
    return TargetContents(None, note, owned)


def _foreign(store: Location, what: str) -> StoreError:
    return StoreError(f"{store} holds {what}. Nothing was changed: write to a new or empty folder.")


@dataclass(frozen=True)
class BuildState:
    """A build that has claimed its target.

    Attributes
    ----------
    resuming
        Whether an earlier run of the same build has left work to go on from.
    may_have_leftovers
        Whether an unfinished build, this or another, may have left files in the store.
    replacing
        Whether a committed store has to go before this one takes its place.
    """

    store: Location
    scratch: Location
    note: BuildNote
    resuming: bool
    may_have_leftovers: bool
    replacing: bool

    @staticmethod
    def begin(
        store: Location,
        scratch: Location | None,
        found: TargetContents,
        recipe: Recipe,
        inputs: Inputs,
        base: Manifest | None,
    ) -> "BuildState":
        """`base` is the store that is appended to."""
        fingerprint = digest([recipe, inputs, base and base.identity, __version__])
        own_scratch = scratch / _scratch_name(store) if scratch else store / f"{WORK}/scratch"
        resuming = found.note is not None and found.note.fingerprint == fingerprint
        if not resuming:
            _delete_work(store, found.note, keep_note=True)
        elif found.note and found.note.scratch != own_scratch.public_url:
            _delete_scratch(store, found.note)
        _log.info("%s the build of %s", "Resuming" if resuming else "Beginning", store)
        note = BuildNote(fingerprint, recipe, inputs, own_scratch.public_url, [])
        replacing = not base and (found.manifest is not None or found.damaged)
        state = BuildState(store, own_scratch, note, resuming, found.note is not None, replacing)
        state.own(found.owned)
        if scratch and not resuming:
            own_scratch.delete_tree()
        return state

    @property
    def owned(self) -> list[str]:
        return self.note.owned

    def own(self, arrays: Iterable[str]) -> None:
        """Note these folders before anything is written to them, so that a later build knows what it may delete."""
        self.note.owned = sorted({*self.owned, *arrays})
        self._save()

    def shut_out_earlier_runs(self) -> Fence:
        """From now on no task of an earlier run replaces a shard. This run's tasks show the fence that is returned."""
        return Fence.move_to_new_run(self.store / _FENCE)

    def fail(self) -> None:
        """Let another recipe replace this build. The error that is on its way matters more than one from here."""
        self.note.failed = True
        with contextlib.suppress(DzError):
            self._save()

    def _save(self) -> None:
        (self.store / _NOTE).put(records.to_json(self.note))

    def scratch_for(self, tuning: Any) -> Location:
        """A folder for staged rows, which is the same as an earlier run's only if that one's can be trusted."""
        # Scratch files are not synced, so those on a local disk do not count after a restart of the machine.
        name = digest([self.note.fingerprint, tuning, self.scratch.is_local and _boot_id()])[:16]
        if self.resuming and not (self.scratch / f"{name}/here").stat():
            self.scratch.delete_tree()
        (self.scratch / f"{name}/here").put(b"", sync=False)
        return self.scratch / name

    def finish(self) -> None:
        if not self.scratch.url.startswith((self.store / WORK).url + "/"):
            self.scratch.delete_tree()
        _delete_work(self.store, None)


def abandon(store: Location, found: TargetContents) -> None:
    """Remove what an unfinished build left beside a store that stays as it is."""
    if found.note and found.manifest:
        clearing.roll_back(store, clearing.sizes_in(store), found.owned, found.manifest)
        _delete_work(store, found.note)


def _delete_work(store: Location, note: BuildNote | None, *, keep_note: bool = False) -> None:
    """Delete a build's working files: its note last, and never the lock."""
    if note:
        _delete_scratch(store, note)
    work = store / WORK
    if store.is_local:
        (store / _FENCE).delete()
        for folder in (work / "shards", store / FINDINGS, work / "scratch"):
            folder.delete_tree()
        if not keep_note:
            work.delete_tree()
        return
    spared = {(store / LEASE_NAME).url, (store / _NOTE).url}
    remaining = (entry.url for entry in work.walk() if entry.url not in spared)
    while doomed := list(itertools.islice(remaining, _DELETED_AT_A_TIME)):
        store.delete(doomed)
    if not keep_note:
        (store / _NOTE).delete()


def _scratch_name(store: Location) -> str:
    return f"dz-scratch-{digest(store.public_url)[:16]}"


def _delete_scratch(store: Location, note: BuildNote) -> None:
    # The note is only JSON in the store, so no other folder is deleted on its word.
    if note.scratch.endswith(f"/{_scratch_name(store)}"):
        with contextlib.suppress(DzError):
            Location.of(note.scratch, store.options).delete_tree()


def _boot_id() -> str:
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    import psutil

    return f"{os.uname().nodename} {psutil.boot_time() // 60}"
