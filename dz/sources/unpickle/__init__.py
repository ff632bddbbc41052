"""Reading pickles without running them.

Allowing NumPy's and pandas' own functions by name would not be safe: `numpy.ndarray` turns any bytes into object
pointers, a dtype's state can hide that it holds objects, and a pickle can set attributes on whatever it can name. So
`machine` only records the calls that a pickle asks for, and `plain` and `frames` rebuild the known ones through public
constructors that check their input. Nothing that a file names is imported or called.
"""

from dz.sources.unpickle.load import load_all, load_array

__all__ = ["load_all", "load_array"]
