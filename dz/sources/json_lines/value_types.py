"""What the values under each key have been, and the one type that holds them all."""

import json
from collections.abc import Iterator
from typing import Any

import msgspec
import pyarrow as pa

from dz.sources.columns import MAX_EXACT_INTEGER

# Stores keep these names.
_BOOL, _FRACTION, _TEXT, _LIST, _OBJECT = "bools", "fractions", "text", "lists", "objects"
_WHOLE, LARGE, _HUGE = "whole numbers", "whole numbers beyond float64", "whole numbers beyond int64"
_KINDS = {bool: _BOOL, float: _FRACTION, str: _TEXT, list: _LIST, dict: _OBJECT}
_PLAIN_TYPES = [
    (set[str](), pa.null()),
    ({_BOOL}, pa.bool_()),
    ({_WHOLE, LARGE}, pa.int64()),
    ({_WHOLE, _FRACTION}, pa.float64()),
    ({_TEXT}, pa.large_string()),
]


class ValueTypes(msgspec.Struct, omit_defaults=True):
    """The `kinds` of value that one place in the rows has held, null aside, and those of its `members` and `items`."""

    kinds: list[str] = []
    members: dict[str, "ValueTypes"] = {}
    items: "ValueTypes | None" = None

    def see(self, value: Any) -> int:
        """Take note of a value, and return how many members were new."""
        if value is None:
            return 0
        kind = _KINDS.get(type(value)) or _kind_of_whole(value)
        if kind not in self.kinds:
            self.kinds.append(kind)
        new = 0
        if kind == _OBJECT:
            for key, member in value.items():
                if key not in self.members:
                    self.members[key] = ValueTypes()
                    new += 1
                new += self.members[key].see(member)
        elif kind == _LIST:
            self.items = self.items or ValueTypes()
            new += sum(map(self.items.see, value))
        return new

    def add(self, later: "ValueTypes") -> None:
        self.kinds += [kind for kind in later.kinds if kind not in self.kinds]
        for key, member in later.members.items():
            self.members.setdefault(key, ValueTypes()).add(member)
        if later.items:
            self.items = self.items or ValueTypes()
            self.items.add(later.items)

    def copy(self) -> "ValueTypes":
        copy = ValueTypes()
        copy.add(self)
        return copy

    def count_members(self) -> int:
        """At any depth."""
        inner = [*self.members.values(), *([self.items] if self.items else [])]
        return len(self.members) + sum(each.count_members() for each in inner)

    @property
    def is_mixed(self) -> bool:
        """Whether only text holds all of its values."""
        kinds = set(self.kinds)
        return kinds not in ({_LIST}, {_OBJECT}) and not any(kinds <= plain for plain, _ in _PLAIN_TYPES)

    def arrow_type(self) -> Any:
        if self.kinds == [_OBJECT]:
            return pa.struct([(key, member.arrow_type()) for key, member in self.members.items()])
        if self.kinds == [_LIST] and self.items:
            return pa.list_(self.items.arrow_type())
        return next((kind for plain, kind in _PLAIN_TYPES if plain.issuperset(self.kinds)), pa.large_string())

    def leaves(self, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], "ValueTypes"]]:
        """The places that become columns, each with the keys that lead to it."""
        if self.kinds == [_OBJECT]:
            for key, member in self.members.items():
                yield from member.leaves((*path, key))
        elif self.kinds == [_LIST] and self.items:
            yield from self.items.leaves(path)
        else:
            yield path, self

    def fitted(self, value: Any) -> Any:
        """A value that was seen, as `arrow_type` holds it: where kinds are mixed, all but text is written as JSON."""
        if value is None or isinstance(value, str):
            return value
        if self.kinds == [_OBJECT]:
            return {key: self.members[key].fitted(member) for key, member in value.items()}
        if self.kinds == [_LIST] and self.items:
            return [self.items.fitted(item) for item in value]
        return json.dumps(value, ensure_ascii=False) if self.is_mixed else value


def _kind_of_whole(value: int) -> str:
    if abs(value) <= MAX_EXACT_INTEGER:
        return _WHOLE
    return LARGE if -(2**63) <= value < 2**63 else _HUGE
