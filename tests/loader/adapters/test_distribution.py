"""The real tf.distribute and keras.distribution, in one pair of workers."""

import importlib.util
import json
import shutil
import subprocess
import sys

import pytest

from tests.loader.adapters.isolated_job import EPOCHS, ROWS
from tests.loader.adapters.jobs import assert_whole_epochs
from tests.support import ROOT

# The job's processes end with the namespace's first, and so cannot outlive the test.
ISOLATED = ["unshare", "--map-root-user", "--net", "--uts", "--pid", "--fork", "--kill-child"]


@pytest.mark.timeout(900)
def test_every_row_comes_once_in_each_epoch_and_a_resumed_run_goes_on_alike(_numbers, tmp_path):
    for package in ("tensorflow", "jax", "keras"):
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"{package} is not installed")
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("there are no network namespaces, and the job's servers would listen on every interface")
    job = [sys.executable, "-m", "tests.loader.adapters.isolated_job", _numbers._reader.store.url, tmp_path]
    subprocess.run([*ISOLATED, *job], cwd=ROOT, check=True, timeout=850)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    assert len(ranks[0]) == 5
    for form in ranks[0]:
        print(form)
        assert_whole_epochs([runs[form][0] for runs in ranks], ROWS, EPOCHS)
        for unbroken, resumed in (runs[form] for runs in ranks):
            assert resumed == unbroken[len(unbroken) * 7 // 15 :]
