"""Follows an image through a library's steps, because those treat PIL images and tensors differently."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from PIL import Image

from fastimg.augment.builder import Builder, Colour, Step, require
from fastimg.augment.formats import Backend, ImageFormat
from fastimg.augment.op import MaskRules
from fastimg.torch.images import NUMPY, PIL, TENSOR, TV_IMAGE, TV_MASK
from fastimg.torch.steps import V2, label, library_of


@dataclass
class Translator:
    """The ops so far, and what the next step would receive."""

    builder: Builder
    container: str
    mask: ImageFormat | None
    mask_container: str = TV_MASK
    mask_dtype: torch.dtype = torch.uint8
    step: Any = None
    """The step that is being translated."""
    position: int = 0

    @property
    def is_v2(self) -> bool:
        return library_of(self.step) == V2

    @property
    def image_class(self) -> type:
        from torchvision import tv_tensors

        return {PIL: Image.Image, TV_IMAGE: tv_tensors.Image}.get(self.container, torch.Tensor)

    def add(self, step: Step) -> None:
        require(self.container != NUMPY, "it gets a NumPy array here")
        backend = Backend.TORCH_V2 if self.is_v2 else Backend.TORCH_V1
        backend = Backend.PILLOW if self.container == PIL else backend
        self.builder = self.builder.after(step, self.position, label(self.step), backend, self._mask_rules())
        if self.container == TV_IMAGE and not self.is_v2:
            self.container = TENSOR

    def require_tensor(self) -> None:
        require(self.container != PIL, "it gets a PIL image here, and needs a tensor")

    def fill(self) -> Colour:
        if self.is_v2:
            return self._fill_for(self.image_class)
        require(
            self.container == PIL or isinstance(self.step.fill, Real), "v1 pads a tensor with one number only"
        )
        return self.step.fill

    def _fill_for(self, kind: type) -> Colour:
        return self.step._fill.get(kind, self.step._fill.get("others")) or 0

    def _mask_rules(self) -> MaskRules:
        if self.mask is None or not hasattr(self.step, "_fill"):
            return MaskRules(Backend.TORCH_V2)
        from torchvision import tv_tensors

        fill = self._fill_for(tv_tensors.Mask)
        require(isinstance(fill, Real) and fill % 1 == 0, "a mask's fill must be one whole number")
        return MaskRules(Backend.TORCH_V2, fill)  # type: ignore[arg-type]
