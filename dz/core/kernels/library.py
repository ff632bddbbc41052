"""An object file of kernels: having a child process make it, keeping it, and loading it."""

import atexit
import contextlib
import fcntl
import hashlib
import logging
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from dz.core.kernels.calling import ArrayParameter, Kernel, LoadedKernels

SYMBOL_PREFIX = "dz_"

_HERE = Path(__file__).parent
_IMPORT_ROOT = _HERE.parents[2]
_COMPILE = "import sys; from dz.core.kernels import library; library.compile_to(*sys.argv[1:])"
_DIGEST_BYTES = 32
_log = logging.getLogger(__name__)

# Held during calls into LLVM, which neither a fork nor the interpreter's exit may cut short.
_in_llvm = threading.RLock()
atexit.register(_in_llvm.acquire)
os.register_at_fork(before=_in_llvm.acquire, after_in_parent=_in_llvm.release, after_in_child=_in_llvm.release)


class CompiledKernels(NamedTuple):
    """What a file in the cache holds, after its checksum."""

    parameters: dict[str, list[ArrayParameter | None]]
    object_code: bytes


class KernelLibrary:
    """The kernels of some modules of one package. Machine code belongs to the process, as a module does.

    Attributes
    ----------
    loaded
        None until the kernels are ready.
    vectorize
        Whether LLVM may make vector code of their loops. Where it cannot see that addresses follow each other, that
        code gathers by lane, and is slower.
    """

    def __init__(self, *modules: str, vectorize: bool = True) -> None:
        self.modules, self.vectorize = modules, vectorize
        self.package = modules[0].rpartition(".")[0]
        self.loaded: LoadedKernels | None = None
        self._forget_loading()
        os.register_at_fork(after_in_child=self._forget_loading)

    def _forget_loading(self) -> None:
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()
        self._has_searched_cache = threading.Event()

    def load_in_background(self) -> threading.Thread:
        """Begin to load the kernels, unless this process has tried already. Gives the thread that does."""
        with self._starting:
            if self._thread is None:
                self._thread = threading.Thread(target=self._load, name="dz-kernels", daemon=True)
                self._thread.start()
            return self._thread

    def load(self) -> LoadedKernels | None:
        """Wait for the kernels. None if they do not work here."""
        self.load_in_background().join()
        return self.loaded

    def load_if_compiled(self) -> LoadedKernels | None:
        """Wait for the kernels only if this machine has compiled them. If not, they come while the caller goes on."""
        if self.loaded is None:
            self.load_in_background()
            self._has_searched_cache.wait()
        return self.loaded

    def _load(self) -> None:
        try:
            if self.loaded is None and os.environ.get("NUMBA_DISABLE_JIT", "0") == "0":
                self.loaded = _link(self._find_or_compile())
                _log.info("The kernels of %s are ready", self.package)
        except Exception as error:
            _log.warning("dz goes on more slowly, without the kernels of %s: %s", self.package, error)
        finally:
            self._has_searched_cache.set()

    def cache_paths(self) -> Iterator[Path]:
        """In the folders where Numba would keep its own files. The name changes with all that the code depends on."""
        with _in_llvm:
            import llvmlite
            from llvmlite import binding

            host = binding.get_process_triple(), binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
        folder = _IMPORT_ROOT.joinpath(*self.package.split("."))
        sources = [path.read_text("utf-8") for each in (_HERE, folder) for path in sorted(each.glob("*.py"))]
        version = hashlib.sha256(repr([llvmlite.__version__, host, sources]).encode()).hexdigest()
        name = f"{self.package}-{version[:16]}.bin"
        yield Path(os.environ.get("NUMBA_CACHE_DIR") or folder / "__pycache__", name)
        yield Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "dz", name)

    def _find_or_compile(self) -> CompiledKernels:
        for path in self.cache_paths():
            if compiled := read_compiled(path):
                return compiled
            with contextlib.suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
            if path.parent.is_dir() and os.access(path.parent, os.W_OK):
                return self._compile_in_child(path)
        with tempfile.TemporaryDirectory(prefix="dz-kernels-") as temporary:
            return self._compile_in_child(Path(temporary, path.name))

    def _compile_in_child(self, path: Path) -> CompiledKernels:
        """The child finishes the file even if this process ends first, so the next run finds it."""
        self._has_searched_cache.set()
        _log.info("Compiling the kernels of %s to %s", self.package, path)
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(_IMPORT_ROOT), *map(str, sys.path)])}
        environment["NUMBA_OPT"] = "0"  # The compiler optimises once, at its end, and Numba would for every function.
        environment["NUMBA_BOUNDSCHECK"] = "0"  # A check would raise, which takes Python.
        with tempfile.TemporaryFile() as output:
            command = [sys.executable, "-P", "-c", _COMPILE, str(path), str(self.vectorize), *self.modules]
            subprocess.run(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment)
            if compiled := read_compiled(path):
                return compiled
            output.seek(0)
            last_line = output.read().decode(errors="replace").strip().rpartition("\n")[2]
        raise RuntimeError(last_line[:200] or "the compiler gave no file")


def compile_to(path: str, vectorize: str, *modules: str) -> None:
    """What the child process runs. Of several that start together, one compiles while the others wait."""
    with open(path, "ab") as file:
        with contextlib.suppress(OSError):  # Some network filesystems have no locks.
            fcntl.flock(file, fcntl.LOCK_EX)
        if read_compiled(Path(path)) is None:
            from dz.core.kernels.compiler import compile_kernels

            content = msgspec.msgpack.encode(compile_kernels(modules, vectorize=vectorize == "True"))
            file.truncate(0)
            file.write(hashlib.sha256(content).digest() + content)


def read_compiled(path: Path) -> CompiledKernels | None:
    """None if the file is missing, unfinished or damaged."""
    try:
        data = path.read_bytes()
    except OSError:
        return None
    checksum, content = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
    if hashlib.sha256(content).digest() != checksum:
        return None
    return msgspec.msgpack.decode(content, type=CompiledKernels)


def host_machine() -> Any:
    """LLVM's description of this processor."""
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    features = binding.get_host_cpu_features().flatten()
    return target.create_target_machine(binding.get_host_cpu_name(), features, jit=True)


def _link(compiled: CompiledKernels) -> LoadedKernels:
    with _in_llvm:
        from llvmlite import binding

        engine = binding.create_mcjit_compiler(binding.parse_assembly(""), host_machine())
        engine.add_object_file(binding.ObjectFileRef.from_data(compiled.object_code))
        engine.finalize_object()
        return {
            name: Kernel(engine.get_function_address(SYMBOL_PREFIX + name), parameters, engine)
            for name, parameters in compiled.parameters.items()
        }
