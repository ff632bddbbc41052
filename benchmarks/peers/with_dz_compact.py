from functools import partial

from benchmarks.peers import with_dz
from benchmarks.peers.with_dz import batches, first_rows  # noqa: F401

build = partial(with_dz.build, compact=True)
