"""One small detection dataset, written in each format."""

import json

import numpy as np
from helpers import encode, pixels
from PIL import Image

NAMES = {1: "cat", 3: "dog", 7: "person"}
SIZES = [(40, 64), (48, 32), (32, 32), (20, 80)]
# For each image: label, and left, top, right and bottom. All are exact in binary, also as fractions.
OBJECTS = [
    [(1, [8, 5, 24, 25]), (7, [32, 10, 64, 40])],
    [(3, [4, 12, 20, 36])],
    [],
    [(7, [10, 5, 30, 10]), (1, [0, 0, 80, 20]), (1, [40, 10, 50, 15])],
]


def photo(row, **options):
    return encode(pixels(row, (*SIZES[row], 3)), **options)


def photos(folder=""):
    return {f"{folder}{row}.png": photo(row) for row in range(len(SIZES))}


def xywh(box):
    return [box[0], box[1], box[2] - box[0], box[3] - box[1]]


def coco(rows=range(4)):
    """Neither the images nor the annotations are in order."""
    images = [
        {"id": 100 + row, "file_name": f"{row}.png", "height": SIZES[row][0], "width": SIZES[row][1]}
        for row in reversed(rows)
    ]
    annotations = [
        {"id": 10 * row + place, "image_id": 100 + row, "category_id": label, "bbox": xywh(box), "iscrowd": 0}
        for place in range(3)
        for row in rows
        for label, box in OBJECTS[row][place : place + 1]
    ]
    categories = [{"id": label, "name": name} for label, name in NAMES.items()]
    return {"images": images, "annotations": annotations, "categories": categories}


def coco_files(document=None):
    return {**photos("images/"), "annotations/instances.json": json.dumps(document or coco())}


def voc_xml(row, names=NAMES):
    objects = "".join(
        f"<object><name>{names[label]}</name><pose>Left</pose><difficult>{place % 2}</difficult>"
        "<part><name>head</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox></part>"
        "<bndbox><xmax>{2}</xmax><xmin>{0}</xmin><ymax>{3}</ymax><ymin>{1}</ymin></bndbox></object>".format(
            *box
        )
        for place, (label, box) in enumerate(OBJECTS[row])
    )
    height, width = SIZES[row]
    return (
        f"<annotation>\n<size><width>{width}</width><height>{height}</height></size>\n{objects}</annotation>"
    )


def voc_files(names=NAMES):
    return {**photos("images/"), **{f"annotations/{row}.xml": voc_xml(row, names) for row in range(4)}}


def yolo_text(row):
    height, width = SIZES[row]
    return "".join(
        f"{list(NAMES).index(label)} {(a + c) / 2 / width} {(b + d) / 2 / height} "
        f"{(c - a) / width} {(d - b) / height}\n"
        for label, (a, b, c, d) in OBJECTS[row]
    )


def yolo_files():
    labels = {f"labels/{row}.txt": yolo_text(row) for row in range(4) if OBJECTS[row]}
    return {**photos("images/"), **labels, "data.yaml": "names: [cat, dog, person]"}


def palette_mask(row, size=None, palette=range(30)):
    image = Image.fromarray(pixels(row, size or SIZES[row]) % 3 * 4)
    image.putpalette(bytes(palette))
    return image


def assert_objects(store, rows=range(4), column="objects"):
    """The boxes are where they were drawn, whatever size the images have now."""
    assert len(store) == len(rows)
    for item, row in zip(store, rows, strict=True):
        scale = np.tile(np.array(item["image"].shape[1::-1]) / SIZES[row][::-1], 2)
        boxes, labels = item[column]["boxes"], item[column]["labels"]
        assert (boxes.dtype, labels.dtype) == (np.float32, np.int64)
        np.testing.assert_allclose(
            boxes, np.reshape([box for _, box in OBJECTS[row]], (-1, 4)) * scale, atol=1e-4
        )
        assert [store[column].classes[label] for label in labels] == [
            NAMES[label] for label, _ in OBJECTS[row]
        ]
