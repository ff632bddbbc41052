"""Compiles modules of kernels for this processor, into one object file. Only a child process imports this."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.extending import intrinsic

from dz.core.kernels.calling import ArrayParameter
from dz.core.kernels.intrinsics import inlined
from dz.core.kernels.library import SYMBOL_PREFIX, CompiledKernels, host_machine

# All that the object file may refer to. A symbol that cannot be found would end the process that loads it.
_LIBC = {"open", "close", "preadv", "memcpy", "memmove", "memset"}
# A kernel only borrows its arrays, so these stand in for Numba's counting of references to them.
_NO_REFERENCE_COUNTS = """
define void @NRT_incref(ptr %owner) { ret void }
define void @NRT_decref(ptr %owner) { ret void }
"""

_ArgumentsReader = Callable[[Any], tuple[Any, ...]]


def compile_kernels(modules: Sequence[str], *, vectorize: bool) -> CompiledKernels:
    """The functions that each module lists as `KERNELS`."""
    functions = [function for name in modules for function in importlib.import_module(name).KERNELS]
    module = binding.parse_assembly(_NO_REFERENCE_COUNTS)
    for function in functions:
        module.link_in(_llvm_module(function))
    for symbol in [*module.functions, *module.global_variables]:
        if not symbol.is_declaration and not symbol.name.startswith((SYMBOL_PREFIX, "llvm.")):
            symbol.linkage = "internal"
    # No kernel raises or allocates, so once all else is internal, this removes every use of Python and of Numba.
    machine = host_machine()
    options = binding.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = vectorize
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    needed = {symbol.name for symbol in [*module.functions, *module.global_variables] if symbol.is_declaration}
    if foreign := {name for name in needed - _LIBC if not name.startswith("llvm.")}:
        raise RuntimeError(f"The kernels refer to {', '.join(sorted(foreign))}")
    parameters = {function.__name__: _parameters(function) for function in functions}
    return CompiledKernels(parameters, bytes(machine.emit_object(module)))


def _parameters(function: Any) -> list[ArrayParameter | None]:
    *annotations, _ = function.__annotations__.values()
    return [None if each is int else each.__metadata__[0] for each in annotations]


def _llvm_module(function: Any) -> Any:
    """The function behind a C entry point, which reads its arguments from a table."""
    kernel, position = inlined(function), 0
    read_arguments: _ArgumentsReader = _no_arguments
    for parameter in _parameters(function):
        read_arguments = _with_argument(read_arguments, parameter, position)
        position += 1 + parameter.axes if parameter else 1

    @numba.cfunc(numba.int64(numba.types.CPointer(numba.int64)), error_model="numpy")  # type: ignore[untyped-decorator]
    def entry_point(table: Any) -> Any:
        return kernel(*read_arguments(table))

    module = binding.parse_assembly(entry_point.inspect_llvm())
    module.get_function(entry_point.native_name).name = SYMBOL_PREFIX + function.__name__
    return module


@inlined
def _no_arguments(table: Any) -> tuple[Any, ...]:
    return ()


def _with_argument(earlier: _ArgumentsReader, parameter: ArrayParameter | None, at: int) -> _ArgumentsReader:
    """A reader of the earlier arguments and one more, which begins at that place of the table."""
    if parameter is None:
        return inlined(lambda table: (*earlier(table), table[at]))
    dtype = np.dtype(parameter.dtype)
    if parameter.axes == 1:
        return inlined(lambda table: (*earlier(table), numba.carray(_pointer(table[at]), table[at + 1], dtype)))
    return inlined(
        lambda table: (*earlier(table), numba.carray(_pointer(table[at]), (table[at + 1], table[at + 2]), dtype))
    )


@intrinsic  # type: ignore[untyped-decorator]
def _pointer(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], ir.IntType(8).as_pointer())

    return numba.types.voidptr(numba.int64), generate
