"""Patches of torchvision, timm and transformers, which route calls of their steps to the batch being fetched."""

import os
import random
import sys
from collections.abc import Callable, Iterable
from functools import partial
from threading import get_ident
from typing import Any, Protocol, TypeVar

import torch
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from fastimg.hooks.generators import numpy_bits
from fastimg.hooks.loaders import keeps_tv_types
from fastimg.hooks.patching import Function, code_in, is_foreign, patch_function, patch_method
from fastimg.hooks.pillow import PlanCall, planning

V1, V2 = "torchvision.transforms", "torchvision.transforms.v2"
PROCESSORS = "transformers.image_processing_utils"
T = TypeVar("T")
# Each function that makes or changes a tensor, with the step that takes the same arguments.
# The other functions end in calls to Pillow, or to one of these.
_FUNCTIONS = {
    V1: {
        "to_tensor": "ToTensor",
        "pil_to_tensor": "PILToTensor",
        "normalize": "Normalize",
        "convert_image_dtype": "ConvertImageDtype",
    },
    V2: {"normalize_image": "Normalize", "to_dtype_image": "ToDtype"},
}
_PILLOW_FUNCTIONS = ("adjust_hue", "pad", "to_grayscale")
_BLURS = (
    (f"{V1}.functional", "gaussian_blur", "gaussian_blur"),
    (f"{V2}.functional._misc", "_gaussian_blur_image_pil", "gaussian_blur_v2"),
)
_DRAWING = ("multinomial", "rand", "randint", "randperm")
_HELPER_MODULES = (
    *(f"{V1}.{name}" for name in ("functional", "_functional_pil", "_functional_tensor", "autoaugment")),
    f"{V2}.functional",
    *(f"timm.data.{name}" for name in ("transforms", "auto_augment", "random_erasing")),
)


class Listener(Protocol):
    """The fetch of one batch, as far as patches need to know it. `Fetch` in the sample path implements it."""

    is_fusing: bool
    """If False, calls go straight to the library."""
    opened: dict[object, Image.Image | None]
    """Lazy images that were opened ahead, by path, for torchvision's loader to take."""

    def call_step(self, step: Function, original: Function, inputs: tuple[object, ...]) -> object:
        """Returns the step's result. `original(step, *inputs)` runs it unfused."""

    def call_function(
        self, step: tuple[str, str], arguments: tuple[object, ...], options: dict[str, Any]
    ) -> object:
        """`step` is a module and a class. None leaves the call to the library."""

    def call_processor(
        self, processor: object, original: Function, images: object, options: dict[str, Any]
    ) -> object:
        """None leaves the call to the library."""


listeners: dict[int, Any] = {}
"""The `Listener` of each thread that is fetching a batch. Its class is defined in a higher layer."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=listeners.clear)


def current_listener() -> Listener | None:
    return listeners.get(get_ident())


def patch_transforms(classes: Iterable[type], plan_call: PlanCall) -> None:
    """Patches only the libraries that have been imported."""
    for kind in classes:
        patch_method(kind, "__call__", _routing_step)
    for library, functions in _FUNCTIONS.items():
        for name, step in functions.items():
            function = getattr(sys.modules.get(f"{library}.functional"), name, None)
            patch_function(function, partial(_routing_function, (library, step)))
    for name in _PILLOW_FUNCTIONS:
        function = getattr(sys.modules.get(f"{V1}._functional_pil"), name, None)
        patch_function(function, partial(planning, plan_call, name))
    for module, name, call in _BLURS:
        patch_function(getattr(sys.modules.get(module), name, None), partial(planning, plan_call, call))
    if processor := vars(sys.modules.get(PROCESSORS, sys)).get("BaseImageProcessor"):
        patch_method(processor, "preprocess", _routing_processor)


def _routing_step(original: Function) -> Function:
    def __call__(self: object, *inputs: object, **options: object) -> object:
        listener = listeners.get(get_ident()) if listeners else None
        if listener is None or not listener.is_fusing or options or not inputs:
            return original(self, *inputs, **options)
        return listener.call_step(self, original, inputs)

    return __call__


def _routing_function(step: tuple[str, str], original: Function) -> Function:
    def function(*arguments: object, **options: object) -> object:
        listener = listeners.get(get_ident()) if listeners else None
        is_routed = listener is not None and listener.is_fusing and arguments
        result = listener.call_function(step, arguments, options) if is_routed else None  # type: ignore[union-attr]
        return original(*arguments, **options) if result is None else result

    return function


def _routing_processor(original: Function) -> Function:
    def preprocess(self: object, images: object, *rest: object, **options: object) -> object:
        listener = listeners.get(get_ident())
        is_routed = listener is not None and listener.is_fusing and not rest
        result = listener.call_processor(self, original, images, options) if is_routed else None  # type: ignore[union-attr]
        return original(self, images, *rest, **options) if result is None else result

    return preprocess


def without_listener(work: Callable[[], T]) -> T:
    """Runs `work` as if no batch were being fetched."""
    listener = listeners.pop(get_ident(), None)
    try:
        return work()
    finally:
        if listener is not None:
            listeners[get_ident()] = listener


def _helpers() -> list[object]:
    """The modules and classes through which the steps do their work."""
    modules = [sys.modules[name] for name in _HELPER_MODULES if name in sys.modules]
    return [*modules, Image.Image, ImageOps, ImageEnhance, ImageFilter.GaussianBlur, random]


def foreign_patch() -> str | None:
    """Describes a third party's patch or hook that steps may run into, and that rules out fusion. None if none."""
    drawing = [(torch, name, getattr(torch, name)) for name in _DRAWING]
    helpers = [(owner, *item) for owner in _helpers() for item in list(vars(owner).items())]
    for owner, name, value in [*drawing, *helpers]:
        if is_foreign(value):
            return f"{getattr(owner, '__name__', '')}.{name} has been replaced, so it could do anything"
    return "a global forward hook could do anything" if _has_global_hooks() else None


def _has_global_hooks() -> bool:
    return any(getattr(torch.nn.modules.module, f"_global_forward{kind}_hooks", ()) for kind in ("", "_pre"))


def library_state(classes: Iterable[type]) -> list[object]:
    """A snapshot of the libraries' code. It equals an earlier one unless something has been patched since."""
    owners = [*_helpers(), *dict.fromkeys(parent for kind in classes for parent in kind.__mro__[:-1])]
    drawing = [getattr(torch, name) for name in _DRAWING]
    return [*code_in(owners), *drawing, numpy_bits(), _has_global_hooks(), keeps_tv_types()]
