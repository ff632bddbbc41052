import base64
import functools
import gzip
import hashlib
import logging
import os
import pickle
import re
import threading
import traceback
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

import dz
from dz.storage import File, Location
from dz.storage.secrets import public

DATA = np.random.default_rng(0).bytes(200_000)
STYLES = ["ranges", "no ranges", "no size", "no version", "compressed"]
OPTIONS = {"retry_delay": 0.002}


class Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, Path(self.translate_path(self.path))
        server.seen.append(self.headers)
        fault = server.faults.pop(0) if server.faults else None
        if isinstance(fault, int):
            return self.send_error(fault)
        if server.style == "no ranges" or not path.is_file():
            return super().do_GET()
        data, status = path.read_bytes(), 200
        headers = {} if server.style == "no version" else {"ETag": hashlib.sha1(data).hexdigest()}
        if server.style == "compressed":
            data, headers["Content-Encoding"] = gzip.compress(data), "gzip"
        elif server.style != "no size" and (found := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers["Range"] or "")):
            first, last = found.groups()
            span = range(len(data))[slice(int(first), int(last or len(data)) + 1) if first else slice(-int(last), None)]
            if not span:
                return self.send_error(416)
            headers["Content-Range"] = f"bytes {span.start}-{span.stop - 1}/{len(data)}"
            data, status = data[span.start : span.stop], 206
        if server.style != "no size":
            headers["Content-Length"] = len(data)
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data[: len(data) // 2] if fault == "cut" else data)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(tmp_path):
    (tmp_path / "a").write_bytes(DATA)
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        server.style, server.faults, server.seen = "ranges", [], []
        server.handle_error = lambda *args: None  # A client hangs up on a body that it does not need.
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def pinned(url):
    location = Location.of(url, OPTIONS)
    return File(location, *location.stat()[1:])


def on_another_worker(file):
    """Other options give another backend, which has no copies."""
    return File(Location(file.location.url, {**OPTIONS, "retry_attempts": 3}), file.size, file.version)


@pytest.mark.parametrize("style", STYLES)
def test_any_server_gives_the_right_ranges(server, tmp_path, style):
    server.style = style
    (tmp_path / "empty").touch()
    file = pinned(f"{server.url}/a")
    assert (file.size, file.read(), file.read(70_000, 70_010)) == (len(DATA), DATA, DATA[70_000:70_010])
    assert on_another_worker(file).read(5, 9) == DATA[5:9]
    assert file.location.read(-10) == DATA[-10:]
    assert pinned(f"{server.url}/empty").size == 0
    assert Location.of(f"{server.url}/b").stat() is None


@pytest.mark.parametrize("style", STYLES[1:])
def test_a_server_without_usable_ranges_is_not_read_again_for_each_one(server, style):
    server.style = style
    file = pinned(f"{server.url}/a")
    assert b"".join(file.read(at, at + 1000) for at in range(0, len(DATA), 1000)) == DATA
    assert len(server.seen) <= 3


@pytest.mark.parametrize("style", STYLES)
def test_a_file_that_changes_raises_and_gets_another_version(server, tmp_path, style):
    server.style = style
    file = pinned(f"{server.url}/a")
    (tmp_path / "a").write_bytes(DATA[::-1])
    os.utime(tmp_path / "a", (1, 1))
    with pytest.raises(dz.SourceError, match="changed"):
        on_another_worker(file).read(5, 9)
    assert pinned(f"{server.url}/a").version != file.version


def test_busy_and_cut_replies_are_retried(server):
    file = pinned(f"{server.url}/a")
    server.faults = [503, "cut", 429]
    assert file.read(10, 5000) == DATA[10:5000]


def test_a_folder_is_listed_from_its_index_pages(server, tmp_path):
    (tmp_path / "d" / "s").mkdir(parents=True)
    (tmp_path / "d" / "1").write_text("1")
    (tmp_path / "d" / "s" / "2").write_text("22")
    folder = Location.of(f"{server.url}/d/")
    assert folder.stat() is None
    assert [entry[:2] for entry in folder.walk()] == [(f"{server.url}/d/1", 1), (f"{server.url}/d/s/2", 2)]
    assert len(list(folder.walk(1))) == 1


def test_a_web_server_is_not_written_to(server):
    with pytest.raises(dz.StoreError, match="can only be read"):
        Location.of(f"{server.url}/a").put(b"1")


def test_a_login_and_headers_reach_the_server(server):
    Location.of(server.url.replace("//", "//me:pw@") + "/a", {"headers": {"X-Key": "k"}}).read()
    assert server.seen[0]["Authorization"] == "Basic " + base64.b64encode(b"me:pw").decode()
    assert server.seen[0]["X-Key"] == "k"


@pytest.mark.parametrize("fault", [401, 403, 404, 418, 503, "cut"])
def test_no_secret_is_in_an_error_repr_or_log(server, caplog, fault):
    caplog.set_level(logging.DEBUG)
    url = server.url.replace("//", "//me:s3cr3t-1@") + "/a?X-Goog-Signature=s3cr3t-2&pin=s3cr3t-3"
    location = Location.of(url, {**OPTIONS, "headers": {"X-Key": "s3cr3t-4"}})
    entry = location.stat()
    file = File(location, entry.size, entry.version)
    server.faults = [fault] * 20
    with pytest.raises(dz.SourceError, match=f"{server.url}/a") as caught:
        file.read()
    shown = [*traceback.format_exception(caught.value), repr(file), repr(entry), location.public_url, caplog.text]
    assert "s3cr3t" not in "".join(shown)
    assert b"s3cr3t" not in pickle.dumps(caught.value)


def test_a_public_url_ignores_a_new_signature_and_still_tells_files_apart():
    first, again, other = (
        public(f"https://host/get?id={name}&Expires={time}&Signature=s{time}") for name, time in ["a1", "a2", "b1"]
    )
    assert first == again != other
    assert public("sftp://me:p@ss@host/a") == "sftp://host/a"
    assert public("gs://b/who@where/?.csv") == "gs://b/who@where/?.csv"
