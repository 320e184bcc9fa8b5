"""Datasets on the Hugging Face Hub: which of a repository's files make the source."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from fastimg.errors import UsageError
from fastimg.format.manifest import digest_of, match_split
from fastimg.options import Options
from fastimg.sources.choosing import choose_files, is_claimed
from fastimg.sources.files import File, FileSet, NoDataset, file_at, is_clutter
from fastimg.sources.huggingface.layouts import PARQUET_BRANCH, ScriptOnly, partial_advice
from fastimg.sources.huggingface.repo import NoRevision, Repo
from fastimg.sources.paths import read_files
from fastimg.sources.remote.session import Unreachable, at_once, session
from fastimg.sources.rows import Source
from fastimg.sources.signatures import extension, is_archive_name
from fastimg.sources.tables import arrow
from fastimg.sources.trees.unused import is_prose
from fastimg.store.splits import split_names
from fastimg.system.units import listing

_PREFIX = "hf://datasets/"
_ID = re.compile(r"\w[\w.\-]*/\w[\w.\-]*")
_OWNERS = {
    "mnist": "ylecun",
    "fashion_mnist": "zalando-datasets",
    "cifar10": "uoft-cs",
    "cifar100": "uoft-cs",
    "food101": "ethz",
    "imagenet-1k": "ILSVRC",
}


def repo_id(source: object) -> str | None:
    """The Hub id that `source` is, unless it looks more like a mistyped path."""
    source = source[0] if isinstance(source, list | tuple) and len(source) == 1 else source
    if not isinstance(source, str):
        return None
    name = source.removeprefix(_PREFIX).rstrip("/")
    if not _ID.fullmatch(name):
        return None
    is_path = _is_file_name(name) or os.path.exists(name.partition("/")[0])
    return name if source.startswith(_PREFIX) or not is_path else None


@contextmanager
def hinting(source: object) -> Iterator[None]:
    """Adds a hint to a `NoDataset` error, where the path may have been meant as a Hub id."""
    try:
        yield
    except NoDataset as error:
        raise NoDataset(f"{error}{_hint(source)}") from None


def _hint(source: object) -> str:
    source = source[0] if isinstance(source, list | tuple) and len(source) == 1 else source
    if not isinstance(source, str) or _is_file_name(source):
        return ""
    if _ID.fullmatch(source):
        return f". The local folder {source.partition('/')[0]!r} hides the Hub's id; for that, write {_PREFIX}{source}"
    if re.fullmatch(r"\w[\w.\-]*", source):
        return f". A Hub id has an owner, as in {_OWNERS.get(source.lower(), 'owner')}/{source.lower()}"
    return ""


def _is_file_name(name: str) -> bool:
    return extension(name) in ("zarr", "npy", "txt", "json", "gz") or is_claimed(name)


def current_commit(name: str, options: Options) -> str | None:
    """The revision's commit. None if one request doesn't get it, so that cached stores still open offline."""
    with suppress(Exception):
        return Repo(name, options.revision or "main", options.token).current_commit()
    return None


@dataclass(frozen=True)
class Choice:
    """The files of a repository that the options select. None of the data has been downloaded yet."""

    commit: str
    whole: FileSet
    splits: list[str | None]

    @property
    def identity(self) -> str:
        """Stays the same through a commit that leaves these files and their features alone."""

        def described(files: Iterable[File]) -> list[tuple[str, str]]:
            return [(file.name, file.stamp) for file in files if not is_prose(file.name)]

        whole = self.whole
        splits = whole.splits if self._are_trees() else self.splits
        files = [(split, described(whole.splits[split])) for split in splits]
        return digest_of([files, described(whole.tables), whole.features, whole.stated_features])

    def read(self, options: Options) -> Source:
        """Downloads the chosen splits, or all of them where the classes come from their folders.

        Loose images are only listed here, and downloaded as they are read.
        """
        all_splits = list(self.whole.splits)
        source = self._read(all_splits if self.whole.has_loose_images else self.splits, options)
        if self._are_trees() and len(source.splits) < len(all_splits) and not self._has_own_labels(source):
            note = "downloaded every split, as their folders share out the labels"
            source = self._read(all_splits, options).reporting([note])
        return replace(source, identity=lambda: [self.whole.name, self.identity])

    def _read(self, splits: list[str | None], options: Options) -> Source:
        def downloaded(files: list[File]) -> list[File]:
            if self.whole.has_loose_images:
                return files
            return at_once(lambda file: file_at(session().local_copy(file.path), file.name), files, most=4)

        files = {split: downloaded(self.whole.splits[split]) for split in splits}
        return read_files(replace(self.whole, splits=files, tables=downloaded(self.whole.tables)), options)

    def _are_trees(self) -> bool:
        return self.whole.has_loose_images or any(is_archive_name(file.name) for file in self.whole.all())

    def _has_own_labels(self, source: Source) -> bool:
        """Whether the labels are independent of the other splits.

        A WebDataset's are. Those of class folders are not, as a split may lack a class.
        """
        named = {**self.whole.features, **self.whole.stated_features}
        splits = source.splits.values()
        if self.whole.tables or any(len(split.fields) <= 1 for split in splits):
            return False
        labels = (field for split in splits for field in split.fields if field.classes is not None)
        return all(list(field.classes or ()) == named.get(field.name, {}).get("names") for field in labels)


def choose(name: str, options: Options) -> Choice:
    repo = Repo(name, options.revision or "main", options.token).resolved()
    try:
        whole = _data_files(repo, options)
    except ScriptOnly as error:
        if repo.revision != "main":  # the branch is made from main
            raise
        try:
            branch = Repo(name, PARQUET_BRANCH, options.token).resolved()
        except (NoRevision, Unreachable) as cause:
            raise ScriptOnly(f"{error} Its branch {PARQUET_BRANCH} can't stand in: {cause}") from None
        whole = _data_files(branch, replace(options, revision=PARQUET_BRANCH))
        whole.notes.append(
            f"{name} has only a loading script, so the Hub's parquet copy in {PARQUET_BRANCH} was read"
        )
    splits = list(whole.splits)
    if options.split is not None and None not in whole.splits:
        wanted = [options.split] if options.split in splits else split_names(options.split)
        matches = [match_split(split, map(str, splits)) for split in wanted]
        if None in matches:
            lacking = wanted[matches.index(None)]
            advice = partial_advice(lacking, splits)
            raise UsageError(f"{name} has no split {lacking!r}; it has {listing(splits)}{advice}")
        splits = list(dict.fromkeys(matches))
    return Choice(repo.commit, whole, splits)


def _data_files(repo: Repo, options: Options) -> FileSet:
    files, is_complete = repo.files()
    files = [file for file in files if not any(map(is_clutter, file.name.split("/")))]
    chosen = arrow.saved_dataset(repo.id, files) or choose_files(repo.id, files, options, is_repo=True)
    offline = "the Hub can't be reached"
    if repo.why_offline:
        chosen.notes.append(f"{offline}, so commit {repo.commit[:8]} was read from Hugging Face's cache")
    if not is_complete:
        chosen.warnings.append(f"{offline}, and Hugging Face's cache may not hold all the files of {repo.id}")
    return chosen
