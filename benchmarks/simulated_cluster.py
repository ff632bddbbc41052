"""The bucket and the workers of `simulation.py`: one process, which the client reaches through a pipe.

Tasks arrive pickled and are run by dz's own code, down to the functions that would touch many rows. Those are replaced
by ones that return what the real ones would for rows like a small real sample, and that count their requests. Small
objects, such as lists of pieces, are really written. Of a large one only the size is kept.
"""

import contextlib
import functools
import multiprocessing
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import msgspec
import numpy as np

from benchmarks import workloads
from dz.core.rows import SCAN_BYTES, Concat, Rows, Sliced
from dz.core.schema import row_bytes
from dz.core.units import ceil_div
from dz.execute import fit, pieces, runner, shuffle, split
from dz.execute.shard_writer import ShardWriter
from dz.sources.csv.task import BlockReport, ParseJob
from dz.sources.text_files.blocks import SEGMENT_BYTES, FileBlock
from dz.storage import File, Location, remote, transfers
from dz.storage.backend import ABSENT, Capabilities, ChangedError, Entry
from dz.storage.scratch import Frame, FrameRows, StagedRows
from dz.storage.service import ListingPage, Service
from dz.store.layout import shard_key

SOURCE, STORE = "simulated://bucket/in/*.csv", "simulated://bucket/store"
FILE_BYTES = 1_000_000_000
THREADS, WORKER_BYTES = 4, 15 << 30  # Of each worker, as in cluster/daskjob.yaml.
_SAMPLE_ROWS = 20_000
_BYTES_A_SECOND = 50e6  # What a thread reads. It steers how many items the runner puts into a task.
_PAGE = 1000


@dataclass
class Totals:
    tasks: int = 0
    shards: int = 0
    reads: int = 0
    writes: int = 0
    client_requests: int = 0
    most_scratch_bytes: int = 0
    parsed_rows: int = 0
    written_rows: int = 0


class Bucket:
    """The requests of a `Service`. An object is its bytes, or only its size; an input file reads as the sample."""

    def __init__(self, sample: bytes, totals: Totals) -> None:
        self.sample, self.totals = sample, totals
        self.folders: dict[str, dict[str, bytes | int]] = defaultdict(dict)
        self.listings: dict[str, list[str]] = {}
        self.summaries: dict[bytes, bytes] = {}
        self.scratch_bytes = 0

    def folder_of(self, url: str) -> dict[str, bytes | int]:
        return self.folders[url.partition("/c/")[0] + "/" if "/c/" in url else url.rpartition("/")[0] + "/"]

    def keep(self, url: str, content: bytes | int) -> None:
        self.delete(url)
        self.folder_of(url)[url] = content
        if "/scratch/" in url:
            self.scratch_bytes += self.stat(url).size
            self.totals.most_scratch_bytes = max(self.totals.most_scratch_bytes, self.scratch_bytes)

    def stat(self, url: str) -> Entry | None:
        content = self.folder_of(url).get(url)
        return None if content is None else Entry(url, content if isinstance(content, int) else len(content), "1")

    def list_folder(self, url: str, depth: int | None, token: str | None) -> ListingPage:
        prefix, start = url.rstrip("/") + "/", int(token or 0)
        if not token:
            below = (folder for name, folder in self.folders.items() if name.startswith(prefix))
            self.listings[prefix] = [name for folder in below for name in folder]
        names = self.listings[prefix]
        more = start + _PAGE < len(names)
        return ListingPage(list(map(self.stat, names[start : start + _PAGE])), (), str(start + _PAGE) if more else None)

    def read(self, url: str, start: int, stop: int | None, version: str | None) -> bytes:
        content = self.folder_of(url).get(url)
        if content is None:
            raise FileNotFoundError
        if isinstance(content, bytes):
            return content[start:stop]
        return self.sample[start:stop] if stop <= len(self.sample) else bytes(stop - start)

    def put(self, url: str, data: bytes, replacing: str | None) -> str:
        if replacing == ABSENT and self.stat(url):
            raise ChangedError
        # The stand-in summaries are all alike, and so take the room of one.
        self.keep(url, self.summaries.setdefault(data, data) if url.endswith("/summaries") else data)
        return "1"

    def delete(self, *urls: str) -> None:
        for url in urls:
            if "/scratch/" in url and (entry := self.stat(url)):
                self.scratch_bytes -= entry.size
            self.folder_of(url).pop(url, None)


def use_bucket(request: Any) -> None:
    """Send this process's requests for `simulated://` to `request(name, *arguments)`."""

    class SimulatedService(Service):
        capabilities = Capabilities(concurrency=32, pinned_reads=True, conditional_puts=True)
        deletes_per_request = 100
        stat, list_folder, read, delete = (
            staticmethod(functools.partial(request, name)) for name in ("stat", "list_folder", "read", "delete")
        )

        def connect(self) -> None:
            pass

        def put(self, url: str, segment: transfers.UploadSegment, replacing: str | None) -> str:
            return request("put", url, bytes(segment.data), replacing)

        def delete_if(self, url: str, version: str) -> None:
            request("delete", url)

    real = remote.service_for
    remote.service_for = lambda url: SimulatedService if url.startswith("simulated://") else real(url)
    transfers.SEGMENT_BYTES = 1 << 28  # So that every put is one request, and the real ones are counted by `Workers`.


class Workers:
    """Puts the stand-ins in place, and runs tasks."""

    def __init__(self, folder: Path, files: int) -> None:
        self.totals, self.seconds, self.folder = Totals(), 0.0, folder
        self.segment_bytes = transfers.SEGMENT_BYTES
        workloads.write_csv("wide", str(folder / "sample.csv"), _SAMPLE_ROWS)
        self.bucket = Bucket((folder / "sample.csv").read_bytes(), self.totals)
        for number in range(files):
            self.bucket.keep(SOURCE.replace("*", f"{number:05}"), FILE_BYTES)
        use_bucket(self.own_request)
        self.parsed: Any = None
        self.known: dict[Any, Any] = {}
        self.real = SimpleNamespace(
            parse=ParseJob.__call__, summarise=fit._FitPass.summarise, write=ShardWriter.__call__, scan=FrameRows.scan
        )
        ParseJob.__call__ = lambda job, blocks, out: self.parse(job, blocks, out)
        ShardWriter.__call__ = lambda writer, job: self.write(writer, job)
        FrameRows.scan = lambda rows, *arguments: self.scan(rows, *arguments)
        fit._FitPass.summarise = lambda fit_pass, job: self.summarise(fit_pass, job)
        split._count = self.count
        shuffle._scatter_rows, shuffle._sort_partition = self.scatter, self.sort

    def own_request(self, name: str, *arguments: Any) -> Any:
        self.totals.writes += name == "put"
        self.totals.reads += name != "put"
        return getattr(self.bucket, name)(*arguments)

    def run(self, code: bytes, batch: bytes) -> tuple[float, bytes]:
        self.totals.tasks, self.seconds = self.totals.tasks + 1, 0.0
        outcomes = runner.run_batch(code, batch)[1]
        return self.seconds, outcomes

    def charge_reading(self, rows: Rows) -> None:
        self.seconds += len(rows) * row_bytes(rows.schema) / _BYTES_A_SECOND
        self.totals.reads += _reads(rows)

    def staged(self, out: Location, frame_rows: list[int], bytes_of_a_row: float) -> list[Frame]:
        ends = np.cumsum([0, *frame_rows]) * round(bytes_of_a_row)
        self.bucket.keep(out.url, int(ends[-1]))
        self.totals.writes += ceil_div(int(ends[-1]), self.segment_bytes) + 1
        return list(map(Frame, frame_rows, ends[:-1].tolist(), ends[1:].tolist(), ends[1:].tolist()))

    def parse(self, job: ParseJob, blocks: list[FileBlock], out: Location) -> Any:
        if self.parsed is None:
            sample, self.sample_out = Location.of(self.folder / "sample.csv"), Location.of(self.folder / "staged")
            file = File(sample, *sample.stat()[1:])
            self.parsed = self.real.parse(job, [FileBlock(0, file, 0, file.size)], self.sample_out)
        (block,) = blocks
        size = block.stop - block.start
        rows, segments = size * _SAMPLE_ROWS // len(self.bucket.sample), ceil_div(size, SEGMENT_BYTES)
        self.totals.reads += segments + 3
        self.totals.parsed_rows += rows
        self.seconds += size / _BYTES_A_SECOND
        frames = self.staged(out, _shares(rows, segments), self.parsed.frames[-1].end / _SAMPLE_ROWS)
        report = BlockReport(block.start, block.stop, first_line=2, lines=rows, rows=rows)
        return msgspec.structs.replace(self.parsed, frames=frames, blocks=[report])

    def scan(self, rows: FrameRows, start: int, stop: int, columns: Any) -> Iterator[Any]:
        """Staged rows read as the sample's where they have its columns, and else as zeros."""
        if isinstance(self.bucket.folder_of(rows.location.url).get(rows.location.url), bytes):
            return self.real.scan(rows, start, stop, columns)
        if "/data/1." in rows.location.url:
            sample = FrameRows(self.sample_out, self.parsed.frames[0], rows.schema)
            return self.real.scan(sample, 0, stop - start, columns)
        random = np.random.default_rng(0)
        fields = rows.project(columns).items()
        noise = {
            name: random.normal(size=(stop - start, *field.shape)) * (field.dtype.kind == "f") for name, field in fields
        }
        return iter([{name: noise[name].astype(field.dtype) for name, field in fields}])

    def count(self, op: Any, block_rows: int, rows: Rows, out: Location) -> Any:
        blocks = np.diff([*range(0, len(rows), block_rows), len(rows)])
        self.seconds += len(rows) * 8 / _BYTES_A_SECOND  # It needs only the rows' identities, which are not read.
        return np.stack([blocks - blocks // 10, blocks // 10], axis=1).astype("<i4").tobytes()

    def summarise(self, fit_pass: Any, job: tuple[int, Rows]) -> Any:
        (_, rows), key = job, fit_pass.folder.url
        self.charge_reading(rows)
        if key not in self.known:
            self.known[key] = self.real.summarise(fit_pass, (0, rows.slice(0, self.parsed.frames[0].rows // 2)))
        return self.known[key]

    def scatter(self, columns: Any, job: Any, out: Location) -> Any:
        self.charge_reading(job.rows)
        partitions = job.partitions
        edges = np.minimum(np.arange(ceil_div(partitions, job.width) + 1) * job.width, partitions)
        # The offset keeps the rounding from always favouring the same buckets.
        shares = np.diff((edges * len(job.rows) + job.position % partitions) // partitions)
        used = np.flatnonzero(shares).tolist()
        frames = self.staged(out, shares[used].tolist(), row_bytes(job.rows.project(columns)))
        return list(zip(used, frames, strict=True))

    def sort(self, columns: Any, job: Any, out: Location) -> list[Frame]:
        rows, _ = job
        self.charge_reading(rows)
        size = row_bytes(rows.project(columns))
        return self.staged(out, _shares(len(rows), ceil_div(len(rows) * size, 2 * SCAN_BYTES)), size)

    def write(self, writer: ShardWriter, job: Any) -> Any:
        if "shard" not in self.known:
            local = ShardWriter(Location.of(self.folder / "shards"), writer.layout, writer.arrays, writer.joined, 1)
            self.known["shard"] = self.real.write(local, job)
        self.charge_reading(job.rows)
        written = msgspec.structs.replace(self.known["shard"], rows=len(job.rows))
        self.bucket.keep(job.checkpoint.url, 100)
        for spec, array in zip(writer.layout.arrays, written.arrays, strict=True):
            self.bucket.keep(f"{writer.folder.url}/{shard_key(job.split_path, spec, job.shard)}", array.nbytes)
        self.totals.writes += 1 + len(written.arrays)
        self.totals.shards += 1
        self.totals.written_rows += len(job.rows)
        return written


def _shares(total: int, count: int) -> list[int]:
    return np.diff(np.arange(count + 1) * total // count).tolist()


def _reads(rows: Rows, share: float = 1.0) -> int:
    """About the requests that scanning takes: one for a piece, and for any other frame its header and ranges."""
    if isinstance(rows, FrameRows):
        return 1
    if isinstance(rows, StagedRows):
        nbytes = int(rows.frames[-1, -1] - rows.frames[0, 1]) * share
        return len(rows.frames) + max(len(rows.frames), ceil_div(round(nbytes), transfers.MAX_RANGE_BYTES))
    if isinstance(rows, pieces.ListedPieces):
        return 1 + round(len(rows.listed) * share)
    if isinstance(rows, Sliced):
        return _reads(rows.inner, len(rows) / len(rows.inner))
    return sum(map(_reads, rows.parts)) if isinstance(rows, Concat) else _reads(rows.inner)


def _serve(pipe: Any, files: int) -> None:
    with tempfile.TemporaryDirectory(prefix="dz-benchmark-") as folder:
        workers = Workers(Path(folder), files)
        while message := pipe.recv():
            name, *arguments = message
            try:
                if name in ("run", "totals"):
                    answer = workers.run(*arguments) if name == "run" else workers.totals
                else:
                    workers.totals.client_requests += 1
                    answer = getattr(workers.bucket, name)(*arguments)
            except OSError as error:
                answer = error
            pipe.send(answer)


class SimulatedClient:
    """As much of a `distributed.Client` as dz uses. A task runs when its result is asked for."""

    status = "running"

    def __init__(self, pipe: Any, workers: int) -> None:
        self.pipe, self.workers, self.lock = pipe, workers, threading.Lock()

    def ask(self, *message: Any) -> Any:
        with self.lock:
            try:
                self.pipe.send(message)
                answer = self.pipe.recv()
            except (EOFError, ConnectionError):
                raise SystemExit("The simulated cluster has failed.") from None
        if isinstance(answer, OSError):
            raise answer
        return answer

    def submit(self, function: Any, code: bytes, batch: bytes, **options: Any) -> Any:
        return SimpleNamespace(
            status="error",
            result=lambda timeout: self.ask("run", code, batch),
            add_done_callback=lambda callback: callback(None),
        )

    def nthreads(self) -> dict[int, int]:
        return dict.fromkeys(range(self.workers), THREADS)

    def run(self, function: Any, **options: Any) -> dict[int, Any]:
        limits = {
            "memory_manager": SimpleNamespace(memory_limit=WORKER_BYTES),
            "state": SimpleNamespace(nthreads=THREADS),
        }
        return {0: function(dask_worker=SimpleNamespace(address="simulated", **limits))}

    def cancel(self, futures: Any) -> None:
        pass

    call_stack = processing = dict


@contextlib.contextmanager
def started(files: int, workers: int) -> Iterator[SimulatedClient]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=_serve, args=(theirs, files))
    process.start()
    theirs.close()
    client = SimulatedClient(ours, workers)
    use_bucket(client.ask)
    try:
        yield client
    finally:
        with contextlib.suppress(ConnectionError):
            ours.send(None)
        process.join()
