"""Reports the files of a tree that are in no row. Those that may be images or labels get a warning."""

import posixpath
import re
from collections import defaultdict
from itertools import chain

from fastimg.decoding import other_formats
from fastimg.options import Options
from fastimg.sources.file_types import TABLE_EXTENSIONS, extension, is_archive_name, is_documentation, stem_of
from fastimg.sources.splits import SPLIT_WORDS, split_in_name
from fastimg.sources.trees.annotation_files import unrequested_annotations
from fastimg.sources.trees.containers import Member, is_image, members_in
from fastimg.sources.trees.layout_patterns import suggested_layout
from fastimg.sources.trees.tree import SplitTable, Tree
from fastimg.system.units import counted, listing, some

_DATA_EXTENSIONS = frozenset(
    {*TABLE_EXTENSIONS, "json", "xml", "mat", "npy", "npz", "xls", "xlsx", "pkl", "h5"}
)
_LABELS = re.compile(
    r"label|annot|truth|target|attr|caption|class|(?<![a-z])gt(?![a-z])|\.(csv|tsv|mat|xlsx?)$"
)
_SPLITS = re.compile(r"split|partition|fold(?!er)|setid")
_WARNINGS = {
    "orphan": "left out {} with no image to go with: {}",
    "picture": "left out {} in a format that isn't read: {}",
    "archive": "left out {} that may hold more images: {}. Unpack those, or give them as the source",
    "sidecar": "did not use {} named like the images, which may hold their labels: {}. To keep them, give ",
    "labels": "did not use {} that may hold labels or splits: {}. metadata= (--metadata) joins a table with a "
    "column of the images' names",
}


def report_unused_files(
    unused: list[Member],
    tree: Tree,
    tables: dict[str | None, SplitTable],
    options: Options,
    labels_are_given: bool,
) -> None:
    """Adds notes and warnings to the tree. If the caller gave labels, other files of labels get only a note."""
    samples = tree.samples
    if not (options.annotations or options.boxes):
        sidecars = [samples.columns.get(name, ()) for name in ("json", "xml", "txt") if not options.layout]
        with_boxes, warnings = unrequested_annotations([*unused, *members_in(chain(*sidecars))], tree.photos)
        tree.warnings += warnings
        unused = [member for member in unused if member not in with_boxes]
        labels_are_given |= bool(warnings)  # class lists and the like go with those
    if not unused:
        return
    folders = {piece for folder in {photo.folder for photo in tree.photos} for piece in folder.split("/")}
    suffixes = {extension(name) or name for name in samples.columns if name not in samples.images}
    rows = list(zip(samples.names, tree.photos, strict=True))
    photo_of = {stem: photo for name, photo in rows for stem in (stem_of(name), posixpath.basename(name))}
    has_labels = all(len(table.fields) > 1 for table in tables.values())

    def kind_of(member: Member) -> str:
        name, suffix = member.name.lower(), extension(member.name)
        if is_documentation(name) and not is_image(member):
            return "other"
        if is_image(member) or (
            suffix in suffixes and not (_LABELS.search(name) or split_in_name(stem_of(name)))
        ):
            return "orphan"
        if (other := other_formats.by_name(name)) and other.is_picture:
            return "picture"
        if is_archive_name(name) and posixpath.basename(member.name).partition(".")[0] not in folders:
            return "archive"
        is_held_out = suffix == "txt" and SPLIT_WORDS.get(stem_of(name), "train") != "train"
        if is_held_out and None in tables and options.metadata is None:
            return "labels"
        if suffix not in _DATA_EXTENSIONS or labels_are_given:
            return "other"
        if stem_of(member.name) in photo_of:
            return "sidecar"
        names_split = bool(_SPLITS.search(name) or split_in_name(stem_of(name)))
        may_label = not has_labels and "submission" not in name and (names_split or _LABELS.search(name))
        return "labels" if may_label or (names_split and None in tables) else "other"

    groups = defaultdict(list)
    for member in unused:
        groups[kind_of(member)].append(member)
    if others := groups.pop("other", None):
        tree.notes.append(f"did not use {some(others, 'other file')}")
    for kind, files in groups.items():
        advice = "" if kind == "orphan" else other_formats.explanation([file.name for file in files])
        if kind == "sidecar":
            pair = photo_of[stem_of(files[0].name)], files[0]
            label = tree.role_of(pair[0]).label
            advice = suggested_layout(pair, tree.photos, extension(files[0].name), label)
        tree.warnings.append(_WARNINGS[kind].format(counted(len(files), "file"), listing(files, 3)) + advice)
