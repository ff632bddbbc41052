"""The methods of `Pipeline` that add columns by looking up each row's key."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Literal, Self

from dz.api.chain import Chain, as_names
from dz.plan.usage import StepUsage
from dz.steps.base import StepArgumentError
from dz.steps.columns import Target
from dz.steps.join import JoinStep, OtherRows
from dz.steps.selectors import Cols, frozen
from dz.steps.splits import SplitStep
from dz.steps.target_encoding import TargetEncode

if TYPE_CHECKING:
    from dz.api.pipeline import Pipeline


class LookupSteps(Chain):
    """Each method returns a new pipeline."""

    def join(self, other: "Pipeline", on: str | Sequence[str], *, how: Literal["left", "inner"] = "left") -> Self:
        """Add the columns of a smaller pipeline's row that has the same key. The rows keep their order.

        Rows with no partner are counted in a warning. The store keeps the other table, so serving needs only the key.

        Parameters
        ----------
        other
            It may hold 500 MB in memory, and no key twice. Its other columns need names that are new here.
        on
            The column or columns of the key, on both sides. Numbers match by value, whatever their types. A missing
            key matches nothing.
        how
            `"left"` gives a row with no partner missing values, so whole numbers and bools become floats. `"inner"`
            drops such rows, and keeps the types.

        Examples
        --------
        >>> items = dz.from_numpy({"item": [7, 8], "genre": ["jazz", "folk"]})
        >>> dz.from_numpy({"item": [8, 7, 8], "stars": [5, 3, 4]}).join(items, on="item").head()
        item   stars  genre
        int64  int64  text
        8      5      folk
        7      3      jazz
        8      4      folk
        """
        from dz.api.pipeline import Pipeline

        if not isinstance(other, Pipeline):
            raise StepArgumentError(
                f"join: expected a pipeline, found {type(other).__name__}. Get one from dz.read_csv, dz.from_pandas or "
                "any other source."
            )
        if split := next((step for step in other.steps if isinstance(step, SplitStep)), None):
            raise StepArgumentError(f"join: the other pipeline has a {split.kind} step. Split this one instead.")
        in_words = ".".join(map(str, [other.source, *other.steps]))
        return self._then(JoinStep(in_words, partial(_read_other, other), as_names(on), how))

    def target_encode(self, cols: Cols, target: str, *, smoothing: float = 20, folds: int = 5) -> Self:
        """Add the mean of a target among the rows with the same value, as the float64 column `<name>_target`.

        It is (sum + smoothing * mean of all) / (count + smoothing). A row of `train` gets it from the other folds, so
        its own label is not in it. Any other row, an appended one and serving get it from all of `train`.

        Parameters
        ----------
        cols
            Columns of categories or ids. They stay as they are. A missing or unseen value gets the mean of all.
        target
            A column of numbers or bools. Rows in which it is NaN do not count.
        smoothing
            How many rows' worth of the mean of all is added to each value's own rows.
        folds
            How many folds `train` is divided into.

        Examples
        --------
        >>> rows = dz.from_numpy({"city": ["Oslo", "Rome"] * 10, "paid": [1, 0] * 10})
        >>> store = rows.target_encode("city", "paid", smoothing=10).write("cities.zarr")
        >>> store.preprocessor()({"city": ["Oslo", "Rome", "Bern"], "paid": [0, 0, 0]})["city_target"]
        array([0.75, 0.25, 0.5 ])
        """
        return self._then(TargetEncode(frozen(cols), target, smoothing, folds))


def _read_other(other: "Pipeline", on: Sequence[str]) -> OtherRows:
    from dz.execute.collect import collect

    # A column that only the paths give is there once a step names it.
    source = other.source.for_usage(StepUsage([*other.steps, Target(tuple(on))]))
    return collect(source, [step.loaded() for step in other.steps])
