"""The release of this package. The store's format has a version of its own, in `dz.store.manifest`."""

__version__ = "0.2.0"
