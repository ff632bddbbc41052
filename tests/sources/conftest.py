import pytest

from tests.support import everything


@pytest.fixture
def rows(build):
    """`rows(pipeline)` builds a store and returns all of it as one batch."""
    return lambda pipeline, **options: everything(build(pipeline, **options)["train"])


@pytest.fixture
def small_tables(monkeypatch):
    """Tasks, scans and tiles of a few kilobytes, so that a small input has many of each."""
    from dz.core import rows
    from dz.sources import files, parquet, parquet_file, raw, staging, tiles

    for module in (rows, parquet_file, raw, files, tiles):
        monkeypatch.setattr(module, "SCAN_BYTES", 1000)
    for module in (staging, parquet):
        monkeypatch.setattr(module, "TASK_INPUT_BYTES", 2000)
    monkeypatch.setattr(tiles, "BAND_BYTES", 2000)
    monkeypatch.setattr(tiles, "TILE_BYTES", 4000)
    monkeypatch.setattr(files, "FILES_PER_TASK", 7)
