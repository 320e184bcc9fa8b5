"""A store with every kind of column, ways to damage it, and every way to use it. The fuzzer has them too."""

import json
import random
import tempfile
import warnings
from contextlib import contextmanager

import numpy as np
import pytest
from helpers import CLASSES, encode, pixels, varied

import fastimg
from fastimg import augment
from fastimg.cli.info import describe_store, format_description
from fastimg.conversion.export import export
from fastimg.format import layout
from fastimg.format.columns import CHECKSUM, FLAGS, OFFSET, SIZE, file_checksum
from fastimg.format.manifest import KINDS, digest_of
from fastimg.store.preview import contact_sheet

ROWS = 12


ODD_NUMBERS = (-(2**63), -(2**31), -1, 0, 1, 2, 3, 5, 255, 2**28, 2**31, 2**32 + 1, 2**40, 2**59, 2**63 - 1)


ODD_VALUES = (
    *(None, True, 1.5, float("nan"), 2**64, 10**400, "", "x", "\ud800", "\0", "../x", "train", "x" * 5000),
    *([], [None], [0], [-1], [2**40], [None] * 3, [[]], ["\ud800"], {}, {"a": 1}, {"shape": [2**40]}),
)


def make_store(path, sizing, **options):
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
        fastimg.convert(
            columns, path, keep_encoded=True, masks="mask", classes=CLASSES, progress=False, **options
        )
    return path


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


def file_bytes(draw, path, body, column):
    column.update(columns_of(read_body(path))[draw.choice(["image", "photo", "frames"])], name=column["name"])
    name, content, used = any_shard(draw, path, column["data"])
    content[draw.randrange(used)] ^= 1 << draw.randrange(8)
    return {name: content}


def decoding_value(draw, path, body, column):
    column.update(columns_of(read_body(path))[draw.choice(["image", "photo", "mask"])], name=column["name"])
    key = draw.choice(list(column["decoding"]))
    column["decoding"][key] = draw.choice([*ODD_NUMBERS, 0, 1, None, "float32", "L", "I;16", "jpeg"])
    return {}


def with_file(path, name, row, content):
    """The files of a store in which one image is replaced, with a checksum that fits."""
    spec = fastimg.open(path)[name].spec
    data, index = (bytearray((path / own.shard_name(0)).read_bytes()) for own in (spec.data, spec.index))
    line = np.frombuffer(index, np.int64, 6, 48 * row)
    content = content[: spec.data.rows - line[OFFSET]]
    data[line[OFFSET] : line[OFFSET] + len(content)] = content
    line[[SIZE, CHECKSUM]] = len(content), file_checksum(content, int(line[FLAGS]))
    return {spec.data.shard_name(0): data, spec.index.shard_name(0): index}
