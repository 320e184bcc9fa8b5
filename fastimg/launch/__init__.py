"""`fastimg run` and `fastimg.accelerate()`: speed up the data loading of an unedited script.

This is imported before the script's first line, so each library is patched only once the script imports it.
"""

import atexit
import os
import sys
import time
from functools import partial
from importlib import import_module
from typing import NoReturn

from fastimg.errors import UsageError
from fastimg.hooks.patching import when_imported
from fastimg.launch.summary import Summary
from fastimg.system import this_run
from fastimg.system.cache_settings import cache_limit

_VARIABLE = "FASTIMG_RUN"  # the run's first process, its start, and whether it checks its loaders
_STARTUP = os.path.join(os.path.dirname(__file__), "startup")
_PATCHES = {
    "PIL.ImageFile": ("hooks.pillow_files", "patch_pillow_files"),
    # A script that starts by importing one of these is still inside it when `PIL.ImageFile` is done.
    "PIL.TiffImagePlugin": ("hooks.pillow_files", "patch_pillow_files"),
    "PIL.WebPImagePlugin": ("hooks.pillow_files", "patch_pillow_files"),
    "cv2": ("hooks.decoders", "patch_opencv"),
    "torchvision.io.image": ("hooks.decoders", "patch_torchvision"),
}


def accelerate() -> Summary:
    """Does what `fastimg run` does, from here on, in this process and in the Python processes that it starts.

    Each image file that Pillow, OpenCV or torchvision decodes is kept in the file cache, and under a `DataLoader`
    the steps of torchvision and timm run fused. The batches stay the same. Call it before the loaders are made.

    Returns:
        An object that prints as the summary so far. The same lines go to stderr at exit.

    Example:
        summary = fastimg.accelerate()
        print(summary)
    """
    if not this_run.is_accelerated:
        os.environ.update(_environment(False))
        join_run()
    return Summary()


def run(arguments: list[str], check: bool) -> NoReturn:
    """Execs `python ARGUMENTS`, so that the script's signals, tracebacks and exit status are Python's own."""
    options = sys.orig_argv[1 : sys.orig_argv.index("-m")] if "-m" in sys.orig_argv[: -len(sys.argv)] else []
    if options and (sys.flags.ignore_environment or sys.flags.no_site):
        raise UsageError("fastimg run starts through PYTHONPATH, which Python's -E, -I and -S turn off")
    os.execve(sys.executable, [sys.executable, *options, *arguments], {**os.environ, **_environment(check)})


def _environment(check: bool) -> dict[str, str]:
    """The variables that make every child Python, such as a spawned worker or a rank, join the run at startup."""
    cache_limit()  # a bad value is refused now, and not in a worker
    others = [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder != _STARTUP]
    return {
        _VARIABLE: f"{os.getpid()} {time.time()!r} {int(check)}",
        "PYTHONPATH": os.pathsep.join([_STARTUP, *others] if others != [""] else [_STARTUP]),
    }


def join_run() -> None:
    if this_run.is_accelerated or _VARIABLE not in os.environ:
        return
    first, started, check = os.environ[_VARIABLE].split()
    this_run.is_accelerated, this_run.started, this_run.is_checked = True, float(started), check == "1"
    for library, patch in _PATCHES.items():
        when_imported(library, partial(_call, *patch))
    when_imported("torch", _patch_torch)
    atexit.register(Summary().show, int(first))


def _call(module: str, function: str, *arguments: object) -> None:
    """Does nothing if that module is still being imported. It then applies the patch itself, as its import ends."""
    if found := getattr(import_module(f"fastimg.{module}"), function, None):
        found(*arguments)


def _patch_torch(_: object) -> None:
    """The rest of fastimg takes a while to import, and a process that has no loader does without it."""
    _call("hooks.first_loader", "before_first_loader", partial(_call, "torch.accelerated", "tune_worker"))
