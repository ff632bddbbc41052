"""What `Pipeline.plan` returns: the stages of a build, and what they will take."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from dz.core.display import Shown, field_rows
from dz.core.rows import SCAN_BYTES
from dz.core.schema import Schema
from dz.core.units import format_bytes
from dz.plan.stages import COPIES_IN_A_TASK, Stage, StageKind

FAN_OUT = 256  # The most groups of partitions that a task of a shuffle or a sort writes.
_REQUESTS_OF_A_COPY = 8  # For each task: its object, its checkpoint, and reading the frames back.
_EXCHANGES = (StageKind.SHUFFLE, StageKind.SERIES)


@dataclass(frozen=True, repr=False)
class Plan(Shown):
    """The stages that `write` would run, with estimates from the source's first rows. Print it.

    Attributes
    ----------
    exact
        Whether the sample was the whole source, so that rows and fields are not estimates.
    splits
        The rows of each split; None where a sample cannot tell.
    output_bytes, stored_bytes, compact_bytes
        The result as arrays in memory, as a store, and as a store written with `compact=True`.
    scratch_bytes
        The most that scratch holds at once.
    requests
        Reads and writes of storage.
    stages
        What the executor runs, in order.

    Examples
    --------
    >>> plan = dz.from_numpy({"x": np.arange(1000.0)}).shuffle().plan()
    >>> plan.rows, plan.output_bytes, plan.stages[1].name
    (1000, 8000, '2 shuffle')
    """

    exact: bool
    source_rows: int
    source_bytes: int
    rows: int
    splits: dict[str, int | None]
    fields: Schema
    output_bytes: int
    stored_bytes: int
    compact_bytes: int
    scratch_bytes: int
    requests: int
    memory_per_task: int
    stages: tuple[Stage, ...] = ()

    def summary(self) -> tuple[str, list[tuple[str, str]]]:
        about = "" if self.exact else "about "
        source_size = f", {format_bytes(self.source_bytes)}" if self.source_bytes else ""
        splits = ", ".join(name if rows is None else f"{name} {rows:,}" for name, rows in self.splits.items())
        saved = self.stored_bytes - self.compact_bytes
        saving = f"saves {format_bytes(saved)}" if saved > 0.02 * self.stored_bytes else "saves no space"
        billing = "; if it lies in a bucket, soft delete may bill it for a week" if self.scratch_bytes else ""
        return "dz.Plan" + ("" if self.exact else ", estimated from the first rows"), [
            ("source", f"{about}{self.source_rows:,} rows{source_size}"),
            ("rows", f"{about}{self.rows:,} ({splits})"),
            *field_rows(self.fields),
            ("output", f"{format_bytes(self.output_bytes)}, about {format_bytes(self.stored_bytes)} stored"),
            ("compact", f"about {format_bytes(self.compact_bytes)} stored, which {saving}"),
            ("scratch", f"about {format_bytes(self.scratch_bytes)}{billing}"),
            ("requests", f"about {self.requests:,}"),
            ("memory per task", f"about {format_bytes(self.memory_per_task)}"),
            *((f"stage {stage.name}", str(stage)) for stage in self.stages),
        ]


class Costs(NamedTuple):
    scratch_bytes: int
    requests: int
    memory_per_task: int


def estimate_costs(
    stages: Sequence[Stage], copied_bytes: Mapping[str, float], input_bytes: Sequence[int], shard_objects: int
) -> Costs:
    """From the bytes that each stage copies to scratch, by its name, the files' sizes, and the objects of the store."""
    copies = [0.0]  # Each is freed once the next is whole.
    requests = len(input_bytes) + sum(input_bytes) // SCAN_BYTES + shard_objects
    for stage in stages:
        size = copied_bytes.get(stage.name, 0)
        tasks = math.ceil(size * COPIES_IN_A_TASK / stage.memory)
        if size and stage.kind in _EXCHANGES:
            copies += [size, size]
            requests += tasks * (min(tasks, FAN_OUT) + 2 * _REQUESTS_OF_A_COPY)
        elif size:
            copies.append(size)
            requests += tasks * _REQUESTS_OF_A_COPY
    scratch_bytes = max((older + newer for older, newer in pairwise(copies)), default=0)
    return Costs(round(scratch_bytes), requests, max(stage.memory for stage in stages))
