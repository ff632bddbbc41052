import shutil

import pytest

from tests.released import archives


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The folder of small stores, source files and pickles that f35487d wrote. Copy a store before changing it."""
    return archives.unpack("stores", tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="session")
def recorded(released):
    return archives.recorded(released)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """The folder of stores that fill several shuffle buffers. It is some 220 MB, so it is removed afterwards."""
    root = archives.unpack("large", tmp_path_factory.mktemp("large"))
    yield root
    shutil.rmtree(root)
