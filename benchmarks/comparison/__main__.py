"""Compares fastimg with other loaders and with the machine's limit, and writes a table, JSON and a chart."""

import argparse
import json
import sys
import tempfile
from contextlib import ExitStack, closing, contextmanager
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from benchmarks import disk, mnist_data, photo_data
from benchmarks.comparison import corpora, results
from benchmarks.comparison.libraries import LIBRARIES
from benchmarks.comparison.stations import Failed, Station
from benchmarks.timing import machine


def best_station(library, running):
    """Tries each way to serve augmented epochs in a fresh process, whose memory is then its own."""
    trials, names = [], [None]
    while len(trials) < len(names):
        station = running.enter_context(closing(Station(library)))
        names = station("setups", "augmented")
        trials.append((*station("trial", "augmented", names[len(trials)]), names[len(trials)], station))
    *others, (_, memory, setup, station) = sorted(trials, key=lambda trial: trial[0])
    for *_, other in others:
        other.close()
    return station, setup, memory


def measure(corpus, kinds, work, rounds):
    """By library, a list with a figure for each round, for each kind of work."""
    libraries = {kind.name: kind(corpus, work / (kind.uses_files_of or kind).__name__) for kind in kinds}
    found = {name: {} for name in libraries}

    @contextmanager
    def turn(name, step):
        print(f"{corpus.name}: {step}, {name}", file=sys.stderr)
        try:
            yield
        except Failed as error:
            print(error, file=sys.stderr)
            found[name].setdefault("failed", []).append(f"{step}: {str(error).strip().splitlines()[-1]}")

    for number in range(rounds):
        for name, library in libraries.items():
            if not library.uses_files_of and (library.converts or not number):
                with turn(name, "converting"), closing(Station(library)) as station:
                    station("load")
                    seconds = station("convert")
                    found[name].setdefault("convert", []).extend([seconds] * library.converts)
    with ExitStack() as running:
        stations = {}
        for name, library in libraries.items():
            own = found[name]
            own["disk"] = [sum(path.stat().st_size for path in disk.files_at(library.files()))]
            with turn(name, "choosing set-ups"):
                station, setup, memory = best_station(library, running)
                own["memory"], own["setups"] = (
                    [memory],
                    {"augmented": setup, "plain": station("open_best", "plain")},
                )
                stations[name] = station
        for _ in range(rounds):
            for kind in ("items", "plain", "augmented"):
                for name, station in stations.items():
                    with turn(name, kind):
                        found[name].setdefault(kind, []).extend(filter(None, [station("rate", kind)]))
    with ExitStack() as running:  # afresh, as a warm loader may hold the data in its own memory
        stations = {
            name: running.enter_context(closing(Station(libraries[name])))
            for name in stations
            if corpus.is_photos
        }
        for number in range(rounds):
            for name, station in stations.items():
                with turn(name, "cold"):
                    if not number:
                        found[name]["setups"]["cold"] = station("open_cold", found[name]["setups"]["plain"])
                    found[name].setdefault("cold", []).append(station("rate", "cold"))
    for kind in kinds:
        if kind.uses_files_of:
            found[kind.name]["convert"] = found[kind.uses_files_of.name].get("convert", [])
    return {"count": corpus.count, "libraries": found}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.comparison", description=__doc__)
    mnist_data.add_data_option(parser)
    photo_data.add_photo_options(parser)
    parser.add_argument("--rows", type=int, default=60_000, help="most images in the two small corpora")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--only", nargs="+", metavar="PACKAGE", help="only these libraries, such as fastimg ffcv"
    )
    parser.add_argument("--corpora", nargs="+", default=["mnist", "cifar", "photos"])
    parser.add_argument("--out", type=Path, default=Path("build/comparison"), help="gets .md, .json and .svg")
    arguments = parser.parse_args()
    run = {"machine": machine(), "rounds": arguments.rounds, "versions": {}, "missing": [], "corpora": {}}
    kinds = []
    for kind in (own for own in LIBRARIES if own.package in (arguments.only or [own.package])):
        try:
            run["versions"][kind.package] = version(kind.package)
            kinds.append(kind)
        except PackageNotFoundError:
            run["missing"].append(kind.name)
    for name in arguments.corpora:
        with tempfile.TemporaryDirectory() as temporary:
            work = Path(temporary)
            if name == "mnist":
                arrays = mnist_data.read_idx_folder(mnist_data.find_data(arguments.idx)[0])
                corpus = corpora.small("MNIST size", *(own[: arguments.rows] for own in arrays), work)
            elif name == "cifar":
                corpus = corpora.cifar_size(arguments.photos, min(arguments.rows, 50_000), work)
            else:
                corpus = corpora.photo_size(arguments.photos, arguments.count, work)
            run["corpora"][corpus.name] = measure(corpus, kinds, work, arguments.rounds)
        arguments.out.parent.mkdir(parents=True, exist_ok=True)
        arguments.out.with_suffix(".json").write_text(json.dumps(run, indent=1) + "\n")
    arguments.out.with_suffix(".md").write_text(table := results.tables(run), encoding="utf-8")
    results.draw(run, arguments.out.with_suffix(".svg"))
    print(table)


if __name__ == "__main__":
    main()
