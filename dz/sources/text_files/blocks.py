"""Which bytes of which files each task reads."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from dz.core.units import ceil_div
from dz.sources.text_files.content import COMPRESSED_SUFFIXES
from dz.storage import File

SEGMENT_BYTES = 8 << 20
_LEAST_COLUMN_BYTES = 4096  # In a block, to repay what each of its columns costs.
_MAX_FILES_PER_TASK = 200
_COMPRESSION_RATIO = 4  # A guess, for sharing out small files.


class FileBlock(NamedTuple):
    """The records of a file that start from `start` up to `stop`."""

    part: int
    file: File
    start: int
    stop: int
    starts_record: bool = False  # Whether one is known to start exactly at `start`.
    line: int | None = None  # The line of its first record, once that is known.


def default_block_bytes(total_bytes: int, width: int, is_local: bool) -> int:
    """Tasks enough for a small input to keep all cores busy, and few enough for a huge one to be tracked."""
    least = 1 << 20 if is_local else SEGMENT_BYTES  # In a bucket every block costs about ten requests.
    for_small = max(total_bytes // 16, least, width * _LEAST_COLUMN_BYTES)
    for_huge = max(SEGMENT_BYTES, min(total_bytes // 2000, 512 << 20))
    return min(for_small, for_huge)


def plan_tasks(files: Sequence[File], block_bytes: int) -> list[list[FileBlock]]:
    """Large files are cut evenly, and small ones share a task."""
    tasks: list[list[FileBlock]] = []
    room = 0
    for part, file in enumerate(files):
        is_compressed = file.location.public_url.lower().endswith(COMPRESSED_SUFFIXES)
        count = 1 if is_compressed else ceil_div(file.size, block_bytes)
        if count > 1:
            cuts = [file.size * index // count for index in range(count + 1)]
            tasks += [[FileBlock(part, file, start, stop)] for start, stop in itertools.pairwise(cuts)]
            room = 0
            continue
        text_bytes = file.size * _COMPRESSION_RATIO if is_compressed else file.size
        if text_bytes >= room or len(tasks[-1]) == _MAX_FILES_PER_TASK:
            tasks.append([])
            room = block_bytes
        tasks[-1].append(FileBlock(part, file, 0, file.size))
        room -= text_bytes
    return tasks
