"""One card of the page for each column: a chart with the splits side by side, and a few figures."""

import base64
import collections
import struct
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from dz.cli.page.sampling import THUMBNAIL_PIXELS, THUMBNAILS, SampledColumn
from dz.core.display import escape
from dz.core.schema import Array
from dz.core.units import ceil_div

_BINS = 24
_BARS = 8
_WIDTH, _HEIGHT = 288, 84
_VALUES = 200_000  # Of an array field, for each split.


def card(column: SampledColumn, target: bool) -> str:
    """The HTML of a column's card. `target` says whether it is a label."""
    first = next(iter(column.values.values()))
    flat = {split: _thinned(values) for split, values in column.values.items()}
    present = {split: values[~_absent(values)] for split, values in flat.items()}
    figures = {column.absent: [_share(1 - len(present[s]) / len(v)) if len(v) else "–" for s, v in flat.items()]}
    if not any(map(len, present.values())):
        chart = '<p class="none">No values in the sample</p>'
    elif first.dtype.kind == "O":
        chart = _text(present, figures, categories=column.kind != "text" or target, bars=_BARS * (3 if target else 1))
    elif first.dtype.kind == "M":
        unit = first.dtype
        ticks = {split: values.astype(unit).astype(np.int64).astype(float) for split, values in present.items()}
        chart = _histogram(ticks, lambda tick: _time(np.int64(tick).astype(unit)))
        for label, pick in {"first": np.min, "last": np.max}.items():
            figures[label] = [_time(pick(values)) if len(values) else "–" for values in present.values()]
    else:
        chart = _numbers(present, figures)
    rows = "".join(
        f"<tr><th>{escape(label)}</th>{''.join(f'<td>{escape(cell)}</td>' for cell in cells)}</tr>"
        for label, cells in figures.items()
    )
    head = "".join(f'<th class="s{index}">{escape(split)}</th>' for index, split in enumerate(flat))
    pictures = _pictures(first if column.thumbnails is None else column.thumbnails)
    badge = '<span class="badge">target</span>' if target else ""
    return (
        f'<article><header><h4 title="{escape(column.name)}">{escape(column.name)}</h4>{badge}'
        f"<small>{escape(column.kind)}</small></header>{pictures}{chart}"
        f"<table><tr><td></td>{head}</tr>{rows}</table></article>"
    )


def _thinned(values: Array) -> Array:
    """All values of an array, or a random sample of them."""
    if values.size <= _VALUES:
        return values.ravel()
    return values.ravel()[np.random.default_rng(0).integers(values.size, size=_VALUES)]


def _absent(values: Array) -> Array:
    return np.asarray(values == "" if values.dtype.kind == "O" else np.isnan(values))


def _text(present: dict[str, Array], figures: dict[str, list[str]], *, categories: bool, bars: int) -> str:
    """Bars of the most frequent values, or for free text a histogram of lengths. It adds rows to `figures`."""
    counts = {split: collections.Counter(values.tolist()) for split, values in present.items()}
    figures["different"] = [f"{len(count):,}" for count in counts.values()]
    total = sum(counts.values(), collections.Counter[str]())
    if categories or len(total) <= max(_BARS, total.total() / 2):
        return _bars(counts, [label for label, _ in total.most_common(bars)], str)
    lengths = {split: np.array([len(value) for value in values], float) for split, values in present.items()}
    examples = "".join(f"<li>{escape(value[:120])}</li>" for value in list(total)[:: max(1, len(total) // 3)][:3])
    return f"<ul>{examples}</ul>{_histogram(lengths, lambda length: f'{length:,.0f} characters')}"


def _numbers(present: dict[str, Array], figures: dict[str, list[str]]) -> str:
    """Bars for a few different numbers, or else a histogram. It adds rows to `figures`."""
    kind = next(iter(present.values())).dtype.kind
    unit: Any = np.timedelta64(1, "s") if kind == "m" else np.float64(1)
    numbers = {split: (np.abs(values) if kind == "c" else values) / unit for split, values in present.items()}
    finite = {split: values[np.isfinite(values)] for split, values in numbers.items()}
    if any(len(finite[split]) < len(values) for split, values in numbers.items()):
        figures["infinite"] = [_share(1 - len(finite[s]) / max(1, len(v))) for s, v in numbers.items()]
    distinct = np.unique(np.concatenate(list(finite.values())))
    if not len(distinct):
        return '<p class="none">No finite values in the sample</p>'
    largest = float(np.abs(distinct).max())

    def show(value: float) -> str:
        # Undoing a float32 scaling leaves a 0 slightly off.
        return str(bool(value)) if kind == "b" else _number(0 if abs(value) < 1e-6 * largest else value)

    if kind != "b":
        prefix = {"c": " magnitude", "m": " seconds"}.get(kind, "")
        measures: dict[str, Callable[[Array], Any]] = {f"mean{prefix}": np.mean, "deviation": np.std}
        for label, measure in measures.items():
            with np.errstate(all="ignore"):
                figures[label] = [show(float(measure(v))) if len(v) else "–" for v in finite.values()]
    if len(distinct) <= 7:
        return _bars({s: collections.Counter(v.tolist()) for s, v in finite.items()}, distinct.tolist(), show)
    return _histogram(finite, show)


def _bars(counts: dict[str, "collections.Counter[Any]"], shown: Sequence[Any], show: Callable[[Any], str]) -> str:
    """For each of the `shown` values, and for the rest together, a bar of its share in each split."""
    totals = [max(1, count.total()) for count in counts.values()]
    lines = [(show(label), [c[label] / n for c, n in zip(counts.values(), totals, strict=True)]) for label in shown]
    most = max(max(shares) for _, shares in lines)
    if others := set().union(*counts.values()) - set(shown):
        rest = [sum(c[label] for label in others) / n for c, n in zip(counts.values(), totals, strict=True)]
        lines.append((f"{len(others):,} others", rest))
    rows = []
    for number, (label, shares) in enumerate(lines):
        tip = escape(f"{label[:200]}: " + ", ".join(f"{s} {_share(v)}" for s, v in zip(counts, shares, strict=True)))
        bars = "".join(f'<i class="s{i}" style="width:{v / most:.1%}"></i>' for i, v in enumerate(shares))
        if max(shares) > most:
            bars = ""  # The rest together may be far off the scale of the others.
        style = "bar rest" if number == len(shown) else "bar"
        rows.append(
            f'<div class="{style}" title="{tip}"><span>{escape(label[:200])}</span>'
            f"<div>{bars}</div><b>{_share(shares[0])}</b></div>"
        )
    return f'<div class="bars">{"".join(rows)}</div>'


def _histogram(values: dict[str, Array], show: Callable[[float], str]) -> str:
    """The first split as columns and the others as outlines, each in shares of its own rows."""
    pooled = np.concatenate(list(values.values()))
    least, greatest = float(pooled.min()), float(pooled.max())
    low, high = (float(edge) for edge in np.quantile(pooled, [0.005, 0.995], method="nearest"))
    # A far outlier would squeeze all other values into one bin, so it joins the outermost one.
    reach = (high - low) / 2 or np.inf
    low, high = low if low - least > reach else least, high if greatest - high > reach else greatest
    span, bins = high / 2 - low / 2, _BINS
    if span < 2 * _BINS and np.allclose(pooled, np.round(pooled), rtol=0, atol=1e-3):
        # Whole numbers get bins of whole widths, or some bins would hold more of them than others.
        step = int(np.ceil((round(2 * span) + 1) / _BINS))
        bins = round(2 * span) // step + 1
        places = [np.round(np.clip(each, low, high) - low) // step for each in values.values()]
    else:
        places = [(np.clip(each, low, high) / 2 - low / 2) / (span or 1) * bins for each in values.values()]
    shares = [np.bincount(np.minimum(p, bins - 1).astype(int), minlength=bins) / max(1, len(p)) for p in places]
    tops, width = [_HEIGHT - each / np.max(shares) * (_HEIGHT - 2) for each in shares], _WIDTH / bins
    shapes = [
        f'<rect class="s0" x="{index * width + 0.5:.1f}" y="{top:.1f}" width="{width - 1:.1f}" height="{_HEIGHT}"/>'
        for index, top in enumerate(tops[0])
        if shares[0][index]
    ]
    for number, line in enumerate(tops[1:], 1):
        steps = "".join(f"V{top:.1f}h{width:.1f}" for top in line)
        shapes.append(f'<path class="s{number}" d="M0 {_HEIGHT}{steps}V{_HEIGHT}"/>')
    ends = f"≤ {show(low)}" if low > least else show(low), f"≥ {show(high)}" if high < greatest else show(high)
    return _svg(shapes, "histogram") + f'<div class="axis">{"".join(f"<span>{escape(e)}</span>" for e in ends)}</div>'


def _svg(shapes: Iterable[str], label: str) -> str:
    box = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" preserveAspectRatio="none"'
    return f'<svg {box} role="img" aria-label="{label}">{"".join(shapes)}</svg>'


def _pictures(rows: Array) -> str:
    """A few rows of an array field: vectors as lines, images as they are, and volumes by their middle slice."""
    if rows.ndim < 2 or rows.dtype.kind not in "biuf" or not rows.size:
        return ""
    some = rows[np.unique(np.linspace(0, len(rows) - 1, THUMBNAILS).astype(int))]
    some = some.reshape(len(some), *(size for size in some.shape[1:] if size > 1))
    if some.ndim == 4 and some.shape[1] == 3 and some.shape[3] != 3:
        some = np.moveaxis(some, 1, -1)
    image_axes = 4 if some.shape[-1] == 3 else 3  # With the axis of rows, and that of colours if there is one.
    while some.ndim > image_axes:
        some = some[:, some.shape[1] // 2]
    if some.ndim < 2:
        return ""
    side = THUMBNAIL_PIXELS if some.ndim > 2 else _WIDTH
    steps = [slice(None, None, ceil_div(size, side)) for size in some.shape[1:3]]
    levels = np.nan_to_num(some[(slice(None), *steps)].astype(float), posinf=0, neginf=0) / 2
    levels = (levels - levels.min()) / (np.ptp(levels) or 1)
    if levels.ndim == 2:
        across = np.linspace(0, _WIDTH, levels.shape[1])
        points = (zip(across, _HEIGHT - 1 - row * (_HEIGHT - 2), strict=True) for row in levels[:3])
        lines = (f'<polyline points="{" ".join(f"{x:.0f},{y:.0f}" for x, y in row)}"/>' for row in points)
        return (
            _svg(lines, "some rows")
            + '<div class="axis"><span>Three rows. The histogram is of all values.</span></div>'
        )
    images = (base64.b64encode(_png((image * 255).astype(np.uint8))).decode() for image in levels)
    tags = "".join(f'<img alt="a row" src="data:image/png;base64,{image}">' for image in images)
    return f'<div class="pictures">{tags}</div>'


def _png(image: Array) -> bytes:
    """Grey or RGB, from bytes of shape (height, width) or (height, width, 3)."""
    header = struct.pack(">IIBBBBB", image.shape[1], image.shape[0], 8, 2 if image.ndim == 3 else 0, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in image)), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def _share(share: float) -> str:
    return "0%" if not share else "<0.1%" if share < 0.0005 else f"{share:.1%}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def _time(value: Any) -> str:
    return str(np.datetime_as_string(value, "m")).replace("T", " ").removesuffix(" 00:00")
