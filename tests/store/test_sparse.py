"""Our own LZ4 against the real decoder, which refuses a block that breaks any of the format's rules."""

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from numcodecs import blosc

import dz
from dz.core.schema import Field
from dz.steps.expressions import FLOAT32, Concatenation, Expansion, OneHot, Slot
from dz.store import sparse
from tests.support import everything

PARTS = st.tuples(st.booleans(), st.sampled_from([1, 1, 2, 3, 4, 5, 64, 67, 68, 69, 70, 133]))


def assert_the_kernel_agrees(expansion, table):
    """A task that runs twice may take either, and must give the same bytes."""
    assert sparse.LIBRARY.load()
    general, kernel = sparse.Encoder(expansion), sparse.Encoder(expansion, sparse.COMPILED_ITEMS)
    assert kernel.kernels and not general.kernels
    np.testing.assert_equal(kernel.encode(expansion.pack(table)), general.encode(expansion.pack(table)))
    np.testing.assert_equal(kernel.zeros(2), general.zeros(2))


@settings(max_examples=300)
@given(st.lists(PARTS, max_size=7), st.integers(0, 7), st.sampled_from([(), (1,), (3,)]), st.integers(0, 2**32))
def test_any_layout_decodes_to_the_dense_rows_within_its_bound(parts, place, lead, seed):
    rng, rows = np.random.default_rng(seed), 32
    parts.insert(place, (True, 4000 + seed % 300))
    exprs, table, dense = [], {}, []
    for index, (hot, width) in enumerate(parts):
        name = str(index)
        if hot:
            edges = np.array([-1, 0, 1, 2, 3, width - 4, width - 3, width - 2, width - 1, width // 2]).clip(
                -1, width - 1
            )
            table[name] = rng.choice(edges, (rows, *lead))
            exprs.append(OneHot(Slot(name, Field(table[name].dtype, lead)), width))
            dense.append(table[name][..., None] == np.arange(width))
        else:
            table[name] = rng.normal(size=(rows, *lead, width)).astype("f4")
            exprs.append(Slot(name, Field(FLOAT32, (*lead, width))))
            dense.append(table[name])
    expected = np.concatenate(dense, axis=-1, dtype="f4")
    expansion = Expansion(Concatenation(tuple(exprs), Field(FLOAT32, expected.shape[1:])))
    encoder, most = sparse.Encoder(expansion), sparse.record_bytes(expansion)
    data, sizes = encoder.encode(expansion.pack(table))
    assert sizes.max() <= most
    assert_the_kernel_agrees(expansion, table)
    chunks = sparse.chunks(data, sizes, 8, expected[0].nbytes)
    assert b"".join(map(blosc.decompress, chunks)) == expected.tobytes()
    picks, out = rng.integers(rows, size=11), np.ones((11, *expected.shape[1:]), "f4")
    sparse.inflate(sparse.spread(chunks, 8, most).reshape(rows, most), picks, out)
    assert np.array_equal(out, expected[picks])
    assert blosc.decompress(*sparse.chunks(*encoder.zeros(2), 2, out[0].nbytes)) == bytes(out[:2].nbytes)


def rows_of(ids):
    return np.column_stack([ids, np.eye(397)[ids % 397]]).astype("f4")


@pytest.fixture
def store(tmp_path, either_path):
    for ids, mode in [
        (np.arange(1001), "create"),
        (np.arange(1001, 1003), "append"),
        (np.arange(1003, 2500), "append"),
    ]:
        pipeline = dz.from_numpy({"id": ids, "c": ids % 397}).one_hot("c").select(x=["id", "c"], id="id")
        store = pipeline.write(tmp_path / "store", mode=mode)
    assert store.manifest.layout.arrays[0].codec == "row-lz4"
    return store


def test_other_readers_and_appends_see_the_same_rows(store):
    expected = rows_of(np.arange(2500))
    store.verify()
    assert np.array_equal(everything(store["train"])["x"], expected)
    assert np.array_equal(zarr.open_group(store.path, mode="r")["train/x"][:], expected)
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{store.path}/train/x"}}
    assert np.array_equal(pytest.importorskip("tensorstore").open(spec).result().read().result(), expected)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": True},
        {"shuffle": True, "memory": "2MB"},
        {"balance": "id", "epoch_size": 900},
        {"last_batch": "pad"},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "draw", [lambda d: d, lambda d: d.subset(np.arange(2499, 0, -3)), lambda d: dz.mix([d, d.subset([5])])]
)
def test_the_loader_decodes_shuffled_records_to_the_right_rows(store, options, draw):
    loader, batches = draw(store["train"]).loader(70, **options), 0
    for batch in loader:
        real = batch.get("mask", slice(None))
        assert np.array_equal(batch["x"][real], rows_of(batch["id"][real]))
        batches += 1
    assert batches == len(loader) > 0


def test_every_gap_between_ones_on_both_sides_of_what_is_looked_up():
    codes = {"a": np.full(700, 1), "b": np.arange(700)}
    parts = [OneHot(Slot(name, Field(codes[name].dtype, ())), width) for name, width in (("a", 2), ("b", 710))]
    expansion = Expansion(Concatenation(tuple(parts), Field(FLOAT32, (712,))))
    (chunk,) = sparse.chunks(*sparse.Encoder(expansion).encode(expansion.pack(codes)), 700, 4 * 712)
    assert blosc.decompress(chunk) == np.hstack([np.eye(2)[codes["a"]], np.eye(710)[codes["b"]]], dtype="f4").tobytes()
    assert_the_kernel_agrees(expansion, codes)
