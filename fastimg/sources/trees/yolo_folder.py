"""A YOLO dataset as Ultralytics reads it: the files that name its classes, and the splits of its `data.yaml`."""

import os
import posixpath
from collections.abc import Iterator
from functools import cache, cached_property

from fastimg.options import Options
from fastimg.sources.annotations import yolo
from fastimg.sources.annotations.model import class_key
from fastimg.sources.files import exists
from fastimg.sources.signatures import extension, stem_of
from fastimg.sources.splits import split_in_name
from fastimg.sources.text import shared_start
from fastimg.sources.trees.annotation_files import AnnotationFiles
from fastimg.sources.trees.description import Selection, Tree
from fastimg.sources.trees.finder import Finder, Place
from fastimg.sources.trees.members import Member
from fastimg.units import listing, some

_USUAL_NAMES = ("data.yaml", "dataset.yaml", "data.yml", "classes.txt", "obj.names")
_LEVELS = 3  # from labels/train up to the folder with data.yaml


class YoloFolder:
    def __init__(self, files: AnnotationFiles, tree: Tree, finder: Finder, options: Options) -> None:
        self._files, self._tree, self._finder, self._options = files, tree, finder, options
        self._read, self._in_folder = cache(self._settings_in), cache(self._settings_files)
        self._file_of: dict[str, Member] = {}

    def labels_for(self, yaml: Member) -> list[Member]:
        """The labels of `x/images/y` are in `x/labels/y`. Failing that, they are anywhere beside the YAML file."""
        folders = {"/labels/".join(f"{folder}/".rsplit("/images/", 1))[:-1] for folder in self._photos}
        files = [file for folder in sorted(folders) for file in self._files.in_folder(folder, "txt")]
        stems = {stem_of(photo.name) for photo in self._tree.leads}
        return files if any(stem_of(file.name) in stems for file in files) else self._files.beside(yaml)

    def settings_for(self, label: Member, given: list[Member], yaml: Member | None) -> yolo.Settings:
        """What the named YAML file states, and then the nearest files above a label file."""
        folder, files = label.path, list[Member]()
        for _ in range(_LEVELS):
            files += self._in_folder(folder := posixpath.dirname(folder), isinstance(label.place, str))
        files = [yaml, *(file for file in files if not yolo.is_yaml(file.name))] if yaml else files or given
        stated = list(filter(None, map(self._read, files)))
        named = [own for own in stated if own.names]
        chosen = [own for own in named if tuple(own.names.values()) == self._options.classes]
        split = [own for own in stated if own.splits]
        for first, other in ((own[0], other) for own in (named * (not chosen), split) for other in own[1:]):
            ids = [
                n
                for n in first.names
                if class_key(first.names[n]) != class_key(other.names.get(n, first.names[n]))
            ]
            if ids or (first.splits and other.splits and first.splits != other.splits):
                what = (
                    f"class {ids[0]}, {first.names[ids[0]]!r:.60} or {other.names[ids[0]]!r:.60}"
                    if ids
                    else "the splits"
                )
                remedy = (
                    "classes= (--classes) with the right list"
                    if ids and not self._options.classes
                    else "Removing the wrong one"
                )
                self._tree.warnings.append(
                    f"{first.origin} and {other.origin} disagree on {what}; took the first. {remedy} settles it"
                )
        return yolo.combined([*chosen, *stated], has_names=self._options.classes is not None)

    def selections(self, settings: yolo.Settings) -> Iterator[Selection]:
        for split, entries in settings.splits.items():
            images = [image for entry in entries for image in self._images_at(entry, split, settings.yaml)]
            if images:
                yield Selection(
                    f"{settings.yaml} ({listing(entries, 3)})",
                    split,
                    {self._tree.samples.images[0]: list(dict.fromkeys(images))},
                )

    @cached_property
    def _photos(self) -> dict[str, list[Member]]:
        """By the full path of their folder."""
        photos: dict[str, list[Member]] = {}
        for photo in self._tree.leads:
            photos.setdefault(photo.folder_path, []).append(photo)
        return photos

    def _settings_files(self, folder: str, is_on_disk: bool) -> list[Member]:
        paths = [f"{folder}/{name}" for name in _USUAL_NAMES if is_on_disk]
        files = [*self._files.in_folder(folder), *filter(None, map(self._files.at, paths))]
        files = [file for file in dict.fromkeys(files) if yolo.is_settings_file(file.name)]
        return sorted(
            files,
            key=lambda file: (not yolo.is_yaml(file.name), posixpath.basename(file.name) not in _USUAL_NAMES),
        )

    def _settings_in(self, file: Member) -> yolo.Settings | None:
        ((origin, content),) = self._files.contents([file])
        self._file_of[origin] = file
        return yolo.settings_in(content, origin, self._options.encoding)

    def _images_at(self, entry: str, split: str, origin: str) -> list[Member]:
        """The images in the folder or the list that an entry names."""
        home = self._file_of[origin].folder_path
        paths = list(self._readings(entry, home))
        for path in paths:
            folders = [
                folder
                for folder in self._photos
                if f"{posixpath.normpath(folder)}/".startswith(f"{posixpath.normpath(path)}/")
            ]
            if folders:
                return [photo for folder in folders for photo in self._photos[folder]]
            if extension(path) and (file := self._files.at(path)):
                return self._listed(file)
        # Ultralytics needs no test split, and exports often name one that they lack.
        is_harmless = split == "test" or any(exists(path) for path in paths if os.path.isabs(path))
        (self._tree.notes if is_harmless else self._tree.warnings).append(
            f"{origin} gives {entry!r} for split {split!r}, and the source has no images there"
        )
        return []

    def _readings(self, entry: str, home: str) -> Iterator[str]:
        """Where a path may lead. It is often another machine's, so its first folders are dropped one by one."""
        yield posixpath.normpath(posixpath.join(home, entry)) if os.path.isabs(home) else f"{home}/{entry}"
        yield os.path.abspath(entry)
        top, bases = shared_start([f"{folder}/" for folder in self._photos]), [home]
        for _ in range(
            0 if top.startswith(f"{home}/") else _LEVELS
        ):  # the file was kept apart from its dataset
            bases.append(top := posixpath.dirname(top))
        pieces = [piece for piece in entry.split("/") if piece not in ("", ".", "..")]
        last = max(
            (at for at, piece in enumerate(pieces) if at >= len(pieces) - 2 and split_in_name(piece)),
            default=len(pieces) - 1,
        )
        yield from (f"{base}/{'/'.join(pieces[cut:])}" for cut in range(last + 1) for base in bases)

    def _listed(self, file: Member) -> list[Member]:
        names = self._files.lines(file)
        images = self._finder.find(names, Place(file.full_name, file.name, file.container))
        if missing := [name for name in names if name not in images]:
            self._tree.warnings.append(f"{file.full_name}: left out {some(missing, 'row', 'with no image')}")
        return sorted(images.values(), key=lambda image: image.name)
