"""Which split a data file belongs to, going by its path as the Hugging Face Hub does."""

import re

from fastimg.errors import SourceError
from fastimg.sources.files import File, FileSet, in_natural_order
from fastimg.units import counted, listing

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_SHARDED = re.compile(r"(?P<stem>[\w.]+)-(?P<number>\d{5})-of-(?P<count>\d{5})")
_GENERIC_STEMS = ("data", "part", "shard", "dataset")


def split_in_name(name: str) -> str | None:
    """The split that one file or folder name states, if it states exactly one."""
    splits = {
        SPLIT_WORDS.get(word) for word in re.split(r"[-._ 0-9]+", name.lower().replace("t10k", "test"))
    } - {None}
    return splits.pop() if len(splits) == 1 else None


def split_of(path: str) -> str | None:
    *folders, name = path.split("/")
    sharded = _SHARDED.match(name)
    stem = sharded["stem"] if sharded and sharded["stem"] not in _GENERIC_STEMS else None
    if stem and (folders in ([], ["data"]) or split_in_name(stem)):
        return stem
    return next(filter(None, map(split_in_name, [*reversed(folders), name])), None)


def group_by_split(name: str, files: list[File], *, named_by_user: bool = False) -> FileSet:
    splits: dict[str | None, list[File]] = {}
    for file in files if named_by_user else in_natural_order(files):
        splits.setdefault(split_of(file.name), []).append(file)
    if len(splits) > 1 and None in splits:
        strays = listing(file.name for file in splits[None])
        if named_by_user:
            raise SourceError(
                f"some files name a split and these don't: {strays}. Say which is which with a mapping, "
                'such as {"train": [...], "test": [...]}, or convert a folder with a subfolder for each.'
            )
        warning = f"left out {counted(len(splits.pop(None)), 'file')} in no split: {strays}"
        return FileSet(name, _train_first(splits), warnings=[warning])
    return FileSet(name, _train_first(splits))


def missing_shards(files: list[File]) -> str | None:
    """Says so if files named `x-00000-of-00004` are not all there."""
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


def _train_first(splits: dict[str | None, list[File]]) -> dict[str | None, list[File]]:
    rank: dict[str | None, int] = {"train": 0, "validation": 1, "test": 2}
    return dict(sorted(splits.items(), key=lambda item: rank.get(item[0], 3)))
