"""The arguments of one call of `Pipeline.write`."""

from collections.abc import Sequence
from dataclasses import dataclass

from dz.execute.progress import Progress
from dz.execute.runner import Runner
from dz.sources.base import Source
from dz.steps.base import Step
from dz.storage import Location


@dataclass(frozen=True)
class WriteRequest:
    source: Source
    steps: Sequence[Step]
    store: Location
    mode: str
    compact: bool
    runner: Runner
    memory: int
    scratch: Location | None
    progress: Progress
    may_raise_memory: bool = False
