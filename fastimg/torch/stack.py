"""A batch's images between two steps: one array from a kernel, or the objects that a step returned."""

from typing import Any

import numpy as np
import torch
from PIL import Image

from fastimg.augment.program import ITEM_SIZES, Form, Images
from fastimg.torch.images import to_pil
from fastimg.torch.translate import NUMPY, PIL, TENSOR, TV_IMAGE, TV_MASK, dtype_name

_PIL_MODES = ("L", "LA", "RGB", "RGBA")


class Stack:
    """A kernel's result, which stands for a list of `container`s."""

    def __init__(self, arrays: Any, form: Form, container: str, dtype: torch.dtype | None = None) -> None:
        self.arrays = arrays
        self.form = form
        self.container = container
        self.dtype = dtype
        """A type to cast to, for masks."""

    def __len__(self) -> int:
        return len(self.arrays)

    def __getitem__(self, place: int) -> Any:
        array = self.arrays[place]
        if self.container == PIL:
            pixels = array.transpose(1, 2, 0) if self.form.planar else array
            return to_pil(pixels[:, :, 0] if self.form.channels == 1 else pixels)
        if self.container == TENSOR:
            return self._tensor(array)
        from torchvision import tv_tensors

        return self._tensor(array).as_subclass(
            tv_tensors.Mask if self.container == TV_MASK else tv_tensors.Image
        )

    def whole(self) -> torch.Tensor | None:
        """The batch as one tensor, unless its images differ in size."""
        return self._tensor(self.arrays) if isinstance(self.arrays, np.ndarray) else None

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        if self.form.dtype == "bfloat16":
            tensor = tensor.view(torch.bfloat16)
        if not self.form.planar:
            tensor = tensor.movedim(-1, -3)
        return tensor if self.dtype is None else tensor.to(self.dtype)


def examine(samples: list[Any]) -> tuple[str, Form] | None:
    """What all of `samples` are, if they are one thing that kernels can read."""
    kinds = set(map(_kind, samples))
    return kinds.pop() if len(kinds) == 1 else None


def locate(samples: list[Any], container: str, form: Form) -> Images:
    if container in (PIL, NUMPY):
        return Images.of(list(map(np.asarray, samples)), form)
    plain = [sample.as_subclass(torch.Tensor) for sample in samples]
    return Images.of(
        [(one.view(torch.uint16) if form.dtype == "bfloat16" else one).numpy() for one in plain], form
    )


def _kind(sample: Any) -> tuple[str, Form] | None:
    if isinstance(sample, Image.Image):
        return (PIL, Form("uint8", len(sample.mode), False)) if sample.mode in _PIL_MODES else None
    if type(sample) is np.ndarray:
        is_image = (
            sample.dtype == np.uint8 and sample.ndim >= 2 and sample.shape[2:] in ((), (1,), (2,), (3,), (4,))
        )
        return (NUMPY, Form("uint8", (*sample.shape, 1)[2], False)) if is_image else None
    if not isinstance(sample, torch.Tensor):
        return None
    kind = type(sample)
    is_torchvisions = kind.__module__.startswith("torchvision.tv_tensors")
    container = TENSOR if kind is torch.Tensor else f"tv_tensors.{kind.__name__}" if is_torchvisions else None
    plain = sample.as_subclass(torch.Tensor)
    usable = plain.is_cpu and not plain.requires_grad and plain.layout == torch.strided and plain.ndim == 3
    if container in (TENSOR, TV_IMAGE, TV_MASK) and usable and 1 <= len(plain) <= 4:
        dtype = dtype_name(plain.dtype)
        return (container, Form(dtype, len(plain), True)) if dtype in ITEM_SIZES else None
    return None
