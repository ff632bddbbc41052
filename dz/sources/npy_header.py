"""The header of a .npy array, and what a file that is not one may be instead."""

import ast
import functools
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dz.core.rows import ORIGIN_BITS
from dz.errors import SourceError, quoted

MAGIC = b"\x93NUMPY"
HEADER_LIMIT = 1 << 20
AXES_LIMIT = 32

_PYTHON_2_LONG = re.compile(r"""('(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?)|(?<=\d)L\b""")
_FORMATS = {
    MAGIC: "a .npy array: use dz.read_npy",
    b"PK": "a zip archive, such as an .npz file (use dz.read_npz) or a PyTorch file",
    b"\x89HDF": "an HDF5 file: use dz.read_hdf5",
    b"CDF": "in netCDF's classic format, which is not HDF5: open it with xarray, and use dz.from_dask",
    b"MATLAB 5": "a MATLAB file from before version 7.3: load it with scipy.io.loadmat, and use dz.from_numpy",
    b"PAR1": "a Parquet file: use dz.read_parquet",
    b"\x1f\x8b": "compressed with gzip: unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard: unpack it first",
    b"version https://git-lfs": "a Git LFS pointer: fetch the file that it stands for",
    **{bytes([0x80, protocol]): "a pickle: use dz.read_pickle" for protocol in range(2, 6)},
}


class NpyHeader(NamedTuple):
    """What a header says of its array. `size` is the header's own length, and so where the values begin."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fortran: bool
    size: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def mislabelled(place: object, start: bytes, expected: str) -> SourceError:
    """The error for a file whose first bytes are not those of its format."""
    if not start:
        return SourceError(f"{place} is empty; expected {expected}. Save it again, or leave it out.")
    guess = next((what for magic, what in _FORMATS.items() if start.startswith(magic)), None)
    found = f"It is {guess}" if guess else f"It starts with {quoted(start[:16].decode('latin-1'))}. Check the path"
    return SourceError(f"{place} is not {expected}. {found}.")


def read_header(read: Callable[[int], bytes], size: int, place: object) -> NpyHeader:
    """Parse the header of an array of `size` bytes in all, of which `read(n)` gives the first `n`."""
    start = read(min(size, 512))
    if not start.startswith(MAGIC):
        raise mislabelled(place, start, "a .npy array")
    if len(start) < 12:
        raise _truncated(place, 12, size)
    if (version := f"{start[6]}.{start[7]}") not in ("1.0", "2.0", "3.0"):
        raise SourceError(f"{place} is in version {version} of the .npy format; dz reads 1.0, 2.0 and 3.0.")
    first = 10 if start[6] == 1 else 12
    end = first + int.from_bytes(start[8:first], "little")
    if end > HEADER_LIMIT:
        raise SourceError(f"{place} has an array header of {end:,} bytes, past the limit of {HEADER_LIMIT:,}.")
    text = (start if end <= len(start) else read(min(size, end)))[first:end]
    if first + len(text) < end:
        raise _truncated(place, end, size)
    try:
        header = (_parse_cached if end <= 512 else _parse)(text, start[6], end)
    except Exception:  # Python's parser and NumPy's dtypes fail in a dozen ways.
        raise SourceError(
            f"{place} has a damaged array header: {quoted(text.decode('latin-1').strip(), 120)}. Save it again."
        ) from None
    if len(header.shape) > AXES_LIMIT or math.prod(filter(None, header.shape)) >> ORIGIN_BITS + 10:
        raise SourceError(
            f"{place} has an array header with the shape {quoted(header.shape)}, past the limit of {AXES_LIMIT} axes "
            f"and 2**{ORIGIN_BITS + 10} values."
        )
    if not header.dtype.itemsize and 0 not in header.shape:
        raise SourceError(f"{place} has the type {quoted(header.dtype)}, whose values hold nothing. Leave it out.")
    # An object array is pickled, at no less than a byte for each item.
    promised = end + (math.prod(header.shape) if header.dtype.hasobject else header.nbytes)
    if promised > size:
        raise _truncated(place, promised, size)
    return header


def _truncated(place: object, promised: int, size: int) -> SourceError:
    return SourceError(
        f"{place} is truncated: its header promises {promised:,} bytes, but it holds {size:,}. Copy or save it again."
    )


def _parse(data: bytes, version: int, size: int) -> NpyHeader:
    """NumPy's own reader has no public form for version 3, and takes minutes over a long, unclosed string."""
    text = data.decode("utf-8" if version == 3 else "latin-1").strip(" \t\r\n")
    fields = ast.literal_eval(_PYTHON_2_LONG.sub(lambda match: match[1] or "", text))
    shape, fortran, dtype = fields["shape"], fields["fortran_order"], np.lib.format.descr_to_dtype(fields["descr"])
    is_shape = type(shape) is tuple and all(type(length) is int and length >= 0 for length in shape)
    if len(fields) != 3 or not is_shape or type(fortran) is not bool or dtype.subdtype or dtype.kind == "T":
        raise ValueError
    return NpyHeader(dtype, shape, fortran and sum(length > 1 for length in shape) > 1, size)


# Parsing a header takes longer than all the rest of a small file, and like files have the same one.
_parse_cached = functools.lru_cache(256)(_parse)
