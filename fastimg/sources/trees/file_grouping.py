"""Groups the files of one sample: by WebDataset's `key.field` names, or by parallel image and mask folders."""

import re
from collections import Counter
from dataclasses import dataclass, field

import pyarrow as pa

from fastimg.sources.file_types import IMAGE_EXTENSIONS, extension, stem_of, without_extension
from fastimg.sources.trees.containers import Member, is_image
from fastimg.sources.trees.folder_roles import _MASK_FOLDERS, IMAGE_FOLDERS, FolderRole

_MAX_FIELDS = 64
_FIELD_NAME = re.compile(r"[A-Za-z_][\w-]*")


@dataclass
class GroupedFiles:
    """The files of each sample, by column. The first column is an image."""

    names: list[str]
    """A name for each sample, from which its split, class and order are inferred."""
    columns: dict[str, list[Member | None]]
    images: list[str] = field(default_factory=lambda: ["image"])
    """The names of the columns that hold images."""
    in_archive_order: bool = False
    """The files were grouped by WebDataset keys, so the rows keep the archive's order."""
    unused: list[Member] = field(default_factory=list)
    """The files that belong to no sample."""
    keep_order: bool = False
    """The caller listed the files one by one."""
    values: dict[str, pa.Array] = field(default_factory=dict)
    roles: list[FolderRole] | None = None
    """Each row's split and class, where `layout=` gives them."""
    optional: frozenset[str] = frozenset()
    """Columns that a row needn't have."""
    masks: list[str] = field(default_factory=lambda: ["mask"])
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def group_samples(members: list[Member], *, by_key: bool) -> GroupedFiles:
    images = [member for member in members if is_image(member)]
    others = [member for member in members if not is_image(member)]
    grouped = _masks_beside(images, others) or (_by_key(members, images, others) if by_key else None)
    return grouped or GroupedFiles([member.name for member in images], {"image": list(images)}, unused=others)


def _masks_beside(images: list[Member], others: list[Member]) -> GroupedFiles | None:
    """Pairs `images/x.jpg` with `masks/x.png`. None if the folders aren't like that."""
    places: dict[str, tuple[bool, str] | None] = {}
    for folder in {member.folder for member in images}:
        pieces = folder.split("/")
        markers = [piece for piece in pieces if piece.lower() in IMAGE_FOLDERS | _MASK_FOLDERS]
        is_mask = any(piece.lower() in _MASK_FOLDERS for piece in markers)
        rest = "/".join(piece for piece in pieces if piece not in markers)
        places[folder] = (is_mask, rest) if markers else None
    if {place[0] for place in places.values() if place} != {False, True}:
        return None

    photos: list[tuple[str, Member]] = []
    masks: dict[str, Member] = {}
    for member in images:
        if place := places[member.folder]:
            key = f"{place[1]}/{stem_of(member.name)}".lstrip("/")
            if not place[0]:
                photos.append((key, member))
            elif masks.setdefault(re.sub(r"[_-]mask$", "", key), member) is not member:
                return None  # two masks for one image, and no telling which is meant
    pair_with_images = [masks.get(key) for key, _ in photos]
    if 2 * sum(map(bool, pair_with_images)) <= len(masks):
        return None
    used = {*pair_with_images, *(member for _, member in photos)}
    names = [f"{key}.{extension(member.name)}" for key, member in photos]
    columns: dict[str, list[Member | None]] = {
        "image": [member for _, member in photos],
        "mask": pair_with_images,
    }
    unused = [member for member in (*images, *others) if member not in used]
    return GroupedFiles(names, columns, ["image", "mask"], unused=unused)


def _by_key(members: list[Member], images: list[Member], others: list[Member]) -> GroupedFiles | None:
    """Groups `x.jpg`, `x.cls` and `x.json` into a row, as WebDataset does. None if the names aren't like that."""
    inner = _inner_fields(members, images, others)
    if not inner and not _mostly_share_stems(images, others):
        return None

    def key_and_field(member: Member) -> tuple[str, str]:
        stem, suffix = without_extension(member.name), extension(member.name)
        if (word := extension(stem)) in inner:
            return without_extension(stem), word if suffix in IMAGE_EXTENSIONS else f"{word}.{suffix}"
        return stem, suffix

    # PNGs in some samples and JPEGs in others are one column; in the same samples, they are two.
    plain = [member for member in images if key_and_field(member)[1] not in inner]
    counts = Counter((member.container, key_and_field(member)[0]) for member in plain)
    suffixes = {extension(member.name) for member in plain}
    one_image = len(suffixes) == 1 or 2 * sum(count > 1 for count in counts.values()) <= len(counts)
    del plain, counts

    names: list[str] = []
    columns: dict[str, list[Member | None]] = {}
    image_columns: set[str] = set()
    open_rows: dict[str, int] = {}
    container, unused = None, []
    for member in members:
        if member.container is not container:  # keys repeat across shards
            container, open_rows = member.container, {}
        key, name = key_and_field(member)
        if is_image(member):
            name = "image" if one_image and name not in inner else name
            image_columns.add(name)
        if name not in columns and (len(columns) >= _MAX_FIELDS or not name):
            unused.append(member)
            continue
        column, row = columns.setdefault(name, []), open_rows.get(key)
        if row is None or (row < len(column) and column[row] is not None):
            row = open_rows[key] = len(names)
            names.append(key)
        column.extend([None] * (row + 1 - len(column)))
        column[row] = member
    for column in columns.values():
        column.extend([None] * (len(names) - len(column)))

    # A key with no image is a stray file, such as a README, if it has no field that samples have.
    ordered = sorted(columns, key=lambda name: (name not in image_columns, name != "image", name))
    has_image = [any(columns[name][row] for name in image_columns) for row in range(len(names))]
    rows = [row for row in range(len(names)) if has_image[row]]
    strays = [row for row in range(len(names)) if not has_image[row]]
    unused += filter(None, (column[row] for column in columns.values() for row in strays))
    kept = {name: cells for name in ordered if any(cells := [columns[name][row] for row in rows])}
    return GroupedFiles([names[row] for row in rows], kept, list(kept)[: len(image_columns)], True, unused)


def _mostly_share_stems(images: list[Member], others: list[Member]) -> bool:
    """Whether at least half the images have another file that differs only in its extension."""
    if 2 * len(others) >= len(images) and 2 * _with_sidecar(images, others) >= len(images):
        return True
    if len({extension(member.name) for member in images}) == 1:
        return False
    stems = {(member.container, without_extension(member.name)) for member in images}
    return 4 * len(stems) <= 2 * len(images) + len(images) // 5


def _with_sidecar(images: list[Member], others: list[Member]) -> int:
    stems = {without_extension(member.name) for member in others}
    return sum(without_extension(member.name) in stems for member in images)


def _inner_fields(members: list[Member], images: list[Member], others: list[Member]) -> set[str]:
    """Words like `left` in `x.left.png`, as opposed to dots that are part of a key."""
    counts = Counter(
        extension(without_extension(member.name)) for member in members if member.name.count(".") > 1
    )
    words = {word for word in counts if _FIELD_NAME.fullmatch(word)}
    if not words:
        return set()
    image_words = words & {extension(without_extension(member.name)) for member in images}
    if others and _with_sidecar(images, others) == len(images):  # each image is a whole sample as it is
        words -= image_words
    keys: Counter[object] = Counter()
    for member in members:
        stem = without_extension(member.name)
        keys[member.container, without_extension(stem) if extension(stem) in words else stem] += 1
    shared = sum(count > 1 for count in keys.values())
    return {word for word in words if 2 * counts[word] >= shared} if 2 * shared >= len(keys) else set()
