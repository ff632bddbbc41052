"""Which builds load kernels, what happens where those do not work, and what a kernel is given."""

import numpy as np
import pytest

import dz
from dz.sources.csv import kernels
from dz.store import sparse
from tests.support import python

BUILD = """
import dz, logging, sys
from dz.sources.csv import kernels, source
from dz.store import sparse
logging.basicConfig(stream=sys.stdout, format="%(message)s")
if sys.argv[3] == "large":
    source.COMPILED_BYTES = sparse.COMPILED_ITEMS = 0
dz.read_csv(sys.argv[1], block_size=4000).one_hot("c").select(x=["n", "c"]).write(sys.argv[2])
print(bool(kernels.LIBRARY.loaded), bool(sparse.LIBRARY.loaded), "llvmlite" in sys.modules, "numba" in sys.modules)
"""


@pytest.fixture
def run(tmp_path):
    """Builds in a new process, checks the rows, and gives the lines that were printed and the shard's bytes."""
    numbers = np.arange(3000)
    (tmp_path / "a.csv").write_text("n,c\n" + "".join(f"{n}.5,k{n % 300:03}\n" for n in numbers))

    def run(name, size, afterwards="", **env):
        printed = python(BUILD + afterwards, tmp_path / "a.csv", tmp_path / name, size, env=env)
        expected = np.column_stack([numbers + 0.5, np.eye(300)[numbers % 300]])
        np.testing.assert_array_equal(dz.open(tmp_path / name)["train"][:]["x"], expected)
        return printed.splitlines(), (tmp_path / name / "train/x/c/0/0").read_bytes()

    return run


def test_only_a_large_job_loads_the_kernels_and_it_imports_no_numba(run):
    assert kernels.LIBRARY.load() and sparse.LIBRARY.load()
    printed, shard = run("small", "small")
    assert printed == ["False False False False"]
    assert run("large", "large") == (["True True True False"], shard)
    assert run("off", "large", NUMBA_DISABLE_JIT="1") == (["False False False False"], shard)


def test_a_build_does_not_wait_for_the_compiler_and_a_damaged_file_is_compiled_again(run, tmp_path):
    cache = tmp_path / "cache"
    cache.mkdir()
    assert kernels.LIBRARY.load() and sparse.LIBRARY.load()
    for library, kept_bytes in ((kernels.LIBRARY, None), (sparse.LIBRARY, 100)):
        found = next(path for path in library.cache_paths() if path.exists())
        (cache / found.name).write_bytes(found.read_bytes()[:kept_bytes])
    printed, _ = run("store", "large", "print(bool(sparse.LIBRARY.load()))", NUMBA_CACHE_DIR=str(cache))
    assert printed == ["True False True False", "True"]


def test_without_numba_the_build_says_so_once_and_goes_on(run, tmp_path):
    (tmp_path / "numba.py").write_text("raise ImportError('no Numba here')")
    afterwards = "kernels.LIBRARY.load(), sparse.LIBRARY.load()"
    printed, _ = run("store", "large", afterwards, NUMBA_CACHE_DIR=str(tmp_path), PYTHONPATH=str(tmp_path))
    warning = "dz goes on more slowly, without the kernels of {}: ImportError: no Numba here"
    assert sorted(printed) == [
        "False False True False",
        warning.format("dz.sources.csv.kernels"),
        warning.format("dz.store"),
    ]


@pytest.mark.parametrize(
    "wrong",
    [np.ones(128, "i1"), np.ones(256, "u1")[::2], np.ones((2, 64), "u1")],
    ids=["dtype", "strides", "axes"],
)
def test_a_kernel_refuses_an_array_that_it_would_misread(wrong):
    count = kernels.LIBRARY.load()["count"]
    assert count(np.ones(128, "u1"), 1) == 128
    with pytest.raises(TypeError, match="uint8"):
        count(wrong, 1)
