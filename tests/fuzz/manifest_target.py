"""Damages a store's root or a side array. Every use of the store must give the right result or a `DzError`.

Half the cases change a value and make the checksum fit, as another program might. Nothing can tell what is right then,
so those only have to end in a result or a `DzError`, and their fitted steps are loaded but not run.
"""

import contextlib
import copy
import functools
import hashlib
import json
import pathlib
import tempfile
from unittest import mock

import numpy as np

import dz
from dz.store import manifest, side_arrays
from tests.fuzz.mutate import mutate, pick

SHORT_RUN_CASES = 30
ROWS = {"t": np.arange(60), "size": np.arange(60) % 7.0, "word": np.array([f"wörd{n % 40}" for n in range(60)], object)}
WORDS = [b'"', b"{", b"}", b"[", b"]", b",", b"null", b"-1", b"1e999", b"NaN", b'"format":', b"\\ud800", b"[" * 5000]
VALUES = [
    None,
    True,
    -1,
    0,
    1,
    3,
    2**31,
    2**70,
    0.5,
    "",
    "..",
    "text",
    "O",
    "V8",
    "raw",
    [],
    [[]],
    [0],
    {},
    {"kind": "x"},
]


@functools.cache
def sound_store(version, compact):
    """The files of a store, and what each use of it gives."""
    pipeline = dz.from_numpy(ROWS).split_at("t", {"val": 50}).standardize("size").one_hot("word")
    pipeline = pipeline.window("size", 3, order="t").select(size="size", x=["word"], t="t")
    limit = mock.patch.object(manifest, "LARGEST_ROOT_BYTES", 0 if version == 2 else 10**9)
    with tempfile.TemporaryDirectory() as folder, limit, mock.patch.object(side_arrays, "LARGEST_INLINE_BYTES", 400):
        store = pipeline.write(folder, compact=compact, progress=False)
        files = {
            str(path.relative_to(folder)): path.read_bytes()
            for path in pathlib.Path(folder).rglob("*")
            if path.is_file()
        }
        return files, [use(store) for use in USES + SERVING]


USES = [
    lambda store: {name: (field.dtype, field.shape, field.names) for name, field in store.fields.items()},
    lambda store: (store.skipped, store.nbytes, list(store)),
    lambda store: store.verify(),
    lambda store: store["train"][:],
    lambda store: list(store["val"].loader(4, shuffle=True, threads=1)),
    lambda store: repr(store.preprocessor()),
]
SERVING = [
    lambda store: store.preprocessor()(ROWS),
    lambda store: store.preprocessor().inverse("size", [0.5]),
]


def forged(rng, root):
    """The root with one value of its manifest replaced or removed, and a checksum that fits."""
    document = json.loads(root)
    content = document["attributes"]["dz"]
    del content["checksum"]
    holder, key = content, pick(rng, list(content))
    while isinstance(holder[key], dict | list) and holder[key] and rng.random() < 0.85:
        holder = holder[key]
        key = pick(rng, list(holder) if isinstance(holder, dict) else range(len(holder)))
    if rng.random() < 0.2:
        del holder[key]
    else:
        holder[key] = copy.deepcopy(pick(rng, VALUES))
    content["checksum"] = hashlib.blake2b(json.dumps(content, sort_keys=True).encode(), digest_size=16).hexdigest()
    return json.dumps(document).encode()


def run_case(rng, folder):
    files, expected = sound_store(pick(rng, (1, 2)), pick(rng, (False, True)))
    is_forged = rng.random() < 0.5
    name = "zarr.json" if is_forged or rng.random() < 0.5 else pick(rng, [n for n in files if n.startswith((".", "z"))])
    changed = forged(rng, files[name]) if is_forged else mutate(rng, files[name], WORDS)
    for each, data in (files | {name: changed}).items():
        (folder / each).parent.mkdir(parents=True, exist_ok=True)
        (folder / each).write_bytes(data)
    for use, wanted in zip(USES if is_forged else USES + SERVING, expected, strict=False):
        with contextlib.suppress(dz.DzError):
            found = use(dz.open(folder))
            if not is_forged:
                np.testing.assert_equal(found, wanted)
