"""Each option that a message suggests is copied from it, and must give the right rows with no further warning."""

import json
import re
import warnings

import numpy as np
import pytest
from annotation_files import assert_objects, photos
from helpers import convert, encode, pack, pixels, rows_of, warns
from PIL import Image
from source_files import LINE, TABLES, coco, labelled, mask, photo, xml

import fastimg


def suggestions(source, **options):
    """The options in the warnings, as `(name, value)`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fastimg.DataWarning)
        text = "\n".join(convert(source, None, dry_run=True, **options).warnings)
    found = re.findall(r'(layout|annotations|boxes|box_format)=("[^"]*"|\{".*?"\}|\[".*?"\])', text)
    return [(name, json.loads(value)) for name, value in found]


def numbered(*names):
    return {name: photo(number) for number, name in enumerate(names, 1)}


# Each has its files, and the rows for each pattern that is suggested.
LAYOUTS = {
    "splits with short names": (
        numbered("D-TE/1.png", "D-TR/2.png"),
        [{"D-TE": [(1,)], "D-TR": [(2,)]}, {"train": [(1, "D-TE"), (2, "D-TR")]}],
    ),
    "such splits, with classes": (
        numbered("D-TE/x/1.png", "D-TR/x/2.png", "D-TR/y/3.png"),
        [
            {"D-TE": [(1, "x")], "D-TR": [(2, "x"), (3, "y")]},
            {"train": [(1, "D-TE"), (2, "D-TR"), (3, "D-TR")]},
        ],
    ),
    "classes that were taken as splits": (
        numbered("bullet train/1.png", "test tube/2.png"),
        [{"train": [(1, "bullet train"), (2, "test tube")]}, {"bullet train": [(1,)], "test tube": [(2,)]}],
    ),
    "classes within domains and splits": (
        numbered("train/art/x/1.png", "train/art/y/2.png", "train/photo/x/3.png", "val/art/y/4.png"),
        [{"train": [(1, "x"), (3, "x"), (2, "y")], "val": [(4, "y")]}],
    ),
    "splits within classes": (
        numbered("x/train/1.png", "x/val/2.png", "y/train/3.png"),
        [{"train": [(1, "x"), (3, "y")], "val": [(2, "x")]}],
    ),
    "labels in names": (
        numbered(
            *(f"{split}/{kind}.{n}.png" for split in ("train", "val") for kind in "xy" for n in range(3))
        ),
        [
            {
                split: [(first + 3 * at + n, n, kind) for at, kind in enumerate("xy") for n in range(3)]
                for split, first in (("train", 1), ("val", 7))
            }
        ],
    ),
    "captions": (
        numbered("images/x/1.png", "images/y/2.png") | {"text/1.txt": "one", "text/2.txt": "two"},
        [{"train": [(1, "one", "1", "x"), (2, "two", "2", "y")]}],
    ),
    "masks with no word for it, in regions": (
        numbered("a/in/1.png", "b/in/1.png") | {"a/out/1.png": mask(7), "b/out/1.png": mask(8)},
        [{"train": [(1, 7, "a", "1"), (2, 8, "b", "1")]}],
    ),
    "photos in two formats": (
        numbered("in/1.png", "in/2.jpg") | {"out/1.png": mask(7), "out/2.png": mask(8)},
        [{"train": [(1, 7, "1"), (2, 8, "2")]}],
    ),
    "regions or classes": (
        numbered("a/images/1.png", "b/images/1.png") | {"a/masks/1.png": mask(7), "b/masks/1.png": mask(8)},
        [{"train": [(1, 7, "a", "1"), (2, 8, "b", "1")]}],
    ),
    "masks that are like their photos": (
        {"train/1.png": 1, "train_masks/1.png": 2},
        [{"train": [(1, 2, "1")]}],
    ),
}


@pytest.mark.parametrize("top", ["", "top/"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_suggested_layouts(name, top, tmp_path, converted):
    files, expected = LAYOUTS[name]
    source = pack(tmp_path / "data", {top + path: own for path, own in files.items()}, "zip")
    assert [rows_of(converted(source, layout=layout)) for _, layout in suggestions(source)] == expected


@pytest.mark.parametrize("kind", ["folder", "tar.gz"])
@pytest.mark.parametrize(
    ("photo_name", "mask_name"),
    [
        ("train/images/s{}.png", "train/targets/s{}_target.png"),
        ("images/train/{}.png", "truth/train/{}.png"),
        ("{}.png", "{}_1stHO.png"),
        ("scans/{}.png", "scans/outline-{}.png"),
        ("raw/{}.png", "raw/drawn/{}.png"),
    ],
)
def test_masks_are_known_by_their_pairing(photo_name, mask_name, kind, tmp_path, converted):
    files = {photo_name.format(n): photo(100 + n) for n in range(3)} | {
        mask_name.format(n): mask(n) for n in range(3)
    }
    store = converted(pack(tmp_path / "data", files, kind))
    assert (rows_of(store), store["mask"].spec.kind) == ({"train": [(100, 0), (101, 1), (102, 2)]}, "mask")


def test_a_png_beside_each_jpeg_may_be_its_mask(tmp_path, converted):
    for number, (other, kind) in enumerate([(mask(3), "mask"), (photo(9), "image")]):
        files = {"a.jpg": photo(1), "a.png": other, "b.jpg": photo(2), "b.png": other}
        assert converted(pack(tmp_path / str(number), files, "folder"))["png"].spec.kind == kind


def test_many_masks_for_one_photo_get_no_pattern_that_makes_them_a_class(tmp_path):
    files = {f"{n}/images/{n}.png": photo(9) for n in "ab"} | {
        f"{n}/masks/{m}.png": mask(1) for n in "ab" for m in "xy"
    }
    with warns("'masks' were taken as .* named like masks"):
        convert(source := pack(tmp_path / "data", files, "zip"), None, dry_run=True)
    assert not suggestions(source)


def test_no_pattern_lets_a_mask_become_a_row(tmp_path, converted):
    files = numbered("1.png", "2.png") | {"1_mask.png": mask(7), "1_mask_b.png": mask(8)}
    ((_, layout),) = suggestions(source := pack(tmp_path / "data", files, "zip"))
    with warns("left out 2 images with no file for 'mask'"):
        assert rows_of(converted(source, layout=layout)) == {"train": [(1, 7, "1")]}


@pytest.mark.parametrize(
    ("orientation", "size", "is_doubtful"), [(3, (8, 6), True), (6, (8, 8), True), (6, (6, 8), False)]
)
def test_a_photo_that_exif_turns_without_its_mask(orientation, size, is_doubtful, tmp_path, converted):
    (exif := Image.Exif())[0x112] = orientation
    image = pixels(0, (8, max(size[1], 6) if is_doubtful else 6, 3))
    source = pack(
        tmp_path / "data", {"images/a.png": encode(image, exif=exif), "masks/a.png": mask(1, size)}, "zip"
    )
    with warns("turned only one of the image and its mask.*exif=False" if is_doubtful else None):
        converted(source)
    if is_doubtful:
        assert np.array_equal(converted(source, exif=False)[0]["image"], image)


CAPTIONS = json.dumps(
    {"images": [{"id": 1, "file_name": "a.png"}], "annotations": [{"image_id": 1, "caption": "a kite"}]}
)
SPLIT = {"train/a.png": 1, "val/b.png": 2}
ANNOTATED = {
    "COCO among its other kinds": SPLIT
    | {"train.json": coco("a.png"), "val.json": coco("b.png"), "captions.json": CAPTIONS, "info.json": "{}"},
    "YOLO with Label Studio's notes": labelled("train/images/a.png", "val/images/b.png")
    | {"notes.json": '{"categories": [{"id": 0, "name": "kite"}]}', "classes.txt": "kite"},
    "YOLO and VOC in one folder": SPLIT
    | {"train/a.txt": LINE, "val/b.txt": LINE, "train/a.xml": xml(), "val/b.xml": xml()},
}


@pytest.mark.parametrize("top", ["", "top/"])
@pytest.mark.parametrize("name", ANNOTATED)
def test_suggested_annotations(name, top, tmp_path, converted):
    source = pack(tmp_path / "data", {top + path: own for path, own in ANNOTATED[name].items()}, "folder")
    found = suggestions(source)
    assert len(found) == 1 + ("VOC" in name)
    for option, value in found:
        store = converted(source, **{option: value})
        assert (converted.report.splits, len(store[0]["objects"]["boxes"])) == ({"train": 1, "val": 1}, 1)


@pytest.mark.parametrize("is_source", [False, True])
@pytest.mark.parametrize("name", ["TensorFlow", "Open Images", "no header", "a list as text"])
def test_suggested_boxes(name, is_source, tmp_path, converted):
    text, options = TABLES[name]
    source = pack(tmp_path / "data", photos() | {"t.csv": text}, "folder") / ("t.csv" * is_source)
    is_format_plain = "min" in options["boxes"].lower()
    store = converted(
        source,
        **({} if is_format_plain else {"box_format": options["box_format"]}) | dict(suggestions(source)),
    )
    assert_objects(store if "image" in store.columns else store.rename_column(store.columns[0], "image"))


@pytest.mark.parametrize("line", ["0 .5 .5 1 1 0 0 1 1", "0 .5 .5 1 1 0 0 .9 1 1 .8 1 1 .7"])
def test_the_suggested_kpt_shape(line, tmp_path, converted):
    root = pack(tmp_path / "data", {"images/a.png": 1, "labels/a.txt": line, "classes.txt": "hand"}, "folder")
    with pytest.raises((fastimg.SourceError, fastimg.DataWarning), match="kpt_shape") as caught:
        converted(root, annotations="labels")
    (root / "labels/data.yaml").write_text(re.search(r"kpt_shape: .*\]", str(caught.value))[0])
    store = converted(root, annotations="labels")
    assert (store.classes, store[0]["objects"]["keypoints"][0, :2].tolist()) == (["hand"], [[0, 0], [3, 2]])


LABELME = json.dumps(
    {
        "shapes": [{"label": "kite", "points": [[0, 0], [2, 2]], "shape_type": "rectangle"}],
        "imagePath": "a.png",
    }
)
UNREAD = {
    "CVAT's XML": (
        "all.xml",
        '<?xml version="1.0"?>\n<annotations>\n<image id="0" name="a.png"><box/></image></annotations>',
    ),
    "labelme": ("a.json", LABELME),
    "CreateML": (
        "all.json",
        '[{"image": "a.png", "annotations": [{"label": "kite", "coordinates": {"x": 1, "y": 1}}]}]',
    ),
    "KITTI": (
        "label_2/a.txt",
        "Car 0.00 0 1.85 387.63 181.54 423.81 203.12 1.67 1.87 3.69 -16.53 2.39 58.49 1.57\r\n",
    ),
    "COCO captions": ("all.json", CAPTIONS),
    "COCO panoptic": (
        "all.json",
        CAPTIONS.replace('"caption": "a kite"', '"segments_info": [{"bbox": [0, 0, 1, 1]}]'),
    ),
}


@pytest.mark.parametrize("kind", ["folder", "tar.gz"])
@pytest.mark.parametrize("name", UNREAD)
def test_a_format_that_is_not_read_is_named(name, kind, tmp_path, converted):
    path, text = UNREAD[name]
    source = pack(tmp_path / "data", {"a.png": 1, path: text}, kind)
    with warns(f"it is {name}\\."):
        converted(source)
    assert "annotations=" not in "".join(converted.report.warnings)
    for on_error in ("raise", "skip"):
        with pytest.raises(fastimg.SourceError, match=f"it is {name}\\.") as caught:
            converted(source, annotations=path, on_error=on_error)
        assert "on_error" not in str(caught.value)


def test_skipping_is_not_suggested_where_nothing_would_be_left(tmp_path, converted):
    source = pack(tmp_path / "data", {"a.png": 1, "a.txt": "0 12 24 16 24", "b.png": 2, "b.txt": ""}, "zip")
    for on_error in ("raise", "skip"):
        with pytest.raises(fastimg.SourceError, match=r"not in fractions of the image\. No object at all"):
            converted(source, annotations="*.txt", on_error=on_error)


def test_points_that_a_resize_leaves_behind(converted):
    source = {"image": [photo(1)], "json": [json.loads(LABELME)]}
    assert converted(source)[0]["json"] == source["json"][0]
    with warns("json: it seems to hold points or outlines"):
        converted(source, resize=4)


def test_tables_that_are_nearly_right(tmp_path, converted):
    with pytest.raises(fastimg.SourceError, match=r"metadata\.csv names none of the images: it has no row"):
        converted(pack(tmp_path / "a", {"a.png": 1, "metadata.csv": "file_name,label\n"}, "zip"))
    files = {f"{n}.png": n for n in range(3)} | {
        "metadata.csv": 'file_name,kg\n0.png,2.5\n1.png,"1,250.5"\n2.png,3'
    }
    assert converted(pack(tmp_path / "b", files, "zip"))["kg"][:].tolist() == [2.5, 1250.5, 3]
    files["metadata.csv"] = files["metadata.csv"].replace("1,250.5", "1.250,5")
    with warns("'kg' is mostly numbers, but was kept as text because of '1.250,5'"):
        converted(pack(tmp_path / "c", files, "zip"))
    with pytest.raises(fastimg.SourceError, match="describes no dataset"):
        converted(
            pack(tmp_path / "d", labelled("images/a.png") | {"data.yaml": ""}, "zip"), annotations="data.yaml"
        )
