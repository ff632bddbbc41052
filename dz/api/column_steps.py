"""The methods of `Pipeline` that arrange columns or change their values."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from dz.api.chain import Chain, as_names, own_copy
from dz.api.row_steps import as_keys
from dz.steps import arithmetic, categories, columns, cross, derived, group_scaling, lags, scaling
from dz.steps.base import StepArgumentError
from dz.steps.selectors import Cols, Stack, frozen


class ColumnSteps(Chain):
    """Each method returns a new pipeline. Its result keeps the column's name, unless it says otherwise."""

    def target(self, *names: str) -> Self:
        """Mark columns as labels, which no selector matches.

        Parameters
        ----------
        *names
            The columns. The mark follows each through later steps.

        Examples
        --------
        >>> rows = dz.from_numpy({"age": [20, 30], "paid": [0, 1]})
        >>> rows.target("paid").select(x=dz.features(), y="paid").head()["x"].tolist()
        [[20.0], [30.0]]
        """
        return self._then(columns.Target(tuple(name for each in names for name in as_names(each))))

    def impute(
        self,
        cols: Cols,
        strategy: str = "mean",
        *,
        value: Any = None,
        by: str | Sequence[str] | None = None,
        order: str | None = None,
    ) -> Self:
        """Fill in missing values, from the train split or from earlier rows. The dtype stays.

        Parameters
        ----------
        cols
            A name, a list of names, or a selector.
        strategy
            The `"mean"`, the exact `"median"`, the `"most_frequent"` value, a `"constant"`; or `"forward"`, the last
            known value of the row's group. That leaves the rows sorted, and missing where no value is known yet.
        value
            The constant.
        by, order
            For `"forward"`: the columns that tell series apart, and the one that each is sorted by.

        Examples
        --------
        >>> dz.from_numpy({"age": [20, np.nan, 40]}).impute("age").head()
        age
        float64
        20.0
        30.0
        40.0
        >>> dz.from_numpy({"age": [20, np.nan, 40]}).impute("age", "forward").head()["age"].tolist()
        [20.0, 20.0, 40.0]
        """
        if isinstance(strategy, str) and strategy == "forward" and value is None:
            return self._then(lags.ImputeForward(frozen(cols), strategy, as_keys(by), order))
        if by is not None or order is not None:
            raise StepArgumentError('impute: by= and order= go with strategy="forward", which takes no value=.')
        return self._then(scaling.Impute(frozen(cols), strategy, value))

    def standardize(
        self, cols: Cols, *, channel_axis: int | None = None, by: str | Sequence[str] | None = None
    ) -> Self:
        """Scale to a mean of 0 and a population variance of 1 in the train split.

        Parameters
        ----------
        cols
            A name, a list of names, or a selector.
        channel_axis
            An axis of one row, each index of which gets its own mean and variance. By default a column has one of each.
        by
            Columns that tell groups apart, each of which gets its own. A group that train lacks gets those of all rows.

        Examples
        --------
        >>> dz.from_numpy({"age": [20.0, 40.0]}).standardize(dz.numeric()).head()
        age
        float64
        -1.0
        1.0
        >>> sales = dz.from_numpy({"shop": [1, 1, 2, 2], "sold": [2, 4, 50, 10]})
        >>> sales.standardize("sold", by="shop").head()["sold"].tolist()
        [-1.0, 1.0, 1.0, -1.0]
        """
        if by is not None:
            return self._then(group_scaling.StandardizeGroups(frozen(cols), channel_axis, as_keys(by)))
        return self._then(scaling.Standardize(frozen(cols), channel_axis))

    def rescale(self, cols: Cols, *, channel_axis: int | None = None) -> Self:
        """Map the train split's least and greatest values to 0 and 1, without clipping others.

        Parameters
        ----------
        cols
            A name, a list of names, or a selector.
        channel_axis
            As for `standardize`.

        Examples
        --------
        >>> dz.from_numpy({"age": [20.0, 25.0, 40.0]}).rescale("age").head()
        age
        float64
        0.0
        0.25
        1.0
        """
        return self._then(scaling.Rescale(frozen(cols), channel_axis))

    def clip(self, cols: Cols, *, min: float | None = None, max: float | None = None) -> Self:
        """Limit numbers to a range, as `numpy.clip` does. NaN stays.

        Parameters
        ----------
        cols
            A name, a list of names, or a selector.
        min, max
            The bounds, one at least. Whole numbers become float64 if a bound is a float.

        Examples
        --------
        >>> dz.from_numpy({"visits": [-1, 3, 900]}).clip("visits", min=0, max=100).head()["visits"]
        array([  0,   3, 100])
        """
        low, high = (bound.item() if isinstance(bound, np.number) else bound for bound in (min, max))
        return self._then(arithmetic.Clip(frozen(cols), low, high))

    def log1p(self, cols: Cols) -> Self:
        """Replace each number by the logarithm of one more than it, which tames long-tailed counts.

        NaN stays, and a number of -1 or less raises. The result is float32 where that holds every value of the
        column's type, and otherwise float64.

        Parameters
        ----------
        cols
            A name, a list of names, or a selector.

        Examples
        --------
        >>> dz.from_numpy({"visits": [0, 9]}).log1p("visits").head()["visits"].round(2)
        array([0. , 2.3])
        """
        return self._then(arithmetic.Log1p(frozen(cols)))

    def encode(self, cols: Cols, *, min_count: int | None = None, max_categories: int | None = None) -> Self:
        """Replace each value by an int64 code: its position among the train split's sorted categories.

        What is unseen or missing gets the code after the last, but raises in a target that keeps every category.

        Parameters
        ----------
        cols
            A name, a list of names, or a selector.
        min_count, max_categories
            Keep only the values that were seen that often, or the most frequent ones; among equally frequent ones,
            those that sort first. The others get the code of the unseen.

        Examples
        --------
        >>> dz.from_numpy({"city": ["Rome", "Oslo", ""]}).encode("city").head()
        city
        int64
        1
        0
        2
        """
        return self._then(categories.Encode(frozen(cols), max_categories, min_count))

    def one_hot(
        self, cols: Cols, *, max_categories: int | None = None, min_count: int | None = None, unknown: str = "zeros"
    ) -> Self:
        """Give each column a float32 last axis with a 1 at its category.

        Parameters
        ----------
        cols
            A name, a list of names, or a selector.
        max_categories
            Keep only so many of the most frequent categories. The others count as unknown.
        min_count
            Keep only the categories that are seen so often.
        unknown
            What an unseen or missing value gives: `"zeros"`, a `"bucket"` of its own at the end, or an `"error"`.

        Examples
        --------
        >>> dz.from_numpy({"city": ["Rome", "Oslo", ""]}).one_hot("city").head()["city"].tolist()
        [[0.0, 1.0], [1.0, 0.0], [0.0, 0.0]]
        """
        return self._then(categories.OneHotEncode(frozen(cols), max_categories, min_count, unknown))

    def bucketize(self, cols: Cols, bins: int | Sequence[float]) -> Self:
        """Replace each number by the int64 code of its bin. NaN gets the code after the last.

        Parameters
        ----------
        cols
            A name, a list of names, or a selector.
        bins
            How many bins to make at exact quantiles of the train split, or their edges. A value on an edge goes up.

        Examples
        --------
        >>> dz.from_numpy({"age": [12, 18, 70]}).bucketize("age", [18, 65]).head()
        age
        int64
        0
        1
        2
        """
        try:
            edges_or_count = tuple(map(float, bins)) if isinstance(bins, Iterable) else bins
        except (TypeError, ValueError):
            raise StepArgumentError(f"bucketize: bins must be a number of bins or their edges, not {bins!r}.") from None
        return self._then(categories.Bucketize(frozen(cols), edges_or_count))

    def hash_encode(self, cols: Cols, size: int) -> Self:
        """Replace each value by an int64 code, from a hash that is the same in every run and release.

        Parameters
        ----------
        cols
            A name, a list of names, or a selector.
        size
            Codes are below this.

        Examples
        --------
        >>> codes = dz.from_numpy({"user": ["ann", "bo", "ann"]}).hash_encode("user", 1000).head()["user"]
        >>> bool(codes[0] == codes[2] and codes.max() < 1000)
        True
        """
        return self._then(categories.HashEncode(frozen(cols), size))

    def cross(self, cols: Cols, size: int, *, name: str | None = None) -> Self:
        """Add a column of int64 codes, from a hash of several values together that is the same in every release.

        Parameters
        ----------
        cols
            A list of names, or a selector. They stay, and their order matters.
        size
            Codes are below this.
        name
            Of the new column. By default the names joined by `*`.

        Examples
        --------
        >>> rows = dz.from_numpy({"city": ["Oslo", "Oslo", "Oslo"], "hour": [9, 17, 9]})
        >>> codes = rows.cross(["city", "hour"], 1000).head()["city*hour"]
        >>> bool(codes[0] == codes[2] != codes[1])
        True
        """
        return self._then(cross.Cross(frozen(cols), size, name))

    def polynomial(self, cols: Cols, degree: int = 2) -> Self:
        """Add the column `polynomial`: the products of the columns, squares included.

        Parameters
        ----------
        cols
            A list of names, or a selector.
        degree
            A product has from 2 up to this many factors.

        Examples
        --------
        >>> dz.from_numpy({"a": [2.0], "b": [3.0]}).polynomial(["a", "b"]).head()["polynomial"]
        array([[4., 6., 9.]])
        """
        return self._then(derived.Polynomial(frozen(cols), degree))

    def time_features(self, cols: Cols, *, parts: str | Sequence[str] | None = None, zone: str | None = None) -> Self:
        """Replace each time by the sine and cosine of how far it is through the day, week, month and year.

        Parameters
        ----------
        cols
            A name, a list of names, or a selector.
        parts
            Some of `"hour"`, `"weekday"`, `"day"` and `"month"`. By default all.
        zone
            A time zone, such as `"Europe/Oslo"`, by whose clock to go. The times themselves are in UTC.

        Examples
        --------
        >>> times = np.array(["2026-01-05T06"], "datetime64[h]")
        >>> dz.from_numpy({"at": times}).time_features("at", parts="hour").head()["at"].round().tolist()
        [[1.0, 0.0]]
        """
        chosen = derived.TIME_PARTS if parts is None else as_names(parts)
        return self._then(derived.TimeFeatures(frozen(cols), chosen, zone))

    def cast(self, cols: Cols, dtype: Any) -> Self:
        """Change the type, as `astype` does. A value that the new one cannot hold raises.

        Parameters
        ----------
        cols
            A name, a list of names, or a selector.
        dtype
            A NumPy dtype, `"text"` or `"datetime"`.

        Examples
        --------
        >>> dz.from_numpy({"age": ["20", "30"]}).cast("age", "uint8").head()
        age
        uint8
        20
        30
        """
        return self._then(derived.Cast(frozen(cols), derived.as_dtype(dtype)))

    def drop(self, cols: Cols) -> Self:
        """Leave columns out.

        Parameters
        ----------
        cols
            A name, a list of names, or a selector.

        Examples
        --------
        >>> dz.from_numpy({"id": [7], "age": [20]}).drop("id").head()
        age
        int64
        20
        """
        return self._then(columns.Drop(frozen(cols)))

    def rename(self, mapping: Mapping[str, str]) -> Self:
        """Rename columns. Each keeps its place, and stays a target or a key.

        Parameters
        ----------
        mapping
            From old names to new.

        Examples
        --------
        >>> dz.from_numpy({"x": [20]}).rename({"x": "age"}).head()
        age
        int64
        20
        """
        try:
            pairs = dict(mapping)
        except (TypeError, ValueError):
            pairs = own_copy(mapping)
        return self._then(columns.Rename(pairs))

    def select(self, /, **fields: Cols | Stack) -> Self:
        """Name the fields to store. Without this step, every column is one.

        Parameters
        ----------
        **fields
            A column's name keeps that column as it is. A list or a selector joins columns on the last axis, as float32.
            `dz.stack` joins them in their common dtype.

        Examples
        --------
        >>> dz.from_numpy({"a": [1], "b": [2], "id": [7]}).select(x=["a", "b"], id="id").head()
        x             id
        float32 (2,)  int64
        [1.0, 2.0]    7
        """
        checked = {name: cols if isinstance(cols, Stack) else frozen(cols) for name, cols in fields.items()}
        return self._then(columns.Select(checked))
