"""The Numba kernels that parse large CSV files."""
