"""Many texts as one buffer of UTF-8, so that millions of them cost no Python object each."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")

# From this mean length, copying texts one by one beats an index for each byte.
_LONG_TEXT_BYTES = 48
# Below one text in this many, an index for each byte that is kept beats a mask over all bytes.
_FEW_KEPT_OF = 16


def utf8(string: str) -> bytes:
    """Unpaired surrogates pass, so every `str` comes back as it was, and bytes sort as the strings do."""
    return string.encode("utf-8", "surrogatepass")


def offsets_of(lengths: NDArray[Any]) -> NDArray[np.int64]:
    """Where each of some runs begins when they lie end to end, and where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def run_indices(starts: NDArray[Any], lengths: NDArray[Any], step: int = 1) -> NDArray[np.int64]:
    """`lengths[i]` numbers from each `starts[i]`, `step` apart, end to end."""
    offsets = offsets_of(lengths)
    indices: NDArray[np.int64] = np.repeat(starts - step * offsets[:-1], lengths)
    indices += np.arange(0, step * offsets[-1], step)
    return indices


class TextArray:
    """A flat array of text, laid out as in Arrow: text `i` is the UTF-8 in `data[offsets[i] : offsets[i + 1]]`.

    Parameters
    ----------
    data
        uint8, and valid UTF-8. It is not copied.
    offsets
        Rising integers, one more than there are texts. They need not begin at 0.
    """

    __slots__ = ("_derived", "data", "offsets")

    def __init__(self, data: NDArray[np.uint8], offsets: NDArray[Any]) -> None:
        first = int(offsets[0])
        self.data = data[first : int(offsets[-1])]
        self.offsets: NDArray[np.int64] = (offsets - first if first else offsets).astype(np.int64, copy=False)
        self._derived: dict[Hashable, Any] = {}

    @staticmethod
    def from_strings(strings: Sequence[str]) -> "TextArray":
        joined = "".join(strings)
        lengths = map(len, strings if joined.isascii() else map(utf8, strings))
        offsets = offsets_of(np.fromiter(lengths, np.int64, len(strings)))
        return TextArray(np.frombuffer(utf8(joined), np.uint8), offsets)

    @staticmethod
    def concat(parts: Sequence["TextArray"]) -> "TextArray":
        lengths = np.concatenate([part.lengths for part in parts])
        return TextArray(np.concatenate([part.data for part in parts]), offsets_of(lengths))

    def __reduce__(self) -> tuple[Any, ...]:
        return TextArray, (self.data, self.offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> NDArray[np.int64]:
        """Of each text, in bytes."""
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.offsets.nbytes

    def take(self, indices: NDArray[Any]) -> "TextArray":
        """The texts at these flat, non-negative indices."""
        starts, stops = self.offsets[:-1].take(indices), self.offsets[1:].take(indices)
        lengths = stops - starts
        offsets = offsets_of(lengths)
        if offsets[-1] < _LONG_TEXT_BYTES * len(indices):
            return TextArray(self.data.take(run_indices(starts, lengths)), offsets)
        view = self.data.data
        pieces = [view[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]
        return TextArray(np.frombuffer(b"".join(pieces), np.uint8), offsets)

    def __getitem__(self, mask: NDArray[np.bool_]) -> "TextArray":
        """The texts where `mask` is true."""
        are_few = np.count_nonzero(mask) * _FEW_KEPT_OF < len(self)
        if are_few or len(self.data) >= _LONG_TEXT_BYTES * len(self):
            # A mask for each byte would be as large as all the texts, however few are kept.
            return self.take(np.flatnonzero(mask))
        lengths = self.lengths
        return TextArray(self.data[np.repeat(mask, lengths)], offsets_of(lengths[mask]))

    def tolist(self) -> list[str]:
        data, spans = self.data.tobytes(), itertools.pairwise(self.offsets.tolist())
        if data.isascii():
            text = data.decode()
            return [text[start:stop] for start, stop in spans]
        return [data[start:stop].decode("utf-8", "surrogatepass") for start, stop in spans]

    def derived(self, name: Hashable, make: Callable[[], T]) -> T:
        """What `make` computes from these texts. It is made once, for all the tables that share this dictionary."""
        if name not in self._derived:
            self._derived[name] = make()
        result: T = self._derived[name]
        return result

    def decode(self) -> NDArray[Any]:
        """An object array of `str`."""
        return self.derived("strings", lambda: np.fromiter(self.tolist(), object, len(self)))
