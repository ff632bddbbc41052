"""The loader's inner loops as machine code, which runs without the GIL.

Each has a NumPy twin, which serves until the kernels are loaded and wherever they cannot be. A kernel gives exactly
what its twin gives, or declines; then the twin runs, and raises if anything is amiss.

Importing Numba holds the GIL for most of a second, and compiling for several, which a training loop would feel. So
only a child process imports it: `compiler` turns `reading` and `collating` into an object file, once on each machine.
`library` loads that file, and `calls` passes arrays to it.
"""

from dz.loader.kernels.calls import Kernels
from dz.loader.kernels.library import load, load_in_background, loaded

__all__ = ["Kernels", "load", "load_in_background", "loaded"]
