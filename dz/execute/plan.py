"""What a build will take."""

from dataclasses import dataclass

from dz.core.display import Shown, field_rows
from dz.core.schema import Schema
from dz.core.units import format_bytes


@dataclass(frozen=True, repr=False)
class Plan(Shown):
    """An estimate from the source's first rows. Print it.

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

    def summary(self) -> tuple[str, list[tuple[str, str]]]:
        about = "" if self.exact else "about "
        splits = ", ".join(name if rows is None else f"{name} {rows:,}" for name, rows in self.splits.items())
        saved = self.stored_bytes - self.compact_bytes
        saving = f"saves {format_bytes(saved)}" if saved > 0.02 * self.stored_bytes else "saves no space"
        return "dz.Plan" + ("" if self.exact else ", estimated from the first rows"), [
            (
                "source",
                f"{about}{self.source_rows:,} rows" + f", {format_bytes(self.source_bytes)}" * bool(self.source_bytes),
            ),
            ("rows", f"{about}{self.rows:,} ({splits})"),
            *field_rows(self.fields),
            ("output", f"{format_bytes(self.output_bytes)}, about {format_bytes(self.stored_bytes)} stored"),
            ("compact", f"about {format_bytes(self.compact_bytes)} stored, which {saving}"),
            ("scratch", f"about {format_bytes(self.scratch_bytes)}"),
            ("requests", f"about {self.requests:,}"),
            ("memory per task", f"about {format_bytes(self.memory_per_task)}"),
        ]
