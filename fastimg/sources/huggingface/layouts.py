"""What Hugging Face's repositories hold besides plain data files: loading scripts, and the Hub's parquet copies."""

import posixpath
import re
from collections.abc import Collection, Iterable

from fastimg.errors import SourceError, UsageError
from fastimg.sources.files import File, FileSet, in_natural_order
from fastimg.system.units import listing

PARQUET_BRANCH = "refs/convert/parquet"
_COPY = re.compile(r"([^/]+)/([^/]+?)(?:-part\d+)?/\d{4}\.parquet")
_PARTIAL = re.compile(r"(?:^|/)(partial-[^/]+)/\d{4}\.parquet$")


class ScriptOnly(SourceError):
    """A repository has a loading script, which is never run, and no data files."""


def is_script_test(name: str) -> bool:
    return posixpath.basename(name) == "dummy_data.zip"


def loading_script(root: str, files: list[File], is_repo: bool) -> str | None:
    """The script's name, which is the repository's. A local folder counts only if it also has a card."""
    script = f"{posixpath.basename(root.rstrip('/'))}.py"
    names = {file.name for file in files if "/" not in file.name}
    return script if script in names and (is_repo or names & {"README.md", "dataset_infos.json"}) else None


def choose_config(root: str, names: Collection[str], wanted: str | None, defaults: Collection[str]) -> str:
    """The wanted config, or else the one default, or else the only one."""
    if wanted is None and len(defaults or names) > 1:
        raise UsageError(f"{root} has the configs {listing(names, 50)}. Choose one with config=")
    if wanted is not None and wanted not in names:
        raise UsageError(f"{root} has no config {wanted!r}; it has {listing(names, 50)}")
    return next(iter(defaults or names)) if wanted is None else wanted


def parquet_copy(root: str, files: list[File], config: str | None, revision: str | None) -> FileSet | None:
    """The files of the Hub's automatic parquet copy, or None if these are something else.

    They are named `config/split/0000.parquet`, with `-part0` and so on after a very large split.
    """
    if revision != PARQUET_BRANCH and not any(_PARTIAL.search(file.name) for file in files):
        return None
    configs: dict[str, dict[str | None, list[File]]] = {}
    for file in in_natural_order(files):
        if match := _COPY.fullmatch(file.name):
            configs.setdefault(match[1], {}).setdefault(match[2], []).append(file)
    if not configs:
        return None
    config = choose_config(root, configs, config or None, configs.keys() & {"default"})
    return FileSet(root, dict(sorted(configs[config].items(), key=lambda item: item[0] != "train")))


def partial_warnings(files: Iterable[File]) -> list[str]:
    matches = (_PARTIAL.search(file.path) or _PARTIAL.search(file.name) for file in files)
    folders = dict.fromkeys(match[1] for match in matches if match)
    remark = "is only the start of its split: the Hub copies at most 5 GB to parquet"
    return [f"{folder!r} {remark}" for folder in folders]


def partial_advice(wanted: str, splits: Iterable[str | None]) -> str:
    if f"partial-{wanted}" not in splits:
        return ""
    return f". The Hub has copied only the first 5 GB of it; split='partial-{wanted}' takes those"
