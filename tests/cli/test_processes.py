"""The command as a process of its own: on a cluster, on a terminal, and interrupted."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import dz
from tests.support import ROOT, assert_same_store, everything

DZ = [sys.executable, "-m", "dz"]
ENVIRONMENT = {"PYTHONPATH": str(ROOT), "TERM": "xterm", "COLUMNS": "100"}

# The last row waits for as long as the file `hold` exists.
HELD = """
import os, pathlib, time
import numpy as np
import dz

def wait(batch):
    while batch["a"][-1] == 9999 and os.path.exists("hold"):
        pathlib.Path("waiting").touch()
        time.sleep(0.05)
    return {"a": batch["a"] * 2}

pipeline = dz.from_numpy({"a": np.arange(10000)}).map(wait, version=1)
"""


def start(*arguments, **streams):
    return subprocess.Popen([*DZ, *arguments], env=os.environ | ENVIRONMENT, start_new_session=True, **streams)


@pytest.mark.parametrize("options", [[], ["--workers", "2"]])
def test_ctrl_c_says_that_the_command_resumes_and_it_does(run, options):
    Path("p.py").write_text(HELD)
    Path("hold").touch()
    with start("build", "p.py", "s.zarr", *options, stderr=subprocess.PIPE, text=True) as process:
        try:
            while not Path("waiting").exists():
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.05)
            family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
            listening = {c.laddr.ip for each in family for c in each.net_connections() if c.status == "LISTEN"}
            os.killpg(process.pid, signal.SIGINT)  # As a terminal does.
            time.sleep(0.3)
        finally:
            Path("hold").unlink()
        said = process.stderr.read()
    assert listening == ({"127.0.0.1"} if options else set())
    assert (process.returncode, said.strip()) == (130, "Interrupted. Run the same command again: it will resume.")
    assert "has not finished" in run("info s.zarr", status=1).stderr
    run("build p.py s.zarr")
    assert everything(dz.open("s.zarr")["train"])["a"].tolist() == list(range(0, 20000, 2))


def test_bars_go_to_a_terminal_and_the_recipe_to_stdout(sales):
    pty = pytest.importorskip("pty")
    ours, theirs = pty.openpty()
    with start("build", "sales.csv", "s.zarr", "--target=churn", stdout=subprocess.PIPE, stderr=theirs) as process:
        os.close(theirs)
        screen = b""
        with pytest.raises((OSError, EOFError)), open(ours, "rb", 0) as terminal:
            while piece := terminal.read(4096):
                screen += piece
            raise EOFError
        compile(process.stdout.read(), "recipe.py", "exec")
    assert process.returncode == 0
    assert all(words in screen for words in (b"Writing", b"100%", b"400 rows"))


def test_a_scheduler_builds_the_same_store(run, sales, client):
    line = "build sales.csv --target churn --shuffle --skip-label no"
    before = client.cluster.scheduler.transition_counter
    assert "rows\n" not in run(line, "there.zarr", "--scheduler", client.scheduler.address).stderr
    assert client.cluster.scheduler.transition_counter > before
    run(line, "here.zarr")
    assert_same_store(dz.open("there.zarr"), dz.open("here.zarr"))


def test_a_scheduler_that_does_not_answer_is_named(run, sales, monkeypatch):
    monkeypatch.setattr("dz.cli.cluster._CONNECT_SECONDS", 0.3)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        said = run("build sales.csv s.zarr --target churn --scheduler", address, status=1).stderr
    assert f"No Dask scheduler answers at {address}" in said
