"""The methods of `Pipeline` that divide the rows into splits."""

from collections.abc import Mapping
from typing import Any, Self

from dz.api.chain import Chain, own_copy
from dz.steps.splits import Split, SplitAt


class SplitSteps(Chain):
    """Each method returns a new pipeline."""

    def split(self, fractions: Mapping[str, float], *, by: str | None = None, seed: int = 0) -> Self:
        """Divide the rows into splits, by a hash that is the same in every run.

        Parameters
        ----------
        fractions
            Each split's share. They add up to 1.
        by
            A column whose rows with one value stay together. By default each row is hashed by its place in its file.
        seed
            Another gives another division.

        Examples
        --------
        >>> rows = dz.from_numpy({"user": np.arange(1000) % 100})
        >>> store = rows.split({"train": 0.8, "val": 0.2}, by="user").write("users.zarr")
        >>> set(store["train"][:]["user"]) & set(store["val"][:]["user"])
        set()
        """
        return self._then(Split(own_copy(fractions), by, seed))

    def split_at(self, column: str, starts: Mapping[str, Any]) -> Self:
        """Divide the rows into splits at times or numbers. Rows before the first start are `train`.

        Parameters
        ----------
        column
            The column of times or numbers.
        starts
            The first value of each later split. Naive times are UTC.

        Examples
        --------
        >>> store = dz.from_numpy({"year": [2023, 2024, 2025]}).split_at("year", {"val": 2025}).write("years.zarr")
        >>> store["val"][:]
        {'year': array([2025])}
        """
        return self._then(SplitAt(column, own_copy(starts)))
