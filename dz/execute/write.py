"""`Pipeline.write`: decide what the mode asks for, and take the build through its rounds."""

import contextlib
import gc
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from dz.core.hashing import digest
from dz.core.rows import Concat, Rows
from dz.core.schema import Json, Schema, row_bytes, schema_from_json
from dz.errors import SourceError, StoreError, listed, printable, warn
from dz.execute import claim as claims
from dz.execute import commit, recipe, stored
from dz.execute.compiling import compile_steps, replay
from dz.execute.flow import Flow
from dz.execute.origin import Numbered, PlacedError
from dz.execute.preview import check_early
from dz.execute.progress import Progress
from dz.execute.receipts import Rounds
from dz.execute.runner import Runner
from dz.sources.base import Listing, OpenedSource, Part, Source, SourceState
from dz.steps.base import Step
from dz.steps.calls import Call
from dz.steps.functions import FunctionStep
from dz.steps.program import Program
from dz.steps.serving import Apply
from dz.storage import Location
from dz.storage.lock import exclusive
from dz.storage.scratch import LostScratchError, staged
from dz.store import layout, tails
from dz.store.manifest import Manifest


@dataclass(frozen=True)
class Request:
    source: Source
    steps: Sequence[Step]
    store: Location
    mode: str
    compact: bool
    runner: Runner
    task_bytes: int
    scratch: Location | None
    progress: Progress


def write(request: Request) -> Manifest:
    store = request.store
    with _uncollected():
        listing = request.source.list()
        recipe.check_not_own_source(store, listing.parts)
    if store.stat():
        raise StoreError(f"{store} is a file, and a store is a folder. Nothing was changed: write to another path.")
    wanted = _plain(recipe.describe(request.source, request.steps, request.compact))
    with exclusive(store, lambda: request.progress.say(f"Waiting for another writer of {store}.")) as hold:
        found = claims.look(store, request.mode)
        base = found.manifest if request.mode == "append" else None
        if base:
            wanted["compact"] |= base.recipe["compact"]
            claims.check_same(store, "a store", {"recipe": base.recipe}, wanted, None)
            listing = Listing(base.sources["root"], recipe.new_parts(store, base.sources, listing.parts))
        with _uncollected():
            inputs = _plain({"root": listing.root, "parts": recipe.records(listing.parts, listing.root)})
        if found.manifest and (request.mode == "create" or not listing.parts):
            if not base:
                built = {"recipe": found.manifest.recipe, "inputs": found.manifest.sources}
                claims.check_same(store, "a store", built, wanted, inputs)
            claims.abandon(store, found)
            return found.manifest
        if found.note and not (found.manifest or found.note["failed"] or request.mode == "overwrite"):
            claims.check_same(store, "an unfinished build", found.note, wanted, inputs)
        if not (found.manifest or found.note):
            check_early(request.source, listing, request.steps, store, request.scratch, request.compact)
        claim = claims.Claim.begin(store, request.scratch, found, wanted, inputs, base)
        try:
            manifest, warnings = _Build(request, claim, listing, base, hold.check).run()
        except Exception as error:
            hold.check()
            claim.fail()
            if isinstance(error, PlacedError):
                raise error.named([part.name for part in listing.parts]) from error.__cause__
            raise
        claim.finish()
    for message in warnings:
        warn(message)
    return manifest


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """A listing is many small objects with no cycles. Searching them for some would take a third of its time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _plain(value: Json) -> Json:
    """As it will be when it is read back."""
    return json.loads(json.dumps(value))


class _Build:
    """One build of the parts in `listing`, which in an append go after the rows of `base`."""

    def __init__(
        self, request: Request, claim: claims.Claim, listing: Listing, base: Manifest | None, check: Callable[[], None]
    ) -> None:
        self.request, self.claim, self.listing, self.base, self.check = request, claim, listing, base, check
        self.store = request.store

    def run(self) -> tuple[Manifest, list[str]]:
        """The committed manifest, and what to warn of."""
        try:
            return self._attempt()
        except LostScratchError:
            self.claim.scratch.delete_tree()
            if not self.claim.resuming:
                raise
            return self._attempt()

    def _attempt(self) -> tuple[Manifest, list[str]]:
        request, claim, base = self.request, self.claim, self.base
        scratch = claim.scratch_for([request.task_bytes, request.source.tuning()])
        places = [self.store / layout.WORK, scratch, *(file.location for file in self.listing.parts[0].files[:1])]
        request.runner.check_workers([place.url for place in reversed(places) if place.is_local])
        notes = self.store / f"{layout.WORK}/notes"
        rounds = Rounds(
            request.runner, scratch, notes, request.task_bytes, request.progress, claim.resuming, self.check
        )
        settled = SourceState(schema_from_json(base.program["schema"]), base.sources["notes"]) if base else None
        opened = request.source.open(self.listing.parts, rounds, settled)
        keys = recipe.part_keys(self.listing.parts, self.listing.root, appending=bool(base))
        rows = Numbered.of(opened.rows, keys, opened.counts)
        if base:
            program, fields = Program.from_json(base.program, _functions(request.steps)), base.fields
            flow = Flow(rounds, rows, strict=False, carried=self._carried(base), salt=base.identity)
            replay(program, flow)
        else:
            check_rows(opened, self.listing.parts)
            flow = Flow(rounds, rows, strict=True)
            view = compile_steps(request.steps, opened.rows.schema, flow, compact=request.compact)
            program = Program.of(opened.rows.schema, flow.ops, view)
            fields = {name: column.field for name, column in view.columns.items()}
        content = stored.content(flow, fields, program.exprs, compact=claim.note["recipe"]["compact"])
        stored.check_deferred(rounds, flow, content.reading)
        if base:
            shape, first = base.layout, base.splits[0]
            weight = min(sum(array.nbytes for array in first.arrays) / first.rows, row_bytes(content.schema))
        else:
            found = rounds.remember("weights", lambda: [[n, vars(w)] for n, w in stored.weigh(rounds, content).items()])
            weights = {name: layout.Weight(**weight) for name, weight in found}
            shape = layout.choose(content.schema, content.names, weights)
            weight = sum(each.stored for each in weights.values())
        key = digest(
            [claim.note["fingerprint"], program.to_json(), shape.to_json(), [len(r) for r in content.splits.values()]]
        )
        splits, gaps = commit.write_shards(rounds, claim, key, content, shape, base, weight)
        folders = {split.name: f"{split.path}/{shape.arrays[0].path}" for split in splits}
        manifest = Manifest(
            fields,
            shape,
            content.reading,
            tuple(splits),
            claim.note["recipe"],
            program.to_json(),
            self._sources(opened),
            (base.skipped if base else []) + opened.skipped,
            commit.keep_tails(rounds, self.store, folders, key, flow.tails) or None,
        )
        commit.commit(rounds, self.store, manifest, base)
        return manifest, _warnings(opened, [name for slot, name in content.joined.items() if slot in gaps])

    def _sources(self, opened: OpenedSource) -> Json:
        inputs = self.claim.note["inputs"]
        earlier = self.base.sources["parts"] if self.base else []
        notes = self.base.sources["notes"] if self.base and opened.notes is None else opened.notes
        return {"root": inputs["root"], "parts": earlier + inputs["parts"], "notes": notes}

    def _carried(self, base: Manifest) -> Callable[[int, str, Schema], Rows]:
        for tail in base.tails or ():
            tails.verify(self.store, tail)

        def carried(number: int, split: str, schema: Schema) -> Rows:
            kept = [tail for tail in base.tails or () if tail[:2] == [number, split]]
            return Concat(schema, [staged(self.store / key, frames, schema) for _, _, key, _, frames in kept])

        return carried


def check_rows(opened: OpenedSource, parts: Sequence[Part]) -> None:
    if not len(opened.rows):
        where = "The data" if recipe.in_memory(parts[0]) else printable(parts[0].name)
        others = f" (like the {len(parts) - 1:,} other inputs)" if len(parts) > 1 else ""
        skipped = f" All were skipped, the first because: {opened.skipped[0]['reason']}" if opened.skipped else ""
        raise SourceError(f"{where} has no rows{others}, so there is nothing to store.{skipped or ' Check the input.'}")


def _functions(steps: Sequence[Step]) -> dict[str, Callable[..., Any]]:
    applied = [op for step in steps if isinstance(step, Apply) for op in step.preprocessor.program.ops]
    named = {op.function.name: op.function.call for op in applied if isinstance(op, Call) and op.function.call}
    return named | {step.name: step.fn for step in steps if isinstance(step, FunctionStep)}


def _warnings(opened: OpenedSource, gaps: Sequence[str]) -> list[str]:
    messages = []
    if opened.skipped:
        first, count = opened.skipped[0], len(opened.skipped)
        noun = ("row" if "line" in first else "file") + "s" * (count > 1)
        where = printable(first["file"]) + (f", line {first['line']:,}" if "line" in first else "")
        messages.append(
            f"Skipped {count:,} bad {noun}; see store.skipped. The first is {where}: {printable(first['reason'])}"
        )
    if gaps:
        messages.append(
            f"NaN was joined into a field from the column{'s' * (len(gaps) > 1)} {listed(gaps, 50)}, and will spread "
            "through a model. Fill it with impute, or leave those rows out with filter."
        )
    return messages
