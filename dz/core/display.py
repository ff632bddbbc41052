"""One short table for a terminal and for a notebook. Users' text stays text in both."""

import html
from abc import ABC, abstractmethod

from dz.core.schema import Schema, first_labels, held_labels
from dz.errors import listed, printable

_MOST_FIELDS = 40
_SHOWN_LABELS = 3


class Shown(ABC):
    @abstractmethod
    def summary(self) -> tuple[str, list[tuple[str, str]]]:
        """A title, and rows of a label and its text."""

    def __repr__(self) -> str:
        title, rows = self.summary()
        width = min(32, max((len(printable(label)) for label, _ in rows), default=0))
        lines = [f"  {printable(label):<{width}}  {printable(text)}" for label, text in rows]
        return "\n".join([printable(title), *lines])

    def _repr_html_(self) -> str:
        title, rows = self.summary()
        left = ' style="text-align:left"'
        body = "".join(f"<tr><th{left}>{escape(label)}</th><td{left}>{escape(text)}</td></tr>" for label, text in rows)
        return f"<table><caption{left}><b>{escape(title)}</b></caption>{body}</table>"


def escape(text: object) -> str:
    return html.escape(printable(text))


def field_rows(fields: Schema) -> list[tuple[str, str]]:
    rows = []
    for name, field in list(fields.items())[:_MOST_FIELDS]:
        names, categories = held_labels(field)
        labels = names or categories
        rest = f" and {len(labels) - _SHOWN_LABELS:,} more" if labels and len(labels) > _SHOWN_LABELS else ""
        shown = f": {listed(first_labels(labels, _SHOWN_LABELS))}{rest}" if labels else ""
        rows.append((f"field {name}", f"{field}{shown}"))
    if len(fields) > _MOST_FIELDS:
        rows.append(("", f"and {len(fields) - _MOST_FIELDS:,} more fields"))
    return rows
