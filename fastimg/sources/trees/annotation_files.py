"""Finds the files that `annotations=` names, pairs them with images, and warns of annotations left unread."""

import fnmatch
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

from fastimg.errors import SourceError
from fastimg.network.filesystems import is_url
from fastimg.options import Options
from fastimg.sources.annotations import formats, yolo
from fastimg.sources.file_types import extension, is_image_file, stem_of
from fastimg.sources.files import exists, expand, file_at, is_folder, names_below_top, read_file, walk
from fastimg.sources.splits import split_in_name, split_of
from fastimg.sources.text import common_prefix, nfc
from fastimg.sources.trees.containers import LooseFiles, Member, contents_of, lines_of, read_together
from fastimg.sources.trees.folder_roles import IMAGE_FOLDERS
from fastimg.system.units import listing, some

_MAX_PROBED_BYTES = 16 << 20
_PROBED_FILES, _PROBED_FOLDERS = 8, 16
_GENERIC_FOLDERS = IMAGE_FOLDERS | {"labels", "label", "annotations", "annotation", "xmls", "xml"}
_DEPTHS = (1000, 2, 1, 0)
"""How many parent folders of a file must match its image's, from the strictest match to the loosest."""


def on_disk(name: str) -> str:
    """The absolute path or URL for a name that the caller gave."""
    return name if is_url(name) else os.path.abspath(os.path.expanduser(name))


def may_annotate(name: str) -> bool:
    return extension(name) in ("json", "xml", "txt") or yolo.is_settings_file(name)


class AnnotationFiles:
    """Looks up annotation files and tables by name, first on disk and then inside the source."""

    def __init__(self, members: list[Member], options: Options) -> None:
        self.watched: list[str] = []
        """The paths on disk that were looked at. A cache must notice if one changes or appears."""
        self.used: set[Member | None] = set()
        self._options = options
        self._known = {member.path: member for member in members if not is_image_file(member.name)}
        self._outside = LooseFiles("", options.max_metadata_bytes)

    def named(self, name: str) -> list[Member]:
        """The files that a name, a folder or a glob stands for."""
        self.watched.append(path := on_disk(name))
        if exists(path):
            return self._on_disk(path)
        pattern = posixpath.normpath(name.replace("\\", "/"))
        if members := _matching(pattern, self._known.values()):
            return [member for member in members if member.name == pattern] or members
        if (paths := expand(name)) == [path]:
            raise SourceError(f"{name} does not exist, on disk or in the source")
        if not is_url(path):  # a new file that matches the pattern would change the result
            self.watched.append(os.path.dirname(re.split(r"[*?\[{]", path)[0]))
        return [member for match in paths for member in self._on_disk(match)]

    def at(self, path: str) -> Member | None:
        """The file at a full path, in the source or beside it."""
        if path not in self._known:
            self.watched.append(path)
            return self._on_disk(path)[0] if exists(path) and not is_folder(path) else None
        return self._known[path]

    def in_folder(self, folder: str, *, look_outside: bool = False) -> list[Member]:
        if folder in self._by_folder or not look_outside or is_url(folder):
            return self._by_folder.get(folder, [])
        self.watched.append(folder)
        files = self._on_disk(folder) if is_folder(folder) else []
        return [file for file in files if file.folder_path == folder]

    def beside(self, file: Member) -> list[Member]:
        """Every file in this file's folder, at any depth."""
        folder = file.folder_path
        if file.container is self._outside:
            return self._on_disk(folder)
        return [member for path, member in self._known.items() if path.startswith(f"{folder}/")]

    def contents(self, members: Iterable[Member | None]) -> Iterator[tuple[str, bytes]]:
        self.used.update(members := list(members))
        return contents_of(members, self._options.max_metadata_bytes)

    def lines(self, file: Member) -> list[str]:
        self.used.add(file)
        return lines_of(file, self._options)

    @cached_property
    def _by_folder(self) -> dict[str, list[Member]]:
        files = defaultdict(list)
        for member in self._known.values():
            files[member.folder_path].append(member)
        return files

    def _on_disk(self, path: str) -> list[Member]:
        self.watched.append(path)
        files = walk(path) if is_folder(path) else [file_at(path)]
        for file in (files := [file for file in files if not is_image_file(file.name)]):
            member = Member(posixpath.basename(file.name), file.size, self._outside, file.path)
            self._known.setdefault(file.path, member)
        return [self._known[file.path] for file in files]


def _matching(pattern: str, files: Iterable[Member]) -> list[Member]:
    """The files whose path, or one of whose parent folders, ends with the glob `pattern`."""
    regex = re.compile("|".join(map(fnmatch.translate, (f"*/{pattern}", f"*/{pattern}/*"))))
    return [file for file in files if regex.match(f"/{file.name}")]


def pair_with_images(files: list[Member], images: list[Member]) -> dict[Member, Member]:
    """Maps each image to the file with the same stem, if any. Where stems repeat, the folders decide."""
    members = [*files, *images] if files else []
    places: dict[str, tuple[tuple[str, ...], str | None]] = {}
    keys = {}
    for member, path in zip(members, names_below_top([member.path for member in members]), strict=True):
        if (folder := path.rpartition("/")[0]) not in places:
            pieces = tuple(
                piece for piece in folder.split("/") if piece and piece.lower() not in _GENERIC_FOLDERS
            )
            places[folder] = pieces[::-1], next(filter(None, map(split_in_name, reversed(pieces))), None)
        stem = stem_of(member.name)
        keys[member] = nfc(stem_of(stem) if is_image_file(stem) else stem), *places[folder]

    file_of: dict[Member, Member] = {}
    for depth in _DEPTHS:
        candidates: dict[tuple[str, tuple[str, ...]], list[Member]] = {}
        for image in (image for image in images if files and image not in file_of):
            candidates.setdefault((keys[image][0], keys[image][1][:depth]), []).append(image)
        rest = []
        for file in files:
            stem, folders, split = keys[file]
            fits = candidates.get((stem, folders[:depth]), [])
            fits = [image for image in fits if split is None or keys[image][2] in (None, split)]
            if not fits:
                rest.append(file)
            elif len(fits) > 1:
                raise SourceError(
                    f"{file.full_name} fits several images: {listing(fits, 4)}. "
                    "Convert only the folder of the images that it is about."
                )
            elif (other := file_of.setdefault(fits[0], file)) is not file:
                raise SourceError(
                    f"{other.full_name} and {file.full_name} both fit the image {fits[0].name!r}. "
                    "Give annotations= (--annotations) the folder of only one."
                )
        files = rest
    return file_of


def refuse_other_formats(files: list[Member]) -> None:
    """Raises for a known but unsupported format. COCO captions and panoptic files are refused when parsed."""
    for file, kind in _detect_formats(files, _PROBED_FILES).items():
        if kind in formats.UNSUPPORTED and not kind.startswith("COCO"):
            raise SourceError(f"{file.full_name} {formats.unsupported_message(kind)}")


def unrequested_annotations(files: list[Member], images: list[Member]) -> tuple[set[Member], list[str]]:
    """Finds annotation files in a source with no `annotations=`. Returns them, and a warning for each format."""
    stems = {stem_of(image.name) for image in images} if files else set()
    beside = [file for file in files if stem_of(file.name) in stems]
    kinds: dict[str, list[Member]] = {}
    for suffix in ("json", "xml", "txt"):
        same_kind = [file for file in beside if extension(file.name) == suffix]
        for file, kind in _detect_formats(same_kind, _PROBED_FILES).items():
            if kind != "COCO" and kind not in kinds:
                kinds[kind] = list(dict.fromkeys([file, *same_kind]))
    others = [file for file in files if stem_of(file.name) not in stems and extension(file.name) != "txt"]
    for file, kind in _detect_formats(others, 4 * _PROBED_FILES).items():
        if kind not in formats.PER_IMAGE_FORMATS:
            kinds.setdefault(kind, []).append(file)
    readable, warnings = kinds.keys() - formats.UNSUPPORTED, []
    for kind, same_kind in kinds.items():
        if kind in readable:
            advice = f"To read them, give annotations={_option_for(kind, same_kind, files)} (--annotations)"
            warnings.append(f"took no boxes from {some(same_kind, f'{kind} file')}. {advice}")
        elif not readable:
            warnings.append(f"{same_kind[0].name!r} {formats.unsupported_message(kind)}")
    return {file for same_kind in kinds.values() for file in same_kind}, warnings


def _option_for(kind: str, files: list[Member], everything: list[Member]) -> str:
    """A value for `annotations=` that selects exactly these files: a name, a pattern, or else a list."""
    if kind == "COCO":  # one file for each split, as COCO also has keypoints for the same images
        files = [file for file in files if "instances" in posixpath.basename(file.name)] or files
        files = list({split_of(file.name): file for file in reversed(files)}.values())[::-1]
    names = [posixpath.basename(file.name) for file in files]
    folder, suffix = posixpath.commonpath([file.folder for file in files]), extension(names[0])
    patterns = [files[0].name, names[0], f"{common_prefix(names)}*.{suffix}"] * (kind == "COCO")
    patterns += [folder] * (kind != "COCO" and folder != "") + [posixpath.join(folder, f"*.{suffix}")]
    rivals = {suffix} if kind == "COCO" else {"xml", "txt"} - {suffix}
    others = [file for file in everything if extension(file.name) in rivals]
    for pattern in patterns:
        if set(_matching(pattern, [*others, *files])) == set(files):
            return f'"{pattern}"'
    return "[" + ", ".join(f'"{file.name}"' for file in files) + "]"


def _detect_formats(files: list[Member], most: int) -> dict[Member, str]:
    """The format of the first few files in each of a few folders. Files that are costly to read go by their name."""
    folders = defaultdict(list)
    for file in (file for file in files if may_annotate(file.name) and (file.size or is_url(file.path))):
        folders[file.folder].append(file)
    is_stream = any(file.container.is_stream for file in files[:1])
    kinds = {}
    for group in list(folders.values())[: 1 if is_stream else _PROBED_FOLDERS]:
        cheap = [file for file in group[:most] if file.size <= _MAX_PROBED_BYTES]
        whole = read_together(
            file for file in cheap if not (is_stream and formats.is_named_like_coco(file.name))
        )
        for file in group[:most]:
            is_loose = isinstance(file.place, str) and file not in whole
            content = read_file(file.path, formats.HEAD_BYTES) if is_loose else whole.get(file, b"")
            if isinstance(content, bytes) and (kind := formats.kind_of(file.name, content, file in whole)):
                kinds[file] = kind
    return kinds
