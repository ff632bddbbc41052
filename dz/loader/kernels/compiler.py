"""Compiles the loader's kernels for this processor, into one object file."""

from typing import Any

import numba
from llvmlite import binding

from dz.loader.kernels import collating, reading
from dz.loader.kernels.library import SYMBOL_PREFIX, host_machine

# All that the object file may refer to. A symbol that cannot be found would end the process that loads it.
_LIBC = {"open", "close", "preadv", "memcpy", "memmove", "memset"}


def _compiled(function: Any) -> Any:
    """An LLVM module, in which the function has a C signature."""
    signature = numba.int64(*[numba.int64] * function.__code__.co_argcount)
    compiled = numba.cfunc(signature, error_model="numpy")(function)
    module = binding.parse_assembly(compiled.inspect_llvm())
    module.get_function(compiled.native_name).name = SYMBOL_PREFIX + function.__name__
    return module


def object_code() -> bytes:
    module, *others = map(_compiled, (*reading.KERNELS, *collating.KERNELS))
    for other in others:
        module.link_in(other)
    for symbol in [*module.functions, *module.global_variables]:
        if not symbol.is_declaration and not symbol.name.startswith((SYMBOL_PREFIX, "llvm.")):
            symbol.linkage = "internal"
    # No kernel raises or allocates, so once all else is internal, this removes every use of Python and of Numba.
    machine = host_machine()
    options = binding.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = False  # LLVM cannot see that addresses follow each other, and would gather by lane.
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    needed = {symbol.name for symbol in [*module.functions, *module.global_variables] if symbol.is_declaration}
    if foreign := {name for name in needed - _LIBC if not name.startswith("llvm.")}:
        raise RuntimeError(f"The kernels refer to {', '.join(sorted(foreign))}")
    return bytes(machine.emit_object(module))
