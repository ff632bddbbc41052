"""The .npy reader gives what `np.load` gives. It may refuse only a damaged file."""

import numpy as np

import dz
from tests.fuzz.arrays import HEADER_WORDS, columns_of, random_array, read_all, saved
from tests.fuzz.mutate import mutate, pick
from tests.support import assert_same_batch

SHORT_RUN_CASES = 100


def run_case(rng, folder):
    array = random_array(rng, int(rng.integers(1, 9)))
    damaged = rng.random() < 0.85
    path = folder / "a.npy"
    path.write_bytes(
        mutate(rng, saved(array), HEADER_WORDS, within=pick(rng, [128, None])) if damaged else saved(array)
    )
    one_row = rng.random() < 0.25
    try:
        found = read_all(rng, (dz.read_files if one_row else dz.read_npy)(path), folder)
    except dz.DzError:
        if damaged:
            return
        raise
    if damaged and array.dtype.hasobject:
        return  # NumPy itself may crash on a damaged pickle. The unpickler's target compares those.
    try:
        wanted = np.load(path, allow_pickle=not damaged, max_header_size=1 << 20)
    except Exception:
        wanted = array  # dz may get past damage that NumPy refuses, if the values are those that were saved.
    assert_same_batch(found, columns_of(wanted[None] if one_row else wanted))
