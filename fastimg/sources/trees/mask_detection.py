"""Detects which images are masks of other images, by names and pixels, so that no mask becomes a row of its own."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fastimg.decoding.pillow import opened
from fastimg.sources.combining import spread_rows
from fastimg.sources.file_types import stem_of
from fastimg.sources.splits import SPLIT_WORDS, split_in_name, split_of
from fastimg.sources.trees.containers import Member, read_together
from fastimg.sources.trees.file_grouping import GroupedFiles
from fastimg.sources.trees.layout_patterns import suggested_layout
from fastimg.system.units import counted, listing

_MASK_WORD = re.compile(
    r"(?i:masks?|annot(ations?|ated)?|label(s|ids)?|ground[-_ ]?truths?|trimaps?|segm(ent(s|ations?)?)?)(?![a-z])"
    r"|(?<![a-z])(gt|GT|ann|segs?|manual)(?![a-z])|_[LP]$"
)
_PHOTO_WORD = re.compile(
    r"(?i:leftimg8bit|(jpeg)?images?|imgs?|photos?|frames?|(?<![a-z])(rgb|sat))(?![a-z])"
)
_SEPARATORS = "-_. "
_PROBED_PAIRS = 3
_MAX_KINDS = 16
_MAX_NAMESAKES = 3
_SAMPLED_IMAGES = 64
_AFFIXED = (r"(?P<core>.+)[-_. ](?P<word>\d*[^\W\d_]+\d?)", r"(?P<word>[^\W\d_]+)[-_. ](?P<core>.+)")
_MAX_PROBED_PIXELS = 1 << 26
ImagePair = tuple[Member, Member]
"""A photo, and what may be its mask."""


class _PixelStats(NamedTuple):
    size: tuple[int, int]
    is_colour: bool
    flatness: float
    """The share of pixels that equal their neighbour."""
    levels: int


_Test = Callable[[_PixelStats, _PixelStats], bool]


def with_masks(samples: GroupedFiles, words: re.Pattern[str] = _MASK_WORD) -> GroupedFiles:
    """Masks that pair up one to one become a column. Others are left out, with a warning."""
    first, *others = (samples.columns[name] for name in samples.images)
    for name, cells in zip(samples.images[1:], others, strict=True):  # as `x.jpg` beside `x.png`
        pairs = [(photo, other) for photo, other in zip(first, cells, strict=True) if photo and other]
        if pairs and name not in samples.masks and are_masks(pairs, _is_same_size_mask):
            samples.masks.append(name)
            samples.notes.append(f"{name}: taken for masks, as its images are flat and of their photos' size")
    if others or "mask" in samples.columns:
        return samples
    images = list(filter(None, first))
    kinds = dict(sorted(named_like_masks(images, words).items(), key=lambda item: -len(item[1]))[:_MAX_KINDS])
    stats = _pixel_stats([pair for pairs in kinds.values() for pair in pairs_to_probe(pairs)])
    kinds = {kind: pairs for kind, pairs in kinds.items() if _most_pass(pairs, stats, _is_mask)}
    if not kinds:
        return _with_unmarked_masks(samples, images, may_pair=words is _MASK_WORD)

    pairs = [pair for kind_pairs in kinds.values() for pair in kind_pairs]
    masks, mask_of = {mask for _, mask in pairs}, dict(pairs)
    rows = [row for row, member in enumerate(images) if member not in masks]
    columns = {name: [cells[row] for row in rows] for name, cells in samples.columns.items()}
    samples = replace(samples, names=[samples.names[row] for row in rows], columns=columns)
    bare = {images[row].folder for row in rows if images[row] not in mask_of}
    unmasked = {split_of(f"{folder}/") for folder in bare}
    masked = {split_of(f"{folder}/") for folder in {photo.folder for photo in mask_of}}
    if len(mask_of) == len(pairs) and None not in unmasked and unmasked.isdisjoint(masked):
        columns["mask"] = [mask_of.get(images[row]) for row in rows]
        return replace(samples, images=[*samples.images, "mask"])
    photo, mask = pairs[0]
    # With an optional column, a mask of another kind that lies among the photos would become a row.
    is_optional = unmasked & masked and (len(kinds) == 1 or photo.folder != mask.folder)
    warning = (
        f"left out {counted(len(masks), 'image')} that look like masks, as they don't pair up one to one with the "
        f"photos: {listing((kind_pairs[0][1].name for kind_pairs in kinds.values()), 3)}. "
        "To keep one kind, give a pattern such as "
        + suggested_layout((photo, mask), images, "mask?" if is_optional else "mask")
    )
    return replace(samples, warnings=[*samples.warnings, warning])


def _with_unmarked_masks(samples: GroupedFiles, images: list[Member], *, may_pair: bool) -> GroupedFiles:
    """Handles masks whose paths have no known mask word, by running `with_masks` again with the words found.

    Two folders with the same file names could also be classes, so that case only gets a warning, unless one
    of the folders has a name such as `images`.
    """
    groups = _unmarked_masks(images)
    sure = [
        (affix, folder)
        for affix, folder, photos in groups
        if affix or not photos or _PHOTO_WORD.search(photos)
    ]
    if sure and may_pair:
        words = "|".join(re.escape(word) for affix, folder in sure for word in (folder, affix) if word)
        return with_masks(samples, re.compile(rf"(?<![^\W\d_])(?:{words})(?![^\W\d_])|{_MASK_WORD.pattern}"))
    for (photo, mask), *_ in list(groups.values())[:1]:
        samples.warnings.append(
            f"the images in {mask.folder!r} look like the masks of those in {photo.folder!r}, and were taken as "
            f"photos. If they are masks, give {suggested_layout((photo, mask), images, 'mask')}"
        )
    return samples


def _is_mask(photo: _PixelStats, mask: _PixelStats) -> bool:
    """A mask is mostly flat, and plainer than its photo."""
    is_plainer = photo.flatness < 0.6 or 4 * mask.levels < photo.levels or photo.is_colour > mask.is_colour
    return mask.flatness >= 0.8 and is_plainer


def are_masks(pairs: Sequence[ImagePair], test: _Test = _is_mask) -> bool:
    return _most_pass(pairs, _pixel_stats(pairs_to_probe(pairs)), test)


def named_like_masks(
    images: list[Member], words: re.Pattern[str] = _MASK_WORD
) -> dict[Hashable, list[ImagePair]]:
    """Pairs each image with a word such as "mask" in its path with its photo, grouped by those words."""
    folders = {member.folder for member in images}
    top = len(posixpath.commonpath(list(folders)))  # folders that hold every image say nothing about masks
    marked = {folder: tuple(match[0] for match in words.finditer(folder[top:])) for folder in folders}
    suspects = [member for member in images if marked[member.folder] or words.search(stem_of(member.name))]
    if len(suspects) in (0, len(images)):
        return {}

    def keys(member: Member, stem: str) -> list[Hashable]:
        """From the closest fit to the loosest."""
        place = _without_generic_words(member.folder, words)
        return [(stem, place), (stem, place[-1:], None), stem]

    photos: dict[Hashable, Member] = {}
    others = set(suspects)
    for member in images:
        stem = stem_of(member.name)
        for spelling in () if member in others else {stem, _split_at_word(stem, _PHOTO_WORD)[0]}:
            for key in keys(member, spelling):
                photos.setdefault(key, member)
    kinds: dict[Hashable, list[ImagePair]] = {}
    for member in suspects:
        stem, rest = _split_at_word(stem_of(member.name), words)
        fits = [*keys(member, stem), *keys(member, _split_at_word(stem, _PHOTO_WORD)[0])]
        if photo := next(filter(None, map(photos.get, fits)), None):
            kinds.setdefault((marked[member.folder], re.sub(r"\d+", "0", rest)), []).append((photo, member))
    return kinds


def _split_at_word(stem: str, words: re.Pattern[str]) -> tuple[str, str]:
    """Splits off a word: `7_mask_1` gives `7` and `mask_1`, and `mask_7` gives `7` and `mask`."""
    if (match := words.search(stem)) is None:
        return stem, ""
    if before := stem[: match.start()].rstrip(_SEPARATORS):
        return before, stem[match.start() :]
    return stem[match.end() :].lstrip(_SEPARATORS), match[0]


@lru_cache(4096)
def _without_generic_words(folder: str, words: re.Pattern[str]) -> tuple[str, ...]:
    """`train` for `train/images`, `trainannot` and `gtFine/train` alike."""
    pieces = (
        split_in_name(rest) or ("" if rest != piece else piece)
        for piece in folder.split("/")
        for rest in [_PHOTO_WORD.sub(" ", words.sub(" ", piece))]
    )
    return tuple(filter(None, pieces))


def _unmarked_masks(images: list[Member]) -> dict[tuple[str, str, str], list[ImagePair]]:
    """Finds masks with no known mask word in their path: flat images with the name and size of a nearby
    photo.

    The key of each group is the word that the masks' names add, the masks' folder and the photos' folder.
    """
    sample = [images[row] for row in spread_rows(len(images), _SAMPLED_IMAGES)]
    namesakes: dict[str, list[Member]] = {stem: [] for image in sample for stem, _ in _stem_variants(image)}
    for image in images:
        if (same_stem := namesakes.get(stem_of(image.name))) is not None:
            same_stem.append(image)
    kinds: dict[tuple[str, str, str], list[ImagePair]] = {}
    for mask in sample:
        for core, affix in _stem_variants(mask):
            near = []
            for photo in namesakes[core]:
                a, b = (set(image.folder.split("/")) for image in (mask, photo))
                if len(a - b) < 2 and len(b - a) < 2 and (affix or (a - b and (a ^ b) - SPLIT_WORDS.keys())):
                    near.append(((affix, "".join(a - b), "".join(b - a)), photo))
            for kind, photo in near if len(near) <= _MAX_NAMESAKES else ():  # more are just numbered alike
                kinds.setdefault(kind, []).append((photo, mask))
    groups = {}
    for (affix, folder, photos), pairs in sorted(kinds.items(), key=lambda item: -len(item[1]))[:_MAX_KINDS]:
        marked = sum(
            affix in stem_of(image.name) and folder in ("", *image.folder.split("/")) for image in sample
        )
        # Looking into a compressed tar costs a pass over it, so there the sizes must suggest it first.
        is_likely = not pairs[0][1].container.is_stream or sum(a.size - 2 * b.size for a, b in pairs) >= 0
        if (
            is_likely
            and len(pairs) >= max(0.9 * marked, len(sample) / 8)
            and are_masks(pairs, _is_same_size_mask)
        ):
            groups[affix, folder, photos] = pairs
    return groups


def _stem_variants(image: Member) -> list[tuple[str, str]]:
    """The stem, and the stem without its last or first word. Each comes with the word that was removed."""
    stem = stem_of(image.name)
    matches = (re.fullmatch(pattern, stem) for pattern in _AFFIXED)
    return [(stem, ""), *((match["core"], match["word"]) for match in matches if match)]


def _is_same_size_mask(photo: _PixelStats, mask: _PixelStats) -> bool:
    return photo.size == mask.size and mask.levels <= 64 and _is_mask(photo, mask)


def pairs_to_probe(pairs: Sequence[ImagePair]) -> list[ImagePair]:
    """The few pairs whose pixels are examined."""
    if pairs[0][0].container.is_stream:  # the first pairs, as a stream is read from its start
        return list(pairs[:_PROBED_PAIRS])
    return [pairs[row] for row in spread_rows(len(pairs), _PROBED_PAIRS)]


def _most_pass(pairs: Sequence[ImagePair], stats: dict[Member, _PixelStats], test: _Test) -> bool:
    """Whether most of the probed pairs pass `test`."""
    votes = Counter(test(stats[a], stats[b]) for a, b in pairs_to_probe(pairs) if a in stats and b in stats)
    return votes[True] > votes[False]


def _pixel_stats(pairs: Sequence[ImagePair]) -> dict[Member, _PixelStats]:
    stats = {}
    for member, content in read_together(member for pair in pairs for member in pair).items():
        # An image that is broken is reported with its row, when it is converted.
        with suppress(Exception), opened(content if isinstance(content, bytes) else b"") as image:
            if image.width * image.height <= _MAX_PROBED_PIXELS:
                is_colour = len(image.getbands()) > 2
                pixels = np.asarray(image.convert("L") if is_colour else image.split()[0])
                rows = pixels[:: max(1, len(pixels) // 128)]
                flatness = float(np.mean(rows[:, 1:] == rows[:, :-1])) if image.width > 1 else 0.0
                stats[member] = _PixelStats(image.size, is_colour, flatness, len(np.unique(rows)))
    return stats
