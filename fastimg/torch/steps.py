"""Finding the steps in a user's transform, and telling which are a library's own."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from types import FunctionType
from typing import Any

import numpy as np
import torch

Transform = Callable[..., Any]
V1, V2, PRESETS = "torchvision.transforms", "torchvision.transforms.v2", "torchvision.transforms._presets"
TIMM, TIMM_POLICIES, TIMM_ERASING = (
    "timm.data.transforms",
    "timm.data.auto_augment",
    "timm.data.random_erasing",
)
NN = "torch.nn"
_LIBRARIES = (V1, V2, PRESETS, TIMM, TIMM_POLICIES, TIMM_ERASING, NN)
_HARMLESS = {
    "__init__",
    "__repr__",
    "__str__",
    "extra_repr",
    "__module__",
    "__doc__",
    "__dict__",
    "__weakref__",
}
_HARMLESS |= {"__annotations__", "__firstlineno__", "__static_attributes__", "__slotnames__"}
_METHODS = ("forward", "transform", "get_params", "make_params", "_augmentation_space", "_AUGMENTATION_SPACE")


def identify(step: object) -> tuple[str | None, str]:
    """The library and the name of the class that the step behaves as. The library is None if there is none.

    A subclass counts as its parent if it overrides nothing but how it is made and shown.
    """
    own: list[type] = []
    for kind in type(step).__mro__:
        if library := _library_of(kind):
            is_same = not _is_altered(step) and not any(_overrides(child, kind) for child in own)
            return library if is_same else None, kind.__name__
        own.append(kind)
    return None, ""


def _library_of(kind: type) -> str | None:
    for name in _LIBRARIES:
        module = sys.modules.get(name)
        is_own = kind.__module__.partition(".")[0] == name.partition(".")[0]
        if module is not None and is_own and vars(module).get(kind.__name__) is kind:
            return name
    return None


def _overrides(child: type, parent: type) -> bool:
    return any(
        hasattr(parent, name) or isinstance(value, property) or name.startswith("__")
        for name, value in vars(child).items()
        if name not in _HARMLESS
    )


def _is_altered(step: object) -> bool:
    own = vars(step)
    hooked = own.get("_forward_hooks") or own.get("_forward_pre_hooks")
    return bool(hooked) or not own.keys().isdisjoint(_METHODS)


def is_v2(transform: object) -> bool:
    v2 = sys.modules.get(V2)
    return v2 is not None and isinstance(transform, v2.Transform)


def label(step: object) -> str:
    text = getattr(step, "__qualname__", None) or " ".join(repr(step).split())
    return text if len(text) <= 100 else f"{text[:97]}..."


def steps_within(value: Any, depth: int) -> Iterator[Transform]:
    """Libraries' steps that user code holds, and so will probably call."""
    if isinstance(value, FunctionType):
        held: list[Any] = [value.__globals__.get(name) for name in value.__code__.co_names]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # it is still empty
                held.append(cell.cell_contents)
    elif isinstance(value, list | tuple | dict):
        held = list(islice(value.values() if isinstance(value, dict) else value, 32))
    else:
        held = list(vars(value).values()) if callable(value) and hasattr(value, "__dict__") else []
    for one in held if depth and not isinstance(value, type) else ():
        yield from [one] if identify(one)[0] not in (None, NN) else steps_within(one, depth - 1)


def _members(transform: Any, joint: bool) -> list[Transform] | None:
    """The steps of a `Compose`. Only v2's passes an image and its target along together."""
    library, name = identify(transform)
    if name == "Compose" and library in ((V2,) if joint else (V1, V2)):
        return list(transform.transforms)
    return list(transform) if (library, name) == (NN, "Sequential") and not joint else None


class Steps:
    """A transform as a flat list, with a cheap way to see that it has been edited, as schedules do."""

    def __init__(self, transform: Transform | None, joint: bool) -> None:
        """`joint` says that the steps take `(image, target)`."""
        self.flat: list[Transform] = []
        self.transform = transform
        self.joint = joint
        self.kinds: list[tuple[type, str]] = []
        """The class and the filter of every library step, at any depth. Those decide which kernels it needs."""
        self._default_dtype = torch.get_default_dtype()  # which ToTensor reads
        self._live: list[dict[str, Any]] = []
        if transform is not None:
            self._add(transform)
            self._watch(transform)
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
        if members is None:
            self.flat.append(transform)
        for member in members or ():
            self._add(member)

    def _watch(self, step: object) -> None:
        """Notes a library's step, and those that it encloses."""
        if isinstance(step, list | tuple | torch.nn.ModuleList | torch.nn.Sequential):
            inner = list(step)
        else:
            inner = [getattr(step, name, None) for name in ("transforms", "ops", "policy")]
        library, name = identify(step)
        if is_known := library is not None and (library != NN or name in ("Sequential", "ModuleList")):
            self._live.append(vars(step))
            self.kinds.append((type(step), str(getattr(step, "interpolation", ""))))
        for one in inner if is_known or isinstance(step, list | tuple) else ():
            if one is not None:
                self._watch(one)
