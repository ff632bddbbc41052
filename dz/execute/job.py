"""`Pipeline.write`: decide what the mode asks for, given what is at the target, and see the build through."""

import contextlib
import gc
from collections.abc import Callable, Iterator

from dz.errors import StoreError, warn
from dz.execute import build_state, recipe
from dz.execute.build import Build
from dz.execute.build_state import BuildState
from dz.execute.new_parts import find_new_parts
from dz.execute.origin import LocatedError
from dz.execute.preview import check_early
from dz.execute.request import WriteRequest
from dz.sources.base import Listing
from dz.storage.lock import exclusive
from dz.storage.scratch import LostScratchError
from dz.store.manifest import Manifest


def write(request: WriteRequest) -> Manifest:
    store = request.store
    with _without_garbage_collection():
        listing = request.source.list()
        recipe.check_not_own_source(store, listing.parts)
    if store.stat():
        raise StoreError(f"{store} is a file, and a store is a folder. Nothing was changed: write to another path.")
    warnings: list[str] = []
    with exclusive(store, lambda: request.progress.say(f"Waiting for another writer of {store}.")) as hold:
        manifest = _write_locked(request, listing, hold.check, warnings)
    for message in warnings:
        warn(message)
    return manifest


def _write_locked(request: WriteRequest, listing: Listing, check: Callable[[], None], warnings: list[str]) -> Manifest:
    store, mode = request.store, request.mode
    wanted = recipe.describe(request.source, request.steps, request.compact)
    found = build_state.inspect_target(store, mode)
    base = found.manifest if mode == "append" else None
    if base:
        wanted["compact"] |= base.recipe["compact"]
    if found.manifest and mode != "overwrite":
        warnings += recipe.check_same_recipe(store, "a store", found.manifest.recipe, wanted)
    with _without_garbage_collection():
        if base:
            listing, about_parts = find_new_parts(store, base.sources, listing)
            warnings += about_parts
        inputs = recipe.inputs_of(listing)
    if found.manifest and (mode == "create" or not listing.parts):
        if not base:
            recipe.check_same_inputs(store, "a store", found.manifest.sources, inputs)
        build_state.abandon(store, found)
        return found.manifest
    if found.note and not (found.manifest or found.note.failed or mode == "overwrite"):
        recipe.check_same_recipe(store, "an unfinished build", found.note.recipe, wanted)
        recipe.check_same_inputs(store, "an unfinished build", found.note.inputs, inputs)
    if not (found.manifest or found.note):
        check_early(request, listing)
    state = BuildState.begin(store, request.scratch, found, wanted, inputs, base)
    try:
        build = _run(lambda: Build(request, state, listing, base, check), state)
    except Exception as error:
        check()
        state.fail()
        if isinstance(error, LocatedError):
            raise error.named([part.name for part in listing.parts]) from error.__cause__
        raise
    state.finish()
    warnings += build.warnings
    return build.manifest


def _run(new_build: Callable[[], Build], state: BuildState) -> Build:
    """If the scratch files that an earlier run left turn out to be lost, once more without them."""
    try:
        (build := new_build()).run()
    except LostScratchError:
        state.scratch.delete_tree()
        if not state.resuming:
            raise
        (build := new_build()).run()
    return build


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A listing is many small objects with no cycles. Searching them for some would take a third of its time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
