import contextlib
import io
import random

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
        (described(shape="(10**12,)"), "damaged"),
        (described(shape="(1000000000000,)"), "promises 4,000,000,000,0"),
        (described("'|O'", "(1000000000000,)"), "truncated"),
        (described(shape=f"({2**62}, {2**62}, 0)"), "limit"),
        (described(shape=str((1,) * 40)), "limit of 32 axes"),
        (described(shape="(-1,)"), "damaged"),
        (described("'|V0'", "(1000000000,)"), "damaged"),
        (described("[('a', " * 5000 + "'<f4'" + ")]" * 5000), "damaged"),
        (with_header("-" * 500_000 + "1"), "damaged"),
        (with_header("1+" * 200_000 + "1"), "damaged"),
        (with_header("'" + "\\'" * 200_000), "damaged"),
    ],
    ids=range(14),
)
def test_a_bad_header_is_refused_by_name(data, message):
    with pytest.raises(dz.SourceError, match=f"a.npy.*{message}"):
        parse(data)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::SyntaxWarning", "ignore::FutureWarning")
def test_mutated_files_give_rows_or_a_source_error(tmp_path):
    rng, seeds = random.Random(0), []
    for array in (
        np.zeros((2, 3), ">f4", "F"),
        np.zeros(2, [("a", "M8[s]"), ("b", "U2", 2)]),
        np.array(["a", 1], object),
    ):
        np.save(stream := io.BytesIO(), array)
        seeds.append(stream.getvalue())
    words = [*b"( ) [ ] , ' L O V S U 0 9 - . \\ \xff None () '' 99999999999".split(), b"", b"\0"]
    source, read = dz.read_npy(tmp_path / "a.npy").source, 0
    for _ in range(2000):
        data = bytearray(rng.choice(seeds))
        for _ in range(rng.randint(1, 2)):
            at, word = rng.randrange(rng.choice([100, len(data)])), rng.choice(words)
            data[at : at + rng.choice([1, len(word)])] = word
        (tmp_path / "a.npy").write_bytes(data)
        with contextlib.suppress(dz.SourceError):
            read += source.sample(source.list().parts, 5).rows >= 0
    assert 0 < read < 2000
