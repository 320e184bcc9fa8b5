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

from fastimg.torch.recording.noting import call
from fastimg.torch.recording.stand_ins import adjusting, make_all_real, pending_of, through
from fastimg.torch.steps import NN, V2
from fastimg.torch.translator import translated_classes

_ABSENT = object()
_lock = threading.Lock()
_threads: list[int] = []
_replaced: list[tuple[Any, str, Any]] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@contextmanager
def noting_calls() -> Iterator[None]:
    """The patches stay for as long as any thread is within this."""
    with _lock:
        _threads.append(threading.get_ident())
    try:
        with _lock:
            for owner, name, patched in () if _replaced else _patches(len(sys.modules)):
                _replaced.append((owner, name, vars(owner).get(name, _ABSENT)))
                setattr(owner, name, patched(getattr(owner, name)))
        yield
    finally:
        with _lock:
            _threads.remove(threading.get_ident())
            while _replaced and not _threads:
                owner, name, original = _replaced.pop()
                delattr(owner, name) if original is _ABSENT else setattr(owner, name, original)


@lru_cache(1)
def _patches(_modules: int) -> list[tuple[Any, str, Callable[[Any], Any]]]:
    """Looked up again when a module has been imported."""
    v2 = sys.modules.get(V2)
    classes = [kind for library, kind in translated_classes() if library not in (V2, NN)]
    classes += [v2.Transform] if v2 else []
    functions = {"solarize": _solarize, "invert": _invert, "posterize": _posterize}
    scripted = torch._C.ScriptFunction, torch._C.ScriptMethod  # these read a tensor's shape without asking it
    return [
        *((kind, "__call__", _noting_step) for kind in classes),
        *((kind, "__call__", _making_real) for kind in scripted),
        *((ImageOps, *pair) for pair in functions.items()),
    ]


def _noting_step(original: Callable[..., Any]) -> Callable[..., Any]:
    with_real_inputs = _making_real(original)

    def __call__(step: Any, *inputs: Any, **options: Any) -> Any:
        if len(inputs) == 1 and not options and (pending := pending_of(inputs[0])):
            return call(step, inputs[0], pending, partial(original, step))
        return with_real_inputs(step, *inputs, **options)  # v2 looks at the types within lists and dicts too

    return __call__


def _making_real(original: Callable[..., Any]) -> Callable[..., Any]:
    def __call__(self: Any, *inputs: Any, **options: Any) -> Any:
        make_all_real((inputs, options))
        return original(self, *inputs, **options)

    return __call__


def _solarize(original: Callable[..., Any]) -> Callable[..., Any]:
    from fastimg.augment.ops.levels import Solarize

    def solarize(image: Any, threshold: Any = 128) -> Any:
        is_plain = isinstance(threshold, int | float) and abs(threshold) < 1000
        return (is_plain and through(image, adjusting(Solarize), threshold)) or original(image, threshold)

    return solarize


def _invert(original: Callable[..., Any]) -> Callable[..., Any]:
    from fastimg.augment.ops.levels import Solarize

    return lambda image: through(image, adjusting(Solarize), 0) or original(image)


def _posterize(original: Callable[..., Any]) -> Callable[..., Any]:
    from fastimg.augment.ops.levels import Posterize

    def posterize(image: Any, bits: Any) -> Any:
        is_plain = isinstance(bits, int) and 1 <= bits <= 8
        return (is_plain and through(image, adjusting(Posterize), bits)) or original(image, bits)

    return posterize
