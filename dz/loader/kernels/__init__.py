"""The loader's kernels, which `dz.core.kernels` compiles and loads.

They are in `reading` and `collating`, and see only addresses. `calls` checks arrays and passes them on.
"""

from dz.core.kernels.library import KernelLibrary
from dz.loader.kernels.calls import Kernels

LIBRARY = KernelLibrary("dz.loader.kernels.reading", "dz.loader.kernels.collating", vectorize=False)


def loaded() -> Kernels | None:
    """The kernels, if they are ready."""
    return Kernels(LIBRARY.loaded) if LIBRARY.loaded else None


def load() -> Kernels | None:
    """Wait for the kernels. None if they do not work here."""
    LIBRARY.load()
    return loaded()
