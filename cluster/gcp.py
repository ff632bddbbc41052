"""Start VMs on Google Cloud, run the build of job.py on them, and delete them.

The VMs get no public address, so run this on a VM of the same network, from the same image.
"""

import argparse
import asyncio
import sys

import dask
import job
from dask_cloudprovider.gcp.instances import GCPCluster, GCPScheduler, GCPWorker
from distributed import Client
from distributed.core import Status

# Container-Optimized OS has Docker already, so a VM needs no way out to the internet.
BOOT_IMAGE = "projects/cos-cloud/global/images/family/cos-stable"


def new_parser() -> argparse.ArgumentParser:
    parser = job.new_parser(__doc__)
    parser.add_argument("--project", required=True)
    parser.add_argument("--zone", required=True, help="in the bucket's region")
    parser.add_argument("--image", required=True, help="built from cluster/Dockerfile, in Artifact Registry")
    parser.add_argument("--service-account", required=True, metavar="EMAIL", help="which the VMs run as")
    parser.add_argument("--subnet", default="default", help="with Private Google Access on")
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--machine-type", default="n2-standard-4")
    parser.add_argument("--on-demand", action="store_true", help="workers that are not preemptible")
    return parser


def cluster_options(arguments: argparse.Namespace) -> dict:
    registry = arguments.image.partition("/")[0]
    return {
        "projectid": arguments.project,
        "network_projectid": arguments.project,
        "zone": arguments.zone,
        "network": arguments.subnet,
        "service_account": arguments.service_account,
        "n_workers": arguments.workers,
        "machine_type": arguments.machine_type,
        "preemptible": not arguments.on_demand,
        # Left out, these are empty strings, which GCPCluster fails to compare with 0.
        "scheduler_ngpus": 0,
        "worker_ngpus": 0,
        "source_image": BOOT_IMAGE,
        "docker_image": arguments.image,
        "bootstrap": False,
        "extra_bootstrap": [
            "export HOME=/home/dz && mkdir -p $HOME",  # The root's home is read-only.
            f"docker-credential-gcr configure-docker --registries={registry}",
            "iptables -w -A INPUT -p tcp -j ACCEPT",  # The network's firewall decides instead of the VM's own.
        ],
        # If this launcher is killed, the scheduler and then the workers stop, and their VMs shut down.
        "scheduler_options": {"idle_timeout": "30m"},
        "worker_options": {"death_timeout": 600},
    }


def cluster_class(wait: float) -> type[GCPCluster]:
    """A `GCPCluster` that waits at most `wait` seconds for a VM, and goes on without a worker that it cannot get."""

    class Scheduler(GCPScheduler):
        async def start(self) -> None:
            try:
                await asyncio.wait_for(super().start(), wait)
            except TimeoutError:
                raise TimeoutError(
                    f"no scheduler answered within {wait:g} seconds. Check --image, the firewall and the VM's serial "
                    "log, or raise --wait"
                ) from None

    class Worker(GCPWorker):
        async def start(self) -> None:
            try:
                await asyncio.wait_for(super().start(), wait)
            except Exception as error:
                print(f"Going on without {self.name}: {error!r}", file=sys.stderr)

        async def close(self) -> None:
            try:
                await super().close()
            except Exception as error:  # It may never have been made, and the others must still be deleted.
                print(f"Could not delete {self.name}: {error!r}", file=sys.stderr)
            self.status = Status.closed

    class Cluster(GCPCluster):
        # The constructor assigns its own classes and starts them at once, so these ignore what is assigned.
        scheduler_class = property(lambda self: Scheduler, lambda self, own: None)
        worker_class = property(lambda self: Worker, lambda self, own: None)

    return Cluster


def main() -> None:
    arguments = new_parser().parse_args()
    with dask.config.set({"cloudprovider.gcp.public_ingress": False}):
        try:
            cluster = cluster_class(arguments.wait)(**cluster_options(arguments))
        except RuntimeError as error:
            sys.exit(str(error))
        with cluster, Client(cluster) as client:
            job.build(client, arguments)


if __name__ == "__main__":
    main()
