"""Hashes that are the same in every process and release. Stored splits and saved loader states rest on them."""

import hashlib
import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dz.core.schema import LazyList


def mix(values: NDArray[Any], salt: int = 0) -> NDArray[np.uint64]:
    """Scramble 64-bit integers one to one (the SplitMix64 finaliser), differently for each salt."""
    x = values.astype(np.uint64)
    x += np.uint64((salt + 0x9E3779B97F4A7C15) % 2**64)
    x ^= x >> np.uint64(30)
    x *= np.uint64(0xBF58476D1CE4E5B9)
    x ^= x >> np.uint64(27)
    x *= np.uint64(0x94D049BB133111EB)
    x ^= x >> np.uint64(31)
    return x


def hash_text(text: str) -> int:
    """A 64-bit hash of text; also the way to make a salt for `mix`, as in `hash_text(f"shuffle {seed}")`."""
    return int.from_bytes(hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=8).digest(), "little")


def digest(value: Any) -> str:
    """A 128-bit fingerprint, in hex, of anything that JSON can hold. A `LazyList` counts by its reference."""
    text = json.dumps(value, sort_keys=True, default=_reference_of)
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def _reference_of(value: Any) -> Any:
    if not isinstance(value, LazyList):
        raise TypeError(f"JSON cannot hold a {type(value).__name__}")
    return value.reference()
