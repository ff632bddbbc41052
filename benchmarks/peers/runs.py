"""Run a tool where it cannot reach the network, and hold what it made against what dz made."""

import json
import os
import shutil
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
NAMES = {
    "dz": "dz",
    "dz_compact": "dz, compact",
    "dz_cluster": "dz on a LocalCluster",
    "dask": "Hand-written Dask",
    "polars": "Polars",
    "datasets": "Hugging Face datasets",
    "ray": "Ray Data",
    "litdata": "LitData",
    "tensorstore": "TensorStore",
    "annbatch": "annbatch",
    "mosaic": "Mosaic streaming",
    "dz_small": "dz, `max_side=320`",
    "loop": "A Python loop over RAM",
    "dataloader": "`DataLoader`, two workers",
}
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "DO_NOT_TRACK": "1"}
_QUIET |= {"LITDATA_DISABLE_VERSION_CHECK": "1"}


@dataclass(frozen=True)
class Result:
    """Medians: seconds for a build, and rows a second for an epoch.

    `peak` is the first build's resident bytes, and `sync` the seconds from its end until its output was on the disk.
    """

    build: float | None = None
    load: float | None = None
    peak: int | None = None
    sync: float | None = None
    rows: int | None = None


def interpreter(tool: str) -> Path:
    if tool.startswith("dz") or tool == "dask":
        return Path(sys.executable)
    return ROOT / (f".venv-{tool}" if tool in ("annbatch", "mosaic") else ".venv-peers") / "bin/python"


def run(tool: str, source: Path, *, builds: int = 0, loads: int = 0, store: Path | None = None, **options) -> Result:
    """dz runs first on a source: its store stays beside the source, and later tools must give its rows."""
    folder, stem = source.parent, f"{source.stem}-{tool}"
    home = folder / "home"
    home.mkdir(exist_ok=True)
    # Without this file Ray asks for cloud metadata.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    files = {"out": stem, "first": f"{stem}-first.npy", "signatures": f"{stem}-all.npy", "result": f"{stem}.json"}
    job = {key: str(folder / name) for key, name in files.items()} | {"options": options, "store": store and str(store)}
    job |= {"tool": tool, "source": str(source), "builds": builds, "loads": loads}
    job["batch"] = 16 if source.suffix == ".npy" else 1024
    command = [str(interpreter(tool)), "-m", "benchmarks.peers.child", json.dumps(job)]
    if interpreter(tool) != Path(sys.executable):
        command = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *command]
    environment = os.environ | _QUIET | {"HOME": str(home), "PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{NAMES[tool]} failed:\n{done.stderr[-3000:]}")
    found = json.loads(Path(job["result"]).read_text())
    if tool != "dz":
        shutil.rmtree(job["out"], ignore_errors=True)
        _compare(folder, source.stem, tool, found)
    build, load = (statistics.median(found[key]) if found[key] else None for key in ("build", "load"))
    return Result(build, load, found.get("peak"), found.get("sync"), found.get("rows"))


def _compare(folder: Path, workload: str, tool: str, found: dict) -> None:
    ours = json.loads((folder / f"{workload}-dz.json").read_text())
    if found.get("rows", ours["rows"]) != ours["rows"] or not (found["load"] or "rows" in found):
        raise RuntimeError(f"{NAMES[tool]} gave {found.get('rows')} rows, and dz {ours['rows']}.")
    for kind, tolerance in (("first", 1e-5), ("all", 1e-2 if workload == "volumes" else 1e-4)):
        if (theirs := folder / f"{workload}-{tool}-{kind}.npy").exists():
            expected = np.load(folder / f"{workload}-dz-{kind}.npy")
            np.testing.assert_allclose(np.load(theirs), expected, atol=tolerance, err_msg=NAMES[tool])
