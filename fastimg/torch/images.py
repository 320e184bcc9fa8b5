"""Stored pixels as the objects that torchvision code expects. None of them aliases the mapping."""

import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from PIL import Image

from fastimg.errors import UsageError

_GREY = Image.new("L", (0, 0))
_BYTE = np.dtype(np.uint8)


def _wrap_grey(pixels: np.ndarray) -> Image.Image:
    # What `Image.frombuffer(...).copy()` does, in a third of the time.
    return _GREY._new(Image.core.map_buffer(pixels, pixels.shape[::-1], "raw", 0, ("L", 0, 1)).copy())


def _can_wrap_grey() -> bool:
    """`_wrap_grey` uses Pillow's internals, so it is tried before it is trusted."""
    pixels = np.arange(6, dtype=np.uint8).reshape(2, 3)
    try:
        return _wrap_grey(pixels) == Image.fromarray(pixels).copy()
    except Exception:
        return False


_WRAPS_GREY = _can_wrap_grey()


def to_pil(pixels: np.ndarray) -> Image.Image:
    if pixels.ndim == 2 and pixels.dtype is _BYTE and _WRAPS_GREY:
        return _wrap_grey(pixels)
    try:
        image = Image.fromarray(pixels)
    except TypeError:
        raise UsageError(
            f"PIL has no mode for {pixels.dtype} pixels of shape {pixels.shape}; "
            'use image_type="tensor" or image_type="numpy"'
        ) from None
    return image.copy() if image.readonly else image


def to_tensor(pixels: np.ndarray) -> torch.Tensor:
    return torch.from_numpy((pixels[None] if pixels.ndim == 2 else pixels.transpose(2, 0, 1)).copy())


def to_numpy(pixels: np.ndarray) -> np.ndarray:
    return pixels


def to_mask(pixels: np.ndarray) -> torch.Tensor:
    from torchvision import tv_tensors

    return tv_tensors.Mask(to_tensor(pixels))


IMAGE_TYPES: dict[str, Callable[[np.ndarray], Any]] = {"pil": to_pil, "tensor": to_tensor, "numpy": to_numpy}


def channels_first(batch: np.ndarray) -> torch.Tensor:
    """A gathered batch of images, which the caller owns, as `(B, C, H, W)`."""
    if batch.ndim == 3:
        return torch.from_numpy(batch[:, None])
    return torch.from_numpy(batch).permute(0, 3, 1, 2).contiguous()


class _Size(int):
    """NumPy's `size`, which can also be called as torch's is."""

    _shape: torch.Size

    def __new__(cls, shape: tuple[int, ...]) -> Self:
        size = super().__new__(cls, math.prod(shape))
        size._shape = torch.Size(shape)
        return size

    def __call__(self, dim: int | None = None) -> Any:
        return self._shape if dim is None else self._shape[dim]

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def _is_shape(args: tuple[Any, ...]) -> bool:
    return bool(args) and all(
        isinstance(side, int) for side in (args[0] if isinstance(args[0], tuple | list) else args)
    )


class PixelArray(np.ndarray):
    """`dataset.data`. Scripts for MNIST treat that as a tensor, so tensor methods work, on a copy."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name.endswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(f"dataset.data is a read-only NumPy array, and has no attribute {name!r}")
        return getattr(self._tensor(), name)

    def _tensor(self) -> torch.Tensor:
        return torch.from_numpy(np.array(self))

    # NumPy has these names too, and there they take no whole numbers.
    def view(self, *args: Any, **kwargs: Any) -> Any:
        method: Any = self._tensor().view if _is_shape(args) else super().view
        return method(*args, **kwargs)

    def flatten(self, *args: Any, **kwargs: Any) -> Any:
        method: Any = self._tensor().flatten if _is_shape(args) or "start_dim" in kwargs else super().flatten
        return method(*args, **kwargs)

    @property
    def size(self) -> int:
        return _Size(self.shape)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array.view(PixelArray)
