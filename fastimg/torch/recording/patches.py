"""While user code runs, the libraries' steps note their calls on stand-ins. Real images pass through untouched."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import torch
from PIL import ImageOps

from fastimg.torch.recording import enhancers, functional
from fastimg.torch.translating import processors
from fastimg.torch.recording.noting import call
from fastimg.torch.recording.stand_ins import make_all_real, pending_of
from fastimg.torch.steps import NN, V2, Transform
from fastimg.torch.translating.translator import translated_classes

Patch = Callable[[Any], Any]
"""From a function to the one that takes its place."""

_IMAGE_OPS = ("autocontrast", "equalize", "expand", "invert", "posterize", "solarize")
_ABSENT = object()
_lock = threading.Lock()
_threads: list[int] = []
_replaced: list[tuple[object, str, object]] = []
_patch_cache: dict[tuple[object, str], tuple[object, object]] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@contextmanager
def noting_calls() -> Iterator[None]:
    """The patches stay for as long as any thread is within this."""
    with _lock:
        _threads.append(threading.get_ident())
    try:
        with _lock:
            for owner, name, patch in () if _replaced else _patches(len(sys.modules)):
                _replaced.append((owner, name, owner.__dict__.get(name, _ABSENT)))
                setattr(owner, name, _patched(owner, name, patch))
        yield
    finally:
        with _lock:
            _threads.remove(threading.get_ident())
            while _replaced and not _threads:
                owner, name, original = _replaced.pop()
                delattr(owner, name) if original is _ABSENT else setattr(owner, name, original)


def _patched(owner: object, name: str, patch: Patch) -> object:
    """Cached, as making all the patches would take longer than recording a batch."""
    original, cached = getattr(owner, name), _patch_cache.get((owner, name))
    if cached is None or cached[0] is not original:
        cached = _patch_cache[owner, name] = original, patch(original)
    return cached[1]


@lru_cache(1)
def _patches(_modules: int) -> list[tuple[object, str, Patch]]:
    """`_modules`, the number of imported modules, is only the cache's key: a new library may need patches."""
    v2, transformers = sys.modules.get(V2), sys.modules.get(processors.MODULE)
    classes = [kind for library, kind in translated_classes() if library not in (V2, NN)]
    classes += [v2.Transform] if v2 else []
    scripted = torch._C.ScriptFunction, torch._C.ScriptMethod  # these read a tensor's shape without asking it
    patches: list[tuple[object, str, Patch]] = [
        *((kind, "__call__", _noting_step) for kind in classes),
        *((kind, "__call__", _making_real) for kind in scripted),
        *((ImageOps, name, partial(functional.noting_as_pillow, name)) for name in _IMAGE_OPS),
        *((kind, "__init__", enhancers.lazy_init) for kind in enhancers.CLASSES),
        *functional.patches(),
    ]
    functional.register_kernels()
    if kind := getattr(transformers, "BaseImageProcessor", None):
        patches.append((kind, "preprocess", processors.noting_preprocess))
    return patches


def _noting_step(original: Callable[..., object]) -> Callable[..., object]:
    with_real_inputs = _making_real(original)

    def __call__(step: Transform, *inputs: object, **options: object) -> object:
        if len(inputs) == 1 and not options and (pending := pending_of(inputs[0])):
            return call(step, inputs[0], pending, original)
        return with_real_inputs(step, *inputs, **options)  # v2 looks at the types within lists and dicts too

    return __call__


def _making_real(original: Callable[..., object]) -> Callable[..., object]:
    def __call__(self: object, *inputs: object, **options: object) -> object:
        make_all_real((inputs, options))
        return original(self, *inputs, **options)

    return __call__
