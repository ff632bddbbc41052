"""Compiling the kernels ahead of their first use."""

from dz.core import keys
from dz.loader import kernels as loader_kernels
from dz.sources.csv import kernels as csv_kernels
from dz.store import sparse

_LIBRARIES = (csv_kernels.LIBRARY, keys.LIBRARY, sparse.LIBRARY, loader_kernels.LIBRARY)


def compile_kernels() -> bool:
    """Compile the inner loops of builds and loaders for this machine now, and wait until they are loaded.

    Nothing needs this: the first large job compiles them in the background, and goes on more slowly meanwhile. Call it
    where that job should have its full speed, as when you prepare a machine or time dz.

    Returns
    -------
    bool
        Whether all of them work here. If not, the logger `dz` has said why.

    Examples
    --------
    >>> dz.compile_kernels()
    True
    """
    for library in _LIBRARIES:
        library.load_in_background()
    loaded = [library.load() for library in _LIBRARIES]
    return all(loaded)
