"""shuffle, which changes the order of the rows and nothing else."""

from collections.abc import Iterable
from dataclasses import dataclass

from dz.core.hashing import hash_text, mix
from dz.core.rows import IDENTITY
from dz.core.schema import Array
from dz.core.table import Table, plain
from dz.steps.base import Bound, Findings, Step, check_step_int
from dz.steps.op import Effect, Op
from dz.steps.view import View


@dataclass(frozen=True)
class Shuffle(Step):
    seed: int = 0
    kind = "shuffle"

    def __post_init__(self) -> None:
        check_step_int(self.kind, "seed", self.seed)

    def effects(self) -> list[Effect]:
        return [Effect.SHUFFLE]

    def bind(self, view: View, found: Findings) -> Bound:
        return Bound([ShuffleOp(int(self.seed))], view)


@dataclass(frozen=True)
class ShuffleOp(Op, kind="shuffle", stored="seed"):
    """Sorts rows by a hash of their identity, so that the order depends on nothing else."""

    seed: int
    serves = False

    def reads(self) -> Iterable[str]:
        return [IDENTITY]

    def keys(self, table: Table) -> Array:
        return mix(plain(table[IDENTITY]), hash_text(f"shuffle {self.seed}"))
