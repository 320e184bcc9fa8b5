"""`annotations=`: COCO, Pascal VOC and YOLO files, and torchvision's datasets of them."""

import json
import pickle

import numpy as np
import pytest
from annotation_files import (
    NAMES,
    OBJECTS,
    SIZES,
    assert_objects,
    coco,
    coco_files,
    palette_mask,
    photo,
    photos,
    voc_files,
    voc_xml,
    yolo_files,
    yolo_text,
)
from helpers import assert_same, cli, convert, encode, pack, pillow, tree, warns
from PIL import Image

import fastimg

FORMATS = {
    "coco": (coco_files, "annotations/instances.json"),
    "voc": (voc_files, "annotations"),
    "yolo": (yolo_files, "labels"),
}


@pytest.fixture
def folder(tmp_path):
    return lambda files, name="data": pack(tmp_path / name, files, "folder")


@pytest.mark.parametrize("kind", ["folder", "zip", "tar.gz"])
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_the_same_objects(name, kind, tmp_path, converted):
    files, annotations = FORMATS[name]
    store = converted(pack(tmp_path / "data", files(), kind), annotations=annotations)
    assert_objects(store)
    assert_same(store[1]["image"], pillow(photo(1)))
    assert_objects(pickle.loads(pickle.dumps(store.select([3, 2, 0, 3]))), [3, 2, 0, 3])
    assert [len(own["boxes"]) for own in store[[3, 2]]["objects"]] == [3, 0]


@pytest.mark.parametrize(
    "options",
    [{"resize": 17}, {"resize": (50, 30), "pixels": "jpeg"}, {"max_size": 50}, {"pixels": "original"}],
    ids=str,
)
@pytest.mark.parametrize("name", FORMATS)
def test_boxes_follow_a_resize(name, options, folder, converted):
    files, annotations = FORMATS[name]
    root = folder(files())
    store = converted(root / "images", annotations=root / annotations, **options)
    assert_objects(store)
    assert_same(store.sizes(), [item["image"].shape[:2] for item in store])
    assert_objects(converted(store.select([3, 0]), resize=9), [3, 0])


def test_coco_keeps_its_ids_and_its_other_fields(folder, converted):
    document = coco()
    first, second = (own for own in document["annotations"] if own["image_id"] == 100)
    first |= {
        "segmentation": [[8, 5, 24, 5, 24, 25]],
        "area": 160,
        "keypoints": [8, 10, 2, 0, 0, 0],
        "note": "a",
    }
    second |= {"segmentation": {"size": [40, 64], "counts": [5, 9]}, "area": 9, "iscrowd": 1, "note": 5}
    store = converted(folder(coco_files(document)), annotations="instances.json", resize=(20, 16))
    objects = store[0]["objects"]
    assert (store[:]["image_id"].tolist(), store[0]["width"]) == ([100, 101, 102, 103], 64)
    assert (objects["labels"].tolist(), store.classes[7], len(store.classes)) == ([1, 7], "person", 8)
    assert (objects["iscrowd"].tolist(), objects["id"].tolist(), objects["note"]) == (
        [0, 1],
        [0, 1],
        ['"a"', "5"],
    )
    assert objects["keypoints"].tolist() == [[[2, 5], [0, 0]], [[0, 0], [0, 0]]]
    assert objects["visibility"].tolist() == [[2, 0], [0, 0]]
    assert objects["segmentation"] == [[[2, 2.5, 6, 2.5, 6, 12.5]], []]
    assert list(objects["area"]) == [20, 9 / 8]
    assert [own and json.loads(own) for own in objects["rle"]] == [None, second["segmentation"]]
    assert store[2]["objects"]["keypoints"].shape == (0, 2, 2)


def test_coco_with_every_number_as_a_float_and_a_category_with_no_name(folder, converted):
    document = json.loads(json.dumps(coco()), parse_int=float)
    document["categories"][1]["name"] = None
    store = converted(folder(coco_files(document)), annotations="annotations/instances.json")
    assert store["image_id"][:].tolist() == [100, 101, 102, 103]
    assert [row["objects"]["labels"].tolist() for row in store] == [[1, 7], [3], [], [7, 1, 1]]
    assert store["objects"].classes[1:4] == ["cat", "(unused 2)", "3"]


def test_voc_has_its_own_numbers_only_for_its_own_classes(folder, converted):
    objects = converted(folder(voc_files()), annotations="annotations")[0]["objects"]
    assert (objects["labels"].tolist(), objects["difficult"].tolist()) == ([8, 15], [0, 1])
    assert (objects["pose"], objects["part"][0][0]["name"]) == (["Left", "Left"], "head")
    other = folder(voc_files(NAMES | {1: "yak"}), "other")
    assert converted(other, annotations="annotations").classes == ["__background__", "dog", "person", "yak"]
    store = converted(other, annotations="annotations", classes=["yak", "person", "dog"])
    assert store[3]["objects"]["labels"].tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    ("line", "settings", "field", "expected"),
    [
        ("0 .5 .5 .5 .5 .25 .5 2 .5 .5 1", "", "keypoints", [[[16, 20], [32, 20]]]),
        ("0 .5 .5 .5 .5 .25 .5 .5 .5", "kpt_shape: [2, 2]", "keypoints", [[[16, 20], [32, 20]]]),
        ("0 .25 .25 .75 .25 .5 .75", "", "segmentation", [[[16, 10, 48, 10, 32, 30]]]),
        ("0 .5 .5 .5 .5 .75", "", "score", [0.75]),
    ],
)
def test_yolos_longer_lines(line, settings, field, expected, folder, converted):
    root = folder({"0.png": photo(0), "0.txt": line, "data.yaml": f"names: {{0: no}}\n{settings}"})
    store = converted(root, annotations=root / "data.yaml")
    assert (store.classes, store[0]["objects"]["boxes"].tolist()) == (["no"], [[16, 10, 48, 30]])
    assert np.array(store[0]["objects"][field]).tolist() == expected


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n") + "\r\n\r\n",
        lambda text: text.encode("utf-16"),
        lambda text: "\n  " + text,
    ],
    ids=["BOM and CRLF", "UTF-16", "blank start"],
)
def test_files_as_people_save_them(name, saved, folder, converted):
    files, annotations = FORMATS[name]
    files = {path: saved(own) if isinstance(own, str) else own for path, own in files().items()}
    assert_objects(converted(folder(files), annotations=annotations))


def split_files(annotation):
    """Both splits call their images alike."""
    files = {}
    for split, rows in (("train", [0, 1]), ("val", [3, 2])):
        for number, row in enumerate(rows):
            files |= {f"images/{split}/{number}.png": photo(row), **annotation(split, number, row)}
    return files


def coco_split(split, number, row):
    document = coco([0, 1] if split == "train" else [3, 2])
    for image in document["images"]:
        image["file_name"] = f"{(image['id'] + (split == 'val')) % 2}.png"
    return {f"instances_{split}.json": json.dumps(document)}


@pytest.mark.parametrize(
    ("annotation", "annotations", "val"),
    [
        (coco_split, "instances_*.json", [2, 3]),
        (coco_split, {"train": "instances_train.json", "val": "instances_val.json"}, [2, 3]),
        (lambda split, n, row: {f"xml/{split}/{n}.xml": voc_xml(row)}, "xml", [3, 2]),
        (lambda split, n, row: {f"images/{split}/{n}.xml": voc_xml(row)}, "*.xml", [3, 2]),
        (
            lambda split, n, row: {
                f"labels/{split}/{n}.txt": yolo_text(row),
                "classes.txt": "cat\ndog\nperson",
            },
            "labels",
            [3, 2],
        ),
    ],
)
def test_splits(annotation, annotations, val, folder, tmp_path):
    convert(folder(split_files(annotation)), tmp_path / "store", annotations=annotations)
    assert_objects(fastimg.open(tmp_path / "store", "train"), [0, 1])
    assert_objects(fastimg.open(tmp_path / "store", "val"), val)


@pytest.mark.parametrize("is_packed", [False, True])
def test_coco_as_it_is_downloaded(is_packed, tmp_path):
    files = {}
    for split, rows in (("train", [0, 1]), ("val", [2, 3])):
        pack(tmp_path / f"coco/{split}2017", {f"{split}2017/{row}.png": photo(row) for row in rows}, "zip")
        files[f"annotations/captions_{split}2017.json"] = json.dumps(
            coco(rows) | {"annotations": [{"caption": "a"}]}
        )
        files[f"annotations/instances_{split}2017.json"] = json.dumps(coco(rows))
    if is_packed:
        pack(tmp_path / "coco/annotations_trainval2017", files, "zip")
    else:
        pack(tmp_path / "coco", files, "folder")
    with pytest.warns(fastimg.DataWarning) as caught:
        convert(tmp_path / "coco", dry_run=True, destination=None)
    wanted = "annotations=" if is_packed else 'annotations="instances_*.json"'
    assert any(wanted in str(warning.message) for warning in caught)
    convert(tmp_path / "coco", tmp_path / "store", annotations="instances_*.json")
    assert_objects(fastimg.open(tmp_path / "store", "val"), [2, 3])


def test_annotations_without_their_images(folder, converted):
    with pytest.raises(fastimg.UsageError, match="columns= must keep 'image'"):
        converted(folder(yolo_files()), annotations="labels", columns=["objects"])
    with warns("looks like a COCO file"):
        converted(folder(coco_files(), "coco") / "annotations/instances.json")


def test_a_label_file_never_reaches_another_splits_image(folder, converted):
    files = {"images/val/0.png": photo(0), "images/val/1.png": photo(1), "labels/val/1.txt": yolo_text(1)}
    with pytest.raises(fastimg.SourceError, match=r"train/0.txt: there is no image of that name"):
        converted(folder(files | {"labels/train/0.txt": yolo_text(3)}), annotations="labels")


@pytest.mark.parametrize("name", FORMATS)
def test_one_set_of_annotations_for_two_splits_is_refused(name, folder, converted):
    files, annotations = FORMATS[name]
    with pytest.raises(fastimg.SourceError, match=r"'images/0.png' is annotated twice"):
        converted(folder(files()), annotations={"train": annotations, "val": annotations})


def changed_coco(**changes):
    document = coco()
    next(own for own in document["annotations"] if own["id"] == 10).update(changes)
    return {"annotations/instances.json": json.dumps(document)}


ENTITY = '<!DOCTYPE annotation [<!ENTITY a "dog">]>' + voc_xml(1).replace("dog", "&a;")
FAULTS = [
    ("coco", changed_coco(category_id=2), "instances.json, annotation 10: its category_id 2 is not among"),
    (
        "coco",
        changed_coco(bbox=[1, 2, "x", 4]),
        r"instances.json, annotation 10: its bbox is \[1, 2, 'x', 4\]",
    ),
    ("coco", changed_coco(bbox=[1, 2, float("nan"), 4]), "annotation 10: its bbox is .*nan"),
    ("coco", changed_coco(bbox=[1, 2, 3]), "annotation 10: its bbox"),
    ("coco", changed_coco(keypoints=[1, 2]), "annotation 10: its keypoints"),
    ("coco", {"images/1.png": photo(2)}, "instances.json, image 101 states a width of 32 and a height of 48"),
    ("coco", {"images/1.png": None}, "instances.json, image 101: there is no file '1.png'"),
    ("voc", {"images/1.png": None}, "1.xml: there is no image"),
    (
        "voc",
        {"images/1.png": photo(2)},
        "1.xml states a width of 32 and a height of 48, and the image has 32 and 32",
    ),
    (
        "voc",
        {"annotations/1.xml": voc_xml(1).replace(">36<", ">3,6<")},
        "1.xml, object 1: its bndbox .*'3,6'",
    ),
    ("voc", {"annotations/1.xml": voc_xml(1)[:-5]}, "1.xml: it can't be read as XML"),
    ("voc", {"annotations/1.xml": ENTITY}, "1.xml: .* declares the entity 'a'"),
    ("yolo", {"images/1.png": None}, "1.txt: there is no image"),
    (
        "yolo",
        {"labels/1.txt": "\n3 .5 .5 .1 .1"},
        "1.txt, line 2: its class 3 is not one of the 3 in .*data.yaml",
    ),
    ("yolo", {"labels/1.txt": "1 0,5 0,5 0,1 0,1"}, "1.txt, line 1: .* is not a class and four numbers"),
    ("yolo", {"labels/1.txt": "1 12 24 16 24"}, "1.txt, line 1: .* is not in fractions"),
]


@pytest.mark.parametrize(("name", "changes", "message"), FAULTS, ids=[own[2][-40:] for own in FAULTS])
def test_a_fault_is_named_or_its_row_skipped(name, changes, message, folder, converted):
    files, annotations = FORMATS[name]
    root = folder({path: own for path, own in (files() | changes).items() if own is not None})
    with pytest.raises(fastimg.SourceError, match=f'{message}.*on_error="skip"'):
        converted(root, annotations=annotations)
    with warns("skipped 1 row|left out 1 annotation"):
        assert_objects(converted(root, annotations=annotations, on_error="skip"), [0, 2, 3])
    assert converted.report.skipped or "The first" in converted.report.warnings[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            changed_coco(image_id=5)["annotations/instances.json"],
            "annotation 10: its image_id 5 is not among",
        ),
        (json.dumps(coco())[:-9], "can't read .*instances.json as JSON"),
        ("[]", "is not a COCO file"),
        (json.dumps(coco() | {"annotations": [{"caption": "a"}]}), "has no boxes"),
        (
            json.dumps(coco() | {"images": [{"id": 1, "file_name": n} for n in "ab"]}),
            "another image has the same id",
        ),
    ],
    ids=range(5),
)
def test_a_bad_coco_file_is_refused(text, message, folder, converted):
    with pytest.raises(fastimg.SourceError, match=message):
        converted(folder({**photos(), "instances.json": text}), annotations="instances.json")


def test_exif_rotation_is_named_as_the_cause(folder, converted):
    exif = Image.Exif()
    exif[0x112] = 6
    root = folder(coco_files() | {"images/1.png": photo(1, exif=exif)})
    with pytest.raises(
        fastimg.SourceError, match=r"image 101 states .* EXIF orientation turned it, and exif=False"
    ):
        converted(root, annotations="instances.json")
    assert_objects(converted(root, annotations="instances.json", exif=False))
    with warns("EXIF orientation turned 1 of its images"):  # YOLO states no size
        converted(folder(yolo_files() | {"images/1.png": photo(1, exif=exif)}, "yolo"), annotations="labels")


@pytest.mark.parametrize("kind", ["folder", "zip", "tar.gz"])
@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_the_warning_for_unnamed_annotations_gives_an_option_that_works(
    name, is_flat, kind, tmp_path, converted
):
    files = {path.rpartition("/")[2] if is_flat else path: own for path, own in FORMATS[name][0]().items()}
    source = pack(tmp_path / "data", files, kind)
    with warns("took no boxes from"):
        converted(source)
    (warning,) = converted.report.warnings
    assert_objects(converted(source, annotations=warning.split('annotations="')[1].partition('"')[0]))


def test_images_that_no_annotation_names(folder, converted):
    root = folder(coco_files(coco([0, 3])))
    with warns("left out 2 images with no annotations: 'images/1.png'"):
        assert_objects(converted(root, annotations="instances.json"), [0, 3])
    assert_objects(converted(root, annotations="instances.json", metadata=["3.png", "0.png"]), [3, 0])


@pytest.fixture
def voc_root(folder):
    files = {"ImageSets/Main/cat_train.txt": "0 1\n", "ImageSets/Main/trainval.txt": "0\n1\n2\n3\n"}
    files |= {"ImageSets/Main/train.txt": "3\r\n0\r\n2\r\n", "ImageSets/Main/val.txt": "1\n"}
    files |= {"ImageSets/Segmentation/train.txt": "3\n", "ImageSets/Segmentation/val.txt": "1\n"}
    for row in range(4):
        files |= {f"JPEGImages/{row}.jpg": photo(row), f"Annotations/{row}.xml": voc_xml(row)}
    for kind in ("Class", "Object"):
        files |= {
            f"Segmentation{kind}/{row}.png": encode(palette_mask(row + (kind == "Object") * 4, SIZES[row]))
            for row in (1, 3)
        }
    return folder({f"VOCdevkit/VOC2012/{path}": own for path, own in files.items()})


def test_a_voc_folder_has_the_splits_of_its_image_sets(voc_root, tmp_path, converted):
    report = convert(voc_root, tmp_path / "boxes", annotations="Annotations")
    assert report.splits == {"train": 3, "val": 1}
    assert_objects(fastimg.open(tmp_path / "boxes", "train"), [3, 0, 2])
    assert_objects(converted(voc_root, annotations="Annotations", split="trainval"))
    with warns('annotations="VOCdevkit/VOC2012/Annotations"'):
        assert convert(voc_root, tmp_path / "masks").splits == {"train": 1, "val": 1}
    store = fastimg.open(tmp_path / "masks", "val")
    assert (store.columns, store["mask"].palette) == (["image", "mask"], list(range(30)))
    assert_same(store[0]["mask"], palette_mask(1))


def test_torchvisions_datasets_give_what_its_wrapper_gives(voc_root, folder, converted):
    from torch.utils.data import Subset
    from torchvision import datasets

    document, rng = coco(), np.random.default_rng(0)
    for own in document["annotations"]:
        own["bbox"] = (rng.random(4) * 10).round(2).tolist()
    root = folder(coco_files(document), "coco")
    from_coco = datasets.CocoDetection(root / "images", root / "annotations/instances.json")
    for path in (root / "images").iterdir():  # grey of 16 bits, which torchvision clips
        path.write_bytes(encode(pillow(path.read_bytes(), "L").astype(np.uint16) * 2))
    for dataset in (from_coco, datasets.VOCDetection(voc_root)):
        wrapped = datasets.wrap_dataset_for_transforms_v2(dataset)
        for source, rows in (
            (dataset, range(len(dataset))),
            (Subset(wrapped + dataset, [1, len(dataset)]), [1, 0]),
        ):
            store = converted(source)
            for item, row in zip(store, rows, strict=True):
                assert_same(item["image"], dataset[row][0])
                if len(item["objects"]["boxes"]):  # without any, the wrapper fails or gives none
                    for key in ("boxes", "labels"):
                        assert_same(
                            item["objects"][key], np.asarray(wrapped[row][1][key], item["objects"][key].dtype)
                        )
            assert sum(len(own["boxes"]) for own in store["objects"]) >= 3
    from_coco.transforms = print
    with pytest.raises(fastimg.SourceError, match="transforms attached"):
        converted(from_coco)


@pytest.mark.parametrize("name", FORMATS)
def test_load_converts_again_when_an_annotation_changes(name, folder):
    files, annotations = FORMATS[name]
    root = folder(files())

    def load():
        return fastimg.load(root / "images", annotations=root / annotations, progress=False)

    first = load()
    assert load().path == first.path != fastimg.load(root / "images", progress=False).path
    path = root / {"coco": annotations, "voc": "annotations/1.xml", "yolo": "data.yaml"}[name]
    path.write_text(path.read_text().replace("dog", "cow"))
    assert (store := load()).classes[store[1]["objects"]["labels"][0]] == "cow"


def test_appending_shuffling_and_workers(folder, tmp_path, small_shards):
    root = folder(voc_files(NAMES | {7: "yak"}))
    for workers in (1, 3):
        convert(
            root, tmp_path / str(workers), annotations="annotations", shuffle=1, resize=16, workers=workers
        )
    assert tree(tmp_path / "1") == tree(tmp_path / "3")
    more = folder({"1.png": photo(1), "1.xml": voc_xml(1, {3: "yak"})}, "more")
    convert(more, tmp_path / "1", annotations="*.xml", append=True)
    store = fastimg.open(tmp_path / "1")
    order = np.random.default_rng(1).permutation(4)
    assert [len(own["boxes"]) for own in store["objects"]] == [*(len(OBJECTS[row]) for row in order), 1]
    assert (store[4]["objects"]["labels"].tolist(), store.classes[3]) == ([3], "yak")
    assert store[4]["objects"]["boxes"].tolist() == [[2, 6, 10, 18]]
    with pytest.raises(fastimg.SourceError, match=r"holds xyxy boxes .* has cxcywh boxes"):
        convert(folder(yolo_files(), "yolo"), tmp_path / "1", annotations="labels", append=True)


def test_the_command_line(folder, tmp_path):
    root = folder(split_files(coco_split))
    flags = [f"--annotations={split}={root}/instances_{split}.json" for split in ("train", "val")]
    assert "2 objects ('cat', 'person')" in cli("convert", root, *flags, "--dry-run").stdout
    assert cli("convert", root, tmp_path / "store", *flags).returncode == 0
    assert_objects(fastimg.open(tmp_path / "store", "train"), [0, 1])
    assert "boxes on image, 8 classes" in cli("info", tmp_path / "store").stdout
