import json

import numpy as np
import pandas as pd
import pytest

from tests.support import ROOT, assert_same_store


class Clicks:
    """CSV files in a bucket, and what the job must make of them."""

    def __init__(self, bucket, folder):
        self.bucket, self.folder = bucket, folder
        rng = np.random.default_rng(0)
        (folder / "clicks").mkdir()
        for day in range(6):
            columns = {"price": rng.normal(size=300), "city": rng.choice(list("abc"), 300)}
            frame = pd.DataFrame({**columns, "clicked": rng.integers(2, size=300)})
            frame.to_csv(folder / "clicks" / f"day{day}.csv", index=False)
        (folder / "options.json").write_text(json.dumps(bucket.options))
        self.source, self.store = bucket.upload(folder / "clicks") + "/*.csv", bucket / "clicks.zarr"
        self.arguments = [self.source, self.store, "--target=clicked", f"--storage-options={folder / 'options.json'}"]

    def assert_built(self):
        """The same rows as a build on threads from the local files."""
        import job

        import dz

        expected = job.pipeline(f"{self.folder}/clicks/*.csv", "clicked", None).write(self.folder / "expected.zarr")
        store = dz.open(self.store, storage_options=self.bucket.options)
        assert sum(map(len, store.values())) == 1800
        assert_same_store(store, expected)
        assert self.bucket.names("clicks.zarr/.dz/") == []


@pytest.fixture
def clicks(bucket, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "cluster")
    return Clicks(bucket, tmp_path)
