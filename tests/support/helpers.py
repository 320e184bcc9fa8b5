"""Test data whose pixels follow from the row number, so that any mix-up shows."""

import contextlib
import io
import json
import os
import struct
import subprocess
import sys
import tarfile
import threading
import zipfile
import zlib
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import fastimg
from fastimg.store.opening import connect
from fastimg.system import this_run

REPO = Path(__file__).parents[2]
CLASSES = ["ant", "bee", "cat"]


def shared(name):
    path = REPO.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the real files in ../shared/data/{name} are not here")
    return path


def pixels(row, shape=(6, 5), dtype=np.uint8):
    return np.random.default_rng(row).integers(0, np.iinfo(dtype).max + 1, shape, dtype)


def varied(row, channels=3):
    return pixels(row, (3 + row % 5, 4 + row % 3, channels))


def encode(image, format="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, format, **options)
    return file.getvalue()


def pillow(data, mode=None):
    with Image.open(io.BytesIO(data)) as image:
        return np.asarray(image.convert(mode) if mode else image)


def png_chunk(kind, content):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def raw_png(width, height, depth, colour, scanlines, extra=b""):
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0))
    body = png_chunk(b"IDAT", zlib.compress(scanlines))
    return b"\x89PNG\r\n\x1a\n" + header + extra + body + png_chunk(b"IEND", b"")


def deep_png(values):
    """Pillow can't write 16-bit colour."""
    colour = {(): 0, (2,): 4, (3,): 2, (4,): 6}[values.shape[2:]]
    scanlines = b"".join(b"\0" + line.astype(">u2").tobytes() for line in values)
    return raw_png(values.shape[1], values.shape[0], 16, colour, scanlines)


def image_array(files):
    kind = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    return pa.array([None if file is None else {"bytes": file, "path": None} for file in files], kind)


def hf_table(files, classes=CLASSES, first=0, **columns):
    labels = [row % len(classes) for row in range(first, first + len(files))]
    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": classes}}
    table = pa.table({"image": image_array(files), "label": pa.array(labels, pa.int64()), **columns})
    return table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})


def write_parquet(path, table, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, **options)
    return path


def numbered_parquet(path, rows=20, first=0, make=pixels, **options):
    files = [encode(make(row)) for row in range(first, first + rows)]
    return write_parquet(path, hf_table(files, first=first), **options)


def assert_rows(store, rows, make=pixels):
    rows = list(rows)
    assert len(store) == len(rows)
    for item, row in zip(store, rows, strict=True):
        assert_same(item["image"], make(row))
        assert item["label"] == row % len(CLASSES)


def assert_same(actual, expected):
    np.testing.assert_array_equal(np.asarray(actual), np.asarray(expected), strict=True)


def tree(root):
    return {
        str(path.relative_to(root)): path.read_bytes() for path in Path(root).rglob("*") if path.is_file()
    }


def every_kind(rows):
    """A dict of columns, one of each layout."""
    return {
        "image": [encode(pixels(row)) for row in rows],
        "label": [row % 3 for row in rows],
        "photo": [encode(varied(row) if row % 17 != 9 else pixels(row, (30, 40, 3))) for row in rows],
        "mask": [pixels(row) % 4 for row in rows],
        "frames": [[encode(pixels(row + n)) for n in range((row + 1) % 3)] for row in rows],
        "depth": [pixels(row, (4, 3), np.uint16) for row in rows],
        "vector": [np.full(3, row / 2, np.float32) for row in rows],
        "ragged": [np.arange(row % 5, dtype=np.int16) for row in rows],
        "text": [None if row % 7 == 3 else "é" * (row % 50) for row in rows],
        "objects": [{"id": row, "boxes": [[0.5, row]] * (1 + row % 2)} for row in rows],
    }


def assert_every_kind(store, rows):
    expected = every_kind(rows := list(rows))
    assert (len(store), store.columns) == (len(rows), list(expected))
    for place, item in enumerate(store):
        for name, values in expected.items():
            if name == "frames":
                assert [frame.tolist() for frame in item[name]] == [
                    pillow(own).tolist() for own in values[place]
                ]
            elif isinstance(values[place], bytes | np.ndarray):
                assert_same(
                    item[name], pillow(values[place]) if isinstance(values[place], bytes) else values[place]
                )
            else:
                assert item[name] == values[place]


def convert(source, destination, **options):
    return fastimg.convert(source, destination, progress=False, **options)


def python(code, *, without=(), timeout=200, **environment):
    """Runs `code` in a new interpreter, in which the modules in `without` seem not to be installed."""
    code = f"import sys; sys.modules.update(dict.fromkeys({list(without)!r}))\n{code}"
    env = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, (REPO / "tests/support", REPO))),
        **environment,
    }
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=env, timeout=timeout
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def cli(*arguments, **options):
    command = [sys.executable, "-m", "fastimg", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, **options)


@contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()


def rows_of(store):
    """Each split of the store as a list of rows, with images as their number and labels as their class name."""

    def plain(column, value):
        if column.spec.kind in ("image", "mask"):
            return int(value.flat[0])
        return column.classes[value] if column.classes else value

    splits = [fastimg.open(store.path, split.name) for split in connect(store.path)[1].splits]
    return {
        own.split: [tuple(plain(own[name], value) for name, value in row.items()) for row in own]
        for own in splits
    }


def served_rows(batches):
    """The row numbers in a loader's batches, which are their "row" or their second part."""
    return [int(row) for batch in batches for row in (batch["row"] if isinstance(batch, dict) else batch[1])]


def warns(pattern):
    """With None, any warning fails the test, as always."""
    return contextlib.nullcontext() if pattern is None else pytest.warns(fastimg.DataWarning, match=pattern)


def png(number):
    return encode(np.full((2, 3, 3), number, np.uint8))


def tar_bytes(files, mode="w", **options):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode=mode, **options) as archive:
        for name, data in files.items() if isinstance(files, dict) else files:
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return content.getvalue()


def pack(place, files, kind):
    """`files` has bytes, text, or for an image the number that fills it."""
    files = {
        name: png(v) if isinstance(v, int) else v.encode() if isinstance(v, str) else v
        for name, v in files.items()
    }
    path = place if kind == "folder" else place.with_name(f"{place.name}.{kind}")
    path.parent.mkdir(parents=True, exist_ok=True)
    if kind == "folder":
        for name, content in files.items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).write_bytes(content)
    elif kind == "zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
    elif kind == "tar.zst":
        path.write_bytes(pa.compress(tar_bytes(files), "zstd", asbytes=True))
    else:
        path.write_bytes(tar_bytes(files, f"w:{kind[4:]}"))
    return path


@contextmanager
def unaccelerated():
    with mock.patch.object(this_run, "is_accelerated", False):
        yield


def counted_images(work):
    """Its result, and where its images came from."""
    this_run.images.clear()
    return work(), dict(+this_run.images)


def mapped_slots():
    """The names of the pieces of shared memory for batches that this process has mapped."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split()[5] for line in lines if "memfd:fastimg" in line}
