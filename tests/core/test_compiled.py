import numpy as np
import pytest

import dz
from tests.support import python

BUILD = """
import dz, sys, warnings
from dz.sources.csv import source
from dz.store import sparse
if sys.argv[3] == "large":
    source.COMPILED_BYTES = sparse.COMPILED_ITEMS = 0
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always", dz.DzWarning)
    dz.read_csv(sys.argv[1], block_size=4000).one_hot("c").select(x=["n", "c"]).write(sys.argv[2])
loaded = "dz.sources.csv.kernels.table" in sys.modules
print(loaded, *[each.message for each in caught if each.category is dz.DzWarning])
"""


@pytest.fixture
def run(tmp_path):
    """Builds in a new process, checks the rows, and gives what was printed and the shard's bytes."""
    numbers = np.arange(3000)
    (tmp_path / "a.csv").write_text("n,c\n" + "".join(f"{n}.5,k{n % 300:03}\n" for n in numbers))

    def run(name, size, code="", **env):
        printed = python(code + BUILD, tmp_path / "a.csv", tmp_path / name, size, env=env)
        expected = np.column_stack([numbers + 0.5, np.eye(300)[numbers % 300]])
        np.testing.assert_array_equal(dz.open(tmp_path / name)["train"][:]["x"], expected)
        return printed.strip(), (tmp_path / name / "train/x/c/0/0").read_bytes()

    return run


def test_only_a_large_job_loads_the_kernels_and_a_damaged_cache_does_no_harm(run, tmp_path):
    cache = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    printed, shard = run("small", "small", **cache)
    assert printed == "False"
    assert run("first", "large", **cache) == ("True", shard)
    files = list((tmp_path / "cache").rglob("*.nbc"))
    assert files
    for file in files:
        file.write_bytes(file.read_bytes()[:100])
    assert run("damaged", "large", **cache) == ("True", shard)


@pytest.mark.parametrize(
    "options", [{"code": "import sys; sys.modules['numba'] = None"}, {"NUMBA_DISABLE_JIT": "1"}], ids=["absent", "off"]
)
def test_without_numba_the_build_warns_once_and_goes_on(run, options):
    printed, _ = run("store", "large", **options)
    assert printed.startswith("False Numba does not work here") and printed.count("Numba does") == 1
