"""Ways to name columns by what they hold."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from dz.errors import ArgumentError, StepError
from dz.steps.view import View


@dataclass(frozen=True, repr=False)
class Selector:
    """A rule that picks columns, in their order, and never a target or a `by` key.

    Combine selectors with `|`, `&` and `-`; the other side may also be a name or a list of names.

    Examples
    --------
    >>> dz.numeric() - "id"
    (dz.numeric() - 'id')
    """

    rule: str
    operands: tuple["Cols", ...] = ()

    def __or__(self, other: "Cols") -> "Selector":
        return Selector("|", (self, frozen(other)))

    def __ror__(self, other: "Cols") -> "Selector":
        return Selector("|", (frozen(other), self))

    def __and__(self, other: "Cols") -> "Selector":
        return Selector("&", (self, frozen(other)))

    def __sub__(self, other: "Cols") -> "Selector":
        return Selector("-", (self, frozen(other)))

    def __repr__(self) -> str:
        shown = [repr(list(cols) if isinstance(cols, tuple) else cols) for cols in self.operands]
        return f"({f' {self.rule} '.join(shown)})" if self.rule in "|&-" else f"dz.{self.rule}({''.join(shown)})"

    def pick(self, view: View, step: str) -> list[str]:
        if self.rule in "|&-":
            left, right = (set(resolve(cols, view, step)) for cols in self.operands)
            chosen = {"|": left | right, "&": left & right, "-": left - right}[self.rule]
            return [name for name in view.columns if name in chosen]
        return [
            name
            for name, column in view.columns.items()
            if not (column.target or column.key or name in view.reserved)
            and (column.holds_codes if self.rule == "codes" else self.matches(name, column.kind, column.role))
        ]

    def matches(self, name: str, kind: str, role: str) -> bool:
        if self.rule == "matching":
            return re.fullmatch(str(self.operands[0]), name) is not None
        if self.rule == "numeric":
            return kind in "iuf" and role == "value"
        return self.rule == "features" or kind in {"categorical": "Ob", "temporal": "M", "codes": ""}[self.rule]


Cols: TypeAlias = str | Selector | Sequence[str | Selector]


def numeric() -> Selector:
    """Select integers and floats, but not codes or one-hots.

    Examples
    --------
    >>> rows = dz.from_numpy({"age": [20], "city": ["Oslo"], "paid": [1]})
    >>> list(rows.drop(dz.numeric()).head())
    ['city']
    """
    return Selector("numeric")


def categorical() -> Selector:
    """Select text and bool columns.

    Examples
    --------
    >>> rows = dz.from_numpy({"age": [20], "city": ["Oslo"], "paid": [1]})
    >>> list(rows.drop(dz.categorical()).head())
    ['age', 'paid']
    """
    return Selector("categorical")


def temporal() -> Selector:
    """Select datetimes.

    Examples
    --------
    >>> rows = dz.from_numpy({"age": [20], "day": np.array(["2026-01-05"], "datetime64[D]")})
    >>> list(rows.drop(dz.temporal()).head())
    ['age']
    """
    return Selector("temporal")


def codes() -> Selector:
    """Select what `encode`, `hash_encode`, `bucketize` and `cross` made.

    Examples
    --------
    >>> rows = dz.from_numpy({"age": [20], "city": ["Oslo"], "paid": [1]})
    >>> list(rows.encode("city").drop(dz.codes()).head())
    ['age', 'paid']
    """
    return Selector("codes")


def features() -> Selector:
    """Select every column that is neither a target nor a `by` key.

    Examples
    --------
    >>> rows = dz.from_numpy({"age": [20], "city": ["Oslo"], "paid": [1]})
    >>> list(rows.target("paid").drop(dz.features() - "age").head())
    ['age', 'paid']
    """
    return Selector("features")


def matching(regex: str) -> Selector:
    """Select columns by name.

    Parameters
    ----------
    regex
        A regular expression that the whole name must match.

    Examples
    --------
    >>> rows = dz.from_numpy({"age": [20], "city": ["Oslo"], "paid": [1]})
    >>> list(rows.drop(dz.matching("a.*")).head())
    ['city', 'paid']
    """
    try:
        pattern = re.compile(regex)
    except (re.error, TypeError) as error:
        raise ArgumentError(f"matching({regex!r}) is not a regular expression: {error}.") from None
    flags = "".join(letter for letter in "imsx" if pattern.flags & getattr(re, letter.upper()))
    return Selector("matching", (regex if isinstance(regex, str) or not flags else f"(?{flags}){pattern.pattern}",))


@dataclass(frozen=True, repr=False)
class Stack:
    """Columns that `select` joins in their common dtype. Get one from `dz.stack`.

    Examples
    --------
    >>> dz.stack(["user", "item"])
    dz.stack(['user', 'item'])
    """

    cols: Cols

    def __repr__(self) -> str:
        return f"dz.stack({list(self.cols) if isinstance(self.cols, tuple) else self.cols!r})"


def stack(cols: Cols) -> Stack:
    """For `select`: join columns on the last axis and keep their common dtype, where a list would give float32.

    Parameters
    ----------
    cols
        A name, a list of names, or a selector.

    Examples
    --------
    >>> rows = dz.from_numpy({"user": ["bo", "ann"], "item": [7, 7]}).encode(["user", "item"])
    >>> store = rows.select(ids=dz.stack(dz.codes())).write("ids.zarr")
    >>> store["train"][:]["ids"].tolist(), store.fields["ids"].cardinalities
    ([[1, 0], [0, 0]], [3, 2])
    """
    return Stack(frozen(cols))


def frozen(cols: Cols) -> Cols:
    """A checked copy, which later changes to the caller's list do not reach."""
    if isinstance(cols, str | Selector):
        return cols
    try:
        items = tuple(sorted(cols, key=str) if isinstance(cols, set | frozenset) else cols)
    except TypeError:
        items = (None,)  # type: ignore[assignment]
    if not all(isinstance(item, str | Selector) for item in items):
        hint = " Call the selector, as in dz.numeric()." if callable(cols) else ""
        if any(isinstance(item, Stack) for item in (cols, *items)):
            hint = " dz.stack is a whole field of select, as in select(ids=dz.stack(…))."
        raise ArgumentError(f"Expected a column's name, a list of names or a selector, found {cols!r}.{hint}")
    return tuple(item if isinstance(item, Selector) else str(item) for item in items)


def resolve(cols: Cols, view: View, step: str) -> list[str]:
    """The names that `cols` stands for, each once."""
    if isinstance(cols, str):
        view.column(cols, step)
        return [cols]
    if isinstance(cols, Selector):
        return cols.pick(view, step)
    return list(dict.fromkeys(name for item in cols for name in resolve(item, view, step)))


def spelled_out(cols: Cols) -> list[str]:
    """The columns that `cols` gives by name and not by rule."""
    if isinstance(cols, Selector):
        kept = {"|": cols.operands, "&": cols.operands, "-": cols.operands[:1]}.get(cols.rule, ())
        return [name for operand in kept for name in spelled_out(operand)]
    return [cols] if isinstance(cols, str) else [name for item in cols for name in spelled_out(item)]


def mentioned(cols: Cols) -> list[str]:
    """The names that stand anywhere in `cols`, even those that are subtracted."""
    if isinstance(cols, Selector):
        return [] if cols.rule == "matching" else [name for operand in cols.operands for name in mentioned(operand)]
    return [cols] if isinstance(cols, str) else [name for item in cols for name in mentioned(item)]


def may_select(cols: Cols, name: str, kind: str) -> bool:
    """Whether `cols` stands for a source's column of this name and NumPy kind, unless it is a target or a key."""
    if isinstance(cols, str):
        return cols == name
    if not isinstance(cols, Selector):
        return any(may_select(item, name, kind) for item in cols)
    if cols.rule in "|&-":
        left, right = (may_select(operand, name, kind) for operand in cols.operands)
        return {"|": left or right, "&": left and right, "-": left and not right}[cols.rule]
    return cols.matches(name, kind, "value")


def no_match(step: str) -> StepError:
    return StepError(
        f"{step}: no column matches. Selectors leave out targets, `by` keys, masks and segments; give those by name."
    )
