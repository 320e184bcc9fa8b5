"""One path pattern of `layout=`, such as `{split}/{label}/*.jpg`."""

import posixpath
import re

from fastimg.errors import UsageError
from fastimg.sources.signatures import extension, is_image_file, stem_of, without_extension
from fastimg.sources.splits import SPLIT_WORDS, split_in_name
from fastimg.sources.text import composed, shared_start
from fastimg.sources.trees.members import Member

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
                    needs_edge = kinds[name] == "d" and index > 1 and not self._tokens[index - 1]
                    group = "(?<![0-9])" * needs_edge + f"(?P<{name}>{_MATCHES[kinds[name]]}{lazy})"
                    pieces.append(f"(?P={name})" if name in seen else group)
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


def suggested_layout(
    pair: tuple[Member, Member], images: list[Member], column: str, label: str | None = None
) -> str:
    """A `layout=` for the user to copy, with a field for each piece that a photo's path and its partner's share."""
    (photo, other), stems = pair, [stem_of(file.name) for file in pair]
    shared = stems[0] if stems[0] in stems[1] else shared_start(stems).rstrip("-_. ")
    shared = shared or shared_start([stem[::-1] for stem in stems])[::-1].lstrip("-_. ")
    top, fields = posixpath.commonpath(list({image.folder for image in images})).split("/"), dict[str, str]()
    for piece in filter(None, photo.folder.split("/")):
        is_split = piece.lower() in SPLIT_WORDS or (piece not in top and split_in_name(piece))
        if is_split and "{split}" not in fields.values():
            fields[piece] = "{split}"
        elif piece == label or (piece not in top and piece in other.folder.split("/")):
            fields[piece] = "{label}" if piece == label else f"{{folder{len(fields) + 1}}}"

    def pattern(member: Member) -> str:
        *pieces, file = member.name.split("/")
        suffixes = {extension(own.name) for own in images if own.folder == member.folder}
        if len(suffixes) > 1 and photo.folder != other.folder:
            file = f"{without_extension(file)}.*"
        for piece, field in fields.items():
            is_split = field == "{split}"
            pieces = [own.replace(piece, field) if is_split or own == piece else own for own in pieces]
        return "/".join([*pieces, file.replace(shared, "{id}", 1)])

    return f'layout={{"image": "{pattern(photo)}", "{column}": "{pattern(other)}"}}'


def _match_each(readings: list[re.Pattern[str]], path: str) -> list[dict[str, str] | None]:
    return [match.groupdict() if (match := reading.fullmatch(path)) else None for reading in readings]
