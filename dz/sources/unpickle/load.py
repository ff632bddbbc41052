"""Loading the pickles in a stream, with or without trust, and saying why one cannot be loaded."""

import bz2
import functools
import gzip
import io
import lzma
import pickle
import re
import zlib
from typing import IO, Any

import numpy as np

from dz.core.schema import Array
from dz.errors import DzError, SourceError, printable, quoted
from dz.sources.npy_header import MAGIC, NpyHeader, mislabelled
from dz.sources.unpickle import machine, plain
from dz.sources.unpickle.machine import Builder, PickleLimitError, RecordedName, RefusedNameError

# What a pickle may stand for, by repeating its parts or by being compressed: this much, or so many times its size.
EXPANSION_BYTES = 256 << 20
EXPANSION_RATIO = 1_000

_COMPRESSED = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_JOBLIB_COMPRESSED = re.compile(rb"ZF0x|x[\x01\x5e\x9c\xda]|\x04\x22\x4d\x18")
_JOBLIB_MODULE = "joblib.numpy_pickle"
_FOREIGN = (MAGIC, b"PK\3\4", b"\x89HDF", b"PAR1", b"version https:", b"\x28\xb5\x2f\xfd", b"MATLAB")
_OLD_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}


def load_all(stream: IO[bytes], size: int, place: object, trusted: bool) -> list[Any]:
    """Every object that was dumped to a file of `size` bytes, which may be compressed."""
    start = stream.read(32)
    stream.seek(0)
    if not start or start.startswith(_FOREIGN):
        raise mislabelled(place, start, "a pickle")
    if _JOBLIB_COMPRESSED.match(start):
        raise _joblib_error(place)
    for magic, opener in _COMPRESSED.items():
        if start.startswith(magic):
            stream, size = _unpacked(opener(stream), size, place)  # type: ignore[operator]
    objects = [_load(stream, size, place, trusted)]
    while stream.tell() < size:
        objects.append(_load(stream, size, place, trusted))
    return objects


def load_array(stream: IO[bytes], header: NpyHeader, size: int, place: object, trusted: bool) -> Array:
    """The object array that follows a .npy header."""
    array = _load(stream, size, place, trusted)
    if not isinstance(array, np.ndarray) or array.shape != header.shape:
        raise SourceError(f"{place} does not hold the object array that its header promises. Save it again.")
    return array


def _unpacked(packed: IO[bytes], size: int, place: object) -> tuple[IO[bytes], int]:
    limit, stream = max(EXPANSION_BYTES, EXPANSION_RATIO * size), io.BytesIO()
    try:
        while data := packed.read(1 << 20):
            stream.write(data)
            if stream.tell() > limit:
                raise SourceError(
                    f"{place} unpacks to more than {limit:,} bytes, the limit for its size. Unpack it first."
                )
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise SourceError(f"{place} is truncated or damaged ({printable(error)}). Copy or save it again.") from None
    size = stream.tell()
    stream.seek(0)
    return stream, size


def _load(stream: IO[bytes], size: int, place: object, trusted: bool) -> Any:
    try:
        if trusted:
            return _TrustingUnpickler(stream, encoding="latin-1").load()
        recorded = machine.RecordingUnpickler(stream, size, _record_name).load()
        return machine.Rebuilder(_builder, max(EXPANSION_BYTES, EXPANSION_RATIO * size)).resolve(recorded)
    except DzError:
        raise
    except RefusedNameError as error:
        if _JOBLIB_MODULE in str(error):
            raise _joblib_error(place) from None
        raise SourceError(
            f"{place}: the pickle asks for {quoted(error, 200)}, and so could run code. Only arrays, DataFrames, and "
            "plain values and containers are read. If you trust the file, pass trusted=True.",
            hint={"trusted": True},
        ) from None
    except PickleLimitError as error:
        raise SourceError(f"{place}: the pickle {error}, which is past the limit. Save plain arrays instead.") from None
    except EOFError:
        raise SourceError(
            f"{place} is truncated, or is not a pickle: it promises more than it holds. Copy or save it again."
        ) from None
    except Exception as error:  # A pickle's instructions can be combined to fail in any way.
        advice = "" if trusted else " If Python itself can load it and you trust it, pass trusted=True."
        raise SourceError(
            f"{place} cannot be loaded as a pickle ({type(error).__name__}: {printable(str(error)[:200])}).{advice}",
            hint={} if trusted else {"trusted": True},
        ) from (error if trusted else None)


def _joblib_error(place: object) -> SourceError:
    return SourceError(
        f"{place} is in joblib's format, which is not a plain pickle. Load it with joblib.load, and pass the result "
        "to dz.from_numpy or save it with numpy.savez."
    )


class _TrustingUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if _JOBLIB_MODULE in module:
            raise RefusedNameError(module)
        return super().find_class(module, name)


def _module_for(key: str) -> Any:
    if not key.startswith(("pandas.", "pyarrow.")):
        return plain
    from dz.sources.unpickle import frames

    return frames


@functools.lru_cache(256)
def _record_name(module: str, name: str) -> RecordedName:
    package = module.partition(".")[0]
    full, key = f"{module}.{name}", f"{_OLD_MODULES.get(package, package)}.{name}"
    if module in ("pandas._libs.tslibs.offsets", "pandas.tseries.offsets"):
        return RecordedName("frequency", full)
    if key in machine.HANDLED_NAMES or key in _module_for(key).BUILDERS or key in _module_for(key).TYPES:
        return RecordedName(key, full)
    raise RefusedNameError(full)


def _builder(name: RecordedName) -> Builder:
    builder: Builder | None = plain.unused if name.key == "frequency" else _module_for(name.key).BUILDERS.get(name.key)
    if builder is None:
        raise RefusedNameError(name.full)
    return builder
