"""Start VMs on Google Cloud, run the build of job.py on them, and delete them.

The VMs get no public address, so run this on a VM of the same network, from the same image.
"""

import argparse

import dask
import job
from dask_cloudprovider.gcp import GCPCluster
from distributed import Client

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


def main() -> None:
    arguments = new_parser().parse_args()
    with (
        dask.config.set({"cloudprovider.gcp.public_ingress": False}),
        GCPCluster(**cluster_options(arguments)) as cluster,
        Client(cluster) as client,
    ):
        job.build(client, arguments)


if __name__ == "__main__":
    main()
