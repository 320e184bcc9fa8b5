"""A ready-made list of image files, to be decoded as torchvision's `ImageFolder` decodes them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import xxhash

from fastimg.format.manifest import digest_of
from fastimg.options import Options
from fastimg.sources.files import file_at
from fastimg.sources.identity import content_of, stamp_of
from fastimg.sources.python.reader import columns_source, torchvision_field
from fastimg.sources.rows import Field, Source

IMAGE, LABEL, POSITION, ORIENTATION = "image", "label", "position", "orientation"


@dataclass(frozen=True)
class ImageList:
    """Converts to the columns IMAGE, LABEL, POSITION and ORIENTATION.

    POSITION is each row's index in `paths`, and ORIENTATION the EXIF orientation that its pixels still have.
    """

    root: str
    paths: Sequence[str]

    def names(self) -> list[str]:
        top = os.path.join(self.root, "")
        return [path.removeprefix(top) for path in self.paths]

    def status(self) -> str:
        """Like `status_of`, but without making an object for each file, as this dominates the time of a
        cached start.
        """
        digest = xxhash.xxh3_128()
        for path in self.paths:
            try:
                file = os.stat(path)
                status = file.st_size, file.st_mtime_ns, file.st_ctime_ns, file.st_ino
                digest.update(b"%d %d %d %d," % status)
            except (OSError, ValueError):
                digest.update(b"missing,")
        return digest.hexdigest()


def accepts(source: object) -> bool:
    return isinstance(source, ImageList)


def image_field(options: Options) -> Field:
    return replace(torchvision_field(options), exif=options.exif, orientation_column=ORIENTATION)


def read(source: ImageList, options: Options) -> Source:
    names = source.names()
    folders: dict[str, int] = {}
    # The top folders stand in for the dataset's labels. They only serve to detect a badly mixed chunked shuffle.
    labels = [folders.setdefault(name.partition(os.sep)[0], len(folders)) for name in names]
    paths = list(map(os.path.abspath, source.paths))
    columns = {
        IMAGE: paths,
        LABEL: np.array(labels, np.int64),
        POSITION: np.arange(len(names)),
        ORIENTATION: np.ones(len(names), np.uint16),
    }
    image = image_field(options)
    listed = columns_source(columns, source.root, options).with_fields(lambda _, fields: [image, *fields[1:]])

    @cache
    def identity() -> str:
        files = list(map(file_at, paths, names))
        return digest_of(["image list", image.allows_truncated, content_of(files) or stamp_of(files)])

    return replace(listed, identity=identity)
