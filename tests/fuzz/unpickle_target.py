"""The restricted unpickler gives what `pickle` gives. It may refuse only a damaged file."""

import collections
import datetime
import decimal
import gzip
import io
import os
import pickle
import signal

import numpy as np
import pandas as pd

import dz
from dz.sources.unpickle import load_all
from tests.fuzz.arrays import TEXTS, random_array
from tests.fuzz.mutate import mutate, pick

SHORT_RUN_CASES = 200

_OPCODES = [bytes([code]) for code in b"()]}.012NRabdeglstu\x81\x85\x86\x87\x88\x8f\x90\x91\x93\x94\x98"]
_WORDS = [*_OPCODES, b"K\0", b"K\xff", b"J\xff\xff\xff\xff", b"J\xff\xff\xff\x7f", b"h\0", b"h\3", b"h\x09", b"q\1"]
_KEYS = [0, -1, 2**70, 1.5, None, True, b"\xff", (1, "a"), frozenset([3]), *TEXTS]
_OTHERS = [1j, decimal.Decimal("1.5"), datetime.date(2020, 1, 2), datetime.timedelta(1, 2), np.float32(1.5), {2, 3}]
_COLUMNS = [
    [1, 2, 3],
    [0.5, np.nan, 2],
    ["x", None, "é"],
    pd.array([1, None, 3]),
    pd.Categorical(["u", None, "v"]),
    pd.date_range("2020-01-01", periods=3),
    pd.array([1.5, None, 2], "float32[pyarrow]"),
]


def _random_value(rng, depth=0):
    kind = pick(rng, ["leaf", "array"] + ["sequence", "mapping"] * (2 - depth))
    if kind == "leaf":
        return pick(rng, _KEYS + _OTHERS)
    if kind == "array":
        array = random_array(rng, int(rng.integers(1, 4)))
        return array[:, :2] if array.size > 1000 else array
    items = [_random_value(rng, depth + 1) for _ in range(rng.integers(4))]
    if kind == "sequence":
        return pick(rng, [list, tuple])(items * pick(rng, [1, 2]))
    return pick(rng, [dict, dict, collections.OrderedDict])((pick(rng, _KEYS), item) for item in items)


def _random_frame(rng):
    index = pick(
        rng, [None, pd.Index([7, 8, 9], name="id"), pd.MultiIndex.from_arrays([[1, 1, 2], [*"aba"]], names=[*"ij"])]
    )
    return pd.DataFrame({f"c{n}": pick(rng, _COLUMNS) for n in range(rng.integers(1, 4))}, index)


def _comparable(value):
    """Plain containers that are equal if the values are, NaN included."""
    if isinstance(value, pd.DataFrame):
        return _comparable(dict(dz.from_pandas(value).head(9)))
    if isinstance(value, np.ndarray):
        value = value.astype(value.dtype.newbyteorder("="))
        if value.dtype.names:
            return {name: _comparable(value[name]) for name in value.dtype.names}
        return value.dtype.str, value.shape, _comparable(value.tolist()) if value.dtype.hasobject else value.tobytes()
    if isinstance(value, dict):
        return [(repr(key), _comparable(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [_comparable(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    return repr(bytes(value) if isinstance(value, bytearray) else value)


def _pickle_disagrees(data, found):
    """Asked in a fork, since NumPy may crash on a damaged pickle. If it does, or refuses, nothing is known."""
    child = os.fork()
    if not child:
        disagrees = False
        try:
            os.close(2)
            signal.alarm(5)
            disagrees = _comparable(pickle.loads(data, encoding="latin-1")) != _comparable(found)
        finally:
            os._exit(disagrees)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


def run_case(rng, folder):
    value = _random_frame(rng) if rng.random() < 0.25 else _random_value(rng)
    data = pickle.dumps(value, int(rng.integers(pickle.HIGHEST_PROTOCOL + 1)))
    damaged = rng.random() < 0.9
    if damaged:
        data = mutate(rng, data, _WORDS)
    stored = gzip.compress(data, mtime=0) if rng.random() < 0.1 else data
    try:
        found = load_all(io.BytesIO(stored), len(stored), "a.pkl", False)[0]
    except dz.DzError:
        if damaged:
            return
        raise
    if damaged:
        assert not _pickle_disagrees(data, found), (data, found)
    else:
        assert _comparable(found) == _comparable(value)

    # Whatever was loaded becomes columns, or is refused.
    (folder / "a.pkl").write_bytes(stored)
    try:
        pick(rng, [dz.read_pickle, dz.read_files])(folder / "a.pkl").head()
    except dz.DzError:
        return
