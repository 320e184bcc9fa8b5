"""Small stores on which transforms are compared with their libraries. conftest.py has fixtures for them."""

import json

import numpy as np
import pyarrow as pa
from helpers import convert, encode, image_array, pixels, write_parquet
from PIL import Image

import fastimg

NOISE_SIZES = [(28, 28), (9, 50), (47, 13), (16, 16), (33, 70), (64, 41), (8, 8), (95, 100)]
PICTURE_SIZES = [(1, 1), (2, 9), (3, 3), (16, 16), (17, 40), (33, 31), (64, 47), (24, 24)]
COCO_SIZES = [(40, 56), (61, 33), (48, 48), (25, 70), (90, 81), (37, 44)]


def store_of(folder, source, **options):
    convert(source, folder / "store", **options)
    return fastimg.open(folder / "store")


def labelled_store(folder, rows, shape):
    """Each image's label is its row."""
    return store_of(folder, {"image": [pixels(row, shape) for row in range(rows)], "label": range(rows)})


def noise_store(folder, channels, sizes):
    """Each image has a mask and a label."""
    images = [encode(pixels(row, (*size, channels)).squeeze()) for row, size in enumerate(sizes)]
    masks = [encode(pixels(row, size) % 7 * 30) for row, size in enumerate(sizes)]
    table = pa.table({"image": image_array(images), "mask": image_array(masks), "label": range(len(sizes))})
    return store_of(folder, write_parquet(folder / "a.parquet", table))


def picture(row, size, channels):
    """Noise of narrow range, wide range, or with flat patches."""
    noise = pixels(row, (*size, channels))
    image = [noise, noise // 3 + 40, noise // 128 * 255, (noise // 9).cumsum(1, dtype=np.uint8)][row % 4]
    return image[:, :, 0] if channels == 1 else image


def picture_store(folder, channels):
    return store_of(
        folder, {"image": [picture(row, size, channels) for row, size in enumerate(PICTURE_SIZES)]}
    )


def write_coco(folder):
    """Row `n` has `2 * n` objects. Some reach outside the image, or are thinner than a pixel."""
    rng, images, objects = np.random.default_rng(0), [], []
    (folder / "images").mkdir()
    for row, (height, width) in enumerate(COCO_SIZES):
        Image.fromarray(pixels(row, (height, width, 3))).save(folder / "images" / f"{row}.png")
        images.append({"id": 100 + row, "file_name": f"{row}.png", "height": height, "width": width})
        for number in range(2 * row):
            corner = rng.uniform(-0.05, 0.6, 2) * (width, height)
            size = rng.uniform(0.2, 0.5, 2) * (width, height) if number != 3 else np.array([0.5, 9])
            points = np.c_[corner + size * rng.random((3, 2)), [2, 1, 2]]
            objects.append(
                {
                    "id": len(objects),
                    "image_id": 100 + row,
                    "category_id": 3 + 2 * number,
                    "iscrowd": number % 2,
                }
                | {"bbox": [*corner, *size], "keypoints": points.ravel().tolist()}
            )
    categories = [{"id": label, "name": f"c{label}"} for label in range(3, 30, 2)]
    content = {"images": images, "annotations": objects, "categories": categories}
    (folder / "coco.json").write_text(json.dumps(content))
