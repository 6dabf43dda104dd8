"""Compiles the kernels once, keeps them in the cache folder, and calls them.

Loading takes llvmlite alone: a twentieth of the time, and a fraction of the memory, of importing
Numba and reading its own cache.
"""

import contextlib
import ctypes
import hashlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import llvmlite
import torch
from llvmlite import binding
from torch import Tensor

from restore_cli import settings
from restore_cli.errors import CompileError
from restore_cli.kernels.target import PREFIX, VARIABLE, Target
from restore_cli.system import atomic

FOLDER = Path(__file__).parent
DIGEST_BYTES = 32

_loaded: dict[Target, "Library"] = {}
_loading = threading.RLock()


class Library:
    """The kernels for one target.

    A kernel takes integers and addresses, then scratch memory and its size. It returns 0, or does
    nothing and returns the size that it needs. It checks no bounds.
    """

    def __init__(self, target: Target, code: bytes) -> None:
        self.target = target
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        machine = binding.Target.from_triple(target.triple).create_target_machine(jit=True)
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
        self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self._functions: dict[str, Callable[..., int]] = {}
        self._local = threading.local()

    def function(self, name: str, arguments: int) -> Callable[..., int]:
        if name not in self._functions:
            kind = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * (arguments + 2))
            self._functions[name] = kind(self._engine.get_function_address(PREFIX + name))
        return self._functions[name]

    def call(self, name: str, *arguments: Tensor | int | None) -> None:
        """Tensors are passed by address, and None as 0. Python's lock is released meanwhile."""
        function = self.function(name, len(arguments))
        numbers = [x.data_ptr() if isinstance(x, Tensor) else x or 0 for x in arguments]
        while needed := function(*numbers, *getattr(self._local, "span", (0, 0))):
            self._local.scratch = scratch = torch.empty(needed, dtype=torch.uint8)
            self._local.span = scratch.data_ptr(), needed


def find(target: Target) -> Library | None:
    """The kernels, if they need no compiling."""
    with _loading:
        if target not in _loaded and (code := _cached(_path(target))):
            _loaded[target] = Library(target, code)
        return _loaded.get(target)


def load(*targets: Target) -> list[Library]:
    """Those that need compiling are compiled side by side."""
    with _loading, ThreadPoolExecutor() as pool:
        missing = [target for target in targets if not find(target)]
        for target, code in zip(missing, pool.map(compile_for, missing), strict=True):
            # Without a cache they are compiled in each run.
            with contextlib.suppress(OSError), atomic.replacing(_path(target)) as file:
                file.write(hashlib.sha256(code).digest() + code)
            _loaded[target] = Library(target, code)
        return [_loaded[target] for target in targets]


def compile_for(target: Target) -> bytes:
    """In another process, which takes Numba's memory and settings, and any crash, with it."""
    environment = {name: value for name, value in os.environ.items() if "NUMBA" not in name}
    environment |= {VARIABLE: json.dumps(target), "NUMBA_OPT": "0"}
    environment["PYTHONPATH"] = os.pathsep.join([str(FOLDER.parents[1]), *filter(None, sys.path)])
    if target.triple == binding.get_process_triple():
        environment |= {"NUMBA_CPU_NAME": target.cpu, "NUMBA_CPU_FEATURES": target.features}
    command = [sys.executable, "-P", "-m", f"{__package__}.build"]
    try:
        ran = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True
        )
    except OSError as error:
        raise CompileError(str(error)) from error
    if ran.returncode:
        lines = ran.stderr.decode(errors="replace").strip().splitlines()
        failure = CompileError(lines[-1] if lines else f"exit status {ran.returncode}")
        failure.add_note("\n".join(lines))
        raise failure
    return ran.stdout


@cache
def _sources_digest() -> str:
    files = [FOLDER / "build.py", FOLDER / "target.py", *sorted(FOLDER.glob("source/*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def _user() -> int:
    return os.getuid() if hasattr(os, "getuid") else 0  # Windows reports 0 as every file's owner


def _path(target: Target) -> Path:
    key = f"{_sources_digest()} {llvmlite.__version__} {target} {_user()}"
    return settings.cache_folder() / "kernels" / hashlib.sha256(key.encode()).hexdigest()[:32]


def _cached(path: Path) -> bytes | None:
    """Machine code is run only if it is whole and the user's own: a cache may be shared."""
    try:
        with path.open("rb") as file:
            digest, code = file.read(DIGEST_BYTES), file.read()
            is_own = os.fstat(file.fileno()).st_uid == _user()
    except OSError:
        return None
    return code if is_own and hashlib.sha256(code).digest() == digest else None
