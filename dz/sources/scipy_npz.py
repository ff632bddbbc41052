"""The .npz files of `scipy.sparse.save_npz`, which hold one sparse array in several members."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from dz.core import table as tables
from dz.core.ragged import scipy_sparse
from dz.core.rows import SCAN_BYTES, InMemory, Rows
from dz.core.schema import Array
from dz.core.table import Table
from dz.errors import SourceError, printable
from dz.sources import archive, tiles
from dz.sources.columns import table_of
from dz.sources.members import NpyArray
from dz.storage import File

_MARKS = {"format", "shape", "data"}
_INDEX_MEMBERS = ("indices", "row", "coords", "offsets")
_CSR_MEMBERS = ("indptr", "indices", "data")


@dataclass(frozen=True)
class SparseNpz(tiles.InputArray):
    """The column `x`. CSR is read a few rows at a time; any other format has to be loaded whole."""

    file: File
    members: Mapping[str, NpyArray]
    shape: tuple[int, int]
    is_csr: bool

    @staticmethod
    def find(file: File, members: Mapping[str, NpyArray]) -> "SparseNpz | None":
        """The array, if these are the members that SciPy writes."""
        if not (members.keys() >= _MARKS and any(name in members for name in _INDEX_MEMBERS)):
            return None
        if members["format"].header.shape or members["format"].header.dtype.kind not in "SU":
            return None
        with _failing(file), _opened(file, members, ["format", "shape"]) as (kind, shape):
            is_csr = _read(kind, members["format"], 1).astype(str)[0] == "csr"
            rows, width = _read(shape, members["shape"], members["shape"].header.shape[0]).tolist()
            return SparseNpz(file, members, (int(rows), int(width)), bool(is_csr))

    def __len__(self) -> int:
        return self.shape[0]

    def tile_copies(self) -> Sequence[tiles.TileCopy]:
        size = sum(member.size for member in self.members.values())
        step = max(1, len(self) * SCAN_BYTES // size)
        boxes = [(slice(start, min(start + step, len(self))),) for start in range(0, len(self), step)]
        return [tiles.TileCopy(self._tables, boxes, size)] if boxes else []

    def rows_in_place(self, count: int) -> Rows:
        return InMemory(tables.concat([*self._tables([(slice(0, min(count, len(self))),)])]))

    def _tables(self, boxes: Sequence[tiles.Box]) -> Iterator[Table]:
        """The boxes must follow one another from the first row."""
        with _failing(self.file):
            for matrix in self._csr_parts(boxes) if self.is_csr else self._whole_parts(boxes):
                matrix.check_format(full_check=True)
                yield table_of([(None, matrix)], self.file)

    def _whole_parts(self, boxes: Sequence[tiles.Box]) -> Iterator[Any]:
        with self.file.open() as stream:
            matrix = scipy_sparse().load_npz(stream)
        if hasattr(matrix, "check_format"):
            matrix.check_format(full_check=True)
        matrix = matrix.tocsr()
        return (matrix[rows] for (rows,) in boxes)

    def _csr_parts(self, boxes: Sequence[tiles.Box]) -> Iterator[Any]:
        members = [self.members[name] for name in _CSR_MEMBERS]
        with _opened(self.file, self.members, _CSR_MEMBERS) as streams:
            offsets = _read(streams[0], members[0], 1)
            if offsets[0] or members[0].header.shape != (len(self) + 1,):
                raise ValueError("its rows do not fit its shape")
            for (rows,) in boxes:
                offsets = np.concatenate([offsets[-1:], _read(streams[0], members[0], rows.stop - rows.start)])
                count = int(offsets[-1] - offsets[0])
                indices, data = itertools.starmap(_read, zip(streams[1:], members[1:], [count] * 2, strict=True))
                shape = (len(offsets) - 1, self.shape[1])
                yield scipy_sparse().csr_array((data, indices, offsets - offsets[0]), shape=shape)


@contextlib.contextmanager
def _opened(file: File, members: Mapping[str, NpyArray], names: Sequence[str]) -> Iterator[list[IO[bytes]]]:
    """Each member, past its header."""
    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context(archive.CompressedMember(file, f"{name}.npy").open()) for name in names]
        for name, stream in zip(names, streams, strict=True):
            stream.read(members[name].header.size)
        yield streams


def _read(stream: IO[bytes], member: NpyArray, count: int) -> Array:
    dtype = member.header.dtype
    if count < 0:
        raise ValueError("a row of negative length")
    return np.frombuffer(stream.read(count * dtype.itemsize), dtype, count).astype(dtype.newbyteorder("="))


@contextlib.contextmanager
def _failing(file: File) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, NotImplementedError) as error:
        raise SourceError(
            f"{file} is not a sound sparse array with two axes ({printable(error)}). Save it again with "
            "scipy.sparse.save_npz."
        ) from None
