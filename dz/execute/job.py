"""`Pipeline.write`: decide what the mode asks for, given what is at the target, and see the build through."""

import functools
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from dz.core.garbage import without_garbage_collection
from dz.core.units import format_bytes
from dz.errors import StoreError, warn
from dz.execute import build_state, recipe
from dz.execute.build import Build
from dz.execute.build_state import BuildState
from dz.execute.new_parts import find_new_parts
from dz.execute.origin import LocatedError
from dz.execute.preview import check_early
from dz.execute.request import WriteRequest
from dz.execute.tasks import ENOUGH_TASKS
from dz.plan.stages import COPIES_IN_A_TASK
from dz.sources.base import Listing
from dz.storage.lock import exclusive
from dz.storage.scratch import LostScratchError
from dz.store.manifest import Manifest, Recipe

_log = logging.getLogger(__name__)

_MOST_RESTARTS = 2
_SHARE_OF_A_WORKER = 0.6  # Of its memory limit. Dask pauses a worker at 0.8.


def write(request: WriteRequest) -> Manifest:
    store = request.store
    with without_garbage_collection():
        listing = request.source.list()
        recipe.check_not_own_source(store, listing.parts)
    if store.stat():
        raise StoreError(f"{store} is a file, and a store is a folder. Nothing was changed: write to another path.")
    request = replace(request, memory=_task_memory(request, listing))
    warnings: list[str] = []
    manifest = _finished_store(request, listing, warnings)
    say_waiting = functools.partial(request.progress.say, f"Waiting for another writer of {store}.")
    while manifest is None:
        with exclusive(store, say_waiting, lambda: _finished_store(request, listing, []) is not None) as hold:
            if hold:
                manifest = _write_locked(request, listing, hold.check, warnings)
            else:
                manifest = _finished_store(request, listing, warnings)
    for message in warnings:
        warn(message)
    return manifest


def _task_memory(request: WriteRequest, listing: Listing) -> int:
    """Doubled while a shuffle would have too many tasks, and the workers have room. No result depends on it."""
    memory, input_bytes = request.memory, sum(file.size for part in listing.parts for file in part.files)
    wanted = input_bytes * COPIES_IN_A_TASK / ENOUGH_TASKS
    if request.may_raise_memory and wanted > memory:
        room = _SHARE_OF_A_WORKER * (request.runner.memory_per_thread() or 0)
        while memory < wanted and 2 * memory <= room:
            memory *= 2
        _log.info("A task may use %s", format_bytes(memory))
    return memory


class _Work(NamedTuple):
    """What a call asks for, given the store that is there. `base` is the store that it appends to."""

    recipe: Recipe
    listing: Listing
    inputs: recipe.Inputs
    base: Manifest | None
    is_done: bool
    warnings: list[str]


def _work_for(request: WriteRequest, listing: Listing, manifest: Manifest | None) -> _Work:
    """Raises if the mode does not allow this recipe and these files beside that store."""
    store, mode, warnings = request.store, request.mode, []
    wanted = recipe.describe(request.source, request.steps, request.compact)
    base = manifest if mode == "append" else None
    if base:
        wanted["compact"] |= base.recipe["compact"]
    if manifest and mode != "overwrite":
        warnings += recipe.check_same_recipe(store, "a store", manifest.recipe, wanted)
    with without_garbage_collection():
        if base:
            listing, about_parts = find_new_parts(store, base.sources, listing)
            warnings += about_parts
        inputs = recipe.inputs_of(listing)
    is_done = manifest is not None and (mode == "create" or not listing.parts)
    if manifest and is_done and not base:
        recipe.check_same_inputs(store, "a store", manifest.sources, inputs)
    return _Work(wanted, listing, inputs, base, is_done, warnings)


def _finished_store(request: WriteRequest, listing: Listing, warnings: list[str]) -> Manifest | None:
    """The store, if it is what the call asks for already. This only reads, so any number of ranks may ask at once."""
    if request.mode == "overwrite" or not (manifest := build_state.find_store_at_rest(request.store)):
        return None
    work = _work_for(request, listing, manifest)
    if not work.is_done:
        return None
    warnings += work.warnings
    return manifest


def _write_locked(request: WriteRequest, listing: Listing, check: Callable[[], None], warnings: list[str]) -> Manifest:
    store, mode = request.store, request.mode
    found = build_state.inspect_target(store, mode)
    wanted, listing, inputs, base, is_done, about_inputs = _work_for(request, listing, found.manifest)
    warnings += about_inputs
    if found.manifest and is_done:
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
    """Scratch is not synced, so a machine that crashes may spoil some. Then all of it is made again."""
    restarts = 0
    while True:
        try:
            (build := new_build()).run()
            return build
        except LostScratchError as error:
            state.scratch.delete_tree()
            restarts += 1
            if restarts > _MOST_RESTARTS:
                raise
            _log.info("Making the scratch files again: %s", error)
