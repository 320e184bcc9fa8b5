"""One path pattern of `layout=`, such as `{split}/{label}/*.jpg`."""

import posixpath
import re

from fastimg.errors import UsageError
from fastimg.sources.signatures import is_image_file, stem_of
from fastimg.sources.splits import SPLIT_WORDS, split_in_name
from fastimg.sources.text import composed, shared_start

_TOKEN = re.compile(r"(\{[^{}]*\}|\*\*/|\*\*?)")
_FIELD = re.compile(r"\{([^\W\d]\w*)(?::(d|\*\*))?\}")
_MATCHES = {None: "[^/]+", "d": "[0-9]{1,18}", "**": ".+"}
_WILDCARDS = {"**/": "(?:.*{}/)?", "**": ".*{}", "*": "[^/]*{}"}


class Pattern:
    def __init__(self, column: str, text: str) -> None:
        self.column, self.is_optional = column.removesuffix("?"), column.endswith("?")
        self.text = text
        self._tokens = _TOKEN.split(composed(text).replace("\\", "/").removeprefix("./"))
        self.fields: dict[str, str | None] = {}
        """Each field's kind: `d` for a number, `**` for one that spans folders."""
        for token in self._tokens:
            if match := _FIELD.fullmatch(token):
                self.fields.setdefault(match[1], match[2])
            elif "{" in token or "}" in token:
                raise UsageError(
                    f"the layout pattern {text!r} has {token!r}, and a field is {{name}}, {{name:d}} or {{name:**}}"
                )
        self.literal_length = sum(map(len, self._tokens[::2]))
        self._readings = self._compiled(self.fields)
        self._numbered = self._compiled(self.fields | {"id": "d"}) if "id" in self.fields else None
        self.unclear: list[tuple[str, dict[str, str], dict[str, str]]] = []
        """Paths that it has matched, and that it could have matched in another way."""

    def match(self, path: str) -> dict[str, str] | None:
        """The path's fields, or None. If it fits in two ways, prefers a numeric `id`, then a longer first field."""
        longest, shortest = _match_each(self._readings, composed(path))
        if longest != shortest and self._numbered:
            numbered, other = _match_each(self._numbered, composed(path))
            if numbered is not None and numbered == other:
                return numbered
        if longest is not None and shortest is not None and longest != shortest:
            self.unclear.append((path, longest, shortest))
        return longest

    def _compiled(self, kinds: dict[str, str | None]) -> list[re.Pattern[str]]:
        """The pattern as a greedy and as a lazy regex. A path that they match differently is ambiguous."""
        readings = []
        for lazy in ("", "?"):
            pieces, seen = [], set()
            for index, token in enumerate(self._tokens):
                if match := _FIELD.fullmatch(token):
                    name = match[1]
                    number_edge = (
                        "(?<![0-9])"
                        if kinds[name] == "d" and index > 1 and not self._tokens[index - 1]
                        else ""
                    )
                    pieces.append(
                        f"(?P={name})"
                        if name in seen
                        else f"{number_edge}(?P<{name}>{_MATCHES[kinds[name]]}{lazy})"
                    )
                    seen.add(name)
                elif token in _WILDCARDS:
                    pieces.append(_WILDCARDS[token].format(lazy))
                elif index == len(self._tokens) - 1 and is_image_file(f"x{token}"):
                    stem, _, suffix = token.rpartition(".")
                    pieces.append(rf"{re.escape(stem)}\.(?i:{suffix})")
                else:
                    pieces.append(re.escape(token))
            readings.append(re.compile("".join(pieces), re.DOTALL))
        return readings


def suggested_layout(photo: str, other: str, column: str, label: str | None = None) -> str:
    """A `layout=` for the user to copy, with a field for each piece that a photo's path and its partner's share."""
    folders, stems = (
        [name.split("/")[:-1] for name in (photo, other)],
        [stem_of(name) for name in (photo, other)],
    )
    shared = stems[0] if stems[0] in stems[1] else shared_start(stems).rstrip("-_. ")
    shared = shared or shared_start([stem[::-1] for stem in stems])[::-1].lstrip("-_. ")
    top, fields = posixpath.commonpath(["/".join(own) for own in folders]).split("/")[:-1], dict[str, str]()
    for piece in folders[0]:
        if (
            split_in_name(piece)
            and "{split}" not in fields.values()
            and (piece not in top or piece.lower() in SPLIT_WORDS)
        ):
            fields[piece] = "{split}"
        elif piece == label or (piece not in top and piece in folders[1]):
            fields[piece] = "{label}" if piece == label else f"{{folder{len(fields) + 1}}}"

    def pattern(name: str) -> str:
        *pieces, file = name.split("/")
        for piece, field in fields.items():
            pieces = [
                own.replace(piece, field) if field == "{split}" or own == piece else own for own in pieces
            ]
        return "/".join([*pieces, file.replace(shared, "{id}", 1)])

    return f'layout={{"image": "{pattern(photo)}", "{column}": "{pattern(other)}"}}'


def _match_each(readings: list[re.Pattern[str]], path: str) -> list[dict[str, str] | None]:
    return [match.groupdict() if (match := reading.fullmatch(path)) else None for reading in readings]
