"""The entry point: picks the reader for whatever the caller passed, and applies the options to its result."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Protocol, TypeGuard

from fastimg.errors import ColumnError, SourceError, UsageError
from fastimg.format.manifest import match_split
from fastimg.options import Options
from fastimg.sources import stores
from fastimg.sources.annotations import torchvision_datasets
from fastimg.sources.annotations.box_columns import with_boxes
from fastimg.sources.annotations.box_lines import apply_split_and_box_columns
from fastimg.sources.combining import combine, limited, sliced, with_classes
from fastimg.sources.file_types import is_archive_name
from fastimg.sources.files import expand, is_folder
from fastimg.sources.huggingface import dataset as hf_dataset
from fastimg.sources.huggingface import hub
from fastimg.sources.huggingface.card import partial_split_advice
from fastimg.sources.paths import read_paths, read_trees_together
from fastimg.sources.python import image_list
from fastimg.sources.python import reader as objects
from fastimg.sources.python.values import as_mapping, is_lazy_array
from fastimg.sources.remote import session
from fastimg.sources.rows import Source, wanted_fields
from fastimg.sources.splits import SPLIT_WORDS
from fastimg.sources.text import nfc
from fastimg.store.opening import is_store_at
from fastimg.store.roles import LABEL_NAMES
from fastimg.store.splits import slices_of
from fastimg.system.units import listing


class ObjectReader(Protocol):
    """What a module must define to read one kind of Python object."""

    def accepts(self, source: object) -> bool: ...

    def read(self, source: Any, options: Options) -> Source:
        """Only called with a source that `accepts` returned True for."""


# The first that accepts a source reads it.
OBJECT_READERS: tuple[ObjectReader, ...] = (hf_dataset, stores, image_list, torchvision_datasets, objects)
_ENDING = re.compile(r"(\.tar)?\.\w+$")
RULES_VERSION = 6
"""Increase this when a change gives some source different rows, so that `load` doesn't serve cached ones."""


def open_source(given: object, options: Options, read: Callable[[Options], Source] | None = None) -> Source:
    """Opens a source, keeps the splits, columns and rows that `options` ask for, and gives every split a
    name.

    `read` replaces the choice of a reader, for a caller that has already selected the source's files.
    """
    if (options.layout or options.annotations) and not is_only_paths(given):
        option = "layout" if options.layout else "annotations"
        remedy = "" if options.layout else ". boxes= marks a table's boxes"
        raise UsageError(f"{option}= goes with a folder or an archive, not a {type(given).__name__}{remedy}")
    slices = slices_of(options.split)
    # Readers don't handle slices, and must not apply `limit` before the slices are taken.
    whole = replace(options, split=None, limit=None) if slices else options
    if read is None and (repo := hub.repo_id(given)):
        read = hub.choose(repo, options).read
    with session().saving_downloads(), hub.with_hub_id_hint(given):
        source = apply_split_and_box_columns(_read(given, whole) if read is None else read(whole), options)
    slices = [] if options.split in source.splits else slices
    names = [cut.split for cut in slices] or ([] if options.split is None else [options.split])
    if None in source.splits:
        source = replace(combine([(names[0] if names else "train", source)], options), unnamed=True)
    unlabelled = _unlabelled_splits(source, options)
    if names:
        names = [_find_split(name, source) for name in names]
        source = replace(source, splits={name: source.splits[name] for name in names})
    source = source.reporting(warnings=[unlabelled[name] for name in source.splits if name in unlabelled])
    if slices:
        slices = [cut._replace(split=name) for cut, name in zip(slices, names, strict=True)]
        source = sliced(source, slices, options)

    fields = {field.name: field for field in source.all_fields()}
    for name in (*(options.columns or ()), *options.masks):
        if name not in fields:
            raise ColumnError(f"{source.name} has no column {name!r}; it has {listing(fields, 50)}")
        if name in options.masks and fields[name].kind not in ("image", "images"):
            raise UsageError(f"masks names column {name!r}, which holds no images")
    source = source.with_fields(lambda _, split_fields: wanted_fields(split_fields, options.columns))
    for split_name, spec in source.splits.items():
        if not spec.fields:
            raise SourceError(f"split {split_name!r} of {source.name} has no columns to convert")
    source = source if options.limit is None else limited(source, options.limit)
    boxes, box_format = (options.boxes, options.box_format) if options.boxes else source.boxes or ("", "")
    if boxes and box_format and (options.boxes or boxes.partition(".")[0] in (options.columns or fields)):
        source = with_boxes(source, boxes, box_format, options.classes)
    source = _check_boxes(source)
    source = source if options.classes is None else with_classes(source, options.classes)
    lists: dict[str, list[str]] = {}
    for field in source.all_fields():
        if (
            field.classes
            and lists.setdefault(field.name, classes := list(map(nfc, field.classes))) != classes
        ):
            raise SourceError(
                f"the splits of {source.name} have different classes in column {field.name!r}, so one number would "
                "mean two things. Give one list for all with classes= (--classes)."
            )
    return source


def _check_boxes(source: Source) -> Source:
    """Refuses relative boxes without their image column, and warns of a COCO file that was read as a table."""
    for split in source.splits.values():
        names = {field.name for field in split.fields}
        for mark in filter(None, (field.objects for field in split.fields)):
            if mark.is_relative and mark.image not in names:
                raise UsageError(
                    f"the boxes are fractions of their image's size, so columns= must keep {mark.image!r}"
                )
        if split.rows == 1 and names >= {"images", "annotations", "categories"}:
            warning = (
                f"{source.name} looks like a COCO file, and was read as one row. Give its images as the source, and "
                "it as annotations= (--annotations)"
            )
            source = source.reporting(warnings=[warning])
    return source


def _find_split(name: str, source: Source) -> str:
    if (split := match_split(name, map(str, source.splits))) is None:
        advice = partial_split_advice(name, source.splits)
        raise UsageError(f"{source.name} has no split {name!r}; it has {listing(source.splits)}{advice}")
    return split


def _unlabelled_splits(source: Source, options: Options) -> dict[str | None, str]:
    """A warning for each split that lacks labels that another has."""
    columns = {name: wanted_fields(split.fields, options.columns) for name, split in source.splits.items()}
    owned = [(field, split) for split, fields in reversed(columns.items()) for field in fields]
    labels = {field.name: split for field, split in owned if field.classes or field.objects or field.mask}
    labels |= {field.name: split for field, split in owned if field.name.lower() in LABEL_NAMES}
    # Labels may have any name. If one split has nothing but images, any other column counts as one.
    if not labels and any(all(field.kind == "image" for field in fields) for fields in columns.values()):
        labels = {field.name: split for field, split in owned}
    return {
        split: f"split {split!r} lacks {listing(lacking)}, which {labels[lacking[0]]!r} has. If its labels lie "
        f"elsewhere, give them with {'annotations=' if options.annotations else 'metadata= or layout='}; if it has "
        "none, split= converts the others alone"
        for split, fields in columns.items()
        if (lacking := [name for name in labels if all(field.name != name for field in fields)])
    }


def is_only_paths(given: object) -> bool:
    """Whether a source is paths or a Hub id, and holds no data itself."""
    if isinstance(given, Mapping):
        return all(map(is_only_paths, given.values()))
    return all(map(_is_path, given if isinstance(given, list | tuple) else [given]))


def _is_path(value: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(value, str | os.PathLike)


def as_paths(given: object) -> list[str] | None:
    """Expands `given` to a list of paths or URLs. Returns None if it is anything else, such as a Hub id."""
    names = given if isinstance(given, list | tuple) else [given]
    if not names or not all(map(_is_path, names)) or (len(names) == 1 and hub.repo_id(names[0])):
        return None
    return [path for name in filter(_is_path, names) for path in expand(os.fspath(name))]


def holds_splits(given: object) -> bool:
    """Whether `given` maps split names to sources, as opposed to column names to values."""
    if not isinstance(given, Mapping) or not given:
        return False

    def is_source(value: object) -> bool:
        is_dataset = any(
            kind.__name__ in ("Dataset", "IterableDataset", "Store") for kind in type(value).__mro__
        )
        return (is_dataset and not is_lazy_array(value)) or _is_path(value) or isinstance(value, Mapping)

    return all(map(is_source, given.values())) or all(name in SPLIT_WORDS for name in given)


def _read(given: object, options: Options) -> Source:
    given = as_mapping(given)
    if (paths := as_paths(given)) is not None:
        if len(paths) > 1 and any(map(is_folder, paths)):
            if together := _as_one_tree([(None, path) for path in paths], options):
                return together
            folders = {path.rstrip("/") for path in paths if is_folder(path)}
            copies = [path for path in filter(is_archive_name, paths) if _ENDING.sub("", path) in folders]
            advice = "and the folder of its name both became rows. If their images are the same, give one"
            joined = combine([(None, _read(path, options)) for path in paths], options)
            return joined.reporting(warnings=[f"{path} {advice}" for path in copies])
        if len(paths) == 1 and is_store_at(paths[0], options.credentials()):
            if options.annotations:
                raise UsageError(f"annotations= goes with image files, and {paths[0]} is a store")
            return stores.read_path(paths[0], options)
        return read_paths(paths, options)
    if repo := hub.repo_id(given):
        return hub.choose(repo, options).read(options)
    if holds_splits(given):
        if together := _as_one_tree([(str(name), value) for name, value in given.items()], options):
            return together
        wanted = options.split and match_split(options.split, map(str, given))
        inner = replace(options, split=None)
        members = [(str(name), value) for name, value in given.items() if wanted in (None, str(name))]
        return combine([(name, _one_split(_read(value, inner), name)) for name, value in members], options)
    if isinstance(given, list | tuple) and given and all(map(stores.accepts, given)):
        return combine([(None, stores.read(store, replace(options, split=None))) for store in given], options)
    for reader in OBJECT_READERS:
        if reader.accepts(given):
            return reader.read(given, options)
    remedy = ". Call it first" if callable(given) else ""
    raise SourceError(
        f"can't convert {given!r:.80}, of type {type(given).__name__}: it is not a dataset{remedy}"
    )


def _as_one_tree(members: list[tuple[str | None, object]], options: Options) -> Source | None:
    """Reads several folders or archives with one list of classes. None if they are anything else."""
    groups = [(split, as_paths(value) or []) for split, value in members]
    can_join = all(paths and not is_store_at(paths[0], options.credentials()) for _, paths in groups)
    return read_trees_together(groups, options) if can_join else None


def _one_split(source: Source, name: str) -> Source:
    """Where the value for split `name` has several splits of its own, keeps the one of that name."""
    if len(source.splits) > 1:
        if (match := match_split(name, map(str, source.splits))) is None:
            raise UsageError(f"{source.name}, given as split {name!r}, has its own: {listing(source.splits)}")
        return replace(source, splits={match: source.splits[match]})
    return source
