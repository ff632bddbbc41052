"""A build on separate hosts, whose only storage is S3. `test_hosts.py` runs this in a network namespace of its own.

That namespace has no way out. It holds the client, the scheduler, the S3 server and a bridge. Each worker has another
namespace on that bridge, and its own empty folder in place of the one that this program works in.
"""

import contextlib
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from distributed import Client

from benchmarks import workloads
from dz.store import layout
from tests.processes import wait_until
from tests.services.proxy import Proxy
from tests.services.servers import SeaweedFs

HUB = "10.17.0.1"
SCHEDULER = f"tcp://{HUB}:8786"
NO_DASHBOARD = ["--no-dashboard", "--dashboard-address=127.0.0.1:0"]


def address_of(worker):
    return f"10.17.0.{10 + worker}"


def ip(command, inside=None):
    enter = ["nsenter", f"--net=/proc/{inside}/ns/net"] if inside else []
    subprocess.run([*enter, "ip", *command.split()], check=True)


def start(stack, command, **options):
    process = stack.enter_context(subprocess.Popen(command, text=True, **options))
    stack.callback(process.kill)
    return process


def start_worker(stack, number, folder):
    script = 'mount -t tmpfs tmpfs "$TMPDIR" && cd "$TMPDIR" && echo ready && read go && exec "$@"'
    worker = [sys.executable, "-m", "dask", "worker", SCHEDULER, f"--host={address_of(number)}", "--nthreads=1"]
    command = ["unshare", "--net", "--mount", "sh", "-c", script, "sh", *worker, "--no-nanny", *NO_DASHBOARD]
    environment = {**os.environ, "TMPDIR": str(folder)}
    process = start(stack, command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
    assert process.stdout.readline() == "ready\n"
    ip(f"link add worker{number} type veth peer name eth0 netns {process.pid}")
    ip(f"link set worker{number} master hub up")
    for setting in ("link set lo up", f"addr add {address_of(number)}/24 dev eth0", "link set eth0 up"):
        ip(setting, inside=process.pid)
    print("go", file=process.stdin, flush=True)
    return process


def held_up(proxy):
    time.sleep(0.1)
    return [request.sender for request in proxy.log if request.status is None]


def main(folder):
    layout.CHUNK_BYTES, layout.SHARD_BYTES = 64 << 10, 512 << 10
    for setting in ("link set lo up", "link add hub type bridge", f"addr add {HUB}/24 dev hub", "link set hub up"):
        ip(setting)
    with contextlib.ExitStack() as stack:
        start(stack, [sys.executable, "-m", "dask", "scheduler", f"--host={HUB}", "--port=8786", *NO_DASHBOARD])
        server = stack.enter_context(SeaweedFs(folder / "s3"))
        workers = [start_worker(stack, number, folder) for number in range(4)]
        proxy, bucket, filesystem = (
            stack.enter_context(Proxy(server.port, HUB)),
            server.new_bucket(),
            server.filesystem(),
        )
        options = {**server.options(proxy.port, host=HUB), "retry_delay": 0.02, "retry_attempts": 1000}
        options["lease_seconds"] = 300
        workloads.write_csv("wide", str(folder / "in.csv"), 4000)
        filesystem.put_file(folder / "in.csv", f"{bucket}/in.csv")
        pipeline = workloads.wide_pipeline(f"{bucket}/in.csv", shuffle=True, storage_options=options)
        pipeline.write(folder / "local", progress=False)

        client = stack.enter_context(Client(SCHEDULER, timeout=120, set_as_default=False))
        client.wait_for_workers(4, timeout=120)
        assert not any(client.run(os.path.exists, str(folder / "in.csv")).values())
        proxy.fail("down", -1, methods="PUT", match="/x/c/", after=6)  # This holds the build up in mid-write.
        with ThreadPoolExecutor(1) as pool:
            settings = {"client": client, "memory": "2MB", "storage_options": options, "progress": False}
            build = pool.submit(pipeline.write, f"{bucket}/store", **settings)
            try:
                stuck = wait_until(lambda: build.done() or held_up(proxy), 500)
                assert not build.done(), build.result()
                workers[[address_of(number) for number in range(4)].index(stuck[0])].kill()
                start_worker(stack, 4, folder)
                wait_until(lambda: any(address_of(4) in worker for worker in client.nthreads()))
            finally:
                proxy.heal()
            build.result()
        filesystem.get(f"{bucket}/store/", f"{folder}/cluster/", recursive=True)
        print(*{each.sender for each in proxy.requests() if each.is_write} - {HUB})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
