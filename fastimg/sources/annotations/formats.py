"""Detects the format of an annotation file, including formats that fastimg doesn't read."""

import posixpath
import re

from fastimg.sources.annotations import yolo
from fastimg.sources.file_types import extension

HEAD_BYTES = 1 << 16
_EXPORT = "Export or convert its shapes to COCO, Pascal VOC or YOLO"
UNSUPPORTED = {
    **dict.fromkeys(("CVAT's XML", "labelme", "CreateML", "KITTI", "VGG Image Annotator"), _EXPORT),
    "COCO captions": "A table with the columns file_name and caption can be given as metadata= (--metadata)",
    "COCO panoptic": "COCO's instances files have the same objects' boxes and masks",
}
PER_IMAGE_FORMATS = ("Pascal VOC", "YOLO", "labelme", "KITTI")
# The first match wins.
_PATTERNS = {
    ("xml", "Pascal VOC"): rb"<bndbox",
    ("xml", "CVAT's XML"): rb"(?s)<annotations>.*<(image|track) ",
    ("txt", "KITTI"): rb"\A\s*[A-Za-z]\S*( +[-+.\deE]+){14,15}\s*(\n|\Z)",
    ("json", "labelme"): rb'"shape_type"\s*:|"imagePath"\s*:',
    ("json", "CreateML"): rb'"coordinates"\s*:\s*\{\s*"(x|y|width|height)"',
    ("json", "VGG Image Annotator"): rb'"shape_attributes"\s*:',
    ("json", "COCO panoptic"): rb'"segments_info"\s*:',
    ("json", "COCO captions"): rb'(?s)\A(?!.*"bbox")(?=.*"image_id").*"caption"\s*:',
    ("json", "COCO"): rb'"(images|annotations|categories)"\s*:\s*\[\s*\{',
}


def kind_of(name: str, content: bytes, is_whole: bool) -> str | None:
    """The file's format, or None. `content` is the whole file, its start, or empty."""
    ends = content[:HEAD_BYTES] + content[HEAD_BYTES:][-HEAD_BYTES:]
    signs = (
        kind
        for (suffix, kind), sign in _PATTERNS.items()
        if suffix == extension(name) and re.search(sign, ends)
    )
    kind = next(signs, "YOLO" if extension(name) == "txt" and yolo.looks_like_labels(content) else None)
    if b'"bbox"' in content or not (kind == "COCO" or (not content and is_named_like_coco(name))):
        return kind
    word = re.search("captions|panoptic", posixpath.basename(name))  # the start shows only its images
    return None if is_whole else f"COCO {word[0]}" if word else "COCO"


def is_named_like_coco(name: str) -> bool:
    has_word = re.search("(?i)coco|instances|keypoints", posixpath.basename(name)) is not None
    return has_word and extension(name) == "json"


def unsupported_message(kind: str) -> str:
    return f"has no boxes in a format that fastimg reads: it is {kind}. {UNSUPPORTED[kind]}"
