"""Pickles that f35487d wrote. Later releases must pass this file and its data unchanged."""

import functools
import json

import pytest

from tests.released import recipes
from tests.released.archives import DATA, assert_same, load_relocated

pytestmark = pytest.mark.filterwarnings("ignore::dz.DzWarning")

PICKLES = json.loads((DATA / "pickles.json").read_text())


@pytest.mark.parametrize(("kind", "stem"), PICKLES)
def test_a_pickle_gives_what_it_gave(kind, stem, released, recorded):
    if kind == "torch":
        pytest.importorskip("torch")
    load = functools.partial(load_relocated, released / f"pickles/{kind}/{stem}.pickle", released)
    wanted = recorded["pickles"][kind, stem]
    assert_same(recipes.PICKLE_CONTENTS[kind](wanted["name"], load), wanted["contents"], tolerance=1e-6)
