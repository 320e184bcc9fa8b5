"""A dataset card: the YAML at the top of a Hub repository's README.md."""

import posixpath
import re
from typing import Any

from fastimg.errors import SourceError, UsageError
from fastimg.sources.files import File, FileSet, in_natural_order, read_file, reading
from fastimg.sources.splits import group_by_split
from fastimg.units import listing

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)\r?\n---", re.DOTALL)
_GLOB_PIECES = {"**/": "(?:.*/)?", "**": ".*", "?": "[^/]"}
_MOST_DOUBLE_STARS = 4
_MOST_DEPTH = 100
_MOST_ALIAS_GROWTH = 1 << 24


class Card:
    def __init__(self, readme: File | None) -> None:
        self._path = readme.path if readme else ""
        self._yaml: dict[str, Any] = {}
        if readme and (match := _FRONT_MATTER.match(read_file(readme.path).decode("utf-8-sig", "replace"))):
            with reading(readme.path, "a dataset card"):
                loaded = _load_yaml(match[1])
            self._yaml = loaded if isinstance(loaded, dict) else {}

    def choose_config(self, wanted: str | None, source: str) -> dict[str, Any] | None:
        with reading(self._path, "a dataset card"):
            configs = {str(entry.get("config_name", "default")): entry for entry in self._entries("configs")}
        if not configs:
            return None
        if wanted is None:
            defaults = [name for name, entry in configs.items() if entry.get("default") or name == "default"]
            if len(defaults or configs) > 1:
                raise UsageError(f"{source} has the configs {listing(configs, 50)}. Choose one with config=")
            wanted = next(iter(defaults or configs))
        if wanted not in configs:
            raise UsageError(f"{source} has no config {wanted!r}; it has {listing(configs, 50)}")
        return {**configs[wanted], "config_name": wanted}

    def files_of(self, config: dict[str, Any], files: list[File], source: str) -> FileSet:
        with reading(self._path, "a dataset card"):
            folder, entries = config.get("data_dir") or "", config.get("data_files")
            if entries is None:
                return group_by_split(source, _matching(files, folder, "**"))
            if isinstance(entries, dict):
                entries = [{"split": split, "path": path} for split, path in entries.items()]
            elif isinstance(entries, str) or all(isinstance(entry, str) for entry in entries):
                entries = [{"split": "train", "path": entries}]
            found = FileSet(source, {})
            for entry in entries:
                patterns = [entry["path"]] if isinstance(entry["path"], str) else entry["path"]
                if matches := [file for pattern in patterns for file in _matching(files, folder, pattern)]:
                    found.splits[str(entry["split"])] = list(dict.fromkeys(matches))
                else:
                    found.warnings.append(
                        f"split {entry['split']!r} has no files matching {listing(patterns)}"
                    )
        if not found.splits:
            raise SourceError(
                f"{source} lacks the files that its README.md lists: {'; '.join(found.warnings)}"
            )
        return found

    def features(self, config: str | None) -> dict[str, Any]:
        """Image and class-label features, for data files that don't carry their own."""
        features: dict[str, Any] = {}
        with reading(self._path, "a dataset card"):
            infos = self._entries("dataset_info")
            for info in infos:
                if config is None and len(infos) > 1:
                    break
                if config is None or str(info.get("config_name", config)) == config:
                    features |= {
                        entry["name"]: _feature(entry.get("dtype")) for entry in info.get("features", [])
                    }
        return {name: feature for name, feature in features.items() if feature}

    def _entries(self, key: str) -> list[dict[str, Any]]:
        entries = self._yaml.get(key) or []
        return [
            entry
            for entry in (entries if isinstance(entries, list) else [entries])
            if isinstance(entry, dict)
        ]


def _load_yaml(text: str) -> Any:
    """Measures it first: the C loader recurses for each level, and aliases of aliases can stand for gigabytes."""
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
        if len(unclosed) > _MOST_DEPTH or size > 2 * len(text) + _MOST_ALIAS_GROWTH:
            raise ValueError("its YAML is nested too deeply, or its aliases repeat too much")
    return yaml.load(text, loader)


def _feature(dtype: Any) -> dict[str, Any] | None:
    if dtype == "image":
        return {"_type": "Image"}
    if isinstance(dtype, dict) and "class_label" in dtype:
        names = dtype["class_label"]["names"]
        if isinstance(names, dict):
            names = [names[key] for key in sorted(names, key=int)]
        return {"_type": "ClassLabel", "names": names}
    return None


def _matching(files: list[File], folder: str, pattern: str) -> list[File]:
    pieces = re.findall(r"\*\*/|\*\*|\[[^\]]+\]|.", posixpath.normpath(posixpath.join(folder, pattern)))
    if sum(piece.startswith("**") for piece in pieces) > _MOST_DOUBLE_STARS:
        raise ValueError(f"the pattern {pattern!r:.80} has more than {_MOST_DOUBLE_STARS} of **")
    regex, run, after_star = "", "", False
    for piece in [*pieces, ""]:
        if piece not in ("*", "**", "**/", ""):
            run += _GLOB_PIECES.get(piece) or (
                piece.replace("[!", "[^") if len(piece) > 1 else re.escape(piece)
            )
            continue
        # Between two stars the first fit will do, and trying the others takes exponential time.
        regex += run if not after_star else f"(?>[^/]*?{run})" if piece == "*" else f"[^/]*{run}"
        regex, run, after_star = regex + _GLOB_PIECES.get(piece, ""), "", piece == "*"
    return in_natural_order(file for file in files if re.fullmatch(regex, file.name))
