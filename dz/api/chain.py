"""What the classes that give `Pipeline` its step methods have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, Self

from dz.steps.base import Step


class Chain(ABC):
    """Steps so far, to which one more can be added."""

    steps: tuple[Step, ...]

    @abstractmethod
    def _then(self, step: Step) -> Self:
        """A new pipeline that ends in `step`."""


def as_names(names: str | Iterable[str]) -> tuple[str, ...]:
    return tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)


def own_copy(mapping: Any) -> Any:
    """A dict that later changes to the caller's do not reach. What is no mapping is left for the step to refuse."""
    return dict(mapping) if isinstance(mapping, Mapping) else mapping
