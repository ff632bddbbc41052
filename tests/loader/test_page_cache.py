import os

import pytest

from dz.loader.page_cache import is_in_page_cache


@pytest.mark.parametrize("has_nowait", [True, False])
def test_only_what_is_in_memory_is_said_to_be(tmp_path, monkeypatch, has_nowait):
    if not has_nowait:
        monkeypatch.delattr(os, "RWF_NOWAIT", raising=False)
    path = tmp_path / "file"
    with open(path, "wb") as file:
        file.write(bytes(1 << 20))
        file.truncate(1 << 26)  # A hole, which nothing has read.
    assert is_in_page_cache(str(path), 0.001)
    if not has_nowait:
        assert not is_in_page_cache(str(path), 0.9)


def test_a_file_that_is_missing_or_empty_is_not(tmp_path):
    (tmp_path / "empty").touch()
    assert not is_in_page_cache(str(tmp_path / "empty"), 0.5)
    assert not is_in_page_cache(str(tmp_path / "missing"), 0.5)
