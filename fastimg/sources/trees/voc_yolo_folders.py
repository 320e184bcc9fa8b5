"""The usual folder layouts of Pascal VOC and YOLO datasets."""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from itertools import combinations

from fastimg.errors import SourceError
from fastimg.format.manifest import SPLIT_SYNONYMS
from fastimg.options import Options
from fastimg.sources.annotations import yolo
from fastimg.sources.annotations.common import class_key
from fastimg.sources.file_types import extension, is_image_file, is_table, stem_of, without_extension
from fastimg.sources.files import exists
from fastimg.sources.splits import split_in_name, usual_name
from fastimg.sources.text import common_prefix, nfc
from fastimg.sources.trees.annotation_files import AnnotationFiles
from fastimg.sources.trees.containers import Member, is_image, lines_of
from fastimg.sources.trees.file_grouping import GroupedFiles
from fastimg.sources.trees.folder_roles import FolderRole
from fastimg.sources.trees.name_resolver import ListLocation, NameResolver, missing_images_warning
from fastimg.sources.trees.tree import ListedRows, Tree
from fastimg.system.units import listing

# ---- Pascal VOC ----


_BOTH = "trainval"
_PATH = re.compile(
    r"(?P<root>.*/)?(?:(?P<role>JPEGImages|SegmentationClass|SegmentationObject)/(?P<name>.+)"
    rf"|ImageSets/(?:(?P<task>Main|Segmentation)/)?(?P<split>{'|'.join(SPLIT_SYNONYMS)}|{_BOTH})\.txt)",
    re.IGNORECASE,
)


def read_voc_folder(members: list[Member], options: Options) -> tuple[GroupedFiles, list[ListedRows]] | None:
    """Reads a folder with images in `JPEGImages` and a list for each split in `ImageSets`. None for other
    layouts.

    With `annotations=` it uses the detection lists. Otherwise it uses the segmentation lists, if there are
    masks.
    """
    if not any("imagesets/" in member.name.lower() for member in members if not is_image(member)):
        return None
    files: dict[tuple[str, str], dict[str, Member]] = {}
    unused = []
    for member in members:
        if (match := _PATH.fullmatch(member.name)) and (match["split"] or is_image(member)):
            name = (match["split"] or "").lower() or nfc(without_extension(match["name"]))
            role = (match["role"] or match["task"] or "").lower()
            files.setdefault((match["root"] or "", role), {})[name] = member
        elif "imagesets/" not in member.name.lower():
            unused.append(member)
    samples, row_lists = GroupedFiles([], {}, unused=unused), []
    mask_of: dict[Member, Member | None] = {}
    for root in [root for root, role in files if role == "jpegimages"]:
        photos, masks = files[root, "jpegimages"], files.get((root, "segmentationclass"), {})
        mask_of |= {photo: masks.get(name) for name, photo in photos.items()}
        tasks = ("segmentation", "", "main")[:: 1 if masks and not options.annotations else -1]
        if not (lists := next((files[root, task] for task in tasks if (root, task) in files), None)):
            return None
        # `trainval` repeats two others, so it is taken only on request, or where one of those is missing.
        is_joint = _BOTH in lists and (options.split == _BOTH or "train" not in map(usual_name, lists))
        for split, file in lists.items():
            if (split == _BOTH) == is_joint or usual_name(split) == "test":
                names = [stem_of(line) if is_image_file(line) else line for line in lines_of(file, options)]
                images = [photos[name] for name in names if name in photos]
                row_lists.append(ListedRows(file.name, split, {"image": images}))
                if missing := [name for name in names if name not in photos]:
                    samples.warnings.append(missing_images_warning(file.full_name, missing))
    if not mask_of:
        return None
    if not (listed := [mask_of[photo] for row_list in row_lists for photo in row_list.photos]):
        raise SourceError(f"the lists in {root}ImageSets name none of the images in {root}JPEGImages")
    samples.names, samples.roles = [photo.name for photo in mask_of], [FolderRole(None, ())] * len(mask_of)
    samples.columns["image"] = list(mask_of)
    if all(listed) or (any(listed) and not options.annotations):
        samples.columns["mask"], samples.images = list(mask_of.values()), ["image", "mask"]
    elif any(listed):
        samples.notes.append("did not use SegmentationClass, which has masks for only some of these images")
    if any(role == "segmentationobject" for _, role in files):
        samples.notes.append("did not use the masks in SegmentationObject; layout= can name them")
    return samples, row_lists


# ---- YOLO ----


_USUAL_NAMES = ("data.yaml", "dataset.yaml", "data.yml", "classes.txt", "obj.names")
_LEVELS = 3  # from labels/train up to the folder with data.yaml


class YoloFolder:
    """Finds a YOLO dataset's label files, class names and splits, as Ultralytics does."""

    def __init__(self, files: AnnotationFiles, tree: Tree, resolver: NameResolver, options: Options) -> None:
        self._files, self._tree, self._resolver, self._options = files, tree, resolver, options
        self._read, self._in_folder = cache(self._settings_in), cache(self._settings_files)
        self._file_of: dict[str, Member] = {}

    def labels_for(self, yaml: Member) -> list[Member]:
        """The labels of `x/images/y` are in `x/labels/y`. Failing that, they are anywhere beside the YAML file."""
        if self._read(yaml) is None:
            raise SourceError(f"{yaml.full_name} describes no dataset: it has no names, nc or train")
        folders = {"/labels/".join(f"{folder}/".rsplit("/images/", 1))[:-1] for folder in self._photos}
        files = [
            file for folder in sorted(folders) for file in self._files.in_folder(folder, look_outside=True)
        ]
        stems = {stem_of(photo.name) for photo in self._tree.photos}
        texts = [file for file in files if extension(file.name) == "txt"]
        return texts if any(stem_of(file.name) in stems for file in texts) else self._files.beside(yaml)

    def settings_for(self, label: Member, given: list[Member], yaml: Member | None) -> yolo.Settings:
        """The settings for a label file. The named YAML file comes first, then the nearest files above, then
        `given`.
        """
        folder, files = label.path, list[Member]()
        for level in range(max(_LEVELS, label.name.count("/") + 1)):
            folder = posixpath.dirname(folder)
            files += self._in_folder(folder, level < _LEVELS and isinstance(label.place, str))
        if yaml:
            files = [yaml, *(file for file in files if not yolo.is_yaml(file.name))]
        files = files or [file for file in given if yolo.is_settings_file(file.name)]
        stated = list(filter(None, map(self._read, files)))
        chosen = [settings for settings in stated if tuple(settings.names.values()) == self._options.classes]
        for first, other in combinations(stated, 2):
            if clash := self._clash(first, other, has_right_names=bool(chosen)):
                self._tree.warnings.append(f"{first.origin} and {other.origin} disagree on {clash}")
        return yolo.combined([*chosen, *stated], has_names=self._options.classes is not None)

    def _clash(self, first: yolo.Settings, other: yolo.Settings, *, has_right_names: bool) -> str | None:
        for number, name in () if has_right_names else first.names.items():
            if class_key(name) != class_key(other_name := other.names.get(number, name)):
                remedy = "Remove the wrong one" if self._options.classes else "classes= picks a list"
                return f"class {number}, {name!r:.60} or {other_name!r:.60}; took the first. {remedy}"
        if first.splits and other.splits and first.splits != other.splits:
            return "the splits; took the first. annotations= picks one"
        return None

    def row_lists(self, settings: Iterable[yolo.Settings]) -> list[ListedRows]:
        """The images of each split that the YAML files define."""
        row_lists = []
        for yaml, splits in {stated.yaml: stated.splits for stated in settings}.items():
            for split, entries in splits.items():
                if images := dict.fromkeys(
                    image for entry in entries for image in self._images_at(entry, split, yaml)
                ):
                    origin = f"{yaml} ({listing(entries, 3)})"
                    row_lists.append(self._tree.listed_rows(origin, split, list(images)))
        return row_lists

    @cached_property
    def _photos(self) -> dict[str, list[Member]]:
        """The tree's photos, by the full path of their folder."""
        photos: dict[str, list[Member]] = {}
        for photo in self._tree.photos:
            photos.setdefault(photo.folder_path, []).append(photo)
        return photos

    def _settings_files(self, folder: str, is_on_disk: bool) -> list[Member]:
        paths = [f"{folder}/{name}" for name in _USUAL_NAMES if is_on_disk]
        files = [*self._files.in_folder(folder), *filter(None, map(self._files.at, paths))]
        files = [file for file in dict.fromkeys(files) if yolo.is_settings_file(file.name)]
        return sorted(
            files, key=lambda file: (not yolo.is_yaml(file.name), not file.name.endswith(_USUAL_NAMES))
        )

    def _settings_in(self, file: Member) -> yolo.Settings | None:
        ((origin, content),) = self._files.contents([file])
        self._file_of[origin] = file
        return yolo.settings_in(content, origin, self._options.encoding)

    def _images_at(self, entry: str, split: str, origin: str) -> list[Member]:
        """The images in the folder or the list that an entry names."""
        paths = list(self._candidate_paths(entry, self._file_of[origin].folder_path))
        for path in paths:
            top = f"{posixpath.normpath(path)}/"
            if folders := [
                folder for folder in self._photos if f"{posixpath.normpath(folder)}/".startswith(top)
            ]:
                return [photo for folder in folders for photo in self._photos[folder]]
            if is_table(path) and (file := self._files.at(path)):
                return self._listed(file)
        # Ultralytics needs no test split, and exports often name one that they lack.
        is_harmless = split == "test" or any(exists(path) for path in paths if os.path.isabs(path))
        (self._tree.notes if is_harmless else self._tree.warnings).append(
            f"{origin} gives {entry!r} for split {split!r}, and the source has no images there"
        )
        return []

    def _candidate_paths(self, entry: str, home: str) -> Iterator[str]:
        """The paths that an entry may mean. It is often another machine's, so leading folders are dropped one
        by one.
        """
        yield posixpath.normpath(posixpath.join(home, entry)) if os.path.isabs(home) else f"{home}/{entry}"
        yield os.path.abspath(entry)
        top, bases = common_prefix([f"{folder}/" for folder in self._photos]), [home]
        if not top.startswith(f"{home}/"):  # the file was kept apart from its dataset
            bases += [top := posixpath.dirname(top) for _ in range(_LEVELS)]
        pieces = [piece for piece in entry.split("/") if piece not in ("", ".", "..")]
        kept = 2 if len(pieces) > 1 and split_in_name(pieces[-2]) else 1  # `valid/images` is never `images`
        for cut in range(len(pieces) - kept + 1):
            yield from (f"{base}/{'/'.join(pieces[cut:])}" for base in bases)

    def _listed(self, file: Member) -> list[Member]:
        names = self._files.lines(file)
        images = self._resolver.find(names, ListLocation(file.full_name, file.name, file.container))
        if missing := [name for name in names if name not in images]:
            self._tree.warnings.append(missing_images_warning(file.full_name, missing))
        return sorted(images.values(), key=lambda image: image.name)
