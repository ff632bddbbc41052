"""The commit stage: what a store holds besides its shards, and last of all its root."""

from collections.abc import Mapping

from dz.core.rows import Rows
from dz.execute import clearing
from dz.execute.checkpoints import CheckpointedRunner
from dz.execute.series_stage import StageOutcome
from dz.storage import Location
from dz.storage.scratch import Frame, staged
from dz.store import history
from dz.store.layout import ROOT
from dz.store.manifest import HistoryRecord, Manifest
from dz.store.metadata import group_document, serialise


def keep_histories(
    runner: CheckpointedRunner,
    store: Location,
    folders: Mapping[str, str],
    key: str,
    outcomes: Mapping[int, StageOutcome],
) -> list[HistoryRecord]:
    """Copy each `SeriesOp`'s history from scratch into its split's folder, beside that of the build before."""
    records: list[HistoryRecord] = []
    jobs = []
    for op_index, outcome in outcomes.items():
        for split, outputs in outcome.histories.items():
            # An op ahead of a split has one input, which is kept with the first split.
            folder = folders.get(split) or next(iter(folders.values()))
            for output in outputs:
                path = f"{folder}/{history.FOLDER}/{key[:16]}-{len(records)}"
                records.append(HistoryRecord(op_index, split, path, 0, []))
                jobs.append((staged(*output, outcome.history_schema), store / path))
    written = zip(records, runner.map("", _copy_history, jobs), strict=True)
    return [record._replace(checksum=checksum, frames=frames) for record, (checksum, frames) in written]


def _copy_history(job: tuple[Rows, Location]) -> tuple[int, list[Frame]]:
    rows, target = job
    return history.write(target, rows.scan(0, len(rows), list(rows.schema)))


def commit(
    runner: CheckpointedRunner, manifest: Manifest, side_arrays: Mapping[str, bytes], base: Manifest | None
) -> None:
    """The root's document is the commit: until it is there, no reader finds a store or, in an append, its new rows."""
    store = manifest.store

    def put(objects: Mapping[str, bytes]) -> None:
        runner.check()
        clearing.put_objects(store, objects)

    put(side_arrays)
    put(clearing.array_documents(manifest))
    if not base:
        put({f"{split.path}/{ROOT}": serialise(group_document()) for split in manifest.splits})
    put({ROOT: serialise(group_document({"dz": manifest.document}))})
    if base and base.histories:
        store.delete([f"{store.url}/{record.path}" for record in base.histories])
