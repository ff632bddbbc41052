"""The manual's examples run, and its links lead somewhere."""

import importlib.util
import inspect
import re
import subprocess
import sys

import pytest

import dz
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def examples(page):
    """The blocks marked `python`; one that needs a bucket or a cluster is marked `python skip`."""
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, tmp_path):
    code = examples(page)
    for framework in ("torch", "tensorflow", "jax", "keras", "xgboost"):
        if re.search(rf"import {framework}|\.{framework}\(", code) and not importlib.util.find_spec(framework):
            pytest.skip(f"{framework} is not installed")
    (tmp_path / "page.py").write_text(code)
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


@each_page
def test_links_lead_to_files_of_the_project(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_public_name_has_a_docstring_and_is_in_the_manual():
    manual = "\n".join(page.read_text() for page in PAGES)
    public = {name: getattr(dz, name) for name in dz.__all__}
    public |= {name: value for name, value in inspect.getmembers(dz.Pipeline, callable) if name[0] != "_"}
    del public["summary"]
    assert [name for name, value in public.items() if not inspect.getdoc(value)] == []
    assert [name for name in public if not re.search(rf"\b{name}\b", manual)] == []
