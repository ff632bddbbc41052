"""Making an array of a user's numbers without rounding the whole ones."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_LARGEST_EXACT_FLOAT = 2.0**53
TOO_LARGE = "whole numbers too large to keep exactly; give them as an array of 64-bit integers, or as text"


def exact_array(data: Any) -> NDArray[Any]:
    """`np.asarray`, but it raises `OverflowError` where that would change a whole number.

    NumPy makes floats of a list that has a float in it, and also of one with integers on both sides of 2**63, such as
    64-bit hashes.
    """
    array = np.asarray(data)
    if isinstance(data, list | tuple) and array.dtype == np.float64 and (np.abs(array) >= _LARGEST_EXACT_FLOAT).any():
        whole_numbers = (int(item) for item in np.array(data, object).flat if isinstance(item, int | np.integer))
        if any(float(number) != number for number in whole_numbers):
            raise OverflowError(TOO_LARGE)
    return array
