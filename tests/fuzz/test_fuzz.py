import pytest

from tests.fuzz.harness import find_targets, fuzz, short_run_cases

FAULTY_TARGET = """
import os
import numpy as np

MEMORY_LIMIT_BYTES = 50 << 20

def run_case(rng, folder):
    assert not os.listdir(folder)
    (folder / "input").touch()
    seed = rng.bit_generator.seed_seq.entropy
    if seed == 12:
        raise IndexError("out of bounds")
    if seed == 13:
        np.empty(100 << 20, "u1")
    if seed == 14:
        sum(range(2**60))
    if seed == 15:
        os._exit(3)
"""


@pytest.mark.parametrize("name", find_targets())
def test_a_short_seeded_run_finds_nothing(name):
    module_name = find_targets()[name]
    finds = fuzz(module_name, cases=short_run_cases(module_name)).finds
    assert not finds, f"python -m tests.fuzz --target {name} --seed {finds[0].seed} --cases 1\n{finds[0].problem}"


def test_an_exception_an_allocation_a_hang_and_a_crash_are_each_a_find(tmp_path, monkeypatch):
    (tmp_path / "faulty.py").write_text(FAULTY_TARGET)
    monkeypatch.syspath_prepend(tmp_path)
    result = fuzz("faulty", 10, cases=7, hang_seconds=1)
    assert result.cases == 7
    assert [find.seed for find in result.finds] == [12, 13, 14, 15]
    for find, words in zip(result.finds, ["IndexError", "allocated", "hangs", "exit code 3"], strict=True):
        assert words in find.problem
