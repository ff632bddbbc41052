"""Naming the right call, for a user who has left out a link of `pipeline.write(path)[split].loader(n).torch()`."""

from typing import TYPE_CHECKING, Any, ClassVar

_ADAPTERS = ("torch", "jax", "keras", "tensorflow")


class LeadsToLoader:
    """Something from which calls lead to a `Loader`. Its `AttributeError` spells them out."""

    _way_to_loader: ClassVar[str]

    if not TYPE_CHECKING:  # A type checker would take any attribute for granted.

        def __getattr__(self, name: str) -> Any:
            if name != "loader" and name not in _ADAPTERS:
                return object.__getattribute__(self, name)  # Python's own error, or that of a property which failed.
            call = self._way_to_loader if name == "loader" else f"{self._way_to_loader}.{name}(…)"
            raise AttributeError(f"A {type(self).__name__} has no attribute {name!r}. Write {call}.")
