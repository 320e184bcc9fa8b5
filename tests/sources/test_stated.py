"""Splits and classes: options come first, then what the dataset's files state, then its folders."""

import json
import shutil

import pyarrow as pa
import pytest
from helpers import cli, convert, pack, png, warns, write_parquet
from source_files import LINE, coco, labelled, xml

import fastimg

FLAT = {f"images/{name}.png": number for number, name in enumerate("abc", 1)}
FLAT |= {f"labels/{name}.txt": LINE for name in "abc"}
LISTS = {"train.txt": "./images/a.png\n./images/b.png\n", "val.txt": "./images/c.png\n"}
TWO_AND_ONE = {"train": [1, 2], "val": [3]}


@pytest.fixture
def splits(converted):
    def read(source, what=lambda store: [int(row["image"].max()) for row in store], **options):
        path = converted(source, **options).path
        return {split: what(fastimg.open(path, split)) for split in converted.report.splits}

    return read


def class_names(store):
    return [(label := int(row["objects"]["labels"][0]), store.classes[label]) for row in store]


DAYS = labelled("mon/images/a.png", "tue/images/a.png", "fri/images/a.png")
ROBOFLOW = labelled("train/images/a.png", "train/images/b.png", "valid/images/a.png")
NESTED = labelled("images/x/a.png", "images/x/deep/b.png", "images/y/a.png")
# Each has its files, its `annotations=`, its rows, and what the warnings must say.
CASES = {
    "lists": (
        FLAT | {"a.txt": LISTS["train.txt"], "b.txt": LISTS["val.txt"]},
        "train: a.txt\nval: b.txt",
        TWO_AND_ONE,
        None,
    ),
    "lists from Windows": (
        FLAT
        | {
            "a.txt": "\ufeffC:\\d\\images\\b.png\r\n\r\nC:\\d\\images\\a.png\r\n",
            "b.txt": "C:\\d\\images\\c.png".encode("utf-16"),
        },
        "path: C:\\d\ntrain: C:\\d\\a.txt\nval: b.txt",
        TWO_AND_ONE,
        None,
    ),
    "several folders": (DAYS, "train: [mon/images, tue/images]\nval: fri/images\ntest:", TWO_AND_ONE, None),
    "a folder and a list": (
        DAYS | {"t.txt": "tue/images/a.png"},
        "train: [mon, t.txt]\nval: ./fri/images/",
        TWO_AND_ONE,
        None,
    ),
    "a path from elsewhere": (
        NESTED,
        "path: ../datasets/d\ntrain: images/x\nval: images/y",
        TWO_AND_ONE,
        None,
    ),
    "a path from here": (
        {f"d/{name}": own for name, own in NESTED.items()},
        "path: d\ntrain: images/x\nval: images/y",
        TWO_AND_ONE,
        None,
    ),
    "Roboflow": (
        ROBOFLOW,
        "train: ../train/images\nval: ../valid/images\ntest: ../test/images",
        {"train": [1, 2], "valid": [3]},
        None,
    ),
    "Colab": (
        DAYS,
        "train: [/content/d/mon/images, /content/d/tue/images]\nvalidation: /content/d/fri/images",
        {"train": [1, 2], "validation": [3]},
        None,
    ),
    "against its folders' names": (
        ROBOFLOW,
        "train: valid/images\nval: train/images",
        {"train": [3], "valid": [1, 2]},
        None,
    ),
    "a folder that it leaves out": (
        ROBOFLOW | {"test/images/a.png": 4, "test/labels/a.txt": LINE},
        "train: train/images\nval: valid/images",
        {"train": [1, 2], "valid": [3], "test": [4]},
        None,
    ),
    "backgrounds": (
        DAYS | {"empty/images/z.png": 4},
        "train: [mon, tue, empty]\nval: fri",
        {"train": [1, 2, 4], "val": [3]},
        None,
    ),
    "val as train": (
        FLAT,
        "train: images\nval: images",
        {"train": [1, 2, 3], "val": [1, 2, 3]},
        "'train' by .*data.yaml.* 'val' by .*data.yaml.* share 3 images",
    ),
    "a split with no labels": (
        NESTED | {"images/z/a.png": 4},
        "train: [images/x, images/y]\nval: images/z",
        {"train": [1, 2, 3], "val": [4]},
        "'val' lacks 'objects'.*annotations=",
    ),
    "a split that is gone": (
        FLAT,
        "train: images\nval: val/images",
        {"train": [1, 2, 3]},
        "'val/images' for split 'val', and the source has no images",
    ),
    "images in no split": (
        DAYS,
        "train: mon\nval: fri",
        {"train": [1], "val": [3]},
        "1 image with no row in .*data.yaml.*tue/images/a.png'",
    ),
    "lists that disagree with it": (
        FLAT | LISTS | {"a.txt": "images/a.png", "b.txt": "images/b.png\nimages/c.png"},
        "train: a.txt\nval: b.txt",
        {"train": [1], "val": [2, 3]},
        "'val' by .*data.yaml.*not in 'train' by .*train.txt",
    ),
}


@pytest.mark.parametrize(
    ("kind", "annotations"), [("folder", "data.yaml"), ("zip", "data.yaml"), ("tar.gz", "*.txt")]
)
@pytest.mark.parametrize("name", CASES)
def test_the_splits_of_a_yaml_file(name, kind, annotations, tmp_path, splits):
    files, text, expected, warning = CASES[name]
    files = {f"top/{path}": own for path, own in (files | {"data.yaml": f"{text}\nnames: [kite]\n"}).items()}
    if annotations == "*.txt" and "a.txt" in text:
        annotations = "labels"  # a list called a.txt would be taken for a.png's labels
    with warns(warning):
        assert splits(pack(tmp_path / "data", files, kind), annotations=annotations) == expected


def test_a_yaml_file_apart_from_its_dataset(tmp_path, splits):
    root = pack(tmp_path / "moved", NESTED, "folder")
    shutil.copytree(root, tmp_path / "original")
    yaml = tmp_path / "configs" / "kites.yaml"
    yaml.parent.mkdir()
    yaml.write_text(
        f"path: {tmp_path / 'original'}\ntrain: images/x\nval: images/y\nnc: 1\ndownload: exit(1)"
    )
    for source in (root, root / "images", tmp_path / "original"):
        assert splits(source, annotations=yaml) == TWO_AND_ONE


def test_one_folder_of_a_yolo_dataset_keeps_its_split(tmp_path, splits):
    root = pack(
        tmp_path / "data",
        DAYS | {"data.yaml": "train: [mon/images, tue/images]\nval: fri/images\nnc: 1"},
        "folder",
    )
    assert splits(root / "data.yaml") == TWO_AND_ONE
    with pytest.raises(fastimg.UsageError, match=f"{root} has no split 'test'"):
        fastimg.load(root, "test", annotations="data.yaml")
    assert splits(root / "fri", annotations=root / "data.yaml") == {"val": [3]}
    assert splits(root, annotations={"mine": "mon/labels", "val": "tue/labels"}) == {"val": [2], "mine": [1]}
    assert fastimg.load(root, "val", annotations="data.yaml")[0]["image"].max() == 3
    (root / "data.yaml").write_text("train: fri/images\nval: [tue/images, mon/images]\nnc: 1")
    assert fastimg.load(root, "val", annotations="data.yaml")[0]["image"].max() == 2


def test_nc_and_kpt_shape_need_no_names(tmp_path, converted):
    files = {"images/a.png": 1, "labels/a.txt": "1 .5 .5 1 1 0 0 1 1", "yolov8.yaml": "nc: 80\nbackbone: []"}
    root = pack(tmp_path / "data", files | {"data.yaml": "nc: 2\nkpt_shape: [2, 2]"}, "folder")
    store = converted(root, annotations="labels")
    assert (store.classes, store[0]["objects"]["keypoints"].tolist()) == (
        ["class_0", "class_1"],
        [[[0, 0], [3, 2]]],
    )
    assert converted(root, annotations="labels", classes=["a", "b"]).classes == ["a", "b"]
    (root / "data.yaml").write_text("nc: 3\nnames: [a, b]\nkpt_shape: [2, 2]")
    with warns("nc: 3; took the 2 names"):
        converted(root, annotations="labels")
    (root / "data.yaml").write_text("nc: 1\nkpt_shape: [2, 2]")
    with pytest.raises(fastimg.SourceError, match="its class 1 is not one of the 1"):
        converted(root, annotations="labels")


LVIS = {"train2017/a.png": 1, "train2017/b.png": 2, "val2017/c.png": 3}
LVIS |= {"x_train.json": coco("train2017/a.png"), "x_val.json": coco("train2017/b.png", "val2017/c.png")}
VOC = {"JPEGImages/a.png": 1, "JPEGImages/b.png": 2, "Annotations/a.xml": xml(), "Annotations/b.xml": xml()}
STATEMENTS = {
    "LVIS": (LVIS, "x_*.json", {"train": [1], "validation": [2, 3]}, None),
    "LVIS, named": (
        LVIS,
        {"train": "x_train.json", "val": "x_val.json"},
        {"train": [1], "val": [2, 3]},
        None,
    ),
    "LVIS, val alone": (LVIS, "x_val.json", {"validation": [2, 3]}, "1 image with no annotations"),
    "an option over a file's name": (
        LVIS,
        {"a": "x_val.json", "b": "x_train.json"},
        {"a": [2, 3], "b": [1]},
        None,
    ),
    "bare names": (
        LVIS | {"x_val.json": coco("b.png", "c.png")},
        "x_*.json",
        {"train": [1], "validation": [2, 3]},
        None,
    ),
    **{
        name.format("val"): (
            {"a.png": 1, "b.png": 2, name.format("train"): coco("a.png"), name.format("val"): coco("b.png")},
            "*.json",
            {"train": [1], "validation": [2]},
            None,
        )
        for name in ("{}set.json", "coco{}.json", "speed_test_{}.json")
    },
    "trainval": (
        {"a.png": 1, "b.png": 2, "trainval.json": coco("a.png"), "test.json": coco("b.png")},
        "*.json",
        {"trainval": [1], "test": [2]},
        None,
    ),
    "lists from before a folder was renamed": (
        FLAT | {name: own.replace("./images", "data/obj") for name, own in LISTS.items()},
        "labels",
        TWO_AND_ONE,
        None,
    ),
    "lists that fit no image": (
        FLAT | {name: own.replace("png", "jpg") for name, own in LISTS.items()},
        "labels",
        {"train": [1, 2, 3]},
        "may hold labels or splits: 'val.txt'",
    ),
    "lists beside labels": (FLAT | LISTS, "labels", TWO_AND_ONE, None),
    "lists beside COCO": (
        FLAT | LISTS | {"all.json": coco("a.png", "b.png", "c.png")},
        "all.json",
        TWO_AND_ONE,
        None,
    ),
    "a split column against COCO": (
        {
            "a.png": 1,
            "b.png": 2,
            "metadata.csv": "file_name,split\na.png,train\nb.png,test",
            "train.json": coco("a.png", "b.png"),
        },
        "train.json",
        {"train": [1], "test": [2]},
        "'test' by .*metadata.csv, and not in 'train' by .*train.json",
    ),
    "VOC in capitals": (
        VOC | {"ImageSets/Main/Train.txt": "a", "ImageSets/Main/Validation.txt": "b"},
        "Annotations",
        {"train": [1], "validation": [2]},
        None,
    ),
    "lists over class folders": (
        {
            "train/x/a.png": 1,
            "train/y/b.png": 2,
            "train/y/c.png": 3,
            "train.txt": "train/x/a.png\ntrain/y/b.png",
            "val.txt": "train/y/c.png",
        },
        None,
        TWO_AND_ONE,
        None,
    ),
    "one list against the folders": (
        {"train/x/a.png": 1, "train/y/b.png": 2, "val.txt": "train/y/b.png"},
        None,
        {"train": [1, 2]},
        "did not use 'val.txt'",
    ),
    "no object in a split": (
        LVIS | {"x_val.json": json.dumps(json.loads(LVIS["x_val.json"]) | {"annotations": []})},
        "x_*.json",
        {"train": [1], "validation": [2, 3]},
        "x_val.json has no object at all for split 'validation'",
    ),
    "empty label files": (
        {"obj/a.png": 1, "obj/a.txt": "", "obj.names": "kite"},
        "obj",
        {"train": [1]},
        "obj has no object at all",
    ),
    "Label Studio's storage": (
        {"images/0a-a.png": 1, "result.json": coco("..\\..\\media\\upload\\4\\0a-a.png")},
        "result.json",
        {"train": [1]},
        None,
    ),
    "no categories": ({"a.png": 1, "a.json": coco("a.png", classes={})}, "a.json", {"train": [1]}, None),
}


@pytest.mark.parametrize("kind", ["folder", "tar.gz"])
@pytest.mark.parametrize("name", STATEMENTS)
def test_other_statements(name, kind, tmp_path, splits):
    files, annotations, expected, warning = STATEMENTS[name]
    with warns(warning):
        assert splits(pack(tmp_path / "data", files, kind), annotations=annotations) == expected


def test_a_split_column_beside_paths(tmp_path, splits):
    text = "image,split\nc.png,val\na.png,train\nb.png,train"
    root = pack(tmp_path / "data", {"a.png": 1, "b.png": 2, "c.png": 3, "t.csv": text}, "folder")
    frame = {"image": [str(root / f"{name}.png") for name in "cab"], "split": ["val", "train", "train"]}
    assert splits(root / "t.csv") == splits(frame) == TWO_AND_ONE
    assert splits(root / "t.csv", columns="image") == {"train": [3, 1, 2]}
    table = pa.table({"image": [png(1)], "split": ["val"]})
    with warns("'split' was not used"):
        splits(write_parquet(tmp_path / "a.parquet", table))


def test_a_column_of_images_that_is_called_split(tmp_path, converted):
    root = pack(tmp_path / "data", {"a.png": 1, "b.png": 2}, "folder")
    frame = {"image": [str(root / "a.png")], "split": [str(root / "b.png")]}
    assert converted(frame)["split"].spec.kind == "image"


def test_image_sets_outside_the_source(tmp_path, splits):
    root = pack(
        tmp_path / "data", VOC | {"ImageSets/Main/train.txt": "a", "ImageSets/Main/val.txt": "b"}, "folder"
    )
    with warns(f"did not use the splits in .*ImageSets. For those, convert {root}"):
        splits(root / "JPEGImages", annotations=root / "Annotations")
    assert splits(root, annotations=root / "Annotations") == {"train": [1], "val": [2]}


def test_a_missing_name_never_reaches_another_splits_image(tmp_path, converted):
    files = {"train/0.png": 1, "train/1.png": 2, "val/0.png": 3, "val.json": coco("0.png", "1.png")}
    with pytest.raises(fastimg.SourceError, match=r"there is no file '1\.png'"):
        converted(pack(tmp_path / "a", files, "folder"), annotations="val.json")
    with pytest.raises(fastimg.SourceError, match="names none of the images"):
        converted(
            pack(tmp_path / "b", {"x/train/0.png": 1, "x/a.json": coco("/old/val/0.png")}, "folder"),
            annotations="a.json",
        )


def test_a_mapping_renames_splits_and_moves_no_image_in_silence(tmp_path, splits):
    root = pack(
        tmp_path / "data",
        LVIS
        | {"x_val.json": coco("b.png", "c.png"), "x_train.json": coco("a.png"), "y_val.json": coco("c.png")},
        "folder",
    )
    assert splits({"holdout": root / "val2017"}, annotations=root / "y_val.json") == {"holdout": [3]}
    with warns("'validation' by .*x_val.json, and not in 'train' by the source's mapping"):
        both = {"train": root / "train2017", "val": root / "val2017"}
        assert splits(both, annotations=root / "x_*.json") == {"train": [1], "val": [2, 3]}


def test_asking_for_a_split_never_gives_anothers_rows(tmp_path):
    root = pack(
        tmp_path / "data",
        LVIS | {"train/x/a.png": 1, "train/y/b.png": 2, "train.txt": "train/x/a.png"},
        "folder",
    )
    for source, options in (
        (root / "train2017", {"annotations": {"train": root / "x_train.json"}, "metadata": ["a.png"]}),
        (root / "train2017", {"annotations": root / "x_train.json", "metadata": ["a.png"]}),
        (root / "train", {}),
        (root / "train", {"metadata": shutil.copy(root / "train.txt", tmp_path / "trainList_2.txt")}),
        (root / "train", {"metadata": root / "train.txt"}),
        (fastimg.load(root / "train"), {"resize": 2}),
    ):
        with pytest.raises(fastimg.UsageError, match="'train'"):
            fastimg.load(source, "val", progress=False, **options)
        assert len(fastimg.load(source, "train", progress=False, **options))


ORDERS = {
    "class lists": (
        {
            "train/a.png": 1,
            "train/a.txt": LINE,
            "train/classes.txt": "kite\nboat",
            "val/b.png": 2,
            "val/b.txt": LINE,
            "val/classes.txt": "boat \nkite",
        },
        "*.txt",
        {"train": [(0, "kite")], "val": [(1, "boat")]},
    ),
    "swapped ids": (
        {
            "train/a.png": 1,
            "train/a.json": coco("a.png", classes={1: "kite", 2: "boat"}),
            "test/b.png": 2,
            "test/a.json": coco("b.png", classes={1: "boat", 2: "kite"}),
        },
        "a.json",
        {"train": [(1, "kite")], "test": [(2, "boat")]},
    ),
    "one class with two ids": (
        {
            "train/a.png": 1,
            "train/a.json": coco("a.png"),
            "val/b.png": 2,
            "val/a.json": coco("b.png", classes={0: "kite"}, label=0),
        },
        "a.json",
        {"train": [(1, "kite")], "val": [(1, "kite")]},
    ),
    "one id for two classes": (
        {
            "train/a.png": 1,
            "train/a.json": coco("a.png"),
            "val/b.png": 2,
            "val/a.json": coco("b.png", classes={1: "boat"}),
        },
        "a.json",
        {"train": [(1, "kite")], "val": [(2, "boat")]},
    ),
}


@pytest.mark.parametrize("name", ORDERS)
def test_classes_are_matched_by_name(name, tmp_path, splits):
    files, annotations, expected = ORDERS[name]
    root = pack(tmp_path / "data", files, "folder")
    with warns("train/.* and .*(val|test)/.* number their classes differently.*classes="):
        assert splits(root, class_names, annotations=annotations) == expected
    assert splits(root, class_names, annotations=annotations, classes=(order := ["boat", "kite"])) == {
        split: [(order.index(name), name)] for split, [(_, name)] in expected.items()
    }


def test_two_class_lists_for_one_folder(tmp_path, splits):
    root = pack(
        tmp_path / "data",
        labelled("images/a.png") | {"data.yaml": "names: [kite, boat]", "labels/classes.txt": "boat\nkite"},
        "folder",
    )
    with warns("data.yaml and .*classes.txt disagree on class 0, 'kite' or 'boat'.*classes="):
        assert splits(root, class_names, annotations="data.yaml") == {"train": [(0, "kite")]}
    assert splits(root, class_names, annotations="data.yaml", classes=["boat", "kite"]) == {
        "train": [(0, "boat")]
    }


def test_a_name_that_one_list_repeats_stays_two_classes(tmp_path, splits):
    classes = {0: "kite", 1: "kite"}
    files = {
        f"{split}/a.json": coco("a.png", classes=classes, label=label)
        for label, split in enumerate(("train", "val"))
    }
    root = pack(tmp_path / "data", files | {"train/a.png": 1, "val/a.png": 2}, "folder")
    assert splits(root, class_names, annotations="a.json") == {"train": [(0, "kite")], "val": [(1, "kite")]}


def test_a_dry_run_says_what_gave_each_split(tmp_path):
    root = pack(
        tmp_path / "data", DAYS | {"data.yaml": "train: [mon, tue]\nval: fri\nnames: [kite]"}, "folder"
    )
    printed = cli("convert", root, "--annotations", "data.yaml", "--dry-run").stdout
    assert f"val: 1 row, judging by 1 of them\n    from {root}/data.yaml ('fri')" in printed
    assert f"took the class names from {root}/data.yaml" in printed and "did not use" not in printed


@pytest.mark.parametrize("copy", ["pets/pets", "copy/pets", "zip"])
def test_the_same_images_twice(copy, tmp_path):
    files = {
        f"{kind}/{number}.png": number + 9 * len(kind) for kind in ("cat", "mice") for number in range(3)
    }
    source = pack(tmp_path / "data" / "pets", files, "folder")
    if copy == "zip":
        archives = [pack(tmp_path / "zips" / name, files, "zip") for name in ("pets", "pets_small")]
        with warns("the folder of its name both became rows"):
            convert([source, pack(source, files, "zip")], None, dry_run=True)
        assert not convert(source.parent, None, dry_run=True).warnings
        source = archives[0].parent
    else:
        source = pack(tmp_path / "data" / copy, files, "folder").parents[1]
    with pytest.warns(fastimg.DataWarning) as caught:
        convert(source, None, dry_run=True)
    assert any("the source seems to hold 6 images twice" in str(warning.message) for warning in caught)
