"""Compiles the kernels once for each machine and version of their source."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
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


def compiled(entries: dict[Callable[..., Any], str]) -> list[Any]:
    """Each function, compiled for its signature or loaded from the cache."""
    # Numba's cache watches only the file that defines a function, so the folder's name covers the rest.
    here = Path(__file__).parent
    sources = b"".join(path.read_bytes() for path in (here.parent / "opcodes.py", *sorted(here.glob("*.py"))))
    version = xxhash.xxh3_64_hexdigest(sources + f"{numba.__version__} {sys.version} {here}".encode())
    callers_folder = numba.config.CACHE_DIR
    folder = os.path.join(callers_folder or cache_folder(), "kernels", version)
    with ExitStack() as stack:
        try:
            os.makedirs(folder, exist_ok=True)
            stack.enter_context(
                FileLock(os.path.join(folder, "lock"))
            )  # ranks that start together compile once
            can_cache = os.access(folder, os.W_OK)
        except OSError:
            can_cache = False
        if not can_cache or not any(Path(folder).rglob("*.nbc")):
            when = "once for this machine" if can_cache else f"on every start, as {folder} can't be written"
            print(f"fastimg: compiling its kernels ({when})", file=sys.stderr)
        numba.config.CACHE_DIR = folder
        try:
            options = {"nogil": True, "error_model": "numpy", "cache": can_cache}
            return [numba.njit(signature, **options)(function) for function, signature in entries.items()]
        finally:
            numba.config.CACHE_DIR = callers_folder
