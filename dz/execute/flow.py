"""The rows of every split, as far as the stages have taken them."""

from collections.abc import Iterable, Sequence

from dz.core.rows import Rows
from dz.core.schema import Schema, row_bytes
from dz.errors import StepError
from dz.execute.derived import AugmentedRows, with_ops
from dz.steps.calls import Augment
from dz.steps.op import ColumnOp, Effect, Op, RowOp, prune
from dz.steps.target_encoding import TargetEncodeOp


class Flow:
    """Each split's rows, and the row ops that are still to be applied to them.

    Those ops wait for as long as they can, so that a shuffle or a sort moves the rows while they are small.

    Attributes
    ----------
    ops
        The program so far.
    calls_function
        Whether reading `splits`, without `pending`, calls a user's function.
    """

    def __init__(self, rows: Rows) -> None:
        self.splits: dict[str, Rows] = {"train": rows}
        self.pending: list[RowOp] = []
        self.ops: list[Op] = []
        self.calls_function = False

    @property
    def schema(self) -> Schema:
        """The slots that can be read, those of the pending ops included."""
        return self.rows(next(iter(self.splits))).schema

    @property
    def inputs(self) -> list[Rows]:
        """The splits without the pending ops, as a stage takes them."""
        return list(self.splits.values())

    @property
    def is_costly(self) -> bool:
        """Whether reading the rows, with the pending ops, calls a user's function."""
        return self.calls_function or any(op.effect is Effect.CALL for op in self.pending)

    def rows(self, split: str) -> Rows:
        return with_ops(self.splits[split], self.pending)

    @property
    def fitted_split(self) -> str:
        """The split that steps learn from. A sample may have no rows in it, and then another stands in."""
        return min(self.splits, key=lambda name: (not len(self.splits[name]), name != "train"))

    def fitted_rows(self) -> Rows:
        if not len(self.splits[self.fitted_split]):
            raise StepError("No rows are left to fit the steps on. Check the filter and window steps.")
        return self.rows(self.fitted_split)

    def add_lazy(self, op: RowOp | Augment) -> None:
        """Apply an op that needs no stage."""
        self.ops.append(op)
        if isinstance(op, TargetEncodeOp):
            self.apply_needed(op.reads())
            self.replace(
                with_ops(rows, [op if name == self.fitted_split else op.for_other_rows()])
                for name, rows in self.splits.items()
            )
            return
        if isinstance(op, RowOp):
            self.pending.append(op)
            return
        self.apply_pending()
        self.splits = {
            name: AugmentedRows(rows, op) if name in op.only else with_ops(rows, [op.unchanged()])
            for name, rows in self.splits.items()
        }
        self.calls_function = True

    def replace(self, rows: Iterable[Rows], *, copied: bool = False) -> None:
        """Give each split other rows. Those that were `copied` to scratch no longer call anything."""
        self.splits = dict(zip(list(self.splits), list(rows), strict=True))
        self.calls_function &= not copied

    def apply_pending(self, count: int | None = None) -> None:
        """Make the first `count` pending ops, or all, a part of the splits' rows."""
        applied = self.pending[:count]
        self.pending = self.pending[len(applied) :]
        self.replace(with_ops(rows, applied) for rows in self.inputs)
        self.calls_function |= any(op.effect is Effect.CALL for op in applied)

    def apply_needed(self, slots: Iterable[str]) -> None:
        """Apply the pending ops that these slots depend on. The others go on waiting."""
        needed, _ = prune(self.pending, slots)
        ids = set(map(id, needed))
        self.pending = [*needed, *(op for op in self.pending if id(op) not in ids)]
        self.apply_pending(len(needed))

    def expanding_ops(self) -> list[RowOp]:
        """The pending ops that expand and what follows from them, if they can all be left to a store's reader."""
        calls = [index for index, op in enumerate(self.ops) if op.effect is Effect.CALL]
        after_calls = set(map(id, self.ops[calls[-1] + 1 :] if calls else self.ops))
        ops: list[RowOp] = []
        expanded: set[str] = set()
        for op in self.pending:
            begins = isinstance(op, ColumnOp) and op.expands and id(op) in after_calls
            if begins or not expanded.isdisjoint(op.reads()):
                if not isinstance(op, ColumnOp):
                    return []
                ops.append(op)
                expanded.add(op.target.name)
        return ops

    def apply_all_but_expanding(self, live: Sequence[str]) -> list[str]:
        """Apply the pending ops but `expanding_ops`, and return the slots from which those make the `live` ones."""
        waiting = self.expanding_ops()
        ids = set(map(id, waiting))
        self.pending = [op for op in self.pending if id(op) not in ids]
        self.apply_pending()
        self.pending, slots = prune(waiting, live)
        return slots

    def narrow(self, live: Sequence[str], keys: Sequence[str] = ()) -> list[str]:
        """Apply as many pending ops as leave the rows smallest, and return the slots that then have to move.

        `live` are the slots that are needed after all pending ops, and `keys` those that must not wait.
        """
        schema = self.schema
        wanted = {name: schema[name] for name in live}
        size = least_size = row_bytes(wanted)
        best_count = len(self.pending)
        for index, op in reversed(list(enumerate(self.pending))):
            if not op.writes().keys().isdisjoint(keys):
                break
            if made := [wanted.pop(name) for name in op.writes() if name in wanted]:
                read = {name: schema[name] for name in op.reads() if name not in wanted}
                wanted |= read
                size += sum(field.row_bytes for field in read.values()) - sum(field.row_bytes for field in made)
            if size < least_size:
                least_size, best_count = size, index
        self.apply_pending(best_count)
        self.pending, slots = prune(self.pending, live)
        return slots
