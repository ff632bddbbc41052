from concurrent.futures import ThreadPoolExecutor

import pytest

from dz.store.memo import LruCache, Once


def test_a_value_is_computed_once_for_all_threads_and_again_after_a_failure():
    once, calls = Once(), []
    with pytest.raises(ZeroDivisionError):
        once.get(divmod, 1, 0)
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda _: once.get(lambda: calls.append(1) or "value"), range(50)))
    assert found == ["value"] * 50 and len(calls) == 1


def test_the_value_that_was_used_longest_ago_gives_way():
    cache = LruCache(10)
    assert [cache.setdefault(key, value, 4) for key, value in ("aA", "bB", "aX")] == ["A", "B", "A"]
    cache.get("a")
    cache.setdefault("c", "C", 4)
    assert [cache.get(key) for key in "abc"] == ["A", None, "C"]
    assert cache.setdefault("d", "D", 11) == "D" and cache.get("d") is None
