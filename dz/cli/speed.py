"""`dz bench`."""

import time

import dz
from dz.cli import terminal
from dz.core.schema import row_bytes
from dz.core.units import format_bytes
from dz.errors import quoted

_BATCH_ROWS, _BATCH_BYTES = 1024, 16 << 20
_TOO_SHORT = 0.2  # Seconds, below which starting the threads is most of what is measured.


def show(
    store: "dz.Store",
    split: str | None,
    batch_size: int | None,
    shuffle: bool,
    seconds: float,
    memory: str,
    cache: str | None,
) -> None:
    """Read one epoch, or as much as `seconds` allow. A second would come from the page cache, and so flatter a disk."""
    split = split or ("train" if "train" in store else next(iter(store)))
    dataset, bytes_per_row = store[split], row_bytes(store.fields)
    batch_size = batch_size or max(1, min(_BATCH_ROWS, _BATCH_BYTES // bytes_per_row))
    loader = dataset.loader(batch_size, shuffle=shuffle, memory=memory, cache=cache, rank=0, world_size=1)
    start, first_seconds = time.perf_counter(), 0.0
    for _ in loader:
        first_seconds = first_seconds or time.perf_counter() - start
        if time.perf_counter() - start > seconds:
            break
    spent, stats = time.perf_counter() - start, loader.stats
    stalled = stats.stall_seconds / max(1e-9, stats.stall_seconds + stats.decode_seconds)
    if stalled > 0.5:
        advice = "a machine nearer the bucket, more --memory, or --cache" if "://" in store.path else "a faster disk"
        limit = f"storage (threads waited for reads {stalled:.0%} of the time)\n{'':16}Try {advice}."
    else:
        limit = f"decoding (threads waited for reads {stalled:.0%} of the time)"
    cache_hits = f", {stats.cache_hits:,} cache hits" if cache else ""
    facts = {
        "read": f"{stats.rows:,} of {len(dataset):,} rows in {spent:.2f} s",
        "speed": f"{stats.rows / spent:,.0f} rows/s, {stats.batches / spent:,.0f} batches/s",
        "as batches": f"{format_bytes(stats.rows * bytes_per_row / spent)}/s",
        "from storage": f"{format_bytes(stats.bytes / spent)}/s, {stats.requests:,} requests{cache_hits}",
        "first batch": f"after {first_seconds:.3f} s",
        "limited by": limit,
    }
    order = "shuffled" if shuffle else "in order"
    terminal.result(f"{store.location}, split {quoted(split)}, batches of {batch_size:,}, {order}")
    terminal.result("\n".join(f"  {label:<14}{text}" for label, text in facts.items()))
    if stats.rows == len(dataset) and spent < _TOO_SHORT:
        terminal.tell("Note", "The split is so small that these figures mostly show start-up.")
