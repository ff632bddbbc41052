"""Servers of S3's and Azure's protocols that others wrote, on loopback. `install.sh` fetches them.

Benchmarks use this too, so it does not need pytest.
"""

import base64
import contextlib
import json
import os
import signal
import socket
import subprocess
import time
import urllib.error
import urllib.request
import uuid
from pathlib import Path

from tests.support import ROOT

INSTALLED = Path(os.environ.get("DZ_TEST_SERVERS") or ROOT / ".venv-servers")
WEED = INSTALLED / "conda/bin/weed"
AZURITE = INSTALLED / "npm/node_modules/azurite/dist/src/blob/main.js"

# Without these, botocore looks for credentials in the home folder and then at the cloud's metadata address.
CLIENT_ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_DEFAULT_REGION": "us-east-1",
}


def free_ports(count, first):
    """Below the range from which the kernel gives ports to clients, so that they stay free while a server restarts."""
    ports = []
    for port in range(first + os.getpid() % 300 * 20, 32_768):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            ports.append(port)
        if len(ports) == count:
            return ports
    raise OSError("no free ports")


class Server:
    """A process that keeps its objects in `folder`, so that it can be stopped and started again."""

    port: int
    environment: dict[str, str]

    def __init__(self, folder):
        self.folder, self.process = Path(folder), None
        self.folder.mkdir(parents=True, exist_ok=True)
        os.environ.update(CLIENT_ENVIRONMENT)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.stop(signal.SIGKILL)

    def start(self):
        with open(self.folder / "log", "ab") as log:
            environment = {"PATH": os.environ["PATH"], "HOME": str(self.folder), **self.environment}
            self.process = subprocess.Popen(self.command(), cwd=self.folder, env=environment, stdout=log, stderr=log)
        deadline = time.monotonic() + 90
        while not self.is_ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop(signal.SIGKILL)
                raise RuntimeError(f"The server did not start:\n{(self.folder / 'log').read_text()[-3000:]}")
            time.sleep(0.1)

    def stop(self, how=signal.SIGTERM):
        """By default it has the time to save what it holds."""
        self.process.send_signal(how)
        self.process.wait()

    def is_ready(self):
        try:
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                f"http://127.0.0.1:{self.port}", timeout=5
            )
        except urllib.error.HTTPError as refusal:
            return refusal.code < 500
        except OSError:
            return False
        return True

    def new_bucket(self):
        """Make an empty bucket, and return its URL."""
        url = f"{self.protocol}://bucket-{uuid.uuid4().hex[:10]}"
        self.filesystem().mkdir(url)
        return url

    def filesystem(self):
        """fsspec's own way to the server, with nothing of dz in it."""
        import fsspec

        return fsspec.filesystem(self.protocol, use_listings_cache=False, **self.options(self.port))


class SeaweedFs(Server):
    """S3. Its logins are "writer", "reader", who may not write, and "wrong", which it does not know."""

    protocol = "s3"

    def __init__(self, folder):
        super().__init__(folder)
        self.port, *self.other_ports = free_ports(8, first=20_000)
        # Its filer keeps its database in the working folder. Each bucket gets one small volume, and not seven.
        self.environment = {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
        identities = [
            {"name": name, "credentials": [{"accessKey": name, "secretKey": f"s3cr3t-{name}"}], "actions": actions}
            for name, actions in {"writer": ["Admin", "Read", "List", "Write"], "reader": ["Read", "List"]}.items()
        ]
        (self.folder / "identities.json").write_text(json.dumps({"identities": identities}))

    def command(self):
        names = [
            "s3.port.grpc",
            *(f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")),
        ]
        return [
            WEED,
            "server",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-master.telemetry=false",
            "-master.peers=none",
            "-master.electionTimeout=200ms",
            "-master.volumeSizeLimitMB=1000",
            "-volume.max=500",
            "-volume.minFreeSpace=100MiB",
            "-volume.preStopSeconds=0",
            "-dir=.",
            "-filer.localSocket=filer.sock",
            "-s3",
            "-s3.config=identities.json",
            "-s3.localSocket=s3.sock",
            "-s3.port.iceberg=0",
            f"-s3.port={self.port}",
            *(f"-{name}={port}" for name, port in zip(names, self.other_ports, strict=True)),
        ]

    def stop(self, how=None):
        """It writes all to its files at once, and would take half a minute to end in any other way."""
        super().stop(signal.SIGKILL)
        for port in self.other_ports:
            for leftover in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                leftover.unlink()

    def options(self, port, login="writer", host="127.0.0.1"):
        key = "writer" if login == "wrong" else login
        return {"key": key, "secret": f"s3cr3t-{login}", "endpoint_url": f"http://{host}:{port}"}


class Azurite(Server):
    """Azure's blobs, with the same three logins."""

    protocol = "az"
    ACCOUNT = "account"

    def __init__(self, folder):
        super().__init__(folder)
        (self.port,) = free_ports(1, first=26_500)
        self.environment = {"AZURITE_ACCOUNTS": f"{self.ACCOUNT}:{self._key('writer')}"}

    def command(self):
        flags = ["--disableTelemetry", "--silent", "--skipApiVersionCheck", "--disableProductStyleUrl"]
        return ["node", AZURITE, "--blobHost", "127.0.0.1", "--blobPort", str(self.port), "--location", ".", *flags]

    def options(self, port, login="writer", host="127.0.0.1"):
        from azure.storage.blob import ResourceTypes, generate_account_sas

        credential = f"AccountName={self.ACCOUNT};AccountKey={self._key(login)}"
        if login == "reader":
            everything = ResourceTypes(service=True, container=True, object=True)
            token = generate_account_sas(self.ACCOUNT, self._key("writer"), everything, "rl", "2099-01-01T00:00:00Z")
            credential = f"SharedAccessSignature={token}"
        return {"connection_string": f"{credential};BlobEndpoint=http://{host}:{port}/{self.ACCOUNT}"}

    @staticmethod
    def _key(login):
        return "s3cr3tAA" + base64.b64encode(login.encode()).decode()
