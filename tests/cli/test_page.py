import base64
import re
import zlib
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

import dz
from dz.cli.page import sampling


class Page(HTMLParser):
    """The tags of a page, and the pieces of text on each card, by its title."""

    def __init__(self, text):
        super().__init__()
        self.tags, self.cards, self.card = [], {}, None
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "h4":
            self.card = self.cards[dict(attributes)["title"]] = []

    def handle_endtag(self, tag):
        self.card = None if tag == "article" else self.card

    def handle_data(self, data):
        if self.card is not None:
            self.card.append(data)

    def figure(self, card, label):
        return float(self.cards[card][self.cards[card].index(label) + 1].strip("%").replace(",", ""))


@pytest.fixture
def page(run):
    def page(source=None, **options):
        if source:
            source.write("s.zarr", **options)
        run("info s.zarr --html page.html")
        return Page(Path("page.html").read_text(encoding="utf-8"))

    return page


@pytest.mark.parametrize("compact", ["", "--compact"])
def test_the_figures_are_those_of_the_source(run, page, sales, compact):
    run(f"build sales.csv s.zarr --target churn {compact}")
    shown = page()
    close = {"abs": 0.06}
    assert next(iter(shown.cards)) == "y"
    assert shown.figure("y", "yes") == pytest.approx(100 * (sales["churn"] == "yes").mean(), **close)
    assert shown.figure("price", "missing, imputed") == pytest.approx(100 * sales["price"].isna().mean(), **close)
    assert shown.figure("price", "mean") == pytest.approx(sales["price"].mean(), **close)
    assert shown.figure("shop", "missing or unseen") == pytest.approx(100 * (sales["shop"] == "").mean(), **close)
    days = sales["day"].fillna(sales["day"].median())
    assert shown.figure("day.month", "mean") == pytest.approx(days.dt.month.mean(), **close)


def test_splits_stand_side_by_side(page):
    shown = page(dz.from_numpy({"t": np.arange(100.0)}).split_at("t", {"val": 80}))
    assert " ".join(shown.cards["t"]).endswith("train val missing 0% 0% mean 39.5 89.5 deviation 23.09 5.766")


def test_the_page_fetches_nothing_and_keeps_text_as_text(page):
    odd = '"><script src=x></script><img src=y onerror=z>'
    source = dz.from_numpy({odd: np.array([odd, "b"] * 20), "t": np.array([f"{odd}{n}" for n in range(40)])})
    shown = page(source.split({odd: 0.5, "val": 0.5}))
    assert odd in shown.cards[odd]
    assert not {tag for tag, _ in shown.tags} & {"script", "img", "link", "iframe"}
    assert not re.search(r"https?:|url\(|@import", Path("page.html").read_text(encoding="utf-8"))


def test_every_kind_of_field_gets_a_card(page):
    count = np.arange(30)
    columns = {
        "flag": count > 9,
        "huge": np.where(count % 2, 1e308, -1e308) / (1 + count),
        "unsigned": count.astype(np.uint64) + 2**63,
        "half": count.astype(np.float16),
        "none": np.full(30, np.nan),
        "endless": np.where(count < 3, np.inf, count),
        "complex": count * 1j,
        "time": np.where(count < 6, np.datetime64("NaT"), np.datetime64("2024-01-01") + count),
        "span": count.astype("m8[m]"),
        "words": np.array([["a", "b"]] * 30),
        "vector": np.sin(np.arange(3000)).reshape(30, 100),
        "volume": np.ones((30, 6, 7, 8, 1), np.float32),
        "image": np.tile(np.array([[[0, 0, 0], [255, 0, 0]]] * 2, np.uint8), (30, 1, 1, 1)),
    }
    shown = page(dz.from_numpy(columns))
    assert list(shown.cards) == list(columns)
    assert [shown.figure(*where) for where in [("none", "missing"), ("time", "missing"), ("endless", "infinite")]] == [
        100,
        20,
        10,
    ]
    assert "2024-01-07" in shown.cards["time"]
    png = base64.b64decode([tag["src"] for name, tag in shown.tags if name == "img"][-1].partition(",")[2])
    assert zlib.decompressobj().decompress(png.partition(b"IDAT")[2]) == bytes([0, 0, 0, 0, 255, 0, 0] * 2)


def test_compact_windows_are_shown_in_the_sources_units(page):
    series = dz.from_numpy({"a": np.arange(200.0) % 2 * 10 + 100, "b": np.ones(200)}).standardize("a")
    shown = page(series.window(["a", "b"], 10, target="a").select(x=["a", "b"], y="target"), compact=True)
    assert shown.figure("a", "mean") == 105


def test_a_sorted_store_is_sampled_from_end_to_end_by_a_bounded_sample(page, monkeypatch):
    monkeypatch.setattr(sampling, "ROWS", 250)
    shown = page(dz.from_numpy({"y": np.arange(100_000) >= 70_000, "name": np.arange(100_000).astype(str)}))
    assert shown.figure("y", "True") == pytest.approx(30, abs=1)
    assert shown.figure("name", "different") == 250


def test_the_page_cannot_replace_a_part_of_the_store(run):
    dz.from_numpy({"a": [1, 2]}).write("s.zarr")
    assert "inside the store" in run("info s.zarr --html s.zarr/zarr.json", status=1).stderr
    run("verify s.zarr")
