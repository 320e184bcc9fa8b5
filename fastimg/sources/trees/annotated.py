"""`annotations=`: joins COCO, Pascal VOC or YOLO files to the images of a tree."""

import posixpath
from dataclasses import replace

import numpy as np

from fastimg.errors import SourceError, UsageError
from fastimg.options import Options
from fastimg.sources.annotations import coco, voc, yolo
from fastimg.sources.annotations.model import OBJECTS, Annotations, Problems, joined, match_classes
from fastimg.sources.signatures import extension, stem_of
from fastimg.sources.splits import SPLIT_WORDS, split_in_name, split_of, usual_name
from fastimg.sources.trees.annotation_files import AnnotationFiles, paired, refuse_other_formats
from fastimg.sources.trees.description import Selection, Tree
from fastimg.sources.trees.finder import Finder, Place
from fastimg.sources.trees.members import Member
from fastimg.sources.trees.metadata import is_table
from fastimg.sources.trees.table import Table
from fastimg.sources.trees.yolo_folder import YoloFolder
from fastimg.store.nested import children, lengths
from fastimg.units import listing, some


class Annotated:
    """Reads the annotations when it is created, and adds its notes and warnings to the tree's."""

    def __init__(self, files: AnnotationFiles, tree: Tree, root: str, options: Options) -> None:
        self.files = files
        self.selections: list[Selection] = []
        self.entries: dict[Member, tuple[Annotations, int]] = {}
        """Where each image's annotations are."""
        self._tree, self._options, self._problems = tree, options, Problems(options)
        self._finder, self._pieces = Finder(tree.leads, (), root), list[Annotations]()
        self._yolo = YoloFolder(self.files, tree, self._finder, options)
        # All XML is read together, as the classes are numbered by the names in all of it.
        self._xmls: list[tuple[Member, Member]] = []
        for split, name in options.annotations or ():
            self._read(split, name)
        if self._xmls:
            images, xmls = zip(*self._xmls, strict=True)
            self._add(
                voc.read(files.contents(xmls), "the XML files", self._problems, options.encoding),
                list(images),
            )
        tree.warnings += self._problems.settle(self._pieces)
        # The training set keeps its numbers.
        self._classes, warnings = match_classes(
            sorted(self._pieces, key=lambda own: split_of(own.origin) != "train")
        )
        tree.warnings += warnings

    def added_to(self, tables: dict[str | None, Table], *, are_chosen: bool) -> dict[str | None, Table]:
        """Leaves out the rows with no annotations. A split that has none at all stays as it is."""
        tables, in_rows = dict(tables), list[Member]()
        for split, table in tables.items():
            if table.fields[0].kind != "image":
                raise UsageError(
                    "annotations= needs one image in each row, and the metadata gives lists of them"
                )
            if rows := [row for row, image in enumerate(table.first_members) if image in self.entries]:
                tables[split] = replace(table.sample(np.array(rows)), numbers=None, fields=list(table.fields))
                self._add_columns(tables[split], split)
            in_rows += table.first_members if are_chosen and rows else ()
        # Images beside annotated ones get a warning. Other folders are probably other splits.
        folders = {image.folder for image in self.entries}
        kept = {image for table in tables.values() for image in table.first_members}
        left = [
            image
            for image in (in_rows if are_chosen else self._tree.leads)
            if image not in kept and image not in self.entries
        ]
        for report, is_beside in ((self._tree.warnings, True), (self._tree.notes, False)):
            if names := [image.name for image in left if (image.folder in folders) == is_beside]:
                report.append(f"left out {some(names, 'image', 'with no annotations')}")
        return tables

    def _add_columns(self, table: Table, split: str | None) -> None:
        entries, taken = (
            [self.entries[image] for image in table.first_members],
            {own.name for own in table.fields},
        )
        if OBJECTS in taken:
            raise SourceError(
                f"annotations= makes a column called {OBJECTS!r}, and the source already has one"
            )
        for field, values in joined(entries, self._classes, table.fields[0].name):
            table.add_values(
                replace(field, name=f"{field.name}_value") if field.name in taken else field, values
            )
        objects = children(table.values[OBJECTS])[entries[0][0].spec.boxes]
        filled = {entries[row][0] for row in np.flatnonzero(lengths(objects))}
        self._tree.warnings += [
            f"{piece.origin} has no object at all{f' for split {split!r}' if split else ''}"
            for piece in dict.fromkeys(piece for piece, _ in entries)
            if piece not in filled
        ]

    def _read(self, split: str | None, name: str) -> None:
        files, photos = self.files.named(name), self._photos_in(split)
        yaml = files[0] if yolo.is_yaml(name) else None
        files = self._yolo.labels_for(yaml) if yaml else files
        by_suffix: dict[str, list[Member]] = {"xml": [], "txt": [], "json": []}
        for file in (file for file in files if not yolo.is_settings_file(file.name)):
            suffix = extension(file.name)
            by_suffix.setdefault(
                "json" if len(files) == 1 and suffix not in by_suffix else suffix, []
            ).append(file)
        xmls, texts = (paired(by_suffix[suffix], photos) for suffix in ("xml", "txt"))
        if xmls and texts and not yaml:
            raise UsageError(
                f'{name} has both XML and text files for the images. Choose, as in annotations="{name}/*.xml"'
            )
        refuse_other_formats([*texts.values(), *xmls.values()] or by_suffix["json"] or files)
        if not texts and len(files) == 1 and is_table(files[0].name) and extension(name) != "txt":
            raise UsageError(
                f"{name} is a table, so boxes= and box_format= have to say which columns are its boxes"
            )
        if texts:
            self._read_yolo(name, split, files, texts, yaml)
        elif xmls:
            for file in set(by_suffix["xml"]) - set(xmls.values()):
                self._problems.without_row(f"{file.full_name}: there is no image of that name")
            self._xmls += [(image, xmls[image]) for image in photos if image in xmls]
            self._select(name, [image for image in photos if image in xmls], split)
        elif by_suffix["json"]:
            for file in by_suffix["json"]:
                self._read_coco(
                    file, split, len(by_suffix["json"]) > 1 or len(self._options.annotations or ()) > 1
                )
        else:
            raise SourceError(
                f"{name} has no COCO JSON, and no Pascal VOC or YOLO files named like the images. It holds "
                f"{listing((file.name for file in files), 3)}, and the images are "
                f"{listing((image.name for image in photos), 3)}"
            )

    def _photos_in(self, split: str | None) -> list[Member]:
        """The split's images, or all if it has no folder. Two splits often use the same file names."""
        rows = zip(self._tree.leads, self._tree.meanings, strict=True)
        in_split = (
            [image for image, meaning in rows if usual_name(meaning.split) == usual_name(split)]
            if split
            else []
        )
        return in_split or self._tree.leads

    def _read_coco(self, file: Member, given: str | None, is_one_of_several: bool) -> None:
        ((origin, content),) = self.files.contents([file])
        document = coco.parse(content, origin, self._options.encoding)
        del content  # COCO's own are half a gigabyte
        names, annotations = coco.read(document, origin, self._problems)
        del document
        folder = posixpath.basename(file.folder_path).lower()
        stated = split_in_name(stem_of(file.name)) or (
            folder if is_one_of_several and folder in SPLIT_WORDS else None
        )
        place, photos = Place(origin, file.name, file.container), self._tree.leads
        # A bare name that two folders have is looked for in the split's own.
        repeats = len({posixpath.basename(photo.name) for photo in photos}) < len(photos)
        members = self._finder.among(self._photos_in(given or stated)).find(names, place) if repeats else {}
        rest = [name for name in names if name not in members and (not members or "/" in name)]
        members |= self._finder.find(rest, place)
        if not members:
            raise SourceError(
                f"{origin} names none of the images: it has {listing(names, 3)}, and the images are "
                f"{listing((image.name for image in photos), 3)}"
            )
        for row, name in enumerate(names):
            if name not in members:
                image = annotations.values["image_id"][row].as_py()
                self._problems.without_row(f"{origin}, image {image!r:.60}: there is no file {name!r:.200}")
        self._add(annotations, images := list(map(members.get, names)))
        self._select(origin, list(filter(None, images)), given, stated)

    def _read_yolo(
        self,
        name: str,
        split: str | None,
        files: list[Member],
        file_of: dict[Member, Member],
        yaml: Member | None,
    ) -> None:
        used, given = set(file_of.values()), [file for file in files if yolo.is_settings_file(file.name)]
        strays = [file for file in files if extension(file.name) == "txt" and file not in used]
        for origin, content in self.files.contents(strays, are_used=False):
            if yolo.fits(content):  # lists of images and notes are text too
                self._problems.without_row(f"{origin}: there is no image of that name")
        labels = {image.folder_path: file for image, file in file_of.items()}
        settings_of = {folder: self._yolo.settings_for(file, given, yaml) for folder, file in labels.items()}
        # In a folder or a split that has been labelled, an image with no file has no objects.
        images = {
            image: settings_of[image.folder_path] for image in self._tree.leads if image.folder_path in labels
        }
        stated = (
            []
            if split
            else [
                own
                for settings in {own.yaml: own for own in settings_of.values()}.values()
                for own in self._yolo.selections(settings)
            ]
        )
        for selection in stated:
            if settings := next(filter(None, map(images.get, selection.leads)), None):
                images = dict.fromkeys(selection.leads, settings) | images
            if settings or not split_of(f"{name}/"):
                self.selections.append(selection)
        if not stated:
            self._select(name, list(images), split)
        if unlabelled := [image.name for image in images if image not in file_of]:
            self._tree.notes.append(
                f"took {some(unlabelled, 'image', 'with no label file as having no objects')}"
            )
        for settings in {own.origin: own for own in settings_of.values()}.values():
            group = [image for image, own in images.items() if own.origin == settings.origin]
            contents = self.files.contents(map(file_of.get, group))
            self._add(
                yolo.read(contents, name, settings, self._problems, self._options.encoding), list(group)
            )

    def _select(
        self, origin: str, images: list[Member], given: str | None, stated: str | None = None
    ) -> None:
        self.selections.append(
            Selection(
                origin, given or stated, {self._tree.samples.images[0]: images}, is_option=given is not None
            )
        )

    def _add(self, annotations: Annotations, images: list[Member | None]) -> None:
        self._pieces.append(annotations)
        self._tree.notes += annotations.notes
        self._tree.warnings += annotations.warnings
        for row, image in enumerate(images):
            if (
                image is not None
                and (other := self.entries.setdefault(image, entry := (annotations, row))) is not entry
            ):
                origins = dict.fromkeys([other[0].origin, annotations.origin])
                raise SourceError(
                    f"the image {image.name!r} is annotated twice, in {' and in '.join(origins)}. "
                    "Give annotations= (--annotations) files that list each image once."
                )
