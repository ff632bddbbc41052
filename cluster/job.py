"""Build a store from CSV files on a running Dask cluster. Put your own steps in `pipeline`.

Whatever stops the job, run the same command again: it keeps what was finished.
"""

import argparse
import json
import sys
from pathlib import Path

import dask
from distributed import Client

import dz


def pipeline(source: str, target: str, storage_options: dict | None) -> dz.Pipeline:
    return (
        dz.read_csv(source, storage_options=storage_options)
        .target(target)
        .split({"train": 0.9, "val": 0.1})
        .impute(dz.numeric())
        .standardize(dz.numeric())
        .one_hot(dz.categorical())
        .shuffle(seed=0)
        .select(x=dz.features(), y=target)
    )


def new_parser(description: str | None) -> argparse.ArgumentParser:
    """The arguments of the build, which every launcher takes."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("source", help="CSV files: a file, a folder or a glob")
    parser.add_argument("store")
    parser.add_argument("--target", required=True, help="the column to predict")
    parser.add_argument("--mode", choices=["create", "append", "overwrite"], default="create")
    # A file, because a command line is visible to every user of the machine.
    parser.add_argument("--storage-options", type=Path, metavar="FILE", help="a JSON file of options for fsspec")
    parser.add_argument("--wait", type=float, default=900, metavar="SECONDS", help="for the cluster (default: 900)")
    return parser


def build(client: Client, arguments: argparse.Namespace) -> None:
    """Start as soon as there is one worker; the others join in when they are up."""
    options = json.loads(arguments.storage_options.read_text()) if arguments.storage_options else None
    try:
        client.wait_for_workers(1, timeout=arguments.wait)
    except TimeoutError:
        sys.exit(f"No worker joined within {arguments.wait:g} seconds. Check the workers' logs, or raise --wait.")
    try:
        recipe = pipeline(arguments.source, arguments.target, options)
        with dask.config.set({"dz.no-workers-timeout": arguments.wait}):
            store = recipe.write(arguments.store, mode=arguments.mode, client=client, storage_options=options)
    except dz.DzError as error:
        sys.exit(f"{type(error).__name__}: {error}")
    for name, split in store.items():
        print(f"{name}: {len(split):,} rows")


def main() -> None:
    parser = new_parser(__doc__)
    address = dask.config.get("scheduler-address", None)
    parser.add_argument(
        "--scheduler", default=address, required=not address, metavar="ADDRESS", help="or set DASK_SCHEDULER_ADDRESS"
    )
    arguments = parser.parse_args()
    try:
        client = Client(arguments.scheduler, timeout=arguments.wait)
    except OSError:
        sys.exit(f"No scheduler answered at {arguments.scheduler}. Check the address, and that you are on its network.")
    with client:
        build(client, arguments)


if __name__ == "__main__":
    main()
