"""`annotations=`: joins COCO, Pascal VOC or YOLO files to the images of a tree."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from fastimg.errors import SourceError, UsageError
from fastimg.options import Options
from fastimg.sources.annotations import coco, voc, yolo
from fastimg.sources.annotations.common import (
    OBJECTS,
    AnnotationProblems,
    Annotations,
    annotation_columns,
    match_classes,
)
from fastimg.sources.file_types import extension, is_table
from fastimg.sources.splits import SPLIT_WORDS, split_of, stated_split, usual_name
from fastimg.sources.trees.annotation_files import AnnotationFiles, pair_with_images, refuse_other_formats
from fastimg.sources.trees.containers import Member, contents_of
from fastimg.sources.trees.name_resolver import ListLocation, NameResolver
from fastimg.sources.trees.tree import ListedRows, SplitTable, Tree
from fastimg.sources.trees.voc_yolo_folders import YoloFolder
from fastimg.store.nested import lengths
from fastimg.system.units import listing, some


class AnnotationJoin:
    """Reads the annotations when it is created. Its notes and warnings are added to the tree's."""

    def __init__(self, files: AnnotationFiles, tree: Tree, root: str, options: Options) -> None:
        self.row_lists: list[ListedRows] = []
        self._entries: dict[Member, tuple[Annotations, int]] = {}
        self._files, self._tree, self._options = files, tree, options
        self._problems = AnnotationProblems(options)
        self._resolver, self._pieces = NameResolver(tree.photos, (), root), list[Annotations]()
        self._yolo = YoloFolder(files, tree, self._resolver, options)
        # All XML is read together, as the classes are numbered by the names in all of it.
        self._xmls: list[tuple[Member, Member]] = []
        for split, name in options.annotations or ():
            self._read(split, name)
        if self._xmls:
            images, xmls = zip(*self._xmls, strict=True)
            annotations = voc.read(files.contents(xmls), "the XML files", self._problems, options.encoding)
            self._add(annotations, images)
        self.states_splits = any(row_list.split for row_list in self.row_lists)
        # The training set keeps its numbers.
        self._pieces.sort(
            key=lambda piece: not re.search("train[^/]*/?[^/]*$", piece.names_origin or piece.origin)
        )
        self._classes, warnings = match_classes(self._pieces)
        tree.warnings += [*self._problems.raise_or_warn(self._pieces), *warnings]

    def rows(self) -> list[int]:
        """The indices of the tree's samples that have annotations."""
        return [self._tree.row_of[image] for image in self._entries]

    def add_to(self, tables: dict[str | None, SplitTable], *, lists_select_rows: bool) -> None:
        """Adds the annotation columns, and drops rows with no annotations. A split with none at all is unchanged."""
        left_out = dict.fromkeys(() if lists_select_rows else self._tree.photos)
        for split, table in tables.items():
            if table.fields[0].kind != "image":
                raise UsageError("annotations= needs one image in each row, and the metadata has lists")
            if rows := [row for row, image in enumerate(table.first_members) if image in self._entries]:
                left_out |= dict.fromkeys(table.first_members)
                tables[split] = replace(table.sample(np.array(rows)), numbers=None)
                self._add_columns(tables[split], split)
        kept = {image for table in tables.values() for image in table.first_members}.union(self._entries)
        # Images beside annotated ones get a warning. Other folders are probably other splits.
        folders = {image.folder for image in self._entries}
        for report, is_beside in ((self._tree.warnings, True), (self._tree.notes, False)):
            images = [
                image for image in left_out if image not in kept and (image.folder in folders) == is_beside
            ]
            if images:
                report.append(f"left out {some(images, 'image', 'with no annotations')}")

    def _add_columns(self, table: SplitTable, split: str | None) -> None:
        entries = [self._entries[image] for image in table.first_members]
        if OBJECTS in (taken := table.files | table.values):
            raise SourceError(f"annotations= makes a column called {OBJECTS!r}, and the source has one")
        for field, values in annotation_columns(entries, self._classes, table.fields[0].name):
            table.add_values(replace(field, name=field.name + "_value" * (field.name in taken)), values)
        counts = lengths(table.values[OBJECTS].field(entries[0][0].spec.boxes))
        filled = {entries[row][0] for row in np.flatnonzero(counts)}
        for piece in dict.fromkeys(piece for piece, _ in entries if piece not in filled):
            self._tree.warnings.append(f"{piece.origin} has no object at all for split {split or 'train'!r}")

    def _read(self, split: str | None, name: str) -> None:
        """Reads one entry of `annotations=`, after detecting its format."""
        files, photos = self._files.named(name), self._photos_in(split)
        yaml = files[0] if yolo.is_yaml(name) else None
        files = self._yolo.labels_for(yaml) if yaml else files
        by_suffix = defaultdict(list)
        for file in (file for file in files if not yolo.is_settings_file(file.name)):
            by_suffix[extension(file.name)].append(file)
        xmls, texts = (pair_with_images(by_suffix[suffix], photos) for suffix in ("xml", "txt"))
        jsons = files if len(files) == 1 and not (by_suffix["xml"] or by_suffix["txt"]) else by_suffix["json"]
        refuse_other_formats([*texts.values(), *xmls.values()] or jsons or files)
        if xmls and texts and not yaml:
            raise UsageError(f'{name} has both XML and text files. Choose, as in annotations="{name}/*.xml"')
        if texts:
            self._read_yolo(name, split, files, texts, yaml)
        elif xmls:
            self._report_files_without_image(by_suffix["xml"], xmls, lambda _: True)
            images = [image for image in photos if image in xmls]
            self._xmls += [(image, xmls[image]) for image in images]
            self.row_lists.append(self._tree.listed_rows(name, split, images, split is not None))
            self._look_for_image_sets(xmls[images[0]], split)
        elif jsons and is_table(jsons[0].name):
            raise UsageError(f"{name} is a table, so boxes= and box_format= have to name its boxes")
        elif jsons:
            for file in jsons:
                self._read_coco(file, split, len(jsons) > 1 or len(self._options.annotations or ()) > 1)
        else:
            raise SourceError(
                f"{name} has no COCO JSON, and no Pascal VOC or YOLO files named like the images. It holds "
                f"{listing(files, 3)}, and the images are {listing(photos, 3)}"
            )

    def _look_for_image_sets(self, xml: Member, split: str | None) -> None:
        """Warns if the caller converts part of a VOC folder, and so misses its splits."""
        top = xml.folder_path.rpartition("/")[0]
        is_unsplit = not split and self._options.metadata is None and self._tree.samples.roles is None
        if is_unsplit and self._tree.splits == {None} and self._files.at(f"{top}/ImageSets/Main/val.txt"):
            self._tree.warnings.append(f"did not use the splits in {top}/ImageSets. For those, convert {top}")

    def _photos_in(self, split: str | None) -> list[Member]:
        """The split's images, or all if it has no folder. Two splits often use the same file names."""
        names = {name for name in self._tree.splits if split and usual_name(name) == usual_name(split)}
        rows = zip(self._tree.photos, self._tree.roles, strict=True)
        return [image for image, role in rows if role.split in names] or self._tree.photos

    def _read_coco(self, file: Member, given: str | None, is_one_of_several: bool) -> None:
        ((origin, content),) = self._files.contents([file])
        document = coco.parse(content, origin, self._options.encoding)
        del content  # COCO's own are half a gigabyte
        names, annotations = coco.read(document, origin, self._problems)
        del document
        folder, split = file.folder_path.rpartition("/")[2].lower(), given or stated_split(file.name)
        if not split and is_one_of_several:
            unusual = re.search("trainval|minival", file.name) if self._tree.splits == {None} else None
            split = folder if folder in SPLIT_WORDS else unusual and unusual[0]
        location, photos = ListLocation(origin, file.name, file.container), self._tree.photos
        # A bare name that two folders have is looked for in the split's own.
        repeats = len({photo.name.rpartition("/")[2] for photo in photos}) < len(photos)
        members = self._resolver.among(self._photos_in(split)).find(names, location) if repeats else {}
        rest = [name for name in names if name not in members and (not members or "/" in name)]
        if not (members := members | self._resolver.find(rest, location)):
            raise SourceError(
                f"{origin} names none of the images: it has {listing(names, 3)}, and they are {listing(photos, 3)}"
            )
        for row in (row for row, name in enumerate(names) if name not in members):
            image = annotations.values["image_id"][row].as_py()
            self._problems.add_orphan(f"{origin}, image {image!r:.60}: there is no file {names[row]!r:.200}")
        self._add(annotations, images := list(map(members.get, names)))
        self.row_lists.append(self._tree.listed_rows(origin, split, list(filter(None, images)), bool(given)))

    def _read_yolo(
        self,
        name: str,
        split: str | None,
        files: list[Member],
        file_of: dict[Member, Member],
        yaml: Member | None,
    ) -> None:
        # Lists of images and notes are text too.
        self._report_files_without_image(
            [file for file in files if extension(file.name) == "txt"], file_of, yolo.looks_like_labels
        )
        labels = {image.folder_path: file for image, file in file_of.items()}
        settings_of = {folder: self._yolo.settings_for(file, files, yaml) for folder, file in labels.items()}
        # In a folder or a split that has been labelled, an image with no file has no objects.
        labelled = (image for image in self._tree.photos if image.folder_path in labels)
        images = {image: settings_of[image.folder_path] for image in labelled}
        stated = [] if split else self._yolo.row_lists(settings_of.values())
        for row_list in stated:
            if settings := next(filter(None, map(images.get, row_list.photos)), None):
                images = dict.fromkeys(row_list.photos, settings) | images
            if settings or not split_of(f"{name}/"):  # `labels/train` asks for no other split
                self.row_lists.append(row_list)
        if not stated:
            self.row_lists.append(self._tree.listed_rows(name, split, list(images), split is not None))
        if empty := [image for image in images if image not in file_of]:
            self._tree.notes.append(f"took {some(empty, 'image', 'with no label file as having no objects')}")
        for settings in {settings.origin: settings for settings in settings_of.values()}.values():
            group = [
                image for image, image_settings in images.items() if image_settings.origin == settings.origin
            ]
            contents = self._files.contents(map(file_of.get, group))
            self._add(yolo.read(contents, name, settings, self._problems, self._options.encoding), group)

    def _report_files_without_image(
        self, files: list[Member], file_of: dict[Member, Member], is_annotation: Callable[[bytes], bool]
    ) -> None:
        used = set(file_of.values())
        orphans = [file for file in files if file not in used]
        for origin, content in contents_of(orphans, self._options.max_metadata_bytes):
            if is_annotation(content):
                self._problems.add_orphan(f"{origin}: there is no image of that name")

    def _add(self, annotations: Annotations, images: Sequence[Member | None]) -> None:
        self._pieces.append(annotations)
        self._tree.notes += annotations.notes
        self._tree.warnings += annotations.warnings
        for row, image in enumerate(images):
            entry = annotations, row
            if image is not None and self._entries.setdefault(image, entry) != entry:
                origins = dict.fromkeys([self._entries[image][0].origin, annotations.origin])
                raise SourceError(
                    f"the image {image.name!r} is annotated twice, in {' and in '.join(origins)}. "
                    "Give annotations= (--annotations) files that list each image once."
                )
