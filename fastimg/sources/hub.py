"""Datasets on the Hugging Face Hub, fetched by its own client into its own cache."""

import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from fastimg.errors import Error, SourceError, UsageError, import_extra
from fastimg.format.names import match_split
from fastimg.options import Options
from fastimg.sources import arrow
from fastimg.sources.files import File, file_at, is_clutter
from fastimg.sources.paths import FILE_READERS, choose_files, read_files
from fastimg.sources.rows import Source
from fastimg.sources.signatures import extension
from fastimg.units import listing

_PREFIX = "hf://datasets/"
_ID = re.compile(r"\w[\w.\-]*/\w[\w.\-]*")
_DESCRIPTIONS = ("README.md", "dataset_dict.json", "state.json")


def repo_id(source: object) -> str | None:
    """The Hub id that `source` is, unless it looks more like a mistyped path."""
    if not isinstance(source, str):
        return None
    name = source.removeprefix(_PREFIX).rstrip("/")
    if not _ID.fullmatch(name):
        return None
    is_file = extension(name) in ("zarr", "npy", "txt", "json", "gz") or any(
        own.claims(name) for own in FILE_READERS
    )
    is_path = is_file or os.path.exists(name.partition("/")[0])
    return name if source.startswith(_PREFIX) or not is_path else None


def _client(repo: str, options: Options) -> Any:
    hub = import_extra("huggingface_hub", "hub", f"{repo} is not a local path, and reading it from the Hub")
    return hub.HfApi(endpoint=os.environ.get("HF_ENDPOINT"), token=options.token)


def current_commit(repo: str, options: Options) -> str | None:
    """None if the Hub can't be asked, so that what was converted before still opens offline."""
    try:
        return str(_client(repo, options).dataset_info(repo, revision=options.revision, timeout=10).sha)
    except Exception:
        return None


def read(repo: str, options: Options) -> Source:
    with _explained(repo, options):
        api = _client(repo, options)
        info = api.dataset_info(repo, revision=options.revision, files_metadata=True)

        def fetch(file: File) -> File:
            return file_at(
                api.hf_hub_download(repo, file.name, repo_type="dataset", revision=info.sha), file.name
            )

        sizes = {entry.rfilename: entry.size or 0 for entry in info.siblings}
        names = [name for name in sorted(sizes) if not any(map(is_clutter, name.split("/")))]
        files = [File(name, name, sizes[name], "") for name in names]
        files = [fetch(file) if os.path.basename(file.name) in _DESCRIPTIONS else file for file in files]
        chosen = arrow.saved_dataset(repo, files) or choose_files(repo, files, options)
        if options.split is not None and None not in chosen.splits:
            split = match_split(options.split, map(str, chosen.splits))
            if split is None:
                raise UsageError(f"{repo} has no split {options.split!r}; it has {listing(chosen.splits)}")
            chosen.splits = {split: chosen.splits[split]}
        with ThreadPoolExecutor(4) as pool:
            fetched = {split: list(pool.map(fetch, members)) for split, members in chosen.splits.items()}
            tables = list(pool.map(fetch, chosen.tables))
    source = read_files(replace(chosen, splits=fetched, tables=tables), options)
    source.identity = lambda: [repo, info.sha]
    return source


@contextmanager
def _explained(repo: str, options: Options) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:
        causes = {
            "GatedRepoError": "it is gated. Accept its terms on the Hub, and pass token= or log in",
            "RevisionNotFoundError": f"it has no revision {options.revision!r}",
            "RepositoryNotFoundError": "there is no such dataset, or it is private and needs token=",
        }
        cause = causes.get(type(error).__name__, f"{type(error).__name__}: {error}")
        raise SourceError(f"{repo} is not a local path, and can't be read from the Hub: {cause}") from error
