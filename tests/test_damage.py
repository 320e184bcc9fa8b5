"""Whatever is wrong with a store or a source, using it either works or raises `fastimg.Error`."""

import io
import json
import os
import random
import tarfile
import tempfile
import tracemalloc
import warnings
import zipfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import CLASSES, encode, hf_table, pack, pixels, png, varied, write_parquet

import fastimg
from fastimg import augment
from fastimg.cli.info import describe_store, format_description
from fastimg.conversion.export import export
from fastimg.format import layout
from fastimg.format.manifest import KINDS, digest_of
from fastimg.store.preview import contact_sheet

ROWS = 12
ODD_NUMBERS = (-(2**63), -(2**31), -1, 0, 1, 2, 3, 5, 255, 2**28, 2**31, 2**32 + 1, 2**40, 2**59, 2**63 - 1)
ODD_VALUES = (
    *(None, True, 1.5, float("nan"), 2**64, 10**400, "", "x", "\ud800", "\0", "../x", "train", "x" * 5000),
    *([], [None], [0], [-1], [2**40], [None] * 3, [[]], ["\ud800"], {}, {"a": 1}, {"shape": [2**40]}),
)


def make_store(path, sizing):
    """A store with every kind of column."""
    rows = range(ROWS)
    columns = {
        "image": [encode(pixels(row, (6, 5, 3))) for row in rows],
        "photo": [encode(varied(row)) for row in rows],
        "mask": [encode(pixels(row) % 3) for row in rows],
        "frames": [[encode(varied(row + n, 4)) for n in range((row + 1) % 3)] for row in rows],
        "thumbs": [[encode(pixels(row + n)) for n in range((row + 1) % 3)] for row in rows],
        "boxes": [np.full((row % 4, 4), row, np.float32) for row in rows],
        "vector": [np.arange(3) + row for row in rows],
        "label": [CLASSES[row % 3] for row in rows],
        "score": [row / 2 for row in rows],
        "text": [f"row {row} " * 20 for row in rows],
        "objects": [{"ids": list(range(row % 3)), "note": None if row % 2 else "é"} for row in rows],
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "SIZING", sizing)
        fastimg.convert(columns, path, keep_encoded=True, masks="mask", classes=CLASSES, progress=False)
    return path


@pytest.fixture(scope="module", params=["one shard", "many shards"])
def sound(request, tmp_path_factory):
    sizing = layout.Sizing(128, 256) if request.param == "many shards" else layout.Sizing()
    return make_store(tmp_path_factory.mktemp("sound") / "store.zarr", sizing)


@pytest.fixture(autouse=True)
def no_syncing(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


def read_body(path):
    return json.loads((path / "zarr.json").read_text())["attributes"]["fastimg"]


def root_file(body, signed=True):
    if signed:
        body = {**body, "digest": digest_of({key: body[key] for key in body if key != "digest"})}
    return json.dumps({"attributes": {"fastimg": body}}).encode()


def columns_of(body):
    return {column["name"]: column for column in body["splits"][0]["columns"]}


def arrays_of(column):
    own = [column[key] for key in ("data", "index", "starts") if column[key]]
    return own + (arrays_of(column["encoded"]) if column["encoded"] else [])


def only(body, name):
    """Leaves out the columns that a damage doesn't touch, to spend the time on the one that it does."""
    body["splits"][0]["columns"] = [
        column for own, column in columns_of(body).items() if own in (name, "image", "label")
    ]
    return body


@contextmanager
def replaced(path, files):
    """Gives some of the store's files other content, or with None, none."""
    originals = {name: (path / name).read_bytes() for name in files}
    try:
        for name, content in files.items():
            (path / name).unlink()
            if content is not None:
                (path / name).write_bytes(content)
        yield
    finally:
        for name, content in originals.items():
            (path / name).unlink(missing_ok=True)
            (path / name).write_bytes(content)


def reading_uses(store):
    some = [row for row in (7, 0, 11, 3) if row < len(store)]
    yield lambda: (repr(store).encode(), store.classes)
    yield lambda: list(store)
    yield lambda: (store[:], store[2:9], store[::-3], store[some], store[[]])
    yield lambda: (list(store.select(some)), store.select(slice(1, 9))[:])
    for name in store.columns:
        yield lambda name=name: (repr(store[name]), store[name].shape, np.asarray(store[name]))
        yield lambda name=name: [store.encoded(row, name) for row in range(len(store))]


def loading_uses(store, image):
    steps = [augment.Resize((4, 4)), augment.RandomHorizontalFlip()]
    yield lambda: list(fastimg.Loader(store, 5, threads=1))
    yield lambda: list(fastimg.Loader(store, 5, "chunks", chunks=2, seed=0, threads=1))
    yield lambda: list(fastimg.Loader(store, 5, transform=steps, image=image, threads=1))


def torch_uses(store, image):
    from torch.utils.data import DataLoader
    from torchvision.transforms import v2

    def epoch(**options):
        return list(DataLoader(fastimg.FastImageDataset(store, image=image, **options), 5))

    if image not in store.columns or not store[image].spec.starts:  # torch can't collate uneven lists
        yield lambda: epoch(target="label", transform=v2.Compose([v2.Resize((4, 4)), v2.ToImage()]))
    yield lambda: epoch(as_dict=True, image_type="tensor")
    yield lambda: list(fastimg.FastImageDataset(store, as_dict=True))


def writing_uses(store, image, folder):
    yield lambda: contact_sheet(store, 3, image)
    yield lambda: export(store.path, f"{folder}/exported", progress=False)
    yield lambda: fastimg.convert(store, f"{folder}/again", keep_encoded=True, workers=1, progress=False)


def refusals(path, name="image"):
    """Uses the store in every way. Returns the errors that say that it is damaged."""
    found = []

    def attempt(use):
        try:
            return use()
        except fastimg.StoreError as error:
            found.append(error)
        except fastimg.Error:
            pass

    with warnings.catch_warnings(), tempfile.TemporaryDirectory(dir=path.parent) as folder:
        warnings.simplefilter("ignore", fastimg.DataWarning)
        attempt(lambda: (format_description(own := describe_store(str(path))).encode(), json.dumps(own)))
        if (store := attempt(lambda: fastimg.open(path))) is not None:
            image = name if name in store.columns and store[name].spec.kind in ("image", "mask") else "image"
            for use in (
                *reading_uses(store),
                *loading_uses(store, image),
                *torch_uses(store, image),
                *writing_uses(store, image, folder),
            ):
                attempt(use)
    return found


def share_refused(path, damage, count):
    """`damage` edits the metadata, and returns the other files that it changes."""
    refused = 0
    for seed in range(count):
        draw, body = random.Random(seed), read_body(path)
        name = draw.choice(list(columns_of(body)))
        files = damage(draw, path, only(body, name), columns_of(body)[name]) or {}
        try:
            with replaced(path, {"zarr.json": root_file(body), **files}):
                refused += bool(refusals(path, name))
        except Exception as error:
            error.add_note(f"with seed {seed}, in column {name!r}")
            raise
    return refused / count


def places_in(value):
    """Each container and key below `value`."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places_in(value[key])


def any_value(draw, path, body, column):
    holder, key = draw.choice(list(places_in(draw.choice([body, column]))))
    if draw.random() < 0.15:
        del holder[key]
    else:
        is_number = type(holder[key]) is int and draw.random() < 0.7
        holder[key] = draw.choice(ODD_NUMBERS if is_number else ODD_VALUES)


def stale_digest(draw, path, body, column):
    any_value(draw, path, body, column)
    return {"zarr.json": root_file(body, signed=False)}


def plausible_value(draw, path, body, column):
    """Changes that leave every file at its right size, and so get furthest."""
    others = list(columns_of(read_body(path)).values())
    for _ in range(draw.choice([1, 1, 2])):
        other, data = draw.choice(others), column["data"]
        match draw.randrange(8):
            case 0:
                column["kind"] = draw.choice(KINDS)
            case 1:
                size = np.dtype(data["dtype"]).itemsize
                data["dtype"] = draw.choice([own for own in layout.DTYPES if np.dtype(own).itemsize == size])
            case 2:
                key = draw.choice(["data", "index", "starts", "encoded", "item_shape"])
                column[key] = other[key] or column[key]
            case 3:
                column.update({key: other[key] for key in ("data", "index", "starts", "item_shape")})
            case 4:
                column["item_shape"] = [
                    draw.choice([own, own, None, 0, 3, 2**40, 2**70]) for own in column["item_shape"]
                ]
            case 5:
                column["classes"] = draw.choice([[], ["a"], ["a", "a"], ["\0", "\ud800"]])
            case 6:
                column[draw.choice(["feature", "name"])] = draw.choice(ODD_VALUES)
            case 7:
                body["splits"][0]["rows"] = data["shape"][0] = draw.choice([0, 1, ROWS - 1])
                body["splits"][0]["columns"] = [column]


def any_shard(draw, path, array):
    """A shard's name and content, and how many of its bytes are rows."""
    spec = layout.ArraySpec(**array)
    shard = draw.randrange(spec.shards)
    used = min(spec.shard_rows, spec.rows - shard * spec.shard_rows) * spec.row_bytes
    return spec.shard_name(shard), bytearray((path / spec.shard_name(shard)).read_bytes()), used


def file_size(draw, path, body, column):
    name, content, _ = any_shard(draw, path, draw.choice(arrays_of(column)))
    return {name: draw.choice([None, b"", content[:-1], content[: len(content) // 2], content + b"\0"])}


def shard_index(draw, path, body, column):
    array = draw.choice(arrays_of(column))
    name, content, _ = any_shard(draw, path, array)
    content[-1 - draw.randrange(16 * array["shard_chunks"])] ^= 1 << draw.randrange(8)
    return {name: content}


def offsets(draw, path, body, column):
    columns = columns_of(read_body(path))
    column.update(columns[column["name"] if len(arrays_of(column)) > 1 else "photo"], name=column["name"])
    array = draw.choice([own for own in arrays_of(column) if own["dtype"] == "int64"])
    name, content, used = any_shard(draw, path, array)
    values = np.frombuffer(content, np.int64, used // 8)
    start = draw.randrange(len(values))
    for place in range(start, min(start + draw.choice([1, 1, 2, 3]), len(values))):
        values[place] = draw.choice([*ODD_NUMBERS, 0, 0, values[place] - 1, values[place] + 1])
    return {name: content}


def arrow_bytes(draw, path, body, column):
    column.update(columns_of(read_body(path))[draw.choice(["text", "objects"])], name=column["name"])
    name, content, used = any_shard(draw, path, column["data"])
    filled = [place for place in range(used) if content[place]] or [0]
    for _ in range(draw.choice([1, 1, 3])):
        content[draw.choice(filled)] = draw.choice([0, 255, draw.randrange(24), draw.randrange(256)])
    return {name: content}


def test_the_sound_store_has_every_layout_and_is_not_refused(sound):
    layouts = {
        (own["kind"], bool(own["index"]), bool(own["starts"]), bool(own["encoded"]))
        for own in columns_of(read_body(sound)).values()
    }
    assert layouts == {
        *(("image", index, starts, True) for index in (False, True) for starts in (False, True)),
        *(("array", index, False, False) for index in (False, True)),
        ("mask", False, False, True),
        ("arrow", True, True, False),
    }
    assert refusals(sound) == []


@pytest.mark.parametrize(
    ("damage", "count", "least"),
    [
        (stale_digest, 40, 0.9),
        (any_value, 80, 0.6),
        (plausible_value, 40, 0.25),
        (file_size, 12, 1),
        (shard_index, 12, 1),
        (offsets, 30, 0.6),
        (arrow_bytes, 20, 0.3),
    ],
)
def test_a_damaged_store_works_or_is_refused(sound, damage, count, least):
    assert share_refused(sound, damage, count) >= least


def edited(path, name, /, **changes):
    body = only(read_body(path), name)
    columns_of(body)[name].update(changes)
    return replaced(path, {"zarr.json": root_file(body)})


def with_values(path, array, values):
    name = layout.ArraySpec(**array).shard_name(0)
    return replaced(path, {name: values + (path / name).read_bytes()[len(values) :]})


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        pytest.param("photo", "item_shape", [3, 4, 3], id="packed with a fixed shape"),
        pytest.param("boxes", "item_shape", [None, 2**70], id="an axis beyond int64"),
        pytest.param("frames", "kind", "array", id="lists of arrays"),
        pytest.param("text", "kind", "bytes", id="originals as a column"),
        pytest.param("vector", "encoded", "image", id="originals of numbers"),
        pytest.param("frames", "encoded", "image", id="one original for a list"),
        pytest.param("image", "encoded", "frames", id="a list of originals for one"),
        pytest.param("label", "classes", ["\ud800"], id="half a character in a class"),
        pytest.param("text", "feature", json.loads("[" * 200 + "]" * 200), id="a deep feature"),
        pytest.param("text", "name", "\ud800", id="half a character in a name"),
    ],
)
def test_a_layout_that_is_never_written_is_refused_on_opening(sound, name, key, value):
    value = columns_of(read_body(sound))[value][key] if key == "encoded" else value
    with edited(sound, name, **{key: value}), pytest.raises(fastimg.StoreError, match="damaged"):
        fastimg.open(sound)


def test_an_image_with_no_pixels_is_refused(sound):
    with with_values(sound, columns_of(read_body(sound))["photo"]["index"], np.array([0, 0, 4, 3]).tobytes()):
        with pytest.raises(fastimg.StoreError, match="item 0"):
            fastimg.open(sound)[0]
        assert refusals(sound, "photo")


def test_a_long_empty_array_is_not_exported(sound, tmp_path):
    index = columns_of(read_body(sound))["boxes"]["index"]
    with with_values(sound, index, np.array([0, 2**21, 0]).tobytes()), pytest.raises(fastimg.UsageError):
        export(str(sound), str(tmp_path / "out"), progress=False)


def test_complex_numbers_are_refused_when_converted_again(sound, converted):
    data = {**columns_of(read_body(sound))["score"]["data"], "dtype": "complex64"}
    with edited(sound, "score", data=data), pytest.raises(fastimg.SourceError, match="score"):
        converted(sound)


@pytest.mark.parametrize(
    ("name", "rows"), [(b"nose", 9000), (b"no\xffe", 2)], ids=["another type", "not text"]
)
def test_a_changed_field_name_in_one_arrow_batch_is_refused(converted, name, rows):
    store = converted({"objects": [{"note": row} for row in range(rows)]})
    path = Path(store.path)
    data = columns_of(read_body(path))["objects"]["data"]
    content = (path / layout.ArraySpec(**data).shard_name(0)).read_bytes()
    with with_values(path, data, content.replace(b"note", name, 1)), pytest.raises(fastimg.StoreError):
        converted(path)


def test_half_a_character_never_gets_into_a_store(tmp_path, converted):
    path = write_parquet(tmp_path / "a.parquet", hf_table([png(1)], ["a\ud800"]))
    assert converted(path).classes == ["a?"]
    with pytest.raises(fastimg.SourceError, match="valid text"):
        converted({"\ud800": [1]})


def test_folders_that_link_to_each_other_are_refused(tmp_path, converted):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        entry = tarfile.TarInfo("a/1.png")
        entry.size = len(png(1))
        archive.addfile(entry, io.BytesIO(png(1)))
        for number in range(24):
            entry = tarfile.TarInfo(f"{'ba'[number % 2]}/link{number}")
            entry.type, entry.linkname = tarfile.SYMTYPE, f"../{'ab'[number % 2]}"
            archive.addfile(entry)
    with pytest.raises(fastimg.SourceError, match="links to folders"):
        converted(tmp_path / "a.tar")


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA], ids=["bzip2", "lzma"])
def test_a_zip_entry_is_unpacked_only_up_to_its_stated_size(tmp_path, converted, method):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", method) as archive:
        archive.writestr("1.png", png(1))
        archive.writestr("2.png", bytes(16 << 20))
        archive.getinfo("2.png").file_size = 100
    converted({"warm": [png(1)]})  # imports would count as memory
    tracemalloc.start()
    try:
        with pytest.raises(fastimg.SourceError, match=r"2\.png.*damaged"):
            converted(tmp_path / "a.zip")
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def parquet(feature=None, **columns):
    file = io.BytesIO()
    metadata = {"huggingface": json.dumps({"info": {"features": {"x": feature}}})}
    pq.write_table(pa.table(columns, metadata=metadata), file)
    return file.getvalue()


def npy_header(shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "<f8", "fortran_order": False, "shape": shape})
    return file.getvalue()


def nested(levels):
    return "[" * levels + "1" + "]" * levels


NOT_TEXT = pa.array([b"\xff"]).view(pa.string())
BAD_SIDECARS = {
    "a list of lists of names": ("metadata.jsonl", '{"file_names": [["0.png"]]}', "names none"),
    "deep values": ("metadata.jsonl", f'{{"file_name": "0.png", "x": {nested(70)}}}', "nested"),
    "a deep sample": ("0.json", nested(70), "nested"),
    "a name that is not text": ("metadata.parquet", parquet(file_name=NOT_TEXT), "UTF8"),
    "a value that is not text": ("metadata.parquet", parquet(file_name=["0.png"], x=NOT_TEXT), "UTF8"),
    "a huge array": ("0.npy", npy_header((2**56,)), "0.npy"),
}


@pytest.mark.parametrize("case", BAD_SIDECARS)
def test_a_bad_file_beside_an_image_is_refused(tmp_path, converted, case):
    name, content, message = BAD_SIDECARS[case]
    with pytest.raises(fastimg.SourceError, match=message):
        converted(pack(tmp_path / "a", {"0.png": 1, name: content}, "tar"))


def test_the_limits_of_a_feature(tmp_path, converted):
    def convert(feature, values):
        (tmp_path / "a.parquet").write_bytes(parquet(feature, x=values))
        return converted(tmp_path / "a.parquet")

    assert convert(json.loads(nested(700)), [1])[0] == {"x": 1}
    assert convert({"shape": [1] * 31}, [json.loads(nested(31))])[0]["x"].ndim == 31
    with pytest.raises(fastimg.SourceError, match="nested"):
        convert({"shape": [1] * 32}, [json.loads(nested(32))])
    with pytest.raises(fastimg.SourceError, match="far larger"):
        convert({"shape": [2**31 - 1]}, pa.array([None] * 50, pa.list_(pa.int64())))


ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(24))


@pytest.mark.parametrize(
    ("card", "message"),
    [
        pytest.param("- " * 100_000 + "a", "nest", id="deep nesting"),
        pytest.param(ALIASES + "configs: [{config_name: *a24}]", "aliases", id="aliases of aliases"),
        pytest.param(f"configs: [{{data_files: '{'*a' * 20}*b'}}]", "lacks the files", id="many stars"),
        pytest.param(f"configs: [{{data_files: '{'**a' * 20}b'}}]", "pattern", id="many double stars"),
    ],
)
def test_a_card_that_would_take_for_ever_is_refused(tmp_path, converted, card, message):
    folder = pack(tmp_path / "repo", {"README.md": f"---\n{card}\n---\n", "a" * 60 + ".png": 1}, "folder")
    with pytest.raises(fastimg.SourceError, match=message):
        converted(folder)
