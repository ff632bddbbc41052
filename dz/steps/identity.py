"""Tell whether a user's function is the same as in an earlier run."""

import dis
import enum
import functools
import hashlib
import re
import sys
import sysconfig
import types
import uuid
from collections.abc import Iterator
from typing import Any

import numpy as np

_PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes, range)
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})
_CLASS_NOISE = {"__dict__", "__doc__", "__firstlineno__", "__module__", "__slotnames__", "__weakref__", "_abc_impl"}
_CLASS_NOISE |= {"__annotations__", "__dataclass_fields__", "__dataclass_params__"}


def identify(function: Any) -> str:
    """A digest of the code, defaults, closure and named globals, followed through the user's own modules.

    Code of installed packages counts by name and version. Whatever cannot be looked into gives a new value on every
    call, so that it is never taken as unchanged.
    """
    walker = _Walker()
    try:
        walker.visit(function)
    except Exception:
        return f"unknown-{uuid.uuid4().hex}"
    return walker.hash.hexdigest()


def is_unknown(identity: str) -> bool:
    """Whether `identify` could not look into the function."""
    return identity.startswith("unknown-")


def _is_installed(module: str | None) -> bool:
    if module is None or module.partition(".")[0] in (*sys.stdlib_module_names, "dz"):
        return True
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    return module != "__main__" and (path.startswith(_INSTALLED) or "site-packages" in path)


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


class _Walker:
    def __init__(self) -> None:
        self.hash = hashlib.blake2b(digest_size=16)
        self.open: list[Any] = []  # The objects being visited, so that a cycle ends.
        self.done: set[Any] = set()  # Functions, classes and modules' members: visiting them once is enough.

    def write(self, *parts: object) -> None:
        self.hash.update(ascii(parts).encode())

    def visit(self, value: Any, attributes: tuple[str, ...] = ()) -> None:
        """`attributes` are the names that the code at hand uses, which are all that it can take from a module."""
        if type(value) in _PLAIN:
            return self.write(value)
        for depth, other in enumerate(self.open):
            if other is value and not isinstance(value, types.ModuleType):
                return self.write("cycle", depth)
        self.open.append(value)
        self._visit(value, attributes)
        self.open.pop()

    def _visit(self, value: Any, attributes: tuple[str, ...]) -> None:
        self.write(type(value).__qualname__)
        if type(value) in (list, tuple):
            self.write(len(value))
            for item in value:
                self.visit(item, attributes)
        elif type(value) in (dict, types.MappingProxyType):
            self.visit(list(value.items()))
        elif type(value) in (set, frozenset):
            self.write(sorted(repr(item) if type(item) in _PLAIN else identify(item) for item in value))
        elif type(value) in (np.ndarray, np.memmap):
            self.write(value.dtype.descr, value.shape)
            if value.dtype.hasobject:
                self.visit(value.tolist())
            else:
                self.hash.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        elif isinstance(value, types.CodeType):
            self.write(value.co_code, value.co_names, value.co_varnames, value.co_exceptiontable, value.co_argcount)
            self.visit(value.co_consts)
        elif isinstance(value, types.ModuleType):
            self._module(value, attributes)
        elif isinstance(value, types.FunctionType | type):
            self._definition(value)
        elif isinstance(value, types.MethodType):
            self.visit([value.__func__, value.__self__])
        elif isinstance(value, property):
            self.visit([value.fget, value.fset])
        elif isinstance(value, functools.cached_property):
            self.visit(value.func)
        elif isinstance(value, types.MemberDescriptorType | enum.Enum | re.Pattern):
            self.write(getattr(value, "pattern", None), repr(value))
        elif hasattr(type(value), "cache_info") or isinstance(value, staticmethod | classmethod):
            self.visit(value.__wrapped__)
        elif type(value).__module__.startswith("torch") and hasattr(value, "untyped_storage"):
            self.visit(value.detach().cpu().numpy())
        else:
            self._reduced(value)

    def _package(self, module: str | None, name: str) -> None:
        package = sys.modules.get((module or "").partition(".")[0])
        self.write(module, name, str(getattr(package, "__version__", "")))

    def _module(self, module: types.ModuleType, attributes: tuple[str, ...]) -> None:
        if _is_installed(module.__name__):
            return self._package(module.__name__, "")
        for name in attributes:
            if name in vars(module) and (module.__name__, name) not in self.done:
                self.done.add((module.__name__, name))
                self.write(name)
                self.visit(vars(module)[name], attributes)

    def _definition(self, value: Any) -> None:
        module = value.__module__ if isinstance(value, type) else value.__globals__.get("__name__", "__main__")
        if value in self.done:
            return self.write("again", value.__qualname__)
        self.done.add(value)
        if isinstance(value, type):
            if _is_installed(module):
                return self._package(module, value.__qualname__)
            return self.visit([value.__bases__, {k: v for k, v in vars(value).items() if k not in _CLASS_NOISE}])
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        if _is_installed(module):
            self._package(module, value.__qualname__)
            return self.visit(cells)
        instructions = list(_instructions(value.__code__))
        attributes = tuple(sorted({i.argval for i in instructions if i.opcode in dis.hasname}))
        self.visit([value.__code__, value.__defaults__, value.__kwdefaults__, vars(value), cells], attributes)
        for name in sorted({i.argval for i in instructions if i.opname in ("LOAD_GLOBAL", "LOAD_NAME")}):
            if name in value.__globals__:
                self.write(name)
                self.visit(value.__globals__[name], attributes)
            elif name in ("eval", "exec", "globals"):
                raise ValueError("the globals that it uses have no names in its code")
        for name in sorted({i.argval for i in instructions if i.opname == "IMPORT_NAME"}):
            self._imported(name, attributes)

    def _imported(self, name: str, attributes: tuple[str, ...]) -> None:
        """A module that a function imports in its body. An installed one is not loaded just to be named."""
        import importlib
        import importlib.util

        package = name.partition(".")[0]
        spec = importlib.util.find_spec(package)
        origin = (spec and spec.origin) or ""
        if not (package in (*sys.stdlib_module_names, "dz") or origin.startswith(_INSTALLED)):
            self.visit(importlib.import_module(name), attributes)

    def _reduced(self, value: Any) -> None:
        """Any other object is what pickle would rebuild it from."""
        if isinstance(value, np.ufunc):
            if getattr(np, value.__name__, None) is not value and "vectorized" in value.__name__:
                raise ValueError("a ufunc made from a function does not show it")
            return self.write(value.__name__)
        reduced = value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return self._package(getattr(value, "__module__", None), reduced)
        self.visit([type(value), *reduced[:3], *(list(items or ()) for items in reduced[3:5])])
