"""What the targets for NumPy's formats share: random arrays, and the columns that the manual promises for them."""

import io

import numpy as np

from tests.fuzz.mutate import pick

NUMBER_TYPES = ("?", "u1", "<i2", ">i4", "<i8", ">u8", "f2", "<f4", ">f8", "c8", "M8[s]", ">m8[ms]")
TEXTS = ("", "a", "é", "two words", "猫")
HEADER_WORDS = (*b"( ) [ ] { } , : ' L O V S U T 0 9 - . \\ \xff None True () '' 99999999999".split(), b" ", b"\0")


def random_array(rng, rows, *, objects=True):
    """An array that dz must read."""
    shape = (rows, *pick(rng, [(), (), (1,), (3,), (2, 3), (2, 1, 2), (1100,)]))
    kind = pick(rng, ["numbers"] * 4 + ["text", "bytes", "structured"] + ["objects"] * objects)
    if kind == "numbers":
        array = rng.integers(0, 100, shape).astype(pick(rng, NUMBER_TYPES))
    elif kind == "structured":
        members = [(pick(rng, "aé猫") + str(n), pick(rng, NUMBER_TYPES), pick(rng, [(), (2,)])) for n in range(3)]
        array = np.zeros(shape, np.dtype(members, align=bool(rng.integers(2))))
        for name in array.dtype.names:
            array[name] = rng.integers(0, 100, array[name].shape)
    else:
        array = rng.choice(TEXTS, shape[:1] if shape[1:] == (1100,) else shape)
        array = {"text": array, "bytes": np.char.encode(array), "objects": array.astype(object)}[kind]
    return np.asarray(array, order=pick(rng, "CCF"))


def saved(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def columns_of(array, name=None):
    if array.dtype.names:
        prefix = "" if name is None else f"{name}."
        members = [columns_of(array[member], prefix + member) for member in array.dtype.names]
        return {name: values for columns in members for name, values in columns.items()}
    if array.dtype.kind == "S":
        array = np.char.decode(array, "utf-8")
    dtype = object if array.dtype.kind in "UO" else array.dtype.newbyteorder("=")
    return {"x" if name is None else name: array.astype(dtype)}


def read_all(rng, pipeline, folder):
    """All rows of a small source, by a preview or by a build."""
    if rng.random() < 0.7:
        return dict(pipeline.head(100_000))
    return pipeline.write(folder / "store.zarr")["train"][:]
