"""MNIST-format data, in the form that each library keeps it."""

import gzip
import io
import struct
import sys
from pathlib import Path

import numpy as np
from PIL import Image

DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def add_data_option(parser):
    parser.add_argument("--idx", type=Path, help="a folder of IDX files; by default MNIST is downloaded")


def find_data(folder):
    """The folder of IDX files to use, and how to name it in the results."""
    if folder is None:
        from torchvision.datasets import MNIST

        try:
            download = MNIST(Path.home() / ".cache" / "fastimg-benchmarks", download=True)
            return Path(download.raw_folder), "MNIST"
        except (RuntimeError, OSError) as error:
            if not DEBIAN_FASHION_MNIST.exists():
                sys.exit(f"MNIST could not be downloaded ({error}). Pass a folder of IDX files with --idx.")
            folder = DEBIAN_FASHION_MNIST
    return folder, folder.name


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


def as_hugging_face(images, labels, classes=tuple("0123456789")):
    import datasets

    def png(pixels):
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, "PNG")
        return {"bytes": file.getvalue(), "path": None}

    datasets.disable_progress_bars()
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=list(classes)))
    return datasets.Dataset.from_dict({"image": list(map(png, images)), "label": labels}, features)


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
