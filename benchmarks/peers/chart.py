"""Two panels of bars as SVG, which reads on a light and on a dark page."""

from html import escape

WIDTH, LABELS, ROW = 440, 160, 26


def chart(panels: list[tuple[str, dict[str, float], str]]) -> str:
    """Each panel is a title, the value of each tool in the order to show them, and a format for the values."""
    height = 44 + ROW * max(len(values) for _, values, _ in panels)
    parts = []
    for index, (title, values, form) in enumerate(panels):
        left = index * WIDTH + 12
        parts.append(f'<text x="{left}" y="22" font-weight="bold">{escape(title)}</text>')
        for row, (name, value) in enumerate(values.items()):
            y, length = 36 + row * ROW, max(2, value / max(values.values()) * (WIDTH - LABELS - 80))
            colour = "#1f6feb" if name.startswith("dz") else "#afb8c1"
            parts += [
                f'<text x="{left + LABELS - 8}" y="{y + 14}" text-anchor="end">{escape(name)}</text>',
                f'<rect x="{left + LABELS}" y="{y}" width="{length:.0f}" height="18" rx="2" fill="{colour}"/>',
                f'<text x="{left + LABELS + length + 6:.0f}" y="{y + 14}">{form.format(value)}</text>',
            ]
    size = f'width="{WIDTH * len(panels)}" height="{height}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#1f2328">'
    return "\n".join([head, f'<rect {size} rx="6" fill="#ffffff"/>', *parts, "</svg>\n"])
