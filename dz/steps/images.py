"""decode_image, and its op."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dz.core import images
from dz.core.arrays import Values
from dz.core.schema import Field
from dz.core.table import plain
from dz.errors import BadRowError, StepError, quoted
from dz.steps.base import ColumnStep, StepArgumentError, check_choice, check_step_int
from dz.steps.op import ColumnOp, Irreversible
from dz.steps.selectors import resolve
from dz.steps.view import Column, View


@dataclass(frozen=True)
class DecodeImage(ColumnStep):
    size: int | tuple[int, int]
    mode: str = "RGB"
    crop: bool = True
    kind = "decode_image"

    def __post_init__(self) -> None:
        if not isinstance(self.crop, bool):
            raise StepArgumentError(f"{self.kind}: crop must be True or False, not {self.crop!r}.")
        check_choice(self.kind, "mode", self.mode, tuple(images.CHANNELS))
        height, width = self.sides
        if height * width > images.MAX_PIXELS:
            raise StepArgumentError(f"{self.kind}: size gives more than {images.MAX_PIXELS:,} pixels. Pass less.")

    @property
    def sides(self) -> tuple[int, int]:
        sides = self.size if isinstance(self.size, tuple) else (self.size, self.size)
        if len(sides) != 2:
            raise StepArgumentError(f"{self.kind}: size must be a number or (height, width), not {self.size!r}.")
        return check_step_int(self.kind, "size", sides[0], 1), check_step_int(self.kind, "size", sides[1], 1)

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
                problem = f"decode_image: the file in column {quoted(self.column)} {error}."
                raise BadRowError(f"{problem} Mend it, or leave its row out with filter.", row) from None
        return out
