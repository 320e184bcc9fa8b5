"""A Hub repository's conventions: the dataset card, configs, loading scripts and automatic parquet copies."""

import posixpath
import re
from collections.abc import Collection, Iterable
from typing import Any

from fastimg.errors import SourceError, UsageError
from fastimg.sources.files import (
    STANDALONE_YAML,
    Feature,
    File,
    FileSet,
    in_natural_order,
    read_file,
    reading,
)
from fastimg.sources.splits import group_by_split
from fastimg.system.units import listing

# ---- Loading scripts, configs and the Hub's parquet copies ----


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


def partial_split_warnings(files: Iterable[File]) -> list[str]:
    matches = (_PARTIAL.search(file.path) or _PARTIAL.search(file.name) for file in files)
    folders = dict.fromkeys(match[1] for match in matches if match)
    remark = "is only the start of its split: the Hub copies at most 5 GB to parquet"
    return [f"{folder!r} {remark}" for folder in folders]


def partial_split_advice(wanted: str, splits: Iterable[str | None]) -> str:
    if f"partial-{wanted}" not in splits:
        return ""
    return f". The Hub has copied only the first 5 GB of it; split='partial-{wanted}' takes those"


# ---- The dataset card ----


_Yaml = dict[str, Any]
"""A mapping from a card. It is unchecked, so code reads it inside `reading`, which reports a wrong type."""
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)\r?\n---", re.DOTALL)
_GLOB_PIECES = {"**/": "(?:.*/)?", "**": ".*", "?": "[^/]"}
_MAX_DOUBLE_STARS = 4
_MAX_DEPTH = 100
_MAX_ALIAS_GROWTH = 1 << 24


class Card:
    """A dataset card: the YAML at the top of README.md, and `.huggingface.yaml`."""

    def __init__(self, files: list[File]) -> None:
        """As in `datasets`, each key of the standalone file replaces the README's."""
        paths = {file.name: file.path for file in files if file.name in ("README.md", STANDALONE_YAML)}
        self._path = ""
        self._yaml: _Yaml = {}
        for name, self._path in sorted(paths.items(), reverse=True):
            text = read_file(self._path).decode("utf-8-sig", "replace")
            if name == "README.md":
                text = match[1] if (match := _FRONT_MATTER.match(text)) else ""
            with reading(self._path, "a dataset card"):
                loaded = _load_yaml(text)
            self._yaml |= loaded if isinstance(loaded, dict) else {}

    def config(self, wanted: str | None, source: str) -> _Yaml | None:
        with reading(self._path, "a dataset card"):
            configs = {str(entry.get("config_name", "default")): entry for entry in self._entries("configs")}
        if not configs:
            return None
        defaults = [name for name, entry in configs.items() if entry.get("default") or name == "default"]
        chosen = choose_config(source, configs, wanted, defaults)
        return {**configs[chosen], "config_name": chosen}

    def files_of(self, config: _Yaml, files: list[File], source: str) -> FileSet:
        with reading(self._path, "a dataset card"):
            folder, entries = config.get("data_dir") or "", config.get("data_files")
            if entries is None:
                return group_by_split(source, _matching(files, folder, "**"), as_hub=True)
            if isinstance(entries, dict):
                entries = [{"split": split, "path": path} for split, path in entries.items()]
            elif isinstance(entries, str) or all(isinstance(entry, str) for entry in entries):
                entries = [{"split": "train", "path": entries}]
            chosen = FileSet(source, {})
            for entry in entries:
                paths, split = entry["path"], entry["split"]
                patterns = [paths] if isinstance(paths, str) else paths
                if matches := [file for pattern in patterns for file in _matching(files, folder, pattern)]:
                    chosen.splits[str(split)] = list(dict.fromkeys(matches))
                else:
                    chosen.warnings.append(f"split {split!r} has no files matching {listing(patterns)}")
        if not chosen.splits:
            raise SourceError(f"{source} lacks the files that its card lists: {'; '.join(chosen.warnings)}")
        return chosen

    def features(self, config: str | None) -> dict[str, Feature]:
        """The images and class labels that `dataset_info` describes."""
        infos = self._entries("dataset_info")
        matching = [info for info in infos if str(info.get("config_name", config)) == (config or "default")]
        if len(infos) == 1 and (config in (None, "default") or "config_name" not in infos[0]):
            matching = infos
        return {name: feature for info in matching for name, feature in self.features_in(info).items()}

    def features_in(self, entry: _Yaml) -> dict[str, Feature]:
        with reading(self._path, "a dataset card"):
            columns = entry.get("features") or []
            features = {column["name"]: _feature(column.get("dtype")) for column in columns}
        return {name: feature for name, feature in features.items() if feature}

    def _entries(self, key: str) -> list[_Yaml]:
        entries = self._yaml.get(key) or []
        entries = entries if isinstance(entries, list) else [entries]
        return [entry for entry in entries if isinstance(entry, dict)]


def _load_yaml(text: str) -> object:
    """Checks depth and size before loading: the C loader recurses, and nested aliases can expand to gigabytes."""
    import yaml

    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    size, sizes = 0, dict[str | None, int]()
    unclosed: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, loader):
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, size))
            size += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = unclosed.pop()
            sizes[anchor] = size - start
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = 1 + len(event.value)
            size += sizes[event.anchor]
        elif isinstance(event, yaml.AliasEvent):
            size += sizes.get(event.anchor, 1)
        if len(unclosed) > _MAX_DEPTH or size > 2 * len(text) + _MAX_ALIAS_GROWTH:
            raise ValueError("its YAML is nested too deeply, or its aliases repeat too much")
    return yaml.load(text, loader)


def _feature(dtype: object) -> Feature | None:
    if dtype == "image":
        return {"_type": "Image"}
    if isinstance(dtype, dict) and "image" in dtype:
        return {"_type": "Image", "mode": (dtype["image"] or {}).get("mode")}
    if isinstance(dtype, dict) and "class_label" in dtype:
        names = dtype["class_label"]["names"]
        if isinstance(names, dict):
            names = [names[key] for key in sorted(names, key=int)]
        return {"_type": "ClassLabel", "names": list(map(str, names))}
    return None


def _matching(files: list[File], folder: str, pattern: str) -> list[File]:
    """The files that match a card's glob pattern, in natural order."""
    pieces = re.findall(r"\*\*/|\*\*|\[[^\]]+\]|.", posixpath.normpath(posixpath.join(folder, pattern)))
    if sum(piece.startswith("**") for piece in pieces) > _MAX_DOUBLE_STARS:
        raise ValueError(f"the pattern {pattern!r:.80} has more than {_MAX_DOUBLE_STARS} of **")
    regex, run, after_star = "", "", False
    for piece in [*pieces, ""]:
        if piece not in ("*", "**", "**/", ""):
            escaped = piece.replace("[!", "[^") if len(piece) > 1 else re.escape(piece)
            run += _GLOB_PIECES.get(piece, escaped)
            continue
        # An atomic group: between two stars only the first match matters, and backtracking takes exponential time.
        regex += run if not after_star else f"(?>[^/]*?{run})" if piece == "*" else f"[^/]*{run}"
        regex, run, after_star = regex + _GLOB_PIECES.get(piece, ""), "", piece == "*"
    return in_natural_order(file for file in files if re.fullmatch(regex, file.name))
