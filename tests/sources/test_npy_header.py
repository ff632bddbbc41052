import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import dz
from dz.sources.npy_header import HEADER_LIMIT, read_header


def parse(data):
    return read_header(lambda count: data[:count], len(data), "a.npy")


def with_header(text, values=b""):
    return b"\x93NUMPY\x02\x00" + len(text).to_bytes(4, "little") + text.encode("latin-1") + values


def described(descr="'<f4'", shape="(1,)"):
    return with_header(f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}", bytes(64))


@pytest.mark.filterwarnings("ignore:Stored array in format")
@settings(max_examples=40)
@given(arrays.nested_dtypes(max_leaves=5), arrays.array_shapes(min_dims=0, min_side=0), st.sampled_from("CF"))
def test_a_header_says_what_numpy_saved(dtype, shape, order):
    array, stream = np.zeros(shape, dtype, order), io.BytesIO()
    np.save(stream, array)
    header = parse(stream.getvalue())
    assert (header.dtype, header.shape) == (array.dtype, array.shape)
    assert (header.fortran, header.size) == (not array.flags.c_contiguous, stream.tell() - array.nbytes)


def test_python_2_longs_are_read_and_names_are_left_alone():
    header = parse(described("[('1L', '<f4', (2L,))]", "(3L, 1L)"))
    assert (header.dtype, header.shape) == (np.dtype([("1L", "<f4", 2)]), (3, 1))


def test_a_header_of_ten_thousand_members_is_read():
    descr = [(f"column {n}", "<f4") for n in range(10_000)]
    assert len(parse(described(descr, "(0,)")).dtype) == 10_000


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff", f"limit of {HEADER_LIMIT:,}"),
        (b"\x93NUMPY\x09\x00\0\0\0\0", "version 9"),
        (b"\x93NUMPY\x01\x01\0\0\0\0", "version 1.1"),
        (described(shape="(10**12,)"), "damaged"),
        (described(shape="(1000000000000,)"), "promises 4,000,000,000,0"),
        (described("'|O'", "(1000000000000,)"), "truncated"),
        (described(shape=f"({2**62}, {2**62}, 0)"), "limit"),
        (described(shape=str((1,) * 40)), "limit of 32 axes"),
        (described(shape="(-1,)"), "damaged"),
        (described("'|V0'", "(1000000000,)"), "hold nothing"),
        (described("[('a', " * 5000 + "'<f4'" + ")]" * 5000), "damaged"),
        (with_header("-" * 500_000 + "1"), "damaged"),
        (with_header("1+" * 200_000 + "1"), "damaged"),
        (with_header("'" + "\\'" * 200_000), "damaged"),
        (with_header("{'descr': '<f4', 'fortran_order': False, 'shape': ()} \xa0", bytes(4)), "damaged"),
        (with_header("{'descr': '<f4', 'fortran_order': False, 'shape': ()} \v", bytes(4)), "damaged"),
        (described(shape="(0L0,)"), "damaged"),
    ],
    ids=range(18),
)
def test_a_bad_header_is_refused_by_name(data, message):
    with pytest.raises(dz.SourceError, match=f"a.npy.*{message}"):
        parse(data)


@pytest.mark.filterwarnings("ignore:Stored array in format")
def test_names_beyond_latin_1_are_read():
    np.save(stream := io.BytesIO(), np.zeros(1, [("猫\\é", "f4")]))
    assert parse(stream.getvalue()).dtype.names == ("猫\\é",)
