"""Decides which files of a folder or a Hub repository are its data, and which split each belongs to."""

import re
from collections.abc import Iterable
from typing import Protocol

from fastimg.decoding import other_formats
from fastimg.errors import SourceError
from fastimg.network.filesystems import is_url
from fastimg.options import Options
from fastimg.sources import idx, numpy_files
from fastimg.sources.annotations.formats import is_named_like_coco
from fastimg.sources.file_types import is_archive_name, is_documentation, is_image_file, is_metadata, is_table
from fastimg.sources.files import STANDALONE_YAML, File, FileSet, NoDataset
from fastimg.sources.huggingface.card import (
    Card,
    ScriptOnly,
    choose_config,
    is_script_test,
    loading_script,
    parquet_copy,
)
from fastimg.sources.remote import Unreachable
from fastimg.sources.rows import Source
from fastimg.sources.splits import group_by_split, missing_shards, split_in_name
from fastimg.sources.tables import arrow, parquet
from fastimg.sources.tables import text as text_tables
from fastimg.sources.trees import reader as trees
from fastimg.sources.trees.annotation_files import may_annotate
from fastimg.system.units import listing, some


class FileReader(Protocol):
    """What a module must define to read one kind of file."""

    def claims(self, name: str) -> bool:
        """Whether a file of this name, found in a folder, is likely to be data in this format."""

    def accepts(self, head: bytes, name: str) -> bool:
        """Whether a file that starts with these bytes is in this format."""

    def read(self, files: FileSet, options: Options) -> Source: ...


# In a folder with several formats, the first reader whose files hold images is used.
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
        chosen.config_features = card.features_in(entry)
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
    """Whether the tables only list or label the archives or images beside them, and hold no images."""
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
    rest = [file.name for file in files if file not in used and not is_documentation(file.name)]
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
