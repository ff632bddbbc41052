"""The line "On the command line:" under an error or a warning."""

import shlex
from pathlib import Path

import pytest

from dz.cli import main
from dz.cli.hints import flags_for

BUILD_OPTIONS = main.commands["build"].params


def offered(result):
    """The flags under the last message."""
    _, found, line = result.stderr.rpartition("On the command line: ")
    return line.splitlines()[0].split("; ") if found else []


@pytest.mark.parametrize(
    ("hint", "flags"),
    [
        ({"on_error": "skip", "encoding": ...}, ["--on-error skip", "--encoding NAME"]),
        ({"mode": ...}, ["--overwrite or --append"]),
        ({"mode": "append", "compact": True}, ["--append", "--compact"]),
        ({"header": False}, ["--no-header"]),
        ({"header": 1}, ["--header-rows 1"]),
        ({"storage_options": {"token": ...}}, ["--storage-option token=VALUE"]),
        ({"block_size": "1MB", "compact": False}, []),
    ],
)
def test_a_hint_becomes_flags(hint, flags):
    assert flags_for(hint, BUILD_OPTIONS) == flags


@pytest.mark.parametrize(
    "hint",
    [
        {"types": {"it's; $(a)": "text", "b": "float"}, "quote": ""},
        {"date_format": {"day of sale": "%d/%m/%Y"}, "missing": ("-999", "n a"), "skip_footer": 2, "decode": True},
    ],
)
def test_offered_flags_parse_back_to_the_hint(hint):
    words = shlex.split(" ".join(flags_for(hint, BUILD_OPTIONS)))
    parsed = main.commands["build"].make_context("build", ["a.csv", "s.zarr", *words]).params
    assert {name: parsed[name] for name in hint} == hint


def test_the_words_of_a_message_give_no_flag(run):
    Path("p.py").write_text("raise ValueError('set memory=5 and mode=\"append\"')")
    assert offered(run("build p.py s.zarr", status=1)) == []


def test_a_pipeline_file_is_offered_only_the_flags_of_writing(run):
    Path("p.py").write_text("import dz\nraise dz.DzError('No.', hint={'on_error': 'skip', 'memory': '1GB'})")
    assert offered(run("build p.py s.zarr", status=1)) == ["--memory 1GB"]


def test_a_refusal_by_a_bucket_offers_the_storage_option(run, bucket):
    options = [f"-o{key}={value}" for key, value in bucket.options.items()]
    url = bucket.put("a.csv", b"a\n1\n")
    bucket.require(payer="mine")
    assert offered(run("inspect", url, *options, status=1)) == ["--storage-option requester_pays=PROJECT"]
    run("inspect -o requester_pays=mine", url, *options)
    bucket.require(token="t")
    assert offered(run("info", bucket / "s", *options, status=1)) == ["--storage-option token=VALUE"]
