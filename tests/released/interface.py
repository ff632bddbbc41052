"""A description of the public interface, to compare with the released one."""

import inspect
import re
import subprocess
import sys

import dz
from tests.released.recipes import BUILT, table
from tests.support import ROOT

# Reachable in f35487d, but in no manual, and made of internal types.
INTERNAL = {
    "Dataset": {"of_rows", "of_store", "summary"},
    "Field": {"from_json", "to_json"},
    "Pipeline": {"source", "steps", "summary"},
    "Plan": {"summary"},
    "Preprocessor": {"program"},
    "Selector": {"operands", "pick", "rule"},
    "Store": {"location", "manifest", "summary"},
}
OPERATORS = ["__and__", "__call__", "__getitem__", "__getitems__", "__iter__", "__len__", "__or__", "__ror__"]
OPERATORS += ["__sub__", "_repr_html_"]
COMMANDS = ["", "apply", "bench", "build", "info", "inspect", "verify"]

# How to get each kind of object that users are handed, from the folder of the released stores.
OBJECTS = {
    "Dataset": lambda root: store(root)["train"],
    "Detection": lambda root: dz.detect_csv(root / "sources/first/plain-0.csv"),
    "Field": lambda root: store(root).fields["x"],
    "Loader": lambda root: loader(root),
    "Mix": lambda root: dz.mix(list(store(root).values())),
    "Pipeline": lambda root: dz.from_numpy(table(*BUILT)),
    "Plan": lambda root: dz.from_numpy(table(*BUILT)).plan(),
    "Preprocessor": lambda root: store(root).preprocessor(),
    "Selector": lambda root: dz.numeric(),
    "Stats": lambda root: loader(root).stats,
    "Store": lambda root: store(root),
    "jax": lambda root: loader(root).jax(),
    "torch": lambda root: loader(root).torch(),
}


def store(root):
    return dz.open(root / "steps/tabular-dense")


def loader(root):
    return store(root)["train"].loader(8)


def parameters(function):
    """Each parameter's kind, and the `repr` of its default if it has one."""
    return {
        name: parameter.kind.name + ("" if parameter.default is parameter.empty else f" = {parameter.default!r}")
        for name, parameter in inspect.signature(function).parameters.items()
    }


def members(kind, instance):
    names = {name for name in dir(instance) if not name.startswith("_")} - INTERNAL.get(kind, set())
    found = {name: getattr(instance, name) for name in sorted(names)}
    described = {name: parameters(value) if callable(value) else "attribute" for name, value in found.items()}
    return described | {name: "operator" for name in OPERATORS if hasattr(instance, name)}


def command_line(command):
    """A subcommand's arguments, and for each of its flags whether it takes a value, as `--help` shows them."""
    call = [sys.executable, "-m", "dz", *command.split(), "--help"]
    text = subprocess.run(call, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    flags = {}
    for names, value in re.findall(r"^  (-[-\w]+(?:(?:, | / )-[-\w]+)*)( \S)?", text, re.MULTILINE):
        flags |= dict.fromkeys(re.findall(r"-[-\w]+", names), bool(value))
    return {"arguments": text.splitlines()[0].partition("[OPTIONS]")[2].split(), "flags": flags}
