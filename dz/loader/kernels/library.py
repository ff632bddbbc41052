"""The object file of the loader's kernels: having a child process make it, keeping it, and loading it."""

import atexit
import contextlib
import ctypes
import fcntl
import hashlib
import logging
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from dz.core.hashing import digest
from dz.loader.kernels.calls import Kernels

SYMBOL_PREFIX = "dz_"

_HERE = Path(__file__).parent
_SOURCES = ["records", "instructions", "codecs", "reading", "collating", "compiler", "../../core/intrinsics"]
_COMPILE = "import sys; from dz.loader.kernels import library; library.compile_to(sys.argv[1])"
_DIGEST_BYTES = 32
_log = logging.getLogger(__name__)

# Machine code belongs to the process, as a module does.
_kernels: Kernels | None = None
_loader: threading.Thread | None = None

# Held during calls into LLVM, which neither a fork nor the interpreter's exit may cut short.
_in_llvm = threading.RLock()
atexit.register(_in_llvm.acquire)


def _after_fork_in_child() -> None:
    global _loader
    _in_llvm.release()
    _loader = None


os.register_at_fork(before=_in_llvm.acquire, after_in_parent=_in_llvm.release, after_in_child=_after_fork_in_child)


def loaded() -> Kernels | None:
    """The kernels, if they are ready."""
    return _kernels


def load_in_background() -> threading.Thread:
    """Begin to load the kernels, unless this process has tried already. Gives the thread that does."""
    global _loader
    if _loader is None:
        thread = threading.Thread(target=_load, name="dz-kernels", daemon=True)
        thread.start()
        _loader = thread
    return _loader


def load() -> Kernels | None:
    """Wait for the kernels. None if they do not work here."""
    load_in_background().join()
    return _kernels


def _load() -> None:
    global _kernels
    if _kernels or os.environ.get("NUMBA_DISABLE_JIT", "0") != "0":
        return
    try:
        _kernels = Kernels(_link(_object_code()))
        _log.info("The loader's compiled kernels are ready")
    except Exception as error:
        _log.warning("The loader goes on more slowly, without its compiled kernels: %s", error)


def host_machine() -> Any:
    """LLVM's description of this processor."""
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    features = binding.get_host_cpu_features().flatten()
    return target.create_target_machine(binding.get_host_cpu_name(), features, jit=True)


def _file_name() -> str:
    """It changes with whatever the machine code depends on."""
    with _in_llvm:
        import llvmlite
        from llvmlite import binding

        host = [binding.get_process_triple(), binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()]
    sources = [(_HERE / f"{name}.py").read_text("utf-8") for name in _SOURCES]
    return f"loader-kernels-{digest([llvmlite.__version__, host, sources])[:16]}.bin"


def _cache_folders() -> Iterator[Path]:
    """Where Numba would keep its own files, in its order."""
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        yield Path(chosen)
    else:
        yield _HERE / "__pycache__"
    yield Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "dz")


def _object_code() -> bytes:
    name = _file_name()
    for folder in _cache_folders():
        if code := _read(folder / name):
            return code
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
        if folder.is_dir() and os.access(folder, os.W_OK):
            return _compile_in_child(folder / name)
    with tempfile.TemporaryDirectory(prefix="dz-kernels-") as temporary:
        return _compile_in_child(Path(temporary, name))


def _read(path: Path) -> bytes | None:
    """The object code in a file; None if that is missing, unfinished or damaged."""
    try:
        data = path.read_bytes()
    except OSError:
        return None
    checksum, code = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == checksum else None


def _compile_in_child(path: Path) -> bytes:
    """The child finishes the file even if this process ends first, so the next run finds it."""
    _log.info("Compiling the loader's kernels to %s", path)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(_HERE.parents[2]), *map(str, sys.path)])}
    environment["NUMBA_OPT"] = "0"  # The compiler optimises once, at its end, where Numba would for every function.
    with tempfile.TemporaryFile() as output:
        command = [sys.executable, "-P", "-c", _COMPILE, str(path)]
        subprocess.run(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment)
        if code := _read(path):
            return code
        output.seek(0)
        last_line = output.read().decode(errors="replace").strip().rpartition("\n")[2]
    raise RuntimeError(last_line[:200] or "the compiler gave no file")


def compile_to(path: str) -> None:
    """What the child process runs. Of several that start together, one compiles while the others wait."""
    with open(path, "ab") as file:
        with contextlib.suppress(OSError):  # Some network filesystems have no locks.
            fcntl.flock(file, fcntl.LOCK_EX)
        if _read(Path(path)) is None:
            from dz.loader.kernels.compiler import object_code

            code = object_code()
            file.truncate(0)
            file.write(hashlib.sha256(code).digest() + code)


def _link(code: bytes) -> Callable[[str, int], Callable[..., int]]:
    """Load object code. Gives a function that finds a kernel by its name and the number of its arguments."""
    with _in_llvm:
        from llvmlite import binding

        engine = binding.create_mcjit_compiler(binding.parse_assembly(""), host_machine())
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()

    def find(name: str, arguments: int) -> Callable[..., int]:
        with _in_llvm:
            address = engine.get_function_address(SYMBOL_PREFIX + name)
        function = ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + arguments))(address)
        function.engine = engine  # type: ignore[attr-defined]  # It owns the code.
        return function

    return find
