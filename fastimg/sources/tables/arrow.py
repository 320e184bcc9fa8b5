"""Arrow files, in the stream or the file format, and the folders that `save_to_disk` makes of them."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyarrow as pa

from fastimg.errors import SourceError
from fastimg.options import Options
from fastimg.sources.file_types import extension
from fastimg.sources.files import File, FileSet, open_file, read_file, reading
from fastimg.sources.huggingface.features import part_sized
from fastimg.sources.rows import Field, Part, Rows, Source
from fastimg.sources.tables.table_file import TableFile, read_tables

_EXTENSIONS = ("arrow", "feather", "ipc", "arrows")
_FILE_MAGIC = b"ARROW1"
_CONTINUATION = b"\xff\xff\xff\xff"


def claims(name: str) -> bool:
    return extension(name) in _EXTENSIONS


def accepts(head: bytes, name: str) -> bool:
    return head.startswith((_FILE_MAGIC, _CONTINUATION))


def read(files: FileSet, options: Options) -> Source:
    return read_tables(_Arrow, files, options)


def saved_dataset(root: str, files: list[File]) -> FileSet | None:
    """The data files of a `save_to_disk` folder, or None if `files` are something else."""
    by_name = {file.name: file for file in files}

    def find(name: str) -> File:
        if name not in by_name:
            raise SourceError(f"{root} is an incomplete save_to_disk folder: {name} is missing")
        return by_name[name]

    def load(name: str) -> Any:
        with reading(find(name).path, "JSON"):
            return json.loads(read_file(find(name).path))

    def data_files(prefix: str) -> list[File]:
        with reading(find(f"{prefix}state.json").path, "a dataset's state"):
            names = [entry["filename"] for entry in load(f"{prefix}state.json")["_data_files"]]
        return [find(prefix + name) for name in names]

    if "dataset_dict.json" in by_name:
        with reading(find("dataset_dict.json").path, "a list of splits"):
            names = [str(name) for name in load("dataset_dict.json")["splits"]]
        splits: dict[str | None, list[File]] = {name: data_files(f"{name}/") for name in names}
    elif "state.json" in by_name and "dataset_info.json" in by_name:
        splits = {None: data_files("")}
    else:
        return None
    empty = [f"split {name!r} has no data files, and was left out" for name in splits if not splits[name]]
    return FileSet(root, {name: members for name, members in splits.items() if members}, warnings=empty)


class _Arrow(TableFile):
    format_name = "Arrow"

    def __init__(self, file: File, options: Options) -> None:
        super().__init__(file, options)
        with self._open() as (self.schema, batches):
            # Mapped batches cost only their headers, and counting them finds a cut-off file at once.
            self.rows = sum(map(len, batches)) if os.path.exists(self.path) else None

    def sample(self, column: str) -> list[object]:
        with self._open() as (_, batches):
            first = next((batch[column][:32] for batch in batches if len(batch)), pa.array([]))
            first.validate(full=True)
            return first.to_pylist()

    def parts(self, split: str | None, fields: list[Field]) -> Iterator[Part]:
        with reading(self.path, self.format_name), self._open() as (_, batches):
            names, first = [field.name for field in fields], 0
            for table in part_sized(batch.select(names) for batch in batches):
                held = partial(self.rows_of, table.to_batches(), fields, first)
                again = None if self.rows is None else partial(self._read, fields, first, first + len(table))
                yield Part(split, held, in_memory=True, read_in_other_process=again, rows=len(table))
                first += len(table)

    def _read(self, fields: list[Field], start: int, stop: int) -> Iterator[Rows]:
        wanted, offset = [], 0
        with reading(self.path, self.format_name), self._open() as (_, batches):
            for batch in batches:
                if offset + len(batch) > start:
                    wanted.append(batch[max(start - offset, 0) : stop - offset])
                if (offset := offset + len(batch)) >= stop:
                    break
        names = [field.name for field in fields]
        return self.rows_of((batch.select(names) for batch in wanted), fields, start)

    @contextmanager
    def _open(self) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
        with pa.memory_map(self.path) if os.path.exists(self.path) else open_file(self.path) as stream:
            is_file = stream.read(len(_FILE_MAGIC)) == _FILE_MAGIC
            stream.seek(0)
            if is_file:
                reader = pa.ipc.open_file(stream)
                yield reader.schema, map(reader.get_batch, range(reader.num_record_batches))
            else:
                reader = pa.ipc.open_stream(stream)
                yield reader.schema, iter(reader)
