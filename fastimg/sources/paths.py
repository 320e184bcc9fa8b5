"""From paths to a source: finds the data files, and picks their reader by content."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Protocol

from fastimg.decoding import other_formats
from fastimg.errors import SourceError, UsageError
from fastimg.network.filesystems import is_url
from fastimg.options import MODES, Options
from fastimg.sources import idx, numpy_files
from fastimg.sources.annotations.formats import is_named_like_coco
from fastimg.sources.annotations.yolo import is_yaml
from fastimg.sources.combining import relabelled, with_modes
from fastimg.sources.file_types import is_archive_name, is_image_file, looks_like_image
from fastimg.sources.files import (
    STANDALONE_YAML,
    File,
    FileSet,
    NoDataset,
    file_at,
    is_folder,
    names_below_top,
    read_file,
    require,
    walk,
)
from fastimg.sources.huggingface.card import (
    Card,
    ScriptOnly,
    choose_config,
    is_script_test,
    loading_script,
    parquet_copy,
    partial_warnings,
)
from fastimg.sources.identity import files_under, stamp_of
from fastimg.sources.remote import Unreachable
from fastimg.sources.rows import Source
from fastimg.sources.splits import SPLIT_WORDS, group_by_split, missing_shards, split_in_name
from fastimg.sources.tables import arrow, parquet
from fastimg.sources.tables import text as text_tables
from fastimg.sources.trees import reader as trees
from fastimg.sources.trees import tar_archive
from fastimg.sources.trees.annotation_files import may_annotate
from fastimg.sources.trees.metadata import is_metadata, is_table
from fastimg.sources.trees.unused import is_prose
from fastimg.system.units import listing, some

# ------------------------------------------------------------------------------------------------------------
# Which files of a folder or a Hub repository are its data, and in which splits.


class FileReader(Protocol):
    """What a module must have to read one kind of file."""

    def claims(self, name: str) -> bool:
        """Whether a file of this name, found in a folder, is likely to be data of its kind."""

    def accepts(self, head: bytes, name: str) -> bool:
        """Whether it reads a file that starts with these bytes."""

    def read(self, files: FileSet, options: Options) -> Source: ...


# In a mixed folder, the first whose files hold images wins.
FILE_READERS: tuple[FileReader, ...] = (parquet, arrow, idx, numpy_files, trees, text_tables)
_MAX_ILLUSTRATIONS = 20
_CHEAP_DOWNLOAD_BYTES = 1 << 20
_ANNOTATIONS = re.compile(r"annotations[^/]*\.(zip|tar|tgz)", re.IGNORECASE)


def choose_files(root: str, files: list[File], options: Options, *, is_repo: bool = False) -> FileSet:
    """Picks the data files and their splits. Reads little but the card, so the rest needn't be downloaded."""
    if copy := parquet_copy(root, files, options.config, options.revision):
        return copy
    card, config, script = Card(files), options.config, loading_script(root, files, is_repo)
    files = [file for file in files if file.name != STANDALONE_YAML and not is_script_test(file.name)]
    if script and not _has_own_data(files):
        raise ScriptOnly(
            f"{root} has the loading script {script}, and no data of its own. Scripts are never run."
        )
    if entry := card.config(config, root):
        chosen, config = card.files_of(entry, files, root), entry["config_name"]
        data = _data_files(root, chosen.all(), options)
        if not are_images(kept := set(data)):
            for split, listed in chosen.splits.items():
                chosen.splits[split] = [file for file in listed if file in kept]
        chosen.stated_features = card.features_in(entry)
    elif are_images(data := _data_files(root, files, options)):
        chosen = FileSet(root, {None: [file for file in files if file.name != "README.md"]})
    else:
        config_files, warnings = _in_config_folder(root, data, config, is_repo)
        keep_strays = bool(options.layout or options.annotations)
        chosen = group_by_split(root, config_files, keep_strays=keep_strays, as_hub=is_repo)
        chosen.warnings += warnings
        annotations = [file for file in config_files if _ANNOTATIONS.search(file.name)]
        if unread := [file.name for file in annotations if file not in chosen.all()]:
            advice = "annotations= (--annotations) names files in it"
            chosen.warnings.append(f"{listing(unread, 3)} may hold boxes. {advice}")
        _report_other_files(chosen, files, data, options)
    chosen.has_loose_images = are_images(data)
    if any(is_archive_name(file.name) for file in data):
        chosen.tables = [file for file in files if _may_label_archives(file.name, options)]
    chosen.features = card.features(config)
    chosen.warnings += filter(None, [missing_shards(chosen.all())])
    if script:
        chosen.warnings.append(
            f"the loading script {script} was not run, so the rows and labels come from the files beside it, and may "
            "differ from the script's"
        )
    return chosen


def _has_own_data(files: list[File]) -> bool:
    """Whether a repository with a script has data too. A few pictures and text tables don't count."""
    others = [file.name for file in files if not is_image_file(file.name)]
    return len(files) - len(others) > _MAX_ILLUSTRATIONS or any(
        reader.claims(name) for name in others for reader in FILE_READERS if reader is not text_tables
    )


def is_claimed(name: str) -> bool:
    return any(reader.claims(name) for reader in FILE_READERS)


def are_images(files: Iterable[File]) -> bool:
    return all(is_image_file(file.name) for file in files)


def _data_files(root: str, files: list[File], options: Options) -> list[File]:
    """The files of the one kind that holds the dataset: tables, archives or loose images."""
    images = [file for file in files if is_image_file(file.name)]
    if len(images) == len(files) > 0:
        return images
    others = [file for file in files if not is_image_file(file.name) and not is_metadata(file.name)]
    archives = [file for file in others if is_archive_name(file.name)]
    is_labelled = options.metadata is not None or any(is_metadata(file.name) for file in files)
    is_tree = options.layout or (options.annotations and (images or archives))
    for reader in [trees] if is_tree else FILE_READERS:
        if not (claimed := [file for file in others if reader.claims(file.name)]):
            continue
        may_be_index = reader in (parquet, arrow) and (archives or images)
        if may_be_index and _is_index(reader, claimed, archives, images, options):
            continue
        # A few pictures beside data files illustrate a README. Many are the data, and the rest describes them.
        image_bytes, other_bytes = (sum(file.size for file in group) for group in (images, claimed))
        if len(images) > _MAX_ILLUSTRATIONS:
            are_data = 2 * image_bytes > other_bytes or reader is text_tables
        else:
            are_data = reader is text_tables and image_bytes >= other_bytes
        return images if images and (are_data or (is_labelled and reader is not trees)) else claimed
    if images:
        return images
    if options.layout and (tables := [file for file in others if is_claimed(file.name)]):
        return tables
    names = [file.name for file in files]
    holds = listing(names) + other_formats.explanation(names)
    raise NoDataset(f"{root} is not a dataset: it has no images or data files. It holds {holds}")


def _is_index(
    reader: FileReader, tables: list[File], archives: list[File], images: list[File], options: Options
) -> bool:
    """Whether tables only describe the archives or images beside them."""
    table = min(tables, key=lambda file: file.size)
    described_bytes = sum(file.size for file in archives + images)
    if is_url(table.path) and table.size > max(_CHEAP_DOWNLOAD_BYTES, described_bytes):
        return False
    try:
        source = reader.read(FileSet("", {None: [table]}), options)
    except Unreachable:
        raise
    except SourceError:
        return False
    has_no_pixels = all(field.kind == "value" and not field.feature for field in source.splits[None].fields)
    # The reader warns if a column holds names of images.
    return has_no_pixels and (bool(archives) or bool(source.warnings))


def _may_label_archives(name: str, options: Options) -> bool:
    return is_table(name) or is_named_like_coco(name) or (bool(options.annotations) and may_annotate(name))


def _report_other_files(chosen: FileSet, files: list[File], data: list[File], options: Options) -> None:
    """Adds a warning or a note for the files left out. Tables beside archives are reported by their reader."""
    used = set(data)
    rest = [file.name for file in files if file not in used and not is_prose(file.name)]
    if any(is_archive_name(file.name) for file in data):
        rest = [name for name in rest if not _may_label_archives(name, options)]
    has_many_images = sum(map(is_image_file, rest)) > _MAX_ILLUSTRATIONS
    if left_out := [name for name in rest if (has_many_images if is_image_file(name) else is_claimed(name))]:
        chosen.warnings.append(
            f"read {listing((file.name for file in data), 2)}, and left out "
            f"{some(left_out, 'file', 'of another kind')}. To read those, give their paths as the source"
        )
    if rest := sorted(set(rest) - set(left_out)):
        chosen.notes.append(f"did not use {some(rest, 'other file')}")


def _in_config_folder(
    root: str, files: list[File], config: str | None, is_repo: bool
) -> tuple[list[File], list[str]]:
    """The files of `config`, and warnings. With no card, each top folder that holds splits is a config."""
    folders: dict[str, list[File]] = {}
    for file in files:
        top, _, rest = file.name.partition("/")
        if rest and not split_in_name(top) and any(map(split_in_name, rest.split("/"))):
            folders.setdefault(top, []).append(file)
    if config == "default" and config not in folders:
        config = None
    if config is not None or (len(folders) > 1 and not is_repo):
        return folders[choose_config(root, folders or ["default"], config, defaults=())], []
    joined = f"joined the folders {listing(folders)}, as `datasets` does. config= takes one of them alone"
    return files, [joined] if len(folders) > 1 else []


# ------------------------------------------------------------------------------------------------------------
# From paths to a source: finds the data files, and picks their reader by content.


_HEAD_BYTES = 1 << 14


def read_paths(paths: Sequence[str], options: Options) -> Source:
    if len(paths) == 1 and is_yaml(paths[0]) and os.path.isfile(paths[0]):  # YOLO's way to name a dataset
        return read_paths([os.path.dirname(paths[0])], replace(options, annotations=((None, paths[0]),)))
    source = read_files(*_choose(paths, options))
    has_images = any(field.kind != "value" for field in source.all_fields())
    if options.boxes and not has_images and all(is_table(path) and os.path.isfile(path) for path in paths):
        # Tables of boxes that have only their images' names are about the folder that they are in.
        folder = os.path.commonpath(list(map(os.path.dirname, paths)))
        return read_paths([folder], replace(options, annotations=tuple((None, path) for path in paths)))
    return _watching(source, paths)


def read_trees_together(groups: list[tuple[str | None, list[str]]], options: Options) -> Source | None:
    """Image folders, or archives, as one tree, so that all get one list of classes. None for other files.

    Each group is a split's name, or None if the caller gave none, and its paths.
    """
    name = ", ".join(paths[0] for _, paths in groups)
    whole = FileSet(name, {}, is_named_by_caller=groups[0][0] is not None)
    kinds = set()
    for split, paths in groups:
        if len(paths) > 1 and any(map(is_folder, paths)):
            return None
        files = _choose(paths, options)[0]
        group_files, are_loose = files.all(), files.has_loose_images
        kinds.add(are_loose)
        if len(kinds) > 1 or not (are_loose or all(_reader_of(file) is trees for file in group_files)):
            return None
        folder = os.path.basename(paths[0].rstrip("/"))
        if split is None and are_loose and folder.lower() in SPLIT_WORDS:
            split = folder.lower()
        elif split is None and are_loose and not any("/" in file.name for file in group_files):
            group_files = [replace(file, name=f"{folder}/{file.name}") for file in group_files]
        is_stated = options.layout or options.annotations
        if not is_stated and any(is_table(file.name) for file in (*group_files, *files.tables)):
            return None  # names in lists are relative to their own root
        whole.splits.setdefault(split, []).extend(group_files)
        whole.has_loose_images = are_loose
        whole.notes += files.notes
        whole.warnings += files.warnings
    return _watching(read_files(whole, options), [path for _, paths in groups for path in paths])


def _choose(paths: Sequence[str], options: Options) -> tuple[FileSet, Options]:
    for path in paths:
        require(path)
    if len(paths) > 1 or not is_folder(paths[0]):
        return _named_files(paths, options)
    files = walk(paths[0])
    return arrow.saved_dataset(paths[0], files) or choose_files(paths[0], files, options), options


def _watching(source: Source, paths: Sequence[str]) -> Source:
    """Makes the source's identity follow the files under `paths`, so that a cache notices changes."""
    watched = [*paths, *source.paths]
    identity = source.identity if source.links_files else lambda: stamp_of(files_under(watched))
    return replace(source, paths=watched, is_only_files=True, identity=identity)


def read_files(files: FileSet, options: Options) -> Source:
    if not files.all():
        raise SourceError(f"{files.name} has no data files")
    readers = {} if files.has_loose_images else {_reader_of(file): file.path for file in files.all()}
    if len(readers) > 1:
        examples = listing(readers.values())
        raise SourceError(f"these files are of different kinds, and can't be converted together: {examples}")
    reader = next(iter(readers), trees)
    if (options.metadata is not None or options.layout) and reader is not trees:
        option = "layout" if options.layout else "metadata"
        raise UsageError(f"{option}= selects and labels image files, and {files.name} is a table")
    if options.annotations and reader is not trees:
        advice = "boxes= marks its boxes"
        raise UsageError(f"annotations= goes with image files, and {files.name} is a table. {advice}")
    source = _as_the_card_says(reader.read(files, options), files)
    return source.reporting(files.notes, [*files.warnings, *partial_warnings(files.all())])


def _as_the_card_says(source: Source, files: FileSet) -> Source:
    """Applies the card's image modes and class names, where the reader hasn't done so."""
    fields = source.all_fields()
    for name, feature in {**files.features, **files.stated_features}.items():
        if (field := next((field for field in fields if field.name == name), None)) is None:
            continue
        if field.kind == "image" and feature.get("mode") in MODES:
            source = with_modes(source, {name: feature["mode"]})
        elif field.kind == "value" and (names := tuple(feature.get("names", ()))) and field.classes != names:
            # `datasets` numbers class folders in the order of their names, whatever `dataset_info` says.
            is_numbered = field.classes is not None and name not in files.stated_features
            source = source if is_numbered else relabelled(source, name, names, "the card's classes")
    return source


def _named_files(paths: Sequence[str], options: Options) -> tuple[FileSet, Options]:
    """For files that the caller listed. A single table among images or archives becomes `metadata=`."""
    name = paths[0] if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1:,} more"
    files = list(map(file_at, paths, names_below_top(paths)))
    tables = [file for file in files if is_table(file.name)]
    if len(tables) == 1 and options.metadata is None and any(trees.claims(file.name) for file in files):
        files.remove(tables[0])
        options = replace(options, metadata=tables[0].path)
    if are_images(files) and looks_like_image(read_file(files[0].path, 64)):
        return FileSet(name, {None: files}, has_loose_images=True, keep_order=True), options
    keep_strays = bool(options.layout or options.annotations)
    named = group_by_split(name, files, named_by_user=True, keep_strays=keep_strays)
    return replace(named, look_beside=True), options


def _reader_of(file: File) -> FileReader:
    head = read_file(file.path, _HEAD_BYTES)
    other = other_formats.by_name(file.name) or other_formats.by_content(head)
    if (cause := other_formats.not_data(head)) is None and other is not None and not _is_misnamed(head):
        cause = f"it is {other}"
    elif cause is None:
        for reader in FILE_READERS:
            if reader.accepts(head, file.name):
                return reader
        cause = f"it is in no format that fastimg reads, and starts with {head[:16]!r}"
    raise SourceError(f"{file.path} is not a dataset: {cause}")


def _is_misnamed(head: bytes) -> bool:
    """Whether the content is a dataset's, whatever the name says.

    Zips and text don't count, as checkpoints, spreadsheets and SVGs are those too.
    """
    return any(
        reader.accepts(head, "") for reader in (parquet, arrow, idx, numpy_files)
    ) or tar_archive.accepts(head)
