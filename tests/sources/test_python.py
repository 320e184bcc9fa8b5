"""Python objects, text tables, other stores and URLs as sources."""

import functools
import gzip
import json
import pickle
from http.server import SimpleHTTPRequestHandler

import datasets
import fsspec
import numpy as np
import pyarrow as pa
import pytest
import torch
from helpers import (
    CLASSES,
    assert_rows,
    assert_same,
    deep_png,
    encode,
    hf_table,
    numbered_parquet,
    pack,
    pixels,
    png,
    serving,
    varied,
    warns,
)
from PIL import Image
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.datasets import CIFAR10, ImageFolder
from torchvision.transforms import v2

import fastimg

ROWS = 7
IMAGES = np.stack([pixels(row) for row in range(ROWS)])
LABELS = np.arange(ROWS) % 3


def reusing_one_buffer():
    buffer = np.empty((6, 5), np.uint8)
    for row in range(ROWS):
        buffer[:] = pixels(row)
        yield buffer, row % 3


@pytest.mark.parametrize(
    "make",
    [
        lambda: {"image": IMAGES, "label": LABELS},
        lambda: {"image": list(map(Image.fromarray, IMAGES)), "label": LABELS.tolist()},
        lambda: {"image": list(map(encode, IMAGES)), "label": pa.array(LABELS)},
        lambda: {
            "image": [{"bytes": encode(image), "path": None} for image in IMAGES],
            "label": torch.tensor(LABELS),
        },
        lambda: (IMAGES[..., None], LABELS),
        lambda: (torch.tensor(IMAGES)[:, None], torch.tensor(LABELS)),
        lambda: torch.utils.data.TensorDataset(torch.tensor(IMAGES)[:, None], torch.tensor(LABELS)),
        lambda: list(zip(IMAGES, LABELS, strict=True)),
        lambda: ({"image": image, "label": label} for image, label in zip(IMAGES, LABELS, strict=True)),
        lambda: hf_table(list(map(encode, IMAGES))),
        lambda: hf_table(list(map(encode, IMAGES))).to_pandas(),
        lambda: datasets.Dataset(hf_table(list(map(encode, IMAGES)))).to_iterable_dataset(),
        reusing_one_buffer,
    ],
)
def test_objects(converted, make):
    assert_rows(converted(make()), range(ROWS))


def test_arrays_of_any_type_and_shape(converted, any_shards):
    columns = {
        "embedding": np.random.default_rng(0).random((ROWS, 3)).astype(">f2"),
        "boxes": [np.full((row % 3, 4), row, np.float32) for row in range(ROWS)],
        "wave": [torch.full((200,), 1j * row) for row in range(ROWS)],
        "tokens": [list(range(row)) for row in range(ROWS)],
    }
    store = converted(columns)
    assert_same(store["embedding"], columns["embedding"].astype("f2"))
    for row in range(ROWS):
        assert_same(store[row]["boxes"], columns["boxes"][row])
        assert_same(store[row]["wave"], columns["wave"][row])
    assert store["tokens"][:] == columns["tokens"]
    assert_same(converted(IMAGES)["image"], IMAGES)


def test_load_tells_box_formats_apart():
    for box_format in ("xyxy", "xywh"):
        boxes = tv_tensors.BoundingBoxes([[1, 1, 2, 3]], format=box_format, canvas_size=(6, 5))
        store = fastimg.load([(IMAGES[0], {"boxes": boxes, "labels": torch.tensor([1])})], progress=False)
        assert store["label"].spec.objects.box_format == box_format


@pytest.mark.parametrize("dtype", [np.int64, bool])
def test_integer_arrays_of_the_images_size_are_masks(converted, dtype):
    masks = (IMAGES > 128).astype(dtype)
    for source in ((IMAGES, masks), list(zip(map(Image.fromarray, IMAGES), masks, strict=True))):
        dataset = fastimg.FastImageDataset(converted(source), transforms=v2.RandomHorizontalFlip(1))
        assert_same(dataset[2][1][0], masks[2, :, ::-1].astype(np.uint8))
    with pytest.warns(fastimg.DataWarning, match="BoundingBoxes"):
        converted(
            [
                (
                    IMAGES[0],
                    {"boxes": tv_tensors.BoundingBoxes([[0, 0, 2, 2]], format="XYXY", canvas_size=(6, 5))},
                )
            ]
        )
    assert fastimg.FastImageDataset(converted({"image": IMAGES, "diagnosis": LABELS}))[2][1] == 2


def test_types_settle_over_all_rows(converted):
    store = converted({"late": [None] * 5000 + [1], "wider": [1] * 5000 + [0.5]})
    assert (store[0], store[-1]) == ({"late": None, "wider": 1.0}, {"late": 1, "wider": 0.5})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"a": [1, 2], "b": [1]}, "one length"),
        ({"a": [1, 2, "x"]}, "row 2, column 'a'"),
        ({"a": [1] * 4096 + ["x"]}, "row 4096.*column 'a'"),
        ({"a": [object()]}, "row 0, column 'a'"),
        ({"a": [np.zeros(2), np.zeros(2, int)]}, "row 1, column 'a'.*int64"),
        ({"a": [np.zeros(2)] * 4096 + [np.zeros((2, 2))]}, "row 4096, column 'a'.*2-dim"),
        ({"image": [pixels(0), None]}, "row 1, column 'image'.*null"),
        ([{"a": 1}, {"b": 1}], "row 1.*'b'"),
        ((1 / (2 - row) for row in range(3)), "row 2.*division"),
        ([], "no rows"),
        (torch.utils.data.DataLoader(range(4), 2), "yields batches"),
        (5, "not a dataset"),
    ],
)
def test_bad_objects_name_the_row(converted, source, message):
    with pytest.raises(fastimg.SourceError, match=message):
        converted(source)


def test_torchvisions_cifar(tmp_path, converted, monkeypatch):
    folder = tmp_path / CIFAR10.base_folder
    folder.mkdir()
    (folder / "test_batch").write_bytes(
        pickle.dumps({"data": pixels(0, (ROWS, 3072)), "labels": LABELS.tolist()})
    )
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": CLASSES}))
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *_: True)
    cifar = CIFAR10(tmp_path, train=False)
    ours = fastimg.FastImageDataset(cifar)
    assert (list(ours), ours.classes) == (list(cifar), CLASSES)
    assert converted(torch.utils.data.Subset(cifar, [3])).classes == CLASSES
    cifar.transform = T.RandomHorizontalFlip()
    for source in (cifar, torch.utils.data.ConcatDataset([torch.utils.data.Subset(cifar, [0])])):
        with pytest.raises(fastimg.SourceError, match="one random draw.*pass it to FastImageDataset"):  # noqa: RUF043
            converted(source)


def test_an_image_folder_object_keeps_its_own_results(tmp_path, converted):
    exif = Image.Exif()
    exif[0x0112] = 6
    folder = ImageFolder(
        pack(
            tmp_path / "a",
            {"x/1.jpg": encode(pixels(0), "JPEG", exif=exif), "y/1.png": encode(varied(0, 4))},
            "folder",
        )
    )
    for ours, (image, label) in zip(converted(folder), folder, strict=True):
        assert_same(ours["image"], image)
        assert ours["label"] == label


def test_classes_renumber_any_labels(converted):
    for labels in (["cat", "ant", None], [2, 0, None]):
        store = converted({"label": labels}, classes=CLASSES)
        assert (store["label"][:], store.classes) == ([2, 0, None], CLASSES)
    assert list(converted(converted({"y": [0, -1]}, classes=CLASSES), classes=CLASSES[::-1])["y"]) == [2, -1]
    other = converted({"label": [0]}, classes=["bee"])
    with pytest.raises(fastimg.SourceError, match="different classes"):
        converted({"train": store, "test": other})


@pytest.mark.parametrize("size", [4, 11, (7, 3)])
def test_resize(converted, size):
    masks = [pixels(row, varied(row).shape[:2], np.uint16 if row == 3 else np.uint8) for row in range(ROWS)]
    columns = {
        "image": list(map(varied, range(ROWS))),
        "clear": [varied(row, 4) for row in range(ROWS)],
        "seg": masks,
    }
    plain, premultiplied = (
        converted(columns, resize=size, masks=["seg"], mode=mode) for mode in (None, "RGBA")
    )
    resize = T.Resize(size)
    for row in range(ROWS):
        assert_same(plain[row]["image"], resize(Image.fromarray(varied(row))))
        assert_same(plain[row]["clear"][..., :3], resize(Image.fromarray(varied(row, 4)).convert("RGB")))
        assert_same(premultiplied[row]["clear"], resize(Image.fromarray(varied(row, 4))))
        nearest = T.Resize(size, T.InterpolationMode.NEAREST)(Image.fromarray(masks[row].astype(np.int32)))
        assert_same(plain[row]["seg"], np.asarray(nearest).astype(np.uint16))
    deep = converted({"image": [deep_png(np.full((6, 5, 3), 54321, np.uint16))]}, resize=size)[0]["image"]
    assert (deep.dtype, set(deep.ravel())) == (np.uint16, {54321})


def test_a_store_or_a_view_as_a_source(converted, any_shards):
    columns = {
        "image": [encode(varied(row), "JPEG") for row in range(ROWS)],
        "frames": [[encode(pixels(row))] * (row % 3) for row in range(ROWS)],
        "mask": [encode(varied(row)[..., 0]) for row in range(ROWS)],
        "label": LABELS,
        "text": [None, *"abcdef"],
        "boxes": [np.full((row % 3, 4), row) for row in range(ROWS)],
    }
    first = converted(columns, classes=CLASSES, keep_encoded=True)
    for source, rows in ((first.path, range(ROWS)), (first.select([5, 0, 5]), [5, 0, 5])):
        second = converted(source, keep_encoded=True)
        np.testing.assert_equal(list(second), list(first.select(rows)))
        assert (second.classes, second["mask"].spec.kind) == (CLASSES, "mask")
        assert [second.encoded(place) for place in range(len(rows))] == [
            columns["image"][row] for row in rows
        ]


def test_numpy_files(tmp_path, converted):
    np.savez_compressed(
        tmp_path / "a.npz", x_train=IMAGES, y_train=LABELS[:, None], x_test=IMAGES[:2], y_test=LABELS[:2]
    )
    np.save(tmp_path / "b.npy", IMAGES)
    np.save(tmp_path / "c.npy", np.array([object()]))
    assert_rows(fastimg.open(converted(tmp_path / "a.npz").path, "test"), range(2))
    assert_same(converted(tmp_path / "b.npy")["image"], IMAGES)
    with pytest.raises(fastimg.SourceError, match=r"c\.npy"):
        converted(tmp_path / "c.npy")


TABLE = [
    {"text": 'a, "b"\nc', "n": -1, "x": 0.5, "ok": True, "code": "007"},
    {"text": "é; ü", "n": None, "x": 2.0, "ok": False, "code": "12"},
]
CSV = 'text,n,x,ok,code\n"a, ""b""\nc",-1,0.5,true,007\né; ü,,2,FALSE,12\n'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV.encode()),
        ("a.csv.gz", gzip.compress(CSV.encode(), mtime=0)),
        ("no-extension", CSV.encode("utf-16")),
        (
            "a.csv",
            'Report;;;;\r\n\r\ntext;n;x;ok;code;\r\n"a, ""b""\nc";-1;0,5;TRUE;007;\r\n'
            ';;;;\r\n"é; ü";;2;FALSE;12;'.encode("cp1252"),
        ),
        ("a.jsonl", "\r\n\r\n".join(map(json.dumps, TABLE)).encode("utf-8-sig")),
        ("a.json", json.dumps(TABLE, indent=1).encode()),
    ],
)
def test_text_tables(tmp_path, converted, name, content):
    (tmp_path / name).write_bytes(content)
    with warns("not Unicode" if content.startswith(b"Report") else None):
        assert list(converted(tmp_path / name)) == TABLE


@pytest.mark.parametrize(
    ("content", "message"),
    [("a,b\n1,2\n1,2\n1,2,3\n", "line 4"), ('a,b\n1,2\n1,"x\n', "quotes"), ('{"a": 1}\n{"a": ', "line 2")],
)
def test_broken_text_tables(tmp_path, converted, content, message):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(fastimg.SourceError, match=message):
        converted(tmp_path / "a.csv")


def test_a_stray_word_among_numbers_is_reported(tmp_path, converted):
    root = pack(
        tmp_path / "a", {"1.png": 1, "metadata.csv": "file_name,n\n1.png,1\n1.png,n/a\n1.png,3\n"}, "folder"
    )
    for source in (root, root / "metadata.csv"):
        with pytest.warns(fastimg.DataWarning, match="'n' is mostly numbers.*'n/a'"):
            assert converted(source)["n"][:] == ["1", "n/a", "3"]


def test_a_table_of_image_paths(tmp_path, converted):
    files = {f"d/{row}.png": encode(pixels(row)) for row in range(2)}
    root = pack(
        tmp_path / "a",
        {**files, "t.csv": "image,label\nd\\0.png,0\nd/1.png,1\nhttp://127.0.0.1:1/x.png,2\n"},
        "folder",
    )
    with pytest.warns(fastimg.DataWarning):
        assert_rows(converted(root / "t.csv", on_error="skip"), range(2))
    assert "not fetched" in converted.report.skipped[0]


def test_urls(tmp_path, converted):
    files = {f"{CLASSES[row]}/{row}.png": encode(pixels(row)) for row in range(3)}
    for kind in ("folder", "zip", "tar.gz"):
        pack(tmp_path / "web" / "data", files, kind)
    numbered_parquet(tmp_path / "web" / "a.parquet", 3)
    memory = fsspec.filesystem("memory")
    memory.put(str(tmp_path / "web"), f"/{tmp_path.name}", recursive=True)
    for name in ("data", "data.zip", "data.tar.gz", "a.parquet", "*.parquet"):
        assert_rows(converted(f"memory://{tmp_path.name}/{name}"), range(3))
    with serving(functools.partial(SimpleHTTPRequestHandler, directory=tmp_path / "web")) as address:
        assert_rows(converted(f"{address}/data.tar.gz"), range(3))
        with pytest.raises(fastimg.SourceError, match="does not exist"):
            converted(f"{address}/gone.tar")


def test_linked_files_are_bounded_and_names_are_text(tmp_path, converted):
    (tmp_path / "a.png").write_bytes(png(1))
    (tmp_path / "b.png").mkdir()
    for name, options, message in (
        ("b.png", {}, "not a regular file"),
        ("a.png", {"max_member_bytes": 9}, "max_member"),
    ):
        with pytest.raises(fastimg.SourceError, match=message):
            converted({"image": [tmp_path / name]}, **options)
    with pytest.raises(fastimg.SourceError, match="could not be opened"):
        converted({"label": [0]}, classes=["\ud800"])


class Flipping:
    """Random under a name that says nothing of it."""

    def __init__(self, chance):
        self.chance, self.rng, self.reads = chance, np.random.default_rng(0), 0

    def __len__(self):
        return 3

    def __getitem__(self, row):
        self.reads += 1
        return IMAGES[row][:: -1 if self.rng.random() < self.chance else 1], row, f"read {self.reads}"


def test_a_random_dataset_is_not_frozen_in_silence(converted):
    with pytest.raises(fastimg.SourceError, match=r"another 'image' when row \d was read again"):
        fastimg.load(Flipping(0.2))
    with warns("draws at random"):
        converted(Flipping(0.2))
    assert converted(Flipping(0)).columns == ["image", "label", "column_2"]
    assert "kept as 'column_2'" in str(converted.report)


def test_a_key_spares_reading_the_rows():
    first, again, changed = (Flipping(0) for _ in range(3))
    assert fastimg.load(first, key="v1").path == fastimg.load(again, key="v1").path
    assert len(fastimg.load(again, key="v1", limit=2)) == 2 < len(fastimg.load(changed, key="v2"))
    assert len(fastimg.load({"n": [1]}, key="v1")) == 1
    unread = Flipping(0)
    assert (len(fastimg.FastImageDataset(unread, key="v1")), unread.reads) == (3, 0)


def test_h5py_and_zarr_arrays_are_columns(tmp_path, converted):
    import h5py
    import zarr

    images, names = np.array(IMAGES), [f"é{row}" for row in range(len(IMAGES))]
    group = zarr.open_group(tmp_path / "in.zarr")
    group.create_array("train/image", data=images, chunks=(2, *images.shape[1:]))
    group.create_array("train/name", shape=len(names), dtype=str)[:] = names
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["train/image"], file["train/name"] = images, names
        for top in (file, group):
            for source in (top, top["train"], {"image": top["train/image"], "name": top["train/name"]}):
                store = converted(source)
                assert_same(store["image"], images)
                assert list(store["name"]) == names
            assert_same(converted((top["train/image"], list(range(len(names)))))["image"], images)
            assert len(converted(top["train/image"], limit=2)) == 2


def test_a_path_that_no_file_can_have_is_reported_with_its_row(tmp_path, converted):
    Image.new("L", (3, 3)).save(tmp_path / "a.png")
    (tmp_path / "table.csv").write_text("file_name,label\na.png,x\nb\0.png,y\n")
    with pytest.raises(fastimg.SourceError, match=r"table\.csv, row 1.*null byte"):
        converted(tmp_path / "table.csv")
