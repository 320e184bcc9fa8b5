"""MNIST's IDX files, read and written without fastimg."""

import gzip
import struct
import sys
from pathlib import Path

import numpy as np


def read_idx_folder(folder, prefixes=("train", "t10k")):
    """Images and labels of the first of `prefixes` that the folder has."""

    def read(path, header_bytes):
        content = path.read_bytes()
        return np.frombuffer(gzip.decompress(content) if path.suffix == ".gz" else content, np.uint8)[
            header_bytes:
        ]

    for prefix in prefixes:
        if images := sorted(folder.glob(f"{prefix}-images*")):
            return read(images[0], 16).reshape(-1, 28, 28), read(min(folder.glob(f"{prefix}-labels*")), 8)
    sys.exit(f"{folder} has no IDX files")


def as_torchvision(images, labels, root, **options):
    from torchvision.datasets import MNIST

    raw = Path(root) / "MNIST" / "raw"
    raw.mkdir(parents=True, exist_ok=True)
    for prefix in ("train", "t10k"):
        for name, values in (
            (f"{prefix}-images-idx3-ubyte", images),
            (f"{prefix}-labels-idx1-ubyte", labels),
        ):
            header = struct.pack(f">HBB{values.ndim}I", 0, 8, values.ndim, *values.shape)
            (raw / name).write_bytes(header + values.astype(np.uint8).tobytes())
    return MNIST(root, **options)
