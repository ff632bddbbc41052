"""The methods of `Pipeline` that order or multiply rows, and those that run a user's function on them."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, cast

import numpy as np

from dz.api.chain import Chain, as_names
from dz.core.schema import Array, Batch
from dz.errors import quoted
from dz.steps import functions
from dz.steps.apply import Apply
from dz.steps.base import StepArgumentError
from dz.steps.fit_map import FitMapStep, Fitter
from dz.steps.lags import MAX_LAGS, Lag, Rolling
from dz.steps.selectors import Cols, frozen
from dz.steps.serving import Preprocessor
from dz.steps.shuffle import Shuffle
from dz.steps.window import MAX_HORIZONS, Window

Row = dict[str, Any]


def as_keys(by: str | Sequence[str] | None) -> tuple[str, ...]:
    return () if by is None else as_names(by)


class RowSteps(Chain):
    """Each method returns a new pipeline."""

    def shuffle(self, seed: int = 0) -> Self:
        """Shuffle each whole split uniformly, however large it is.

        Parameters
        ----------
        seed
            Another gives another order.

        Examples
        --------
        >>> order = dz.from_numpy({"x": np.arange(100)}).shuffle().head(100)["x"].tolist()
        >>> order != sorted(order) == list(range(100))
        True
        """
        return self._then(Shuffle(seed))

    def window(
        self,
        cols: Cols,
        size: int,
        *,
        stride: int = 1,
        by: str | Sequence[str] | None = None,
        order: str | None = None,
        max_gap: Any = None,
        target: str | Sequence[str] | None = None,
        horizon: int | Sequence[int] = 1,
        pad: bool = False,
        lookback: bool = False,
    ) -> Self:
        """Make a row of every few neighbouring rows. Rows come sorted by `by` and then `order`.

        Parameters
        ----------
        cols
            The columns that gain a first axis. Others keep the value of the window's last row.
        size, stride
            The rows in a window, and the rows from one window's start to the next.
        by, order
            The columns that tell series apart, and the one that each is sorted by.
        max_gap
            A window and its target never cross a group, or a step in `order` above this: a number, a duration, or text
            such as `"1h"`.
        target, horizon
            The column whose value, `horizon` rows after the window's last, becomes the new column `"target"`. That has
            a first axis for a sequence of horizons, and a last one for a list of columns.
        pad
            Whether windows may begin before their group does. They are filled with zeros there, and the new column
            `"window_mask"` is true for their real rows.
        lookback
            Whether, after `split_at`, windows may begin in an earlier split. Each belongs to the split that holds all
            of its targets. By default no window crosses a split.

        Examples
        --------
        >>> sales = dz.from_numpy({"sales": [3, 4, 5, 6]})
        >>> batch = sales.window("sales", 2, target="sales").head()
        >>> batch["sales"].tolist(), batch["target"].tolist()
        ([[3, 4], [4, 5]], [5, 6])
        >>> batch = sales.window("sales", 2, target="sales", horizon=[1, 2], pad=True).head()
        >>> batch["sales"].tolist(), batch["target"].tolist()
        ([[0, 3], [3, 4]], [[4, 5], [5, 6]])
        """
        targets: Any = as_names(target) if target is not None and _is_sequence(target) else target
        horizons: Any = _as_numbers(horizon, MAX_HORIZONS) if _is_sequence(horizon) else horizon
        step = Window(frozen(cols), size, stride, as_keys(by), order, max_gap, targets, horizons, pad, lookback)
        return self._then(step)

    def lag(
        self, cols: Cols, steps: int | Sequence[int], *, by: str | Sequence[str] | None = None, order: str | None = None
    ) -> Self:
        """Add the column `<name>_lag<k>`, which holds the value from `k` rows earlier in the group.

        It is missing at a group's start, so integers become floats. Rows come sorted by `by` and then `order`.

        Parameters
        ----------
        cols
            A name, a list of names, or a selector.
        steps
            Each `k`, from 1.
        by, order
            The columns that tell series apart, and the one that each is sorted by.

        Examples
        --------
        >>> batch = dz.from_numpy({"shop": [1, 2, 1, 2], "sales": [3, 40, 5, 60]}).lag("sales", 1, by="shop").head()
        >>> batch["sales"].tolist(), batch["sales_lag1"].tolist()
        ([3, 5, 40, 60], [nan, 3.0, nan, 40.0])
        """
        lags = _as_numbers(steps if _is_sequence(steps) else [steps], MAX_LAGS)
        return self._then(Lag(frozen(cols), lags, as_keys(by), order))

    def rolling(
        self,
        cols: Cols,
        size: int,
        stat: str = "mean",
        *,
        by: str | Sequence[str] | None = None,
        order: str | None = None,
    ) -> Self:
        """Add the column `<name>_<stat><size>`, a statistic of the row and those before it in the group.

        It is NaN until there are `size` rows, and while one of them is NaN. Rows come sorted by `by` and then `order`.
        Since it holds the row's own value, that of a target is a target too: for a feature, roll the target's `lag`.

        Parameters
        ----------
        cols
            A name, a list of names, or a selector.
        size
            The number of rows.
        stat
            `"mean"`, `"sum"`, `"min"`, `"max"`, or `"std"`, which divides by `size - 1` as pandas does.
        by, order
            The columns that tell series apart, and the one that each is sorted by.

        Examples
        --------
        >>> dz.from_numpy({"sales": [3, 5, 9]}).rolling("sales", 2).head()["sales_mean2"].tolist()
        [nan, 4.0, 7.0]
        """
        return self._then(Rolling(frozen(cols), size, stat, as_keys(by), order))

    def map(self, fn: Callable[[Batch], Batch], *, name: str | None = None, version: object = None) -> Self:
        """Replace each batch by what a function makes of it.

        Parameters
        ----------
        fn
            It returns a batch with the same rows. It must be deterministic, and treat each row by itself.
        name
            What messages and `Store.preprocessor` call it. By default the function's own name.
        version
            If given, it stands for the function's code when a build is run again or appended to.

        Examples
        --------
        >>> dz.from_numpy({"cm": [180.0]}).map(lambda batch: {"m": batch["cm"] / 100}).head()
        m
        float64
        1.8
        """
        return self._then(functions.MapStep(fn, self._name("map", fn, name), _version(version)))

    def fit_map(self, step: Fitter, *, name: str | None = None, version: object = None) -> Self:
        """Fit a step of your own on `train`, and replace each batch by what it makes of it.

        Parameters
        ----------
        step
            An object with four methods. `summarize(batch)` sees every batch of `train`, in parallel. `merge(a, b)`
            makes one summary of two. `finalize(summary)` returns the state: a dict of arrays and plain values, which
            the store keeps. `transform(batch, state)` returns a batch with the same rows, as for `map`.
        name
            What messages call it, and `Store.preprocessor`, which needs the object again. By default `"fit_map"`.
        version
            As for `map`.

        Examples
        --------
        >>> class ShareOfLargest:
        ...     def summarize(self, batch):
        ...         return batch["x"].max()
        ...     def merge(self, a, b):
        ...         return max(a, b)
        ...     def finalize(self, summary):
        ...         return {"largest": summary}
        ...     def transform(self, batch, state):
        ...         return {"x": batch["x"] / state["largest"]}
        >>> dz.from_numpy({"x": [1, 4, 2]}).fit_map(ShareOfLargest()).head()["x"]
        array([0.25, 1.  , 0.5 ])
        """
        return self._then(FitMapStep(cast(Any, step), self._name("fit_map", step, name), _version(version)))

    def flat_map(
        self, fn: Callable[[Batch], Batch | Iterable[Batch]], *, name: str | None = None, version: object = None
    ) -> Self:
        """Replace each batch by any number of rows.

        Parameters
        ----------
        fn
            It returns a batch of any length, or yields several.
        name, version
            As for `map`.

        Examples
        --------
        >>> dz.from_numpy({"x": [1, 2]}).flat_map(lambda batch: {"x": np.repeat(batch["x"], 2)}).head()
        x
        int64
        1
        1
        2
        2
        """
        return self._then(functions.FlatMapStep(fn, self._name("flat_map", fn, name), _version(version)))

    def filter(self, fn: Callable[[Batch], Array], *, name: str | None = None, version: object = None) -> Self:
        """Keep some of the rows.

        Parameters
        ----------
        fn
            It returns a bool array, true for each row of the batch that is to stay.
        name, version
            As for `map`.

        Examples
        --------
        >>> dz.from_numpy({"age": [12, 30]}).filter(lambda batch: batch["age"] >= 18).head()
        age
        int64
        30
        """
        return self._then(functions.FilterStep(fn, self._name("filter", fn, name), _version(version)))

    def augment(
        self,
        fn: Callable[[Row, int, np.random.Generator], Row],
        copies: int,
        *,
        only: str | Sequence[str] | None = "train",
        seed: int = 0,
        name: str | None = None,
        version: object = None,
    ) -> Self:
        """Replace each row by several variants of it.

        Parameters
        ----------
        fn
            `fn(row, copy, rng)` returns variant number `copy`, from 0. `rng` depends on seed, row and copy alone.
        copies
            How many variants each row gets.
        only
            The splits to augment, or None for all. The others pass unchanged.
        seed
            For `rng`.
        name, version
            As for `map`.

        Examples
        --------
        >>> def mirror(row, copy, rng):
        ...     return {"x": -row["x"] if copy else row["x"]}
        >>> dz.from_numpy({"x": [1, 2]}).augment(mirror, 2).head()
        x
        int64
        1
        -1
        2
        -2
        """
        splits = None if only is None else as_names(only)
        step = functions.AugmentStep(fn, self._name("augment", fn, name), _version(version), copies, splits, seed)
        return self._then(step)

    def apply(self, preprocessor: Preprocessor, *, version: object = None) -> Self:
        """Apply another store's fitted steps, without fitting them again.

        Parameters
        ----------
        preprocessor
            From that store's `preprocessor()`.
        version
            As for `map`, for the preprocessor's functions.

        Examples
        --------
        >>> store = dz.from_numpy({"age": [20.0, 40.0]}).standardize("age").write("ages.zarr")
        >>> dz.from_numpy({"age": [50.0]}).apply(store.preprocessor()).head()
        age
        float64
        2.0
        """
        step, taken, new_names = Apply(preprocessor, _version(version)), self._functions(), {}
        for name, function in step.functions().items():
            new_names[name] = _free_name(name, function, taken)
            taken[new_names[name]] = function
        return self._then(replace(step, new_names=new_names))

    def _functions(self) -> dict[str, Any]:
        return {name: function for step in self.steps for name, function in step.functions().items()}

    def _name(self, kind: str, fn: Any, name: str | None) -> str:
        """A name that no other function of the pipeline has."""
        taken = self._functions()
        if name is not None:
            if taken.get(str(name), fn) is not fn:
                raise StepArgumentError(f"{kind}: another function has the name {quoted(name)}. Give each its own.")
            return str(name)
        own_name = getattr(fn, "__name__", "")
        return _free_name(own_name if own_name.isidentifier() else kind, fn, taken)


def _is_sequence(value: Any) -> bool:
    return np.iterable(value) and not isinstance(value, str | bytes | Mapping)


def _as_numbers(numbers: Any, limit: int) -> Any:
    """A tuple, cut just beyond the step's limit so that a huge range is refused at once."""
    return tuple(itertools.islice(numbers, limit + 1))


def _free_name(base: str, fn: Any, taken: Mapping[str, Any]) -> str:
    name, number = base, 1
    while taken.get(name, fn) is not fn:
        number += 1
        name = f"{base}_{number}"
    return name


def _version(version: object) -> str | None:
    return None if version is None else str(version)
