"""The content of images, annotation files and box tables that several tests of sources use."""

import json

import numpy as np
from annotation_files import NAMES, OBJECTS, SIZES, xywh
from helpers import encode, pixels


def photo(number, **options):
    """Noisy, and known by its first value."""
    image = pixels(number, (8, 8, 3))
    image[0, 0] = number
    return encode(image, **options)


def mask(number, size=(8, 8)):
    return encode(np.full(size, number, np.uint8))


LINE = "0 0.5 0.5 0.5 0.5\n"


def labelled(*images):
    """YOLO's files for images that are numbered from 1."""
    labels = {name.replace("images", "labels").replace(".png", ".txt"): LINE for name in images}
    return {name: number for number, name in enumerate(images, 1)} | labels


def coco(*names, classes=None, label=1):
    return json.dumps(
        {
            "images": [{"id": at, "file_name": name} for at, name in enumerate(names)],
            "annotations": [
                {"image_id": at, "category_id": label, "bbox": [0, 0, 3, 2]} for at in range(len(names))
            ],
            "categories": [
                {"id": at, "name": name} for at, name in ({1: "kite"} if classes is None else classes).items()
            ],
        }
    )


def xml(name="kite"):
    box = "<bndbox><xmin>0</xmin><ymin>0</ymin><xmax>3</xmax><ymax>2</ymax></bndbox>"
    return f"<annotation><object><name>{name}</name>{box}</object></annotation>"


# No image's lines are adjacent. Row 2 has no object.
LINES = [
    (row, NAMES[own[at][0]], own[at][1])
    for at in range(3)
    for row, own in enumerate(OBJECTS)
    if at < len(own)
]
CORNERS = {"boxes": "xmin,ymin,xmax,ymax", "box_format": "xyxy"}


def csv(header, line, blank):
    lines = [line(*own) for own in LINES]
    return "\n".join(filter(None, [header, *lines[:2], blank, *lines[2:]]))


def joined(numbers, between=","):
    return between.join(map(str, numbers))


def as_dicts(box):
    return [dict(zip(("height", "width", "y", "x"), xywh(box)[::-1], strict=True))]


def as_numpy(box):
    return joined(f"np.float64({number})" for number in box)


def fractions(row, box):
    height, width = SIZES[row]
    return joined([box[0] / width, box[2] / width, box[1] / height, box[3] / height])


PLAIN = csv(
    "filename,width,class,xmin,ymin,xmax,ymax",
    lambda row, name, box: f"{row}.png,{SIZES[row][1]},{name},{joined(box)}",
    "2.png,32,No finding,,,,",
)
TABLES = {
    "TensorFlow": (PLAIN, CORNERS),
    "a list of columns": (PLAIN.replace(",", ";"), CORNERS | {"boxes": ["xmin", "ymin", "xmax", "ymax"]}),
    "Open Images": (
        csv(
            "ImageID,LabelName,XMin,XMax,YMin,YMax",
            lambda row, name, box: f"{row}.png,{name},{fractions(row, box)}",
            "2.png,,NaN,NaN,NaN,NaN",
        ),
        {"boxes": "XMin, YMin, xmax, ymax", "box_format": "relative_xyxy"},
    ),
    "no header": (
        csv("", lambda row, name, box: f"{row}.png,{joined(box)},{name}", "2.png,,,,,"),
        {"boxes": "column_1,column_2,column_3,column_4", "box_format": "xyxy"},
    ),
    "a list as text": (
        csv("file,bbox,label", lambda row, name, box: f'{row}.png,"{xywh(box)}", {name}', "2.png,[],"),
        {"boxes": "bbox", "box_format": "xywh"},
    ),
    "spaces": (
        csv(
            "file,box,label",
            lambda row, name, box: f"{row}.png,{joined(box, ' ')},{name}",
            "2.png,no_box,none",
        ),
        {"boxes": "box", "box_format": "xyxy"},
    ),
    "NumPy's repr": (
        csv("file,box,label", lambda row, name, box: f'{row}.png,"({as_numpy(box)})",{name}', "2.png,,"),
        {"boxes": "box", "box_format": "xyxy"},
    ),
    "dicts as text": (
        csv("file,box,label", lambda row, name, box: f'{row}.png,"{as_dicts(box)}",{name}', "2.png,[],"),
        {"boxes": "box", "box_format": "xywh"},
    ),
    "JSON lines": (
        csv(
            "",
            lambda row, name, box: json.dumps(
                {"file_name": f"{row}.png", "bbox": box, "label": name + " " * row}
            ),
            '{"file_name": "2.png"}',
        ),
        {"boxes": "bbox", "box_format": "xyxy"},
    ),
}
