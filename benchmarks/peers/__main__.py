"""dz and its peers on the same files. At full size it also writes docs/peers.md and its chart."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import clicks as clicks_benchmark
from benchmarks import harness, lists, workloads
from benchmarks import photos as photos_benchmark
from benchmarks.harness import report
from benchmarks.peers.chart import Panel, chart
from benchmarks.peers.runs import NAMES, ROOT, Result, run
from dz.core.units import format_bytes

REPEATS = 3
BUILDERS = ("datasets", "ray", "litdata")
RESULTS: dict[str, dict[str, Result]] = {}
TITLES = {
    "wide": "`wide`, 100 MB of CSV to 3 GB",
    "narrow": "`narrow`, 100 MB of CSV",
    "volumes": "`volumes`, a 1 GB .npy",
    "large": "`wide`, 1 GB of CSV to 30 GB",
    "large_narrow": "`narrow`, 1 GB of CSV",
    "clicks": "`clicks`, 1 GB of CSV",
    "tokens": "`tokens`, 200,000 rows of Parquet",
    "photos": "`photos`, 5,000 JPEGs",
}


class Column(NamedTuple):
    key: str  # Of a `Result`.
    title: str
    show: Callable[[Any], str]


COLUMNS = [
    Column("build", "Build", "{:.2f} s".format),
    Column("sync", "Then until on disk", "{:.2f} s".format),
    Column("peak", "Peak memory of the build", format_bytes),
    Column("load", "Shuffled rows a second", "{:,.0f}".format),
]


def ahead(what: str, ours: float, theirs: float, peer: str, goal: float) -> None:
    report(what, f"{ours / theirs:.2f} times as fast as {NAMES[peer]}", f"{goal:g} times", ours / theirs >= goal)


def compare(workload: str, kind: str, tool: str, peers: tuple[str, ...] | None, goal: float) -> None:
    """Against the fastest of `peers`, or of all that can do the job."""
    speeds = {
        name: 1 / value if kind == "build" else value
        for name, result in RESULTS[workload].items()
        if (value := getattr(result, kind))
    }
    best = max(peers or [name for name in speeds if not name.startswith("dz")], key=speeds.__getitem__)
    ahead(f"{kind.capitalize()} {TITLES[workload]}: {NAMES[tool]}", speeds[tool], speeds[best], best, goal)


def everyone(workload: str, source: Path, builders: tuple[str, ...], readers: tuple[str, ...]) -> None:
    """`builders` load what they built, and `readers` load dz's store, or what they prepare."""
    results = RESULTS[workload] = {}
    for tool in ("dz", *builders):
        results[tool] = run(tool, source, builds=REPEATS, loads=REPEATS)
    for tool in readers:
        results[tool] = run(tool, source, loads=REPEATS, store=source.with_name(f"{source.stem}-dz"))


def wide(scale: float) -> None:
    with harness.folder() as folder:
        workloads.write_csv("wide", folder / "wide.csv", int(750_000 * scale))
        everyone(
            "wide", folder / "wide.csv", ("dz_compact", "polars", *BUILDERS), ("tensorstore", "annbatch", "mosaic")
        )
        RESULTS["wide"]["dask"] = run("dask", folder / "wide.csv", builds=REPEATS)
    compare("wide", "build", "dz", ("dask",), 6)
    compare("wide", "build", "dz", BUILDERS, 5)
    compare("wide", "load", "dz", None, 3)
    compare("wide", "load", "dz_compact", None, 5)


def narrow(scale: float) -> None:
    with harness.folder() as folder:
        workloads.write_csv("narrow", folder / "narrow.csv", int(850_000 * scale))
        everyone("narrow", folder / "narrow.csv", ("polars", *BUILDERS), ("tensorstore", "annbatch", "mosaic"))
    compare("narrow", "build", "dz", None, 1)
    compare("narrow", "load", "dz", None, 1)


def volumes(scale: float) -> None:
    with harness.folder() as folder:
        workloads.write_volumes(folder / "volumes.npy", int(2000 * scale))
        everyone("volumes", folder / "volumes.npy", ("tensorstore", *BUILDERS), ("polars", "mosaic"))
    compare("volumes", "build", "dz", None, 1)
    compare("volumes", "load", "dz", None, 1)


def large(scale: float) -> None:
    with harness.folder() as folder:
        workloads.write_csv("wide", source := folder / "wide.csv", int(7_500_000 * scale))
        found = RESULTS["large"] = {
            tool: run(tool, source, builds=REPEATS) for tool in ("dz", "dz_compact", "dz_cluster", "polars")
        }
        found["dask"] = run("dask", source, builds=1)
    compare("large", "build", "dz", ("dask",), 10)
    compare("large", "build", "dz_cluster", ("dask",), 7)
    compare("large", "build", "dz", ("polars",), 2)
    compare("large", "build", "dz_compact", ("polars",), 3)
    ahead(f"Build {TITLES['large']}: dz, compact", found["dz"].build, found["dz_compact"].build, "dz", 1.5)
    share = found["dz"].peak / found["polars"].peak
    report("Peak memory of that build", f"{share:.2f} of Polars'", "a third", share <= 1 / 3)


def large_narrow(scale: float) -> None:
    with harness.folder() as folder:
        workloads.write_csv("narrow", source := folder / "narrow.csv", int(8_500_000 * scale))
        RESULTS["large_narrow"] = {tool: run(tool, source, builds=REPEATS) for tool in ("dz", "polars")}
    compare("large_narrow", "build", "dz", None, 1)


def clicks(scale: float) -> None:
    RESULTS["clicks"] = clicks_benchmark.against_polars(int(clicks_benchmark.ROWS * scale), REPEATS)


def tokens(scale: float) -> None:
    RESULTS["tokens"] = lists.tokens(scale)


def photos(scale: float) -> None:
    RESULTS["photos"] = photos_benchmark.loading(scale)


def table(workload: str) -> str:
    results = RESULTS[workload]
    columns = [column for column in COLUMNS if any(getattr(each, column.key) is not None for each in results.values())]
    lines = [["Tool", *(column.title for column in columns)], ["---", *["--:"] * len(columns)]]
    for tool, result in results.items():
        values = (getattr(result, column.key) for column in columns)
        cells = ("" if value is None else column.show(value) for column, value in zip(columns, values, strict=True))
        lines.append([NAMES[tool], *cells])
    return "\n".join([f"## {TITLES[workload]}", "", *(f"| {' | '.join(line)} |" for line in lines)])


def panel(workload: str, key: str, title: str, form: str, unit: float = 1) -> Panel:
    """The best tool first."""
    found = {NAMES[tool].replace("`", ""): getattr(each, key) for tool, each in RESULTS[workload].items()}
    names = sorted(filter(found.get, found), key=found.__getitem__, reverse=key == "load")
    return Panel(title, {name: found[name] / unit for name in names}, form)


def publish() -> None:
    """Replace the tables of the cases that ran, and draw the chart if all of its cases were among them."""
    page = ROOT / "docs/peers.md"
    introduction, *sections = page.read_text().split("\n## ")
    tables = {section.partition("\n")[0]: f"## {section.strip()}" for section in sections}
    tables |= {TITLES[workload]: table(workload) for workload in RESULTS}
    page.write_text("\n\n".join([introduction.strip(), *(tables[t] for t in TITLES.values() if t in tables)]) + "\n")
    if not {"wide", "clicks", "tokens", "photos"} <= RESULTS.keys():
        return
    panels = [
        panel("wide", "build", "Build 100 MB of CSV into 3 GB: seconds (less is better)", "{:.1f}"),
        panel("wide", "load", "Shuffled epoch of that: million rows a second", "{:.2f}", 1e6),
        panel("clicks", "build", "Build 1 GB of click logs: seconds (less is better)", "{:.1f}"),
        panel("tokens", "load", "Padded token lists: thousand rows a second", "{:.0f}", 1e3),
        panel("tokens", "build", "Build those lists from Parquet: seconds (less is better)", "{:.2f}"),
        panel("photos", "load", "JPEGs to 224 by 224: images a second", "{:,.0f}"),
    ]
    (ROOT / "docs/peers.svg").write_text(chart(panels))


if __name__ == "__main__":
    cases = {case.__name__: case for case in (wide, large, narrow, large_narrow, volumes, clicks, tokens, photos)}
    if harness.main(__doc__, cases) == 1:
        publish()
    print("", *map(table, RESULTS), sep="\n\n")
