"""Each launcher as far as it goes without its platform."""

import contextlib
import importlib.metadata
import os
import re
import shlex
import socket
import subprocess
import sys
import tomllib
from types import SimpleNamespace

import jsonschema
import pytest
import yaml

from tests.processes import started
from tests.support import ROOT

CLUSTER = ROOT / "cluster"


def strict(schema):
    """Kubernetes drops a misspelt key in silence; here it is an error."""
    if not isinstance(schema, dict):
        return schema
    schema = {key: strict(value) for key, value in schema.items()}
    return (
        {"additionalProperties": False, **schema}
        if schema.get("type") == "object" and "properties" in schema
        else schema
    )


@pytest.fixture(scope="module")
def daskjob():
    return next(
        part for part in yaml.safe_load_all((CLUSTER / "daskjob.yaml").read_text()) if part["kind"] == "DaskJob"
    )


def test_the_daskjob_fits_the_operators_schema(daskjob):
    try:
        files = importlib.metadata.files("dask-kubernetes")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs dask-kubernetes, which may be installed without its dependencies")
    definition = yaml.safe_load(next(file for file in files if file.match("crds/daskjob.yaml")).read_text())["spec"]
    (version,) = definition["versions"]
    validator = jsonschema.Draft4Validator(strict(version["schema"]["openAPIV3Schema"]["properties"]["spec"]))
    assert daskjob["apiVersion"] == f"{definition['group']}/{version['name']}"
    validator.validate(daskjob["spec"])
    assert not validator.is_valid(
        {**daskjob["spec"], "job": {"spec": {**daskjob["spec"]["job"]["spec"], "restart": 1}}}
    )


def test_the_daskjobs_commands_parse_and_its_scheduler_is_private(daskjob, monkeypatch):
    monkeypatch.syspath_prepend(CLUSTER)
    import job
    from distributed.cli import dask_scheduler, dask_worker

    cluster = daskjob["spec"]["cluster"]["spec"]
    for name, command in {"scheduler": dask_scheduler.main, "worker": dask_worker.main}.items():
        args = cluster[name]["spec"]["containers"][0]["args"]
        assert args[:2] == ["dask", name]
        assert not command.make_context(name, args[2:]).params["preload_argv"]
    args = daskjob["spec"]["job"]["spec"]["containers"][0]["args"]
    assert ROOT / args[1] == CLUSTER / "job.py"
    assert job.new_parser(None).parse_args(args[2:]).store.startswith("gs://")
    service = cluster["scheduler"]["service"]
    assert (service["type"], service["selector"]["dask.org/cluster-name"]) == ("ClusterIP", daskjob["metadata"]["name"])


def test_only_the_daskjobs_workers_run_on_spot_nodes_and_no_deadline_ends_it(daskjob):
    job, cluster = daskjob["spec"]["job"]["spec"], daskjob["spec"]["cluster"]["spec"]
    for pod in (job, cluster["scheduler"]["spec"]):
        (term,) = pod["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
        assert {"key": "cloud.google.com/gke-spot", "operator": "DoesNotExist"} in term["matchExpressions"]
    assert "activeDeadlineSeconds" not in job


def test_the_dockerfile_names_files_and_extras_that_exist():
    text = (CLUSTER / "Dockerfile").read_text()
    copied = [name for line in re.findall(r"^COPY (.*)", text, re.MULTILINE) for name in line.split()[:-1]]
    assert [name for name in copied if not (ROOT / name).exists()] == []
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(re.search(r"\.\[(.*)\]", text)[1].split(",")) <= set(extras)


def test_the_slurm_script_builds_with_a_stand_in_for_sbatch(clicks, tmp_path):
    pytest.importorskip("dask_jobqueue")
    tools = tmp_path / "bin"
    tools.mkdir()
    scripts = {
        "sbatch": 'cp "$1" job.sh; bash job.sh > job.log 2>&1 & echo "Submitted batch job $!"',
        "scancel": 'echo "$1" > cancelled',
        "python": f'exec {shlex.quote(sys.executable)} "$@"',
    }
    for name, script in scripts.items():
        (tools / name).write_text(f"#!/bin/bash\n{script}\n")
        (tools / name).chmod(0o755)
    (tmp_path / "cluster").symlink_to(CLUSTER)
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    options = [f"--interface={loopback}", "--jobs=1", "--cores=1", "--memory=2GiB", "--partition=short", "--wait=100"]
    env = {**os.environ, "PATH": f"{tools}:{os.environ['PATH']}"}
    with started(["bash", "cluster/slurm.sbatch", *clicks.arguments, *options], cwd=tmp_path, env=env) as launcher:
        assert launcher.wait() == 0
    submitted = (tmp_path / "job.sh").read_text()
    assert all(text in submitted for text in ("#SBATCH -p short", "#SBATCH --mem=2G", "tls://127.0.0.1"))
    assert (tmp_path / "cancelled").exists()
    clicks.assert_built()


class Compute:
    """Stands in for Compute Engine: a VM is a local process that runs the command of its container."""

    def __init__(self, stack, folder):
        self.stack, self.folder, self.vms, self.deleted = stack, folder, [], []

    def instances(self):
        return self

    def insert(self, project, zone, body):
        self.vms.append(body)
        if len(self.vms) == 3:
            return SimpleNamespace(execute=self.run_out_of_stock)
        if "registry/dz" not in str(body):  # An image that cannot be pulled: the VM is up, and runs nothing.
            return SimpleNamespace(execute=lambda: {"id": body["name"]})
        script = yaml.safe_load(next(item["value"] for item in body["metadata"]["items"] if item["key"] == "user-data"))
        run = shlex.split(next(line for line in script["runcmd"] if line.startswith("docker run")))
        command = [sys.executable if word == "python" else word for word in run[run.index("registry/dz") + 1 :]]
        self.stack.enter_context(started(command, cwd=self.folder, stdin=subprocess.DEVNULL))
        return SimpleNamespace(execute=lambda: {"id": body["name"]})

    def run_out_of_stock(self):
        raise OSError("ZONE_RESOURCE_POOL_EXHAUSTED")

    def list(self, **query):
        vm = {"status": "RUNNING", "networkInterfaces": [{"networkIP": "127.0.0.1"}]}
        return SimpleNamespace(execute=lambda: {"items": [vm]})

    def delete(self, project, zone, instance):
        return SimpleNamespace(execute=lambda: self.deleted.append(instance))


@pytest.fixture
def launch_on_gcp(clicks, tmp_path, monkeypatch):
    """Runs the launcher with more arguments. Its attribute `compute` is the stand-in for Compute Engine."""
    instances = pytest.importorskip("dask_cloudprovider.gcp.instances")
    import dask
    import gcp

    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]

    def on_loopback(arguments, cluster_options=gcp.cluster_options):
        options, loopback = cluster_options(arguments), {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        options["scheduler_options"].update(loopback, port=port)
        options["worker_options"].update(loopback, nthreads=1)
        return options

    names = ["--project=p", "--zone=europe-west4-a", "--service-account=dz"]
    # The cluster puts its TLS keys into Dask's settings for good.
    with (
        contextlib.ExitStack() as stack,
        dask.config.set({"distributed.comm": dask.config.merge(dask.config.get("distributed.comm"))}),
    ):
        compute = Compute(stack, tmp_path)
        monkeypatch.setattr(instances, "GCPCompute", lambda credentials: compute)
        monkeypatch.setattr(instances, "is_inside_gce", lambda: True)
        monkeypatch.setattr(gcp, "cluster_options", on_loopback)

        def launch(*arguments):
            monkeypatch.setattr(sys, "argv", ["gcp.py", *clicks.arguments, *names, *arguments])
            gcp.main()

        launch.compute = compute
        yield launch


def test_the_gcp_launcher_ends_in_time_if_the_image_is_wrong(launch_on_gcp):
    with pytest.raises(SystemExit, match=r"no scheduler answered within 1 seconds\. Check --image"):
        launch_on_gcp("--image=registry/wrong", "--wait=1")
    assert set(launch_on_gcp.compute.deleted) == {vm["name"] for vm in launch_on_gcp.compute.vms} != set()


def test_the_gcp_launcher_builds_on_the_private_vms_that_it_can_get_and_deletes_them(clicks, launch_on_gcp):
    launch_on_gcp("--image=registry/dz", "--workers=2", "--wait=100")
    compute = launch_on_gcp.compute
    assert [vm["scheduling"]["preemptible"] for vm in compute.vms] == ["false", "true", "true"]
    assert not any("accessConfigs" in vm["networkInterfaces"][0] for vm in compute.vms)
    assert sorted(compute.deleted) == sorted(vm["name"] for vm in compute.vms)
    clicks.assert_built()
