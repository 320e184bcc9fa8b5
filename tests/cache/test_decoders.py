"""Each decoder gives from the file cache what it would have given without it."""

import gzip
import io
import os
import pickle
import tarfile
import time
import zipfile
from functools import partial

import cv2
import numpy as np
import pytest
import torch
import torchvision
from helpers import assert_same, counted_images, encode, pixels, shared, tar_bytes, unaccelerated
from image_kinds import LEFT, SERVED, seen, seen_in
from PIL import Image, ImageFile, JpegImagePlugin

ADDED, HIT = {"added": 1}, {"hit": 1}
PHOTO = encode(pixels(0, (64, 80, 3)), "JPEG")
pytestmark = [
    pytest.mark.usefixtures("accelerated"),
    pytest.mark.filterwarnings("ignore:.*deprecated"),  # torchvision's decoders are
]


def outcome(work):
    try:
        result = work()
    except Exception as error:
        return type(error), str(error).partition(" at 0x")[0]
    if type(result).__name__ == "Tensor":  # by name, as torch may be absent
        return result.dtype, result.shape, result.stride(), result.numpy().tobytes()
    if isinstance(result, np.ndarray):
        return result.dtype, result.shape, result.strides, result.flags.writeable, result.tobytes()
    return result


def sources_of(work):
    """Where the images came from in a first and a second call, whose results are checked."""
    with unaccelerated():
        expected = outcome(work)
    calls = [counted_images(partial(outcome, work)) for _ in range(2)]
    assert [result for result, _ in calls] == [expected] * 2
    return [counts for _, counts in calls]


def written(folder, name, content):
    (path := folder / name).write_bytes(content)
    return str(path)


@pytest.mark.parametrize("name", SERVED)
def test_pillow(tmp_path, name):
    first, second = sources_of(partial(seen, written(tmp_path, name, SERVED[name])))
    assert (first["added"], "hit" in second, "added" in second) == (1, True, False)
    assert sources_of(partial(seen_in, SERVED[name])) == [second, second]


@pytest.mark.parametrize("name", LEFT)
def test_other_kinds_are_left_to_pillow_and_counted(tmp_path, name):
    (reason,) = sources_of(partial(seen, written(tmp_path, name, LEFT[name])))[1]
    assert "files aren't cached" in reason


@pytest.mark.parametrize("name", ["pngsuite", "exif"])
def test_real_files(name):
    paths = [str(path) for path in sorted(shared(name).iterdir()) if path.suffix in (".png", ".jpg")][::2]
    readers = seen, cv2.imread, partial(cv2.imread, flags=-1), torchvision.io.decode_image
    # torchvision leaves part of its result unwritten where a PNG has under eight bits.
    for read, own in zip(
        readers, [paths] * 3 + [[path for path in paths if path[-6:-4] > "04"]], strict=True
    ):
        assert sum(sources_of(partial(read, path))[1] == HIT for path in own) > 0.8 * len(own)


def test_every_kind_of_stream_shares_one_entry(tmp_path, any_key):
    path = written(tmp_path, "a.jpg", PHOTO)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("other", b"first"), archive.writestr("a", PHOTO)
    written(tmp_path, "a.tar", tar_bytes({"other": b"first", "a": PHOTO}))
    written(tmp_path, "a.gz", gzip.compress(PHOTO))
    assert sources_of(partial(seen, path)) == [ADDED, HIT]

    def through(opener):
        with opener() as stream:
            return seen(stream), stream.closed

    with zipfile.ZipFile(tmp_path / "a.zip") as zipped, tarfile.open(tmp_path / "a.tar") as tar:
        for opener in (
            partial(open, path, "rb"),
            partial(open, path, "rb", buffering=0),
            partial(gzip.open, tmp_path / "a.gz"),
            partial(zipped.open, "a"),
            partial(tar.extractfile, "a"),
        ):
            assert sources_of(partial(through, opener)) == [HIT, HIT]


@pytest.mark.parametrize("name", [name for name in SERVED if name.endswith(".jpg")])
def test_a_jpegs_header_is_read_once(tmp_path, monkeypatch, name):
    monkeypatch.setattr("fastimg.cache.image_files._SETTLING_SECONDS", 0)
    seen(path := written(tmp_path, name, SERVED[name]))

    def state(source):
        with Image.open(source) as image:
            found = {key: repr(value) for key, value in vars(image).items() if key not in ("fp", "_found")}
            (
                image.info.clear(),
                image.quantization[0].clear(),
                image.layer.clear(),
            )  # the next must not see that
            return type(image), found, image.fp.tell()

    with open(path, "rb") as file:
        sources = path, tmp_path / name, file, io.BytesIO(SERVED[name])
        with unaccelerated():
            expected = list(map(state, sources))
        monkeypatch.setattr(JpegImagePlugin.JpegImageFile, "_open", None)
        assert list(map(state, sources)) == expected and not file.closed
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 9)
    with pytest.raises(Image.DecompressionBombError):
        Image.open(path)


def test_a_draft_and_a_thumbnail_have_entries_of_their_own():
    def made(edit):
        edit(image := Image.open(io.BytesIO(PHOTO)))
        return np.array(image)

    for edit in (
        lambda image: None,
        lambda image: image.draft("L", None),
        lambda image: image.draft("RGB", (40, 32)),
        lambda image: image.thumbnail((9, 9), reducing_gap=1),
    ):
        assert sources_of(partial(made, edit)) == [ADDED, HIT]


def test_bad_files_fail_as_they_would(tmp_path, monkeypatch):
    cut = written(tmp_path, "cut.jpg", PHOTO[:-900])
    bad = [
        cut,
        written(tmp_path, "cut.png", SERVED["RGB.png"][:-900]),
        str(tmp_path),
        str(tmp_path / "missing"),
    ]
    bad += [written(tmp_path, "empty.jpg", b""), written(tmp_path, "text.png", b"no image")]
    for path in bad:
        assert sources_of(partial(seen, path)) == [{}, {}]
        for read in (
            cv2.imread,
            torchvision.io.decode_image,
            lambda path: cv2.imdecode(np.fromfile(path, np.uint8), 1),
        ):
            sources_of(partial(read, path))
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert sources_of(partial(seen, cut)) == [ADDED, HIT]
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", False)
    assert sources_of(partial(seen, cut)) == [{}, {}]


@pytest.mark.parametrize("name", ["RGBA.png", "deep.png", "turned.jpeg", "F.tif", "colour.webp"])
def test_opencv(tmp_path, name):
    cv2.getVersionString()  # under --skip-absent, the first call skips the test
    path, buffer = written(tmp_path, name, SERVED[name]), np.frombuffer(SERVED[name], np.uint8)
    for flags in (
        cv2.IMREAD_UNCHANGED,
        cv2.IMREAD_ANYDEPTH,
        cv2.IMREAD_REDUCED_COLOR_2 | cv2.IMREAD_ANYDEPTH,
    ):
        for read in (partial(cv2.imread, path, flags), partial(cv2.imdecode, buf=buffer, flags=flags)):
            assert sources_of(read) == [ADDED, HIT] or read() is None
    for odd in ((), (None,), (path, "colour"), (path, np.int64(0)), (tmp_path / name,), (path.encode(),)):
        sources_of(partial(cv2.imread, *odd))
    for odd in (buffer[::-1], buffer[:0], buffer[None], buffer.astype(int), SERVED[name], [[1], []]):
        sources_of(partial(cv2.imdecode, odd, -1))
    assert pickle.loads(pickle.dumps(cv2.imread)) is cv2.imread


@pytest.mark.parametrize("side", [20, 900])
def test_an_array_is_the_scripts_own(tmp_path, side):
    """The larger is mapped, and not copied."""
    path = written(tmp_path, "a.bmp", encode(expected := pixels(0, (side, side, 3)), "BMP"))
    for sources in (ADDED, HIT, HIT):
        array, counts = counted_images(partial(cv2.imread, path))
        assert (counts, array.flags.owndata) == (sources, side == 20 or sources == ADDED)
        assert_same(array, expected[:, :, ::-1])
        array[:] = 0


def test_torchvision(tmp_path):
    path, decoders = written(tmp_path, "a.jpg", SERVED["turned.jpeg"]), torchvision.io
    content = partial(decoders.read_file, path)
    for read in (
        partial(decoders.decode_image, path),
        partial(decoders.decode_image, path, "GRAY"),
        partial(decoders.decode_image, tmp_path / "a.jpg", apply_exif_orientation=True),
        partial(decoders.read_image, path, decoders.ImageReadMode.RGB),
        lambda: decoders.decode_jpeg(content()),
        lambda: decoders.decode_png(torch.tensor(list(SERVED["deep.png"]), dtype=torch.uint8)),
    ):
        assert sources_of(read) == [ADDED, HIT]
    for odd in (lambda: decoders.decode_jpeg([content()])[0], lambda: decoders.decode_png(content())):
        assert sources_of(odd) == [{}, {}]


@pytest.mark.parametrize("read", [seen, lambda path: cv2.imread(path), torchvision.io.decode_image])
def test_a_changed_file_is_never_served_stale(tmp_path, any_key, read):
    """The files have one size and one time, as after unpacking an archive."""
    first, second, spare = (str(tmp_path / f"{name}.png") for name in "abc")

    def write(path, number):
        time.sleep(0.011)  # a tick of the clock, which only here isn't waited for
        with open(path, "wb") as file:
            file.write(encode(pixels(number, (9, 9, 3)), compress_level=0))
        os.utime(path, (1e9, 1e9))

    write(first, 0), write(second, 1)
    assert [sources_of(partial(read, path)) for path in (first, second)] == [[ADDED, HIT]] * 2
    write(first, 2)
    assert sources_of(partial(read, first)) == [ADDED, HIT]
    os.rename(first, spare), os.rename(second, first), os.rename(spare, second)
    assert [sources_of(partial(read, path)) for path in (first, second)] == [[HIT, HIT]] * 2


def test_a_file_that_changes_while_it_is_open_spoils_no_entry(tmp_path, any_key):
    old, new = (encode(pixels(number, (99, 99, 3)), "BMP") for number in range(2))
    with Image.open(path := written(tmp_path, "a.bmp", old)) as image:
        written(tmp_path, "a.bmp", new)
        image.load()
    sources_of(partial(seen, path)), sources_of(partial(seen_in, old))
