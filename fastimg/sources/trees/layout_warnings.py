"""Warns where a tree's folders and file names may mean something other than what was inferred."""

import re
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator

from fastimg.sources.file_types import extension, stem_of
from fastimg.sources.splits import SPLIT_WORDS, split_in_name
from fastimg.sources.trees.containers import Member, read_together
from fastimg.sources.trees.folder_roles import differ_only_in_split
from fastimg.sources.trees.layout_patterns import suggested_layout
from fastimg.sources.trees.mask_detection import named_like_masks, pairs_to_probe
from fastimg.sources.trees.tree import SplitTable, Tree
from fastimg.system.units import counted, listing

_NOT_A_CLASS = re.compile(
    r"^(masks|annotations|labels|gt[A-Z_].*|(train|val|test)([A-Z]|_?(annot|masks?|labels?)))$"
)
_SHORT_SPLIT = re.compile(r"(?:[-_. ](?i:tr|trn|te|ts|tst|va)|[a-z]T[res])$")  # as in DUTS-TR and imagesTs
_WORD_AND_NUMBER = re.compile(r"(\D*[^\W\d_])([-_. ]*)\d+")
_CAMERA_WORDS = frozenset({"img", "image", "dsc", "dscn", "dscf", "p", "pxl", "photo", "frame", "screenshot"})
_MIN_CLASS_SIZE = 3
_EXAMINED_NAMES = 10_000


def numbered_classes(tree: Tree, tables: Iterable[SplitTable]) -> Iterator[str]:
    """Warns where the folder `10` doesn't get the label 10."""
    classes = tree.classes
    are_used = any(field.classes == tuple(classes) for table in tables for field in table.fields)
    are_numbers = are_used and all(re.fullmatch(r"[0-9]{1,18}", name) for name in classes)
    if are_numbers and any(int(name) != label for label, name in enumerate(classes)):
        yield (
            "the class folders are numbers, and are labelled in text order as in torchvision: "
            f"{listing(classes)} get 0, 1, 2 and so on. classes= sets another order"
        )


def duplicate_images(tables: Iterable[SplitTable]) -> Iterator[str]:
    """Warns if a folder or an archive is there twice. Matches files by name and size, and compares a few of them."""
    images = [image for table in tables for image in table.first_members if isinstance(image, Member)]
    firsts: dict[tuple[int, str], Member] = {}
    pairs = []
    for image in images:
        if (first := firsts.setdefault((image.size, image.name.rpartition("/")[2]), image)) is image:
            continue
        # A copy lies in a folder of the same name, or in one that extends the other's path.
        for candidate in (first, image):
            twin = firsts.setdefault(
                (candidate.size, "/" + "/".join(candidate.name.split("/")[-2:])), candidate
            )
        outer, inner = sorted((first.folder, image.folder))
        if twin is not image or inner.startswith(outer):
            pairs.append((first if twin is image else twin, image))
    # Splits often number their files alike.
    pairs = [(a, b) for a, b in pairs if _without_splits(a) != _without_splits(b)]
    if not pairs or 20 * len(pairs) < len(images):
        return
    contents = read_together(image for pair in pairs_to_probe(pairs) for image in pair)
    is_one_picture = len(pairs) > 1 and len(set(contents.values())) == 1  # a placeholder, and no copy
    if not is_one_picture and all(contents[a] == contents[b] for a, b in pairs_to_probe(pairs)):
        yield (
            f"the source seems to hold {counted(len(pairs), 'image')} twice, such as {pairs[0][0].full_name} and "
            f"{pairs[0][1].full_name}, and both copies became rows. Give only one of the two places as the source"
        )


def _without_splits(image: Member) -> list[str]:
    return ["" if piece.lower() in SPLIT_WORDS else piece for piece in image.path.split("/")]


def misread_folders(tree: Tree, tables: dict[str | None, SplitTable]) -> Iterator[str]:
    """Warns of folders and names that may have been misread. For trees with no list, layout or annotations."""
    samples, classes = tree.samples, tree.classes
    if samples.warnings:  # they are about masks, which other patterns would take for photos
        return
    if "mask" in samples.columns:
        if classes and not samples.in_archive_order and samples.names[0] != tree.photos[0].name:
            photo, mask = next((a, b) for a, b in zip(tree.photos, samples.columns["mask"], strict=True) if b)
            layout = suggested_layout((photo, mask), tree.photos, "mask")
            yield (
                f"the folders {listing(classes, 4)} were taken as classes, so a dataset's target is the label unless "
                f'it is given target="mask". If they are no classes, give {layout}'
            )
        return
    # SUN397 sorts its classes by first letter, and PACS has the same classes in each of its domains.
    below = {role.below[:2] for role in tree.folders.values() if role.below and not role.left_out}
    is_deep = len(below) > len(classes) and min(map(len, below)) > 1
    inner = sorted({folders[1] for folders in below if is_deep})
    if odd := [name for name in (*classes, *tables, *inner) if name and _NOT_A_CLASS.search(name)]:
        groups = named_like_masks(tree.photos).values()
        layouts = [suggested_layout(pairs[0], tree.photos, "mask") for pairs in groups]
        yield (
            f"the folders {listing(odd)} were taken as classes, splits or photos, but are named like masks or splits. "
            f"If so, give {layouts[0] if layouts else 'layout= a pattern for each column'}"
        )
        return
    named = [name for name in classes if split_in_name(name) or _SHORT_SPLIT.search(name)]
    if None in tables and len(named) > 1 and len(classes) <= 8:
        yield (
            f"the folders {listing(classes)} were taken as classes, though {listing(named)} are named like splits. "
            f"{_layout(tree, '{split}/{label}/**' if inner else '{split}/**')} takes them as splits, and "
            f"{_layout(tree, '{label}/**')} as classes"
        )
    elif not classes and (named := _split_folders(tree)) and not differ_only_in_split(named):
        top = next(path for _, path in tree.folders if named[0] in path.split("/")).partition(named[0])[0]
        yield (
            f"the folders {listing(named)} were taken as splits, and could be classes. "
            f'layout="{top}{{label}}/**" takes them as classes, and layout="{top}{{split}}/**" as splits'
        )
    elif inner and (
        len(inner) < len(below) or all(outer == subfolder[0].lower() for outer, subfolder in below)
    ):
        are_splits = None in tables and all(map(split_in_name, inner))
        yield (
            f"the folders {listing(classes, 4)} were taken as the classes, and those inside them, {listing(inner, 4)}, "
            f"as nothing. If those are the {'splits' if are_splits else 'classes'}, give "
            + _layout(tree, "{label}/{split}/**" if are_splits else "*/{label}/**")
        )
    yield from list(filter(None, (_labels_in_names(tree, table) for table in tables.values())))[:1]


def _layout(tree: Tree, rest: str, image: Member | None = None) -> str:
    """Suggests a `layout=`: the folders above an image's class folder (or down to the image), followed by `rest`."""
    image = image or next(photo for photo in tree.photos if tree.role_of(photo).label)
    pieces, role = list(filter(None, image.folder.split("/"))), tree.role_of(image)
    pieces = pieces[: len(pieces) - len(role.below)]
    split = next((piece for piece in pieces if role.split and split_in_name(piece)), None)
    return f'layout="{"/".join([*("{split}" if piece == split else piece for piece in pieces), rest])}"'


def _split_folders(tree: Tree) -> list[str]:
    paths = (path for (stated, path), role in tree.folders.items() if role.split and not stated)
    return sorted({next(filter(split_in_name, path.split("/")), "") for path in paths} - {""})


def _labels_in_names(tree: Tree, table: SplitTable) -> str | None:
    """A warning for unlabelled images with names such as `cat.1.jpg` and `dog.1.jpg`."""
    examined = table.first_members[:: max(1, len(table) // _EXAMINED_NAMES)] if len(table.fields) == 1 else []
    numbered = [
        (image, parts) for image in examined if (parts := _WORD_AND_NUMBER.fullmatch(stem_of(image.name)))
    ]
    words = Counter(parts[1] for _, parts in numbered if parts[1].lower() not in _CAMERA_WORDS)
    are_most = len(words) > 1 and 10 * words.total() >= 9 * len(examined)
    if not are_most or statistics.median(words.values()) < _MIN_CLASS_SIZE:
        return None
    image, parts = numbered[0]
    field = "split" if all(map(split_in_name, words)) else "label"
    return (
        f"the images have no labels, but their names start with {listing(words, 4)}. If those are the {field}s, give "
        + _layout(tree, f"{{{field}}}{parts[2]}{{id:d}}.{extension(image.name)}", image)
    )
