"""Tables with a line for each box."""

import pandas as pd
import pytest
from annotation_files import NAMES, OBJECTS, assert_objects, photos
from helpers import cli, convert, pack, warns
from source_files import CORNERS, LINES, PLAIN, TABLES

import fastimg


@pytest.mark.parametrize("way", ["found", "table", "table beside a folder", "annotations"])
@pytest.mark.parametrize("name", TABLES)
def test_a_row_for_each_image(name, way, tmp_path, converted):
    text, options = TABLES[name]
    table = "boxes.jsonl" if "JSON" in name else "boxes.csv"
    root = pack(tmp_path / "data", photos("" if way == "table" else "images/") | {table: text}, "folder")
    options = options | ({"annotations": table} if way == "annotations" else {})
    store = converted(root / table if way.startswith("table") else root, resize=24, **options)
    column = next(own for own in store.columns if store[own].spec.kind == "image")
    assert_objects(store if column == "image" else store.rename_column(column, "image"))
    assert store.classes == ["__background__", "cat", "dog", "person"]


def test_columns_go_with_the_image_or_with_its_objects(tmp_path, converted):
    root = pack(tmp_path / "data", photos(), "folder")
    rows = [
        (str(root / f"{row}.png"), name, *box, f"farm {row}", line / 8)
        for line, (row, name, box) in enumerate(LINES)
    ]
    frame = pd.DataFrame(rows, columns=["image", "label", "xmin", "ymin", "xmax", "ymax", "farm", "score"])
    frame[:4].to_csv(root / "train.csv", index=False)
    frame[1:2].to_csv(root / "val.csv", index=False)
    store = converted(frame, **CORNERS)
    assert_objects(store, [0, 1, 3])
    assert (store.columns, store[2]["farm"]) == (["image", "objects", "farm"], "farm 3")
    assert store[2]["objects"]["score"].tolist() == [2 / 8, 4 / 8, 5 / 8]
    assert_objects(converted(frame, split="train[2:]", **CORNERS), [3])
    assert all(
        len(own["boxes"]) in (2, 3)
        for own in converted(frame[frame.label != "dog"], limit=1, **CORNERS)["objects"]
    )
    both = converted({split: root / f"{split}.csv" for split in ("train", "val")}, **CORNERS)
    assert fastimg.open(both.path, "val")[0]["objects"]["score"].tolist() == [1 / 8]


@pytest.mark.parametrize(
    "change", [pd.DataFrame, pd.DataFrame.convert_dtypes, lambda own: own.astype({"label": "category"})]
)
def test_a_data_frame_with_gaps_and_two_spellings_of_a_path(change, tmp_path, converted):
    root = pack(
        tmp_path / "data",
        photos() | {"t.csv": PLAIN.replace("No finding", "").replace("class", "label")},
        "folder",
    )
    frame = pd.read_csv(root / "t.csv").rename(columns={"filename": "image"})
    frame["image"] = [f"{root}{'/.' * line}/{name}" for line, name in enumerate(frame["image"])]
    assert_objects(converted(change(frame), **CORNERS))


def test_tables_with_one_header_get_the_same_columns(tmp_path):
    header, *lines = (f"{line},{'0' if at else 'occluded'}" for at, line in enumerate(PLAIN.splitlines()))
    tables = {"train.csv": "\n".join([header, lines[0], lines[4]]), "val.csv": "\n".join([header, lines[1]])}
    root = pack(tmp_path / "data", photos("images/") | tables, "folder")
    assert convert(root / "*.csv", tmp_path / "store", resize=(8, 8), **CORNERS).splits == {
        "train": 1,
        "val": 1,
    }
    convert(root / "val.csv", tmp_path / "store", append=True, split="train", **CORNERS)
    assert_objects(store := fastimg.open(tmp_path / "store", "train"), [0, 1])
    assert store[1]["objects"]["occluded"].tolist() == [0]


def test_several_boxes_in_one_text_and_lists_of_edges(tmp_path, converted):
    root = pack(
        tmp_path / "data", photos() | {"t.csv": "file,boxes,label\n0.png,1 2 3 4;5 6 7 8,cat"}, "folder"
    )
    objects = converted(root / "t.csv", boxes="boxes", box_format="xyxy")[0]["objects"]
    assert (objects["boxes"].tolist(), objects["labels"].tolist()) == ([[1, 2, 3, 4], [5, 6, 7, 8]], [1, 1])
    edges = {
        name: [[box[at] for _, box in own] for own in OBJECTS]
        for at, name in enumerate(CORNERS["boxes"].split(","))
    }
    labels = [[NAMES[label] for label, _ in own] for own in OBJECTS]
    assert_objects(converted({"image": list(photos().values()), "label": labels, **edges}, **CORNERS))


@pytest.mark.parametrize("cell", ["1 2 3", "0 1 2 3 4 0 1 2 3 4 0 1 2 3 4 0 1 2 3 4", "1 2 3 x4"])
def test_a_bad_box_costs_its_image(cell, tmp_path, converted):
    text, options = TABLES["spaces"]
    root = pack(tmp_path / "data", photos() | {"t.csv": f"{text}\n1.png,{cell},dog"}, "folder")
    with pytest.raises(fastimg.SourceError, match=r"1\.png.*object 1: its box is .* not four numbers"):
        converted(root, **options)
    with warns("skipped 1 row"):
        assert_objects(converted(root, on_error="skip", **options), [0, 2, 3])


def test_names_that_contradict_the_options_are_refused(tmp_path, converted):
    root = pack(tmp_path / "data", photos() | {"t.csv": PLAIN}, "folder")
    for options, message in (
        ({"box_format": "xywh"}, 'Give box_format="xyxy"'),
        ({"boxes": "xmin,xmax,ymin,ymax"}, 'give boxes="xmin,ymin,xmax,ymax"'),
        ({"boxes": "xmin,ymin"}, "one, or four"),
        ({"boxes": None, "box_format": None, "annotations": "t.csv"}, "is a table, so boxes="),
    ):
        with pytest.raises(fastimg.Error, match=message):
            converted(root, **CORNERS | options)
    objects = [{"bbox": [{"xmin": 1, "ymin": 1, "xmax": 2, "ymax": 2}], "label": [1]}]
    with pytest.raises(fastimg.UsageError, match='Give box_format="xyxy"'):
        converted({"image": [photos()["0.png"]], "objects": objects}, boxes="objects.bbox", box_format="xywh")


def test_one_box_for_each_image_is_no_cause_for_a_warning(tmp_path):
    root = pack(tmp_path / "data", photos() | {"t.csv": "\n".join(PLAIN.splitlines()[:5])}, "folder")
    assert [convert(source, None, dry_run=True).warnings for source in (root, root / "t.csv")] == [[], []]


def test_the_command_line(tmp_path):
    root = pack(tmp_path / "data", photos("images/") | {"boxes.csv": PLAIN}, "folder")
    flags = ["--boxes", "xmin,ymin,xmax,ymax", "--box-format", "xyxy"]
    assert "train: 4 rows" in cli("convert", root / "boxes.csv", *flags, "--dry-run").stdout
