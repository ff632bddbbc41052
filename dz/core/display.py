"""One short table for a terminal and for a notebook. Users' text stays text in both."""

import html
from abc import ABC, abstractmethod

from dz.core.schema import Schema, first_labels, held_labels
from dz.errors import listed, printable

_MOST_FIELDS = 40
_SHOWN_LABELS = 3
_LABEL_WIDTH = 32  # A longer label gets a line of its own, so that the texts stay in one column.


class Shown(ABC):
    @abstractmethod
    def summary(self) -> tuple[str, list[tuple[str, str]]]:
        """A title, and rows of a label and its text."""

    def __repr__(self) -> str:
        title, rows = self.summary()
        labels = [printable(label) for label, _ in rows]
        width = max((len(label) for label in labels if len(label) <= _LABEL_WIDTH), default=0)
        lines = [printable(title)]
        for label, (_, text) in zip(labels, rows, strict=True):
            if len(label) > width:
                lines += [f"  {label}", f"  {'':<{width}}  {printable(text)}"]
            else:
                lines.append(f"  {label:<{width}}  {printable(text)}")
        return "\n".join(lines)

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
