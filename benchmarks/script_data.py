"""The data of the unedited scripts, made from the photos."""

import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import mnist_data, photo_data


def mosaic(photos, size, rng):
    """Photos side by side at their own resolution, as enlarging them would make the file quicker to decode."""
    image = Image.new("RGB", size)
    for top in range(0, size[1], 375):
        for left in range(0, size[0], 500):
            image.paste(photos[rng.integers(len(photos))], (left, top))
    return image


def write_data(kind, folder, corpus, arguments):
    paths, rng = sorted(corpus.glob("*/*.jpg")), np.random.default_rng(0)
    if kind == "arrow":
        import datasets

        rows = {
            "image": [{"bytes": path.read_bytes(), "path": None} for path in paths],
            "label": [0] * len(paths),
        }
        features = datasets.Features(image=datasets.Image(), label=datasets.Value("int64"))
        datasets.Dataset.from_dict(rows, features).save_to_disk(folder)
    elif kind == "with_masks":
        shutil.copytree(corpus, folder, dirs_exist_ok=True)
        for path in sorted(folder.glob("*/*.jpg")):
            ids = Image.fromarray(rng.integers(0, 21, (4, 5), np.uint8)).resize(
                (500, 375), Image.Resampling.NEAREST
            )
            ids.putpalette(bytes(range(256)) * 3)
            ids.save(f"{path}.png")
    elif kind == "mnist":
        images, labels = mnist_data.read_idx_folder(mnist_data.find_data(arguments.idx)[0])
        mnist_data.as_torchvision(np.resize(images, (60_000, 28, 28)), np.resize(labels, 60_000), folder)
    photos = photo_data.originals(arguments.photos)
    for number in range({"pairs": arguments.count // 20, "large": arguments.count // 16}.get(kind, 0)):
        if kind == "large":
            mosaic(photos, (4000, 3000), rng).save(folder / f"{number}.jpg", quality=92)
        else:
            (image := mosaic(photos, (2040, 1356), rng)).save(
                folder / f"{number}-large.png", compress_level=1
            )
            image.reduce(4).save(folder / f"{number}-small.png", compress_level=1)


def data(kind, corpus, arguments):
    """Made once, and kept beside the corpus."""
    if not (folder := corpus if kind == "photos" else Path(f"{corpus}-{kind}")).exists():
        shutil.rmtree(unfinished := Path(f"{folder}.part"), ignore_errors=True)
        unfinished.mkdir()
        write_data(kind, unfinished, corpus, arguments)
        unfinished.rename(folder)
    return folder
