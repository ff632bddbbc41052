"""Run the build of job.py on workers that Slurm starts. The scheduler runs in this process.

Submit it with slurm.sbatch, from a folder that all nodes share.
"""

import argparse

import job
from dask_jobqueue import SLURMCluster
from distributed import Client


def new_parser() -> argparse.ArgumentParser:
    parser = job.new_parser(__doc__)
    parser.add_argument("--interface", required=True, help="of the cluster's private network, such as ib0")
    parser.add_argument("--partition")
    parser.add_argument("--account")
    parser.add_argument("--jobs", type=int, default=8, help="one worker each")
    parser.add_argument("--cores", type=int, default=4, help="for each job")
    parser.add_argument("--memory", default="16GB", help="for each job")
    parser.add_argument("--walltime", default="04:00:00", help="for each job")
    return parser


def main() -> None:
    arguments = new_parser().parse_args()
    with (
        SLURMCluster(
            queue=arguments.partition,
            account=arguments.account,
            cores=arguments.cores,
            processes=1,
            memory=arguments.memory,
            walltime=arguments.walltime,
            interface=arguments.interface,
            scheduler_options={"dashboard_address": "127.0.0.1:0"},
            # Other users share the network. The workers read one-time TLS keys from this folder.
            security=True,
            shared_temp_directory=".",
        ) as cluster,
        Client(cluster) as client,
    ):
        cluster.scale(jobs=arguments.jobs)
        job.build(client, arguments)


if __name__ == "__main__":
    main()
