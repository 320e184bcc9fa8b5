"""`boxes=` on tables, palettes, and what `map`, `export` and `preview` do with both."""

import pickle

import numpy as np
import pyarrow as pa
import pytest
from annotation_files import NAMES, OBJECTS, SIZES, assert_objects, palette_mask, photo, xywh
from damaged_stores import columns_of, read_body, replaced, root_file
from helpers import assert_same, convert, encode, image_array, pixels, warns, write_parquet
from PIL import Image

import fastimg
from fastimg import augment
from fastimg.conversion import shards
from fastimg.conversion.export import export
from fastimg.store.boxes import looks_like_boxes, take_objects
from fastimg.store.files import read_manifest
from fastimg.store.preview import contact_sheet

CLASSES = list(NAMES.values())
IMAGES = [photo(row) for row in range(4)]
BOXES = [[box for _, box in own] for own in OBJECTS]
LABELS = [[list(NAMES).index(label) for label, _ in own] for own in OBJECTS]
MARK = {"boxes": "objects.bbox", "box_format": "xyxy"}


def table(**changes):
    rows = [{"bbox": boxes, "category": labels} for boxes, labels in zip(BOXES, LABELS, strict=True)]
    rows[1] = rows[1] | changes
    return {"image": IMAGES, "objects": rows}


@pytest.mark.parametrize("as_structs", [False, True])
def test_hugging_face_objects_and_their_export(as_structs, converted, tmp_path):
    import datasets
    from datasets import ClassLabel, List, Value

    fields = {
        "bbox": List(Value("int64")),
        "category": ClassLabel(names=CLASSES),
        "pose": ClassLabel(names=["a", "b"]),
    }
    rows = [
        [{"bbox": xywh(box), "category": label, "pose": 1} for box, label in zip(*own, strict=True)]
        for own in zip(BOXES, LABELS, strict=True)
    ]
    rows = rows if as_structs else [{name: [one[name] for one in own] for name in fields} for own in rows]
    feature = List(fields) if as_structs else {name: List(own) for name, own in fields.items()}
    features = datasets.Features({"image": datasets.Image(), "objects": feature})
    dataset = datasets.Dataset.from_dict({"image": IMAGES, "objects": rows}, features)
    store = converted(dataset, boxes="objects.bbox", box_format="XYWH", resize=(20, 16), keep_encoded=True)
    assert_objects(store)

    export(store.path, str(tmp_path / "out"), progress=False)
    back = datasets.Dataset.from_parquet(
        str(next((tmp_path / "out/data").iterdir())), cache_dir=tmp_path / "hf"
    )
    names = {name: back.features["objects"][name].feature.names for name in ("category", "pose")}
    assert names == {"category": CLASSES, "pose": ["a", "b"]}
    # The originals are larger than the boxes are drawn for.
    assert (back[0]["image"].size, back[0]["objects"]["bbox"][0]) == ((16, 20), [2, 2.5, 4, 10])
    assert_objects(converted(tmp_path / "out", boxes="objects.bbox", box_format="xywh"))

    with warns('objects: it looks like boxes, .* boxes="objects.bbox"'):
        unmarked = converted(dataset, resize=16)
    assert (unmarked[0]["objects"], looks_like_boxes(unmarked["objects"])) == (rows[0], "objects.bbox")
    assert (read_manifest(unmarked.path).version, read_manifest(store.path).version) == (1, 2)
    assert_objects(converted(converted(dataset), boxes="objects.bbox", box_format="xywh"))


@pytest.mark.parametrize("box_format", ["xyxy", "xywh", "cxcywh"])
def test_boxes_and_keypoints_agree_with_torchvision(box_format, converted, monkeypatch):
    import torch
    from torchvision import tv_tensors
    from torchvision.transforms.v2 import functional

    monkeypatch.setattr(shards, "_BATCH_ROWS", 7)
    rng = np.random.default_rng(0)
    sizes, counts = rng.integers(20, 40, (30, 2)).tolist(), [0, 0, *rng.integers(0, 5, 28)]
    boxes = [(rng.random((n, 4)) * 3 + [5, 5, 8, 8]).astype(np.float32) for n in counts]
    points = [(rng.random((n, 5, 2)) * 10).astype(np.float32) for n in counts]
    columns = {"image": [pixels(0, size) for size in sizes], "bbox": boxes, "keypoints": points}
    columns["labels"] = [np.arange(n) for n in counts]
    order = rng.permutation(30)
    for resize in (None, 23):
        store = converted(columns, boxes="bbox", box_format=box_format, resize=resize)
        assert store.columns == ["image", "objects"]
        found = take_objects(store.select(order)["objects"], np.arange(30))
        for place, row in enumerate(order):
            theirs = [
                tv_tensors.BoundingBoxes(boxes[row], format=box_format, canvas_size=sizes[row]),
                tv_tensors.KeyPoints(torch.from_numpy(points[row]), canvas_size=sizes[row]),
            ]
            theirs = [functional.resize(own, resize) if resize else own for own in theirs]
            theirs[0] = functional.convert_bounding_box_format(theirs[0], new_format="XYXY")
            for key, expected in zip(("boxes", "keypoints"), theirs, strict=True):
                np.testing.assert_allclose(
                    found.row(place)[key], expected, rtol=0, atol=1e-5 if resize else 0
                )
            assert_same(found.row(place)["labels"], np.arange(counts[row]))


def fractions(row, box):
    return (np.array(box) / np.tile(SIZES[row][::-1], 2)).tolist()


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"bbox": BOXES, "name": [[CLASSES[label] for label in own] for own in LABELS]}, {}),
        ({"bbox": BOXES, "category": LABELS}, {"classes": CLASSES}),
        (
            {"bbox": [own or None for own in BOXES], "category": [own or None for own in LABELS]},
            {"classes": CLASSES},
        ),
        (
            {
                "bbox": [[fractions(row, box) for box in own] for row, own in enumerate(BOXES)],
                "labels": LABELS,
            },
            {"classes": CLASSES, "box_format": "relative_xyxy", "resize": 13},
        ),
        (
            {
                "bbox": [
                    [dict(zip(("y_max", "x_max", "y_min", "x_min"), box[::-1], strict=True)) for box in own]
                    for own in BOXES
                ],
                "labels": LABELS,
            },
            {"classes": CLASSES},
        ),
    ],
    ids=["names", "numbers", "nulls", "fractions", "corners"],
)
def test_boxes_in_a_column_of_their_own(columns, options, converted, tmp_path):
    path = write_parquet(tmp_path / "a.parquet", pa.table({"image": image_array(IMAGES), **columns}))
    assert_objects(converted(path, **{"boxes": "bbox", "box_format": "xyxy"} | options))


def test_one_box_an_image_and_a_stream(converted):
    rows = ({"image": IMAGES[row], "box": BOXES[row][0], "label": row} for row in (0, 1, 3))
    store = converted(rows, boxes="box", box_format="xyxy")
    assert store[:]["label"].tolist() == [0, 1, 3]
    assert [(own["boxes"].tolist(), own["labels"].tolist()) for own in store["objects"]] == [
        (BOXES[row][:1], [row]) for row in (0, 1, 3)
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bbox": [[1, 2, None, 4]]}, r"object 0: its box is \[1, 2, None, 4\]"),
        ({"bbox": [[1, 2, 3, float("inf")]]}, "object 0: its box is"),
        ({"bbox": [[1, 2, 3]]}, "object 0: its box is"),
        ({"category": [1, 2]}, "it has 1 boxes and 2 labels"),
        ({"category": [None]}, "object 0: its label None"),
    ],
)
def test_a_bad_row_is_named_or_skipped(changes, message, converted):
    with pytest.raises(fastimg.SourceError, match=f"row 1, column 'objects': {message}"):
        converted(table(**changes), **MARK)
    with warns("skipped 1 row"):
        assert_objects(converted(table(**changes), **MARK, classes=CLASSES, on_error="skip"), [0, 2, 3])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"box_format": None}, "go together"),
        ({"box_format": "yolo"}, "box_format must be one of"),
        ({"boxes": "object.bbox"}, "only the columns 'image', 'objects'"),
        ({"boxes": "objects.box"}, "has no field 'box'"),
        ({"boxes": "objects"}, "must name lists of four numbers, as in 'objects.bbox'"),
        ({"boxes": None, "box_format": None, "annotations": "a.json"}, "goes with a folder"),
    ],
)
def test_mistakes_in_the_options(options, message, converted):
    with pytest.raises(fastimg.Error, match=message):
        converted(table(), **MARK | options)


def test_the_wrong_format_is_noticed(converted):
    with warns("reach well outside"):
        converted(table(), boxes="objects.bbox", box_format="xywh")
    with warns("1 of its boxes have a negative width"):
        converted(table(bbox=[[9, 9, 4, 4]]), **MARK)
    small = {"image": IMAGES[:1], "objects": [{"bbox": [[0.1, 0.1, 0.5, 0.5]], "category": [0]}]}
    with warns("relative_xywh"):
        converted(small, **MARK)


def test_corners_in_columns_of_their_own_are_reported(converted):
    with warns("xmin: it looks like a box's edge"):
        converted({"image": IMAGES, "xmin": range(4)}, resize=8)


def test_a_damaged_mark_is_refused(tmp_path):
    source = table() | {"label": range(4), "mask": list(map(palette_mask, range(4)))}
    for own in source["objects"]:
        own["keypoints"] = [[1, 2, 2] for _ in own["bbox"]]
    convert(source, path := tmp_path / "store", **MARK)
    changes = [
        *(
            ("objects", {key: value})
            for key in ("boxes", "labels", "keypoints")
            for value in ("category", "bbox", "x")
        ),
        *(("objects", {"keypoint_count": count}) for count in (0, 2, 1 << 40, "1")),
        ("objects", {"box_format": "relative_xyxy"}),
        ("objects", {"has_visibility": False}),
        *(("palette", own) for own in ([], [1], [256, 0, 0], [0] * 771, [None] * 3)),
    ]
    for key, change in changes:
        body = read_body(path)
        column = columns_of(body)["objects" if key == "objects" else "mask"]
        changed = column[key] | change if key == "objects" else change
        if changed != column[key]:
            column[key] = changed
            with replaced(path, {"zarr.json": root_file(body)}):
                for use in (list, lambda store: convert(store, None, dry_run=True, resize=8)):
                    with pytest.raises(fastimg.StoreError, match="damaged"):
                        use(fastimg.open(path))


def test_map_keeps_boxes_marked(converted):
    source = table()
    for own in source["objects"]:
        own["keypoints"] = [[1, 2, 2] for _ in own["bbox"]]
    store = converted(source, **MARK, classes=CLASSES)

    def halve(row):
        row["objects"]["boxes"] /= 2
        row["objects"]["keypoints"] /= 2
        return {"image": row["image"][::2, ::2], "objects": row["objects"]}

    halved = store.map(halve, progress=False)
    assert_objects(halved)
    assert_objects(converted(halved, resize=30))
    renamed = converted(store.rename_column("image", "photo"), resize=30)
    assert_objects(renamed.rename_column("photo", "image"))
    assert [halved[1]["objects"][key].tolist() for key in ("keypoints", "visibility")] == [
        [[[0.5, 1]]],
        [[2]],
    ]
    assert store[1]["objects"]["keypoints"].tolist() == [[[1, 2]]]
    assert store.map(lambda rows: rows, batched=True, progress=False)["objects"] is store["objects"]
    assert_objects(store.filter(lambda row: len(row["objects"]["boxes"]), progress=False), [0, 1, 3])
    with warns("left the boxes in 'objects' where they were"):
        store.map(lambda row: {"image": row["image"][::2]}, progress=False)


@pytest.mark.parametrize("form", ["raw", "original", "jpeg"])
def test_a_mask_keeps_its_palette(form, converted, tmp_path):
    masks = [encode(palette_mask(row, palette=range(27 + 3 * (row == 2)))) for row in range(4)]
    store = converted({"image": IMAGES, "annotation": masks}, pixels=form)
    convert(
        {"image": IMAGES[:1], "annotation": [np.asarray(palette_mask(0))]},
        store.path,
        append=True,
        masks="annotation",
    )
    store = fastimg.open(store.path)
    export(store.path, str(tmp_path / "out"), progress=False)
    flipped = store.map(lambda row: {"annotation": row["annotation"][::-1]}, progress=False)
    for own in (store, converted(store, resize=9), converted(tmp_path / "out"), flipped):
        assert own["annotation"].palette == list(range(30))
        assert set(np.unique(own[1]["annotation"])) == {0, 4, 8}
    assert store["image"].palette is None


def test_doubtful_masks_are_reported(converted):
    masks = [palette_mask(row) for row in range(4)]
    with warns("1 of 4 masks have another palette"):
        converted({"image": IMAGES, "mask": [*masks[:3], palette_mask(3, palette=range(1, 31))]})
    with warns("mask: 2 of its masks have another size .* row 1 has 32×32 for 32×48"):
        converted({"image": IMAGES, "mask": [masks[row] for row in (0, 2, 1, 3)]}, resize=(8, 8))


def test_colour_coded_masks_gain_no_colours(converted):
    mask = palette_mask(0).convert("RGB")
    store = converted({"image": [mask], "label": [mask], "annotation": IMAGES[:1]}, resize=(25, 30))
    assert_same(store[0]["label"], mask.resize((30, 25), Image.Resampling.NEAREST))
    assert_same(store[0]["image"], mask.resize((30, 25), Image.Resampling.BILINEAR))
    photo_like = Image.fromarray(pixels(0, (*SIZES[0], 3)))
    assert_same(store[0]["annotation"], photo_like.resize((30, 25), Image.Resampling.BILINEAR))


def test_preview_draws_boxes_and_masks_over_their_image(converted):
    mask = Image.fromarray(np.pad(np.ones((20, 20), np.uint8), ((92, 0), (92, 0))))
    mask.putpalette([255, 255, 255, 0, 0, 255])
    source = {
        "image": [np.zeros((112, 112, 3), np.uint8)],
        "mask": [mask],
        "box": [[10, 20, 50, 60]],
        "label": [0],
    }
    sheet = np.asarray(contact_sheet(converted(source, boxes="box", box_format="xyxy")))[8:, 8:]
    assert [sheet[100, x].any() for x in (18, 20, 60, 100, 102)] == [False, True, False, True, False]
    assert sheet[200, 200].tolist() == [0, 0, 160]


def test_sizes(converted):
    store = converted({"image": IMAGES, "same": [pixels(0)] * 4, "n": range(4)})
    assert_same(store.select([3, 0]).sizes(), [SIZES[3], SIZES[0]])
    assert_same(store.sizes("same"), [(6, 5)] * 4)
    assert store.select([]).sizes().shape == (0, 2)
    with pytest.raises(fastimg.UsageError, match="one image in each row"):
        store.sizes("n")


def with_a_flat_box(count, **fields):
    """Its first box has no area. `size` and `tags` are about the image, and two long whatever its boxes are."""
    numbers = list(range(count))
    objects = {"bbox": [[0, 0, number, 3] for number in numbers], "category": numbers, "size": [6, 5]}
    return objects | {"tags": ["day", "rain"], "ids": numbers, "names": list(map(str, numbers))} | fields


def sanitized(store):
    (batch,) = fastimg.Loader(store, len(store), transform=[augment.SanitizeBoundingBoxes()])
    return batch["objects"]


@pytest.mark.parametrize("batch_rows", [1, 2, 100])
@pytest.mark.parametrize("counts", [(2, 2, 3), (3, 2, 2), (2, 2, 0)])
def test_the_whole_column_decides_which_fields_go_with_a_box(converted, monkeypatch, batch_rows, counts):
    monkeypatch.setattr(shards, "_BATCH_ROWS", batch_rows)
    whole = converted({"image": [pixels(0)] * 3, "objects": list(map(with_a_flat_box, counts))}, **MARK)
    only_pairs = whole.select([row for row, count in enumerate(counts) if count == 2])
    for store in (only_pairs, whole, pickle.loads(pickle.dumps(only_pairs))):
        for stored, objects in zip(store["objects"], sanitized(store), strict=True):
            assert (list(objects["size"]), objects["tags"]) == ([6, 5], ["day", "rain"])
            kept = stored["labels"][1:].tolist()
            assert objects["labels"].tolist() == objects["ids"].tolist() == kept
            assert objects["names"] == list(map(str, kept))


@pytest.mark.parametrize("batch_rows", [1, 100])
def test_a_field_with_gaps_still_goes_with_its_boxes(converted, monkeypatch, batch_rows):
    monkeypatch.setattr(shards, "_BATCH_ROWS", batch_rows)
    rows = [with_a_flat_box(2), with_a_flat_box(3, ids=None), with_a_flat_box(3, ids=[0, None, 2])]
    store = converted({"image": [pixels(0)] * 3, "objects": rows}, **MARK)
    assert list(store[0]["objects"]["ids"]) == [0, 1]
    assert [objects["ids"] for objects in sanitized(store)] == [[1], None, [None, 2]]
