"""Panels of bars, two abreast, as SVG that reads on a light and on a dark page."""

from html import escape
from typing import NamedTuple

WIDTH, LABELS, ROW, TITLE = 440, 170, 26, 44


class Panel(NamedTuple):
    title: str
    values: dict[str, float]  # By tool, in the order to show them.
    form: str


def _bars(panel: Panel, left: int, top: int) -> list[str]:
    parts = [f'<text x="{left}" y="{top + 22}" font-weight="bold">{escape(panel.title)}</text>']
    for row, (name, value) in enumerate(panel.values.items()):
        y, length = top + 36 + row * ROW, max(2, value / max(panel.values.values()) * (WIDTH - LABELS - 80))
        colour = "#1f6feb" if name.startswith("dz") else "#afb8c1"
        parts += [
            f'<text x="{left + LABELS - 8}" y="{y + 14}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{left + LABELS}" y="{y}" width="{length:.0f}" height="18" rx="2" fill="{colour}"/>',
            f'<text x="{left + LABELS + length + 6:.0f}" y="{y + 14}">{panel.form.format(value)}</text>',
        ]
    return parts


def chart(panels: list[Panel]) -> str:
    parts, top = [], 0
    for pair in zip(panels[::2], panels[1::2], strict=True):
        for index, panel in enumerate(pair):
            parts += _bars(panel, index * WIDTH + 12, top)
        top += TITLE + ROW * max(len(panel.values) for panel in pair)
    size = f'width="{2 * WIDTH}" height="{top}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#1f2328">'
    return "\n".join([head, f'<rect {size} rx="6" fill="#ffffff"/>', *parts, "</svg>\n"])
