"""A small build with every kind of stage, and a program that runs it in child processes which kill themselves.

For each line of JSON on its input the program forks, so that a kill costs no imports, and prints the child's status.
"""

import importlib
import itertools
import json
import os
import pkgutil
import signal
import sys
import warnings

import dz
from dz.storage import Location
from dz.store import layout

SIZES = {"CHUNK_BYTES": 256, "SHARD_BYTES": 512}


def csv(number):
    return ("a,b,y\n" + "".join(f"{number}{row}.5,{'pqr'[row % 3]},{row}\n" for row in range(20))).encode()


def write(folder, options, mode, every_stage):
    pipeline = dz.read_csv(f"{folder}/in/*.csv", storage_options=options).target("y")
    if every_stage:
        pipeline = pipeline.split({"train": 0.8, "val": 0.2}).standardize("a").shuffle()
    pipeline = pipeline.one_hot("b").select(x=dz.features(), y="y")
    return pipeline.write(f"{folder}/s", mode=mode, storage_options=options, progress=False)


def write_with_tables(folder, store):
    """The steps that keep a table, cuts or a group's last rows from one pass to the next."""
    keys = {"by": "shop", "order": "day"}
    pipeline = (
        dz.read_csv(f"{folder}/sales.csv")
        .join(dz.read_csv(f"{folder}/shops.csv"), on="shop", how="inner")
        .split_at("day", {"val": 15})
        .impute("price", "forward", **keys)
        .lag("price", 1, **keys)
        .rolling("price", 3, **keys)
        .target_encode("town", "sold")
    )
    with warnings.catch_warnings(action="ignore", category=dz.DzWarning):
        return pipeline.write(f"{folder}/{store}", progress=False)


def die_at(number):
    """SIGKILL this process half-way through its `number`-th write or delete."""
    numbers, put, delete, delete_tree = itertools.count(), Location.put, Location.delete, Location.delete_tree

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def dying():
        yield bytes(1 << 19)
        die()

    def put_or_die(self, data, **options):
        put(self, dying() if next(numbers) == number else data, **options)

    def delete_or_die(self, urls=None):
        if next(numbers) == number:
            delete(self, urls[::2] if urls else [])
            die()
        delete(self, urls)

    def delete_tree_or_die(self):
        if next(numbers) == number:
            delete(self, sorted(entry.url for entry in self.walk())[::2])
            die()
        delete_tree(self)

    Location.put, Location.delete, Location.delete_tree = put_or_die, delete_or_die, delete_tree_or_die


def main():
    vars(layout).update(SIZES)
    os.fsync = lambda fd: None  # A kill loses nothing that the kernel has.
    packages = [importlib.import_module(name) for name in ("dz.api", "dz.execute", "dz.steps", "dz.sources.csv")]
    modules = [module.name for each in packages for module in pkgutil.iter_modules(each.__path__, f"{each.__name__}.")]
    for name in [*modules, "dz.storage.gcs", "dask.threaded", "pandas"]:
        importlib.import_module(name)
    for line in sys.stdin:
        number, function, *arguments = json.loads(line)
        if not os.fork():
            die_at(number)
            globals()[function](*arguments)
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)


if __name__ == "__main__":
    main()
