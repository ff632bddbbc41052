import collections
import datetime
import decimal
import gzip
import io
import os
import pickle
import pickletools
import re
import zoneinfo

import numpy as np
import pandas as pd
import pytest

import dz
from dz.sources.unpickle import load_all
from dz.sources.unpickle.machine import RecordedName, RecordingUnpickler
from tests.support import assert_same_batch

PROTOCOLS = range(pickle.HIGHEST_PROTOCOL + 1)
CUBE = np.arange(24.0).reshape(2, 3, 4)
PLAIN = [
    [1, 2.5, "é", b"\xff", b"", None, True, 2**70, 1j, bytearray(b"a"), decimal.Decimal("1.5")],
    {"a": (1, {2}), (1, 2): frozenset([3]), np.int8(4): [[], {}]},
    collections.OrderedDict(a=1),
    collections.defaultdict(list, a=[1]),
    [datetime.date(2020, 1, 2), datetime.timedelta(1, 2), datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC)],
    datetime.datetime(2020, 7, 1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris")),
    [np.float32(1.5), np.str_("a"), np.str_(""), np.bool_(True), np.datetime64("2020-01-02"), np.timedelta64(3, "h")],
]
ARRAYS = [
    CUBE,
    np.asfortranarray(CUBE),
    CUBE.transpose(1, 0, 2),
    CUBE[:, ::2].astype("f2"),
    CUBE.astype("M8[15m]"),
    CUBE.astype("U4"),
    np.zeros((0, 3)),
    np.array(7),
    np.asfortranarray(CUBE.astype(object)),
    np.array([(1, [2, 3]), (4, [5, 6])], np.dtype([("a", "u1"), ("b", ">f4", 2)], align=True)),
    np.array([(1, "a")], [("n", "i4"), ("o", "O")]),
]


def loads(data, trusted=False):
    (value,) = load_all(io.BytesIO(data), len(data), "a.pkl", trusted)
    return value


class Call:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def frame():
    times = pd.date_range("2020-01-01", periods=3, tz="Europe/Paris", name="when")
    columns = {
        "a": [1, 2, 3],
        "text": ["x", None, "é"],
        "b": [4, 5, 6],
        "object": pd.Series(["x", "y", None], times, object),
        "python": pd.array(["x", None, "z"], "string[python]"),
        "nullable": pd.array([1, None, 3]),
        "flag": pd.array([True, False, True]),
        "category": pd.Categorical(["u", None, "v"]),
        "bins": pd.cut([1, 2, 3], [0, 2, 4]),
        "zoned": times.tz_convert("Asia/Tokyo"),
        "span": times - times[0],
        "month": pd.period_range("2020-01", periods=3, freq="M"),
        "arrow": pd.array([1.5, None, 2], "float32[pyarrow]"),
        "vector": list(CUBE[0]),
        7: [pd.Timestamp("2020-01-01"), pd.NaT, pd.Timestamp("2021-01-01")],
    }
    return pd.DataFrame(columns, index=times)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_plain_values_and_arrays_come_back_equal(protocol):
    for value in PLAIN:
        assert loads(pickle.dumps(value, protocol)) == value
    for array in ARRAYS:
        np.testing.assert_array_equal(loads(pickle.dumps(array, protocol)), array, strict=True)


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_frames_give_the_columns_of_from_pandas(protocol):
    whole = frame()
    stacked = pd.concat([whole[["a", "text"]]] * 2).set_index("a", append=True)
    for data in (whole, whole.reset_index(), whole["nullable"], stacked, pd.DataFrame(CUBE[0]), whole[1:]):
        rebuilt = loads(pickle.dumps(data, protocol))
        assert_same_batch(dz.from_pandas(rebuilt).head(9), dz.from_pandas(data).head(9))


def test_a_pickle_runs_code_only_when_trusted(tmp_path):
    marker = tmp_path / "marker"
    for value in (Call(os.mkdir, (str(marker),)), np.array([Call(os.mkdir, (str(marker),))])):
        with pytest.raises(dz.SourceError, match=r"a\.pkl.*mkdir.*trusted=True"):
            loads(pickle.dumps(value))
        assert not marker.exists()
        loads(pickle.dumps(value), trusted=True)
        marker.rmdir()


def test_functions_of_numpy_and_pandas_are_not_data(tmp_path):
    marker = str(tmp_path / "marker.npy")
    for value in (
        Call(np.save, (marker, [1])),
        Call(np.memmap, (marker, "u1", "w+", 0, 1)),
        Call(pd.to_pickle, (1, marker)),
        Call(getattr, (pd.DataFrame, "to_csv")),
        Call(np.ndarray, ((1,), np.dtype(object), bytes(8))),
        Call(list, ([1],)),
    ):
        with pytest.raises(dz.SourceError, match=r"asks for.*trusted=True"):
            loads(pickle.dumps(value))
    assert not os.listdir(tmp_path)


def test_bytes_never_become_object_pointers():
    maker, arguments, _ = np.zeros(1).__reduce__()
    hidden = Call(np.dtype, ("V8", False, True), (3, "|", None, ("a",), {"a": (np.dtype(object), 0)}, 8, 1, 0))
    for value in (
        Call(maker, arguments, (1, (1,), hidden, False, bytes(8))),
        Call(maker, arguments, (1, (9,), np.dtype(object), False, [1])),
        Call(np.float32(1).__reduce__()[0], (hidden, bytes(8))),
    ):
        with pytest.raises(dz.SourceError, match="cannot be loaded"):
            loads(pickle.dumps(value))


def test_a_pickle_cannot_set_attributes_of_a_class():
    with pytest.raises(dz.SourceError, match="sets attributes"):
        loads(b"cpandas\nDataFrame\n(N}Vmarker\nI1\nstb.")
    assert not hasattr(pd.DataFrame, "marker")


def doubled(kind, times):
    value = 0
    for _ in range(times):
        value = kind([value, value])
    return pickle.dumps(value, 2)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"]" * 100_000 + b"a" * 99_999 + b".", "nested more than 100"),
        (b"]q\0h\0a.", "holds itself"),
        (b"}N" + b"\x85" * 100_000 + b"Ns.", "key of more than"),
        (doubled(list, 60), "repeats its own parts"),
        (b"}" + doubled(tuple, 60)[2:-1] + b"Ns.", "key of more than"),
        (b"\x80\x05\x96" + (2**50).to_bytes(8, "little"), "truncated"),
        (b"\x80\x04\x8e" + (2**50).to_bytes(8, "little"), "truncated"),
        (pickle.dumps(Call(bytearray, (2**50,))), "cannot be loaded"),
        (pickle.dumps(CUBE)[:-40], "truncated"),
        (gzip.compress(pickle.dumps(CUBE))[:-9], "truncated"),
        (b"x\x9c\0\0", "joblib"),
        (b"PK\3\4", "zip archive"),
        (b"", "empty"),
    ],
    ids=range(13),
)
def test_a_pickle_past_a_limit_or_cut_short_is_refused_by_name(data, message):
    with pytest.raises(dz.SourceError, match=f"a.pkl.*{message}"):
        loads(data)


def test_nesting_counts_through_shared_parts():
    levels = [[]]
    for _ in range(150):
        levels.append([levels[-1]])
    assert loads(pickle.dumps(levels[:90])) == levels[:90]
    with pytest.raises(dz.SourceError, match="nested"):
        loads(pickle.dumps(levels))


def test_pythons_private_unpickler_is_still_what_dz_builds_on():
    """If this fails, read the new `pickle._Unpickler` for an instruction that calls, imports, hashes or allocates."""
    inherited = {
        opcode.name
        for opcode in pickletools.opcodes
        if RecordingUnpickler.dispatch[ord(opcode.code)] is pickle._Unpickler.dispatch[ord(opcode.code)]
    }
    constants = {name for name in inherited if re.search("INT|LONG\\d?$|FLOAT|STRING|UNICODE|BYTES|EMPTY_|TUPLE", name)}
    memo = {name for name in inherited if name.endswith(("GET", "PUT"))}
    assert inherited - constants - memo == {
        *("NONE", "NEWTRUE", "NEWFALSE", "LIST", "APPEND", "APPENDS", "MARK", "POP", "POP_MARK", "DUP", "MEMOIZE"),
        *("PROTO", "FRAME", "STOP", "PERSID", "BINPERSID", "NEXT_BUFFER", "READONLY_BUFFER"),
        *("GLOBAL", "STACK_GLOBAL", "INST", "OBJ"),  # Through `find_class` and `_instantiate`, as below.
    }
    for data in (b"(I1\nim\nf\n.", b"(cm\nf\nI1\no.", b"Vm\nVf\n\x93I1\n\x85R."):
        call = RecordingUnpickler(io.BytesIO(data), len(data), RecordedName).load()
        assert (call.name, call.args) == (RecordedName("m", "f"), (1,))
