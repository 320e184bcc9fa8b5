"""Runs the sections of docs/benchmarks.md in its order, each in a new process."""

import argparse
import subprocess
import sys
import time

from benchmarks import mnist_data, photo_data

IDX, PHOTOS = ("idx",), ("photos", "count")
# Each section's module, and the options that it takes from here.
SECTIONS = {
    "mnist": IDX,
    "launcher": (*IDX, *PHOTOS),
    "limit": PHOTOS,
    "recipes": PHOTOS,
    "augmenters": (*PHOTOS, "python"),
    "detection": PHOTOS,
    "encoded": (*IDX, *PHOTOS, "python"),
    "comparison": (*IDX, *PHOTOS),
    "serving": (*IDX, *PHOTOS),
    "train": IDX,
    "convert": PHOTOS,
    "readers": (),
    "annotations": (),
    "large": (*IDX, *PHOTOS),
    "map": IDX,
}


def main():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description=__doc__, epilog="Other options go to the comparison."
    )
    mnist_data.add_data_option(parser)
    photo_data.add_photo_options(parser)
    parser.add_argument("--python", help="one with augrs-py, albumentations and DALI")
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    arguments, others = parser.parse_known_args()
    failed = []
    for name in arguments.sections:
        given = [f"--{own}={value}" for own in SECTIONS[name] if (value := getattr(arguments, own))]
        print(f"\n## {name}\n", flush=True)
        started, own = time.perf_counter(), others if name == "comparison" else []
        if subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *given, *own]).returncode:
            failed.append(name)
        print(f"{name} took {time.perf_counter() - started:.0f} s", file=sys.stderr)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
