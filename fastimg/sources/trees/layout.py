"""From the members of a tree to the rows of each split."""

import posixpath
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from fastimg.errors import SourceError
from fastimg.sources.delimited import nearly_numeric
from fastimg.sources.features import fields_of, plain_values, schema_features, with_names
from fastimg.sources.rows import Field
from fastimg.sources.signatures import extension
from fastimg.sources.splits import SPLIT_WORDS, split_in_name
from fastimg.sources.trees.folders import Folder, Meaning, interpret, numbers_change
from fastimg.sources.trees.lists import Finder, Listing
from fastimg.sources.trees.members import Member, members_in
from fastimg.sources.trees.samples import Samples
from fastimg.store.store import LABEL_NAMES
from fastimg.units import counted, listing

_NOT_A_CLASS = re.compile(
    r"^(masks|annotations|labels|gt[A-Z_].*|(train|val|test)([A-Z]|_?(annot|masks?|labels?)))$"
)


@dataclass
class Table:
    """The rows of one split."""

    fields: list[Field] = field(default_factory=list)
    files: dict[str, list[Any]] = field(default_factory=dict)
    """Columns of members, or of lists of them."""
    values: dict[str, pa.Array] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.first_members)

    @property
    def first_members(self) -> list[Any]:
        return self.files[self.fields[0].name]


class Layout:
    def __init__(self, samples: Samples, stated_splits: dict[Any, str | None]) -> None:
        """`stated_splits` has what a dataset card or an archive's name says, by member or container."""
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self._samples = samples
        folders: dict[Folder, Folder] = {}
        self._leads = [
            next(filter(None, row)) for row in zip(*(samples.columns[n] for n in samples.images), strict=True)
        ]
        self._folders = [
            folders.setdefault(folder, folder)
            for name, lead in zip(samples.names, self._leads, strict=True)
            for folder in [
                (stated_splits.get(lead) or stated_splits.get(lead.container), name.rpartition("/")[0])
            ]
        ]
        self._meanings = interpret(Counter(self._folders))
        self.classes = sorted(
            {meaning.label for meaning in self._meanings.values() if meaning.label and not meaning.left_out}
        )

    def unlabelled(self) -> list[Member]:
        """The images that no class folder labels, and a list therefore may."""
        return [
            lead
            for lead, folder in zip(self._leads, self._folders, strict=True)
            if not self._meanings[folder].label
        ]

    def unsplit(self) -> list[Member]:
        """The images that no folder puts in a split, and a list therefore may."""
        return [
            lead
            for lead, folder in zip(self._leads, self._folders, strict=True)
            if not self._meanings[folder].split
        ]

    def tables(
        self, listings: list[Listing], finder: Finder | None, *, chosen: bool
    ) -> dict[str | None, Table]:
        """`chosen` says that the caller gave the listings, so that they alone select the rows."""
        tables = self._listed(listings, finder) if listings and finder else {}
        used = {
            member
            for table in tables.values()
            for column in table.files.values()
            for member in members_in(column)
        }
        rest: dict[str | None, list[int]] = {}
        unlisted, loose = [], []
        for row, (lead, folder) in enumerate(zip(self._leads, self._folders, strict=True)):
            meaning = self._meanings[folder]
            if lead in used:
                continue
            if chosen or meaning.split in tables or (tables and meaning.split is None):
                unlisted.append(lead.name)
            elif meaning.left_out:
                loose.append(lead.name)
            else:
                rest.setdefault(meaning.split, []).append(row)
        if unlisted:
            report = self.notes if chosen else self.warnings
            report.append(
                f"left out {counted(len(unlisted), 'image')} with no row in the metadata: {listing(unlisted, 3)}"
            )
        if loose:
            self.warnings.append(
                f"left out {counted(len(loose), 'image')} outside the class or split folders: {listing(loose, 3)}"
            )
        tables |= {split: self._from_folders(rows) for split, rows in rest.items()}
        if None in tables and len(tables) > 1:
            raise SourceError(
                f"some images are in the splits {listing(filter(None, tables))}, and others in none. "
                'Name them all, with a mapping such as {"train": a, "test": b}.'
            )
        if any(field.classes for table in tables.values() for field in table.fields) and numbers_change(
            self.classes
        ):
            self.warnings.append(
                f"the class folders are numbers, and are labelled in text order as in torchvision: "
                f"{listing(self.classes)} get 0, 1, 2 and so on. classes= sets another order"
            )
        if (
            odd := [name for name in (*self.classes, *tables) if name and _NOT_A_CLASS.search(name)]
            if not listings
            else []
        ):
            self.warnings.append(
                f"the folders {listing(odd)} were taken as classes or splits, but their names suggest masks or splits. "
                "If so, pair the files in a metadata.csv, with the columns file_name, mask_file_name and split"
            )
        return dict(sorted(tables.items(), key=lambda item: SPLIT_WORDS.get(str(item[0])) != "train"))

    def _from_folders(self, rows: list[int]) -> Table:
        samples = self._samples
        columns = {
            name: column for name, column in samples.columns.items() if any(column[row] for row in rows)
        }
        has_label = any(name in LABEL_NAMES for name in columns)
        by_class = self._meanings[self._folders[rows[0]]].label is not None and not has_label
        if (
            by_class or not samples.in_archive_order
        ) and not samples.keep_order:  # ImageFolder's order: by class, by folder, by name
            rows.sort(
                key=lambda row: (
                    self._meanings[self._folders[row]].label or "",
                    self._folders[row][1],
                    samples.names[row],
                )
            )
        table = Table(files={name: [column[row] for row in rows] for name, column in columns.items()})
        for name in columns:
            is_array = name.endswith("npy") and all(table.files[name])
            kind = "image" if name in samples.images else "array" if is_array else "value"
            table.fields.append(Field(name, kind))
        if by_class:
            self._add_labels(table, [self._meanings[self._folders[row]].label for row in rows])
        return table

    def _add_labels(self, table: Table, names: list[Any], column: str = "label") -> None:
        numbers = {name: number for number, name in enumerate(self.classes)}
        table.values[column] = pa.array([numbers[name] for name in names], pa.int64())
        fields = {own.name: own for own in table.fields} | {
            column: Field(column, classes=tuple(self.classes))
        }
        table.fields = list(fields.values())

    def _listed(self, listings: list[Listing], finder: Finder) -> dict[str | None, Table]:
        meaning_of: dict[Member, Meaning] = {}
        for column in (self._samples.columns[name] for name in self._samples.images):
            meaning_of |= {
                member: self._meanings[folder]
                for member, folder in zip(column, self._folders, strict=True)
                if member
            }
        pieces: dict[str | None, list[tuple[Listing, pa.Table, dict[str, list[Any]]]]] = {}
        for own in listings:
            files = self._join(own, finder)
            for name, values in zip(own.table.column_names, own.table.columns, strict=True):
                if pa.types.is_string(values.type) and name not in own.name_columns.values():
                    self.warnings += nearly_numeric(name, values.to_pylist(), own.origin)
            leads = [next(members_in([cell]), None) for cell in next(iter(files.values()))]
            if len(files) == 1 and "mask" in self._samples.columns:
                masks = dict(zip(self._samples.columns["image"], self._samples.columns["mask"], strict=True))
                files["mask"] = list(map(masks.get, leads))
            stated = own.table["split"].to_pylist() if "split" in own.table.column_names else []
            by_column = bool(stated) and all(isinstance(name, str) and name for name in stated)
            own_split = _split_in_list_name(own.origin) if len(listings) > 1 else None
            rows: dict[str | None, list[int]] = {}
            for row, lead in enumerate(leads):
                if lead is not None and all(files[name][row] is not None for name in own.name_columns):
                    rows.setdefault(
                        stated[row] if by_column else own_split or meaning_of[lead].split, []
                    ).append(row)
            values = own.table.drop_columns([*own.name_columns.values(), *(["split"] if by_column else [])])
            for split, some in rows.items():
                taken = {name: [column[row] for row in some] for name, column in files.items()}
                pieces.setdefault(split, []).append(
                    (own, values.take(some) if values.num_columns else values, taken)
                )
        return {split: self._merged(own, meaning_of) for split, own in pieces.items()}

    def _join(self, own: Listing, finder: Finder) -> dict[str, list[Any]]:
        missing: list[Any] = []

        def find(name: Any) -> Any:
            if isinstance(name, list):
                found = [find(None if isinstance(item, list) else item) for item in name]
                return None if None in found else found
            member = finder.find(name, own.folder)
            missing.extend([] if member else [name])
            return member

        files = {
            image: list(map(find, own.table[column].to_pylist()))
            for image, column in own.name_columns.items()
        }
        if not any(next(iter(files.values()))):
            raise SourceError(f"{own.origin} names none of the images: it has {listing(missing, 3)}")
        if missing:
            self.warnings.append(
                f"{own.origin}: left out {counted(len(missing), 'row')} with no image: {listing(missing, 3)}"
            )
        return files

    def _merged(
        self, pieces: list[tuple[Listing, pa.Table, dict[str, list[Any]]]], meaning_of: dict[Member, Meaning]
    ) -> Table:
        origins = listing(own.origin for own, _, _ in pieces)
        leads = [set(members_in(next(iter(files.values())))) for _, _, files in pieces]
        if len(set().union(*leads)) < sum(map(len, leads)):
            raise SourceError(f"{origins} list the same images. Choose one with metadata= (--metadata).")
        if any(schema_features(some.schema) != schema_features(pieces[0][1].schema) for _, some, _ in pieces):
            raise SourceError(f"{origins} have different features, so one number could mean two classes")
        try:
            values = pa.concat_tables([some for _, some, _ in pieces], promote_options="permissive")
            files = {name: [cell for _, _, own in pieces for cell in own[name]] for name in pieces[0][2]}
        except (pa.ArrowException, KeyError) as error:
            raise SourceError(f"{origins} have different columns: {error}") from None
        count = len(next(iter(files.values())))
        if values.num_columns and len(values) != count:
            raise SourceError(f"of {origins}, some have labels and some have none")
        values = with_names(
            values, [f"{name}_value" if name in files else name for name in values.column_names]
        )
        table = Table(
            [
                Field(name, "images" if isinstance(cells[0], list) else "image")
                for name, cells in files.items()
            ],
            files,
        )
        for own in fields_of(values.schema, schema_features(values.schema), lambda _: []):
            table.fields.append(Field(own.name, classes=own.classes, feature=own.feature))
            table.values[own.name] = plain_values(values[own.name].combine_chunks(), own.feature)

        label = next((name for name in table.values if name.lower() in LABEL_NAMES), None)
        folders = [meaning_of[next(members_in([cell]))].label for cell in table.first_members]
        if label is None and None not in folders:
            self._add_labels(table, folders)
        elif label is not None and self.classes and pa.types.is_string(table.values[label].type):
            names = table.values[label].to_pylist()
            if set(names) <= set(self.classes):  # as in Tiny ImageNet's val_annotations.txt
                self._add_labels(table, names, label)
        return table


def _split_in_list_name(origin: str) -> str | None:
    name = posixpath.basename(origin.replace("\\", "/").rpartition(": ")[2])
    stem = name.removesuffix(f".{extension(name)}").lower()
    return stem if stem in SPLIT_WORDS else split_in_name(stem)
