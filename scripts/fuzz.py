"""Coverage-guided fuzzing of the parsers in this project. Needs `pip install atheris` and the test extra.

    python scripts/fuzz.py tar --seconds 60
    python scripts/fuzz.py tar --replay build/fuzz/tar/crash-...

An input may work or raise `fastimg.Error`. Any other exception is a fault, and is saved once for each line
that raises it. A crash, or an input over the time or memory limit, is saved too and ends the run.
"""

import argparse
import gzip
import io
import json
import os
import random
import shutil
import struct
import sys
import tarfile
import tempfile
import traceback
import warnings
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import atheris
import numpy as np
import pyarrow as pa
from PIL import Image

REPO = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(REPO), str(REPO / "tests/support")]

with atheris.instrument_imports(include=["fastimg"], exclude=["fastimg.augment"]):
    import fastimg
    from fastimg.sources.huggingface import features
    from fastimg.sources.rows import Unreadable

    def _confined(value: Any, base: str = "", find: Any = features.image_value) -> Any:
        """A fuzzed table must not lead to a URL, or to a file outside the working folder."""
        path = value.get("path") if isinstance(value, dict) and value.get("bytes") is None else value
        if isinstance(path, str) and (path.startswith(("/", "\\")) or ".." in path or "://" in path):
            return Unreadable("it lies outside the working folder")
        return find(value, base)

    features.image_value = _confined  # before the readers import it

    import annotation_files
    import damaged_stores
    import helpers

    from fastimg.decoding import png
    from fastimg.decoding.decoder import Decoder
    from fastimg.format.layout import ArraySpec, Sizing
    from fastimg.options import Options
    from fastimg.sources.detect import open_source
    from fastimg.sources.file_types import looks_like_image

Target = tuple[Callable[[bytes], None], list[bytes]]
"""What to do with an input, and the inputs to start from."""
IMAGES = {"a.png": 1, "b.png": 2, "cat/1.png": 3, "dog/my photo.png": 4}
OPTIONS = Options(max_pixels=1 << 20, max_member_bytes=1 << 24, max_metadata_bytes=1 << 24, workers=1)


# Mutating bytes would hardly ever spell these.
WORDS = (
    *("null", "true", "NaN", "[]", "{}", "[null]", "[[]]", '""', "-1", "1e999", "9" * 20, "\\ud800"),
    *("file_name", "file_names", "mask_file_name", "image", "label", "split", "sep=", "a.png", '["a.png"]'),
    *('"shape":[0]', '"shape":[2147483647]', '"_type":"Image"', " size=", " path=", " linkpath=", "²", "٣"),
    *(
        '"keypoints":',
        '"segmentation":',
        '"coco_url":',
        "kpt_shape: ",
        "<part>",
        "</part>",
        "<!DOCTYPE a>",
        "&#0;",
    ),
)


def read_source(path: str, convert: bool = False) -> None:
    source = open_source(path, OPTIONS)
    for part in source.parts(list(source.splits)):
        list(part.read())
    if convert:
        with tempfile.TemporaryDirectory(dir=".") as folder:
            store = Path(folder).resolve() / "store.zarr"
            report = fastimg.convert(path, store, workers=1, progress=False, max_pixels=OPTIONS.max_pixels)
            try:
                for split in report.splits:
                    list(fastimg.open(store, split))
            except fastimg.StoreError as error:
                raise AssertionError("a new store is refused as damaged") from error


def file_target(name: str, seeds: list[Any], source: str = "", repair: Any = bytes) -> Target:
    def run(data: bytes) -> None:
        Path(name).write_bytes(repair(data))
        read_source(source or name, convert=zlib.crc32(data) % 8 == 0)

    return run, [seed.encode() if isinstance(seed, str) else seed for seed in seeds]


def use_store(path: Path, files: dict[str, Any], name: str, thoroughly: bool) -> None:
    with damaged_stores.replaced(path, files):
        store = fastimg.open(path)
        for use in (*damaged_stores.reading_uses(store), *damaged_stores.loading_uses(store, name)):
            with suppress(fastimg.Error):
                use()
        if thoroughly:
            damaged_stores.refusals(path, name)


def root(pixels: str = "raw") -> Target:
    """An input is the metadata, which is signed to get it past the digest, then choices of changes to it."""
    path = damaged_stores.make_store(Path("store.zarr").resolve(), Sizing(), pixels=pixels)
    names = list(damaged_stores.columns_of(damaged_stores.read_body(path)))

    def run(data: bytes) -> None:
        text, _, choices = data.partition(b"\n")
        try:
            body = json.loads(text)
            column = body["splits"][0]["columns"][-1]
            name = str(column["name"])
            for choice in choices[:3]:
                change = damaged_stores.plausible_value if choice % 4 else damaged_stores.any_value
                change(random.Random(choices + bytes([choice])), path, body, column)
            text = damaged_stores.root_file(body)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            name = "image"
        use_store(path, {"zarr.json": text}, name, thoroughly=True)

    def seed(name: str) -> bytes:
        body = damaged_stores.read_body(path)
        body["splits"][0]["columns"] = [damaged_stores.columns_of(body)[name]]
        return json.dumps(body, separators=(",", ":")).encode() + b"\n"

    return run, [seed(name) + bytes(range(count)) for name in names for count in range(4)]


def offsets(pixels: str = "raw") -> Target:
    """The first byte picks an index, a list's starts or Arrow data, and the rest are its new values."""
    path = damaged_stores.make_store(Path("store.zarr").resolve(), Sizing(), pixels=pixels)
    places = []
    for name, column in damaged_stores.columns_of(damaged_stores.read_body(path)).items():
        body = damaged_stores.read_body(path)
        body["splits"][0]["columns"] = [column]
        for array in damaged_stores.arrays_of(column):
            if column["kind"] == "arrow" or array["path"].endswith(("index", "starts")):
                spec = ArraySpec(**array)
                content = (path / spec.shard_name(0)).read_bytes()
                places.append((name, damaged_stores.root_file(body), spec, content))

    def run(data: bytes) -> None:
        name, metadata, spec, content = places[sum(data[:1]) % len(places)]
        values = data[1 : 1 + spec.chunk_bytes]
        files = {"zarr.json": metadata, spec.shard_name(0): values + content[len(values) :]}
        use_store(path, files, name, thoroughly=zlib.crc32(data) % 4 == 0)

    return run, [bytes([n]) + content[: spec.chunk_bytes] for n, (*_, spec, content) in enumerate(places)]


def files_root() -> Target:
    return root("original")


def files_index() -> Target:
    return offsets("original")


def stored_file() -> Target:
    """An input takes the place of one of a store's files, with a checksum that fits."""
    path = damaged_stores.make_store(Path("store.zarr").resolve(), Sizing(), pixels="original")

    def run(data: bytes) -> None:
        name = ("image", "photo", "mask")[len(data) % 3]
        use_store(path, damaged_stores.with_file(path, name, 0, data), name, thoroughly=False)

    shapes, kinds = ((6, 5, 3), (3, 4, 3), (6, 5)), ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP")
    files = [helpers.encode(helpers.pixels(0, shape), kind) for shape in shapes for kind in kinds]
    return run, [file + bytes(padding) for file in files for padding in range(3)]


def tar() -> Target:
    def with_checksums(data: bytes) -> bytes:
        blocks = [data[start : start + 512] for start in range(0, len(data), 512)]
        for number, block in enumerate(blocks):
            if block[257:262] == b"ustar":
                checksum = b"%06o\0 " % (sum(block[:148] + block[156:]) + 256)
                blocks[number] = block[:148] + checksum + block[156:]
        plain = b"".join(blocks)
        return gzip.compress(plain, 1) if len(data) % 2 else plain

    links = io.BytesIO()
    with tarfile.open(fileobj=links, mode="w") as archive:
        for name, kind, target in (("b/1.png", b"1", "a/1.png"), ("c", b"2", "a"), ("a/d", b"2", "../b")):
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = kind, target
            archive.addfile(entry)
    image = helpers.png(1)
    seeds = [
        helpers.tar_bytes({"cat/1.png": image, "dog/" + "é" * 60 + ".png": image}, format=kind)
        for kind in (tarfile.PAX_FORMAT, tarfile.GNU_FORMAT)
    ]
    seeds += [
        helpers.tar_bytes({"0.png": image, "0.cls": b"3", "0.json": b'{"a": [1]}', "0.txt": b"text"}),
        helpers.tar_bytes({"n01.tar": helpers.tar_bytes({"1.png": image})[:1536]}),
        helpers.tar_bytes({"train/a.png": image, "train/metadata.csv": b"file_name,label\na.png,x\n"}),
        helpers.tar_bytes({"a/1.png": image})[:1024] + links.getvalue(),
    ]
    seeds = [seed.rstrip(b"\0") + bytes(1024 + odd) for seed in seeds for odd in (0, 1)]
    return file_target("data.tar", seeds, repair=with_checksums)


def zip_() -> Target:
    seeds = []
    for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w", method) as archive:
            archive.writestr("cat/é.png", helpers.png(1))
            with archive.open("dog/1.png", "w", force_zip64=True) as file:
                file.write(helpers.png(2))
            archive.writestr("labels.txt", "cat/é.png 0\ndog/1.png 1\n")
        seeds.append(content.getvalue())
    return file_target("data.zip", seeds)


def idx() -> Target:
    """The images file, then the labels file."""

    def run(data: bytes) -> None:
        images, _, labels = data.partition(b"||")
        Path("train-images-idx3-ubyte").write_bytes(images)
        Path("train-labels-idx1-ubyte").write_bytes(labels)
        read_source("train-images-idx3-ubyte")

    labels = struct.pack(">II", 0x801, 2) + b"\0\1"
    images = [
        struct.pack(">4I", 0x803, 2, 2, 3) + bytes(12),
        struct.pack(">5I", 0x804, 2, 1, 2, 3) + bytes(12),
    ]
    return run, [pack(own) + b"||" + pack(labels) for own in images for pack in (bytes, gzip.compress)]


def image() -> Target:
    """A decoder may raise anything, but the fast paths must agree with the plain one and with Pillow."""

    def with_checksums(data: bytes) -> bytes:
        pieces, start = [png.SIGNATURE], 8
        while (stop := start + 12 + int.from_bytes(data[start : start + 4], "big")) <= len(data):
            kind, content = data[start + 4 : start + 8], data[start + 8 : stop - 4]
            pieces.append(
                helpers.png_chunk(
                    *((b"IDAT", zlib.compress(content)) if kind == b"rAWS" else (kind, content))
                )
            )
            start = stop
        return b"".join(pieces) + data[start:]

    decoder = Decoder(None, exif=False, max_pixels=1 << 20)

    def run(data: bytes) -> None:
        data = with_checksums(data) if data.startswith(png.SIGNATURE) else data
        looks_like_image(data)
        stack, pixels = decoder.decode_stack([data, data]), None
        for own in (Decoder("RGBA", exif=True, max_pixels=1 << 20), decoder):
            try:
                pixels = own.decode(data, [])
            except MemoryError:
                raise
            except Exception:
                pixels = None
        if stack is not None:
            assert pixels is not None, "only the stacked decoder accepts it"
            assert np.array_equal(stack[1], pixels), "the stacked decoder gives other pixels"
        if pixels is not None and data.startswith(png.SIGNATURE) and pixels.dtype == np.uint8:
            with suppress(OSError, ValueError, SyntaxError, struct.error, IndexError):
                if png.PngHeader.of(data).is_direct:
                    assert np.array_equal(helpers.pillow(data), pixels), "Pillow gives other pixels"

    colour = Image.fromarray(helpers.pixels(0, (3, 4, 3)))
    exif = Image.Exif()
    exif[0x112] = 6
    seeds = [helpers.encode(colour.convert(mode)) for mode in ("1", "L", "LA", "P", "RGB", "RGBA")]
    seeds += [helpers.encode(colour, kind, exif=exif) for kind in ("PNG", "JPEG", "WEBP")]
    seeds += [helpers.encode(colour, kind) for kind in ("BMP", "GIF", "PPM", "TIFF")]
    seeds.append(helpers.deep_png(helpers.pixels(0, (2, 2, 3), np.uint16)))
    # A rAWS chunk is compressed into an IDAT, so that scanlines can be mutated too.
    seeds += [
        own[:33] + helpers.png_chunk(b"rAWS", bytes(3 * (1 + 4 * n))) + own[-12:]
        for own, n in ((seeds[1], 1), (seeds[4], 3))
    ]
    return run, seeds


TABLES = [
    "file_name,label,score\na.png,cat,1.5\nb.png,dog,-2e3\n",
    'sep=;\r\nTitle\r\nimage;class;ok;n\r\n"cat/1.png";"a ""b""";true;1,5\r\ndog/my photo.png;c;FALSE;2\r\n',
    "file_name\tsplit\tmask_file_name\na.png\ttrain\tb.png\ncat/1.png\ttest\tb.png\n".encode("utf-16"),
    "2\nSmiling Young\na.png 1 -1\ndog/my photo.png -1 1\n",
    "1 cat/1.png\n2 dog/my photo.png\n",
    "id,label\n1,3\na,4\n",
    '{"file_name": "a.png", "label": 1, "o": {"b": [[1, 2.5]], "c": null}}\n{"file_name": "b.png", "t": "\\u00e9"}\n',
    '[{"file_names": ["a.png", "b.png"], "split": "val", "label": ["x"]}, {"file_names": [], "split": "test"}]',
]


def table() -> Target:
    helpers.pack(Path("tree"), IMAGES, "folder")
    return file_target("tree/table.csv", TABLES)


def metadata() -> Target:
    helpers.pack(Path("tree"), IMAGES, "folder")
    return file_target("tree/metadata.csv", TABLES, "tree")


def list_() -> Target:
    helpers.pack(Path("tree"), {name.rpartition("/")[2]: own for name, own in IMAGES.items()}, "folder")
    return file_target("tree/train.txt", TABLES, "tree")


def card() -> Target:
    plain = helpers.hf_table([helpers.png(1)] * 2).replace_schema_metadata()
    for name in ("train-00000-of-00001", "test-00000-of-00001"):
        helpers.write_parquet(Path(f"repo/data/{name}.parquet"), plain)
    seeds = [
        "configs:\n- config_name: default\n  data_files:\n  - split: train\n    path: data/train-*\n"
        "  - {split: test, path: ['**/te[a-z]t-?*']}",
        "configs:\n- {config_name: a, default: true, data_dir: data}\n- {config_name: b, data_files: {x: '*'}}",
        "dataset_info:\n  features:\n  - &a {name: image, dtype: image}\n  - *a\n  - name: label\n    dtype:\n"
        "      class_label:\n        names:\n          '0': ant\n          '1': bee",
    ]
    return file_target("repo/README.md", seeds, "repo", lambda data: b"---\n" + data + b"\n---\n")


def features_() -> Target:
    files = [helpers.png(1)] * 2
    lists = pa.ListArray.from_arrays([0, 1, 2], helpers.image_array(files))
    plain = helpers.hf_table(files, a=lists, b=[[[1, 2]], [[3, 4]]], c=["x", "y"], d=[{"e": 1}, None])
    kinds = [
        {"_type": "Image", "mode": "RGB"},
        {"_type": "ClassLabel", "names": ["x", "y"]},
        {"_type": "Sequence", "feature": {"_type": "Image"}},
        [{"_type": "ClassLabel", "names": [1]}],
        {"_type": "Array2D", "shape": [1, 2], "dtype": "int64"},
    ]

    def run(data: bytes) -> None:
        described = plain.replace_schema_metadata({"huggingface": b'{"info":{"features":%s}}' % data})
        with pa.ipc.new_stream("data.arrow", described.schema) as writer:
            writer.write_table(described)
        read_source("data.arrow", convert=zlib.crc32(data) % 4 == 0)

    return run, [json.dumps({name: kind}).encode() for name in plain.column_names for kind in kinds]


def annotated_target(files: dict[str, Any], name: str, seeds: list[Any], **options: Any) -> Target:
    """An input is one file of a detection dataset. Whatever converts must be read, drawn and exported."""
    root = helpers.pack(Path("tree"), files, "folder")
    source = str(root)
    with tempfile.TemporaryDirectory(dir=".") as folder:  # compiles the resize, which a seed may not reach
        fastimg.convert([helpers.pixels(0, (9, 9, 3))], Path(folder, "warm"), resize=(8, 8), progress=False)

    def run(data: bytes) -> None:
        (root / name).write_bytes(data)
        choice = zlib.crc32(data)
        own = {**options, "on_error": ("raise", "skip")[choice & 1], "workers": 1, "progress": False}
        opened = open_source(source, Options.parse(own))
        for part in opened.parts(list(opened.splits)):
            list(part.read())
        if choice & 6 == 0:
            with tempfile.TemporaryDirectory(dir=".") as folder:
                path = Path(folder).resolve() / "store.zarr"
                report = fastimg.convert(source, path, resize=(8, 8) if choice & 8 else None, **own)
                try:
                    for store in (fastimg.open(path, split) for split in report.splits):
                        list(store)
                    for use in damaged_stores.writing_uses(store, "image", folder):
                        use()
                except fastimg.StoreError as error:
                    raise AssertionError("a new store is refused as damaged") from error

    return run, [seed.encode() for seed in seeds]


def coco() -> Target:
    rich = annotation_files.coco([0, 1])
    rich["annotations"][0] |= {"segmentation": [[1, 2, 3, 4, 5, 6]], "keypoints": [1, 2, 2], "area": 3}
    rich["annotations"][1] |= {"segmentation": {"size": [4, 4], "counts": [1]}, "attributes": {"a": [True]}}
    seeds = [json.dumps(own, separators=(",", ":")) for own in (annotation_files.coco([1]), rich)]
    return annotated_target(annotation_files.photos(), "a.json", seeds, annotations="a.json")


def voc() -> Target:
    seeds = [
        annotation_files.voc_xml(0),
        '<?xml version="1.0" encoding="latin1"?>' + annotation_files.voc_xml(1),
    ]
    return annotated_target(
        annotation_files.voc_files(), "annotations/0.xml", seeds, annotations="annotations"
    )


def voc_list() -> Target:
    files = {**annotation_files.photos("JPEGImages/"), "ImageSets/Main/val.txt": "3"}
    files |= {f"Annotations/{row}.xml": annotation_files.voc_xml(row) for row in range(4)}
    return annotated_target(files, "ImageSets/Main/train.txt", ["0\r\n1\n2.png\n"], annotations="Annotations")


def yolo() -> Target:
    seeds = [annotation_files.yolo_text(0), "0 .5 .5 .5 .5 .25 .5 2", "1 .1 .1 .9 .1 .5 .9\n0 .5 .5 .1 .1 .9"]
    files = {**annotation_files.photos("images/"), "labels/2.txt": ""}
    return annotated_target(files, "labels/0.txt", seeds, annotations="labels")


def yolo_settings() -> Target:
    seeds = ["names: [a, b, c]", "nc: 3\nkpt_shape: [2, 3]\nnames:\n  0: &a a\n  1: *a\n  2: c"]
    return annotated_target(annotation_files.yolo_files(), "data.yaml", seeds, annotations="labels")


def boxes() -> Target:
    """An input is the `objects` of two rows of a table."""
    seeds = [
        '{"bbox":[[1,2,3,4]],"category":[0],"keypoints":[[1,2,2]],"area":[5]}\n{"bbox":[],"category":[]}',
        '[{"bbox":{"x":1,"y":2,"w":3,"h":4},"name":"a","keypoints":[[1,2]]}]\n[]',
        '{"bbox":[1,2,3,4],"label":1,"segmentation":[[1,2]]}\nnull',
    ]
    options = {"boxes": "objects.bbox", "box_format": "xywh"}
    run, inputs = annotated_target(annotation_files.photos(), "metadata.jsonl", seeds, **options)

    def as_table(data: bytes) -> None:
        lines = enumerate(data.split(b"\n")[:4])
        run(b"".join(b'{"file_name":"%d.png","objects":%s}\n' % line for line in lines))

    return as_table, inputs


TARGETS = {
    make.__name__.rstrip("_"): make
    for make in (
        root,
        offsets,
        files_root,
        files_index,
        stored_file,
        tar,
        zip_,
        idx,
        image,
        table,
        metadata,
        list_,
        card,
        features_,
        coco,
        voc,
        voc_list,
        yolo,
        yolo_settings,
        boxes,
    )
}


def refuse_sockets(event: str, _: Any) -> None:
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise SystemExit("an input led to the network")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--input-seconds", type=int, default=10, help="time limit for one input")
    parser.add_argument("--memory-mb", type=int, default=2500, help="limit of the resident memory")
    parser.add_argument("--out", type=Path, default=REPO / "build" / "fuzz", help="for the corpus and faults")
    parser.add_argument("--replay", type=Path, help="run one saved input, with its traceback")
    arguments = parser.parse_args()
    out = arguments.out.resolve() / arguments.target
    saved = arguments.replay and arguments.replay.read_bytes()

    work = out / "work"
    shutil.rmtree(work, ignore_errors=True)
    for folder in (work, out / "corpus"):
        folder.mkdir(parents=True, exist_ok=True)
    os.chdir(work)
    os.environ["FASTIMG_CACHE"] = str(work / "cache")
    os.fsync = lambda _: None
    sys.addaudithook(refuse_sockets)
    warnings.simplefilter("ignore")
    run, seeds = TARGETS[arguments.target]()
    if saved is not None:
        return run(saved)

    seen: set[str] = set()
    worked = 0

    def attempt(data: bytes) -> None:
        nonlocal worked
        try:
            run(data)
            worked += 1
        except fastimg.Error:
            pass
        except Exception as error:
            own = [line for line in traceback.extract_tb(error.__traceback__) if str(REPO) in line.filename]
            name = f"fault-{type(error).__name__}-{Path(own[-1].filename).stem}-{own[-1].lineno}"
            if name not in seen:
                seen.add(name)
                (out / name).write_bytes(data)
                print(f"{out / name}: {error!a:.200}", flush=True)

    for number, seed in enumerate(seeds):
        (out / "corpus" / f"seed-{number}").write_bytes(seed)
        attempt(seed)  # imports and compiling don't count against an input's time
    print(f"{worked} of {len(seeds)} seeds work", flush=True)
    escaped = ("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in WORDS)
    (out / "words").write_text("".join(f'"{word}"\n' for word in escaped))
    flags = {
        "dict": out / "words",
        "max_total_time": arguments.seconds,
        "timeout": arguments.input_seconds,
        "rss_limit_mb": arguments.memory_mb,
        "artifact_prefix": f"{out}/",
        "print_final_stats": 1,
    }
    atheris.Setup([sys.argv[0], str(out / "corpus"), *(f"-{k}={v}" for k, v in flags.items())], attempt)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
