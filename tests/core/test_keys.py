import pickle
import random
from collections import Counter

import numpy as np
import pytest

from dz.core.keys import FIRST_MIXER, LIBRARY, SECOND_MIXER, SPREAD, KeyArray, KeyIndex, hash_key
from dz.core.text import TextArray, utf8


def random_strings(seed, longest, prefix=""):
    rng = random.Random(seed)
    letters = "ab\0" if longest <= 8 else "ab\0é\ud800😀\uffff"
    pool = [prefix + "".join(rng.choices(letters, k=rng.randint(0, longest))) for _ in range(300)]
    return rng.choices([*pool, "", prefix, prefix + "\0"], k=700)


def keys_of(strings):
    return KeyArray.from_text(TextArray.from_strings(strings))


SAMPLES = {
    "none": [],
    "empty": [""],
    "one word": random_strings(0, 8),
    "a few words": random_strings(1, 12),
    "a shared start": random_strings(2, 9, "https://example.org/"),
    "a very long shared start": random_strings(3, 9, "x" * 300),
}
samples = pytest.mark.parametrize("strings", SAMPLES.values(), ids=SAMPLES)


@pytest.fixture(params=["real hashes", "colliding hashes", "kernels"])
def any_hashes(request, monkeypatch):
    if request.param == "kernels":
        assert LIBRARY.load()
        return
    monkeypatch.setattr(LIBRARY, "loaded", None)
    if request.param == "colliding hashes":
        hashes = KeyArray.hashes
        monkeypatch.setattr(KeyArray, "hashes", lambda keys: hashes(keys) & np.uint64(0xF8 << 56))


def colliding_strings():
    """Texts of two words that all have one hash, since a second word can be solved for whatever the first is."""
    undo_first, undo_second = pow(FIRST_MIXER, -1, 2**64), pow(SECOND_MIXER, -1, 2**64)
    found = []
    for number in range(3000):
        first = b"%08d" % number
        mixed = (12345 - hash_key(first + bytes(8)) + hash_key(bytes(8))) * undo_second % 2**64
        second = ((mixed ^ mixed >> 32) * undo_first ^ 8 * SPREAD) % 2**64
        if (key := first + second.to_bytes(8, "little")).isascii():
            found.append(key.decode())
    assert len(found) > 3 and {hash_key(text.encode()) for text in found} == {12345}
    return found * 2


def test_keys_with_one_hash_are_told_apart(any_hashes):
    strings = colliding_strings()
    distinct, totals = keys_of(strings).totals(np.ones(len(strings), np.uint8))
    assert sorted(distinct.to_text().tolist()) == sorted(set(strings)) and set(totals) == {2}
    assert KeyIndex(keys_of(strings[:3])).find(keys_of(strings[:4])).tolist() == [0, 1, 2, -1]


@samples
def test_totals_are_those_of_a_counter_in_the_order_of_the_hashes(strings, any_hashes):
    distinct, totals = keys_of([*strings, "a"]).totals(np.full(len(strings) + 1, 200, np.uint8))
    assert sorted(zip(distinct.to_text().tolist(), totals / 200, strict=True)) == sorted(
        Counter([*strings, "a"]).items()
    )
    assert distinct.hashes().tolist() == sorted(distinct.hashes().tolist())


@samples
def test_text_is_taken_joined_and_pickled_as_a_list_would_be(strings):
    text = TextArray.from_strings(strings)
    indices, mask = np.arange(len(strings))[::-3], np.arange(len(strings)) % 3 == 0
    assert text.take(indices).tolist() == strings[::-3]
    assert text[mask].tolist() == strings[::3]
    assert TextArray.concat([text, text]).decode().tolist() == strings * 2
    assert TextArray(text.data, text.offsets[len(strings) // 2 :]).tolist() == strings[len(strings) // 2 :]
    assert pickle.loads(pickle.dumps(text)).tolist() == strings
    assert keys_of(strings).take(indices).to_text().tolist() == strings[::-3]


@samples
def test_keys_sort_as_python_sorts_strings(strings):
    assert [strings[index] for index in keys_of(strings).argsort()] == sorted(strings)


@samples
def test_groups_hold_exactly_the_equal_keys(strings, any_hashes):
    groups = keys_of(strings).groups()
    distinct = [strings[index] for index in groups.representatives]
    assert sorted(zip(distinct, groups.sizes, strict=True)) == sorted(Counter(strings).items())
    assert [distinct[number] for number in groups.numbers()] == strings


@samples
def test_an_index_finds_what_a_dict_finds(strings, any_hashes):
    positions = {string: position for position, string in enumerate(sorted(set(strings[::2])))}
    wanted = [*strings, "absent", "absent, and longer"]
    found = KeyIndex(keys_of(list(positions))).find(keys_of(wanted))
    assert found.tolist() == [positions.get(string, -1) for string in wanted]


@samples
def test_one_key_is_hashed_and_found_as_many_are(strings):
    assert [hash_key(utf8(string)) for string in strings] == keys_of(strings).hashes().tolist()
    index = KeyIndex(keys_of(sorted(set(strings[::2]))))
    assert [index.find_one(utf8(string)) for string in strings] == index.find(keys_of(strings)).tolist()
