"""`shuffle`, `train_test_split`, `rename_column` and `remove_columns`, against Hugging Face's `datasets`."""

import logging
import operator
import pickle
from functools import partial

import datasets
import numpy as np
import pytest
import torch
from helpers import convert, encode, pixels
from torch.utils.data import DataLoader
from torchvision import transforms as T

import fastimg
from fastimg.conversion.export import export
from fastimg.store.boxes import objects_column

NAMES = ["ant", "bee", "cat", "dog", "eel"]
ROWS = 61


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    labels = np.random.default_rng(0).permutation(np.repeat(range(5), [30, 12, 12, 5, 2])).tolist()
    columns = {
        "image": [{"bytes": encode(pixels(row, (6, 5, 3))), "path": None} for row in range(ROWS)],
        "label": labels,
        "id": range(ROWS),
        "name": [NAMES[label] for label in labels],
    }
    theirs = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    theirs = theirs.cast_column("label", datasets.ClassLabel(names=NAMES))
    convert(theirs, path := tmp_path_factory.mktemp("views") / "store", keep_encoded=True)
    return fastimg.open(path), theirs


def ids(data):
    return list(map(int, data["id"]))


def seeded_ways(seed):
    """Each is made afresh for each library."""
    np.random.seed(seed)
    np.random.random(seed * 156)  # so that the global state is at its start, in the middle and at its end
    return [{"seed": seed}, {"generator": np.random.default_rng(seed)}, {}, {}]


@pytest.mark.parametrize("seed", range(3))
def test_shuffle_gives_the_rows_that_datasets_gives(pair, seed):
    ours, theirs = (
        [ids(data.select(range(50)).shuffle(**way)) for way in seeded_ways(seed)] for data in pair
    )
    assert ours == theirs
    assert ours[2] != ours[3] != list(range(50))


SIZES = [{}, {"test_size": 0.1}, {"test_size": 7}, {"train_size": 0.55}, {"train_size": 20, "test_size": 0.2}]


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("how", [{}, {"shuffle": False}, {"stratify_by_column": "label"}])
def test_train_test_split_gives_the_rows_that_datasets_gives(pair, sizes, how):
    for seed in range(3):
        ours, theirs = (
            [
                {name: ids(part) for name, part in data.train_test_split(**sizes, **how, **way).items()}
                for way in seeded_ways(seed)
            ]
            for data in pair
        )
        assert ours == theirs


def test_texts_stratify_as_class_labels_do(pair):
    by_text, by_label = (
        pair[0].train_test_split(stratify_by_column=name, seed=1) for name in ("name", "label")
    )
    assert ids(by_text["test"]) == ids(by_label["test"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: data.train_test_split(1.0), "test_size must be a share between 0 and 1"),
        (lambda data: data.train_test_split(ROWS), "fewer rows than 61"),
        (lambda data: data.train_test_split(train_size=0), "train_size must be"),
        (lambda data: data.train_test_split("10%"), "not '10%'"),
        (lambda data: data.train_test_split(0.6, 0.6), "ask for 36 and 37 of 61 rows"),
        (lambda data: data.train_test_split(0.999), "ask for 0 and 61"),
        (
            lambda data: data.train_test_split(3, stratify_by_column="label"),
            "5 labels don't fit in a part of 3",
        ),
        (lambda data: data.train_test_split(stratify_by_column="id"), "only one row has the label 0"),
        (lambda data: data.train_test_split(stratify_by_column="image"), "one whole number or one text"),
        (lambda data: data.train_test_split(stratify_by_column="lable"), "no column 'lable'"),
        (lambda data: data.train_test_split(shuffle=False, stratify_by_column="label"), "needs shuffle=True"),
        (lambda data: data.shuffle(1, np.random.default_rng()), "either seed="),
        (lambda data: data.shuffle(generator=np.random.RandomState()), "numpy.random.Generator"),
        (lambda data: data.rename_column("lable", "x"), "no column 'lable'"),
        (lambda data: data.rename_column("label", "id"), "other than"),
        (lambda data: data.rename_column("label", ""), "other than"),
        (lambda data: data.remove_columns(["id", "lable"]), "no column 'lable'"),
    ],
)
def test_what_datasets_refuses_is_refused(pair, call, message):
    with pytest.raises(fastimg.Error, match=message):
        call(pair[0])
    with pytest.raises(ValueError):
        call(pair[1])


def test_no_rows_and_no_columns(pair):
    empty = pair[0].select([])
    assert list(map(len, (empty.shuffle(), *empty.train_test_split().values()))) == [0, 0, 0]
    with pytest.raises(fastimg.UsageError, match="needs a column"):
        pair[0].remove_columns(pair[0].column_names)


def chain(data):
    data = data.rename_column("image", "photo").shuffle(seed=1).rename_column("label", "image")
    data = data.train_test_split(0.3, stratify_by_column="image", seed=2)["test"]
    return data.remove_columns("id").rename_column("name", "text").select(range(2, 15))


def assert_rows_equal(ours, theirs):
    assert (ours.column_names, len(ours)) == (theirs.column_names, len(theirs))
    for row, expected in zip(ours, theirs, strict=True):
        assert list(row) == list(expected)
        assert all(np.array_equal(row[name], expected[name]) for name in row)


def test_views_of_views_pickle_convert_and_export(pair, tmp_path):
    ours, theirs = map(chain, pair)
    convert(ours, tmp_path / "copy", keep_encoded=True)
    export(tmp_path / "copy", tmp_path / "parquet", progress=False)
    exported = datasets.Dataset.from_parquet(str(next(tmp_path.glob("parquet/data/*"))), cache_dir=tmp_path)
    for store in (ours, pickle.loads(pickle.dumps(ours)), fastimg.open(tmp_path / "copy")):
        assert_rows_equal(store, theirs)
        assert_rows_equal(store, exported)
        assert store.encoded(3, "photo") == encode(store[3]["photo"])
    assert exported.features["image"].names == ours.classes == NAMES
    assert pair[0].column_names == ["image", "label", "id", "name"]


def test_both_parts_convert_into_one_store(pair, tmp_path):
    convert(parts := pair[0].train_test_split(seed=0), tmp_path / "both")
    assert all(ids(fastimg.open(tmp_path / "both", name)) == ids(part) for name, part in parts.items())


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_serves_a_view(pair, workers):
    ours, theirs = map(chain, pair)
    expected = torch.stack([T.ToTensor()(image) for image in theirs["photo"]])
    dataset = fastimg.FastImageDataset(ours, transform=T.ToTensor())
    ((images, labels),) = DataLoader(dataset, 20, num_workers=workers)
    assert torch.equal(images, expected) and labels.tolist() == list(theirs["image"])
    (batch,) = fastimg.Loader(fastimg.FastImageDataset(ours, transform=T.ToTensor(), as_dict=True), 20)
    assert list(batch) == ours.column_names and torch.equal(batch["photo"], expected)
    assert sorted(next(iter(fastimg.Loader(ours, 20, "chunks")))["text"]) == sorted(theirs["text"])


def test_map_tells_views_apart_and_knows_them_again(pair, caplog):
    def describe(row):
        return {"seen": " ".join(f"{name}={row[name]}" for name in row if name != "image")}

    def views(data):
        swapped = data.rename_column("id", "x").rename_column("label", "id").rename_column("x", "label")
        parts = data.train_test_split(seed=0).values()
        return [data, data.shuffle(0), data.shuffle(1), *parts, swapped, data.remove_columns("id")]

    for ours, theirs in zip(*map(views, pair), strict=True):
        assert list(ours.map(describe, progress=False)["seen"]) == [describe(row)["seen"] for row in theirs]
    with caplog.at_level(logging.INFO, "fastimg"):
        for view in (*views(pair[0]), pair[0].rename_column("id", "x").rename_column("x", "id")):
            mapped = view.map(describe, progress=False)
    assert "computing" not in caplog.text
    assert (
        mapped.rename_column("seen", "text").shuffle(0)[0]["text"] == describe(pair[0].shuffle(0)[0])["seen"]
    )


@pytest.mark.parametrize("method", ["with_transform", "set_transform"])
def test_a_store_says_where_a_batch_function_goes(pair, method):
    with pytest.raises(fastimg.UsageError, match=r"FastImageDataset\(store, batch_transform=function\)"):
        getattr(pair[0], method)(lambda rows: rows)


def assigns(rows):
    rows["pixel_values"] = [T.ToTensor()(image) for image in rows["image"]]
    return rows


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
@pytest.mark.parametrize("function", [assigns, lambda rows: rows.pop("image")])
@pytest.mark.parametrize("options", [{}, {"fuse": False}, {"image_type": "tensor"}, {"image_type": "numpy"}])
def test_a_dataset_says_where_a_batch_function_goes(pair, function, options):
    dataset = fastimg.FastImageDataset(pair[0], **options).with_transform(function)
    for use in (
        lambda: dataset[0],
        *(partial(list, DataLoader(dataset, 4, num_workers=n)) for n in range(1 + (not options))),
    ):
        with pytest.raises((TypeError, AttributeError, IndexError), match="batch_transform=function"):
            use()


def test_other_errors_get_no_such_advice(pair):
    with pytest.raises(TypeError) as raised:
        fastimg.FastImageDataset(pair[0], transform=lambda image: image.width[0])[0]
    assert raised.value.__notes__ == ["fastimg: in the transform, on row 0"]


def test_boxes_stay_with_their_image(converted):
    rows = {
        "image": [pixels(row, (8, 9, 3)) for row in range(4)],
        "objects": [{"bbox": [[1.0, 2, 3, row + 3]], "labels": [row]} for row in range(4)],
    }
    store = converted(rows, boxes="objects.bbox", box_format="xyxy")
    view = store.rename_column("image", "photo").rename_column("objects", "things").select([3, 1])
    for own in (view, pickle.loads(pickle.dumps(view)), converted(view)):
        assert objects_column(own, "photo") == "things"
        assert [row["things"]["boxes"].tolist() for row in own] == [[[1, 2, 3, 6]], [[1, 2, 3, 4]]]
    alone = converted(store.remove_columns("image"))
    assert alone[3]["objects"]["boxes" if alone["objects"].spec.objects else "bbox"][0][3] == 6
    halved = store.map(lambda row: {"small": row["image"][::2, ::2]}, progress=False).remove_columns("image")
    with pytest.raises(fastimg.UsageError, match="may not fit 'small'"):
        halved.rename_column("small", "image")


def test_the_parts_of_a_split_load_as_views_and_convert_as_one(converted):
    whole = converted({"image": [pixels(row) for row in range(10)], "label": range(10)})
    parts = whole.train_test_split(0.3, seed=0)
    train, test = (part["label"][:].tolist() for part in parts.values())
    loaded = fastimg.load(parts, "test")
    assert (loaded.path, loaded.split, loaded["label"][:].tolist()) == (whole.path, "test", test)
    joined = converted([parts["train"], parts["train"].select([0])])
    assert joined["label"][:].tolist() == [*train, train[0]]
    assert np.array_equal(joined["image"][-1], pixels(train[0]))


@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge"])
def test_a_comparison_selects_rows(pair, name):
    (ours, theirs), compare = pair, getattr(operator, name)
    expected = [row for row, label in enumerate(theirs["label"]) if compare(label, 2)]
    assert ids(ours.select(compare(ours["label"], 2))) == expected
