"""Recognises formats that fastimg doesn't read, so that an error can say what to do instead."""

import re
from collections.abc import Iterable
from typing import NamedTuple


class Format(NamedTuple):
    name: str
    files: str
    """A regular expression for the end of its files' names."""
    start: bytes | None
    """A regular expression for their first bytes."""
    advice: str
    is_picture: bool = True

    def __str__(self) -> str:
        return f"{self.name}, which fastimg doesn't read. {self.advice}"


def _via(tool: str) -> str:
    return f"Save the images as PNG, JPEG or TIFF first, for instance with {tool}"


def _as_arrays(how: str) -> str:
    return f'Read it with {how}, and pass the arrays: fastimg.convert({{"image": x, "label": y}}, dest)'


_FORMATS = (
    Format("HEIC", r"\.hei[cf]", rb"....ftyp(hei[cxms]|hev[cx]|mif1)", _via("pillow-heif or heif-convert")),
    Format("JPEG XL", r"\.jxl", rb"\xff\x0a|\0\0\0\x0cJXL ", _via("djxl")),
    Format("camera raw", r"\.(dng|cr[23]|nef|arw|raf|orf|rw2)", None, _via("rawpy")),
    Format("OpenEXR", r"\.exr", rb"v/1\x01", _via("OpenImageIO")),
    Format("DICOM", r"\.(dcm|dicom)", rb".{128}DICM", _via("pydicom")),
    Format("SVG", r"\.svg", None, _via("rsvg-convert")),
    Format("TGA, PSD or PFM", r"\.(tga|psd|pfm)", None, _via("Pillow")),
    Format("NIfTI", r"\.nii(\.gz)?", None, _as_arrays("nibabel"), False),
    Format("a MATLAB file", r"\.mat", rb"MATLAB \d", _as_arrays("scipy.io.loadmat"), False),
    Format("HDF5", r"\.(h5|hdf5?)", rb"\x89HDF\r\n", _as_arrays("h5py.File"), False),
    Format(
        "one of CIFAR's pickles",
        r"(^|/)(data_batch_\d|test_batch|cifar-100-python/(train|test))",
        None,
        "Unpickling can run code, so leave that to torchvision: fastimg.convert(datasets.CIFAR10(root), dest)",
        False,
    ),
    Format(
        "a pickle",
        r"\.(pkl|pickle|pth?)",
        rb"\x80[\x02-\x05]",
        _as_arrays("its library, if you trust it"),
        False,
    ),
    Format("a 7z or RAR archive", r"\.(7z|rar)", rb"7z\xbc\xaf|Rar!", "Unpack it first", False),
    Format("a spreadsheet", r"\.(xlsx?|ods)", None, "Save it as CSV first", False),
)
_BY_NAME = re.compile(
    f"(?:{'|'.join(f'(?P<f{n}>{format.files})' for n, format in enumerate(_FORMATS))})$", re.IGNORECASE
)


def by_name(name: str) -> Format | None:
    match = _BY_NAME.search(name)
    return _FORMATS[int(str(match.lastgroup)[1:])] if match else None


def by_content(head: bytes) -> Format | None:
    return next(
        (format for format in _FORMATS if format.start and re.match(format.start, head, re.DOTALL)), None
    )


def explanation(names: Iterable[str]) -> str:
    """A sentence to add to a message about these files, if one of them is in a known format."""
    return next((f". {name!r} is {format}" for name in names if (format := by_name(name))), "")


def not_data(head: bytes) -> str | None:
    """What a file is, if it is one of the things that a failed download leaves behind."""
    start = head[:512].lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if not head:
        return "it is empty"
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, not the data; fetch that with: git lfs pull"
    if start.startswith((b"<!doctype html", b"<html", b"<head", b"<body")) or b"<error><code>" in start:
        return "it is an HTML or XML page, probably an error from a failed download"
    return None
