"""A manifest whose values do not fit each other."""

from dataclasses import replace

import numpy as np
import pytest

import dz
from dz.store.consistency import check_layout


@pytest.mark.parametrize("record_bytes", [-1, 8, 2**70])
def test_only_an_array_of_records_may_have_a_size_for_them(tmp_path, record_bytes):
    layout = dz.from_numpy({"x": np.arange(10)}).write(tmp_path / "s").manifest.layout
    check_layout(layout)
    arrays = tuple(replace(array, record_bytes=record_bytes) for array in layout.arrays)
    with pytest.raises(ValueError, match="records do not fit the codec"):
        check_layout(replace(layout, arrays=arrays))
