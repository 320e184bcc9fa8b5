"""What is inferred from a tree has one reading, and whatever is left out or in doubt is said."""

import io
import json
import re
import tarfile
import warnings
import zipfile
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import encode, hf_table, pack, png, rows_of, tar_bytes, warns, write_parquet
from source_files import mask, photo

import fastimg

ABCD = {"a.png": 1, "b.png": 2, "c.png": 3, "d.png": 4}
small_mask = partial(mask, size=(2, 3))
HEIC = b"\0\0\0\x1cftypheic\0\0\0\0mif1heicmiaf"


# Each has its files, its rows, and what the warnings must say.
CASES = {
    "a list of photos and masks, from another machine": (
        {
            "train/a.png": 200,
            "trainannot/a.png": small_mask(3),
            "train.txt": "/old/train/a.png /old/trainannot/a.png\n",
        },
        {"train": [(200, 3)]},
        None,
    ),
    "a table of photos and masks": (
        {
            "x/1.png": 200,
            "y/2.png": small_mask(3),
            "metadata.csv": "image_path,mask_path,label\nx/1.png,y/2.png,7\n",
        },
        {"train": [(200, 3, 7)]},
        None,
    ),
    "a list whose first image is gone": (
        ABCD | {"train.txt": "zz 5\na 0\nb 1\nc 2\nd 3\n"},
        {"train": [(1, 0), (2, 1), (3, 2), (4, 3)]},
        "1 row with no image: 'zz'",
    ),
    "a list with half its images gone": (
        {"a.png": 1, "b.png": 2, "train.txt": "a.png 0\nb.png 5\nx.png 3\ny.png 5\n"},
        {"train": [(1, 0), (2, 5)]},
        "2 rows with no image",
    ),
    "a list with most of its images gone": (
        {"a.png": 1, "all.txt": "a.png 0\nx.png 3\ny.png 5\n"},
        {"train": [(1,)]},
        r"did not use 'all\.txt'",
    ),
    "a name that is missing here and is there in another folder": (
        {
            "train/a.png": 1,
            "test/b.png": 2,
            "train/metadata.csv": "file_name,label\na.png,0\nb.png,1\n",
            "test/metadata.csv": "file_name,label\nb.png,7\n",
        },
        {"train": [(1, 0)], "test": [(2, 7)]},
        r"no image: 'b\.png'",
    ),
    "lists named for splits whose folders have the same names": (
        {"train/0.png": 1, "test/0.png": 2, "train.txt": "0.png 5\n", "test.txt": "0.png 6\n"},
        {"train": [(1, 5)], "test": [(2, 6)]},
        None,
    ),
    "a prefix on only some names": (
        {"a.png": 1, "b.png": 2, "metadata.csv": "file_name,label\na.png,0\nother/b.png,1\n"},
        {"train": [(1, 0)]},
        "no image: 'other/b.png'|no row in the metadata: 'b.png'",
    ),
    "two names that differ in case": (
        {"a.png": 1, "metadata.csv": "file_name,label\nA.png,0\na.png,1\n"},
        {"train": [(1, 1)]},
        r"no image: 'A\.png'",
    ),
    "several labels on a line": (
        {"a.png": 1, "b.png": 2, "list.txt": "a.png 0 1 0\nb.png 1 1 0\n"},
        {"train": [(1, 0, 1, 0), (2, 1, 1, 0)]},
        "only the first is taken as the label",
    ),
    "text labels with numbers": (
        ABCD | {"labels.txt": "a.png hello\nb.png 12 34\nc.png room 4 5\nd.png a b\n"},
        {"train": [(1, "hello"), (2, "12 34"), (3, "room 4 5"), (4, "a b")]},
        None,
    ),
    "labels that only look like decimals": (
        ABCD | {"metadata.csv": "file_name\tlabel\na.png\t1,2\nb.png\t3\nc.png\t1,10\nd.png\t1,1\n"},
        {"train": [(1, "1,2"), (2, "3"), (3, "1,10"), (4, "1,1")]},
        "kept as text",
    ),
    "box files": (
        {f"images/{n}.jpg": n for n in range(2)}
        | {f"labels/{n}.txt": f"{1 - n} 0.5 0.4 0.2 0.2\n" for n in range(2)},
        {"train": [(0,), (1,)]},
        'took no boxes from 2 YOLO files.*annotations="labels"',
    ),
    "other text files": (
        {f"images/{n}.jpg": n for n in range(2)} | {f"labels/{n}.txt": "a cat" for n in range(2)},
        {"train": [(0,), (1,)]},
        "2 files named like the images",
    ),
    "a partition": (
        {"a.png": 1, "b.png": 2, "list_eval_partition.txt": "a.png 0\nb.png 2\n"},
        {"train": [(1, 0), (2, 2)]},
        "kept as 'partition'",
    ),
    "labels outside the class folders": (
        {"train/a/1.png": 1, "train/b/2.png": 2, "val/3.png": 3, "val/labels.txt": "3.png c\n"},
        {"train": [(1, "a"), (2, "b")], "val": [(3, "c")]},
        "'c' are not among",
    ),
    "a split column beside class folders": (
        {
            "auk/1.jpg": 1,
            "auk/2.jpg": 2,
            "wren/3.jpg": 3,
            "rows.csv": "name,split\n1.jpg,train\n2.jpg,test\n3.jpg,train\n",
        },
        {"train": [(1, "auk"), (2, "auk"), (3, "wren")]},
        r"did not use 'rows\.csv'",
    ),
    "a list that repeats the class folders": (
        {
            "auk/1.jpg": 1,
            "wren/3.jpg": 3,
            "rows.csv": "name,label\n1.jpg,auk\n3.jpg,wren\n",
            "classes.txt": "auk\nwren\n",
        },
        {"train": [(1, "auk"), (3, "wren")]},
        None,
    ),
    "masks in a folder of another name": (
        {"train/images/a.png": 200, "train/gt/a.png": small_mask(3)},
        {"train": [(200, 3)]},
        None,
    ),
    "masks beside their photos": (
        {
            "b/b (1).png": 200,
            "b/b (1)_mask.png": small_mask(1),
            "m/m (1).png": 201,
            "m/m (1)_mask.png": small_mask(2),
        },
        {"train": [(200, 1, "b"), (201, 2, "m")]},
        None,
    ),
    "two masks for a photo": (
        {"a.png": 200, "a_mask.png": small_mask(1), "a_mask_1.png": small_mask(2)},
        {"train": [(200,)]},
        "2 images that look like masks",
    ),
    "masks with no word for it": (
        {"in/1.png": photo(200), "out/1.png": encode(np.zeros((8, 8), np.uint8))},
        {"train": [(200, "in"), (0, "out")]},
        "'out' look like the masks",
    ),
    "photos of masks": (
        {"mask/1.png": photo(1), "plain/1.png": photo(2)},
        {"train": [(1, "mask"), (2, "plain")]},
        None,
    ),
    "one class in two Unicode forms": (
        {"train/cafe\u0301/1.png": 1, "train/tea/1.png": 2, "val/caf\u00e9/1.png": 3},
        {"train": [(1, "caf\u00e9"), (2, "tea")], "val": [(3, "caf\u00e9")]},
        None,
    ),
    "classes named like splits": (
        {"bus/1.jpg": 1, "test tube/1.jpg": 2, "train/1.jpg": 3},
        {"train": [(1, "bus"), (2, "test tube"), (3, "train")]},
        "named like splits",
    ),
    "splits with short names": (
        {"DUTS-TE/1.jpg": 1, "DUTS-TR/2.jpg": 2},
        {"train": [(1, "DUTS-TE"), (2, "DUTS-TR")]},
        "named like splits",
    ),
    "classes under their first letters": (
        {"a/abbey/1.jpg": 1, "a/alley/1.jpg": 2, "b/bar/1.jpg": 3},
        {"train": [(1, "a"), (2, "a"), (3, "b")]},
        "those inside them, 'abbey'",
    ),
    "a format that isn't read": (
        {"ant/1.jpg": 1, "bee/1.HEIC": HEIC, "cow/1.jpg": 3},
        {"train": [(1, "ant"), (3, "cow")]},
        "is HEIC.*pillow-heif",
    ),
    "tables that were joined, with their headers": (
        ABCD | {"metadata.csv": "file_name,label\na.png,5\nb.png,6\nfile_name,label\nc.png,7\nd.png,8\n"},
        {"train": [(1, 5), (2, 6), (3, 7), (4, 8)]},
        None,
    ),
    "rows with a cell too few, and an empty one too many": (
        ABCD | {"metadata.csv": "file_name,label,note\na.png,5,x\nb.png,6\nc.png,7,y,\nd.png,8,z\n"},
        {"train": [(1, 5, "x"), (2, 6, None), (3, 7, "y"), (4, 8, "z")]},
        None,
    ),
    "labels that are equal as numbers": (
        ABCD | {"metadata.csv": "file_name,label\na.png,1.1\nb.png,1.10\nc.png,1.2\nd.png,1.1\n"},
        {"train": [(1, "1.1"), (2, "1.10"), (3, "1.2"), (4, "1.1")]},
        "would become one label",
    ),
    "commas that may mark thousands": (
        ABCD | {"metadata.csv": "file_name;n\na.png;1,200\nb.png;3,400\nc.png;5\nd.png;6\n"},
        {"train": [(1, "1,200"), (2, "3,400"), (3, "5"), (4, "6")]},
        "thousands or decimals",
    ),
    "a label in both of Unicode's spellings": (
        ABCD | {"metadata.csv": "file_name,label\na.png,caf\u00e9\nb.png,cafe\u0301\nc.png,tea\nd.png,tea\n"},
        {"train": [(1, "caf\u00e9"), (2, "caf\u00e9"), (3, "tea"), (4, "tea")]},
        None,
    ),
    "captions that aren't UTF-8": (
        {"a.png": 1, "a.txt": b"caf\xe9", "b.png": 2, "b.txt": b"caf\xe8"},
        {"train": [(1, r"caf\xe9"), (2, r"caf\xe8")]},
        "escapes in 2 of its texts",
    ),
}


@pytest.mark.parametrize("kind", ["folder", "tar.gz"])
@pytest.mark.parametrize("name", CASES)
def test_cases(tmp_path, converted, name, kind):
    files, expected, warning = CASES[name]
    with warns(warning):
        assert rows_of(converted(pack(tmp_path / "data", files, kind))) == expected


def test_a_row_never_reaches_another_folders_image(tmp_path, converted):
    table = "file_name,label\ntrain/0.png,cat\ntest/0.png,dog\n"
    root = pack(tmp_path / "data", {"train/0.png": 1, "test/0.png": 2, "all.csv": table}, "folder")
    for folder, row in (("train", (1, "cat")), ("test", (2, "dog"))):
        with warns("1 row with no image"):
            assert rows_of(converted(root / folder, metadata=root / "all.csv")) == {"train": [row]}
    with pytest.raises(fastimg.SourceError, match="names none of the images"):
        converted(root / "test", metadata=[("train/0.png", "cat")])
    with pytest.raises(fastimg.SourceError, match=r"would all be the image '0\.png'"):
        converted((root / "test").rename(root / "other"), metadata=root / "all.csv")


def test_archives_with_the_same_names_keep_their_own_lists(tmp_path, converted):
    sources = [
        pack(tmp_path / split, {"0.png": n, "metadata.csv": f"file_name,label\n0.png,{n}\n"}, "zip")
        for n, split in enumerate(("train", "test"))
    ]
    assert rows_of(converted(sources)) == {"train": [(0, 0)], "test": [(1, 1)]}


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("a.png,0\nb.png,1\n", [(1, 0), (2, 1)]),
        (
            'image\tcaption\na.png\t"Best day\nb.png\ta dog\nc.png\t27"\n',
            [(1, '"Best day'), (2, "a dog"), (3, '27"')],
        ),
    ],
)
def test_a_table_reads_alike_as_a_source_and_as_a_list(tmp_path, converted, content, rows):
    root = pack(tmp_path / "data", ABCD | {"t.csv": content}, "folder")
    assert (
        rows_of(converted(root / "t.csv"))
        == rows_of(converted(root, metadata=root / "t.csv"))
        == {"train": rows}
    )


def test_paths_that_lead_nowhere(tmp_path, converted):
    root = pack(tmp_path / "data", {"images/a.png": 1, "t.csv": "image,label\na.png,0\n"}, "folder")
    with warns("gave no images"):
        converted(root / "t.csv")


def test_a_list_in_another_encoding(tmp_path, converted):
    table = "file_name,label\na.png,猫\nb.png,犬\n".encode("shift_jis")
    root = pack(tmp_path / "data", {"a.png": 1, "b.png": 2, "metadata.csv": table}, "folder")
    with warns("not Unicode.*encoding="):
        converted(root)
    assert rows_of(converted(root, encoding="shift_jis")) == {"train": [(1, "猫"), (2, "犬")]}
    with pytest.raises(fastimg.SourceError, match="not in utf-8"):
        converted(root, encoding="utf8")


@pytest.mark.parametrize("kind", ["folder", "tar", "zip"])
def test_names_that_are_not_utf8(tmp_path, converted, kind):
    classes = ["кит", "кот"]
    names = [f"{name}/1.png".encode("cp1251") for name in classes]
    files = {name.decode(errors="surrogateescape"): png(n) for n, name in enumerate(names)}
    if kind == "zip":
        source = pack(tmp_path / "data", {"AAA/1.png": 0, "BBB/1.png": 1}, kind)
        source.write_bytes(
            source.read_bytes().replace(b"AAA/1.png", names[0]).replace(b"BBB/1.png", names[1])
        )
    elif kind == "tar":
        (source := tmp_path / "data.tar").write_bytes(tar_bytes(files, format=tarfile.GNU_FORMAT))
    else:
        source = pack(tmp_path / "data", files, kind)
    with warns("names that are not Unicode"):
        assert len(converted(source).classes) == 2
    assert converted(source, encoding="cp1251").classes == classes


def test_opaque_alpha_is_no_part_of_a_mask(tmp_path, converted):
    def with_alpha(alpha):
        return encode(np.full((2, 3, 2), (2, alpha), np.uint8))

    for other, shape in ((small_mask(2), (2, 3)), (with_alpha(9), (2, 3, 2))):
        files = {"images/a.jpg": 1, "masks/a.png": with_alpha(255), "images/b.jpg": 1, "masks/b.png": other}
        assert converted(pack(tmp_path / str(len(shape)), files, "zip"))["mask"].shape == (2, *shape)


def test_shards_with_a_parquet_index_beside_them(tmp_path, converted):
    root = pack(tmp_path / "in" / "00000", {"0.jpg": 1, "0.txt": "one"}, "tar").parent
    pq.write_table(pa.table({"key": ["0", "1"], "status": ["success", "failed"]}), root / "00000.parquet")
    assert rows_of(converted(root)) == {"train": [(1, "one")]}


def test_labels_outside_the_classes(tmp_path, converted):
    with warns("1 of its labels lie outside"):
        table = hf_table([png(1), png(2)], ["only"])
        table = table.set_column(table.column_names.index("label"), "label", pa.array([-1, 1]))
        converted(write_parquet(tmp_path / "a.parquet", table))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("cifar-10-batches-py/data_batch_1", b"\x80\x02}q", "CIFAR's pickles.*datasets.CIFAR10"),
        ("train_32x32.mat", b"MATLAB 5.0 MAT-file", "MATLAB.*loadmat"),
        ("data.h5", b"\x89HDF\r\n\x1a\n", "HDF5.*h5py"),
        ("a.heic", HEIC, "HEIC.*pillow-heif"),
    ],
)
def test_other_formats_are_named(tmp_path, converted, name, content, message):
    folder, archive = (pack(tmp_path / "data", {name: content}, kind) for kind in ("folder", "tar.gz"))
    for source in (folder, folder / name, archive):
        with pytest.raises(fastimg.SourceError, match=message):
            converted(source)


def test_a_misnamed_heic_and_deflate64_are_named(tmp_path, converted):
    with pytest.raises(fastimg.SourceError, match=r"a\.jpg.*HEIC"):
        converted(pack(tmp_path / "a", {"a.jpg": HEIC}, "folder"))
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("a.png", png(1))
        archive.infolist()[0].compress_type = 9
    (tmp_path / "a.zip").write_bytes(content.getvalue())
    with pytest.raises(fastimg.SourceError, match=r"Deflate64.*Unpack"):
        converted(tmp_path / "a.zip")


def test_a_slice_is_no_split_name(tmp_path):
    store = fastimg.load(pack(tmp_path / "data", ABCD, "folder"), "train[:50%]")
    assert (store.split, len(store)) == ("train", 2)


CITYSCAPES = {
    "image": "leftImg8bit/{split}/{city}/{id}_leftImg8bit.png",
    "mask": "gtFine/{split}/{city}/{id}_gtFine_labelIds.png",
}
# Each has its files, its layout, its rows, and what the warnings must say.
LAYOUTS = {
    "Cityscapes": (
        {
            "leftImg8bit/train/ulm/ulm_1_leftImg8bit.png": 200,
            "leftImg8bit/val/jena/jena_1_leftImg8bit.png": 201,
            "gtFine/train/ulm/ulm_1_gtFine_labelIds.png": small_mask(3),
            "gtFine/train/ulm/ulm_1_gtFine_color.png": 9,
            "gtFine/train/ulm/ulm_1_gtFine_polygons.json": "{}",
            "gtFine/val/jena/jena_1_gtFine_labelIds.png": small_mask(4),
        },
        CITYSCAPES,
        {"train": [(200, 3, "ulm", "ulm_1")], "val": [(201, 4, "jena", "jena_1")]},
        "1 image that the layout gives no row",
    ),
    "CamVid": (
        {
            "CamVid/train/a.png": 200,
            "CamVid/trainannot/a.png": small_mask(3),
            "CamVid/val/a.png": 201,
            "CamVid/valannot/a.png": small_mask(4),
        },
        {"image": "{split}/{id}.png", "mask": "{split}annot/{id}.png"},
        {"train": [(200, 3, "a")], "val": [(201, 4, "a")]},
        None,
    ),
    "MVTec": (
        {
            "nut/train/good/0.png": 200,
            "nut/test/good/0.png": 201,
            "nut/test/cut/0.png": 202,
            "nut/ground_truth/cut/0_mask.png": small_mask(255),
        },
        {
            "image": "{object}/{split}/{label}/{id}.png",
            "mask?": "{object}/ground_truth/{label}/{id}_mask.png",
        },
        {
            "train": [(200, 0, "nut", "0", "good")],
            "test": [(202, 255, "nut", "0", "cut"), (201, 0, "nut", "0", "good")],
        },
        None,
    ),
    "SUN397": (
        {
            "SUN397/a/abbey/sun_1.jpg": 1,
            "SUN397/b/bar/indoor/sun_2.jpg": 2,
            "SUN397/ClassName.txt": "/a/abbey\n",
        },
        "SUN397/*/{label:**}/*.jpg",
        {"train": [(1, "abbey"), (2, "bar/indoor")]},
        None,
    ),
    "labels in names": (
        {"images/great_pyrenees_12.jpg": 1, "images/pug_3.JPG": 2},
        "{label}_{id}.jpg",
        {"train": [(1, "12", "great_pyrenees"), (2, "3", "pug")]},
        None,
    ),
    "numbers in names": (
        {"25_1_x.jpg": 1, "03_0_y.jpg": 2},
        "{label:d}_{sex:d}_*.jpg",
        {"train": [(2, 3, 0), (1, 25, 1)]},
        None,
    ),
    "two readings": ({"a_b_c.jpg": 1}, "{label}_*.jpg", {"train": [(1, "a_b")]}, "in two ways"),
    "captions, one of them missing": (
        {"x/1.jpg": 1, "x/2.jpg": 2, "y/1.txt": "one"},
        {"image": "x/{n:d}.jpg", "text": "y/{n:d}.txt"},
        {"train": [(1, "one", 1)]},
        r"no file for 'text'.*'text\?'",
    ),
}


@pytest.mark.parametrize("kind", ["folder", "tar.gz"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_stated_layouts(tmp_path, converted, name, kind):
    files, layout, expected, warning = LAYOUTS[name]
    with warns(warning):
        assert rows_of(converted(pack(tmp_path / "data", files, kind), layout=layout)) == expected


def test_a_layout_joins_archives_and_takes_a_list(tmp_path, converted):
    files = LAYOUTS["Cityscapes"][0]
    archives = [
        pack(
            tmp_path / f"{top}_trainvaltest",
            {name: own for name, own in files.items() if name.startswith(top) and "color" not in name},
            "zip",
        )
        for top in ("leftImg8bit", "gtFine")
    ]
    assert rows_of(converted(archives, layout=CITYSCAPES)) == LAYOUTS["Cityscapes"][2]
    store = converted(archives, layout=CITYSCAPES, metadata=[("jena_1_leftImg8bit.png", 7)])
    assert rows_of(store) == {"val": [(201, 4, "jena", "jena_1", 7)]}


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("{label/*.png", "a field is"),
        ("nowhere/*.png", r"fits no file.*'x/1\.png'"),
        ({"image": "x/*.png", "mask": "y/*.png"}, "share no field"),
        ({"image": "x/{id}.png", "mask": "y/{id}_*.png"}, "both fit"),
        ({"image": "{folder}/{id:d}.png", "mask": "y/{id}_a.png"}, "would go with both"),
        ({"id": "x/{id}.png"}, "a column and a field"),
    ],
)
def test_layouts_that_are_refused(tmp_path, converted, layout, message):
    source = pack(tmp_path / "data", {"x/1.png": 1, "z/1.png": 1, "y/1_a.png": 2, "y/1_b.png": 3}, "zip")
    with pytest.raises(fastimg.Error, match=message):
        converted(source, layout=layout)


@pytest.mark.parametrize(
    ("files", "columns"),
    [
        ({f"train/{kind}.{n}.jpg": n for kind in ("cat", "dog") for n in range(3)}, ["image", "id", "label"]),
        (LAYOUTS["MVTec"][0] | {"nut/test/cut/1.png": 5}, None),
        (
            LAYOUTS["Cityscapes"][0] | {"gtFine/train/ulm/ulm_1_gtFine_instanceIds.png": small_mask(1)},
            ["image", "mask", "folder2", "id"],
        ),
    ],
)
def test_a_suggested_layout_works(tmp_path, converted, files, columns):
    source = pack(tmp_path / "data", files, "zip")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fastimg.DataWarning)
        converted(source)
        suggested = re.search(
            r'layout=(\{".*"\}|"[^"]*")$', "\n".join(converted.report.warnings), re.MULTILINE
        )
        store = converted(source, layout=json.loads(suggested[1]))
    assert store.columns == columns if columns else "mask" in store.columns


def test_a_stray_quote_far_down_a_tab_separated_table(tmp_path, converted):
    captions = ["a dog"] * 3000 + ['"Best day', "a cat"]
    table = "image\tcaption\n" + "".join(f"a.png\t{caption}\n" for caption in captions)
    root = pack(tmp_path / "data", {"a.png": 1, "t.tsv": table}, "folder")
    assert list(converted(root / "t.tsv")["caption"]) == captions
    assert "quotes are read as plain text" in str(converted.report)


@pytest.mark.parametrize(
    "given",
    [
        [{"file_name": "b.png", "label": 7}, {"label": 5, "file_name": "a.png"}],
        pa.record_batch({"file_name": ["b.png", "a.png"], "label": [7, 5]}),
        {"picture": ["b.png", "a.png"], "label": np.array([7, 5])},
    ],
)
def test_metadata_from_python(tmp_path, given):
    root = pack(tmp_path / "data", {"a.png": 1, "b.png": 2}, "folder")
    assert rows_of(fastimg.load(root, metadata=given, progress=False)) == {"train": [(2, 7), (1, 5)]}


@pytest.mark.parametrize("kind", [np.array, pa.array, list])
def test_long_metadata_that_differs_in_one_label_gets_its_own_store(tmp_path, kind):
    root = pack(tmp_path / "data", {"a.png": 1}, "folder")
    for label in (1, 2):
        labels = [0] * 600 + [label] + [0] * 600
        metadata = {"file_name": ["a.png"] * len(labels), "label": kind(labels)}
        assert list(fastimg.load(root, metadata=metadata, progress=False)["label"]) == labels


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_archives_that_each_wrap_the_same_classes(tmp_path, converted, kind):
    sources = [
        pack(tmp_path / f"p{n}", {f"part{n}/cat/{n}.png": n, f"part{n}/dog/{n}.png": n + 10}, kind)
        for n in (1, 2)
    ]
    assert sorted(rows_of(converted(sources))["train"]) == [(1, "cat"), (2, "cat"), (11, "dog"), (12, "dog")]
