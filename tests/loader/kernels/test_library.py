"""Loading the kernels: in the background, from a cache that may be damaged, or not at all."""

import shutil

import pytest

from dz.loader.kernels import LIBRARY
from tests.support import python

EPOCH = """
import logging, os, sys, dz
from dz.core.kernels import library
from dz.loader import epoch, kernels
logging.basicConfig(stream=sys.stdout, format="%(message)s")
epoch.COMPILED_BYTES = int(sys.argv[2])
loader = dz.open(sys.argv[1])["train"].loader(100, shuffle=True)
def count():
    return len({number for batch in loader for number in batch["id"].tolist()})
"""


@pytest.fixture
def run(numbers, tmp_path):
    def run(code, least_bytes=0, **env):
        folders = {"NUMBA_CACHE_DIR": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
        return python(EPOCH + code, numbers._reader.store.url, str(least_bytes), env=folders | env).splitlines()

    return run


@pytest.fixture
def cached(compiled, tmp_path):
    """The object file of this process, in the folder of `run`."""
    found = next(path for path in LIBRARY.cache_paths() if path.exists())
    return shutil.copy(found, tmp_path / found.name)


def test_a_loader_that_has_made_enough_loads_them_without_numba_and_a_fork_keeps_them(run, cached):
    code = """
print(count(), kernels.LIBRARY._thread.join(), bool(kernels.loaded()), "numba" in sys.modules, flush=True)
if not os.fork():
    print(count(), bool(kernels.loaded()), flush=True)
    os._exit(0)
os.wait()
"""
    assert run(code) == ["3001 None True False", "3001 True"]
    assert run("print(count(), kernels.LIBRARY._thread, 'llvmlite' in sys.modules)", 10**9) == ["3001 None False"]
    assert run("print(count(), kernels.load())", NUMBA_DISABLE_JIT="1") == ["3001 None"]


def test_batches_do_not_wait_for_a_compiler_that_hangs_and_then_fails(run, cached, tmp_path):
    cached.write_bytes(cached.read_bytes()[:-1])  # So it has to be compiled again.
    code = f"""
os.mkfifo(gate := {str(tmp_path / "gate")!r})
library._COMPILE = f"open({{gate!r}}).read(); raise SystemExit('no compiler here')"
print(count(), kernels.loaded())
open(gate, "w").close()
print(kernels.load(), count())
"""
    warning = "dz goes on more slowly, without the kernels of dz.loader.kernels: no compiler here"
    assert run(code) == ["3001 None", warning, "None 3001"]
