"""From counts of cells to conversions: a guess for a segment, and the decision for the whole input."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar

from msgspec.structs import replace

from dz.core import dates
from dz.core.cells import DATES, DECIMAL_PROOFS, FRACTIONS, MISSING, NUMBERS, WITH_SEPARATOR, CellKind
from dz.core.parsing import CsvNotes
from dz.core.schema import Schema
from dz.errors import DzWarning, SourceError, quoted
from dz.sources.csv.census import CellCounts
from dz.sources.csv.convert import Conversion
from dz.sources.csv.layout import FileLayout
from dz.sources.csv.options import CsvOptions

T = TypeVar("T")

# Files that share a delimiter are taken to share each column's decimal sign. So this is by delimiter, then by column.
ByDelimiter: TypeAlias = dict[str, dict[str, T]]

UNKNOWN = Conversion("")  # The guess for a column that has shown no value.
_ONLY_EMPTY = frozenset({CellKind.EMPTY})
_NUMERIC = ("number", "int", "float")  # The first is either of the others.


class StoredColumns(NamedTuple):
    """What the first build decided, for an append."""

    schema: Schema
    notes: CsvNotes


@dataclass
class TypeDecision:
    """The conversions of all columns that are kept."""

    conversions: ByDelimiter[Conversion]
    decimals: ByDelimiter[str] = field(default_factory=dict)  # Of the columns in which a cell depends on it.
    day_orders: dict[str, str] = field(default_factory=dict)  # Likewise.
    warnings: list[DzWarning] = field(default_factory=list)
    doubts: list[SourceError] = field(default_factory=list)  # Cells that can be read two ways. A build raises these.

    @property
    def columns(self) -> dict[str, Conversion]:
        """One conversion of each column; those of other delimiters differ in their decimal signs at most."""
        return next(iter(self.conversions.values()))


def fixed_conversions(names: list[str], options: CsvOptions, stored: StoredColumns | None) -> dict[str, Conversion]:
    """What the options or the store say of each column. Empty parts are left to its cells."""

    @functools.cache
    def fixed(named: str, date_format: str | None, stored_dtype: Any, stored_order: str) -> Conversion:
        day_order = dates.order_of(date_format) or ""
        conversion = Conversion(named, options.decimal or "", day_order, unit="", loose=bool(named))
        if stored_dtype is None:
            return conversion
        return replace(
            conversion,
            type={"i": "int", "f": "float", "b": "bool", "M": "datetime"}.get(stored_dtype.kind, "text"),
            day_order=day_order or stored_order,
            unit="ns" if stored_dtype == "M8[ns]" else "us",
        )

    formats = options.date_format if isinstance(options.date_format, Mapping) else {}
    usual_format = options.date_format if isinstance(options.date_format, str) else None
    types = dict.fromkeys(formats, "datetime") | dict(options.types or {})
    dtypes = {name: field.dtype for name, field in stored.schema.items()} if stored else {}
    orders = stored.notes.day_orders if stored else {}
    return {
        name: fixed(types.get(name, ""), formats.get(name, usual_format), dtypes.get(name), orders.get(name, ""))
        for name in names
    }


def proven_decimal(cells: CellCounts) -> str:
    """The decimal sign that the cells show, or nothing if they show none or both."""
    signs = [sign for sign, kinds in DECIMAL_PROOFS.items() if cells.count(*kinds)]
    return signs[0] if len(signs) == 1 else ""


def _proven_day_order(cells: CellCounts) -> str:
    days, months = cells.count(CellKind.DAY_FIRST), cells.count(CellKind.MONTH_FIRST)
    if days > months:
        return "dmy"
    return "mdy" if months else ""


def _suggested_type(cells: CellCounts) -> str:
    """`number`, `datetime`, `bool` or `text`; nothing if all cells are missing."""
    present = cells.total - cells.count(*MISSING)
    if not present:
        return ""
    if 100 * cells.count(*DATES, CellKind.DATE_DIGITS) >= 99 * present:
        return "datetime"
    if 100 * cells.count(*NUMBERS) >= 99 * present:
        return "text" if cells.count(CellKind.CODE) or cells.count(CellKind.ADDRESS) == present else "number"
    return "bool" if cells.count(CellKind.BOOL) == cells.total else "text"


def _number_type(cells: CellCounts, fractions: int) -> str:
    if not fractions and not cells.count(*MISSING):
        return "int"
    return "text" if cells.count(CellKind.INEXACT) else "float"


def guess(cells: CellCounts, fixed: Conversion, earlier: Conversion = UNKNOWN) -> Conversion:
    """A conversion for these cells alone, leaning on an earlier guess where they leave a choice."""
    if_all_missing = {"int": "float", "bool": "text"}.get(earlier.type, earlier.type)
    chosen = fixed.type or _suggested_type(cells) or if_all_missing
    if chosen in _NUMERIC:
        decimal = fixed.decimal or proven_decimal(cells) or earlier.decimal or "."
        if chosen == "number":
            chosen = _number_type(cells, cells.count(*FRACTIONS[decimal]))
        decimal_matters = chosen != "text" and cells.count(*WITH_SEPARATOR, CellKind.CODE)
        return Conversion(chosen, decimal if decimal_matters else "", loose=fixed.loose)
    if chosen == "datetime":
        order = fixed.day_order or _proven_day_order(cells) or earlier.day_order or "dmy"
        order_matters = cells.count(CellKind.DAY_FIRST, CellKind.MONTH_FIRST, CellKind.EITHER_DATE)
        unit = fixed.unit or ("ns" if cells.has_nanoseconds else earlier.unit)
        return Conversion(chosen, "", order if order_matters else "", unit)
    return Conversion(chosen, loose=fixed.loose and chosen == "bool")


def guess_each(counts: Sequence[CellCounts], fixed: Conversion, earlier: Conversion = UNKNOWN) -> list[Conversion]:
    """The `guess` for each of some columns."""
    patterns = [cells.pattern() for cells in counts]
    unlike = dict(zip(patterns, counts, strict=True))
    guesses = {pattern: guess(cells, fixed, earlier) for pattern, cells in unlike.items()}
    return [guesses[pattern] for pattern in patterns]


def decide_types(
    counts: ByDelimiter[CellCounts],
    names: list[str],
    layout: FileLayout,
    options: CsvOptions,
    stored: StoredColumns | None,
    place: str,
) -> TypeDecision:
    """Which of the `names` are kept, and how each is read. `layout` is the first file's; `place` names the input."""
    decider = _TypeDecider(counts or {",": {name: CellCounts() for name in names}}, layout, stored, place)
    if stored:
        optional = set(names) - set(stored.schema)
    else:
        unnamed = {name for name, cell in zip(layout.names, layout.header, strict=True) if not cell}
        optional = unnamed - {*(options.columns or ()), *(options.names or ()), *(options.types or ())}
    filled = _filled_columns(decider.totals, set(names))
    kept = [name for name in names if name in filled or name not in optional] or names
    if stored and (new := [name for name in kept if name not in stored.schema]):
        raise SourceError(
            f"{place} has values in the column {quoted(new[0])}, which was empty when the store was built. "
            'Build anew with mode="overwrite".',
            hint={"mode": "overwrite"},
        )
    for name, fixed in fixed_conversions(kept, options, stored).items():
        decider.decide(name, fixed)
    return decider.decision


def _filled_columns(totals: Mapping[str, CellCounts], wanted: set[str]) -> set[str]:
    """The columns that have values. Only others may be in some files alone."""
    filled = {name: cells for name, cells in totals.items() if not cells.by_kind.keys() <= _ONLY_EMPTY}
    for name, cells in filled.items():
        if name not in wanted:
            what = f"{cells.surplus_in} has values in a column with no name, which the other files lack."
        elif cells.absent_from:
            what = f"{cells.absent_from} lacks the column {quoted(name)}, which other files have."
        else:
            continue
        raise SourceError(f"{what} Pass columns= to name the ones that all files have.", hint={"columns": ...})
    return set(filled)


def _added(parts: Sequence[dict[str, CellCounts]]) -> dict[str, CellCounts]:
    if len(parts) == 1:
        return parts[0]
    totals: dict[str, CellCounts] = {}
    for columns in parts:
        for name, cells in columns.items():
            totals.setdefault(name, CellCounts()).add(cells)
    return totals


class _TypeDecider:
    def __init__(
        self, counts: ByDelimiter[CellCounts], layout: FileLayout, stored: StoredColumns | None, place: str
    ) -> None:
        self.counts, self.head_guesses, self.place = counts, layout.guesses, place
        self.stored_decimals = stored.notes.decimals if stored else {}
        self.decision = TypeDecision({delimiter: {} for delimiter in counts})
        self.totals = _added(list(counts.values()))
        self._decided: dict[Hashable, str] = {}  # The first column of each pattern that gave no message.

    @functools.cached_property
    def proven_decimals(self) -> dict[str, set[str]]:
        """The signs that the columns of numbers show, by delimiter."""
        proven = {}
        for delimiter, columns in self.counts.items():
            unlike = {(self.totals[name].pattern(), cells.pattern()): name for name, cells in columns.items()}
            numeric = [name for name in unlike.values() if _suggested_type(self.totals[name]) == "number"]
            proven[delimiter] = {proven_decimal(columns[name]) for name in numeric} - {""}
        return proven

    def decide(self, name: str, fixed: Conversion) -> None:
        """A column that is like an earlier one in all that matters gets the same decision."""
        decision = self.decision
        pattern = (
            fixed,
            self.head_guesses.get(name),
            *[columns[name].pattern() for columns in self.counts.values()],
            *[columns.get(name) for columns in self.stored_decimals.values()],
        )
        # Columns of several delimiters may have equal patterns in each, and yet other shares of all their cells.
        if len(self.counts) > 1:
            pattern += (self.totals[name].pattern(),)
        if (like := self._decided.get(pattern)) is not None:
            found: list[dict[str, Any]] = [*decision.conversions.values(), *decision.decimals.values()]
            for by_name in [*found, decision.day_orders]:
                if like in by_name:
                    by_name[name] = by_name[like]
            return
        messages = len(decision.warnings) + len(decision.doubts)
        self._decide_anew(name, fixed)
        if messages == len(decision.warnings) + len(decision.doubts):
            self._decided[pattern] = name

    def _decide_anew(self, name: str, fixed: Conversion) -> None:
        total = self.totals[name]
        only_nan = total.count(CellKind.NAN) and not total.count(CellKind.MARKER)
        chosen = fixed.type or _suggested_type(total) or ("float" if only_nan else "text")
        decimals = dict.fromkeys(self.counts, "")
        if chosen in _NUMERIC:
            decimals = {delimiter: fixed.decimal or self._decimal(name, delimiter) for delimiter in self.counts}
        if chosen == "number":
            fractions = sum(self.counts[key][name].count(*FRACTIONS[sign]) for key, sign in decimals.items())
            chosen = _number_type(total, fractions)
        conversion = self._times(name, fixed) if chosen == "datetime" else Conversion(chosen, loose=fixed.loose)
        if chosen == "text" and not fixed.type and (cause := _why_text(total)):
            advice = f'Pass types={{{quoted(name)}: "text"}} if that is meant.'
            self._warn(f"{self._where(name)} is read as text: {cause}. {advice}", types={name: "text"})
        for delimiter, sign in decimals.items():
            self.decision.conversions[delimiter][name] = replace(conversion, decimal=sign)
            if sign and self.counts[delimiter][name].count(*WITH_SEPARATOR):
                self.decision.decimals.setdefault(delimiter, {})[name] = sign

    def _where(self, name: str) -> str:
        return f"{self.place}, column {quoted(name)}"

    def _warn(self, message: str, **hint: object) -> None:
        self.decision.warnings.append(DzWarning(message, hint=hint))

    def _decimal(self, name: str, delimiter: str) -> str:
        cells, stored = self.counts[delimiter][name], self.stored_decimals.get(delimiter, {})
        if stored.get(name):
            return proven_decimal(cells) or stored[name]
        if cells.count(*DECIMAL_PROOFS["."], *DECIMAL_PROOFS[","]):
            return proven_decimal(cells) or self.head_guesses.get(name, UNKNOWN).decimal or "."
        of_others = self.proven_decimals[delimiter] or set(stored.values())
        point_is_usual = "," not in of_others and (delimiter != ";" or "." in of_others)
        if not cells.count(CellKind.EITHER_COMMA) and (point_is_usual or not cells.count(CellKind.EITHER_POINT)):
            return "."
        cell = quoted(cells.example(CellKind.EITHER_COMMA, CellKind.EITHER_POINT))
        what = f"{self._where(name)}: {cell} may have a decimal sign or a thousands separator"
        if len(of_others) == 1:
            (sign,) = of_others
            advice = f'decimal="{sign}" confirms that.'
            self._warn(f"{what}. It was read with the decimal sign of the other columns; {advice}", decimal=sign)
            return sign
        message = f'{what}, and no other cell decides. Pass decimal="." or decimal=",".'
        self.decision.doubts.append(SourceError(message, hint={"decimal": ...}))
        return "," if delimiter == ";" else "."

    def _times(self, name: str, fixed: Conversion) -> Conversion:
        total = self.totals[name]
        order = fixed.day_order or _proven_day_order(total)
        if not order and total.count(CellKind.EITHER_DATE):
            cell = total.example(CellKind.EITHER_DATE).strip()
            sign = next((sign for sign in cell if not sign.isdigit()), "/")
            year = "%y" if total.has_short_years else "%Y"
            message = (
                f"{self._where(name)}: {quoted(cell)} may have the day or the month first, and no other cell decides. "
                f'Pass date_format="%d{sign}%m{sign}{year}" or date_format="%m{sign}%d{sign}{year}".'
            )
            self.decision.doubts.append(SourceError(message, hint={"date_format": ...}))
        elif order == "dmy" and not fixed.day_order and total.has_short_years:
            self._warn(
                f"{self._where(name)}: {quoted(total.example(CellKind.DAY_FIRST))} was read as day, month and year, "
                "but the year may come first. Pass date_format= to say which.",
                date_format=...,
            )
        if order:
            self.decision.day_orders[name] = order
        return Conversion("datetime", "", order or "dmy", fixed.unit or ("ns" if total.has_nanoseconds else "us"))


def _why_text(cells: CellCounts) -> str | None:
    """Why a column is text, if it looks like something else."""
    present, numbers = cells.total - cells.count(*MISSING), cells.count(*NUMBERS)
    if _suggested_type(cells) == "number":
        return f"it has missing values or fractions, and float64 would change {quoted(cells.example(CellKind.INEXACT))}"
    if codes := cells.count(CellKind.CODE):
        if numbers < present or 2 * codes > present or not cells.count(*WITH_SEPARATOR, CellKind.REAL):
            return None
        return f"{quoted(cells.example(CellKind.CODE))} has a leading zero or too many digits for a number"
    if 0 < cells.count(CellKind.AMOUNT) == present - numbers:
        return f"{quoted(cells.example(CellKind.AMOUNT))} is not a plain number"
    if numbers < present and (10 * numbers >= 9 * present or numbers == present - 1 > 3):
        stray = cells.example(CellKind.TEXT, CellKind.AMOUNT, CellKind.BOOL, *DATES)
        return f"{present - numbers:,} of its {present:,} values, such as {quoted(stray)}, are not numbers"
    if present and 10 * cells.count(*DATES) >= 9 * present:
        return f"some of its values, such as {quoted(cells.example(CellKind.TEXT, *NUMBERS))}, are not dates"
    return None
