"""All that users reach has a docstring with an example, and the examples run."""

import ast
import collections
import doctest
import importlib
import inspect

import numpy as np
import pytest

import dz
from tests.support import ROOT

SOURCES = {path: path.read_text("utf-8") for path in sorted((ROOT / "dz").rglob("*.py"))}
WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path, text in SOURCES.items()
    if ">>> " in text
]
# These are public only so that other parts of dz can call them.
INTERNAL = {"summary", "of_store", "of_rows", "to_json", "from_json", "pick", "matches"}
FRAMEWORKS = ("torch", "jax", "keras", "tensorflow")


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_examples_in_a_module_run(name, tmp_path, monkeypatch):
    if (framework := name.rpartition(".")[2]) in FRAMEWORKS:
        pytest.importorskip(framework)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for number, example in enumerate(doctest.DocTestFinder().find(importlib.import_module(name))):
        needed = example.name.rpartition(".")[2]
        if needed in FRAMEWORKS and not importlib.util.find_spec(needed):
            continue
        (tmp_path / str(number)).mkdir()
        monkeypatch.chdir(tmp_path / str(number))
        example.globs = {"dz": dz, "np": np}
        runner.run(example)
    assert runner.tries and not runner.failures


def test_every_public_function_class_and_method_has_an_example():
    public = {name: getattr(dz, name) for name in dz.__all__}
    for name, value in list(public.items()):
        for method, function in inspect.getmembers(value, inspect.isfunction) if inspect.isclass(value) else ():
            if function.__module__.startswith("dz.") and not method.startswith("_") and method not in INTERNAL:
                public[f"{name}.{method}"] = function
    assert [name for name, value in public.items() if "Examples\n" not in (value.__doc__ or "")] == []


def test_no_class_name_is_defined_twice():
    nodes = (node for text in SOURCES.values() for node in ast.walk(ast.parse(text)))
    counts = collections.Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []
