"""Compiles kernels once for each machine and version of their source."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numba
import xxhash
from filelock import FileLock

from fastimg.places import cache_folder

# Parts of kernels are called only from compiled code, so they need no wrappers for Python.
part: Any = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
inlined: Any = numba.njit(
    error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True
)
_lock = threading.Lock()


def for_python(function: Callable[..., object], signature: str) -> Callable[..., Any]:
    with _cache_for(function) as can_cache:
        options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "cache": can_cache}
        return numba.njit(signature, **options)(function)


@cache
def address_of(function: Callable[..., object], signature: numba.core.typing.Signature) -> int:
    """For compiled code to call. So each op is compiled apart, and only if a pipeline uses it."""
    with _cache_for(function) as can_cache:
        _callbacks.append(numba.cfunc(signature, error_model="numpy", cache=can_cache)(function))
        return _callbacks[-1].address


_callbacks: list[Any] = []


@cache
def _version() -> str:
    # Numba's cache watches only the file that defines a function, so the folder's name covers the rest.
    package = Path(__file__).parents[1]
    sources = b"".join(path.read_bytes() for path in sorted(package.rglob("*.py")))
    return xxhash.xxh3_64_hexdigest(sources + f"{numba.__version__} {sys.version} {package}".encode())


@cache
def _announce(when: str) -> None:
    print(f"fastimg: compiling its kernels ({when})", file=sys.stderr)


@contextmanager
def _cache_for(function: Callable[..., object]) -> Iterator[bool]:
    """Points Numba at our folder, and yields whether that can be written."""
    with _lock, ExitStack() as stack:
        callers_folder = numba.config.CACHE_DIR
        folder = os.path.join(callers_folder or cache_folder(), "kernels", _version())
        try:
            os.makedirs(folder, exist_ok=True)
            stack.enter_context(
                FileLock(os.path.join(folder, "lock"))
            )  # ranks that start together compile once
            can_cache = os.access(folder, os.W_OK)
        except OSError:
            can_cache = False
        if not can_cache:
            _announce(f"on every start, as {folder} can't be written")
        elif not any(Path(folder).glob(f"*/*.{function.__qualname__}-*.nbc")):
            _announce("once for this machine")
        numba.config.CACHE_DIR = folder
        try:
            yield can_cache
        finally:
            numba.config.CACHE_DIR = callers_folder


if hasattr(os, "register_at_fork"):  # a child would otherwise inherit this lock, and Numba's, held for ever
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
