"""torchvision's `CocoDetection` and `VOCDetection`, read from their files, so that all cores decode."""

import os
from collections.abc import Sequence
from typing import Protocol, cast

from fastimg.errors import SourceError
from fastimg.options import Options
from fastimg.sources.annotations import coco, voc
from fastimg.sources.annotations.common import (
    AnnotationProblems,
    Annotations,
    annotation_columns,
    match_classes,
)
from fastimg.sources.files import read_file
from fastimg.sources.python.reader import columns_source, refuse_transforms, torchvision_field
from fastimg.sources.rows import Source

_METHODS = {"CocoDetection": ("__getitem__", "_load_image", "_load_target"), "VOCDetection": ("__getitem__",)}


class _Index(Protocol):
    dataset: dict[str, list[dict[str, object]]]


class _Dataset(Protocol):
    """The attributes read: `root`, `coco` and `ids` of `CocoDetection`, and the rest of `VOCDetection`."""

    root: str
    coco: _Index
    ids: Sequence[object]
    images: Sequence[str]
    annotations: Sequence[str]

    def __len__(self) -> int: ...


_Rows = list[tuple[_Dataset, int]]
_Found = tuple[list[str], list[tuple[Annotations, int]]]
"""For each row, its image's path and where its annotations are."""


def accepts(source: object) -> bool:
    return len(kinds := _kinds(source)) == 1 and None not in kinds


def read(source: object, options: Options) -> Source:
    refuse_transforms(source)
    (kind,), rows, problems = _kinds(source), _rows(source), AnnotationProblems(options)
    name = f"the {kind}"
    if not rows:
        raise SourceError(f"{name} has no rows")
    paths, entries = (
        _coco(rows, name, problems) if kind == "CocoDetection" else _voc(rows, name, problems, options)
    )
    pieces = list(dict.fromkeys(piece for piece, _ in entries))
    warnings, (classes, class_warnings) = problems.raise_or_warn(pieces), match_classes(pieces)
    columns = annotation_columns(entries, classes, "image")
    fields = [torchvision_field(options), *(field for field, _ in columns)]
    values = {"image": paths} | {field.name: values for field, values in columns}
    return columns_source(values, name, options, fields).reporting(warnings=[*warnings, *class_warnings])


def _inner(source: object) -> list[object] | None:
    """What a `Subset`, a `ConcatDataset` or torchvision's wrapper for v2 holds."""
    attributes, owner = getattr(source, "__dict__", {}), _owner(source, "__getitem__")
    if owner == "VisionDatasetTVTensorWrapper":
        return [attributes["_dataset"]]
    if owner == "ConcatDataset":
        return list(attributes["datasets"])
    return [attributes["dataset"]] if owner == "Subset" else None


def _owner(source: object, method: str) -> str | None:
    """The name of the torch or torchvision class that defines the method. None for a user's override."""
    function = getattr(type(source), method, None)
    is_from_torch = str(getattr(function, "__module__", "")).startswith(("torch.", "torchvision."))
    return function.__qualname__.partition(".")[0] if function and is_from_torch else None


def _kinds(source: object) -> set[str | None]:
    """The dataset classes inside any wrappers, with None for each that can't be read from its files."""
    if (inner := _inner(source)) is not None:
        return {kind for dataset in inner for kind in _kinds(dataset)}
    kind = _owner(source, "__getitem__")
    is_plain = kind in _METHODS and all(_owner(source, method) == kind for method in _METHODS[str(kind)])
    return {kind if is_plain else None}


def _rows(source: object) -> _Rows:
    if (inner := _inner(source)) is None:
        dataset = cast(_Dataset, source)
        return [(dataset, row) for row in range(len(dataset))]
    rows = [row for dataset in inner for row in _rows(dataset)]
    is_subset = _owner(source, "__getitem__") == "Subset"
    return [rows[index] for index in vars(source)["indices"]] if is_subset else rows


def _coco(rows: _Rows, name: str, problems: AnnotationProblems) -> _Found:
    parsed = {}
    for dataset in {id(dataset): dataset for dataset, _ in rows}.values():
        files, annotations = coco.read(dataset.coco.dataset, name, problems)
        for index, image_id in enumerate(annotations.values["image_id"].to_pylist()):
            path = os.path.abspath(os.path.join(dataset.root, files[index]))
            parsed[id(dataset), str(image_id)] = path, (annotations, index)
    found = [parsed[id(dataset), str(dataset.ids[row])] for dataset, row in rows]
    return [path for path, _ in found], [entry for _, entry in found]


def _voc(rows: _Rows, name: str, problems: AnnotationProblems, options: Options) -> _Found:
    files = (os.fspath(dataset.annotations[row]) for dataset, row in rows)
    annotations = voc.read(((path, read_file(path)) for path in files), name, problems, options.encoding)
    paths = [os.path.abspath(dataset.images[row]) for dataset, row in rows]
    return paths, [(annotations, row) for row in range(len(rows))]
