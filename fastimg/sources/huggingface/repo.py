"""One commit of a dataset repository: from the Hub, or from Hugging Face's cache where the Hub can't be reached."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import quote

from fastimg.errors import SourceError, import_extra
from fastimg.format.folder import write_atomically
from fastimg.network import filesystems
from fastimg.network.retries import Failed, Result, retried
from fastimg.sources.files import File, file_at
from fastimg.sources.remote.session import Unreachable, session
from fastimg.system.cache_settings import cache_folder

_COMMIT = re.compile(r"[0-9a-f]{40}")
_CAUSES = {
    "GatedRepoError": "it is gated. Accept its terms on the Hub, and pass token= or log in",
    "RepositoryNotFoundError": "there is no such dataset, or it is private and needs token=",
}
RepoFiles = dict[str, tuple[int, str]]
"""Each file's size, and the hash that names it in the cache."""


class NoRevision(SourceError):
    pass


@dataclass(frozen=True)
class Repo:
    id: str
    revision: str
    token: str | bool | None = field(repr=False)
    commit: str = ""
    why_offline: str | None = None

    def current_commit(self) -> str:
        """One request, with no second try."""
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

    def _listing(self) -> RepoFiles | None:
        """Saved on disk, as a commit never changes. None if it isn't saved and the Hub can't be reached."""
        saved = os.path.join(cache_folder(), "hub", f"{self._folder().name}-{self.commit}.json")
        with suppress(OSError, ValueError), open(saved, encoding="utf-8") as file:
            return {name: (size, blob) for name, (size, blob) in json.load(file).items()}
        if self.why_offline:
            return None
        listing: RepoFiles = {}
        url: str | None = f"{_endpoint()}/api/datasets/{self.id}/tree/{quote(self.commit)}?recursive=true"
        while url is not None:
            page, url = self._ask(partial(self._page, url))
            listing |= page
        with suppress(OSError):
            write_atomically(saved, json.dumps(listing))
        return listing

    def _page(self, url: str) -> tuple[RepoFiles, str | None]:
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
                raise NoRevision(f"{start}: it has no revision {self.revision!r}") from error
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
