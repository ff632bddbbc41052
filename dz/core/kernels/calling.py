"""How a kernel gets its arguments: as a table of int64, in which an array is its address and then its shape."""

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

LEAST_BYTES = 64  # Of data that a kernel reads by the word, or 64 bytes at a time.

LoadedKernels = Mapping[str, Callable[..., int]]  # By name.

_ENTRY_POINT = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)


class ArrayParameter(NamedTuple):
    """What a kernel takes in one place. The array must be contiguous and aligned too."""

    dtype: str
    axes: int
    is_written: bool = True


def address(array: NDArray[Any]) -> int:
    try:
        # A quarter of the time, where it works.
        return ctypes.addressof(ctypes.c_char.from_buffer(cast(Any, array)))
    except (TypeError, ValueError):
        return array.ctypes.data


class Kernel:
    """A loaded kernel. Where its `parameters` hold None, it takes a whole number. `engine` owns the machine code."""

    def __init__(self, entry_address: int, parameters: Sequence[ArrayParameter | None], engine: object) -> None:
        self._entry_point, self._engine = _ENTRY_POINT(entry_address), engine
        self._parameters, self._takes_arrays = parameters, any(parameters)
        self._table = struct.Struct(f"{sum(1 + each.axes if each else 1 for each in parameters)}q")

    def __call__(self, *arguments: Any) -> int:
        numbers = self._as_numbers(arguments) if self._takes_arrays else arguments
        result: int = self._entry_point(self._table.pack(*numbers))
        return result

    def _as_numbers(self, arguments: Sequence[Any]) -> list[int]:
        numbers: list[int] = []
        for parameter, argument in zip(self._parameters, arguments, strict=True):
            if parameter is None:
                numbers.append(argument)
            elif _fits(argument, parameter):
                numbers += (address(argument), *argument.shape)
            else:
                raise TypeError(f"A kernel takes {parameter}, and was given {argument.dtype} with {argument.flags}")
        return numbers


def _fits(array: NDArray[Any], parameter: ArrayParameter) -> bool:
    flags = array.flags
    has_layout = flags.c_contiguous and flags.aligned and (flags.writeable or not parameter.is_written)
    return has_layout and array.ndim == parameter.axes and array.dtype == np.dtype(parameter.dtype)
