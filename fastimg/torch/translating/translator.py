"""Follows an image through a library's steps, because those treat PIL images and tensors differently."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import torch
from PIL import Image

from fastimg import augment
from fastimg.augment.builder import Builder, Colour, Configured, Step, Unsupported, require
from fastimg.augment.formats import Backend, ImageFormat
from fastimg.augment.op import MaskRules
from fastimg.augment.tree import leaves
from fastimg.torch.images import NUMPY, PIL, TENSOR, TV_IMAGE, TV_MASK
from fastimg.torch.steps import NN, V1, V2, identify, label
from fastimg.torch.parts import TargetForm

Translation = Callable[[Any, "Translator"], None]
_TRANSLATIONS: dict[tuple[str | None, str], Translation] = {}
_OUTPUTS = ("container", "mask_container", "mask_dtype", "target")
_PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box"}


def translates(*names: str, libraries: tuple[str, ...] = (V1, V2)) -> Callable[[Translation], Translation]:
    def register(translation: Translation) -> Translation:
        _TRANSLATIONS.update({(library, name): translation for library in libraries for name in names})
        return translation

    return register


def has_translation(step: object) -> bool:
    return identify(step) in _TRANSLATIONS


def translated_classes() -> list[tuple[str | None, type]]:
    """Of the libraries that have been imported."""
    classes = (
        (library, getattr(sys.modules.get(str(library)), name, None)) for library, name in _TRANSLATIONS
    )
    return [(library, kind) for library, kind in classes if kind is not None]


def why_no_translation(step: object) -> str:
    library, parent = identify(step)
    if library is None and any(name == parent and known != NN for known, name in _TRANSLATIONS):
        return f"it is a subclassed or altered {parent}, so it could do anything"
    return "it has no kernel"


def filter_name(interpolation: Any) -> Any:
    """From any library's way to name a filter, or a list of them."""
    if isinstance(interpolation, list | tuple):
        return tuple(map(filter_name, interpolation))
    chosen = getattr(interpolation, "value", interpolation)
    return _PILLOW_FILTERS.get(chosen, chosen)


@dataclass
class Translator:
    """The ops so far, and what the next step would receive."""

    builder: Builder
    container: str
    mask: ImageFormat | None
    joint: bool
    """The steps get the target too."""
    target: TargetForm | None = None
    """None unless the target is a dict with boxes."""
    mask_container: str = TV_MASK
    mask_dtype: torch.dtype = torch.uint8
    step: Any = None
    """The step that is being translated."""
    position: int = 0
    collected: list[Step] | None = None
    """Inside a step such as `RandomApply`, the translations are collected here instead of going to the builder."""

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
        if self.collected is None:
            self.builder = self.builder.after(
                step, self.position, label(self.step), backend, self._mask_rules()
            )
        else:
            self.collected.append(Configured(step, label(self.step), backend, self._mask_rules()))
        if self.container == TV_IMAGE and not self.is_v2:
            self.container = TENSOR

    def after(self, step: object, position: int) -> "Translator":
        """This one with `step` added. Raises `Unsupported` if that can't be fused."""
        if not has_translation(step):
            raise Unsupported(why_no_translation(step))
        after = replace(self, step=step, position=position)
        require(after.is_v2 or not self.joint, "a v1 step takes no target")
        require(self.mask_container == TV_MASK, "the mask is no longer a tv_tensors.Mask")
        require(not (self.target and self.target.is_pure), "the boxes are no longer tv_tensors.BoundingBoxes")
        require(
            self.container != NUMPY or not self.target, "beside an array, it takes the labels for the image"
        )
        _TRANSLATIONS[identify(step)](step, after)
        if self.target is not None and not self.target.can_move:
            reason = "an earlier step has changed the boxes' format, or made the keypoints a plain tensor"
            require(after._ops_on_boxes() == self._ops_on_boxes(), reason)
        return after

    def enclosed(self, steps: Iterable[object]) -> list[Step]:
        """The translations of steps that only some images will meet."""
        translated: list[Step] = []
        for step in steps:
            after = self._collecting(step)
            if self.target and after.target and not after.target.has_plain_keypoints:
                # Which values are dropped with a box doesn't depend on whether one is.
                self.target = self.target._replace(dropped_with_boxes=after.target.dropped_with_boxes)
            is_alike = all(getattr(after, name) == getattr(self, name) for name in _OUTPUTS)
            require(is_alike, f"{label(step)} changes the type of only some images")
            translated.append(augment.Compose(after.collected or []))
        return translated

    def add_in_turn(self, steps: Iterable[object]) -> None:
        """Steps that every image meets, and that may therefore change its type."""
        after, translated = replace(self), []
        for step in steps:
            after = after._collecting(step)
            translated.append(augment.Compose(after.collected or []))
        self.container = TENSOR  # any would do, as each enclosed step already has its backend
        self.add(augment.Compose(translated))
        for name in _OUTPUTS:
            setattr(self, name, getattr(after, name))

    def _ops_on_boxes(self) -> int:
        return sum(hasattr(leaf.op, "move_boxes") for leaf in leaves(self.builder.tree))

    def _collecting(self, step: object) -> "Translator":
        try:
            return replace(self, collected=[]).after(step, self.position)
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
        if self.mask is None:
            return None
        if not hasattr(self.step, "_fill"):
            return MaskRules(Backend.TORCH_V2)
        from torchvision import tv_tensors

        fill = self._fill_for(tv_tensors.Mask) or 0
        require(isinstance(fill, Real) and fill % 1 == 0, "a mask's fill must be one whole number")
        return MaskRules(Backend.TORCH_V2, fill)  # type: ignore[arg-type]
