"""A plan: the stages that a pipeline's steps take, in order. It is made from the steps alone, by one pass."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dz.core.rows import SCAN_BYTES
from dz.core.units import format_bytes
from dz.steps.base import ColumnStep, Step
from dz.steps.op import Effect
from dz.store.layout import STORED_BYTES

# A task that sorts holds its rows, their sorted copy, and what it is reading and writing.
COPIES_IN_A_TASK = 4
# A task that streams holds a table as it was read, as its ops leave it, and as it is written.
_STREAMING_BYTES = 4 * SCAN_BYTES


class StageKind(enum.Enum):
    """What a stage does. The value says what it leaves.

    Examples
    --------
    >>> dz.from_numpy({"x": [1]}).plan().stages[0].kind is dz.StageKind.READ
    True
    """

    READ = "the source's rows"
    TRIAL = "the function's columns"
    MATERIALIZE = "the function's rows, in scratch"
    FIT = "statistics"
    SPLIT = "the rows of each split"
    MATCH = "the rows that have a partner"
    REWRITE = "new rows, in scratch"
    SHUFFLE = "shuffled rows, in scratch"
    SERIES = "sorted rows, unless they are so already, and where groups lie"
    WRITE = "shards"
    COMMIT = "the manifest"


_KINDS = {
    Effect.TRIAL: StageKind.TRIAL,
    Effect.FIT: StageKind.FIT,
    Effect.SPLIT_BY_IDENTITY: StageKind.SPLIT,
    Effect.SPLIT_BY_VALUE: StageKind.SPLIT,
    Effect.MATCH: StageKind.MATCH,
    Effect.SHUFFLE: StageKind.SHUFFLE,
    Effect.REWRITE: StageKind.REWRITE,
    Effect.SERIES: StageKind.SERIES,
}
_VERBS = {StageKind.TRIAL: "try ", StageKind.FIT: "fit "}
# These read every row's values and leave no copy of them, so a function before them would run again later.
_READS_VALUES = (Effect.FIT, Effect.SPLIT_BY_VALUE, Effect.MATCH, Effect.SERIES)
# A step is bound only once these have run for it.
BEFORE_BINDING = (StageKind.TRIAL, StageKind.FIT)


@dataclass(frozen=True)
class Stage:
    """One part of a build, whose tasks all finish before the next begins.

    Steps that only compute on each row have no stage: they run inside whichever stage reads their result.

    Attributes
    ----------
    name
        Its number and what it does, such as `3 fit standardize`.
    inputs
        The stages whose outputs it uses: first the one that gives its rows.
    memory
        About the most bytes that one of its tasks holds, besides a row that is larger by itself.
    steps
        The positions in the pipeline of the steps that it works for.
    bound_steps
        How many of the pipeline's steps are bound to ops before it runs.

    Examples
    --------
    >>> plan = dz.from_numpy({"x": np.arange(9.0)}).standardize("x").plan()
    >>> [stage.name for stage in plan.stages]
    ['1 read', '2 fit standardize', '3 write', '4 commit']
    >>> plan.stages[2].inputs, plan.stages[2].output
    (('1 read', '2 fit standardize'), 'shards')
    """

    name: str
    kind: StageKind
    inputs: tuple[str, ...]
    memory: int
    steps: range
    bound_steps: int

    @property
    def output(self) -> str:
        """What it leaves for later stages."""
        return self.kind.value

    def __str__(self) -> str:
        numbers = ", ".join(name.partition(" ")[0] for name in self.inputs)
        return f"{f'from {numbers}: ' if numbers else ''}{self.output}; {format_bytes(self.memory)} a task"


def plan_stages(steps: Sequence[Step], memory: int, *, fitted: bool = False) -> tuple[Stage, ...]:
    """The stages for tasks of `memory` bytes. Steps that are `fitted` already, as in an append, need fewer."""
    planner = _Planner(steps, memory)
    for index, step in enumerate(steps):
        for effect in step.effects():
            if not (fitted and effect in (Effect.TRIAL, Effect.FIT)):
                planner.add_effect(effect, index)
    everything = range(len(steps))
    planner.add(StageKind.WRITE, "write", everything, len(steps))
    planner.add(StageKind.COMMIT, "commit", everything, len(steps))
    return tuple(planner.stages)


class _Planner:
    def __init__(self, steps: Sequence[Step], memory: int) -> None:
        self.steps, self.memory = steps, memory
        self.stages: list[Stage] = []
        self.inputs: list[str] = []  # The last stage that gave rows, and those since then that gave findings.
        self.calls: list[int] = []  # The steps whose function would run whenever the rows are read.
        self.add(StageKind.READ, "read", range(0), 0)

    def add_effect(self, effect: Effect, index: int) -> None:
        if effect is Effect.CALL:
            self.calls.append(index)
            return
        kind = _KINDS[effect]
        bound_steps = index if kind in BEFORE_BINDING else index + 1
        if self.calls and effect in _READS_VALUES:
            calling = range(self.calls[0], self.calls[-1] + 1)
            self.add(StageKind.MATERIALIZE, f"run {self._kinds(self.calls)}", calling, bound_steps)
        if effect in _READS_VALUES or effect is Effect.REWRITE:
            self.calls = []
        if kind is StageKind.FIT and self._shares_last_fit(index):
            last = self.stages[-1]
            name = f"{last.name}, {self.steps[index].kind}"
            self.stages[-1] = replace(last, name=name, steps=range(last.steps.start, index + 1))
            self.inputs[-1] = name
        else:
            self.add(kind, _VERBS.get(kind, "") + self._kinds([index]), range(index, index + 1), bound_steps)

    def add(self, kind: StageKind, action: str, steps: range, bound_steps: int) -> None:
        name = f"{len(self.stages) + 1} {action}"
        self.stages.append(Stage(name, kind, tuple(self.inputs), self._memory(kind), steps, bound_steps))
        self.inputs = [*self.inputs, name] if kind in BEFORE_BINDING else [name]

    def _shares_last_fit(self, index: int) -> bool:
        """Neighbouring steps on columns are fitted together, in one pass where their columns differ."""
        last = self.stages[-1]
        between = self.steps[last.steps.start : index + 1]
        return last.kind is StageKind.FIT and all(isinstance(step, ColumnStep) for step in between)

    def _kinds(self, indices: Sequence[int]) -> str:
        return ", ".join(dict.fromkeys(self.steps[index].kind for index in indices))

    def _memory(self, kind: StageKind) -> int:
        if kind in (StageKind.READ, StageKind.SHUFFLE, StageKind.SERIES):
            return self.memory
        return _STREAMING_BYTES + STORED_BYTES if kind is StageKind.WRITE else _STREAMING_BYTES
