"""Start the stand-in for GCS and steer its buckets. Benchmarks use this too, so it does not need pytest."""

import contextlib
import http.client
import json
import os
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode


class Request(NamedTuple):
    kind: str  # read, stat, list, write or delete
    method: str
    name: str  # The object, the prefix of a listing, or the first object of a batch.
    range: str | None
    sent: int  # Bytes of an object that the server sent.
    received: int
    concurrent: int  # Requests that were waiting out the latency together, this one included.
    stalled: bool


@contextlib.contextmanager
def serve():
    """Run the server in a process of its own, and yield a function that makes an empty bucket on it."""
    script = Path(__file__).with_name("fake_gcs.py")
    with (
        tempfile.TemporaryDirectory(prefix="dz-gcs-") as folder,
        subprocess.Popen(
            [sys.executable, "-P", script, folder], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as process,
    ):
        try:
            port = int(process.stdout.readline())
            # gcsfs contacts Google's hosts unless these are set before it is imported, here and in child processes.
            os.environ.update(
                STORAGE_EMULATOR_HOST=f"http://127.0.0.1:{port}",
                NO_GCE_CHECK="true",
                FETCH_RAW_TOKEN_EXPIRY="false",
                GCSFS_NO_TELEMETRY="1",
                GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
            )
            yield lambda: FakeBucket(port)
        finally:
            process.kill()


class Bucket:
    """`bucket / "a/b"` is a URL to pass with `storage_options=bucket.options`. Other names are relative to it."""

    def __truediv__(self, name):
        return f"{self.url}/{name}"

    def upload(self, path, name=None):
        """Copy a file, or a folder with all below it, and return its URL."""
        path = Path(path)
        name = name or path.name
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            if file.is_file():
                self.put((name / file.relative_to(path)).as_posix(), file.read_bytes())
        return self / name

    def download(self, name, folder):
        """Copy all below `name` into a local folder, and return that."""
        for key in self.names(f"{name}/"):
            target = Path(folder, key.removeprefix(f"{name}/"))
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(self.get(key))
        return Path(folder)


class FakeBucket(Bucket):
    """What these methods do is not logged, delayed or spoiled."""

    def __init__(self, port):
        self.port, self.name = port, f"bucket-{uuid.uuid4().hex[:10]}"
        self.url = f"gs://{self.name}"
        self.options = {"token": "anon", "endpoint_url": f"http://127.0.0.1:{port}", "retry_delay": 0.002}
        self._control("create")

    def put(self, name, data, encoding=None):
        """Write an object, and return its URL."""
        self._control("put", bytes(data), name=name, **({"encoding": encoding} if encoding else {}))
        return self / name

    def link(self, path, name=None):
        """Serve a local file of any size as an object without copying it, and return its URL."""
        name = name or Path(path).name
        self._control("link", name=name, path=os.path.abspath(path))
        return self / name

    def get(self, name):
        return Path(self._control("path", name=name)).read_bytes()

    def delete(self, name):
        self._control("delete", name=name)

    def names(self, prefix=""):
        return [name for name in self._control("names") if name.startswith(prefix)]

    def requests(self):
        """The requests since the last call."""
        return [Request(**entry) for entry in self._control("log")]

    def set_latency(self, seconds):
        self._control("latency", json.dumps(seconds))

    def require(self, token=None, payer=None):
        """Refuse requests that lack this bearer token, or that do not name this project as the one that pays."""
        self._control("require", json.dumps([token, payer]))

    def fail(self, kind, count=1, *, method=None, match="", after=0):
        """Spoil `count` requests (-1: all) whose object's name the regex `match` finds, once `after` have passed.

        `kind` is an HTTP status, or:
        "cut": the connection closes half-way through the reply;
        "lost_reply": the request takes effect, and the client hears 503;
        "short": half of a read, an upload or a batch is done, in a well-formed reply;
        "flip": one bit of an upload changes on its way;
        "stall": no answer until `heal`, and then 503.
        """
        fault = {"kind": kind, "count": count, "method": method, "match": match, "after": after}
        self._control("fault", json.dumps(fault))

    def heal(self):
        """Forget all faults."""
        self._control("heal")

    def drop(self):
        self._control("drop")

    def _control(self, action, body=b"", **query):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("POST", f"/control/{self.name}/{action}?{urlencode(query)}", body)
            return json.loads(connection.getresponse().read())
