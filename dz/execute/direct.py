"""The executor of `Pipeline.dataset`: the steps over a source's own rows, where they need no pass over them."""

from collections.abc import Sequence

from dz.core.hashing import digest
from dz.core.rows import Rows
from dz.errors import SourceError, StepError, warn
from dz.execute import recipe
from dz.execute.checkpoints import CheckpointedRunner
from dz.execute.executor import Executor
from dz.execute.origin import LocatedError, NumberedRows
from dz.execute.progress import Progress
from dz.execute.runner import Inline
from dz.plan.stages import Stage, StageKind, plan_stages
from dz.sources.base import Source
from dz.steps import float_losses
from dz.steps.base import Step
from dz.steps.functions import TRIAL_ROWS, FunctionStep
from dz.steps.identity import identify
from dz.storage import Location

_ADVICE = "Build a store with write, and load from that."
_WITHOUT_A_PASS = (StageKind.READ, StageKind.TRIAL, StageKind.MATERIALIZE, StageKind.WRITE, StageKind.COMMIT)


class DirectRun(Executor):
    """It leaves `rows`, on which the steps run as they are read."""

    def __init__(self, source: Source, steps: Sequence[Step]) -> None:
        stages = plan_stages(steps, 1)
        # A stage that materializes is only there for the one after it.
        if costly := next((stage for stage in stages if stage.kind not in _WITHOUT_A_PASS), None):
            why = (
                "has to be fitted on all the rows" if costly.kind is StageKind.FIT else "needs a pass over all the rows"
            )
            other_way = " To shuffle alone, use loader(shuffle=True)." if costly.kind is StageKind.SHUFFLE else ""
            kind = steps[costly.steps.start].kind
            raise StepError(f"dataset() reads the source as it is, but {kind} {why}. {_ADVICE}{other_way}")
        super().__init__(CheckpointedRunner(Inline(), Location("memory://unused"), None, 1, Progress()), stages, steps)
        self.source, self.listing = source, source.list()

    def run(self) -> None:
        try:
            super().run()
        except LocatedError as error:
            raise error.named([part.name for part in self.listing.parts]) from error.__cause__
        for message in self.warnings:
            warn(message)

    def read(self, stage: Stage) -> Rows:
        opened = self.source.direct(self.listing.parts)
        if opened is None:
            raise SourceError(
                f"dataset() needs rows that can be read by range, as in .npy and Zarr, and {self.source} has none. "
                f"{_ADVICE}"
            )
        tried = next((step for step in self.steps if isinstance(step, FunctionStep)), None)
        if tried and not len(opened.rows):
            raise SourceError(f"{self.source} has no rows to try {tried} on. Check the input.")
        return NumberedRows.of(opened.rows, recipe.identity_keys(self.listing), opened.counts)

    def write(self, stage: Stage) -> None:
        """Nothing is written, so only the first rows can show what a join loses."""
        self.rows = self.flow.rows("train")
        if joined := float_losses.lossy_slots(self.exprs.values()):
            slots = list({slot.name: None for slot in joined})
            table = self.rows.read(0, min(TRIAL_ROWS, self.rows.scan_rows(slots), len(self.rows)), slots)
            self.warnings += float_losses.loss_warnings(float_losses.count_losses(joined, table))

    def identity(self) -> str:
        """The same for files of the same names and sizes wherever they lie. Saved loader states rest on it."""
        # A function's code is left out: it does not change the order, and may differ from process to process.
        steps = [str(step) if isinstance(step, FunctionStep) else step.describe() for step in self.steps]
        root, parts = self.listing
        sizes = [[recipe.relative(part.name, root), [file.size for file in part.files]] for part in parts]
        return digest([self.source.describe(), sizes, steps])

    def content_key(self) -> str | None:
        """The same only for the same rows; None for data in memory, which its owner can change."""
        files = [file for part in self.listing.parts for file in part.files]
        if not files or any(file.location.url.startswith("memory://") for file in files):
            return None
        code = [identify(function) for step in self.steps for function in step.functions().values()]
        steps = [step.describe() for step in self.steps]
        return digest([self.source.describe(), recipe.inputs_of(self.listing), steps, code])
