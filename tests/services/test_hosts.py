"""A real scheduler and workers that share nothing but a network and S3."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.processes import started
from tests.support import ROOT, files_in

UNSHARE = ["unshare", "--net", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]


@pytest.mark.skipif("DZ_TEST_SERVERS" not in os.environ, reason="`make test-buckets` runs this")
@pytest.mark.timeout(600)
def test_a_build_on_hosts_that_die_and_join_equals_a_local_one_byte_for_byte(tmp_path):
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
        pytest.skip(f"network namespaces cannot be made without {' and '.join(missing)}")
    trial = subprocess.run([*UNSHARE, "ip", "link", "add", "hub", "type", "bridge"], capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(f"network namespaces cannot be made here: {trial.stderr.strip()}")
    command = [*UNSHARE, sys.executable, "-m", "tests.services.hosts", tmp_path]
    with started(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as program:
        writers, log = program.communicate()
    assert program.returncode == 0, log[-5000:]
    assert len(writers.split()) == 5
    local, cluster = files_in(tmp_path / "local"), files_in(tmp_path / "cluster")
    assert len(local) > 40
    assert [name for name in local.keys() | cluster.keys() if local.get(name) != cluster.get(name)] == []
