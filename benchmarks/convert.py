"""Converting photos from a folder, from archives and on Dask; appending; verifying; archives with many members."""

import argparse
import io
import os
import shutil
import statistics
import tarfile
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

import fastimg
from benchmarks import peers, photo_data
from benchmarks.dask_cluster import cluster
from benchmarks.disk import evict, read_in_order
from benchmarks.memory import convert_watched
from benchmarks.timing import interleaved, print_machine, print_target, print_times, ratio
from fastimg.store.opening import connect
from fastimg.store.verify import find_damage


def photos(corpus, work, count, rounds):
    sources = {
        "folder": corpus,
        "tar": photo_data.make_tar(corpus, work / "photos.tar"),
        "zip": shutil.make_archive(work / "photos", "zip", corpus),
        "tar.gz": photo_data.make_tar(corpus, work / "photos.tar.gz", "w:gz"),
    }
    options = {"resize": photo_data.SHORTER_SIDE, "progress": False}
    cases = {
        name: partial(fastimg.convert, source, work / "out" / "store", **options)
        for name, source in sources.items()
    }
    if peers.installed("ffcv"):
        cases["FFCV's writer, from the folder"] = partial(
            peers.ffcv_write_photos, work / "out" / "data.beton", corpus
        )

    interleaved(cases, 1, partial(clear, work))
    times = interleaved(cases, rounds, partial(clear, work))
    print_times("Converting the photos to shorter side 256, synced to disk", times, count, "folder")
    for name in list(cases)[1:]:
        if name in sources:
            print_target(f"time from a {name} against the folder", ratio(times, name, "folder")[0], most=1.25)
        else:
            print_target("against FFCV's writer", ratio(times, name, "folder")[0], least=1.5)


def on_dask(corpus, work, count, rounds):
    def convert(own):
        options = {"resize": photo_data.SHORTER_SIDE, "executor": own.client, "progress": False}
        fastimg.convert(corpus, work / "out" / "store", **options)

    with cluster(1) as one, cluster(2) as two:
        cases = {"one worker": partial(convert, one), "two workers": partial(convert, two)}
        interleaved(cases, 1, partial(clear, work))
        times = interleaved(cases, rounds, partial(clear, work))
    print_times("The same on Dask, with single-threaded workers", times, count, "one worker")
    print_target("two workers against one", ratio(times, "one worker", "two workers")[0], least=1.6)


def append_and_verify(corpus, work, rounds):
    path, few = work / "grown", sorted(corpus.glob("*/*"))[::40]
    convert = partial(fastimg.convert, destination=path, resize=photo_data.SHORTER_SIDE, progress=False)
    for copies in (1, 4):
        convert([corpus] * copies, overwrite=True)
        seconds = [convert(few, append=True, shuffle=seed).seconds for seed in range(rounds)]
        print(
            f"\nAppending {len(few)} photos to {copies * 40 * len(few):,}: {statistics.median(seconds):.2f} s"
        )
    cases = {"disk": partial(read_in_order, path), "verify": lambda: find_damage(*connect(path))}
    times, size = interleaved(cases, rounds, partial(evict, path)), connect(path)[1].stored_bytes
    rate = size / statistics.median(times["verify"]) / 1e6
    print(f"\nVerifying {size / 2**30:.1f} GiB from a cold disk: {rate:,.0f} MB/s")
    print_target("share of the disk's rate", ratio(times, "disk", "verify")[0], least=0.8)


def clear(work):
    shutil.rmtree(work / "out", ignore_errors=True)
    (work / "out").mkdir()
    os.sync()


def write_members(path, count):
    """Class folders of small PNGs, in no particular order."""
    rng, files = np.random.default_rng(0), []
    for _ in range(64):
        Image.fromarray(rng.integers(0, 256, (16, 16), np.uint8)).save(file := io.BytesIO(), "PNG")
        files.append(file.getvalue())
    with (
        tarfile.open(path, "w:gz", compresslevel=1)
        if path.suffix == ".gz"
        else tarfile.open(path, "w") as archive
    ):
        for number in rng.permutation(count).tolist():
            entry = tarfile.TarInfo(f"data/class{number % 100:03}/image_{number:08}.png")
            entry.size = len(files[number % 64])
            archive.addfile(entry, io.BytesIO(files[number % 64]))
            archive.members.clear()
    return path


def members(work, count):
    for kind in ("tar", "tar.gz"):
        small, large = (write_members(work / f"{n}.{kind}", n) for n in (count // 10, count))
        runs = [convert_watched(source, work / "members") for source in (small, large, small)]
        print(
            f"\nA {kind} of {count // 10:,} and of {count:,} members: {runs[0][0]:.1f} s and {runs[1][0]:.1f} s"
        )
        print_target(f"memory at {count // 10:,}", runs[0][1], most=1024, unit=" MiB")
        print_target(f"memory at {count:,}", runs[1][1], most=1024, unit=" MiB")
        print(
            f"  time for ten times the members: {runs[1][0] / statistics.mean([runs[0][0], runs[2][0]]):.1f}×"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    photo_data.add_photo_options(parser)
    parser.add_argument("--members", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=["photos", "dask", "append", "members"])
    arguments = parser.parse_args()
    print_machine("pillow", "simplejpeg", "numba")
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        corpus = photo_data.make_corpus(arguments.photos, work / "corpus", arguments.count)
        if "photos" in arguments.only:
            photos(corpus, work, arguments.count, arguments.rounds)
        if "dask" in arguments.only:
            on_dask(corpus, work, arguments.count, arguments.rounds)
        if "append" in arguments.only:
            append_and_verify(corpus, work, arguments.rounds)
        if "members" in arguments.only:
            members(work, arguments.members)


if __name__ == "__main__":
    main()
