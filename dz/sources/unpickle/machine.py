"""The pickle machine with every call replaced by a record of it, and the walk that turns records into values."""

import pickle
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import IO, Any, ClassVar, TypeAlias

NESTING_LIMIT = 100
KEY_LIMIT = 1_000  # Values in a tuple that is a key.

# Makes a value from a call's arguments and the state that was then set on it.
Builder: TypeAlias = Callable[[tuple[Any, ...], Any], Any]

_LEAVES = {int, float, str, bool, type(None)}
_MAKERS = {"copyreg._reconstructor", "pandas.__pyx_unpickle_NDArrayBacked"}  # The class is their first argument.
_MAPPINGS = {"collections.OrderedDict", "collections.defaultdict"}

# The names that the machine deals with itself.
HANDLED_NAMES = {*_MAKERS, *_MAPPINGS, "builtins.getattr"}


class RefusedNameError(Exception):
    """The pickle names something that is not data; the argument is its name."""


class PickleLimitError(Exception):
    """The argument completes the sentence "The pickle …"."""


@dataclass(frozen=True, slots=True)
class RecordedName:
    """A class or function that a pickle names, by its package and its own name: modules move between releases."""

    key: str
    full: str


@dataclass(eq=False, slots=True)
class RecordedCall:
    name: RecordedName
    args: tuple[Any, ...]
    state: Any = None


class RecordingUnpickler(pickle._Unpickler):
    """Python's own unpickler, which unlike the one in C lets each instruction be replaced.

    The one in C allocates whatever length a pickle names, and crashes on a deep key. So dz needs this private class,
    here alone, and a test notices a change in its instructions.

    `known` gives the name to record for a module and a name, or raises. No read asks for more than `size` bytes.
    """

    stack: list[Any]
    read: Callable[[int], bytes]
    pop_mark: Callable[[], list[Any]]

    def __init__(self, stream: IO[bytes], size: int, known: Callable[[str, str], RecordedName]) -> None:
        super().__init__(_BoundedStream(stream, size), encoding="latin-1")
        self.known = known

    def find_class(self, module: str, name: str) -> RecordedName:
        return self.known(module, name)

    def _instantiate(self, name: Any, args: Iterable[Any]) -> None:
        if not isinstance(name, RecordedName):
            raise pickle.UnpicklingError("it calls something that is not a function")
        args = tuple(args)
        if name.key in _MAKERS:
            self._instantiate(args[0], ())
        elif name.key == "builtins.getattr":
            is_zone = isinstance(args[0], RecordedName) and args[0].key == "zoneinfo.ZoneInfo"
            if not is_zone or args[1] != "_unpickle":
                raise RefusedNameError(name.full)
            self.stack.append(args[0])
        elif name.key in _MAPPINGS and not (args and isinstance(args[0], list)):
            self.stack.append({})
        else:
            self.stack.append(RecordedCall(name, args))

    def _call(self) -> None:
        args = self.stack.pop()
        if type(args) is not tuple or len(args) > 16:
            raise pickle.UnpicklingError("a call has no proper arguments")
        self._instantiate(self.stack.pop(), args)

    def _build(self) -> None:
        state = self.stack.pop()
        if isinstance(self.stack[-1], RecordedCall):
            self.stack[-1].state = state
        elif not isinstance(self.stack[-1], dict):
            raise pickle.UnpicklingError("it sets attributes of something that it did not make")

    def _bytearray(self) -> None:
        self.stack.append(self.read(int.from_bytes(self.read(8), "little")))

    def _set_items(self, items: list[Any]) -> None:
        if type(self.stack[-1]) is not dict:
            raise pickle.UnpicklingError("it sets items of something that is not a dict")
        self.stack[-1].update(zip(_checked_keys(items[::2]), items[1::2], strict=True))

    def _set_item(self) -> None:
        self._set_items([self.stack.pop(-2), self.stack.pop()])

    def _dict(self) -> None:
        items = self.pop_mark()
        self.stack.append({})
        self._set_items(items)

    def _add_items(self) -> None:
        items = _checked_keys(self.pop_mark())
        set.update(self.stack[-1], items)

    def _frozenset(self) -> None:
        items = _checked_keys(self.pop_mark())
        self.stack.append(frozenset(items))

    def _unsupported(self) -> None:
        raise RefusedNameError("an object that is not plain data")

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = {
        **pickle._Unpickler.dispatch,
        **dict.fromkeys(pickle.REDUCE + pickle.NEWOBJ, _call),
        **dict.fromkeys(pickle.EXT1 + pickle.EXT2 + pickle.EXT4 + pickle.NEWOBJ_EX, _unsupported),
        pickle.BUILD[0]: _build,
        pickle.BYTEARRAY8[0]: _bytearray,
        pickle.SETITEM[0]: _set_item,
        pickle.SETITEMS[0]: lambda self: self._set_items(self.pop_mark()),
        pickle.DICT[0]: _dict,
        pickle.ADDITEMS[0]: _add_items,
        pickle.FROZENSET[0]: _frozenset,
    }


def _checked_keys(keys: list[Any]) -> list[Any]:
    """Hashing a tuple recurses in C with no limit, and visits a shared tuple each time that it meets it."""
    for key in keys:
        if type(key) is tuple or type(key) is frozenset:
            waiting = [key]
            for value in waiting:
                if type(value) is tuple or type(value) is frozenset:
                    waiting.extend(value)
                if len(waiting) > KEY_LIMIT:
                    raise PickleLimitError(f"has a key of more than {KEY_LIMIT:,} values")
    return keys


class _BoundedStream:
    """A stream that checks a length before it allocates for it."""

    def __init__(self, stream: IO[bytes], size: int) -> None:
        self.stream, self.size, self.readline = stream, size, stream.readline

    def read(self, count: int) -> bytes:
        if count > self.size or len(data := self.stream.read(count)) < count:
            raise EOFError
        return data


class Rebuilder:
    """Rebuilds values from the inside out.

    A pickle can refer to one list twice, and to that pair twice, so a few bytes can stand for any number of values.
    `expanded_bytes` is about the bytes that all would take written out, and may not pass `limit`.
    """

    def __init__(self, builder: Callable[[RecordedName], Builder], limit: int) -> None:
        self.builder, self.limit, self.expanded_bytes = builder, limit, 0
        # For each container's id: its result, its bytes, and its levels.
        self.done: dict[int, tuple[Any, int, int]] = {}
        self.deepest = 0

    def resolve(self, value: Any, depth: int = 0) -> Any:
        kind = type(value)
        if kind is RecordedName and value.key in ("pandas.NA", "pandas.NaT"):
            value, kind = None, type(None)
        if kind in _LEAVES or kind is bytes or kind is RecordedName:
            self.expanded_bytes += len(value) if kind is str or kind is bytes else 8
            return value
        if known := self.done.get(id(value)):
            result, size, height = known
            self.expanded_bytes += size
            self._check(depth + height)
            return result
        bytes_before, outer_depth = self.expanded_bytes, self.deepest
        self.deepest = 0
        self._check(depth + 1)
        result = self._rebuild(value, kind, depth + 1)
        self.done[id(value)] = result, self.expanded_bytes - bytes_before, self.deepest - depth
        self._check(outer_depth)
        return result

    def _check(self, depth: int) -> None:
        self.deepest = max(self.deepest, depth)
        if depth > NESTING_LIMIT:
            raise PickleLimitError(f"is nested more than {NESTING_LIMIT} levels deep, or holds itself")
        if self.expanded_bytes > self.limit:
            raise PickleLimitError(f"repeats its own parts until they stand for more than {self.limit:,} bytes")

    def _rebuild(self, value: Any, kind: type, depth: int) -> Any:
        self.expanded_bytes += 8
        if kind is RecordedCall:
            args = tuple([self.resolve(arg, depth) for arg in value.args])
            state = self.resolve(value.state, depth)
            self._check(depth)
            return self.builder(value.name)(args, state)
        if kind is dict:
            return {self.resolve(key, depth): self.resolve(item, depth) for key, item in value.items()}
        if kind is list and set(map(type, value)) <= _LEAVES:
            self.expanded_bytes += 8 * len(value)
            return value
        if kind in (list, tuple, set, frozenset):
            return kind([self.resolve(item, depth) for item in value])
        raise pickle.UnpicklingError(f"it holds a {kind.__name__}")
