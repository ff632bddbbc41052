"""The `bucket` fixture: an empty bucket on loopback, or a new folder in the real one that `DZ_TEST_BUCKET` names."""

import os
import uuid

import pytest

from tests.buckets import Bucket, serve


class RealBucket(Bucket):
    """Reached with gcsfs's usual credentials. A test that needs faults or a request log is skipped at that point."""

    def __init__(self, name):
        import gcsfs

        self.root = f"{name.rstrip('/')}/dz-test-{uuid.uuid4().hex}"
        self.url, self.options = f"gs://{self.root}", {}
        self.fs = gcsfs.GCSFileSystem(use_listings_cache=False)

    def put(self, name, data, encoding=None):
        self.fs.pipe_file(self / name, bytes(data), fixed_key_metadata={"content_encoding": encoding})
        return self / name

    def link(self, path, name=None):
        return self.upload(path, name)

    def get(self, name):
        return self.fs.cat_file(self / name)

    def delete(self, name):
        self.fs.rm_file(self / name)

    def names(self, prefix=""):
        names = (path.removeprefix(f"{self.root}/") for path in self.fs.find(self.root))
        return sorted(name for name in names if name.startswith(prefix))

    def drop(self):
        if self.names():
            self.fs.rm(self.root, recursive=True)

    def _needs_stand_in(self, *args, **kwargs):
        pytest.skip("a real bucket has no faults, added latency or request log")

    requests = set_latency = require = fail = heal = _needs_stand_in


@pytest.fixture(scope="session")
def new_bucket():
    """A function that makes a bucket."""
    name = os.environ.get("DZ_TEST_BUCKET", "").removeprefix("gs://")
    if name and "://" not in name:  # The other services have their tests in `tests/services`.
        yield lambda: RealBucket(name)
    else:
        with serve() as make:
            yield make


@pytest.fixture
def bucket(new_bucket):
    """See `tests.buckets.FakeBucket` for its methods."""
    bucket = new_bucket()
    yield bucket
    bucket.drop()


class Disk:
    """A local folder that is handled like a bucket."""

    options = None

    def __init__(self, folder):
        self.folder, self.url = folder, str(folder)

    __truediv__ = Bucket.__truediv__

    def put(self, name, data):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_bytes(data)
        return self / name

    def get(self, name):
        return (self.folder / name).read_bytes()

    def delete(self, name):
        (self.folder / name).unlink()

    def names(self, prefix=""):
        names = (path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*") if path.is_file())
        return sorted(name for name in names if name.startswith(prefix))


@pytest.fixture(params=["disk", "bucket"])
def place(request, tmp_path):
    """Runs a test on local disk and in a bucket."""
    return Disk(tmp_path / "disk") if request.param == "disk" else request.getfixturevalue("bucket")
