"""Any fsspec filesystem."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import fsspec

from dz.storage.backend import Buffer, Entry


class FsspecBackend:
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.protocol = url.partition("://")[0]
        self.fs = fsspec.filesystem(self.protocol, **options)

    def _entry(self, url: str, info: Mapping[str, Any]) -> Entry:
        version = next((info[key] for key in ("generation", "ETag", "mtime", "created") if info.get(key)), "")
        return Entry(url, int(info["size"]), str(version))

    def stat(self, url: str) -> Entry | None:
        try:
            info = self.fs.info(url)
        except FileNotFoundError:
            return None
        return self._entry(url, info) if info["type"] == "file" else None

    def walk(self, url: str, depth: int | None) -> Iterator[Entry]:
        root = self.fs._strip_protocol(url).rstrip("/") + "/"
        for path, info in self.fs.find(url, maxdepth=depth, detail=True).items():
            if path.startswith(root):
                yield self._entry(f"{url}/{path[len(root) :]}", info)

    def read(self, url: str, start: int, stop: int | None, version: str | None) -> bytes:
        return bytes(self.fs.cat_file(url, start=start, end=stop))

    def read_ranges(self, url: str, ranges: Sequence[tuple[int, int]], version: str | None) -> list[memoryview]:
        return [memoryview(self.read(url, start, stop, version)) for start, stop in ranges]

    def read_into(self, url: str, targets: Sequence[tuple[int, memoryview]], version: str | None) -> None:
        ranges = [(offset, offset + len(buffer)) for offset, buffer in targets]
        for (_, buffer), data in zip(targets, self.read_ranges(url, ranges, version), strict=True):
            if len(data) < len(buffer):
                raise EOFError
            buffer[:] = data

    def put(self, url: str, parts: Iterable[Buffer], sync: bool) -> None:
        self.fs.pipe_file(url, b"".join(bytes(part) for part in parts))

    def delete(self, urls: Sequence[str]) -> None:
        for url in urls:
            if self.stat(url):
                self.fs.rm_file(url)

    def delete_tree(self, url: str) -> None:
        self.delete([entry.url for entry in self.walk(url, None)])
