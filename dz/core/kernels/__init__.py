"""Kernels: inner loops that run as machine code, without the GIL.

Each has a NumPy twin, which serves until the kernels are loaded and wherever they cannot be. A kernel gives exactly
what its twin gives, or declines, so which of the two ran is never seen.

Importing Numba holds the GIL for most of a second, and compiling for several. So only a child process imports it, once
on each machine: there `compiler` turns some modules of kernels into an object file. `library` keeps that file and loads
it, and `calling` passes arrays to it. Kernels are written in `intrinsics`.
"""
