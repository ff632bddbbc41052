"""`Pipeline.dataset`: the steps over a source's own rows, where they need no round."""

from collections.abc import Sequence
from dataclasses import replace

from dz.core.hashing import digest
from dz.core.rows import Rows
from dz.errors import SourceError, StepError
from dz.execute import recipe
from dz.execute.compiling import reservations, try_function
from dz.execute.derived import Augmented, mapped
from dz.execute.origin import Numbered, PlacedError
from dz.sources.base import Source
from dz.steps.base import Step
from dz.steps.calls import Augment
from dz.steps.functions import PROBE_ROWS, FunctionStep, ProducingStep
from dz.steps.ops import RowOp
from dz.steps.view import View

_WAY_OUT = "Build a store with write, and load from that."


def direct_rows(source: Source, steps: Sequence[Step]) -> tuple[Rows, View, str]:
    """The rows, their columns, and an identity that is the same for the same files and steps."""
    for step in steps:
        if step.fitted or step.kind in ("split", "split_at", "shuffle", "window", "filter", "flat_map"):
            why = "has to be fitted on all the rows" if step.fitted else "needs a pass over all the rows"
            hint = " To shuffle alone, use loader(shuffle=True)." * (step.kind == "shuffle")
            raise StepError(f"dataset() reads the source as it is, but {step.kind} {why}. {_WAY_OUT}{hint}")
    root, parts = source.list()
    opened = source.direct(parts)
    if opened is None:
        raise SourceError(
            f"dataset() needs rows that can be read by range, as in .npy and Zarr, and {source} has none. {_WAY_OUT}"
        )
    rows = Numbered.of(opened.rows, recipe.part_keys(parts, root), opened.counts)
    view = View.of(opened.rows.schema)
    for index, (step, reserved) in enumerate(zip(steps, reservations(steps), strict=True)):
        view = replace(view, serial=index, reserved=reserved)
        try:
            found = (
                try_function(step, view, rows.slice(0, min(PROBE_ROWS, len(rows))))
                if isinstance(step, ProducingStep)
                else {}
            )
        except PlacedError as error:
            raise error.named([part.name for part in parts]) from error.__cause__
        if found is None:
            raise SourceError(f"{source} has no rows to try {step} on. Check the input.")
        ops, view = step.bind(view, found)
        for op in ops:
            if not isinstance(op, RowOp | Augment):
                raise StepError(f"dataset() reads the source as it is, but {step.kind} holds a {op.kind}. {_WAY_OUT}")
            rows = Augmented(rows, op) if isinstance(op, Augment) else mapped(rows, [op])
    # A function's code is left out: it does not change the order, and may differ from process to process.
    described = [str(step) if isinstance(step, FunctionStep) else step.describe() for step in steps]
    sizes = [[recipe.relative(part.name, root), [file.size for file in part.files]] for part in parts]
    return rows, view, digest([source.describe(), sizes, described])
