"""While user code runs, the libraries' steps note their calls on stand-ins. Real images pass through untouched."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from PIL import ImageOps

from fastimg.torch.generators import has_seen_replay
from fastimg.torch.recording.paths import Path
from fastimg.torch.recording.stand_ins import (
    LazyImage,
    StandIn,
    adjusting,
    make_all_real,
    make_real,
    stand_in,
)
from fastimg.torch.steps import NN, V2, label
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
    return [(kind, "__call__", _noting_step) for kind in classes] + [
        (ImageOps, *pair) for pair in functions.items()
    ]


def _noting_step(original: Callable[..., Any]) -> Callable[..., Any]:
    def call(step: Any, *inputs: Any, **options: Any) -> Any:
        lazy = inputs[0] if len(inputs) == 1 and not options else None
        if not isinstance(lazy, StandIn):
            # v2 looks at the types within lists and dicts too.
            make_all_real(inputs)
            return original(step, *inputs, **options)
        pending = lazy.pending
        if has_seen_replay():
            return original(step, make_real(lazy))
        path = pending.path.through_library(step)
        if isinstance(path, Path):
            return stand_in(pending.then(path))
        if path.encloses == "Compose":
            return _compose(step.transforms, lazy)
        if path.is_library and not path.encloses:
            if pending.session.is_explaining:
                pending.session.stops.append(f"{label(step)}: {path.reason}")
            make_real(lazy)
        return original(step, lazy)

    return call


def _compose(steps: list[Callable[..., Any]], image: Any) -> Any:
    """As `Compose` does, but with no stand-in between two steps that are both noted."""
    pending = image.pending
    for step in steps:
        if pending is not None and isinstance(path := pending.path.through_library(step), Path):
            image, pending = None, pending.then(path)
            continue
        image = step(stand_in(pending) if pending is not None and image is None else image)
        pending = image.pending if isinstance(image, StandIn) and not has_seen_replay() else None
    return stand_in(pending) if pending is not None and image is None else image


def _solarize(original: Callable[..., Any]) -> Callable[..., Any]:
    from fastimg.augment.ops.levels import Solarize

    def solarize(image: Any, threshold: Any = 128) -> Any:
        is_noted = (
            isinstance(image, LazyImage) and isinstance(threshold, int | float) and abs(threshold) < 1000
        )
        return image.noting(adjusting(Solarize), threshold) if is_noted else original(image, threshold)

    return solarize


def _invert(original: Callable[..., Any]) -> Callable[..., Any]:
    from fastimg.augment.ops.levels import Solarize

    return lambda image: (
        image.noting(adjusting(Solarize), 0) if isinstance(image, LazyImage) else original(image)
    )


def _posterize(original: Callable[..., Any]) -> Callable[..., Any]:
    from fastimg.augment.ops.levels import Posterize

    def posterize(image: Any, bits: Any) -> Any:
        is_noted = isinstance(image, LazyImage) and isinstance(bits, int) and 1 <= bits <= 8
        return image.noting(adjusting(Posterize), bits) if is_noted else original(image, bits)

    return posterize
