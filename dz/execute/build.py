"""The executor of `Pipeline.write`, which reads a whole source and ends in a store."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dz.core.garbage import without_garbage_collection
from dz.core.hashing import digest
from dz.core.rows import Concat, Rows
from dz.core.schema import Schema, row_bytes
from dz.core.units import format_bytes
from dz.errors import SourceError, StoreError, printable
from dz.execute import content, measure, recipe
from dz.execute.build_state import FINDINGS, BuildState
from dz.execute.checkpoints import CheckpointedRunner
from dz.execute.commit import commit, keep_histories
from dz.execute.executor import Executor
from dz.execute.new_parts import fingerprints
from dz.execute.origin import NumberedRows
from dz.execute.request import WriteRequest
from dz.execute.write import WriteStage
from dz.plan.stages import COPIES_IN_A_TASK, Stage, plan_stages
from dz.sources.base import Listing, OpenedSource, Part, SourceState
from dz.steps import float_losses
from dz.steps.program import Program
from dz.store import history, layout
from dz.store.manifest import Manifest, SourcesRecord, manifest_sections

_log = logging.getLogger(__name__)


class Build(Executor):
    """One build of the parts in `listing`, which in an append go after the rows of `base`. It leaves a `manifest`."""

    def __init__(
        self,
        request: WriteRequest,
        state: BuildState,
        listing: Listing,
        base: Manifest | None,
        check: Callable[[], None],
    ) -> None:
        self.request, self.state, self.listing, self.base = request, state, listing, base
        self.store, self.compact = request.store, state.note.recipe["compact"]
        task_bytes = max(1, request.memory // COPIES_IN_A_TASK)
        scratch = state.scratch_for([task_bytes, request.source.tuning()])
        places = [*(file.location for file in listing.parts[0].files[:1]), scratch, self.store / layout.WORK]
        request.runner.check_workers([place.url for place in places if place.is_local])
        findings = self.store / FINDINGS
        runner = CheckpointedRunner(
            request.runner, scratch, findings, task_bytes, request.progress, state.resuming, check
        )
        functions = {name: function for step in request.steps for name, function in step.functions().items()}
        stages = plan_stages(request.steps, request.memory, fitted=base is not None)
        super().__init__(runner, stages, request.steps, base.fitted_program(functions) if base else None)
        if base and self.stored_program:
            _check_functions_have_own_names(self.stored_program, functions)
            self.allows_empty_splits, self.identity_salt, self.read_history = True, base.identity, self._read_history

    def read(self, stage: Stage) -> Rows:
        earlier = (
            SourceState(self.stored_program.schema, self.base.sources["notes"])
            if self.base and self.stored_program
            else None
        )
        self.source = self.request.source.open(self.listing.parts, self.runner, earlier)
        if not self.base:
            _check_has_rows(self.source, self.listing.parts)
        self.skipped += self.source.skipped
        self.fingerprints = fingerprints(self.listing)
        keys = recipe.identity_keys(self.listing, appending=self.base is not None)
        return NumberedRows.of(self.source.rows, keys, self.source.counts)

    def shuffle(self, stage: Stage) -> None:
        if self.compact:
            content.check_compact_shuffle(self.flow, self.steps[stage.steps.stop :])
        super().shuffle(stage)

    def write(self, stage: Stage) -> None:
        self.program = self.stored_program or Program.of(self.source.rows.schema, self.flow.ops, self.view)
        self.stored_fields = self.base.fields if self.base else self.fields
        self.content = self._content()
        if measure.varying(self.content.schema) and self.flow.is_costly:
            # Measuring reads the rows once more.
            self.materialize(stage)
            self.content = self._content()
        losses = content.check_reader_ops(self.runner, self.flow, self.content.reading)
        sizes = measure.measure(self.runner, list(self.content.splits.values()), self.content.slots)
        self.layout, stored_row_bytes = self._kept_layout(self.base, sizes) if self.base else self._new_layout(sizes)
        rows = [len(rows) for rows in self.content.splits.values()]
        with without_garbage_collection():
            self.program_record = self.program.to_json()
        self.key = digest([self.state.note.fingerprint, self.program_record, self.layout.to_json(), rows])
        shards = WriteStage(self.runner, self.state, self.key, self.content, self.layout, self.base)
        self.splits, written_losses = shards.run(stored_row_bytes)
        self.warnings += float_losses.loss_warnings(losses + written_losses)

    @without_garbage_collection()
    def commit(self, stage: Stage) -> None:
        base = self.base
        if self.skipped:
            self.warnings.insert(0, _skipped_message(self.skipped))
        folders = {split.name: f"{split.path}/{self.layout.arrays[0].path}" for split in self.splits}
        sections = manifest_sections(
            self.stored_fields,
            self.layout,
            self.content.reading,
            self.splits,
            self.state.note.recipe,
            self.program_record,
            self._sources(),
            (base.skipped if base else []) + self.skipped,
            keep_histories(self.runner, self.store, folders, self.key, self.outcomes),
        )
        version = base.format if base else self.program.oldest_format
        self.manifest, side_arrays = Manifest.of(self.store, sections, version, may_raise_version=not base)
        _log.info("Committing %s in format %d", self.store, self.manifest.format)
        commit(self.runner, self.manifest, side_arrays, base)

    def _content(self) -> content.Content:
        return content.content_of(self.flow, self.stored_fields, self.program.exprs, compact=self.compact)

    def _new_layout(self, sizes: measure.RowSizes) -> tuple[layout.Layout, float]:
        """The layout, and about the bytes that a row will take in it."""
        weights: dict[str, layout.Weight] = self.runner.remember(
            "weights", lambda: content.estimate_weights(self.runner, self.content, sizes), dict[str, layout.Weight]
        )
        chosen = content.choose_layout(self.content, weights, sizes)
        _log.info("Shards have %d rows", chosen.shard_rows)
        for array in chosen.arrays:
            _log.info("Array %r has chunks of %d rows and the codec %s", array.path, array.chunk_rows, array.codec)
        return chosen, sum(weight.stored for weight in weights.values())

    def _kept_layout(self, base: Manifest, sizes: measure.RowSizes) -> tuple[layout.Layout, float]:
        varying_bytes = sum(sizes.decoded_bytes.values()) * sizes.densest(layout.SHARD_BYTES).factor
        shard_bytes = min(varying_bytes * base.layout.shard_rows, sum(sizes.decoded_bytes.values()) * self.content.rows)
        if shard_bytes > 4 * layout.VARYING_BYTES:
            self.warnings.append(
                f"The new rows are much larger than those that {self.store} was laid out for, so a shard holds up to "
                f"{format_bytes(shard_bytes)}, and writing and loading take more memory. To lay it out anew, build it "
                'again with mode="overwrite".'
            )
        first = base.splits[0]
        return base.layout, min(
            sum(array.nbytes for array in first.arrays) / first.rows, row_bytes(self.content.schema)
        )

    def _sources(self) -> SourcesRecord:
        inputs, notes = self.state.note.inputs, self.source.notes
        sources = SourcesRecord(root=inputs["root"], parts=inputs["parts"], notes=notes)
        known = self.fingerprints
        if self.base:
            held = self.base.sources
            sources["parts"] = held["parts"] + inputs["parts"]
            sources["notes"] = held["notes"] if notes is None else notes
            known = held.get("fingerprints", {}) | known
        if known:
            sources["fingerprints"] = known
        return sources

    def _read_history(self, op_index: int, split: str, schema: Schema) -> Rows:
        parts = []
        for record in self.base.histories if self.base else ():
            if (record.op_index, record.split) == (op_index, split):
                parts.append(history.read(self.store, record, schema))
        return Concat(schema, parts)


def _check_functions_have_own_names(program: Program, functions: Mapping[str, Any]) -> None:
    """Release 0.1 could give a function inside `apply` and one outside it the same name."""
    names = [function.name for function in program.functions]
    if len(set(names)) < len(names) and functions.keys() - set(names):
        raise StoreError(
            "Two functions of the store have one name, so an append would run the wrong one. Build it again with "
            'mode="overwrite".',
            hint={"mode": "overwrite"},
        )


def _check_has_rows(source: OpenedSource, parts: Sequence[Part]) -> None:
    if not len(source.rows):
        where = printable(parts[0].name) if parts[0].files else "The data"
        others = f" (like the {len(parts) - 1:,} other inputs)" if len(parts) > 1 else ""
        why = f"All were skipped, the first because: {source.skipped[0]['reason']}" if source.skipped else ""
        raise SourceError(f"{where} has no rows{others}, so there is nothing to store. {why or 'Check the input.'}")


def _skipped_message(skipped: Sequence[dict[str, Any]]) -> str:
    first, count = skipped[0], len(skipped)
    noun = ("row" if first.keys() & {"line", "row"} else "file") + ("s" if count > 1 else "")
    where = printable(first["file"]) + "".join(f", {unit} {first[unit]:,}" for unit in ("line", "row") if unit in first)
    return f"Skipped {count:,} bad {noun}; see store.skipped. The first is {where}: {printable(first['reason'])}"
