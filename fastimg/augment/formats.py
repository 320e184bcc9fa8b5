"""Images as the kernels see them: their layout and place in memory, and the library that a step has to match."""

from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from fastimg.errors import UsageError

FLOATS = ("float16", "bfloat16", "float32")
"""The float types that kernels can produce."""
ITEM_SIZES = {"bfloat16": 2} | {
    f"{kind}{8 * size}": size
    for kind in ("uint", "int", "float")
    for size in (1, 2, 4, 8)
    if (kind, size) != ("float", 1)
}
MAX_SIDE = 1 << 24
"""Keeps every product of sizes far inside 64 bits."""


class Backend(IntEnum):
    """Pillow and torchvision's two versions differ in where they sample and how they round."""

    PILLOW = 0
    TORCH_V1 = 1
    TORCH_V2 = 2


class Library(IntEnum):
    """The library whose order of random draws a step follows: torchvision's v1 or v2, or timm."""

    V1 = 0
    V2 = 1
    TIMM = 2


class ImageFormat(NamedTuple):
    dtype: str
    channels: int
    planar: bool
    """Whether an image is `(C, H, W)` in memory, rather than `(H, W, C)`."""

    @property
    def is_picture(self) -> bool:
        """Whether every kernel takes it. Other bands and types, as a store may hold, are only cropped and flipped."""
        return self.channels <= 4 and (self.dtype == "uint8" or (self.planar and self.dtype in FLOATS))

    @property
    def numpy_dtype(self) -> str:
        return "uint16" if self.dtype == "bfloat16" else self.dtype

    @property
    def pixel_bytes(self) -> int:
        return self.channels * ITEM_SIZES[self.dtype]

    def shape(self, height: int, width: int) -> tuple[int, int, int]:
        return (self.channels, height, width) if self.planar else (height, width, self.channels)


def rounded(values: np.ndarray, dtype: str) -> np.ndarray:
    """`values` as float32, after rounding to `dtype`."""
    values = np.array(values, np.float32)
    if dtype == "bfloat16":
        bits = values.view(np.uint32)
        return ((bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000).view(np.float32)
    return values.astype(dtype).astype(np.float32)


def to_bytes(values: np.ndarray, dtype: str) -> bytes:
    """`values` as they lie in memory as `dtype`, which may be one that NumPy lacks."""
    if dtype == "bfloat16":
        return (rounded(values, dtype).view(np.uint32) >> 16).astype(np.uint16).tobytes()
    return np.asarray(values).astype(dtype).tobytes()


Addresses = tuple[np.ndarray, object]
"""Where some images start in memory, and what keeps that memory alive."""


class Images(NamedTuple):
    """A batch's images, of which only the sizes are known until `read` is called."""

    sizes: np.ndarray
    """Height and width of each, or one line for all."""
    read: Callable[[], Addresses]
    """Kernels trust these addresses, and the sizes."""
    decode: Callable[[int, int, np.ndarray], Iterator[Addresses]] | None = None
    """For encoded images: `decode(start, stop, rows_read)` yields what `read` gives, a few images at a time.

    It may leave the pixel rows below `Plan.rows_read` unset.
    """

    @classmethod
    def of(cls, arrays: Sequence[np.ndarray], format: ImageFormat) -> "Images":
        owners = [np.ascontiguousarray(array) for array in arrays]
        sizes = [array.shape[-2:] if format.planar else array.shape[:2] for array in owners]
        for array, (height, width) in zip(owners, sizes, strict=True):
            if array.nbytes != height * width * format.pixel_bytes:
                raise UsageError(f"an image of {array.dtype} and shape {array.shape} is not {format}")
        addresses = np.array([array.ctypes.data for array in owners], np.int64)
        return cls(np.array(sizes, np.int64).reshape(-1, 2), lambda: (addresses, owners))
