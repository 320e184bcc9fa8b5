"""Datasets on the Hugging Face Hub: resolves an id to a commit, and downloads the files that are needed."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import quote

from fastimg.errors import SourceError, UsageError, import_extra
from fastimg.format.folder import write_atomically
from fastimg.format.manifest import digest_of, match_split
from fastimg.network import filesystems
from fastimg.network.retries import Failed, Result, retried
from fastimg.options import Options
from fastimg.sources.data_files import choose_files, is_claimed
from fastimg.sources.file_types import extension, is_archive_name, is_documentation
from fastimg.sources.files import File, FileSet, NoDataset, file_at, is_clutter
from fastimg.sources.huggingface.card import PARQUET_BRANCH, ScriptOnly, partial_split_advice
from fastimg.sources.paths import read_files
from fastimg.sources.remote import Unreachable, map_in_threads, session
from fastimg.sources.rows import Source
from fastimg.sources.tables import arrow
from fastimg.store.splits import split_names
from fastimg.system.cache_settings import cache_folder
from fastimg.system.units import listing

# ---- Listing and downloading a repository ----


_COMMIT = re.compile(r"[0-9a-f]{40}")
_CAUSES = {
    "GatedRepoError": "it is gated. Accept its terms on the Hub, and pass token= or log in",
    "RepositoryNotFoundError": "there is no such dataset, or it is private and needs token=",
}
_RepoFiles = dict[str, tuple[int, str]]
"""Each file's size, and the hash that names it in the cache."""


class _NoRevision(SourceError):
    pass


@dataclass(frozen=True)
class Repo:
    """One revision of a dataset repository. If the Hub can't be reached, it is read from Hugging Face's cache."""

    id: str
    revision: str
    token: str | bool | None = field(repr=False)
    commit: str = ""
    why_offline: str | None = None

    def current_commit(self) -> str:
        """Asks the Hub for the revision's commit, with no retries."""
        api, timeout = self._api(), filesystems.TIMEOUT_SECONDS
        return str(api.dataset_info(self.id, revision=self.revision, expand=["sha"], timeout=timeout).sha)

    def resolved(self) -> "Repo":
        """A copy with `commit` set: by the Hub, or offline by Hugging Face's cache."""
        try:
            commit = self._ask(self.current_commit, is_first=True)
        except Unreachable as error:
            if (cached := self._cached_commit()) is None:
                raise Unreachable(f"{error}. Hugging Face's cache doesn't have it either") from error
            return Repo(self.id, self.revision, self.token, cached, str(error.__cause__))
        if not _COMMIT.fullmatch(commit):
            raise SourceError(f"the Hub gave {commit!r:.80} as the commit of {self.id}")
        if self.revision != commit and ".." not in self.revision:
            with suppress(OSError):  # for offline use; the client saves no ref when downloading by commit
                write_atomically(str(self._folder() / "refs" / self.revision), commit)
        return Repo(self.id, self.revision, self.token, commit)

    def files(self) -> tuple[list[File], bool]:
        """The files, whose URLs download when opened, and whether the list is known to be complete."""
        prefix = f"hf://datasets/{self.id}@{self.commit}/"
        session().downloaders[prefix] = self.download
        snapshot, blobs = self._folder() / "snapshots" / self.commit, self._folder() / "blobs"
        files = []
        if (listing := self._listing()) is None:
            for path in filter(Path.is_file, sorted(snapshot.rglob("*"))):
                name = path.relative_to(snapshot).as_posix()
                stamp = path.resolve().name if path.is_symlink() else file_at(str(path)).stamp
                files.append(File(name, prefix + name, path.stat().st_size, stamp))
            return files, False
        for name, (size, blob) in sorted(listing.items()):
            # Offline, a file that this commit didn't change may be cached as a blob with no link to it yet.
            is_unlinked = self.why_offline and not (snapshot / name).exists() and (blobs / blob).is_file()
            files.append(File(name, str(blobs / blob) if is_unlinked else prefix + name, size, blob))
        return files, True

    def download(self, name: str) -> str:
        path = self._hub().try_to_load_from_cache(self.id, name, revision=self.commit, repo_type="dataset")
        if isinstance(path, str):
            return path
        if self.why_offline:
            raise Unreachable(
                f"{self.id}: {name} is not in Hugging Face's cache, and the Hub can't be reached: {self.why_offline}"
            )
        fetch = partial(self._api().hf_hub_download, self.id, name, repo_type="dataset", revision=self.commit)
        return str(self._ask(fetch, name))

    def _listing(self) -> _RepoFiles | None:
        """Saved on disk, as a commit never changes. None if it isn't saved and the Hub can't be reached."""
        saved = os.path.join(cache_folder(), "hub", f"{self._folder().name}-{self.commit}.json")
        with suppress(OSError, ValueError), open(saved, encoding="utf-8") as file:
            return {name: (size, blob) for name, (size, blob) in json.load(file).items()}
        if self.why_offline:
            return None
        listing: _RepoFiles = {}
        url: str | None = f"{_endpoint()}/api/datasets/{self.id}/tree/{quote(self.commit)}?recursive=true"
        while url is not None:
            page, url = self._ask(partial(self._page, url))
            listing |= page
        with suppress(OSError):
            write_atomically(saved, json.dumps(listing))
        return listing

    def _page(self, url: str) -> tuple[_RepoFiles, str | None]:
        """One page of the listing, and the next one's URL. The client's `list_repo_tree` has no timeout."""
        utils = import_extra("huggingface_hub.utils", "hub", "the Hub")
        headers = utils.build_hf_headers(token=self.token)
        response = utils.get_session().get(url, headers=headers, timeout=3 * filesystems.TIMEOUT_SECONDS)
        utils.hf_raise_for_status(response)
        page = {
            str(entry["path"]): (int(entry["size"]), os.path.basename((entry.get("lfs") or entry)["oid"]))
            for entry in response.json()
            if entry["type"] == "file"
        }
        return page, response.links.get("next", {}).get("url")

    def _cached_commit(self) -> str | None:
        if _COMMIT.fullmatch(self.revision):
            return self.revision
        with suppress(OSError):
            commit = (self._folder() / "refs" / self.revision).read_text(encoding="utf-8").strip()
            return commit if _COMMIT.fullmatch(commit) else None
        return None

    def _ask(self, request: Callable[[], Result], name: str = "", *, is_first: bool = False) -> Result:
        start = f"can't fetch {name or 'the list of files'} of {self.id}"
        if is_first:
            start = f"{self.id} is not a local path, and can't be read from the Hub"
        try:
            return retried(request, f"{self.id} on the Hub", is_first=is_first)
        except Failed as error:
            raise Unreachable(f"{start}: {error}") from error
        except OSError as error:
            if (kind := type(error.__cause__).__name__) == "RevisionNotFoundError":
                raise _NoRevision(f"{start}: it has no revision {self.revision!r}") from error
            failure = SourceError if is_first else Unreachable
            raise failure(f"{start}: {_CAUSES.get(kind, error)}") from error

    def _api(self) -> Any:
        return self._hub().HfApi(endpoint=_endpoint(), token=self.token)

    def _hub(self) -> ModuleType:
        purpose = f"{self.id} is not a local path, and reading it from the Hub"
        return import_extra("huggingface_hub", "hub", purpose)

    def _folder(self) -> Path:
        self._hub()
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE, "--".join(["datasets", *self.id.split("/")]))


def _endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


# ---- Choosing the files to read ----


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
    _is_path = _is_file_name(name) or os.path.exists(name.partition("/")[0])
    return name if source.startswith(_PREFIX) or not _is_path else None


@contextmanager
def with_hub_id_hint(source: object) -> Iterator[None]:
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
class RepoSelection:
    """The files of a repository that the options select. None of the data has been downloaded yet."""

    commit: str
    whole: FileSet
    splits: list[str | None]

    @property
    def identity(self) -> str:
        """A digest that stays the same across commits that leave these files and their features unchanged."""

        def described(files: Iterable[File]) -> list[tuple[str, str]]:
            return [(file.name, file.stamp) for file in files if not is_documentation(file.name)]

        whole = self.whole
        splits = whole.splits if self._are_trees() else self.splits
        files = [(split, described(whole.splits[split])) for split in splits]
        return digest_of([files, described(whole.tables), whole.features, whole.config_features])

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
            return map_in_threads(
                lambda file: file_at(session().local_copy(file.path), file.name), files, most=4
            )

        files = {split: downloaded(self.whole.splits[split]) for split in splits}
        return read_files(replace(self.whole, splits=files, tables=downloaded(self.whole.tables)), options)

    def _are_trees(self) -> bool:
        return self.whole.has_loose_images or any(is_archive_name(file.name) for file in self.whole.all())

    def _has_own_labels(self, source: Source) -> bool:
        """Whether the labels are independent of the other splits.

        A WebDataset's are. Those of class folders are not, as a split may lack a class.
        """
        named = {**self.whole.features, **self.whole.config_features}
        splits = source.splits.values()
        if self.whole.tables or any(len(split.fields) <= 1 for split in splits):
            return False
        labels = (field for split in splits for field in split.fields if field.classes is not None)
        return all(list(field.classes or ()) == named.get(field.name, {}).get("names") for field in labels)


def choose(name: str, options: Options) -> RepoSelection:
    """Resolves a Hub id, and selects the files for the config and split in `options`."""
    repo = Repo(name, options.revision or "main", options.token).resolved()
    try:
        whole = _data_files(repo, options)
    except ScriptOnly as error:
        if repo.revision != "main":  # the branch is made from main
            raise
        try:
            branch = Repo(name, PARQUET_BRANCH, options.token).resolved()
        except (_NoRevision, Unreachable) as cause:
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
            advice = partial_split_advice(lacking, splits)
            raise UsageError(f"{name} has no split {lacking!r}; it has {listing(splits)}{advice}")
        splits = list(dict.fromkeys(matches))
    return RepoSelection(repo.commit, whole, splits)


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
