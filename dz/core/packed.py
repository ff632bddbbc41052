"""Long lists of text or numbers in arrays: what vocabularies and lookup tables are made of."""

import hashlib
import json
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from dz.core.arrays import Array, DictionaryArray
from dz.core.keys import WORD, KeyArray, KeyIndex
from dz.core.schema import LazyList
from dz.core.text import TextArray, utf8

Items: TypeAlias = Array | KeyArray  # Flat numbers, or text as UTF-8.

_FEW_VALUES = 16  # Up to here, whole-array arithmetic costs more than it saves.
_UNPRUNED_SHARE = 8
_LISTED_AT_ONCE = 1 << 14
_SEARCHED_NUMBERS = 1 << 14  # Up to here, a binary search is as fast as a hash table.


class Contents:
    """What the copies of one `PackedList` in a process share. Each part is made once, by the first thread to ask."""

    def __init__(self, items: Items | None = None) -> None:
        self._parts: dict[str, Any] = {} if items is None else {"items": items}
        self._lock = threading.RLock()

    def get(self, name: str, make: Callable[[], Any]) -> Any:
        if name not in self._parts:
            with self._lock:
                if name not in self._parts:
                    self._parts[name] = make()
        return self._parts[name]


class PackedList(LazyList):
    """An immutable list of text, or of numbers of one dtype, with no Python object for each item.

    An op may have one as a field. A store keeps a long one in a side array, and gives a short one back as a tuple.
    """

    def __init__(self, contents: Contents) -> None:
        self._contents = contents

    @staticmethod
    def of(items: "Items | TextArray | PackedList | Sequence[Any]", dtype: np.dtype[Any] | None = None) -> "PackedList":
        """`dtype` is only for a list or a tuple, and is `object` for text."""
        if isinstance(items, PackedList):
            return items
        if isinstance(items, Sequence):
            is_text = dtype.kind == "O" if dtype is not None else bool(items) and isinstance(items[0], str)
            items = TextArray.from_strings(items) if is_text else np.array(items, dtype)
        return PackedList(Contents(KeyArray.from_text(items) if isinstance(items, TextArray) else items))

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedList.of, (self.items,)

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.load())

    @property
    def items(self) -> Items:
        items: Items = self._contents.get("items", self._read_items)
        return items

    def _read_items(self) -> Items:
        raise NotImplementedError("Only a list that is stored elsewhere lacks its items.")

    def load(self) -> list[Any]:
        listed: list[Any] = self._contents.get("list", lambda: as_list(self.items))
        return listed

    def first(self, count: int) -> list[Any]:
        return as_list(self.items.take(np.arange(min(count, len(self)))))

    def reference(self) -> Any:
        """A digest of the items."""
        items, digest = self.items, hashlib.blake2b(digest_size=16)
        for array in (items.words, items.lengths) if isinstance(items, KeyArray) else (items,):
            digest.update(array.dtype.str.encode())
            digest.update(np.ascontiguousarray(array).data)
        return {"packed": digest.hexdigest()}

    def take(self, indices: Array) -> Array | DictionaryArray:
        items = self.items
        if not isinstance(items, KeyArray):
            return items.take(indices)
        used, codes = np.unique(indices, return_inverse=True)
        return DictionaryArray(codes.reshape(indices.shape), items.take(used).to_text())

    def find(self, values: Array | DictionaryArray, absent: int, dtype: np.dtype[Any]) -> Array:
        """The position of each value in this list, which must be sorted and distinct; or else `absent`."""
        if not isinstance(values, DictionaryArray):
            return self._find_numbers(values, absent).astype(dtype, copy=False)
        index, dictionary = self._index(), values.dictionary
        if values.codes.shape == (1,) and not isinstance(dictionary, TextArray):  # One row that is being served.
            return np.array([index.find_one(utf8(dictionary.item(values.codes.item())), absent)], dtype)
        if len(values.dictionary) > _FEW_VALUES:
            values = mostly_used(values)
        if len(values.dictionary) <= _FEW_VALUES:
            positions = [index.find_one(utf8(text), absent) for text in values.values.tolist()]
            return np.array(positions, dtype).take(values.codes)
        text = values.text

        def look_up() -> Array:
            found = index.find(KeyArray.from_text(text))
            positions = found.astype(dtype)
            positions[np.flatnonzero(found < 0)] = absent
            return positions

        return text.derived((index, absent, dtype), look_up).take(values.codes)

    def _find_numbers(self, values: Array, absent: int) -> Array:
        items = self.items
        if isinstance(items, KeyArray) or not len(items):
            return np.full(values.shape, absent)
        alike = values
        if values.dtype != items.dtype:
            with np.errstate(invalid="ignore", over="ignore"):
                alike = values.astype(items.dtype)
        positions: Array
        if len(items) <= _SEARCHED_NUMBERS or values.size <= _FEW_VALUES:
            positions = items.searchsorted(alike)
        else:
            positions = self._index().find(_number_keys(alike.reshape(-1))).reshape(values.shape)
        nearest = items.take(positions, mode="clip")
        is_found = nearest == values
        if alike is not values:  # That comparison may have rounded either side.
            with np.errstate(invalid="ignore", over="ignore"):
                is_found &= (nearest == alike) & (nearest.astype(values.dtype) == values)
        return np.where(is_found, positions, absent)

    def _index(self) -> KeyIndex:
        index: KeyIndex = self._contents.get("index", self._make_index)
        return index

    def _make_index(self) -> KeyIndex:
        items = self.items
        return KeyIndex(items if isinstance(items, KeyArray) else _number_keys(items))


def mostly_used(values: DictionaryArray) -> DictionaryArray:
    """As `trimmed`, but a large part of a `TextArray` is left whole, since neighbouring tables share work on it."""
    if isinstance(values.dictionary, TextArray) and len(values.dictionary) <= _UNPRUNED_SHARE * values.codes.size:
        return values
    return values.trimmed()


def as_list(items: Items) -> list[Any]:
    return items.to_text().tolist() if isinstance(items, KeyArray) else list(items.tolist())


def _json_of_items(items: Items, mark: str) -> str:
    """The items as JSON lists them, without the brackets. `mark` is ASCII that none of them holds."""
    if not isinstance(items, KeyArray):
        return json.dumps(items.tolist())[1:-1]
    # All texts are escaped as one string, so that none becomes a Python object of its own.
    text, between = items.to_text(), np.frombuffer(mark.encode(), np.uint8)
    joined = np.insert(text.data, text.offsets[1:-1].repeat(len(between)), np.tile(between, len(text) - 1))
    return json.dumps(joined.tobytes().decode("utf-8", "surrogatepass")).replace(mark, '", "')


def digest_by_items(value: Any) -> str:
    """The `hashing.digest` that the value would have with a plain list in place of each `PackedList`."""
    mark, lists = uuid.uuid4().hex, list[PackedList]()

    def marked(packed: PackedList) -> str:
        lists.append(packed)
        return mark

    first, *others = json.dumps(value, sort_keys=True, default=marked).split(f'"{mark}"')
    digest = hashlib.blake2b(first.encode(), digest_size=16)
    for packed, after in zip(lists, others, strict=True):
        digest.update(b"[")
        for start in range(0, len(packed), _LISTED_AT_ONCE):
            some = packed.items.take(np.arange(start, min(start + _LISTED_AT_ONCE, len(packed))))
            separator = ", " if start else ""
            digest.update((separator + _json_of_items(some, mark)).encode())
        digest.update(f"]{after}".encode())
    return digest.hexdigest()


def digest_by_arrays(value: Any) -> str:
    """A faster digest. It too is the same wherever a `PackedList` is kept, but not the same as for a plain list."""
    text = json.dumps(value, sort_keys=True, default=PackedList.reference)
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def _number_keys(numbers: Array) -> KeyArray:
    """Keys that are equal where the numbers are. They do not sort as the numbers do."""
    if numbers.dtype.kind == "f":
        words = np.add(numbers, 0.0, dtype=np.float64).view(WORD)  # The sum has no negative zero.
    else:
        words = numbers.view(WORD) if numbers.dtype.itemsize == WORD.itemsize else numbers.astype(WORD)
    return KeyArray(words, np.full(len(words), WORD.itemsize, np.uint32))
