"""What kernels are written in: the types of their parameters, and the few instructions that Python cannot spell.

All arithmetic in kernels is on int64 and wraps, since Numba makes a float of a signed and an unsigned number together.
"""

from collections.abc import Callable
from typing import Annotated, Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic, register_jitable

from dz.core.kernels.calling import ArrayParameter
from dz.core.schema import Array

F = TypeVar("F", bound=Callable[..., Any])

_BYTE, _LONG, _WIDE = ir.IntType(8), ir.IntType(64), ir.IntType(128)

# The arrays that kernels take. Their other arguments, and their results, are `int`.
Data: TypeAlias = Annotated[Array, ArrayParameter("uint8", 1, is_written=False)]
Bytes: TypeAlias = Annotated[Array, ArrayParameter("uint8", 1)]
Ints: TypeAlias = Annotated[Array, ArrayParameter("int32", 1)]
Longs: TypeAlias = Annotated[Array, ArrayParameter("int64", 1)]
ByteRows: TypeAlias = Annotated[Array, ArrayParameter("uint8", 2, is_written=False)]
IntRows: TypeAlias = Annotated[Array, ArrayParameter("int32", 2)]
LongRows: TypeAlias = Annotated[Array, ArrayParameter("int64", 2)]
FloatRows: TypeAlias = Annotated[Array, ArrayParameter("float64", 2)]


def inlined(function: F) -> F:
    """A part of a kernel."""
    return cast(F, register_jitable(forceinline=True, error_model="numpy")(function))


def apart(function: F) -> F:
    """A part of a kernel that stays a function, so that its loop has the registers to itself."""
    return cast(F, register_jitable(error_model="numpy")(function))


def _unary(emit: Callable[[Any, Any], Any]) -> Callable[[int], int]:
    def typed(context: Any, a: Any) -> Any:
        return numba.int64(numba.int64), lambda context, builder, signature, args: emit(builder, *args)

    return cast(Callable[[int], int], intrinsic(typed))


def _binary(emit: Callable[[Any, Any, Any], Any]) -> Callable[[int, int], int]:
    def typed(context: Any, a: Any, b: Any) -> Any:
        return numba.int64(numba.int64, numba.int64), lambda context, builder, signature, args: emit(builder, *args)

    return cast(Callable[[int, int], int], intrinsic(typed))


def _high_product(builder: Any, a: Any, b: Any) -> Any:
    product = builder.mul(builder.zext(a, _WIDE), builder.zext(b, _WIDE))
    return builder.trunc(builder.lshr(product, _WIDE(64)), _LONG)


def _load(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def _store_word(builder: Any, address: Any, word: Any) -> Any:
    builder.store(word, builder.inttoptr(address, _LONG.as_pointer()), align=1)
    return word


def _matches(builder: Any, address: Any, byte: Any) -> Any:
    line, lanes = ir.VectorType(_BYTE, 64), ir.VectorType(ir.IntType(32), 64)
    first = builder.insert_element(line(None), builder.trunc(byte, _BYTE), _LONG(0))
    wanted = builder.shuffle_vector(first, first, lanes(None))
    return builder.bitcast(builder.icmp_unsigned("==", _load(builder, address, line), wanted), _LONG)


# These take their numbers as unsigned.
ones = _unary(lambda builder, a: builder.ctpop(a))
low_zeros = _unary(lambda builder, a: builder.cttz(a, ir.IntType(1)(0)))
high_zeros = _unary(lambda builder, a: builder.ctlz(a, ir.IntType(1)(0)))
shifted = _binary(lambda builder, a, count: builder.lshr(a, count))
below = _binary(lambda builder, a, b: builder.zext(builder.icmp_unsigned("<", a, b), _LONG))
high_product = _binary(_high_product)

byte_at = _unary(lambda builder, address: builder.zext(_load(builder, address, _BYTE), _LONG))
whole_word_at = _unary(lambda builder, address: _load(builder, address, _LONG))  # All eight bytes must be there.
put_word = _binary(_store_word)  # Eight bytes at an address, the lowest first.
_matches_at = _binary(_matches)


@inlined
def address_of(data: Array) -> int:
    return np.int64(data.ctypes.data)  # type: ignore[return-value]


@inlined
def copy_words(source: int, target: int, size: int) -> None:
    """Copy eight bytes or more from one address to another."""
    for at in range(0, size - 8, 8):
        put_word(target + at, whole_word_at(source + at))
    put_word(target + size - 8, whole_word_at(source + size - 8))


# The two functions below need data of `LEAST_BYTES` or more. Neither reads at or past its `limit`.


@inlined
def word_at(address: int, limit: int) -> int:
    """Eight bytes, the first of them lowest, with zeros for any past the limit."""
    if address + 8 <= limit:
        return whole_word_at(address)
    return shifted(whole_word_at(limit - 8), 8 * (address + 8 - limit))


@inlined
def matches_at(address: int, limit: int, byte: int) -> int:
    """A bit for each of 64 bytes that equals `byte`."""
    back = max(0, address + 64 - limit)
    return shifted(_matches_at(address - back, byte), back)
