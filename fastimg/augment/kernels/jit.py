"""Compiles kernels once for each machine and version of their source."""

import os
import platform
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
import xxhash
from filelock import BaseFileLock
from numba.core.registry import cpu_target

from fastimg.system.cache_settings import cache_folder
from fastimg.system.locks import file_lock

IS_X86 = platform.machine() in ("x86_64", "AMD64")
"""Elsewhere, Pillow's compiler may fuse a multiply and an add, which changes its rounding."""
_part_names: set[str] = set()
_lock = threading.Lock()
_UNUSED_SECONDS = 14 * 24 * 3600


def rounds_as_torch() -> bool:
    """Whether torch's kernels and these fuse the same multiply-adds: both use AVX2, and torch is its Linux build."""
    torch, features = sys.modules.get("torch"), cpu_target.target_context.codegen().magic_tuple()[2]
    uses_avx2 = torch is not None and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return uses_avx2 and "+avx2" in features and sys.platform == "linux"


def part(function: Callable[..., object], *variant: object, **options: bool | str) -> Any:
    """For a part of a kernel. Only compiled code calls it, so it needs no wrappers for Python.

    Cached code is linked by name, so the functions that one factory makes must each be given a `variant`.
    """
    function.__qualname__ += "".join(f"_{word}" for word in variant)
    if (name := f"{function.__module__}.{function.__qualname__}") in _part_names:
        raise ValueError(f"two parts of kernels are named {name}")
    _part_names.add(name)
    return numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, **options)(
        function
    )


def inlined(function: Callable[..., object]) -> Any:
    return part(function, forceinline=True)


def spliced(function: Callable[..., object], *variant: object) -> Any:
    """For a large part that has one call. Numba would compile all that it calls for it, and again for its caller."""
    return part(function, *variant, inline="always")


def for_python(function: Callable[..., object], signature: str) -> Callable[..., Any]:
    """Compiles a function for Python to call. It releases the GIL."""
    with _cache_for(function) as can_cache:
        options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "cache": can_cache}
        return numba.njit(signature, **options)(function)


@cache
def address_of(function: Callable[..., object], signature: numba.core.typing.Signature) -> int:
    """Compiles a function for calls by address. So each op is compiled separately, and only if it is used."""
    with _cache_for(function) as can_cache:
        callback = numba.cfunc(signature, error_model="numpy", cache=can_cache)(function)
        _callbacks.append(callback)
        return callback.address


_callbacks: list[object] = []  # keeps the code at those addresses alive


@cache
def _version() -> str:
    # Numba's cache watches only the file that defines a function, so the folder's name covers the rest.
    package = Path(__file__).parents[1]
    sources = b"".join(path.read_bytes() for path in sorted(package.rglob("*.py")))
    return xxhash.xxh3_64_hexdigest(sources + f"{numba.__version__} {sys.version} {package}".encode())


@cache
def _announce(when: str) -> None:
    print(f"fastimg: compiling its kernels ({when})", file=sys.stderr)


@cache
def _prune_beside(folder: str) -> None:
    """Other environments share the cache, so another version goes only when it has long been unused."""
    with suppress(OSError):
        os.utime(folder)
        for other in Path(folder).parent.iterdir():
            is_ours = len(other.name) == len(_version()) and (other / "lock").exists()
            if is_ours and time.time() - other.stat().st_mtime > _UNUSED_SECONDS:
                shutil.rmtree(other, ignore_errors=True)


def _folder() -> str:
    return os.path.join(numba.config.CACHE_DIR or cache_folder(), "kernels", _version())


def _lock_of(function: Callable[..., object]) -> BaseFileLock:
    """Processes that start together compile each function once, and different ones at the same time."""
    os.makedirs(locks := os.path.join(_folder(), "lock"), exist_ok=True)
    return file_lock(os.path.join(locks, function.__qualname__.replace("<", "").replace(">", "")))


def _is_cached(function: Callable[..., object]) -> bool:
    return any(Path(_folder()).glob(f"*/*.{function.__qualname__}-*.nbc"))


def is_left_to_compile(function: Callable[..., object]) -> bool:
    """Whether it can be cached, and no process has done that or is at it."""
    with _lock, suppress(OSError), _lock_of(function).acquire(blocking=False):  # a timeout is an OSError too
        return not _is_cached(function)
    return False


@contextmanager
def _cache_for(function: Callable[..., object]) -> Iterator[bool]:
    """Points Numba at our folder, and yields whether that can be written."""
    with _lock, ExitStack() as stack:
        callers_folder, folder = numba.config.CACHE_DIR, _folder()
        try:
            lock, can_cache = _lock_of(function), os.access(folder, os.W_OK)
            if can_cache and not _is_cached(function):
                _announce("once for this machine, in 10 to 30 s")
            stack.enter_context(lock)
            _prune_beside(folder)
        except OSError:
            can_cache = False
        if not can_cache:
            _announce(f"on every start, as {folder} can't be written")
        numba.config.CACHE_DIR = folder
        try:
            yield can_cache
        finally:
            numba.config.CACHE_DIR = callers_folder


if hasattr(os, "register_at_fork"):  # a child would otherwise inherit this lock, and Numba's, held for ever
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
