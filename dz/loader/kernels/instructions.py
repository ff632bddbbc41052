"""What the loader's kernels are written in: reads and writes by address, CRC32C, and three system calls.

Every argument and result is an int64.
"""

import os
import platform
from collections.abc import Callable
from typing import Any, cast

import numba
from llvmlite import ir
from numba.extending import intrinsic

from dz.core.kernels.intrinsics import inlined
from dz.loader.kernels.records import ChunkCoding, ChunkPlace, Padding, SparseEntry, Transfer

_BIT, _BYTE, _INT, _LONG = (ir.IntType(bits) for bits in (1, 8, 32, 64))
_POINTER, _VOID = _BYTE.as_pointer(), ir.VoidType()
_IS_ARM = platform.machine().lower() in ("arm64", "aarch64")
_CRC32C_POLYNOMIAL = 0x82F63B78

CRC_LANE_BYTES = 512
JOINED_ITEMS = 16


def _instruction(emit: Callable[..., Any]) -> Callable[..., int]:
    """`emit(builder, *arguments)` gives the LLVM value of the result, or None."""

    def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
        given = enumerate(signature.args[0])
        arguments = [context.cast(builder, builder.extract_value(packed[0], i), kind, numba.int64) for i, kind in given]
        result = emit(builder, *arguments)
        return _LONG(0) if result is None else result

    def typed(context: Any, *arguments: Any) -> Any:
        return numba.int64(numba.types.StarArgTuple.from_types(arguments)), generate

    return cast(Callable[..., int], intrinsic(typed))


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(builder.module.globals.get(name) or ir.Function(builder.module, kind, name), arguments)


def _loader(bits: int, *, signed: bool = False) -> Callable[..., int]:
    def emit(builder: Any, address: Any) -> Any:
        value = builder.load(builder.inttoptr(address, ir.IntType(bits).as_pointer()), align=1)
        return builder.sext(value, _LONG) if signed else builder.zext(value, _LONG)

    return _instruction(emit)


def _storer(bits: int) -> Callable[..., int]:
    def emit(builder: Any, address: Any, value: Any) -> None:
        kind = ir.IntType(bits)
        builder.store(builder.trunc(value, kind), builder.inttoptr(address, kind.as_pointer()), align=1)

    return _instruction(emit)


load_8, load_16, load_32, load_64 = map(_loader, (8, 16, 32, 64))
load_signed_8, load_signed_16, load_signed_32 = (_loader(bits, signed=True) for bits in (8, 16, 32))
store_8, store_16, store_32, store_64 = map(_storer, (8, 16, 32, 64))


@inlined
def coding_at(table: int, number: int) -> ChunkCoding:
    at = table + 24 * number
    return ChunkCoding(load_64(at), load_64(at + 8), load_64(at + 16))


@inlined
def chunk_at(table: int, number: int) -> ChunkPlace:
    at = table + 32 * number
    return ChunkPlace(load_64(at), load_64(at + 8), load_64(at + 16), load_64(at + 24))


@inlined
def padding_at(table: int, number: int) -> Padding:
    at = table + 48 * number
    return Padding(load_64(at), load_64(at + 8), load_64(at + 16), load_64(at + 24), load_64(at + 32), load_64(at + 40))


@inlined
def sparse_entry_at(table: int, number: int) -> SparseEntry:
    at = table + 16 * number
    return SparseEntry(load_64(at), load_64(at + 8))


@inlined
def transfer_at(table: int, number: int) -> Transfer:
    at = table + 24 * number
    return Transfer(load_64(at), load_64(at + 8), load_64(at + 16))


@_instruction
def copy(builder: Any, target: Any, source: Any, count: Any) -> None:
    arguments = [builder.inttoptr(target, _POINTER), builder.inttoptr(source, _POINTER), count, _BIT(0)]
    builder.call(builder.module.declare_intrinsic("llvm.memcpy", [_POINTER, _POINTER, _LONG]), arguments)


@_instruction
def fill(builder: Any, target: Any, byte: Any, count: Any) -> None:
    arguments = [builder.inttoptr(target, _POINTER), builder.trunc(byte, _BYTE), count, _BIT(0)]
    builder.call(builder.module.declare_intrinsic("llvm.memset", [_POINTER, _LONG]), arguments)


@_instruction
def clear_32_bytes(builder: Any, target: Any) -> None:
    """A volatile store, since the compiler would turn a loop of plain ones into `memset`."""
    kind = ir.FunctionType(_VOID, [_POINTER, _BYTE, _LONG, _BIT])
    memset = builder.module.declare_intrinsic("llvm.memset", [_POINTER, _LONG], kind)
    builder.call(memset, [builder.inttoptr(target, _POINTER), _BYTE(0), _LONG(32), _BIT(1)])


@_instruction
def prefetch(builder: Any, address: Any) -> None:
    """Ask for a line in the second cache. No address can make this fault."""
    _call(builder, "llvm.prefetch.p0", _VOID, builder.inttoptr(address, _POINTER), _INT(0), _INT(2), _INT(1))


def _plane_joiner(item_bytes: int) -> Callable[..., int]:
    """Writes `JOINED_ITEMS` items, of which each byte comes from a plane of its own."""
    planes, items = ir.VectorType(_BYTE, JOINED_ITEMS), ir.VectorType(ir.IntType(8 * item_bytes), JOINED_ITEMS)

    def emit(builder: Any, target: Any, source: Any, plane_bytes: Any) -> None:
        joined = items(None)
        for plane in range(item_bytes):
            at = builder.inttoptr(builder.add(source, builder.mul(plane_bytes, _LONG(plane))), planes.as_pointer())
            shifted = builder.shl(builder.zext(builder.load(at, align=1), items), items([8 * plane] * JOINED_ITEMS))
            joined = builder.or_(joined, shifted)
        builder.store(joined, builder.inttoptr(target, items.as_pointer()), align=1)

    return _instruction(emit)


join_2_planes, join_4_planes, join_8_planes = map(_plane_joiner, (2, 4, 8))


@_instruction
def crc_of_word(builder: Any, crc: Any, word: Any) -> Any:
    if _IS_ARM:
        return builder.zext(_call(builder, "llvm.aarch64.crc32cx", _INT, builder.trunc(crc, _INT), word), _LONG)
    return _call(builder, "llvm.x86.sse42.crc32.64.64", _LONG, crc, word)


@_instruction
def crc_of_byte(builder: Any, crc: Any, byte: Any) -> Any:
    name, kind = ("llvm.aarch64.crc32cb", _INT) if _IS_ARM else ("llvm.x86.sse42.crc32.32.8", _BYTE)
    return builder.zext(_call(builder, name, _INT, builder.trunc(crc, _INT), builder.trunc(byte, kind)), _LONG)


def _after_zeros(crc: int, count: int) -> int:
    for _ in range(8 * count):
        crc = (crc >> 1) ^ (_CRC32C_POLYNOMIAL if crc & 1 else 0)
    return crc


@_instruction
def crc_of_empty_lane(builder: Any, crc: Any) -> Any:
    """The CRC after `CRC_LANE_BYTES` more zeros. It is linear, so each bit adds a constant."""
    vector = ir.VectorType(_INT, 32)
    constants = vector([_after_zeros(1 << bit, CRC_LANE_BYTES) for bit in range(32)])
    bits = builder.bitcast(builder.trunc(crc, _INT), ir.VectorType(_BIT, 32))
    terms = builder.select(bits, constants, vector(None))
    return builder.zext(_call(builder, "llvm.vector.reduce.xor.v32i32", _INT, terms), _LONG)


@_instruction
def open_file(builder: Any, path: Any) -> Any:
    flags = _INT(os.O_RDONLY | os.O_CLOEXEC)
    return builder.sext(_call(builder, "open", _INT, builder.inttoptr(path, _POINTER), flags), _LONG)


@_instruction
def close_file(builder: Any, descriptor: Any) -> None:
    _call(builder, "close", _INT, builder.trunc(descriptor, _INT))


@_instruction
def read_file(builder: Any, descriptor: Any, buffers: Any, count: Any, offset: Any) -> Any:
    """`preadv`: `buffers` is the address of `count` pairs of an address and a size."""
    descriptor, count = builder.trunc(descriptor, _INT), builder.trunc(count, _INT)
    return _call(builder, "preadv", _LONG, descriptor, builder.inttoptr(buffers, _POINTER), count, offset)
