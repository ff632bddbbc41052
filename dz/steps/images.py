"""decode_image, and its ops."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from dz.core import images
from dz.core.arrays import Values
from dz.core.schema import Field, Schema
from dz.core.table import Table, plain
from dz.errors import BadRowError, StepError, quoted
from dz.steps.base import Bound, ColumnStep, Findings, StepArgumentError, check_choice, check_step_int
from dz.steps.expressions import Expr, slots_of
from dz.steps.files import FileProblem, LoadFilesOp, SkipOp
from dz.steps.op import ColumnOp, Effect, Irreversible, Op
from dz.steps.selectors import resolve
from dz.steps.view import Column, View


@dataclass(frozen=True)
class DecodeImage(ColumnStep):
    size: int | tuple[int, int]
    mode: str = "RGB"
    crop: bool = True
    on_error: str = "raise"
    kind = "decode_image"

    def __post_init__(self) -> None:
        if not isinstance(self.crop, bool):
            raise StepArgumentError(f"{self.kind}: crop must be True or False, not {self.crop!r}.")
        check_choice(self.kind, "mode", self.mode, tuple(images.CHANNELS))
        check_choice(self.kind, "on_error", self.on_error, ("raise", "skip"))
        height, width = self.sides
        if height * width > images.MAX_PIXELS:
            raise StepArgumentError(f"{self.kind}: size gives more than {images.MAX_PIXELS:,} pixels. Pass less.")

    @property
    def sides(self) -> tuple[int, int]:
        sides = self.size if isinstance(self.size, tuple) else (self.size, self.size)
        if len(sides) != 2:
            raise StepArgumentError(f"{self.kind}: size must be a number or (height, width), not {self.size!r}.")
        return check_step_int(self.kind, "size", sides[0], 1), check_step_int(self.kind, "size", sides[1], 1)

    def effects(self) -> list[Effect]:
        return [Effect.REWRITE] if self.on_error == "skip" else []

    def columns(self, view: View) -> dict[str, Column]:
        chosen = {name: view.columns[name] for name in resolve(self.cols, view, self.kind)}
        for name, column in chosen.items():
            if not column.expr.type.is_bytes or column.expr.type.shape:
                raise StepError(
                    f"{self.kind}: column {quoted(name)} is {column.expr.type}, not the bytes of one file a row. If it "
                    "holds paths, put load_files first."
                )
        return chosen

    def convert(self, view: View, name: str, column: Column, found: Any) -> tuple[ColumnOp, Column]:
        images.pillow()
        target = view.new_slot(name, Field(np.dtype(np.uint8), (*self.sides, images.CHANNELS[self.mode])))
        op = DecodeImageOp(name, column.expr, target, self.mode, self.crop)
        return op, replace(column, expr=target, inverses=(Irreversible(self.kind),))

    def bind(self, view: View, found: Findings) -> Bound:
        ops, after = super().bind(view, found)
        if self.on_error == "raise":
            return Bound(ops, after)
        decodes = tuple(op for op in ops if isinstance(op, DecodeImageOp))
        return Bound([CheckImagesOp(decodes), *ops], after.with_other_rows())


@dataclass(frozen=True)
class DecodeImageOp(ColumnOp, kind="decode_image", stored="column source target mode crop", since_format=2):
    mode: str
    crop: bool
    expands = True

    @property
    def may_refuse(self) -> bool:
        return True

    def compute(self, values: Values) -> Values:
        height, width, channels = self.target.field.item.shape
        out = np.empty((len(values), height, width, channels), np.uint8)
        for row, data in enumerate(plain(values)):
            try:
                out[row] = images.decode(data, height, width, self.mode, self.crop)
            except images.BadImageError as error:
                advice = 'It must be the bytes of a whole image file. Pass on_error="skip" to leave bad rows out.'
                raise BadRowError(f"{self.problem(error)} {advice}", row, hint={"on_error": "skip"}) from None
        return out

    def problem(self, error: images.BadImageError) -> str:
        return f"decode_image: the file in column {quoted(self.column)} {error}."


@dataclass(frozen=True)
class CheckImagesOp(SkipOp, kind="check_images", stored="decodes", since_format=2):
    """Keeps the rows whose images `decodes` can decode. `paths` has the paths of those columns that were loaded."""

    decodes: tuple[DecodeImageOp, ...]
    paths: Mapping[Expr, Expr] = field(default_factory=dict)
    label = "Checking images"
    task_rows = 1000

    def reads(self) -> Sequence[str]:
        return slots_of([*(decode.source for decode in self.decodes), *self.paths.values()])

    def when_empty(self) -> str:
        return 'None of its files is a whole image. Pass on_error="raise" to see why.'

    def with_paths(self, earlier: Sequence[Op], present: Schema) -> Self:
        sources = [decode.source for decode in self.decodes]
        loads = [op for op in earlier if isinstance(op, LoadFilesOp) and op.target in sources]
        return replace(self, paths={op.target: op.source for op in loads if present.keys() >= set(op.reads())})

    def problems(self, table: Table) -> dict[int, FileProblem]:
        found = {}
        for decode in self.decodes:
            paths = plain(self.paths[decode.source].evaluate(table)) if decode.source in self.paths else None
            for row, data in enumerate(plain(decode.source.evaluate(table))):
                try:
                    images.decode(data, 1, 1, decode.mode, decode.crop)
                except images.BadImageError as error:
                    found[row] = FileProblem(None if paths is None else paths[row], decode.problem(error))
        return found
