"""Whatever is wrong with a store or a source, using it either works or raises `fastimg.Error`."""

import io
import json
import tarfile
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from damaged_stores import (
    any_value,
    arrow_bytes,
    columns_of,
    decoding_value,
    file_bytes,
    file_size,
    loading_uses,
    make_store,
    offsets,
    only,
    plausible_value,
    read_body,
    refusals,
    replaced,
    root_file,
    shard_index,
    share_refused,
    stale_digest,
    with_file,
)
from helpers import encode, hf_table, pack, pixels, png, write_parquet

import fastimg
from fastimg.access.store import Store
from fastimg.conversion.export import export
from fastimg.format import layout


@pytest.fixture(scope="module", params=["one shard", "many shards"])
def sound(request, tmp_path_factory):
    sizing = layout.Sizing(128, 256) if request.param == "many shards" else layout.Sizing()
    return make_store(tmp_path_factory.mktemp("sound") / "store.zarr", sizing)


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


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return make_store(tmp_path_factory.mktemp("sound") / "store.zarr", layout.Sizing(), pixels="original")


@pytest.mark.parametrize(
    ("damage", "count", "least"),
    [(plausible_value, 15, 0.2), (decoding_value, 15, 0.4), (offsets, 20, 0.7), (file_bytes, 6, 1)],
)
def test_a_damaged_store_of_files_works_or_is_refused(originals, damage, count, least):
    assert share_refused(originals, damage, count) >= least


@pytest.mark.parametrize("name", ["image", "photo"])
@pytest.mark.parametrize(
    "content",
    [
        encode(pixels(0, (1, 2, 3))),
        encode(np.zeros((900, 900), np.uint8)),
        encode(pixels(0, (5, 6, 3)), "JPEG")[:-9],
        b"?",
    ],
    ids=["smaller", "larger", "cut", "no image"],
)
def test_a_file_that_disagrees_with_the_index_is_refused_by_row(originals, name, content):
    with replaced(originals, with_file(originals, name, 0, content)):
        store = fastimg.open(originals)
        view = Store({name: store[name]}, {}, store.path, store.split).select([0, 0])
        for use in (lambda: view[0], lambda: view[:], *loading_uses(view, name)):
            with pytest.raises(fastimg.StoreError, match=f"column '{name}', the file of row 0 "):
                use()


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
    assert converted(path).classes == [r"a\ud800"]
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
