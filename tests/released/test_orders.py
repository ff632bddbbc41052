"""Orders and loader states of f35487d. Later releases must pass this file and its data unchanged."""

import json

import pytest

from tests.released import orders
from tests.released.archives import DATA

pytestmark = pytest.mark.filterwarnings("ignore::dz.DzWarning")

RECORDED = json.loads((DATA / "orders.json").read_text())


@pytest.mark.parametrize("name", orders.CASES)
def test_the_first_two_epochs_come_in_the_released_order(name, large):
    loader = orders.loader_factory(name, large)()
    assert orders.first_epochs(loader) == RECORDED[name]["epochs"]


@pytest.mark.parametrize("name", orders.CASES)
def test_a_saved_state_goes_on_with_the_same_batches(name, large):
    loader = orders.loader_factory(name, large)()
    assert orders.rest(loader, RECORDED[name]["state"]) == RECORDED[name]["rest"]


@pytest.mark.parametrize("name", orders.RESHAPED)
def test_a_saved_state_goes_on_with_another_batch_size_and_world_size(name, large):
    make, wanted = orders.loader_factory(name, large), RECORDED[name]
    assert orders.rest(make(**orders.NEW_SHAPE), wanted["state"]) == wanted["reshaped rest"]
    assert orders.rest(make(), wanted["reshaped state"]) == wanted["rest after reshaped state"]
