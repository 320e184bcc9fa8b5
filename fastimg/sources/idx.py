"""MNIST's IDX files, plain or gzipped."""

import math
import os
import re
import struct
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
import pyarrow as pa

from fastimg.errors import SourceError
from fastimg.options import Options
from fastimg.sources.files import (
    File,
    FileSet,
    compression_of,
    decompressed,
    decompressed_head,
    file_at,
    open_file,
    reading,
)
from fastimg.sources.rows import Field, Part, Rows, Source, Split, rows_per_part
from fastimg.sources.splits import split_of
from fastimg.system.units import listing

_NAME = re.compile(r"idx[134]-ubyte(\.gz)?$", re.IGNORECASE)
_MAGICS = (b"\0\0\x08\x01", b"\0\0\x08\x03", b"\0\0\x08\x04")  # bytes, with one, three or four axes
_IMAGES, _LABELS = re.compile(r"images([-._])idx[34]"), r"labels\1idx1"
_Pairs = dict[str | None, tuple[File, File | None]]
"""For each split, its file of images and its file of labels."""


def claims(name: str) -> bool:
    return _NAME.search(name) is not None


def accepts(head: bytes, name: str) -> bool:
    return (decompressed_head(head, 4) if compression_of(head) == "gzip" else head[:4]) in _MAGICS


def read(files: FileSet, options: Options) -> Source:
    # torchvision's folder has each file both gzipped and plain.
    plain_last = sorted(files.all(), key=lambda file: -len(file.path))
    unique = {file.path.removesuffix(".gz"): file for file in plain_last}
    shapes = {file: _shape(file) for file in unique.values()}
    images = sorted((file for file in shapes if len(shapes[file]) > 1), key=lambda file: file.name)
    labels = [file for file in shapes if len(shapes[file]) == 1]
    if not images:
        raise SourceError(f"{files.name} has IDX labels but no images; give the images file too")

    pairs: _Pairs = {}
    warnings = []
    for image in sorted(images, key=lambda file: "train" not in file.name):
        split = split_of(image.name)
        if split in pairs:
            names = listing(file.name for file in images)
            raise SourceError(f"{files.name} has several IDX datasets: {names}. Give the files of one.")
        label = labels[0] if len(images) == len(labels) == 1 else _labels_beside(image)
        if label is None:
            warnings.append(f"found no labels file for {image.path}")
        elif _shape(label) != shapes[image][:1]:
            raise SourceError(
                f"{image.path} has {shapes[image][0]:,} images, but {label.path} has {_shape(label)[0]:,} labels"
            )
        pairs[split] = image, label

    # IDX names no classes, so they are called by their numbers, as in the Hub's MNIST.
    blocks = (block for _, label in pairs.values() if label for block in _blocks(label, 1 << 20))
    classes = tuple(map(str, range(1 + max((int(block.max()) for block in blocks), default=-1))))
    splits = {}
    for split, (image, label) in pairs.items():
        fields = [Field("image", "image"), *([Field("label", classes=classes)] if label else [])]
        splits[split] = Split(fields, shapes[image][0], image.size + (label.size if label else 0))
    beside = [label.path for _, label in pairs.values() if label and label not in labels]
    return Source(files.name, splits, lambda wanted: _parts(pairs, wanted), paths=beside, warnings=warnings)


def _labels_beside(image: File) -> File | None:
    folder, name = os.path.split(image.path)
    stem, is_renamed = _IMAGES.subn(_LABELS, name.removesuffix(".gz"))
    beside = (file_at(os.path.join(folder, stem + suffix)) for suffix in ("", ".gz") if is_renamed)
    return next((file for file in beside if file.size), None)


@contextmanager
def _open(file: File) -> Iterator[tuple[tuple[int, ...], IO[bytes]]]:
    with reading(file.path, "IDX"), open_file(file.path) as raw:
        zipped = compression_of(raw.read(2)) == "gzip"
        raw.seek(0)
        stream = decompressed(raw, "gzip") if zipped else raw
        magic = stream.read(4)
        if not accepts(magic, file.name):
            raise ValueError("it is not an IDX file of bytes")
        shape = struct.unpack(f">{magic[3]}I", stream.read(4 * magic[3]))
        if 0 in shape[1:] or math.prod(shape) > file.size * (1032 if zipped else 1):  # deflate's best ratio
            raise ValueError(f"its header gives the shape {shape}, and it has only {file.size:,} bytes")
        yield shape, stream


def _shape(file: File) -> tuple[int, ...]:
    with _open(file) as (shape, _):
        return shape


def _blocks(file: File, step: int) -> Iterator[np.ndarray]:
    with _open(file) as (shape, stream):
        row_bytes = math.prod(shape[1:])
        for start in range(0, shape[0], step):
            count = min(step, shape[0] - start)
            content = stream.read(count * row_bytes)
            if len(content) < count * row_bytes:
                raise ValueError(f"it ends at row {start + len(content) // row_bytes:,} of {shape[0]:,}")
            yield np.frombuffer(content, np.uint8).reshape(count, *shape[1:])
        if stream.read(1):  # reading to the end also checks gzip's CRC
            raise ValueError(f"it is longer than its shape {shape}")


def _parts(pairs: _Pairs, wanted: Collection[str | None]) -> Iterator[Part]:
    for split in wanted:
        image, label = pairs[split]
        step = rows_per_part(math.prod(_shape(image)[1:]))
        streams = [_blocks(file, step) for file in (image, label) if file]
        for number, (pixels, *labels) in enumerate(zip(*streams, strict=True)):
            columns = {"image": pixels} | ({"label": pa.array(labels[0], pa.int64())} if labels else {})
            yield Part.holding(split, Rows(columns, image.path, number * step))
