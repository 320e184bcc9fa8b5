"""Parses CSV and space-separated text: detects the delimiter, the header and the column of image names."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from fastimg.errors import SourceError
from fastimg.sources.file_types import IMAGE_EXTENSIONS, is_image_file, stem_of
from fastimg.sources.splits import SPLIT_WORDS, split_in_name
from fastimg.system.units import listing

# ---- Splitting lines into cells ----


TextLine = tuple[int, list[str]]
"""A line's number, and its cells."""

_MAX_CELL_CHARACTERS = 1 << 30
_NAME_THEN_REST = re.compile(rf"(.*?\.(?:{'|'.join(sorted(IMAGE_EXTENSIONS))}))(?:\s+(.*))?", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?\.?\d[-+.\deE]*")


class UnpairedQuotes(SourceError):
    pass


@dataclass(frozen=True)
class Delimited:
    """A CSV dialect."""

    delimiter: str
    width: int
    """The usual number of cells in a row."""
    has_quoting: bool = True

    @classmethod
    def sniff(cls, lines: Sequence[str]) -> "Delimited":
        """Picks the delimiter that gives the most lines the same number of cells."""
        stated = re.fullmatch(r"sep=(.)\s*", lines[0]) if lines else None
        best, best_score = cls(",", 1), (0.5, False)
        for delimiter in stated[1] if stated else "\t;|,":
            try:
                rows = [cells for _, cells in cls(delimiter, 0).rows(lines, "", strict=False)]
            except SourceError:
                continue
            if rows:
                width, count = max(Counter(map(len, rows)).items(), key=lambda pair: (pair[1], pair[0]))
                split_rows = sum(len(cells) > 1 for cells in rows)
                # Where two fit, the wrong one leaves quotes or the other delimiter in the first line.
                score = (count + split_rows) / (2 * len(rows)), not any('"' in cell for cell in rows[0])
                if width > 1 and score > best_score:
                    best, best_score = cls(delimiter, width), score
        return best

    def rows(self, lines: Iterable[str], origin: str, *, strict: bool = True) -> Iterator[TextLine]:
        """Each line that isn't blank."""
        csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))
        reader = csv.reader(
            lines,
            delimiter=self.delimiter,
            skipinitialspace=True,
            strict=strict,
            quoting=csv.QUOTE_MINIMAL if self.has_quoting else csv.QUOTE_NONE,
        )
        first = 1
        try:
            for cells in reader:
                if strict and reader.line_num > first and any(map(self._holds_rows, cells)):
                    raise csv.Error(f"one opens here, and takes in the rows up to line {reader.line_num}")
                cells = [cell.strip() for cell in cells]
                if any(cells) and not (first == 1 and cells[0].startswith("sep=")):
                    yield first, cells
                first = reader.line_num + 1
        except csv.Error as error:
            raise UnpairedQuotes(f"{origin}, line {first}: its quotes don't pair up ({error})") from None

    def _holds_rows(self, cell: str) -> bool:
        """Whether a quoted cell with several lines is really further rows, swallowed by a stray quote."""
        rows = [line.split(self.delimiter) for line in cell.splitlines()[1:] if line.strip()]
        if self.delimiter == "\t":
            return bool(rows) and len(rows[-1]) > 1 and all(len(cells) == self.width for cells in rows[:-1])
        return any(len(cells) > 1 and is_image_file(cells[0]) for cells in rows)


@dataclass(frozen=True)
class SpaceSeparated:
    """Lines such as `my photo.jpg tabby cat`. The name runs to its extension, and the rest is one cell.

    With `has_words`, each word of the rest is a cell.
    """

    delimiter = " "
    has_words: bool = False
    width: int = 2

    def rows(self, lines: Iterable[str], origin: str, *, strict: bool = True) -> Iterator[TextLine]:
        for number, line in enumerate(lines, 1):
            if line := line.strip():
                cells, rest = _name_and_rest(line)
                yield number, cells + (rest.split() if self.has_words else [rest] if rest else [])

    def fitted(self, lines: Iterable[str], titles: Sequence[int]) -> "SpaceSeparated":
        """Decides from all lines whether the rest is one cell or several.

        `titles` has the number of words in each line above the rows, any of which may be a header.
        """
        shapes = set()
        for line in lines:
            if line := line.strip():
                cells, rest = _name_and_rest(line)
                words = rest.split()
                texts = [word for word in words if not (_NUMBER.fullmatch(word) or is_image_file(word))]
                shapes.add((len(cells), len(words), bool(texts), len(words) > 2 and texts in ([], words[:1])))
        widths = {cells + words for cells, words, _, _ in shapes}
        is_table = len(widths) == 1 and (widths <= set(titles) or all(shape[3] for shape in shapes))
        if is_table or not any(shape[2] for shape in shapes):
            return replace(self, has_words=True, width=max(widths, default=1))
        return replace(self, width=max(cells + bool(words) for cells, words, _, _ in shapes))


Dialect = Delimited | SpaceSeparated


def _name_and_rest(line: str) -> tuple[list[str], str]:
    match = _NAME_THEN_REST.fullmatch(line)
    name, rest = (match[1], match[2] or "") if match else (*line.split(maxsplit=1), "")[:2]
    first, _, after = name.partition(" ")
    return [first, after] if first.isdigit() and "/" in after else [name], rest  # CUB numbers its lines


# ---- Finding the header and the column of image names ----


ImageNameTest = Callable[[str], bool]
"""Tells whether a cell names an image that exists."""

NAME_TITLES = ("file_name", "filename", "file", "path", "filepath", "file_path", "image", "image_path", "img")
_LIKE_A_NAME_TITLE = re.compile(r"(^|[^a-z])(id|name)|id$|image|img|file|path")
_LIKE_SPLITS = re.compile(r"(split|partition)s?(?![-_]?\d)")
_TITLE_WORDS = {"id", "name", "image", "img", "file", "path", "filename", "filepath", "imageid", "url"}


@dataclass
class _Header:
    titles: list[str] | None
    first_row: int
    """The line number of the first row."""
    width: int
    skipped: list[TextLine]
    may_be_a_row: bool = False


def normalised_title(title: str) -> str:
    return re.sub(r"[ -]", "_", title.strip().lower())


def first_image_name(lines: Sequence[TextLine], names_image: ImageNameTest) -> tuple[int, int] | None:
    """The indices of the first line that names an image, and of that cell in it."""
    for line_index, (_, cells) in enumerate(lines):
        places = [index for index, cell in enumerate(cells) if is_image_file(cell)]
        if not places and not any(map(_is_name_title, cells)):
            places = [index for index, cell in enumerate(cells) if cell and names_image(cell)]
        if places:
            return line_index, places[0]
    return None


def find_header(lines: Sequence[TextLine], dialect: Dialect, names_image: ImageNameTest) -> _Header:
    """Finds the header among a table's first lines.

    It is a line above the first that names an image, which has a title for each column and doesn't look like a
    row.
    """
    body_start, name_index = first_image_name(lines, names_image) or (len(lines), 0)
    above, body = lines[:body_start], [cells for _, cells in lines[body_start:]]
    width = dialect.width if not body or isinstance(dialect, SpaceSeparated) else max(map(len, body))
    width = max(width, name_index + 1)
    columns = [
        [cells[index] for cells in body if len(cells) > index and cells[index]] for index in range(width)
    ]
    used = [index for index, column in enumerate(columns) if column]
    has_extensions = bool(body) and all(map(is_image_file, columns[name_index]))

    def titles_of(cells: list[str]) -> list[str] | None:
        if isinstance(dialect, SpaceSeparated):
            cells = " ".join(cells).split()
        lacks_first = len(cells) == width - 1 > 1 and has_extensions and name_index == 0
        if lacks_first and not any(map(_is_name_title, cells)):
            return ["file_name", *cells]  # CelebA's header leaves it out
        if isinstance(dialect, SpaceSeparated):
            return cells if len(cells) == width and not cells[0].startswith("#") else None
        is_title = not any(cells[1:]) and any(any(other_cells[1:]) for _, other_cells in lines)
        is_full = len(cells) >= min(width, dialect.width) and not is_title
        return cells if is_full and (not body or len(cells) > used[-1]) else None

    def is_like_rows(cells: list[str]) -> bool:
        return any(
            cell in column or (_is_number(cell) and _are_numbers(column))
            for index, (cell, column) in enumerate(zip(cells, columns, strict=False))
            if cell and index != name_index
        )

    titled, plausible = [], []
    for index, (_, cells) in enumerate(above):
        if found := titles_of(cells):
            if body and any(map(_is_name_title, [found[name_index]] if has_extensions else found)):
                titled.append((index, found))
            if not body or (found[name_index] and (has_extensions or not is_like_rows(found))):
                plausible.append((index, found))
    choice = titled[-1:] or (plausible[-1:] if has_extensions else plausible[:1])
    fallback = (-1, None) if body else (0, lines[0][1])
    chosen, titles = choice[0] if choice else fallback

    def is_row(cells: list[str]) -> bool:
        has_name = len(cells) > name_index and bool(cells[name_index]) and not cells[0].startswith("#")
        fits = len(cells) <= width and bool(titles or width == 1)
        return not body or is_like_rows(cells) or (has_name and not has_extensions and fits)

    first = next((index for index in range(chosen + 1, body_start) if is_row(above[index][1])), body_start)
    first_row = lines[first][0] if first < len(lines) else lines[-1][0] + 1
    skipped = [line for index, line in enumerate(lines[:first]) if index != chosen]
    if titles is None:
        return _Header(None, first_row, width, skipped)
    may_be_a_row = not titled and not has_extensions and _may_be_a_row(titles, columns)
    return _Header(titles, first_row, len(titles), skipped, may_be_a_row)


def _is_name_title(cell: str) -> bool:
    """Whether a cell is a title for names of images: `image_id`, but not `image_5`, `android` or `image.png`."""
    words = re.split(r"[\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", cell).lower())
    return len(words) <= 3 and not _TITLE_WORDS.isdisjoint(words) and not re.search(r"[\d/.]", cell)


def _is_number(cell: str) -> bool:
    return re.fullmatch(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?", cell) is not None


def _are_numbers(column: list[str]) -> bool:
    return bool(column) and all(map(_is_number, column))


def _may_be_a_row(titles: list[str], columns: list[list[str]]) -> bool:
    """Whether the line that was taken as the header could as well be the first row."""
    if any(columns):
        pairs = zip(titles, columns, strict=False)
        return not any(_are_numbers(column) and not _is_number(title) for title, column in pairs)
    # pandas titles unnamed columns 0, 1, 2 and so on.
    counts_columns = list(filter(None, titles)) == list(map(str, range(sum(map(bool, titles)))))
    return all(map(_is_number, filter(None, titles))) and not counts_columns


def find_name_column(
    titles: Sequence[str] | None, columns: Sequence[Sequence[object]], names_image: ImageNameTest, origin: str
) -> int | None:
    """The index of the column that names the images, if any.

    Where images are named by numbers, columns of labels and row numbers seem to name them too, and are ruled
    out.
    """
    ranks = {}
    for index, values in enumerate(columns):
        title = titles[index].lower() if titles else ""
        cells = [str(value) for value in values if value not in (None, "")]
        has_extensions = any(map(is_image_file, cells))
        is_titled = bool(_LIKE_A_NAME_TITLE.search(title))
        if not has_extensions and not any(map(names_image, cells)):
            continue
        if not has_extensions and all(cell.isdecimal() for cell in cells):
            name = title or (stem_of(origin).lower() if len(columns) == 1 else "")
            is_labels = "label" in name or "class" in name
            if is_labels or (titles and not is_titled) or (not titles and len(set(cells)) < len(cells)):
                continue
        ranks[index] = has_extensions, normalised_title(title) in NAME_TITLES, is_titled
    best = [index for index in ranks if ranks[index] == max(ranks.values())]
    if len(best) > 1 and not ranks[best[0]][0]:
        raise SourceError(
            f"{origin}: columns {listing(best)} could each name the images. Call the right one file_name."
        )
    return best[0] if best else None


def default_titles(
    columns: Sequence[Sequence[str]], names_at: int, origin: str
) -> tuple[list[str], str | None]:
    """Titles for a table with no header, and a warning if they may be wrong. The label follows the names."""
    titles = [f"column_{index}" for index in range(len(columns))]
    images = [index for index, cells in enumerate(columns) if all(map(is_image_file, cells))]
    images = [names_at, *(index for index in images if index != names_at)]
    for number, index in enumerate(images, 1):
        titles[index] = "image" if number == 1 else f"image_{number}"
    others = [index for index in range(len(columns)) if index not in images]
    after = [index for index in others if index > names_at]
    # A column before the names may be a mere row number, as in CUB's lists.
    counts_rows = all(cell.isdecimal() and int(cell) - row in (0, 1) for row, cell in enumerate(columns[0]))
    if not others or (not after and counts_rows):
        return titles, None
    label, stem, warning = (after or others)[0], stem_of(origin).lower(), None
    are_numbers = [all(_is_number(cell) for cell in columns[index] if cell) for index in after]
    if are_numbers == [True] * 4 + [False]:  # a box and its class, as keras-retinanet has them
        titles[after[-1]] = "label"
    elif all(cell.lower() in SPLIT_WORDS for cell in columns[label]) and len(set(columns[label])) > 1:
        titles[label] = "split"
    elif _LIKE_SPLITS.search(stem) and ("partition" in stem or split_in_name(stem) is None):
        titles[label] = "partition"
        warning = "its name suggests splits, so its values are kept as 'partition', and not as labels"
    else:
        titles[label] = "label"
        if are_numbers[:2] == [True, True]:
            warning = "it has several numbers after each name, and only the first is taken as the label"
    return titles, warning and f"{warning}. A header line names the columns"


def unique_names(header: Sequence[str]) -> list[str]:
    names: dict[str, None] = {}
    for index, name in enumerate(header):
        name = name or f"column_{index}"
        while name in names:
            name += f"_{index}"
        names[name] = None
    return list(names)
