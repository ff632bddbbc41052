"""Undoing scaling and encoding, to read a model's output in the source's terms."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from dz.core.column_types import objects
from dz.core.schema import Array
from dz.errors import StepError, quoted
from dz.steps.codec import Stored


class Undo(Stored, ABC):
    @abstractmethod
    def apply(self, values: Array, name: str) -> Array: ...


def undo_all(undos: tuple[Undo, ...], values: Array, name: str) -> Array:
    for undo in undos:
        values = undo.apply(values, name)
    return values


@dataclass(frozen=True)
class Unscale(Undo, kind="unscale"):
    shift: tuple[float, ...]
    scale: tuple[float, ...]
    trailing: int  # The axes after the channel axis.

    def apply(self, values: Array, name: str) -> Array:
        shape = (-1, *[1] * self.trailing) if len(self.shift) > 1 else ()
        return np.asarray(values * np.reshape(self.scale, shape) + np.reshape(self.shift, shape))


@dataclass(frozen=True)
class Decode(Undo, kind="decode"):
    """The code for what was unseen or missing gives `""` among text and None among anything else."""

    categories: tuple[Any, ...]

    def apply(self, values: Array, name: str) -> Array:
        count = len(self.categories)
        if values.dtype.kind not in "biuf" or ((values != np.round(values)) | (values < 0) | (values > count)).any():
            raise StepError(f"inverse: {quoted(name)} takes whole codes from 0 to {count}. Pass the argmax of scores.")
        codes = values.astype(np.intp)
        is_text = all(isinstance(category, str) for category in self.categories)
        if is_text or (codes == count).any():
            return np.asarray(objects([*self.categories, "" if is_text else None]).take(codes), object)
        return np.asarray(np.array(self.categories).take(codes))


@dataclass(frozen=True)
class Hottest(Undo, kind="hottest"):
    """From a one-hot, or a model's scores, to codes. A row of zeros gives the code `count`."""

    width: int
    count: int

    def apply(self, values: Array, name: str) -> Array:
        _check_width(values, self.width, name)
        return np.where(values.any(-1), values.argmax(-1), self.count)


@dataclass(frozen=True)
class Unjoin(Undo, kind="unjoin"):
    """Undoes the scaling of each part of a joined field. Codes and one-hots stay, since the result is numbers."""

    width: int
    parts: tuple[tuple[int, int, tuple[Undo, ...]], ...]  # Each with its first index and its end.

    def apply(self, values: Array, name: str) -> Array:
        _check_width(values, self.width, name)
        out = values.astype(np.float64)
        for start, stop, undos in self.parts:
            out[..., start:stop] = undo_all(undos, out[..., start:stop], name)
        return out


@dataclass(frozen=True)
class Lost(Undo, kind="lost"):
    step: str

    def apply(self, values: Array, name: str) -> Array:
        raise StepError(f"inverse: {quoted(name)} went through {self.step}, which cannot be undone.")


def _check_width(values: Array, width: int, name: str) -> None:
    if values.shape[-1:] != (width,):
        raise StepError(f"inverse: {quoted(name)} needs a last axis of {width}, but the shape is {values.shape}.")
