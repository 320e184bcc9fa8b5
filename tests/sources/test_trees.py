"""Folders and archives: every layout gives the same rows from each kind of container."""

import gzip
import io
import json
import os
import random
import tarfile
import zipfile
from functools import partial

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import (
    CLASSES,
    assert_same,
    encode,
    hf_table,
    pack,
    pillow,
    pixels,
    png,
    rows_of,
    shared,
    tar_bytes,
    tree,
    warns,
    write_parquet,
)
from PIL import Image
from torchvision.datasets import ImageFolder

import fastimg
from fastimg.sources.trees import parts, tar_archive
from fastimg.sources.trees.tar_archive import Cursor, Headers

KINDS = ["folder", "tar", "tar.gz", "zip"]


@pytest.fixture(params=KINDS)
def make(request, tmp_path):
    return lambda files: pack(tmp_path / ".hidden" / "data", files, request.param)


@pytest.fixture
def read(converted):
    return lambda source, **options: rows_of(converted(source, **options))


@pytest.mark.parametrize("kind", [*KINDS, "tar.bz2", "tar.xz", "tar.zst"])
def test_class_folders_match_image_folder(tmp_path, converted, kind):
    names = [
        f"{folder}/{name}"
        for folder in ("b", "B", "a-x", "a", "a/deep", "a/deep-er", "a/deep/er")
        for name in ("10.png", "9.PNG", "Z.Jpg")
    ]
    random.Random(0).shuffle(names)
    files = {
        name: encode(pixels(row, (4 + row, 5, 3)), "BMP" if row % 2 else "JPEG")
        for row, name in enumerate(names)
    }
    theirs = ImageFolder(pack(tmp_path / "plain", files, "folder"))
    source = pack(tmp_path / "data", files, kind)
    store = converted(
        source.rename(tmp_path / "no-extension"), keep_encoded=True, columns=["image", "label", "file_name"]
    )
    assert store.classes == theirs.classes
    for row, (ours, (image, label)) in enumerate(zip(store, theirs, strict=True)):
        assert_same(ours["image"], image)
        assert (ours["label"], store.encoded(row)) == (label, files[ours["file_name"]])


LAYOUTS = {
    "clutter": (
        {
            "a/1.png": 1,
            "b/2.png": 2,
            "__MACOSX/a/._1.png": b"x",
            "a/._1.png": b"x",
            ".DS_Store": b"x",
            "b/Thumbs.db": b"x",
            ".ipynb_checkpoints/3.png": 3,
        },
        {"train": [(1, "a"), (2, "b")]},
    ),
    "wrappers": (
        {"./x/y/a/1.png": 1, "./x/y/b/2.png": 2, "./x/README": "hi"},
        {"train": [(1, "a"), (2, "b")]},
    ),
    "flat": ({"x/photo of a train.jpg": 2, "x/a test.png": 1}, {"train": [(1,), (2,)]}),
    "splits, one lacking a class": (
        {"x/val/b/3.png": 3, "x/train/a/1.png": 1, "x/train/b/2.png": 2, "x/test/4.png": 4},
        {"train": [(1, "a"), (2, "b")], "val": [(3, "b")], "test": [(4,)]},
    ),
    "only train": ({"train/a/1.png": 1, "train/b/2.png": 2}, {"train": [(1, "a"), (2, "b")]}),
    "flat splits": ({"train/1.png": 1, "test/2.png": 2}, {"train": [(1,)], "test": [(2,)]}),
    "a class called train": ({"bus/1.png": 1, "train/2.png": 2}, {"train": [(1, "bus"), (2, "train")]}),
    "a class called train, in a split": (
        {"train/bus/1.png": 1, "train/train/2.png": 2, "test/train/3.png": 3},
        {"train": [(1, "bus"), (2, "train")], "test": [(3, "train")]},
    ),
    "splits in longer names": (
        {"seg_train/seg_train/a/1.png": 1, "seg_train/seg_train/b/2.png": 2, "seg_test/seg_test/a/3.png": 3},
        {"train": [(1, "a"), (2, "b")], "test": [(3, "a")]},
    ),
    "tiny imagenet": (
        {
            "t/wnids.txt": "n2\nn1\n",
            "t/words.txt": "n1\tone, uno\nn2\ttwo\n",
            "t/train/n1/images/n1_0.JPEG": 1,
            "t/train/n1/n1_boxes.txt": "n1_0.JPEG\t0\t0\t5\t5\n",
            "t/train/n2/images/n2_0.JPEG": 2,
            "t/train/n2/n2_boxes.txt": "n2_0.JPEG\t0\t0\t5\t5\n",
            "t/val/images/val_0.JPEG": 3,
            "t/val/images/val_1.JPEG": 4,
            "t/val/val_annotations.txt": "val_0.JPEG\tn2\t0\t1\nval_1.JPEG\tn1\t2\t3\n",
            "t/test/images/test_0.JPEG": 5,
        },
        {"train": [(1, "n1"), (2, "n2")], "val": [(3, "n2", 0, 1), (4, "n1", 2, 3)], "test": [(5,)]},
    ),
    "metadata in each split": (
        {
            "train/metadata.csv": "file_name,label\nb.png,-1\na.png,\n",
            "train/a.png": 1,
            "train/b.png": 2,
            "test/a.png": 3,
            "test/metadata.jsonl": '{"file_name": "a.png", "label": 7}',
        },
        {"train": [(2, -1), (1, None)], "test": [(3, 7)]},
    ),
    "a list for each split": (
        {
            "images/a.png": 1,
            "images/b c.png": 2,
            "images/d.png": 3,
            "train.txt": "b c.png 5\na.png 4\n",
            "val.txt": "d.png 6\n",
        },
        {"train": [(2, 5), (1, 4)], "val": [(3, 6)]},
    ),
    "a competition": (
        {
            "train/x1.png": 1,
            "train/x2.png": 2,
            "test/x3.png": 3,
            "labels.csv": "id,breed\nx2,pug\nx1,lab\n",
            "sample_submission.csv": "id,breed\nx3,pug\n",
        },
        {"train": [(2, "pug"), (1, "lab")], "test": [(3,)]},
    ),
    "images named by numbers, and a row index": (
        {"0.png": 10, "1.png": 11, "2.png": 12, "labels.csv": ",label,id\n0,1,2\n1,2,0\n2,0,1\n"},
        {"train": [(12, 0, 1), (10, 1, 2), (11, 2, 0)]},
    ),
    "labels alone name no images": (
        {"0.png": 10, "1.png": 11, "labels.txt": "1\n0\n"},
        {"train": [(10,), (11,)]},
    ),
    "class folders, split by lists": (
        {
            "images/a/1.jpg": 1,
            "images/b/2.jpg": 2,
            "images/b/3.jpg": 3,
            "meta/train.txt": "a/1\nb/2\n",
            "meta/test.txt": "b/3\n",
        },
        {"train": [(1, "a"), (2, "b")], "test": [(3, "b")]},
    ),
    "labels with spaces": (
        {"007.jpg": 1, "008.jpg": 2, "x.txt": "007 Boeing 707\n008 A320\n"},
        {"train": [(1, "Boeing 707"), (2, "A320")]},
    ),
    "two images in a row": (
        {"metadata.csv": "in_file_name,out_file_name\na.png,b.png\n", "a.png": 1, "b.png": 2},
        {"train": [(1, 2)]},
    ),
    "masks in a folder": (
        {"images/train/a.jpg": 1, "images/train/b.jpg": 2, "masks/train/b.png": 12, "masks/train/a.png": 11},
        {"train": [(1, 11), (2, 12)]},
    ),
    "dots in names": (
        {"cat.0.jpg": 1, "cat.1.jpg": 2, "dog.0.jpg": 3, "dog.1.jpg": 4},
        {"train": [(1,), (2,), (3,), (4,)]},
    ),
    "samples, apart and with dots": (
        {"v1.0/a.b.png": 1, "v1.0/a.c.jpg": 2, "v1.0/a.c.cls": "5", "v1.0/a.b.cls": "4\n"},
        {"train": [(1, 4), (2, 5)]},
    ),
    "samples with two images": (
        {
            "x.1.left.png": 1,
            "y.left.png": 3,
            "y.right.png": 4,
            "x.1.right.png": 2,
            "x.1.json": '{"a": 1}',
            "y.json": '{"a": 2.5}',
            "y.txt": "é",
        },
        {"train": [(1, 2, {"a": 1}, None), (3, 4, {"a": 2.5}, "é")]},
    ),
    "samples with two formats": (
        {"a.jpg": 1, "a.png": 2, "b.jpg": 3, "b.png": 4},
        {"train": [(1, 2), (3, 4)]},
    ),
    "one name in two formats": (
        {"a/1.jpg": 1, "a/1.png": 2, "a/2.png": 3, "b/1.png": 4, "b/2.png": 5},
        {"train": [(1, "a"), (2, "a"), (3, "a"), (4, "b"), (5, "b")]},
    ),
}

WARNED_OF = {
    "splits, one lacking a class": "'test' lacks 'label'",
    "tiny imagenet": "'test' lacks 'label'",
    "a competition": "'test' lacks 'breed'",
    "labels alone name no images": r"may hold labels.*labels\.txt",
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(make, read, name):
    files, expected = LAYOUTS[name]
    with warns(WARNED_OF.get(name)):
        assert read(make(files)) == expected


def test_classes(make, read, converted):
    source = make({f"{number}/x.png": number for number in (1, 2, 10)})
    with pytest.warns(fastimg.DataWarning, match="text order.*classes="):
        assert converted(source).classes == ["1", "10", "2"]
    store = converted(source, classes=["0", "1", "2", "10"])
    assert [(row["image"][0, 0, 0], row["label"]) for row in store] == [(1, 1), (10, 3), (2, 2)]
    with pytest.raises(fastimg.SourceError, match=r"10/x\.png.*'10' is not among"):
        converted(source, classes=["1", "2"])


def test_what_is_left_out_is_reported(make, read):
    files = {"a.png": 1, "b.png": 2, "metadata.csv": "file_name,n\na.png,1\ngone.png,2\n"}
    with pytest.warns(fastimg.DataWarning) as caught:
        assert read(make(files)) == {"train": [(1, 1)]}
    assert ["'gone.png'" in str(caught[0].message), "'b.png'" in str(caught[1].message)] == [True, True]


def test_loose_images_and_lone_labels_are_reported(tmp_path, read):
    with pytest.warns(fastimg.DataWarning, match=r"outside the class.*'c\.png'"):
        assert read(pack(tmp_path / "a", {"a/1.png": 1, "b/1.png": 2, "c.png": 3}, "zip")) == {
            "train": [(1, "a"), (2, "b")]
        }
    with pytest.warns(fastimg.DataWarning, match=r"no image to go with: 'b\.cls'"):
        assert read(pack(tmp_path / "b", {"a.png": 1, "a.cls": "3", "b.cls": "4"}, "tar")) == {
            "train": [(1, 3)]
        }


@pytest.mark.parametrize(
    "content",
    [
        "file_name,label\nd/é 1.png,7\nd/b.png,8\n",
        "\ufeffFile_Name;Label\r\nd\\é 1.png;7\r\n\r\n;\r\nd\\b.png;8\r\n",
        "My images\nexported, today\n\nFILE NAME,LABEL\n./d/é 1.png,7\nb.PNG,8",
        "file_name,label\n,(id)\nd/é 1.png,7\nd/b.png,8\n",
        "sep=|\nlabel|path\n7|/old/place/d/é 1.png\n8|/old/place/d/b.png\n",
        "é 1.png\t7\nb.png\t8\n".encode("utf-16"),
        '"d/é 1.png", "7"\r"d/b.png", "8"\r'.encode("cp1252"),
        "d/e\u0301 1.png 7\nd/b.png   8\n",
        '\ufeff{"File_Name": "d/é 1.png", "label": 7}\r\n\r\n{"File_Name": "d/b.png", "label": 8}',
    ],
)
def test_lists_as_people_save_them(tmp_path, converted, content):
    source = pack(tmp_path / "data", {"d/b.png": 2, "d/é 1.png": 1, "metadata.csv": content}, "folder")
    with warns("not Unicode" if isinstance(content, bytes) and b"\0" not in content else None):
        assert [(row["image"][0, 0, 0], row["label"]) for row in converted(source)] == [(1, 7), (2, 8)]


def test_metadata_selects_orders_and_labels(tmp_path, make, read):
    source = make({"a/1.png": 1, "a/2.png": 2, "b/1.png": 3, "lists/some.txt": "b/1.png\na/2.png\n"})
    (tmp_path / "own.txt").write_text("b/1.png tabby, tabby cat\n2.png pug\n")
    pq.write_table(
        pa.table({"file_name": ["b/1.png", "2.png"], "label": ["tabby, tabby cat", "pug"]}),
        tmp_path / "own.parquet",
    )
    for names in ("lists/some.txt", ["b/1.png", "a/2"]):
        assert read(source, metadata=names) == {"train": [(3, "b"), (2, "a")]}
    pairs = [("b/1.png", "tabby, tabby cat"), ("2.png", "pug")]
    for table in (
        tmp_path / "own.txt",
        tmp_path / "own.parquet",
        pairs,
        dict(pairs),
        pq.read_table(tmp_path / "own.parquet"),
    ):
        assert read(source, metadata=table) == {"train": [(3, "tabby, tabby cat"), (2, "pug")]}
    for names, message in (
        (["1.png"], "fits several"),
        (["x.png"], "none of the images"),
        ("gone.txt", "does not exist"),
    ):
        with pytest.raises(fastimg.SourceError, match=message):
            read(source, metadata=names)


def test_a_list_keeps_masks_and_folder_labels(tmp_path, read):
    pets = pack(
        tmp_path / "pets",
        {
            "images/p.jpg": 1,
            "images/q.jpg": 2,
            "annotations/trimaps/p.png": 11,
            "annotations/test.txt": "p 7\n",
        },
        "folder",
    )
    assert read(pets, metadata=pets / "annotations/test.txt") == {"train": [(1, 11, 7)]}
    birds = pack(
        tmp_path / "birds",
        {"images/a/x.jpg": 1, "images/b/y.jpg": 2, "images.txt": "1 a/x.jpg\n2 b/y.jpg\n"},
        "folder",
    )
    assert read(birds, metadata="images.txt") == {"train": [(1, 1, "a"), (2, 2, "b")]}


def test_doubtful_layouts_are_not_taken_in_silence(tmp_path, read):
    with pytest.warns(fastimg.DataWarning, match="'train_masks' were taken as classes"):
        read(pack(tmp_path / "cars", {"train/1.jpg": 1, "train_masks/1.gif": 2}, "zip"))
    with pytest.raises(fastimg.SourceError, match="could each name the images"):
        read(pack(tmp_path / "numbers", {"0.png": 1, "1.png": 2, "x.txt": "0 1\n1 0\n"}, "zip"))
    with pytest.warns(fastimg.DataWarning, match="no splits, so split='test' gives all"):
        fastimg.load(pack(tmp_path / "flat", {"a.png": 1}, "zip"), "test")


def test_a_table_beside_an_archive(tmp_path, read):
    source = pack(tmp_path / "in" / "pictures", {"a.png": 1, "b.png": 2}, "tar.gz")
    (tmp_path / "in" / "metadata.csv").write_text("file_name,label\nb.png,5\na.png,6\n")
    (tmp_path / "other.txt").write_text("a.png 9\n")
    assert read(source) == read(tmp_path / "in") == {"train": [(2, 5), (1, 6)]}
    assert read([source, tmp_path / "other.txt"]) == {"train": [(1, 9)]}


def test_two_lists_of_the_same_images_are_not_guessed_between(make, read):
    with pytest.raises(fastimg.SourceError, match=r"same images.*metadata="):
        read(make({"a.png": 1, "coarse.txt": "a.png 1", "fine.txt": "a.png 2"}))


def test_an_imagefolder_matches_datasets(tmp_path, converted):
    rows = [{"file_name": f"{row}.png", "text": f"row {row}", "objects": {"id": [row]}} for row in range(3)]
    files = {f"train/{row}.png": encode(pixels(row)) for row in range(3)}
    source = pack(
        tmp_path / "data", {**files, "train/metadata.jsonl": "\n".join(map(json.dumps, rows))}, "folder"
    )
    theirs = datasets.load_dataset("imagefolder", data_dir=source, split="train", cache_dir=tmp_path / "hf")
    np.testing.assert_equal(
        list(converted(source)), [{**row, "image": np.asarray(row["image"])} for row in theirs]
    )


@pytest.mark.parametrize("kind", ["tar", "tar.gz"])
def test_shards_come_in_natural_order_and_may_repeat_keys(tmp_path, read, kind):
    for number in (10, 2, 1):
        pack(tmp_path / "in" / f"part-{number}", {"k.png": number, "k.cls": str(number)}, kind)
    expected = {"train": [(1, 1), (2, 2), (10, 10)]}
    for source in ("in", f"in/part-*.{kind}", f"in/part-{{{{1..2}},10}}.{kind}"):
        assert read(tmp_path / source) == expected
    joined = b"".join((tmp_path / "in" / f"part-{number}.{kind}").read_bytes() for number in (1, 2, 10))
    (tmp_path / "joined").write_bytes(joined)
    assert read(tmp_path / "joined") == expected
    with pytest.raises(fastimg.SourceError, match=r"part-3.* does not exist"):
        read(tmp_path / f"in/part-{{1..3}}.{kind}")


def test_archives_named_for_splits_share_their_classes(tmp_path, converted):
    train, val = (
        pack(tmp_path / name, files, "tar")
        for name, files in (("train", {"a/1.png": 1, "b/1.png": 2}), ("val", {"b/1.png": 3}))
    )
    for source in ([train, val], {"train": train, "val": val}):
        assert fastimg.open(converted(source).path, "val")[0]["label"] == 1


def test_several_folders_are_one_tree(tmp_path, read):
    sources = [pack(tmp_path / str(n), {"a/1.png": n, "b/1.png": n + 1}, "folder") for n in (1, 5)]
    assert read(sources) == {"train": [(1, "a"), (5, "a"), (2, "b"), (6, "b")]}
    assert read([sources[0] / "b", sources[1] / "a"]) == {"train": [(5, "a"), (2, "b")]}
    assert read([sources[0] / "b/1.png", sources[0] / "a/1.png"]) == {"train": [(2, "b"), (1, "a")]}


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_links_long_names_and_nested_tars(tmp_path, read, format, mode):
    root, long = pack(tmp_path / "data", {"a/1.png": 1}, "folder"), "é" * 120
    (root / long).mkdir()
    (root / long / "2.png").symlink_to("../a/1.png")
    os.link(root / "a/1.png", root / "a/hard.png")
    (root / "b").symlink_to("a")
    expected = {"train": [(1, "a"), (1, "a"), (1, "b"), (1, "b"), (1, long)]}
    with tarfile.open(tmp_path / "links", mode, format=format) as archive:
        archive.add(root, ".")
    (root / "a" / "loop").symlink_to("..")
    assert read(root) == read(tmp_path / "links") == expected
    inner = {f"n{number}.tar": tar_bytes({"x.JPEG": png(number)}) for number in (2, 1)}
    (tmp_path / "nested").write_bytes(tar_bytes(inner, mode, format=format))
    assert read(tmp_path / "nested") == {"train": [(1, "n1"), (2, "n2")]}


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_hostile_names_write_nothing_outside(tmp_path, kind):
    source = pack(tmp_path / "in" / "data", {"../../x.png": 1, f"{tmp_path}/y.png": 2}, kind)
    before = set(tree(tmp_path))
    assert fastimg.convert(source, tmp_path / "out" / "store", progress=False).rows == 2
    assert all(name.startswith("out/store/") for name in set(tree(tmp_path)) - before)


def test_a_compressed_archive_is_read_twice(tmp_path, monkeypatch):
    files = {f"{row}.png": encode(pixels(row, (40, 40, 3))) for row in range(300)}
    source = pack(
        tmp_path / "data", {**files, "metadata.csv": "file_name\n" + "\n".join(reversed(files))}, "tar.gz"
    )
    counted = []

    class Counting(io.FileIO):
        def read(self, size=-1):
            counted.append(len(content := super().read(size)))
            return content

        def readinto(self, buffer):
            counted.append(super().readinto(buffer))
            return counted[-1]

    for module in ("trees.tar_archive", "identity", "files"):
        monkeypatch.setattr(f"fastimg.sources.{module}.open_file", lambda path, **_: Counting(path))
    assert_same(fastimg.load(source)["image"], [pixels(row, (40, 40, 3)) for row in range(299, -1, -1)])
    assert 1.9 < sum(counted) / source.stat().st_size < 2.05


def test_samples_far_apart_wait_on_disk(tmp_path, read, monkeypatch):
    monkeypatch.setattr(parts, "_MAX_WAITING_BYTES", 200)
    monkeypatch.setattr(tar_archive, "_MAX_KEPT_SMALL_FILES", 2)
    files = {f"{n}.png": n for n in range(20)} | {f"{n}.txt": str(n) for n in reversed(range(20))}
    assert read(pack(tmp_path / "data", files, "tar.gz")) == {"train": [(n, str(n)) for n in range(20)]}


@pytest.mark.parametrize("kind", ["tar", "tar.gz", "tar.bz2", "tar.xz", "tar.zst", "zip"])
def test_a_cut_off_archive_is_an_error(tmp_path, converted, kind):
    source = pack(tmp_path / "data", {f"{row}.png": encode(pixels(row, (30, 30))) for row in range(40)}, kind)
    whole = source.read_bytes()
    for length in (len(whole) // 2 + 1, 700, 60):
        source.write_bytes(whole[:length])
        with pytest.raises(fastimg.SourceError, match=r"data\..*(cut-off|not a dataset)"):
            converted(source, on_error="skip")


def test_damage_inside_an_archive(tmp_path, converted):
    whole = tar_bytes({f"{row}.png": png(row) for row in range(3)})
    (tmp_path / "a").write_bytes(whole[:1024] + b"x" * 20 + whole[1044:])
    with pytest.raises(fastimg.SourceError, match=r"after 0\.png"):
        converted(tmp_path / "a")
    (tmp_path / "a").write_bytes(whole[:2048])
    with pytest.warns(fastimg.DataWarning, match="may be cut off"):
        converted(tmp_path / "a")
    zipped = gzip.compress(whole)
    (tmp_path / "a").write_bytes(zipped[:-8] + bytes(4) + zipped[-4:])
    with pytest.raises(fastimg.SourceError, match=r"CRC|data check|not a dataset"):
        converted(tmp_path / "a")


@pytest.mark.parametrize(
    "method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
)
def test_zip_methods_and_checksums(tmp_path, converted, method):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", method) as archive:
        archive.writestr("a.bmp", encode(pixels(0, (30, 30, 3)), "BMP"))
    assert_same(converted(tmp_path / "a.zip")[0]["image"], pixels(0, (30, 30, 3)))
    content = bytearray((tmp_path / "a.zip").read_bytes())
    content[1500] ^= 1
    (tmp_path / "a.zip").write_bytes(content)
    with pytest.raises(fastimg.SourceError, match=r"a\.bmp.*damaged"):
        converted(tmp_path / "a.zip")


def test_a_broken_image_takes_its_label_along(make, read):
    source = make({"a/1.png": 1, "a/2.png": b"", "b/3.png": 3})
    with pytest.raises(fastimg.SourceError, match=r"row 1 \(a/2\.png\).*empty"):
        read(source)
    with pytest.warns(fastimg.DataWarning):
        assert read(source, on_error="skip") == {"train": [(1, "a"), (3, "b")]}


def test_limits_name_their_option(make, read):
    source = make({"a.png": 1, "metadata.csv": "file_name\na.png\n"})
    for option in ("max_member_bytes", "max_metadata_bytes"):
        with pytest.raises(fastimg.SourceError, match=option):
            read(source, **{option: 10})


def test_pickles_in_a_shard_stay_bytes(tmp_path, converted):
    array = io.BytesIO()
    np.save(array, np.arange(3))
    files = {"a.png": 1, "a.pyd": b"cos\nabort\n(tR.", "a.npy": array.getvalue()}
    row = converted(pack(tmp_path / "data", files, "tar"))[0]
    assert (row["pyd"], row["npy"].tolist()) == (files["a.pyd"], [0, 1, 2])


def test_the_real_shard(converted):
    with tarfile.open(shared("webdataset/sample.tgz")) as archive:
        files = {entry.name: archive.extractfile(entry).read() for entry in archive}
    keys, store = (
        [name[:-4] for name in files if name.endswith(".png")],
        converted(shared("webdataset/sample.tgz")),
    )
    assert list(store["cls"]) == [int(files[f"{key}.cls"]) for key in keys]
    assert_same(store["image"], [pillow(files[f"{key}.png"]) for key in keys])


def test_real_photos_resized_as_torchvision_does(converted):
    from torchvision.transforms import Resize

    for folder, size in (("photos", 100), ("exif", (50, 70))):
        store = converted(shared(folder), resize=size, exif=False, mode="RGB", columns=["image", "file_name"])
        for row in store:
            with Image.open(shared(folder) / row["file_name"]) as image:
                assert_same(row["image"], Resize(size)(image.convert("RGB")))


def test_a_parquet_list_keeps_its_class_names(tmp_path, converted):
    folder = pack(tmp_path / "a", {"0.png": 0, "1.png": 1}, "folder")
    table = hf_table([b""] * 2, File_Name=["1.png", "0.png"]).drop_columns("image")
    store = converted(write_parquet(folder / "metadata.parquet", table).parent)
    assert store.classes == CLASSES
    assert [(row["image"].max(), row["label"]) for row in store] == [(1, 0), (0, 1)]


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_tar_headers_are_those_that_tarfile_reads(format):
    rng = np.random.default_rng(format)
    names = [
        "/".join(
            "".join(rng.choice(list("ab é."), rng.integers(1, 25))) + "x" for _ in range(rng.integers(1, 4))
        )
        for _ in range(200)
    ]
    content = tar_bytes([(name, bytes(int(rng.integers(1200)))) for name in names], format=format)
    with tarfile.open(fileobj=io.BytesIO(content), encoding="utf-8") as archive:
        ours, theirs = (
            [(header.name, header.size, header.type, header.offset_data) for header in headers]
            for headers in (Headers(Cursor(io.BytesIO(content), can_seek=True), 0, None), archive)
        )
    assert len(ours) == 200 and ours == theirs


def test_classes_number_the_only_other_column_whatever_its_name(tmp_path, converted):
    tables = {
        "a.csv": "id,species\n0.png,dog\n1.png,cat\n",
        "b.csv": "id,species,fold\n0.png,dog,0\n1.png,cat,1\n",
    }
    pack(tmp_path, {"photos/0.png": 0, "photos/1.png": 1, **tables}, "folder")
    convert = partial(converted, tmp_path / "photos", classes=["cat", "dog"])
    for options in (
        {"metadata": tmp_path / "a.csv"},
        {"metadata": tmp_path / "b.csv", "columns": ["image", "species"]},
    ):
        store = convert(**options)
        assert (store["species"][:].tolist(), store.classes) == ([1, 0], ["cat", "dog"])
    with pytest.raises(fastimg.UsageError, match=r"'species', 'fold'\. Name the one with the labels 'label'"):
        convert(metadata=tmp_path / "b.csv")
