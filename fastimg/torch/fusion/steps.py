"""Finding the steps in a user's transform, and telling which are a library's own."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from fastimg.hooks.patching import code_in, is_foreign
from fastimg.hooks.transforms import V1, V2

Transform = Callable[..., Any]
PRESETS = f"{V1}._presets"
TIMM, TIMM_POLICIES, TIMM_ERASING = (
    "timm.data.transforms",
    "timm.data.auto_augment",
    "timm.data.random_erasing",
)
NN = "torch.nn"
_LIBRARIES = (V1, V2, PRESETS, TIMM, TIMM_POLICIES, TIMM_ERASING, NN)
_HARMLESS_OVERRIDES = {
    "__init__",
    "__repr__",
    "__str__",
    "extra_repr",
    "__module__",
    "__doc__",
    "__dict__",
    "__weakref__",
}
_HARMLESS_OVERRIDES |= {"__annotations__", "__firstlineno__", "__static_attributes__", "__slotnames__"}
_ENCLOSING = ("Compose", "RandomApply", "RandomChoice", "RandomOrder", "Sequential", "ModuleList")
_HOLDERS = ("transforms", "ops", "policy")
_MAX_SEARCHED = 2000
_WATCHED_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_modules", "_fill")


def identify(step: object) -> tuple[str | None, str]:
    """The library and the name of the class that the step behaves as. The library is None if there is none.

    A subclass counts as its parent if it overrides nothing but how it is made and shown.
    """
    library, name = identify_class(type(step))  # type: ignore[arg-type]
    return None if library is None or _is_altered(step) else library, name


@cache
def identify_class(own: type) -> tuple[str | None, str]:
    for kind in own.__mro__:
        if library := _library_of(kind):
            is_overridden = any(_overrides(other, kind) for other in own.__mro__ if other not in kind.__mro__)
            is_patched = any(map(is_foreign, code_in(kind.__mro__[:-1])))
            return None if is_overridden or is_patched else library, kind.__name__
    return None, ""


def _library_of(kind: type) -> str | None:
    for name in _LIBRARIES:
        module = sys.modules.get(name)
        is_same_package = kind.__module__.partition(".")[0] == name.partition(".")[0]
        if module is not None and is_same_package and vars(module).get(kind.__name__) is kind:
            return name
    return None


def _overrides(child: type, parent: type) -> bool:
    return any(
        hasattr(parent, name) or isinstance(value, property) or name.startswith("__")
        for name, value in vars(child).items()
        if name not in _HARMLESS_OVERRIDES
    )


def _is_altered(step: object) -> bool:
    attributes = vars(step)
    hooked = attributes.get("_forward_hooks") or attributes.get("_forward_pre_hooks")
    return bool(hooked) or any(
        hasattr(type(step), name) and _is_code(value) for name, value in attributes.items()
    )


def _is_code(value: object) -> bool:
    return callable(value) or isinstance(value, dict)  # v2's policies keep their functions in a dict


def is_v2(transform: object) -> bool:
    v2 = sys.modules.get(V2)
    return v2 is not None and isinstance(transform, v2.Transform)


def takes_tv_tensors(transform: object) -> bool:
    """Whether it is one of v2's, or holds a v2 step that moves pixels, as a preset class does."""
    held = (step for outer in steps_within(transform) for step in with_enclosed(outer))
    return is_v2(transform) or any(is_v2(step) and "geometry" in type(step).__module__ for step in held)


def label(step: object) -> str:
    text = getattr(step, "__qualname__", None) or type(step).__name__
    if not hasattr(step, "__qualname__") and type(step).__repr__ is not object.__repr__:
        with suppress(Exception):  # a script that never prints its step may have a broken `__repr__`
            text = " ".join(repr(step).split())
    return text if len(text) <= 100 else f"{text[:97]}..."


def encloses(step: object) -> bool:
    """Whether it is a library's step that only hands its input on to other code."""
    library, name = identify(step)
    return library is not None and (name in _ENCLOSING or name == "Lambda")


def enclosed(step: Any) -> list[Transform]:
    library, name = identify(step)
    if library is None or name not in _ENCLOSING:
        return []
    return list(step if library == NN else step.transforms)


def with_enclosed(step: Transform) -> Iterator[Transform]:
    yield step
    for inner in enclosed(step):
        yield from with_enclosed(inner)


def reachable(root: object, is_wanted: Callable[[object], bool]) -> Iterator[Any]:
    """The wanted objects that `root` holds or that its code names. It runs no user code, so it may miss some."""
    queue, seen = [root], {id(root)}
    for value in islice(queue, _MAX_SEARCHED):
        if is_wanted(value):
            yield value
            continue
        for item in _held_by(value):
            if id(item) not in seen and not issubclass(
                type(item), str | bytes | int | float | type | ModuleType
            ):
                seen.add(id(item))
                queue.append(item)


def _held_by(value: Any) -> list[object]:
    kind = type(value)
    if kind in (list, tuple, dict):
        return list(islice(value.values() if kind is dict else value, 32))
    if kind is FunctionType and is_foreign(value):
        held = [value.__globals__.get(name) for name in value.__code__.co_names]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # it is still empty
                held.append(cell.cell_contents)
        return [*held, value.__defaults__]
    if kind is MethodType:
        return [value.__self__, value.__func__]
    if kind is partial:
        return [value.func, value.args, value.keywords]
    if kind.__module__.startswith("fastimg.") and not (
        callable(value) or issubclass(kind, torch.utils.data.Dataset)
    ):
        return []
    methods = [getattr(kind, name, None) for name in ("__call__", "forward", "__getitem__")]
    attributes = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else {}
    return [*attributes.values(), *(method for method in methods if type(method) is FunctionType)]


def steps_within(holder: object) -> Iterator[Transform]:
    """Libraries' steps that user code holds, and so will probably call."""
    return reachable(holder, lambda value: identify(value)[0] not in (None, NN))


def _snapshot(name: str, value: object) -> object:
    """A copy to compare with later. A module's tables that can't affect its result aren't copied, so compare fast."""
    if isinstance(value, dict) and (not name.startswith("_") or name in _WATCHED_TABLES):
        return dict(value)
    return value.copy() if isinstance(value, list) else value


class Steps:
    """A transform as a flat list of steps, with a cheap check for later edits, such as a schedule makes."""

    def __init__(self, transform: Transform | None) -> None:
        self.transform = transform
        self.flat: list[Transform] = []
        self.takes_one_input = False
        """True if one of its containers passes on only one argument, as all but v2's do."""
        self._default_dtype = torch.get_default_dtype()  # which ToTensor reads
        self._live: list[dict[str, object]] = []
        """The `vars` of each watched step. `_seen` has copies of them, to compare with."""
        if transform is not None:
            self._add(transform)
            self._watch(transform)
        self._seen = [
            {name: _snapshot(name, value) for name, value in attributes.items()} for attributes in self._live
        ]
        values = [attributes.get(name) for attributes in self._live for name in ("mean", "std")]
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
        library, name = identify(transform)
        if library is None or name not in ("Compose", "Sequential"):
            return self.flat.append(transform)
        self.takes_one_input |= library != V2
        for member in enclosed(transform):
            self._add(member)

    def _watch(self, step: object) -> None:
        """Starts watching a library's step for edits, and the steps that it encloses."""
        library, name = identify(step)
        if isinstance(step, list | tuple):
            inner = list(step)
        elif library is None or (library == NN and name not in _ENCLOSING):
            return
        else:
            self._live.append(vars(step))
            inner = enclosed(step) if library == NN else [getattr(step, name, ()) for name in _HOLDERS]
        for child in inner:
            self._watch(child)
