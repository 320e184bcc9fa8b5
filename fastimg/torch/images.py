"""Conversions from arrays to the PIL images and tensors that torchvision expects. They never alias a store."""

from collections.abc import Callable

import numpy as np
import torch
from PIL import Image

from fastimg.augment.formats import ImageFormat
from fastimg.hooks.pillow import to_pil

# What holds an image's pixels. The first three are also the values of `image_type`.
PIL, TENSOR, NUMPY, TV_IMAGE = "pil", "tensor", "numpy", "tv_tensors.Image"


def to_palette_image(palette: bytes, pixels: np.ndarray) -> Image.Image:
    """Mode P, which Pillow never blends: a resized mask keeps its ids."""
    image = to_pil(pixels)
    image.putpalette(palette)
    return image


def fits_pil(dtype: str, channels: int) -> bool:
    is_grey = channels == 1 and dtype not in ("float16", "int64", "uint64")
    return is_grey or (dtype == "uint8" and channels <= 4)


def to_tensor(pixels: np.ndarray) -> torch.Tensor:
    return torch.from_numpy((pixels[None] if pixels.ndim == 2 else pixels.transpose(2, 0, 1)).copy())


def to_numpy(pixels: np.ndarray) -> np.ndarray:
    return pixels


IMAGE_TYPES: dict[str, Callable[[np.ndarray], object]] = {PIL: to_pil, TENSOR: to_tensor, NUMPY: to_numpy}


def channels_first(batch: np.ndarray) -> torch.Tensor:
    """A gathered batch of images, which the caller owns, as `(B, C, H, W)`."""
    if batch.ndim == 3:
        return torch.from_numpy(batch[:, None])
    return torch.from_numpy(batch).permute(0, 3, 1, 2).contiguous()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_tensor(array: np.ndarray, format: ImageFormat, container: str = TENSOR) -> torch.Tensor:
    """A kernel's result for an image or a batch, with its channels first. It shares the array's memory."""
    if not format.planar:
        array = array.transpose((2, 0, 1) if array.ndim == 3 else (0, 3, 1, 2))
    tensor = torch.from_numpy(array)
    if format.dtype == "bfloat16":
        tensor = tensor.view(torch.bfloat16)
    return in_container(tensor, container) if container == TV_IMAGE else tensor


def in_container(tensor: torch.Tensor, container: str) -> torch.Tensor:
    from torchvision import tv_tensors

    return tensor.as_subclass(tv_tensors.Image) if container == TV_IMAGE else tensor
