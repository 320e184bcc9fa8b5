"""`layout=`: groups files into samples by path patterns such as `{split}/{label}/*.jpg`, with no inference."""

import posixpath
import re
from collections.abc import Sequence

import pyarrow as pa

from fastimg.errors import SourceError, UsageError
from fastimg.sources.file_types import extension, is_image_file, stem_of, without_extension
from fastimg.sources.splits import SPLIT_WORDS, split_in_name
from fastimg.sources.text import common_prefix, nfc
from fastimg.sources.trees.containers import Container, KnownSplits, Member, is_image
from fastimg.sources.trees.file_grouping import GroupedFiles
from fastimg.sources.trees.folder_roles import FolderRole
from fastimg.system.units import counted, listing, some

_TOKEN = re.compile(r"(\{[^{}]*\}|\*\*/|\*\*?)")
_FIELD = re.compile(r"\{([^\W\d]\w*)(?::(d|\*\*))?\}")
_MATCHES = {None: "[^/]+", "d": "[0-9]{1,18}", "**": ".+"}
_WILDCARDS = {"**/": "(?:.*{}/)?", "**": ".*{}", "*": "[^/]*{}"}
_Matches = dict[Member, dict[str, str]]


class Pattern:
    """The path pattern for one column."""

    def __init__(self, column: str, text: str) -> None:
        self.column, self.is_optional = column.removesuffix("?"), column.endswith("?")
        self.text = text
        self._tokens = _TOKEN.split(nfc(text).replace("\\", "/").removeprefix("./"))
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
        self._regexes = self._compiled(self.fields)
        self._numbered = self._compiled(self.fields | {"id": "d"}) if "id" in self.fields else None
        self.ambiguous: list[tuple[str, dict[str, str], dict[str, str]]] = []
        """Each path that matched in two ways, with the fields that were taken and the alternative."""

    def match(self, path: str) -> dict[str, str] | None:
        """The path's fields, or None. If it fits in two ways, prefers a numeric `id`, then a longer first field."""
        longest, shortest = _match_all(self._regexes, nfc(path))
        if longest != shortest and self._numbered:
            numbered, other = _match_all(self._numbered, nfc(path))
            if numbered is not None and numbered == other:
                return numbered
        if longest is not None and shortest is not None and longest != shortest:
            self.ambiguous.append((path, longest, shortest))
        return longest

    def _compiled(self, kinds: dict[str, str | None]) -> list[re.Pattern[str]]:
        """The pattern as a greedy and as a lazy regex. A path that they match differently is ambiguous."""
        regexes = []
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
            regexes.append(re.compile("".join(pieces), re.DOTALL))
        return regexes


def suggested_layout(
    pair: tuple[Member, Member], images: list[Member], column: str, label: str | None = None
) -> str:
    """A `layout=` for the user to copy, with a field for each piece that a photo's path and its partner's share."""
    (photo, other), stems = pair, [stem_of(file.name) for file in pair]
    shared = stems[0] if stems[0] in stems[1] else common_prefix(stems).rstrip("-_. ")
    shared = shared or common_prefix([stem[::-1] for stem in stems])[::-1].lstrip("-_. ")
    top, fields = posixpath.commonpath(list({image.folder for image in images})).split("/"), dict[str, str]()
    for piece in filter(None, photo.folder.split("/")):
        is_split = piece.lower() in SPLIT_WORDS or (piece not in top and split_in_name(piece))
        if is_split and "{split}" not in fields.values():
            fields[piece] = "{split}"
        elif piece == label or (piece not in top and piece in other.folder.split("/")):
            fields[piece] = "{label}" if piece == label else f"{{folder{len(fields) + 1}}}"

    def pattern(member: Member) -> str:
        *pieces, file = member.name.split("/")
        suffixes = {extension(image.name) for image in images if image.folder == member.folder}
        if len(suffixes) > 1 and photo.folder != other.folder:
            file = f"{without_extension(file)}.*"
        for piece, field in fields.items():
            is_split = field == "{split}"
            pieces = [text.replace(piece, field) if is_split or text == piece else text for text in pieces]
        return "/".join([*pieces, file.replace(shared, "{id}", 1)])

    return f'layout={{"image": "{pattern(photo)}", "{column}": "{pattern(other)}"}}'


def _match_all(regexes: list[re.Pattern[str]], path: str) -> list[dict[str, str] | None]:
    return [match.groupdict() if (match := regex.fullmatch(path)) else None for regex in regexes]


def samples_from_layout(
    members: list[Member], layout: Sequence[tuple[str, str]], stated: KnownSplits
) -> GroupedFiles:
    """Makes a sample of each image that matches the first pattern. Other columns are joined by their shared fields."""
    first, *others = patterns = _parsed(layout)
    matches = _matches(members, patterns)
    fields = {member: dict(values) for member, values in matches[first].items()}
    columns: dict[str, dict[Member, Member]] = {first.column: {member: member for member in fields}}
    for pattern in others:
        columns[pattern.column] = partners = _partners(matches[first], first, matches[pattern], pattern)
        for photo, member in partners.items():
            fields[photo] = matches[pattern][member] | fields[photo]

    def split_of(photo: Member) -> str | None:
        split = fields[photo].get("split") or stated.get(photo) or stated.get(photo.container)
        return split.lower() if split and split.lower() in SPLIT_WORDS else split

    warnings = [_ambiguity_warning(pattern) for pattern in patterns if pattern.ambiguous]
    photos = list(fields)
    for pattern in others:
        partners = columns[pattern.column]
        # A split may lack a column altogether, as a test split lacks masks.
        splits = set() if pattern.is_optional else set(map(split_of, partners))
        if lacking := [photo for photo in photos if photo not in partners and split_of(photo) in splits]:
            left_out = some(
                [photo.name for photo in lacking], "image", f"with no file for {pattern.column!r}"
            )
            warnings.append(f"left out {left_out}. Calling that column '{pattern.column}?' keeps them")
            photos = [photo for photo in photos if photo in partners or split_of(photo) not in splits]

    used = {member for partners in columns.values() for member in partners.values()}
    if unmatched := [member.name for member in members if member not in used and is_image(member)]:
        warnings.append(f"left out {some(unmatched, 'image', 'that the layout gives no row')}")
    kinds = {name: kind for pattern in reversed(patterns) for name, kind in pattern.fields.items()}
    has_classes = "label" in first.fields and kinds["label"] != "d"
    values = {}
    for name in dict.fromkeys(name for pattern in patterns for name in pattern.fields):
        if name != "split" and not (name == "label" and has_classes):
            texts = pa.array([fields[photo].get(name) for photo in photos], pa.string())
            values[name] = texts.cast("int64") if kinds[name] == "d" else texts
    return GroupedFiles(
        [photo.name for photo in photos],
        {column: list(map(partners.get, photos)) for column, partners in columns.items()},
        [pattern.column for pattern in patterns if is_image(next(iter(matches[pattern])))],
        unused=[member for member in members if member not in used and not is_image(member)],
        values=values,
        roles=[
            FolderRole(split_of(photo), (fields[photo]["label"],) if has_classes else ()) for photo in photos
        ],
        optional=frozenset(pattern.column for pattern in others if pattern.is_optional),
        warnings=warnings,
    )


def _parsed(layout: Sequence[tuple[str, str]]) -> list[Pattern]:
    first, *others = patterns = [Pattern(column, text) for column, text in layout]
    field_names = {name for pattern in patterns for name in pattern.fields}
    names = [*(pattern.column for pattern in patterns), *field_names]
    if repeated := [name for name in set(names) if names.count(name) > 1]:
        raise UsageError(f"in layout=, {repeated[0]!r} names two columns, or a column and a field")
    if first.is_optional:
        raise UsageError("in layout=, the first column gives the rows, so it can't be optional")
    for other in others:
        if first.fields.keys().isdisjoint(other.fields):
            raise UsageError(
                f"the patterns {first.text!r} and {other.text!r} share no field, such as {{id}}, to pair their files by"
            )
    return patterns


def _matches(members: list[Member], patterns: list[Pattern]) -> dict[Pattern, _Matches]:
    """Gives each file to the most literal pattern that fits. Patterns needn't name folders that wrap everything."""
    by_container: dict[Container, list[Member]] = {}
    for member in members:
        by_container.setdefault(member.container, []).append(member)
    matches: dict[Pattern, _Matches] = {pattern: {} for pattern in patterns}
    ranked = sorted(patterns, key=lambda pattern: -pattern.literal_length)
    for contained in by_container.values():
        wrapper, is_matched = "", False
        while not is_matched:
            inside = [member for member in contained if member.name.startswith(wrapper)]
            for member in inside:
                for pattern in ranked:
                    may_fit = pattern is not patterns[0] or is_image(member)
                    if may_fit and (fields := pattern.match(member.name[len(wrapper) :])) is not None:
                        matches[pattern][member], is_matched = fields, True
                        break
            below = (member.name[len(wrapper) :] for member in inside if is_image(member))
            if len(tops := {path[: path.index("/") + 1] for path in below if "/" in path}) != 1:
                break
            wrapper += tops.pop()
    for pattern, fitting in matches.items():
        if not fitting:
            images = [member.name for member in members if is_image(member)]
            raise SourceError(
                f"the layout pattern {pattern.text!r} fits no file. The images have paths such as "
                + listing(images[:: max(1, len(images) // 3)][:3])
            )
        if fitting_images := {member: fields for member, fields in fitting.items() if is_image(member)}:
            matches[pattern] = fitting_images
    return matches


def _partners(photos: _Matches, first: Pattern, files: _Matches, pattern: Pattern) -> dict[Member, Member]:
    """For each of the first column's images, the file with the same values in the fields that both have."""
    shared = [name for name in pattern.fields if name in first.fields]
    numeric = {name for name in shared if "d" in (first.fields[name], pattern.fields[name])}

    def key(fields: dict[str, str]) -> tuple[str, ...]:
        return tuple(fields[name].lstrip("0") if name in numeric else fields[name] for name in shared)

    by_key: dict[tuple[str, ...], Member] = {}
    for member, fields in files.items():
        if (other := by_key.setdefault(key(fields), member)) is not member:
            raise SourceError(
                f"{other.name!r} and {member.name!r} both fit {pattern.text!r} with the same {listing(shared)}, so "
                "either could go with an image. Spell out more of the path, or give both patterns a further field."
            )
    partners = {photo: by_key[key(fields)] for photo, fields in photos.items() if key(fields) in by_key}
    if not partners:
        raise SourceError(
            f"no image has a file for {pattern.column!r}: {first.text!r} gives {next(iter(photos.values()))}, "
            f"and {pattern.text!r} gives {next(iter(files.values()))}"
        )
    owners: dict[Member, Member] = {}
    for photo, member in partners.items():
        if is_image(member) and (other := owners.setdefault(member, photo)) is not photo:
            raise SourceError(
                f"{member.name!r} would go with both {other.name!r} and {photo.name!r}. Give both patterns a field "
                "that tells them apart, or spell out the one that is meant."
            )
    return partners


def _ambiguity_warning(pattern: Pattern) -> str:
    path, taken, other = pattern.ambiguous[0]
    return (
        f"{counted(len(pattern.ambiguous), 'path')} can fit {pattern.text!r} in two ways: {path!r} was read as "
        f"{taken}, and not as {other}. {{name:d}} takes only digits"
    )
