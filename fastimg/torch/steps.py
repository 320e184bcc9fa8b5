"""Finding the steps in a user's transform, and telling which are a library's own."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

Transform = Callable[..., Any]
V1, V2, TIMM = "torchvision.transforms", "torchvision.transforms.v2", "timm.data.transforms"


def library_of(step: object) -> str | None:
    """The module that has exactly this class, if the step's behaviour is untouched."""
    kind = type(step)
    for name in (V1, V2, TIMM):
        module = sys.modules.get(name)
        is_own = kind.__module__.partition(".")[0] == name.partition(".")[0]
        if module is not None and is_own and vars(module).get(kind.__name__) is kind:
            return None if _is_altered(step) else name
    return None


def _is_altered(step: object) -> bool:
    own = vars(step)
    hooked = own.get("_forward_hooks") or own.get("_forward_pre_hooks")
    return bool(hooked) or not own.keys().isdisjoint(("forward", "transform", "get_params", "make_params"))


def is_v2(transform: object) -> bool:
    v2 = sys.modules.get(V2)
    return v2 is not None and isinstance(transform, v2.Transform)


def label(step: object) -> str:
    text = getattr(step, "__qualname__", None) or " ".join(repr(step).split())
    return text if len(text) <= 100 else f"{text[:97]}..."


def _members(transform: Any, joint: bool) -> list[Transform] | None:
    """The steps of a `Compose`. Only v2's passes an image and its target along together."""
    if type(transform).__name__ == "Compose" and library_of(transform) in ((V2,) if joint else (V1, V2)):
        return list(transform.transforms)
    if type(transform) is torch.nn.Sequential and not joint and not _is_altered(transform):
        return list(transform)
    return None


class Steps:
    """A transform as a flat list, with a cheap way to see that it has been edited, as schedules do."""

    def __init__(self, transform: Transform | None, joint: bool) -> None:
        """`joint` says that the steps take `(image, target)`."""
        self.flat: list[Transform] = []
        self.joint = joint
        self._default_dtype = torch.get_default_dtype()  # which ToTensor reads
        self._live: list[dict[str, Any]] = []
        if transform is not None:
            self._add(transform)
        self._seen = [
            {name: value.copy() if isinstance(value, list | dict) else value for name, value in own.items()}
            for own in self._live
        ]
        values = [own.get(name) for own in self._live for name in ("mean", "std")]
        self._arrays = [
            (value, value.tolist()) for value in values if isinstance(value, torch.Tensor | np.ndarray)
        ]

    def are_current(self) -> bool:
        try:
            return (
                self._live == self._seen
                and self._default_dtype is torch.get_default_dtype()
                and (not self._arrays or all(array.tolist() == seen for array, seen in self._arrays))
            )
        except (RuntimeError, ValueError):  # an array was replaced, and arrays don't compare
            return False

    def _add(self, transform: Transform) -> None:
        members = _members(transform, self.joint)
        if members is not None or library_of(transform):
            self._live.append(vars(transform))
        if members is None:
            self.flat.append(transform)
        for member in members or ():
            self._add(member)
