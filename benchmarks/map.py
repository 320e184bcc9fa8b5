"""`Store.map` beside `datasets.map`: speed, the cost of a hit, memory, and when each cache hits."""

import argparse
import os
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import datasets
import map_cache_cases
import numpy as np
from PIL import ImageOps

import fastimg
from benchmarks import mnist_data, tables
from benchmarks.memory import run_watched
from benchmarks.timing import interleaved, print_machine, print_target, ratio


def invert(row):
    return {"image": 255 - row["image"]}


def invert_pil(row):
    """`datasets` stores a PIL image much faster than an array."""
    return {"image": ImageOps.invert(row["image"])}


def speed(images, labels, work, rounds):
    data = mnist_data.as_hugging_face(images, labels)
    for name, own in (("one", data), ("ten", datasets.concatenate_datasets([data] * 10))):
        fastimg.convert(own, work / f"{name}.zarr", progress=False)
    data.save_to_disk(work / "saved")
    theirs, one, ten = (
        datasets.load_from_disk(work / "saved"),
        *(fastimg.open(work / f"{n}.zarr") for n in ("one", "ten")),
    )
    cases = {
        "datasets.map": partial(theirs.map, invert_pil, load_from_cache_file=False),
        "Store.map": partial(one.map, invert, refresh=True, progress=False),
    }
    times = interleaved(cases, rounds)
    assert np.array_equal(
        [row["image"] for row in theirs.map(invert_pil).select(range(500))], one.map(invert)[:500]["image"]
    )
    function = "lambda row: {'image': 255 - row['image']}"
    code = f"import fastimg; fastimg.open({ten.path!r}).map({function}, progress=False)"
    peak = run_watched(code)[1]
    ten.map(invert, progress=False)
    cases = {
        "datasets.map": partial(theirs.map, invert_pil),
        "Store.map": partial(one.map, invert),
        "ten": partial(ten.map, invert),
    }
    hits = interleaved(cases, 31)

    def milliseconds(name):
        return f"{statistics.median(hits[name]) * 1e3:.1f} ms"

    rows = [
        ["Computing", *(f"{statistics.median(times[name]):.1f} s" for name in ("Store.map", "datasets.map"))],
        ["A hit", milliseconds("Store.map"), milliseconds("datasets.map")],
        ["A hit at ten times the rows", milliseconds("ten"), ""],
        ["Memory at ten times the rows", f"{peak:.0f} MiB", ""],
    ]
    tables.show("map", [f"{len(images):,} images", "`Store.map`", "`datasets.map`"], rows)
    print_target("against datasets.map", ratio(times, "datasets.map", "Store.map")[0], least=5)
    print_target("peak memory at ten times the rows", peak, most=1024, unit=" MiB")
    print_target("a hit's time against datasets.map's", ratio(hits, "Store.map", "datasets.map")[0], most=1)


def table(work):
    from transformers import AutoTokenizer

    AutoTokenizer.from_pretrained("google-bert/bert-base-uncased").save_pretrained(work / "tokenizer")
    os.environ["TOKENIZER"] = str(work / "tokenizer")

    def outcome(name, library):
        ran = map_cache_cases.try_case(name, library, Path(tempfile.mkdtemp(dir=work)))[0]
        word = "miss" if ran else "hit"
        return word if ran == bool(map_cache_cases.CASES[name][2]) else f"**{word}**"

    with ThreadPoolExecutor(2) as pool:
        outcomes = {
            name: [pool.submit(outcome, name, own) for own in ("fastimg", "datasets")]
            for name in map_cache_cases.CASES
        }
    rows = [
        [name, "miss" if map_cache_cases.CASES[name][2] else "hit", *(own.result() for own in pair)]
        for name, pair in outcomes.items()
    ]
    tables.show("map-cache", ["Between two runs", "Should", "fastimg", "datasets"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    mnist_data.add_data_option(parser)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["speed", "table"])
    arguments = parser.parse_args()
    print_machine("datasets", "transformers", "numpy")
    with tempfile.TemporaryDirectory() as work:
        os.environ["FASTIMG_CACHE"] = str(Path(work, "cache"))
        if arguments.only != "table":
            speed(
                *mnist_data.read_idx_folder(mnist_data.find_data(arguments.idx)[0]),
                Path(work),
                arguments.rounds,
            )
        if arguments.only != "speed":
            table(Path(work))


if __name__ == "__main__":
    main()
