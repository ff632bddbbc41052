"""The public interface of f35487d. Later releases may add to it, and must pass this file and its data unchanged."""

import json

import pytest

import dz
from tests.released import interface
from tests.released.archives import DATA

pytestmark = pytest.mark.filterwarnings("ignore::dz.DzWarning")

RELEASED = json.loads((DATA / "interface.json").read_text())


def positional(parameters):
    return [name for name, text in parameters.items() if text.startswith(("POSITIONAL", "VAR_POSITIONAL"))]


def assert_takes_every_released_call(function, released, place):
    current = interface.parameters(function)
    takes_any_keyword = "VAR_KEYWORD" in current.values()
    assert positional(current)[: len(positional(released))] == positional(released), place
    for name, text in released.items():
        if name == "options" or (name not in current and takes_any_keyword and text.startswith("KEYWORD_ONLY")):
            continue  # `**options` may be spelled out, or the reverse. The options are tested by use.
        assert name in current, f"{place} lost {name}"
        kind, _, default = text.partition(" = ")
        current_kind, _, current_default = current[name].partition(" = ")
        widened = current_kind == "POSITIONAL_OR_KEYWORD" and not kind.startswith("VAR_")
        assert current_kind == kind or widened, f"{place}: {name}"
        assert not default or current_default == default, f"{place}: {name}"
    for name in current.keys() - released.keys():
        assert " = " in current[name] or current[name].startswith("VAR_"), f"{place} now requires {name}"


@pytest.mark.parametrize("name", RELEASED["functions"])
def test_a_function_takes_every_released_call(name):
    assert name in dz.__all__
    assert_takes_every_released_call(getattr(dz, name), RELEASED["functions"][name], name)


@pytest.mark.parametrize("name", RELEASED["classes"])
def test_a_class_keeps_its_public_bases(name):
    assert name in dz.__all__
    assert set(RELEASED["classes"][name]) <= {base.__name__ for base in getattr(dz, name).__mro__}


@pytest.mark.parametrize("kind", RELEASED["objects"])
def test_an_object_keeps_its_methods_and_attributes(kind, released):
    if kind in ("jax", "torch"):
        pytest.importorskip(kind)
    instance = interface.OBJECTS[kind](released)
    if kind in RELEASED["classes"]:
        assert isinstance(instance, getattr(dz, kind))
    for name, member in RELEASED["objects"][kind].items():
        assert hasattr(instance, name), f"{kind} lost {name}"
        if isinstance(member, dict):
            assert_takes_every_released_call(getattr(instance, name), member, f"{kind}.{name}")


@pytest.mark.parametrize("kind", ["Dataset", "Mix"])
def test_a_loader_takes_every_released_option_with_the_same_default(kind, released):
    source = interface.OBJECTS[kind](released)
    spelled_out = source.loader(8, **RELEASED["loader options"])
    assert [batch["id"].tolist() for batch in spelled_out] == [batch["id"].tolist() for batch in source.loader(8)]


def test_detect_csv_takes_every_released_option(released):
    options = dict.fromkeys(RELEASED["functions"]["read_csv"].keys() - {"paths", "block_size"})
    found = dz.detect_csv(released / "sources/first/german-0.csv", **{**options, "decimal": ","})
    assert (found.options["delimiter"], found.columns["price"]) == (";", "float")


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_command_keeps_its_arguments_and_flags(command):
    current, released = interface.command_line(command), RELEASED["commands"][command]
    count = len(released["arguments"])
    assert current["arguments"][:count] == released["arguments"]
    assert all(argument.startswith("[") for argument in current["arguments"][count:])
    assert {flag: current["flags"].get(flag) for flag in released["flags"]} == released["flags"]
