"""Infers splits from file and folder names, by the rules of the Hugging Face Hub."""

import re
from typing import TypeVar

from fastimg.errors import SourceError
from fastimg.format.manifest import SPLIT_SYNONYMS
from fastimg.sources.file_types import stem_of
from fastimg.sources.files import File, FileSet, in_natural_order
from fastimg.system.units import counted, listing

# In a file's name the Hub also reads these three as splits. A store's splits of those names stay apart.
SPLIT_WORDS = {**SPLIT_SYNONYMS, "dev": "validation", "eval": "test", "evaluation": "test"}
_SHARDED = re.compile(r"(?P<stem>[\w.]+)-(?P<number>\d{5})-of-(?P<count>\d{5})")
_JOINED = re.compile(rf"(?:^|[^a-z]|coco)({'|'.join(SPLIT_WORDS)})(?=set|list|coco|data|ann|[^a-z]|$)")
_GENERIC_STEMS = ("data", "part", "shard", "dataset")
Value = TypeVar("Value")


def usual_name(split: str | None) -> str | None:
    """The standard spelling of a split's name, such as `validation` for `val`."""
    return SPLIT_SYNONYMS.get(str(split).lower(), split)


def split_in_name(name: str) -> str | None:
    """The split that one file or folder name states, if it states exactly one."""
    splits = {
        SPLIT_WORDS.get(word) for word in re.split(r"[-._ 0-9]+", name.lower().replace("t10k", "test"))
    } - {None}
    return splits.pop() if len(splits) == 1 else None


def stated_split(path: str) -> str | None:
    """The split in the name of a list or an annotation file. It may be part of a word, as in `valSet`."""
    stem = re.sub("(?<=[a-z])(?=[A-Z])", "_", stem_of(path)).lower().replace("test-dev", "test")
    words = _JOINED.findall(stem) if not re.search("train.?val", stem) else []
    return SPLIT_WORDS[words[-1]] if words else None


def split_of(path: str) -> str | None:
    """The split that a path states: by a shard's name, or else by the nearest folder or the file's name."""
    *folders, name = path.split("/")
    sharded = _SHARDED.match(name)
    stem = sharded["stem"] if sharded and sharded["stem"] not in _GENERIC_STEMS else None
    if stem and (folders in ([], ["data"]) or split_in_name(stem)):
        return stem
    return next(filter(None, map(split_in_name, [*reversed(folders), name])), None)


def group_by_split(
    name: str,
    files: list[File],
    *,
    named_by_user: bool = False,
    keep_strays: bool = False,
    as_hub: bool = False,
) -> FileSet:
    """Sorts files into splits by their paths.

    Where only some name a split, the rest are kept under None with `keep_strays`, refused if they were
    `named_by_user`, and otherwise left out. `as_hub` keeps only the files that `datasets` would read.
    """
    splits: dict[str | None, list[File]] = {}
    for file in files if named_by_user else in_natural_order(files):
        splits.setdefault(split_of(file.name), []).append(file)
    warnings = []
    for split, split_files in splits.items() if as_hub else ():
        best = min(map(_rank, split_files))
        if split is not None and (outranked := [file.name for file in split_files if _rank(file) > best]):
            split_files[:] = [file for file in split_files if _rank(file) == best]
            warnings.append(
                f"left out {listing(outranked, 3)}, as `datasets` does: {split!r} is {split_files[0].name} and its like"
            )
    if len(splits) > 1 and None in splits and not keep_strays:
        strays = listing(file.name for file in splits[None])
        if named_by_user:
            raise SourceError(
                f"some files name a split and these don't: {strays}. Say which is which with a mapping, "
                'such as {"train": [...], "test": [...]}, or convert a folder with a subfolder for each.'
            )
        warnings.append(f"left out {counted(len(splits.pop(None)), 'file')} in no split: {strays}")
    return FileSet(name, in_usual_order(splits), warnings=warnings)


def _rank(file: File) -> int:
    """Shards in `data/` outrank a split's folder, which outranks a split in a file's name."""
    *folders, name = file.name.split("/")
    return 0 if folders == ["data"] and _SHARDED.match(name) else 1 if any(map(split_in_name, folders)) else 2


def missing_shards(files: list[File]) -> str | None:
    """A warning if some of the files named like `x-00000-of-00004` are missing."""
    sets: dict[tuple[str, str], set[str]] = {}
    for file in files:
        if match := _SHARDED.search(file.name):
            sets.setdefault((file.name[: match.end("stem")], match["count"]), set()).add(match["number"])
    gaps = [
        f"{len(seen)} of the {int(count)} {stem} files"
        for (stem, count), seen in sets.items()
        if len(seen) < int(count)
    ]
    return f"found only {' and '.join(gaps)}" if gaps else None


def in_usual_order(splits: dict[str | None, Value]) -> dict[str | None, Value]:
    rank: dict[str | None, int] = {"train": 0, "validation": 1, "test": 2}
    return dict(sorted(splits.items(), key=lambda item: rank.get(usual_name(item[0]), 3)))
