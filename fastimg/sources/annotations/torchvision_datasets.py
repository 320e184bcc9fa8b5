"""torchvision's `CocoDetection` and `VOCDetection`, read from their files, so that all cores decode."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol, cast

from fastimg.errors import SourceError
from fastimg.options import Options
from fastimg.sources.annotations import coco, voc
from fastimg.sources.annotations.model import (
    OBJECTS,
    Annotations,
    Problems,
    class_list,
    class_warnings,
    joined,
    merged_names,
)
from fastimg.sources.files import read_file
from fastimg.sources.objects.reader import columns_source, refuse_transforms, torchvision_field
from fastimg.sources.rows import Field, Source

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


def accepts(source: object) -> bool:
    return len(kinds := _kinds(source)) == 1 and None not in kinds


def read(source: object, options: Options) -> Source:
    refuse_transforms(source)
    (kind,), rows, problems = _kinds(source), _rows(source), Problems(options)
    name = f"the {kind}"
    if not rows:
        raise SourceError(f"{name} has no rows")
    paths, pieces = (
        _coco(rows, name, problems) if kind == "CocoDetection" else _voc(rows, name, problems, options)
    )
    spec, columns = joined(pieces)
    names = merged_names([annotations for annotations, _ in pieces])
    fields = [
        torchvision_field(options),
        Field(OBJECTS, classes=class_list(names), objects=spec),
        *(Field(column) for column in columns if column != OBJECTS),
    ]
    listed = columns_source({"image": paths, **columns}, name, options, fields)
    return replace(listed, warnings=[*problems.warnings(), *class_warnings(names)])


def _inner(source: object) -> list[object] | None:
    """What a `Subset`, a `ConcatDataset` or torchvision's wrapper for v2 holds."""
    attributes, owner = getattr(source, "__dict__", {}), _owner(source, "__getitem__")
    if owner == "VisionDatasetTVTensorWrapper":
        return [attributes["_dataset"]]
    return (
        [attributes["dataset"]]
        if owner == "Subset"
        else list(attributes["datasets"])
        if owner == "ConcatDataset"
        else None
    )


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
    return {
        kind
        if kind in _METHODS and all(_owner(source, method) == kind for method in _METHODS[kind])
        else None
    }


def _rows(source: object) -> _Rows:
    if (inner := _inner(source)) is None:
        dataset = cast(_Dataset, source)
        return [(dataset, row) for row in range(len(dataset))]
    rows = [row for dataset in inner for row in _rows(dataset)]
    return (
        [rows[index] for index in vars(source)["indices"]]
        if _owner(source, "__getitem__") == "Subset"
        else rows
    )


def _coco(
    rows: _Rows, name: str, problems: Problems
) -> tuple[list[str], list[tuple[Annotations, list[int]]]]:
    parsed: dict[int, tuple[list[str], Annotations, dict[str, int]]] = {}
    paths, pieces = [], list[tuple[Annotations, list[int]]]()
    for dataset, row in rows:
        if id(dataset) not in parsed:
            files, annotations = coco.read(dataset.coco.dataset, name, problems)
            ids = annotations.values["image_id"].to_pylist()
            parsed[id(dataset)] = (
                files,
                annotations,
                {str(image_id): index for index, image_id in enumerate(ids)},
            )
        files, annotations, index_of = parsed[id(dataset)]
        if not pieces or pieces[-1][0] is not annotations:
            pieces.append((annotations, []))
        pieces[-1][1].append(index := index_of[str(dataset.ids[row])])
        paths.append(os.path.abspath(os.path.join(dataset.root, files[index])))
    return paths, pieces


def _voc(
    rows: _Rows, name: str, problems: Problems, options: Options
) -> tuple[list[str], list[tuple[Annotations, list[int]]]]:
    files = (os.fspath(dataset.annotations[row]) for dataset, row in rows)
    annotations = voc.read(((path, read_file(path)) for path in files), name, problems, options.encoding)
    return [os.path.abspath(dataset.images[row]) for dataset, row in rows], [
        (annotations, list(range(len(rows))))
    ]
