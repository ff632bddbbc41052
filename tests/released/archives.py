"""Unpacking what f35487d wrote, and comparing with what it returned. Nothing here relies on the inside of dz."""

import hashlib
import os
import pickle
import pickletools
import struct
import tarfile
import zlib
from pathlib import Path

import numpy as np

DATA = Path(__file__).parent / "f35487d"

# Where the archives were made. Pickles and stores hold this path.
PLACEHOLDER = "/tmp/dz-released"


def set_times(root):
    """Give each file a time that follows from its name, since dz records a source file's time as its version."""
    for path in root.rglob("*"):
        seconds = 1_700_000_000 + zlib.crc32(path.relative_to(root).as_posix().encode()) % 10_000_000
        os.utime(path, (seconds, seconds))


def unpack(name, root):
    with tarfile.open(DATA / f"{name}.tar.xz") as archive:
        archive.extractall(root, filter="data")
    return root


def recorded(root):
    """What f35487d returned: plain containers and NumPy arrays."""
    return pickle.loads((root / "recorded.pickle").read_bytes())


def load_relocated(path, root):
    """Unpickle a file as if it had been made under `root` and not under the placeholder."""
    data = path.read_bytes()
    operations = list(pickletools.genops(data))
    ends = [start for _, _, start in operations[1:]] + [len(data)]
    rewritten = bytearray()
    for (opcode, argument, start), end in zip(operations, ends, strict=True):
        if opcode.name == "FRAME":
            continue  # Frames are optional, and their lengths would no longer hold.
        if "UNICODE" in opcode.name and PLACEHOLDER in argument:
            text = argument.replace(PLACEHOLDER, str(root)).encode()
            rewritten += pickle.BINUNICODE + struct.pack("<I", len(text)) + text
        else:
            rewritten += data[start:end]
    return pickle.loads(rewritten)


def digest(batches):
    """The number of batches and of rows, and a hash of every batch's names, types, shapes and values."""
    hashed, count, rows = hashlib.sha256(), 0, 0
    for batch in batches:
        for name in sorted(batch):
            values = np.asarray(batch[name])
            hashed.update(f"{name} {values.dtype} {values.shape}".encode())
            hashed.update("\0".join(values.ravel()).encode() if values.dtype == object else values.tobytes())
        count += 1
        rows += len(values)
    return {"batches": count, "rows": rows, "sha256": hashed.hexdigest()}


def assert_same(found, wanted, *, tolerance=0.0, place="result"):
    """Compare nested results. Floats may differ by `tolerance`; names, their order, types and shapes may not."""
    if isinstance(wanted, dict):
        assert list(found) == list(wanted), place
        for key in wanted:
            assert_same(found[key], wanted[key], tolerance=tolerance, place=f"{place}[{key!r}]")
    elif isinstance(wanted, list):
        assert len(found) == len(wanted), place
        for index, item in enumerate(wanted):
            assert_same(found[index], item, tolerance=tolerance, place=f"{place}[{index}]")
    elif isinstance(wanted, np.ndarray):
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), place
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance, err_msg=place)
        else:
            np.testing.assert_array_equal(found, wanted, err_msg=place)
    else:
        assert found == wanted, place
