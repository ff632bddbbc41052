"""A stand-in for the JSON API of GCS on loopback, with its objects on disk. It was never compared with real GCS.

`python fake_gcs.py FOLDER` prints its port and serves until its input closes. `tests.buckets.serve` starts it,
and steers it through `/control`, whose requests are neither logged, delayed nor spoiled.
"""

import asyncio
import base64
import bisect
import contextlib
import itertools
import json
import os
import re
import sys
import threading
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import parse_qsl, unquote

import google_crc32c
from aiohttp import web

PAGE = 1000
BATCHED_DELETE = re.compile(r"DELETE /storage/v1/b/([^/]+)/o/([^ ?]+)\??(\S*)")
MESSAGES = {
    401: "Anonymous caller does not have storage.objects.get access to the Google Cloud Storage object.",
    403: "The caller does not have storage.objects.get access to the Google Cloud Storage object.",
    412: "At least one of the pre-conditions you specified did not hold.",
    416: "The requested range cannot be satisfied.",
}


@dataclass
class Blob:
    path: Path
    size: int = 0
    crc: int = 0
    generation: str = ""
    encoding: str | None = None

    def append(self, data):
        with self.path.open("ab") as file:
            file.write(data)
        self.size, self.crc = self.size + len(data), google_crc32c.extend(self.crc, data)

    @property
    def crc32c(self):
        return base64.b64encode(self.crc.to_bytes(4, "big")).decode()


@dataclass
class Bucket:
    name: str
    latency: float = 0.0
    token: str | None = None
    payer: str | None = None
    blobs: dict = field(default_factory=dict)
    names: list = field(default_factory=list)  # Sorted, for listings.
    faults: list = field(default_factory=list)
    log: list = field(default_factory=list)
    active: int = 0
    released: asyncio.Event = field(default_factory=asyncio.Event)

    def describe(self, name):
        blob, time = self.blobs[name], "2020-01-01T00:00:00.000Z"
        about = {"kind": "storage#object", "bucket": self.name, "name": name, "timeCreated": time, "updated": time}
        return {**about, "size": str(blob.size), "generation": blob.generation, "crc32c": blob.crc32c}

    def allows(self, name, query):
        now = self.blobs[name].generation if name in self.blobs else "0"
        return query.get("ifGenerationMatch", now) == now

    def remove(self, name):
        if name not in self.blobs:
            return False
        self.blobs.pop(name).path.unlink(missing_ok=True)
        del self.names[bisect.bisect_left(self.names, name)]
        return True

    def next_fault(self, method, name):
        for fault in self.faults:
            if fault["count"] and fault["method"] in (None, method) and re.search(fault["match"], name):
                if not fault["after"]:
                    fault["count"] -= 1
                    return fault["kind"]
                fault["after"] -= 1
        return None


def error(status, message=None):
    message = message or MESSAGES.get(status, "Injected fault.")
    return web.json_response({"error": {"code": status, "message": message}}, status=status)


class Download(web.StreamResponse):
    """A range of a file, sent by the kernel."""

    def __init__(self, path, start, stop, **options):
        super().__init__(**options)
        self.file, self.start, self.content_length = path.open("rb"), start, stop - start

    async def send(self, request, count):
        with self.file, contextlib.suppress(ConnectionError, RuntimeError):
            await self.prepare(request)
            if count and request.transport:
                await asyncio.get_running_loop().sendfile(request.transport, self.file, self.start, count)


class Server:
    def __init__(self, folder):
        self.folder, self.buckets, self.uploads = Path(folder), {}, {}
        self.generations = itertools.count(1_700_000_000_000_000)

    def new_blob(self, data=b""):
        blob = Blob(self.folder / uuid.uuid4().hex)
        blob.append(data)
        return blob

    def commit(self, bucket, name, blob, query=(), claimed_hash=None):
        if claimed_hash not in (None, f"crc32c={blob.crc32c}"):
            blob.path.unlink()
            return error(400, "Provided CRC32C doesn't match calculated CRC32C.")
        if not bucket.allows(name, dict(query)):
            blob.path.unlink()
            return error(412)
        bucket.remove(name)
        blob.generation, bucket.blobs[name] = str(next(self.generations)), blob
        bisect.insort(bucket.names, name)
        return web.json_response(bucket.describe(name))

    async def control(self, request):
        action, name, body = request.match_info["action"], request.match_info["bucket"], await request.read()
        bucket, query, result = self.buckets.setdefault(name, Bucket(name)), request.query, None
        match action:
            case "latency":
                bucket.latency = json.loads(body)
            case "require":
                bucket.token, bucket.payer = json.loads(body)
            case "fault":
                bucket.faults.append(json.loads(body))
            case "heal":
                bucket.faults.clear()
                bucket.released.set()
                bucket.released = asyncio.Event()
            case "log":
                result, bucket.log = bucket.log, []
            case "names":
                result = bucket.names
            case "path":
                result = str(bucket.blobs[query["name"]].path)
            case "put":
                blob = self.new_blob(body)
                blob.encoding = query.get("encoding")
                self.commit(bucket, query["name"], blob)
            case "link":
                blob = Blob(self.folder / uuid.uuid4().hex, os.path.getsize(query["path"]))
                blob.path.symlink_to(query["path"])
                self.commit(bucket, query["name"], blob)
            case "delete":
                bucket.remove(query["name"])
            case "drop":
                bucket.released.set()
                for key in bucket.names[::-1]:
                    bucket.remove(key)
                del self.buckets[name]
        return web.json_response(result)

    async def handle(self, request):
        body, path = await request.read(), request.raw_path.partition("?")[0]
        batch = BATCHED_DELETE.findall(body.decode()) if "/batch/" in path[:7] else []
        found = re.fullmatch(r"(?:/upload|/download)?/storage/v1/b/([^/]+)(/o/?)?(.*)", path)
        if not batch and not found:
            return error(400, "This stand-in does not serve that.")
        bucket = self.buckets.get(batch[0][0] if batch else found[1])
        if bucket is None:
            return error(404, "The specified bucket does not exist.")
        query = request.query
        name = unquote(batch[0][1] if batch else found[3]) or query.get("name") or query.get("prefix", "")
        source, rewrites, target = found[3].partition(f"/rewriteTo/b/{bucket.name}/o/") if found else ("", "", "")
        if rewrites:
            kind, name = "write", unquote(target)
        elif path.startswith("/upload/"):
            kind = "write"
        elif batch or request.method == "DELETE":
            kind = "delete"
        else:
            kind = "read" if query.get("alt") == "media" else "list" if found[2] and not found[3] else "stat"
        entry = {"kind": kind, "method": request.method, "name": name, "range": request.headers.get("Range")}
        entry.update(sent=0, received=len(body), concurrent=bucket.active + 1, stalled=False)
        bucket.log.append(entry)
        fault = bucket.next_fault(request.method, name)
        bucket.active += 1
        try:
            if bucket.latency:
                await asyncio.sleep(bucket.latency)
            if fault == "stall":
                entry["stalled"] = True
                await bucket.released.wait()
                fault = 503
        finally:
            bucket.active -= 1
        if isinstance(fault, int):
            return error(fault)
        if bucket.token and request.headers.get("Authorization") != f"Bearer {bucket.token}":
            return error(401)
        payers = [query.get("userProject"), *(dict(parse_qsl(call[2])).get("userProject") for call in batch)]
        if bucket.payer and set(payers) != {bucket.payer}:
            return error(400, "Bucket is a requester pays bucket but no user project provided.")
        if fault == "flip" and body:
            body = body[:-1] + bytes([body[-1] ^ 1])
        if batch:
            reply = self.delete_many(bucket, [unquote(key) for _, key, _ in batch], fault)
        elif rewrites:
            reply = self.rewrite(bucket, unquote(source), name)
        elif kind == "write":
            reply = self.upload(request, bucket, body[: len(body) // 2] if fault == "short" else body)
        elif kind == "list":
            reply = self.listing(bucket, query)
        elif not name:
            reply = web.json_response({"kind": "storage#bucket", "name": bucket.name})
        else:
            reply = self.object(request, bucket, name, fault)
        return await self.deliver(request, reply, fault, entry)

    async def deliver(self, request, reply, fault, entry):
        is_download = isinstance(reply, Download)
        if fault == "lost_reply":
            if is_download:
                reply.file.close()
            return error(503)
        if is_download:
            entry["sent"] = reply.content_length // 2 if fault == "cut" else reply.content_length
            await reply.send(request, entry["sent"])
        if fault == "cut" and request.transport:
            request.transport.close()
        return reply

    def object(self, request, bucket, name, fault):
        blob, query = bucket.blobs.get(name), request.query
        if blob is None or query.get("generation", blob.generation) != blob.generation:
            return error(404, f"No such object: {bucket.name}/{name}")
        if not bucket.allows(name, query):
            return error(412)
        if request.method == "DELETE":
            bucket.remove(name)
            return web.Response(status=204)
        if query.get("alt") != "media":
            return web.json_response(bucket.describe(name))
        headers, start, stop = {"X-Goog-Generation": blob.generation}, 0, blob.size
        if blob.encoding:
            headers["Content-Encoding"] = blob.encoding
        if wanted := request.headers.get("Range"):
            first, last = wanted.removeprefix("bytes=").split("-")
            start = int(first) if first else max(0, blob.size - int(last))
            stop = min(blob.size, int(last) + 1) if first and last else blob.size
            if start >= stop:
                return error(416)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{blob.size}"
        stop = (start + stop) // 2 if fault == "short" else stop
        return Download(blob.path, start, stop, status=206 if wanted else 200, headers=headers)

    def listing(self, bucket, query):
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
        at = bisect.bisect_left(bucket.names, max(prefix, query.get("pageToken", "")))
        page = {"kind": "storage#objects", "items": [], "prefixes": []}
        while at < len(bucket.names) and (name := bucket.names[at]).startswith(prefix):
            if len(page["items"]) + len(page["prefixes"]) >= min(PAGE, int(query.get("maxResults", PAGE))):
                page["nextPageToken"] = name
                break
            if delimiter and (end := name.find(delimiter, len(prefix))) >= 0:
                page["prefixes"].append(name[: end + 1])
                at = bisect.bisect_left(bucket.names, name[: end + 1] + "\U0010ffff")
            else:
                page["items"].append(bucket.describe(name))
                at += 1
        return web.json_response({key: value for key, value in page.items() if value})

    def upload(self, request, bucket, body):
        query, claimed = request.query, request.headers.get("X-Goog-Hash")
        if "upload_id" in query:
            return self.continue_upload(request, bucket, body)
        if query["uploadType"] == "media":
            return self.commit(bucket, query["name"], self.new_blob(body), query, claimed)
        if query["uploadType"] == "resumable":
            key = uuid.uuid4().hex
            self.uploads[key] = query, self.new_blob()
            return web.Response(headers={"Location": str(request.url.update_query(upload_id=key))})
        boundary = b"--" + request.headers["Content-Type"].split("boundary=")[1].strip('"').encode()
        about, data = (part.split(b"\n\n", 1)[1][:-1] for part in body.split(boundary)[1:3])
        return self.commit(bucket, json.loads(about)["name"], self.new_blob(data), query)

    def continue_upload(self, request, bucket, body):
        key = request.query["upload_id"]
        if key not in self.uploads:
            return error(410, "No such upload.")
        query, blob = self.uploads[key]
        if blob.generation:
            return web.json_response(bucket.describe(query["name"]))
        if request.method == "DELETE":
            self.uploads.pop(key)[1].path.unlink()
            return web.Response(status=499)
        start, total = re.fullmatch(r"bytes (?:(\d+)-\d+|\*)/(\d+|\*)", request.headers["Content-Range"]).groups()
        if start:
            if int(start) > blob.size:
                return error(400, "The upload has a gap.")
            blob.append(body[blob.size - int(start) :])
        if total == "*" or blob.size < int(total):
            return web.Response(status=308, headers={"Range": f"bytes=0-{blob.size - 1}"} if blob.size else {})
        reply = self.commit(bucket, query["name"], blob, query, request.headers.get("X-Goog-Hash"))
        if reply.status != 200:
            del self.uploads[key]
        return reply

    def rewrite(self, bucket, source, target):
        if source not in bucket.blobs:
            return error(404, f"No such object: {bucket.name}/{source}")
        self.commit(bucket, target, self.new_blob(bucket.blobs[source].path.read_bytes()))
        return web.json_response({"done": True, "resource": bucket.describe(target)})

    def delete_many(self, bucket, names, fault):
        if len(names) > 100:
            return error(400, "A batch holds at most 100 calls.")
        done = len(names) // 2 if fault == "short" else len(names)
        codes = [204 if bucket.remove(name) else 404 for name in names[:done]] + [503] * (len(names) - done)
        body = "".join(f"--B\r\n\r\nHTTP/1.1 {code} Status\r\n\r\n" for code in codes) + "--B--"
        return web.Response(body=body.encode(), headers={"Content-Type": "multipart/mixed; boundary=B"})


async def main(folder):
    server, app = Server(folder), web.Application(client_max_size=2**31)
    app.router.add_post("/control/{bucket}/{action}", server.control)
    app.router.add_route("*", "/{tail:.*}", server.handle)
    runner = web.AppRunner(app, access_log=None, read_bufsize=1 << 20)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
    print(runner.addresses[0][1], flush=True)
    await asyncio.Event().wait()


def exit_with_parent():
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=exit_with_parent, daemon=True).start()
    asyncio.run(main(sys.argv[1]))
