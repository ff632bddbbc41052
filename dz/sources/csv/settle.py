"""From evidence to readings: a guess for a piece, and the decision for the whole input."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from dz.core import dates
from dz.core.cells import DATES, FRACTIONS, GAPS, MARKED, NUMBERS, PROOFS, Kind
from dz.core.schema import Json
from dz.errors import SourceError, quoted
from dz.sources.base import SourceState
from dz.sources.csv.column import Evidence
from dz.sources.csv.convert import Reading
from dz.sources.csv.options import Options

UNKNOWN = Reading("")  # The guess for a column that has shown no value.

# Files that share a delimiter are taken to share each column's decimal mark, so both are keyed by it first.
Evidences = dict[str, dict[str, Evidence]]
Readings = dict[str, dict[str, Reading]]


def fixed_readings(names: list[str], options: Options, settled: SourceState | None) -> dict[str, Reading]:
    """What the options or the store say of each column. Empty parts are left to the evidence."""
    fixed = {}
    for name in names:
        named = (options.types or {}).get(name, "")
        if not named and isinstance(options.date_format, Mapping) and name in options.date_format:
            named = "datetime"
        reading = Reading(named, options.decimal or "", dates.order_of(options.format_of(name)) or "", "", bool(named))
        if settled and name in settled.schema:
            dtype = settled.schema[name].dtype
            stored = {"i": "int", "f": "float", "b": "bool", "M": "datetime"}.get(dtype.kind, "text")
            order = reading.order or settled.notes["orders"].get(name, "")
            reading = replace(reading, type=stored, order=order, unit="ns" if dtype == "M8[ns]" else "us")
        fixed[name] = reading
    return fixed


def proven_mark(evidence: Evidence) -> str:
    """The decimal mark that the cells show, or nothing if they show none or both."""
    marks = [mark for mark, kinds in PROOFS.items() if evidence.count(*kinds)]
    return marks[0] if len(marks) == 1 else ""


def _proven_order(evidence: Evidence) -> str:
    days, months = evidence.count(Kind.DAY_FIRST), evidence.count(Kind.MONTH_FIRST)
    return "dmy" if days > months else "mdy" if months else ""


def _family(evidence: Evidence) -> str:
    """`number`, `datetime`, `bool` or `text`; nothing if there are only gaps."""
    present = evidence.total - evidence.count(*GAPS)
    if not present:
        return ""
    if 100 * evidence.count(*DATES, Kind.STAMP) >= 99 * present:
        return "datetime"
    if 100 * evidence.count(*NUMBERS) >= 99 * present:
        return "text" if evidence.count(Kind.CODE) or evidence.count(Kind.ADDRESS) == present else "number"
    return "bool" if evidence.count(Kind.BOOL) == evidence.total else "text"


def _number_type(evidence: Evidence, fractions: int) -> str:
    if not fractions and not evidence.count(*GAPS):
        return "int"
    return "text" if evidence.count(Kind.INEXACT) else "float"


def guess(evidence: Evidence, fixed: Reading, earlier: Reading = UNKNOWN) -> Reading:
    """A reading for these cells alone, leaning on an earlier guess where they leave a choice."""
    family = fixed.type or _family(evidence) or {"int": "float", "bool": "text"}.get(earlier.type, earlier.type)
    if family in ("number", "int", "float"):
        mark = fixed.mark or proven_mark(evidence) or earlier.mark or "."
        if family == "number":
            family = _number_type(evidence, evidence.count(*FRACTIONS[mark]))
        marked = family != "text" and evidence.count(*MARKED, Kind.CODE)
        return Reading(family, mark if marked else "", loose=fixed.loose)
    if family == "datetime":
        order = fixed.order or _proven_order(evidence) or earlier.order or "dmy"
        unit = fixed.unit or ("ns" if evidence.counts["nanos"] else earlier.unit)
        return Reading(family, "", order if evidence.count(*DATES[1:]) else "", unit)
    return Reading(family, loose=fixed.loose and family == "bool")


@dataclass
class Decision:
    """The readings of all columns.

    Attributes
    ----------
    doubts
        Cells that can be read two ways. Their readings are guesses, and a build raises.
    """

    readings: Readings
    warnings: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    marks: dict[str, dict[str, str]] = field(default_factory=dict)
    orders: dict[str, str] = field(default_factory=dict)

    @property
    def columns(self) -> dict[str, Reading]:
        """One reading of each column; those of other delimiters differ in their marks at most."""
        return next(iter(self.readings.values()))


class Settler:
    """Decides each column over the whole input. `leanings` are the marks that the head of the first file proved."""

    def __init__(self, evidences: Evidences, place: str, leanings: Mapping[str, str], stored: Json) -> None:
        self.evidences, self.place, self.leanings = evidences, place, leanings
        self.stored_marks = stored["marks"] if stored else {}
        self.decision = Decision({delimiter: {} for delimiter in evidences})
        self.totals: dict[str, Evidence] = {}
        for columns in evidences.values():
            for name, evidence in columns.items():
                self.totals.setdefault(name, Evidence()).add(evidence)
        numeric = [name for name, evidence in self.totals.items() if _family(evidence) == "number"]
        self.shown = {
            delimiter: {proven_mark(columns[name]) for name in numeric if name in columns} - {""}
            for delimiter, columns in evidences.items()
        }

    def decide(self, fixed: Mapping[str, Reading]) -> Decision:
        for name, given in fixed.items():
            total = self.totals[name]
            only_nan = total.count(Kind.NAN) and not total.count(Kind.MARK)
            family = given.type or _family(total) or ("float" if only_nan else "text")
            marks = dict.fromkeys(self.evidences, "")
            if family in ("number", "int", "float"):
                marks = {delimiter: given.mark or self._mark(name, delimiter) for delimiter in self.evidences}
            if family == "number":
                fractions = sum(self.evidences[key][name].count(*FRACTIONS[mark]) for key, mark in marks.items())
                family = _number_type(total, fractions)
            reading = self._times(name, given) if family == "datetime" else Reading(family, loose=given.loose)
            if family == "text" and not given.type:
                self._explain_text(name)
            for delimiter, mark in marks.items():
                self.decision.readings[delimiter][name] = replace(reading, mark=mark)
                if mark and self.evidences[delimiter][name].count(*MARKED):
                    self.decision.marks.setdefault(delimiter, {})[name] = mark
        return self.decision

    def _at(self, name: str) -> str:
        return f"{self.place}, column {quoted(name)}"

    def _mark(self, name: str, delimiter: str) -> str:
        evidence, shown = self.evidences[delimiter][name], self.shown[delimiter]
        stored = self.stored_marks.get(delimiter, {})
        if stored.get(name):
            return proven_mark(evidence) or str(stored[name])
        if evidence.count(*PROOFS["."], *PROOFS[","]):
            return proven_mark(evidence) or self.leanings.get(name) or "."
        shown = shown or set(stored.values())
        usual = "," not in shown and (delimiter != ";" or "." in shown)
        if not evidence.count(Kind.EITHER_COMMA) and (usual or not evidence.count(Kind.EITHER_POINT)):
            return "."
        cell = quoted(evidence.example(Kind.EITHER_COMMA, Kind.EITHER_POINT))
        problem = f"{self._at(name)}: {cell} may have a decimal mark or a thousands separator"
        if len(shown) == 1:
            (mark,) = shown
            self.decision.warnings.append(
                f'{problem}. It was read with the decimal mark of the other columns; decimal="{mark}" confirms that.'
            )
            return mark
        self.decision.doubts.append(f'{problem}, and no other cell decides. Pass decimal="." or decimal=",".')
        return "," if delimiter == ";" else "."

    def _times(self, name: str, given: Reading) -> Reading:
        total = self.totals[name]
        order = given.order or _proven_order(total)
        if not order and total.count(Kind.EITHER_DATE):
            cell = total.example(Kind.EITHER_DATE).strip()
            sign = next(sign for sign in cell if not sign.isdigit())
            year = "%y" if total.counts["short_year"] else "%Y"
            self.decision.doubts.append(
                f"{self._at(name)}: {quoted(cell)} may have the day or the month first, and no other cell decides. "
                f'Pass date_format="%d{sign}%m{sign}{year}" or date_format="%m{sign}%d{sign}{year}".'
            )
        elif order == "dmy" and not given.order and total.counts["short_year"]:
            self.decision.warnings.append(
                f"{self._at(name)}: {quoted(total.example(Kind.DAY_FIRST))} was read as day, month and year, but the "
                "year may come first. Pass date_format= to say which."
            )
        if order:
            self.decision.orders[name] = order
        return Reading("datetime", "", order or "dmy", given.unit or ("ns" if total.counts["nanos"] else "us"))

    def _explain_text(self, name: str) -> None:
        """Warn of a column that is text although it looks like something else."""
        total = self.totals[name]
        present, numbers = total.total - total.count(*GAPS), total.count(*NUMBERS)
        if _family(total) == "number":
            cause = f"it has gaps or fractions, and float64 would change {quoted(total.example(Kind.INEXACT))}"
        elif total.count(Kind.CODE):
            if numbers < present or 2 * total.count(Kind.CODE) > present or not total.count(*MARKED, Kind.REAL):
                return
            cause = f"{quoted(total.example(Kind.CODE))} has a leading zero or too many digits for a number"
        elif total.count(Kind.DRESSED) and numbers + total.count(Kind.DRESSED) == present:
            cause = f"{quoted(total.example(Kind.DRESSED))} is not a plain number"
        elif numbers < present and (10 * numbers >= 9 * present or numbers == present - 1 > 3):
            stray = total.example(Kind.TEXT, Kind.DRESSED, Kind.BOOL, *DATES)
            cause = f"{present - numbers:,} of its {present:,} values, such as {quoted(stray)}, are not numbers"
        elif present and 10 * total.count(*DATES) >= 9 * present:
            cause = f"some of its values, such as {quoted(total.example(Kind.TEXT, *NUMBERS))}, are not dates"
        else:
            return
        self.decision.warnings.append(
            f'{self._at(name)} is read as text: {cause}. Pass types={{{quoted(name)}: "text"}} if that is meant.'
        )


def kept_columns(totals: Mapping[str, Evidence], names: list[str], optional: frozenset[str]) -> list[str]:
    """The names without those `optional` ones that have no values. Only such a column may be in some files alone."""
    kept, places = [], {name: index for index, name in enumerate(names)}
    for name, evidence in totals.items():
        filled = evidence.total > evidence.count(Kind.EMPTY)
        if filled and name not in places:
            raise SourceError(
                f"{evidence.examples['surplus']} has values in a column with no name, which the other files lack. "
                "Pass columns= to name the ones that you want."
            )
        if filled and evidence.counts["absent"]:
            raise SourceError(
                f"{evidence.examples['absent']} lacks the column {quoted(name)}, which other files have. Pass columns= "
                "to name the ones that all files have."
            )
        if name in places and (filled or name not in optional):
            kept.append(name)
    return sorted(kept, key=places.__getitem__)
