"""A `PackedList` stands for the plain list that release 0.1 kept."""

import pytest

from dz.core import packed
from dz.core.hashing import digest


@pytest.mark.parametrize("at_once", [1, 3, 100])
@pytest.mark.parametrize(
    "items",
    [[""], ["", 'a", "b', "\\", "\0\n", "é", "\ud83d", "\ude00", "😀", "long" * 9, ""], [3, -1, 2**60], [0.5], [True]],
)
def test_the_digest_by_items_is_that_of_the_plain_list(items, at_once, monkeypatch):
    monkeypatch.setattr(packed, "_LISTED_AT_ONCE", at_once)
    assert packed.digest_by_items({"categories": packed.PackedList.of(items)}) == digest({"categories": items})
