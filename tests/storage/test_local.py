"""What macOS needs of the local backend, with its system calls stood in for."""

import errno
import fcntl
import os

from dz.storage import Location, local

DATA = bytes(range(256))


def test_no_system_call_asks_for_more_than_macos_allows(tmp_path, monkeypatch):
    sizes, pread, preadv = [], os.pread, os.preadv
    monkeypatch.setattr(local, "_MAX_READ_BYTES", 100)
    monkeypatch.setattr(os, "pread", lambda fd, size, start: sizes.append(size) or pread(fd, size, start))
    monkeypatch.setattr(
        os, "preadv", lambda fd, into, start: sizes.append(sum(map(len, into))) or preadv(fd, into, start)
    )
    (tmp_path / "a").write_bytes(DATA)
    assert Location.of(tmp_path / "a").read() == DATA
    assert b"".join(Location.of(tmp_path / "a").read_ranges([(0, 60), (60, 256)])) == DATA
    assert max(sizes) == 100


def test_a_put_flushes_the_drives_cache_where_there_is_a_call_for_that(tmp_path, monkeypatch):
    calls = []

    def control(fd, command):
        calls.append(command)
        if len(calls) > 1:
            raise OSError(errno.ENOTSUP, "not on this mount")

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda fd: calls.append("fsync"))
    Location.of(tmp_path / "a").put(DATA)
    assert calls == [51, 51, "fsync"]
