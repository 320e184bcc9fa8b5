"""How a store records the two special kinds of column: image files, and annotated objects."""

import enum
from dataclasses import dataclass, replace
from typing import TypedDict

import xxhash

# ---- Image files ----

# The columns of the index, which has a line for each file.
OFFSET, SIZE, HEIGHT, WIDTH, FLAGS, CHECKSUM = range(6)
INDEX_WIDTH = 6


class Flags(enum.IntFlag):
    """How one file is decoded."""

    ROTATED = 1
    """Its EXIF orientation is applied."""
    MASK = 2
    """Palette indices are its values, and no mode applies."""
    AS_TORCHVISION = 4
    """It is converted to RGB as `ImageFolder` does it."""
    MAY_BE_TRUNCATED = 8
    PLAIN_JPEG = 16
    """A hint: it is a grey or YCbCr JPEG that decodes with no warning, so a part of it can be decoded alone."""


def file_checksum(content: bytes, flags: int) -> int:
    """Halved, to fit a signed integer. It covers the flags, as they change the pixels too."""
    return xxhash.xxh3_64_intdigest(content, flags) >> 1


# ---- Objects: a column of Arrow values that annotates an image column ----

BOX_FORMATS = ("xyxy", "xywh", "cxcywh")
MAX_KEYPOINTS = 4096
POLYGONS, RUN_LENGTHS, MASKS = "segmentation", "rle", "masks"
"""The fields that may hold an object's shape."""
SOURCE_SIZE = "source_size"
"""A field with the height and width that those shapes were drawn on, before any resize."""
RELATIVE = "relative_"
"""The prefix of box formats in fractions of the image's size. A store holds boxes only in pixels."""


@dataclass(frozen=True)
class ObjectsSpec:
    """A row is a struct of lists with an entry for each object. `boxes`, `labels` and `keypoints` name its fields."""

    image: str
    boxes: str = "boxes"
    box_format: str = "xyxy"
    labels: str | None = "labels"
    keypoints: str | None = None
    keypoint_count: int = 0
    has_visibility: bool = False
    """A keypoint is x, y and this third number."""

    @property
    def keypoint_size(self) -> int:
        return 3 if self.has_visibility else 2

    @property
    def is_relative(self) -> bool:
        return self.box_format.startswith(RELATIVE)

    def in_pixels(self) -> "ObjectsSpec":
        return replace(self, box_format=self.box_format.removeprefix(RELATIVE))


class TensorField(TypedDict):
    """The feature of a struct's field that the source gave as a tensor."""

    _type: str
    kind: str
    """The tensor's class."""
    dtype: str
    item_shape: list[int]
    """Its shape after the first axis, which an empty list doesn't show."""


def tensor_fields(feature: object) -> dict[str, TensorField]:
    fields = feature.items() if isinstance(feature, dict) else ()
    keys = TensorField.__required_keys__
    return {name: own for name, own in fields if isinstance(own, dict) and own.keys() == keys}  # type: ignore[misc]
