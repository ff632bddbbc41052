"""All that users reach has a docstring with an example, and the examples run."""

import ast
import collections
import inspect
import re

import dz
from tests.support import ROOT, python

SOURCES = {path: path.read_text("utf-8") for path in sorted((ROOT / "dz").rglob("*.py"))}
WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path, text in SOURCES.items()
    if ">>> " in text
]
# These are public only so that other parts of dz can call them.
INTERNAL = {"summary", "of_store", "of_rows", "to_json", "from_json", "pick", "matches"}
RUN_EXAMPLES = """
import doctest, importlib, importlib.util, os, sys, tempfile, warnings
import numpy as np
import dz

def lacks_framework(name):
    last = name.rpartition(".")[2]
    return last in ("torch", "jax", "keras", "tensorflow") and not importlib.util.find_spec(last)

warnings.simplefilter("error", dz.DzWarning)
runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
for name in sys.argv[2:]:
    for example in [] if lacks_framework(name) else doctest.DocTestFinder().find(importlib.import_module(name)):
        if not lacks_framework(example.name):
            os.chdir(tempfile.mkdtemp(dir=sys.argv[1]))
            example.globs = {"dz": dz, "np": np}
            runner.run(example)
print(runner.tries, "tried,", runner.failures, "failed")
"""


def test_the_examples_in_the_docstrings_run(tmp_path):
    """In a process of their own, since they import every framework and leave epochs open."""
    printed = python(RUN_EXAMPLES, tmp_path, *WITH_EXAMPLES, env={"PYTHONPATH": str(ROOT)})
    assert re.fullmatch(r"\d{3,} tried, 0 failed\n", printed), printed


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
