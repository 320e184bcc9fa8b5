"""Annotations of COCO's size: the time and the memory to convert them, and the time to open the store."""

import argparse
import json
import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

import fastimg
from benchmarks import tables
from benchmarks.memory import convert_watched, run_watched
from benchmarks.timing import interleaved, print_machine, print_target
from fastimg.store.boxes import take_objects

IMAGES, OBJECTS, SIDE = 118_000, 860_000, 16
_POINTS = 32  # of a polygon, which gives the file the size of instances_train2017.json


def write_coco(folder, images, objects):
    """The images are tiny, so that the annotations are what is measured."""
    rng = np.random.default_rng(0)
    (folder / "images").mkdir(parents=True)
    Image.fromarray(rng.integers(0, 256, (SIDE, SIDE, 3), np.uint8)).save(folder / "one.png")
    photo = (folder / "one.png").read_bytes()
    entries = [
        {"id": row, "file_name": f"{row:012}.png", "height": SIDE, "width": SIDE, "license": 1}
        for row in range(images)
    ]
    for entry in entries:
        (folder / "images" / entry["file_name"]).write_bytes(photo)
    polygons = [
        json.dumps([own], separators=(",", ":"))
        for own in rng.uniform(100, 600, (997, 2 * _POINTS)).round(2).tolist()
    ]
    owners, labels = rng.integers(0, images, objects).tolist(), rng.integers(1, 81, objects).tolist()
    boxes = rng.uniform(1, SIDE / 2, (objects, 4)).round(2).tolist()
    categories = [{"id": label, "name": f"class {label}"} for label in range(1, 81)]
    with open(folder / "instances.json", "w") as file:
        file.write(json.dumps({"images": entries, "categories": categories})[:-1] + ', "annotations": [')
        for number, (owner, label, box) in enumerate(zip(owners, labels, boxes, strict=True)):
            file.write(
                f'{"," * bool(number)}{{"segmentation":{polygons[number % 997]},"area":{box[2] * box[3]:.4f},'
                f'"iscrowd":0,"image_id":{owner},"bbox":{box},"category_id":{label},"id":{number}}}'
            )
        file.write("]}")
    return folder / "instances.json"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--share", type=float, default=1, help="of COCO's size")
    share = parser.parse_args().share
    print_machine()
    rows, costs = [], []
    with tempfile.TemporaryDirectory() as work:
        for part in (share / 4, share):
            images, objects, folder = round(IMAGES * part), round(OBJECTS * part), Path(work, str(part))
            path = write_coco(folder, images, objects)
            seconds, peak = convert_watched(folder / "images", folder / "boxes.zarr", annotations=str(path))
            plain, _ = convert_watched(folder / "images", folder / "plain.zarr")
            code = (
                f"import json, timeit; print(timeit.timeit(lambda: json.load(open({str(path)!r})), number=1))"
            )
            parsing, parsing_peak = run_watched(code)
            opens = interleaved(
                {name: partial(fastimg.open, folder / f"{name}.zarr") for name in ("boxes", "plain")}, 51
            )
            opening = {name: statistics.median(times) * 1e3 for name, times in opens.items()}
            column = fastimg.open(folder / "boxes.zarr")["objects"]
            assert len(take_objects(column, np.arange(images)).boxes) == objects
            costs.append(seconds / objects)
            rows.append(
                [
                    f"{images:,}, {objects:,}",
                    f"{path.stat().st_size / 2**20:.0f} MiB",
                    f"{seconds:.1f} s, {peak:,.0f} MiB",
                    f"{plain:.1f} s",
                    f"{float(parsing):.1f} s, {parsing_peak:,.0f} MiB",
                    f"{opening['boxes']:.2f} ms ({opening['plain']:.2f})",
                ]
            )
    head = [
        "Images, objects",
        "JSON",
        "Converting",
        "The images alone",
        "`json.load` alone",
        "Opening (without boxes)",
    ]
    tables.show("annotations", head, rows)
    print_target("peak memory", peak / 1024, most=4, unit=" GiB")
    print_target("time for an object, over that at a quarter of the size", costs[1] / costs[0], most=1.3)


if __name__ == "__main__":
    main()
