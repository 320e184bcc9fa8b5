"""Accounts for the files of a tree that are in no row. Those that may be images or labels get a warning."""

import posixpath
import re
from collections.abc import Collection

from fastimg.decoding import other_formats
from fastimg.sources.signatures import TABLE_EXTENSIONS, extension, is_archive_name, stem_of
from fastimg.sources.splits import split_in_name
from fastimg.sources.trees.description import Tree
from fastimg.sources.trees.members import Member
from fastimg.sources.trees.patterns import suggested_layout
from fastimg.sources.trees.samples import is_image
from fastimg.sources.trees.table import Table
from fastimg.units import counted, listing

_PROSE = ("readme", "license", "licence", "notice", "citation", "changelog", "copying")
_DATA_EXTENSIONS = frozenset(
    {*TABLE_EXTENSIONS, "json", "xml", "mat", "npy", "npz", "xls", "xlsx", "pkl", "h5"}
)
_LABELS = re.compile(
    r"label|annot|truth|target|attr|caption|class|(?<![a-z])gt(?![a-z])|\.(csv|tsv|mat|xlsx?)$"
)
_SPLITS = re.compile(r"split|partition|fold(?!er)|setid")


def is_prose(name: str) -> bool:
    return posixpath.basename(name).lower().startswith(_PROSE)


def account_for(
    unused: list[Member], tree: Tree, tables: dict[str | None, Table], *, is_stated: bool
) -> tuple[list[str], list[str]]:
    """Notes and warnings about unused files. With `is_stated` the caller gave the labels, so others get only a note."""
    if not unused:
        return [], []
    samples, folders = (
        tree.samples,
        {piece for folder in {lead.folder_path for lead in tree.leads} for piece in folder.split("/")},
    )
    suffixes = {extension(name) or name for name in samples.columns if name not in samples.images}
    stems = {stem_of(name) for name in samples.names} | {posixpath.basename(name) for name in samples.names}
    has_labels = all(len(table.fields) > 1 for table in tables.values())
    groups: dict[str, list[Member]] = {}
    for member in unused:
        kind = _kind(member, suffixes, stems, has_labels, None not in tables, is_stated)
        is_unpacked = kind == "archive" and posixpath.basename(member.name).partition(".")[0] in folders
        groups.setdefault("other" if is_unpacked else kind, []).append(member)
    messages = {
        "orphan": "left out {} with no image to go with: {}",
        "picture": "left out {} in a format that isn't read: {}",
        "archive": "left out {} that may hold more images: {}. Unpack those, or give them as the source",
        "sidecar": "did not use {} named like the images, which may hold their labels: {}. To keep them, give ",
        "labels": "did not use {} that may hold labels or splits: {}. metadata= (--metadata) joins a table with a "
        "column of the images' names",
        "other": "did not use {}: {}",
    }
    said = {}
    for kind, files in groups.items():
        names = [file.name for file in files]
        said[kind] = messages[kind].format(
            counted(len(names), "other file" if kind == "other" else "file"), listing(names, 3)
        )
        if kind == "sidecar":
            photo = next(
                (
                    lead
                    for lead in tree.leads
                    if stem_of(lead.name) in (stem_of(names[0]), stem_of(stem_of(names[0])))
                ),
                tree.leads[0],
            )
            said[kind] += suggested_layout(
                photo.name, names[0], extension(names[0]), tree.meaning_of(photo).label
            )
        elif kind not in ("orphan", "other"):
            said[kind] += other_formats.explanation(names)
    return [said.pop("other")] if "other" in said else [], list(said.values())


def _kind(
    member: Member,
    suffixes: Collection[str],
    stems: Collection[str],
    has_labels: bool,
    has_splits: bool,
    is_stated: bool,
) -> str:
    name, suffix = member.name.lower(), extension(member.name)
    if is_prose(name) and not is_image(member):
        return "other"
    if is_image(member) or (
        suffix in suffixes and not (_LABELS.search(name) or split_in_name(stem_of(name)))
    ):
        return "orphan"
    if (other := other_formats.by_name(name)) and other.is_picture:
        return "picture"
    if is_archive_name(name):
        return "archive"
    if suffix not in _DATA_EXTENSIONS or is_stated:
        return "other"
    if stem_of(member.name) in stems:
        return "sidecar"
    names_split = bool(_SPLITS.search(name) or split_in_name(stem_of(name)))
    may_label = not has_labels and "submission" not in name and (names_split or _LABELS.search(name))
    return "labels" if may_label or (names_split and not has_splits) else "other"
