"""One suite on GCS, S3 and Azure. `make test-buckets` runs it on loopback, and `DZ_TEST_BUCKET` in a real bucket."""

import contextlib
import os
import uuid

import pytest

from dz.storage import Location
from tests.buckets import serve
from tests.services.proxy import Proxy
from tests.services.servers import Azurite, SeaweedFs

REAL_BUCKET = os.environ.get("DZ_TEST_BUCKET")


class GcsStandIn:
    """Our own server, since no other honours GCS's preconditions and ranges."""

    protocol = "gs"

    def __init__(self, make_bucket):
        self.bucket = make_bucket()
        self.port = self.bucket.port

    def new_bucket(self):
        return self.bucket.url

    def options(self, port, login="writer"):
        if login != "writer":
            pytest.skip("tests/storage/test_gcs.py has the logins of GCS")
        return {"token": "anon", "endpoint_url": f"http://127.0.0.1:{port}"}

    filesystem = SeaweedFs.filesystem


class Cloud:
    """A new folder in a bucket: `cloud / "a/b"` is a URL to pass with `storage_options=cloud.options`.

    Its own methods go by fsspec, past the proxy.
    """

    def __init__(self, bucket, filesystem, options, server=None, proxy=None):
        self.url, self.filesystem, self.options = f"{bucket}/dz-test-{uuid.uuid4().hex}", filesystem, options
        self.protocol = bucket.partition("://")[0]
        self._server, self._proxy = server, proxy

    def __truediv__(self, name):
        return f"{self.url}/{name}"

    @property
    def server(self):
        return self._server or pytest.skip("a real bucket cannot be stopped, and has no dummy logins")

    @property
    def proxy(self):
        return self._proxy or pytest.skip("a real bucket has no faults or request log")

    def location(self, name, **options):
        return Location.of(self / name, {**self.options, **options})

    def put(self, name, data):
        self.filesystem.pipe_file(self / name, data)
        return self / name

    def get(self, name):
        return bytes(self.filesystem.cat_file(self / name))

    def names(self, prefix=""):
        self.filesystem.invalidate_cache()
        folder = self.url.rpartition("/")[2]
        names = (path.partition(f"{folder}/")[2] for path in self.filesystem.find(self.url))
        return sorted(name for name in names if name and name.startswith(prefix))


@pytest.fixture(scope="session", params=["real"] if REAL_BUCKET else ["gs", "s3", "az"])
def new_cloud(request, tmp_path_factory):
    """A function that makes a `Cloud`."""
    if REAL_BUCKET:
        import fsspec

        bucket = (REAL_BUCKET if "://" in REAL_BUCKET else f"gs://{REAL_BUCKET}").rstrip("/")
        yield lambda: Cloud(bucket, fsspec.url_to_fs(bucket)[0], {})
        return
    if "DZ_TEST_SERVERS" not in os.environ:
        pytest.skip("`make test-buckets` runs these")
    with contextlib.ExitStack() as stack:
        if request.param == "gs":
            server = GcsStandIn(stack.enter_context(serve()))
        else:
            kind = {"s3": SeaweedFs, "az": Azurite}[request.param]
            server = stack.enter_context(kind(tmp_path_factory.mktemp(request.param)))
        proxy, bucket = stack.enter_context(Proxy(server.port)), server.new_bucket()

        def make():
            proxy.heal()
            proxy.requests()
            options = {**server.options(proxy.port), "retry_delay": 0.01}
            return Cloud(bucket, server.filesystem(), options, server, proxy)

        yield make


@pytest.fixture
def cloud(new_cloud):
    cloud = new_cloud()
    yield cloud
    if REAL_BUCKET and cloud.names():
        cloud.filesystem.rm(cloud.url, recursive=True)
