"""Image files that somebody else has listed, to be decoded as torchvision's `ImageFolder` decodes them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from PIL import ImageFile

from fastimg.format.manifest import digest_of
from fastimg.options import Options
from fastimg.sources.files import file_at
from fastimg.sources.identity import content_of, stamp_of
from fastimg.sources.objects import columns_source
from fastimg.sources.rows import Field, Source

IMAGE, LABEL, POSITION = "image", "label", "position"


@dataclass(frozen=True)
class ImageList:
    """Its store has the columns above. A position is a place in `paths`, whatever is skipped or shuffled."""

    root: str
    paths: Sequence[str]


def accepts(source: object) -> bool:
    return isinstance(source, ImageList)


def image_field(options: Options) -> Field:
    """`mode=` and `exif=` ask for fastimg's own decoding."""
    is_plain = options.mode in (None, "RGB") and not options.exif
    return Field(
        IMAGE,
        "image",
        mode="RGB",
        as_torchvision=is_plain,
        allows_truncated=is_plain and bool(ImageFile.LOAD_TRUNCATED_IMAGES),
    )


def read(source: ImageList, options: Options) -> Source:
    top = os.path.join(source.root, "")
    names = [path.removeprefix(top) for path in source.paths]
    folders: dict[str, int] = {}
    # By top folder, whatever the dataset makes of them: enough to tell when a chunked shuffle would be lopsided.
    labels = np.array(
        [folders.setdefault(name.partition(os.sep)[0], len(folders)) for name in names], np.int64
    )
    paths = list(map(os.path.abspath, source.paths))
    columns = {
        IMAGE: paths,
        LABEL: labels,
        POSITION: np.arange(len(names)),
    }
    listed, image = columns_source(columns, source.root, options), image_field(options)
    listed.splits[None].fields[0] = image

    @cache
    def identity() -> str:
        files = list(map(file_at, paths, names))
        return digest_of(["image list", image.allows_truncated, content_of(files) or stamp_of(files)])

    return replace(listed, identity=identity)
