"""Tells images, archives and tables apart, by a file's name or first bytes, or by a column's name."""

import re

from fastimg.sources.rows import ImageFile

IMAGE_EXTENSIONS = frozenset(
    "png apng jpg jpeg jpe jfif mpo bmp dib gif webp tif tiff ppm pgm pbm pnm avif jp2 j2k".split()  # noqa: SIM905
)
_IMAGE_SUFFIXES = tuple(f".{suffix}" for suffix in ("jpg", "png", "jpeg", *IMAGE_EXTENSIONS))  # usual first
TABLE_EXTENSIONS = ("csv", "tsv", "txt", "jsonl", "parquet", "lst")
METADATA_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_DOCUMENTATION_NAMES = ("readme", "license", "licence", "notice", "citation", "changelog", "copying")
_ARCHIVE_NAME = re.compile(r"\.(tar(\.(gz|bz2|xz|zst|zstd))?|tgz|tbz2?|txz|tzst|zip)$", re.IGNORECASE)
_SIGNATURE = re.compile(
    rb"\x89PNG\r\n\x1a\n|\xff\xd8\xff|GIF8[79]a|BM....\0\0\0\0|RIFF....WEBP|II[*+]\0|MM\0[*+]"
    rb"|P[1-6]\s+[#\d]|....ftypavi[fs]|\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    re.DOTALL,
)


def extension(name: str) -> str:
    stem, _, suffix = name.rpartition("/")[2].rpartition(".")
    return suffix.lower() if stem else ""


def is_image_file(name: str) -> bool:
    return name.lower().endswith(_IMAGE_SUFFIXES)


def without_extension(name: str) -> str:
    return name[: -len(suffix) - 1] if (suffix := extension(name)) else name


def stem_of(name: str) -> str:
    """The file's name, without its folders and its extension."""
    basename = name.rpartition("/")[2]
    return basename.rpartition(".")[0] or basename


def is_archive_name(name: str) -> bool:
    return _ARCHIVE_NAME.search(name) is not None


def is_image_name(column: str) -> bool:
    return not _words(column).isdisjoint(("image", "images", "img"))


def is_mask_name(column: str) -> bool:
    return not _words(column).isdisjoint(("mask", "masks", "annotation", "annotations", "label", "labels"))


def _words(column: str) -> set[str]:
    return set(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", column).lower()))


def looks_like_image(value: object) -> bool:
    if isinstance(value, ImageFile):
        return extension(value.path) in IMAGE_EXTENSIONS
    return isinstance(value, bytes) and _SIGNATURE.match(value) is not None


def is_documentation(name: str) -> bool:
    return name.rpartition("/")[2].lower().startswith(_DOCUMENTATION_NAMES)


def is_metadata(name: str) -> bool:
    return name.rpartition("/")[2].lower() in METADATA_NAMES


def is_table(name: str) -> bool:
    return extension(name) in TABLE_EXTENSIONS and not is_documentation(name)
