"""`Translator`: builds a program step by step, tracking the image's type, which changes what a step computes."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import torch
from PIL import Image

from fastimg import augment
from fastimg.augment.builder import Builder, Colour, Configured, Step
from fastimg.augment.formats import Backend, Library
from fastimg.augment.op import MaskRules, Unsupported, require
from fastimg.augment.tree import leaves
from fastimg.torch.fusion.steps import (
    NN,
    TIMM,
    TIMM_ERASING,
    TIMM_POLICIES,
    V1,
    V2,
    Transform,
    identify,
    label,
)
from fastimg.torch.images import NUMPY, PIL, TENSOR, TV_IMAGE
from fastimg.torch.parts import XYXY, Parts

IN_PLACE = "it edits a tensor that your code may hold"
Translation = Callable[[Any, "Translator"], None]
_TRANSLATIONS: dict[tuple[str | None, str], Translation] = {}
_LIBRARIES = {V2: Library.V2, **dict.fromkeys((TIMM, TIMM_POLICIES, TIMM_ERASING), Library.TIMM)}
_PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box"}


def translates(*names: str, libraries: tuple[str, ...] = (V1, V2)) -> Callable[[Translation], Translation]:
    def register(translation: Translation) -> Translation:
        _TRANSLATIONS.update({(library, name): translation for library in libraries for name in names})
        return translation

    return register


def has_translation(step: object) -> bool:
    return identify(step) in _TRANSLATIONS


def translated_classes() -> list[type]:
    """Of the libraries that have been imported. torch's own modules are left out, as models use them."""
    names = ((library, name) for library, name in _TRANSLATIONS if library != NN)
    classes = (vars(sys.modules.get(str(library), sys)).get(name) for library, name in names)
    return [kind for kind in classes if isinstance(kind, type)]


def why_no_translation(step: object) -> str:
    library, parent = identify(step)
    if library is None and any(name == parent and known != NN for known, name in _TRANSLATIONS):
        return f"it is a subclassed or altered {parent}, so it could do anything"
    return "it has no kernel"


def filter_name(interpolation: Any) -> Any:
    """The name of a resampling filter, from any library's way to specify one. A list gives a tuple of names."""
    if isinstance(interpolation, list | tuple):
        return tuple(map(filter_name, interpolation))
    chosen = getattr(interpolation, "value", interpolation)
    return _PILLOW_FILTERS.get(chosen, chosen)


@dataclass
class Translator:
    """The ops so far, and what the next step would receive."""

    builder: Builder
    parts: Parts
    may_alias: bool
    """The image may still be the caller's tensor, or a view of it, so a step must not edit it in place."""
    find_labels: Transform | None = None
    """Once a step may have dropped boxes, its function that finds the values to drop with them."""
    step: Any = None
    """The step that is being translated."""
    collected: list[Step] | None = None
    """Inside a step such as `RandomApply`, the translations are collected here instead of going to the builder."""

    @classmethod
    def start(cls, parts: Parts) -> "Translator":
        # Ops read a tensor in either order of axes, so the builder is told the one that all of them take.
        image = parts.image._replace(planar=parts.container not in (PIL, NUMPY))
        return cls(Builder(image, has_boxes=parts.has_geometry), parts, parts.container != PIL)

    @property
    def container(self) -> str:
        return self.parts.container

    @container.setter
    def container(self, container: str) -> None:
        self.parts = self.parts._replace(container=container)

    @property
    def is_v2(self) -> bool:
        return identify(self.step)[0] == V2

    @property
    def image_class(self) -> type:
        from torchvision import tv_tensors

        return {PIL: Image.Image, TV_IMAGE: tv_tensors.Image}.get(self.container, torch.Tensor)

    def add(self, step: Step) -> None:
        require(self.container != NUMPY, "it gets a NumPy array here")
        backend = Backend.TORCH_V2 if self.is_v2 else Backend.TORCH_V1
        backend = Backend.PILLOW if self.container == PIL else backend
        library = _LIBRARIES.get(identify(self.step)[0] or "", Library.V1)
        configured = Configured(step, label(self.step), backend, self._mask_rules(), library)
        if self.collected is None:
            self.builder = self.builder.after(configured)
        else:
            self.collected.append(configured)
        if self.container == TV_IMAGE and not self.is_v2:
            self.container = TENSOR

    def after(self, step: object) -> "Translator":
        """A new translator with `step` added. Raises `Unsupported` if that can't be fused."""
        if not has_translation(step):
            raise Unsupported(why_no_translation(step))
        after = replace(self, step=step)
        parts = self.parts
        require(after.is_v2 or not parts.is_nested, "a v1 step takes only an image")
        require(not parts.is_pure, "the masks and boxes are no longer tv_tensors")
        require(not self.may_alias or not getattr(step, "inplace", False), IN_PLACE)
        _TRANSLATIONS[identify(step)](step, after)
        if parts.box_format not in (None, XYXY):
            is_untouched = after._ops_on_boxes() == self._ops_on_boxes() and self.collected is None
            require(is_untouched, "an earlier step has changed the boxes' format")
        return after

    def enclosed(self, steps: Iterable[object]) -> list[Step]:
        """Translates steps that apply to only some images, and that therefore must not change an image's type."""
        translated: list[Step] = []
        for step in steps:
            after = self._collecting(step)
            self.find_labels = after.find_labels  # it is the same whether or not this step runs
            require(after.parts == self.parts, f"{label(step)} changes the type of only some images")
            translated.append(augment.Compose(after.collected or []))
        return translated

    def add_in_turn(self, steps: Iterable[object]) -> None:
        """Adds steps that apply to every image, and that may therefore change its type."""
        after, translated = replace(self), []
        for step in steps:
            after = after._collecting(step)
            translated.append(augment.Compose(after.collected or []))
        self.container = TENSOR  # any would do, as each enclosed step already has its backend
        self.add(augment.Compose(translated))
        self.parts, self.find_labels = after.parts, after.find_labels

    def _ops_on_boxes(self) -> int:
        return sum(hasattr(leaf.op, "move_boxes") for leaf in leaves(self.builder.tree))

    def _collecting(self, step: object) -> "Translator":
        try:
            return replace(self, collected=[]).after(step)
        except Unsupported as error:
            raise Unsupported(f"{label(step)}: {error}") from None

    def require_tensor(self) -> None:
        require(self.container != PIL, "it gets a PIL image here, and needs a tensor")

    def fill(self) -> Colour:
        if self.is_v2:
            return self._fill_for(self.image_class) or 0
        require(
            self.container == PIL or isinstance(self.step.fill, Real),
            "v1 fills a tensor with one number only",
        )
        return 0 if self.step.fill is None else self.step.fill

    def warp_fill(self) -> Colour | None:
        return self._fill_for(self.image_class) if self.is_v2 else self.step.fill

    def _fill_for(self, kind: type) -> Colour | None:
        return self.step._fill.get(kind, self.step._fill.get("others"))

    def _mask_rules(self) -> MaskRules | None:
        if self.parts.mask_dtype is None:
            return None
        if not hasattr(self.step, "_fill"):
            return MaskRules(Backend.TORCH_V2)
        from torchvision import tv_tensors

        fill = self._fill_for(tv_tensors.Mask) or 0
        require(isinstance(fill, Real) and fill % 1 == 0, "a mask's fill must be one whole number")
        return MaskRules(Backend.TORCH_V2, fill)  # type: ignore[arg-type]
