"""Compares fastimg with other loaders and with the machine's limit, and writes a table, JSON and a chart."""

import argparse
import json
import math
import sys
import tempfile
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from benchmarks import charts, disk, mnist_data, photo_data, tables
from benchmarks.comparison import corpora, results
from benchmarks.comparison.libraries import LIBRARIES
from benchmarks.comparison.stations import Failed, Station
from benchmarks.timing import Measured, interleaved, machine

CORPORA = ["mnist", "cifar", "photos"]
MNIST = "MNIST size"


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


def measure(corpus, kinds, work, rounds, conversions):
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

    def seconds_an_image(name, kind, station):
        with turn(name, kind):
            return Measured(1 / (station("rate", kind) or math.nan))
        return Measured(math.nan)

    def take_turns(stations, *kinds):
        cases = {
            (name, kind): partial(seconds_an_image, name, kind, station)
            for kind in kinds
            for name, station in stations.items()
        }
        for (name, kind), seconds in interleaved(cases, rounds).items():
            found[name][kind] = [1 / own for own in seconds if not math.isnan(own)]

    for name, library in libraries.items():
        if not library.uses_files_of:
            with turn(name, "preparing"), closing(Station(library)) as station:
                station("prepare")
    for number in range(conversions):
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
                own["memory"] = [memory]
                own["setups"] = {"augmented": setup, "plain": station("open_best", "plain")}
                stations[name] = station
        # Items at MNIST size are the subject of benchmarks.mnist.
        take_turns(stations, *["items"] * (corpus.name != MNIST), "plain", "augmented")
    with ExitStack() as running:  # afresh, as a warm loader may hold the data in its own memory
        cold = {}
        for name in stations if corpus.is_photos else ():
            with turn(name, "cold"):
                station = running.enter_context(closing(Station(libraries[name])))
                found[name]["setups"]["cold"] = station("open_cold", found[name]["setups"]["plain"])
                cold[name] = station
        take_turns(cold, "cold")
    for kind in kinds:
        if kind.uses_files_of:
            found[kind.name]["convert"] = found[kind.uses_files_of.name].get("convert", [])
    return {"count": corpus.count, "libraries": found}


def make_corpus(name, arguments, work):
    if name == "mnist":
        arrays = mnist_data.read_idx_folder(mnist_data.find_data(arguments.idx)[0])
        return corpora.small(MNIST, *(own[: arguments.rows] for own in arrays), work)
    if name == "cifar":
        return corpora.cifar_size(arguments.photos, min(arguments.rows, 50_000), work)
    return corpora.photo_size(arguments.photos, arguments.count)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.comparison", description=__doc__)
    mnist_data.add_data_option(parser)
    photo_data.add_photo_options(parser)
    parser.add_argument("--rows", type=int, default=60_000, help="most images in the two small corpora")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--conversions", type=int, default=1, help="rounds of converting")
    parser.add_argument(
        "--only", nargs="+", metavar="PACKAGE", help="only these libraries, such as fastimg ffcv"
    )
    parser.add_argument("--corpora", nargs="+", choices=CORPORA, default=CORPORA)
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
    versions = ", ".join(f"{name} {own}" for name, own in run["versions"].items())
    paragraphs = [f"{run['machine']}; {versions}.", *(f"{name} is missing." for name in run["missing"])]
    print(*paragraphs, sep="\n")
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    for name in arguments.corpora:
        with tempfile.TemporaryDirectory() as temporary:
            corpus = make_corpus(name, arguments, Path(temporary))
            found = measure(corpus, kinds, Path(temporary), arguments.rounds, arguments.conversions)
        run["corpora"][corpus.name], table = found, results.table(corpus.name, found)
        print("", table, "", *results.failures(found), sep="\n", flush=True)
        results.print_targets(corpus.name, found)
        if not arguments.only:  # the docs' tables have every library
            tables.save(f"comparison-{name}", table)
        paragraphs += [table, *results.failures(found)]
        arguments.out.with_suffix(".json").write_text(json.dumps(run, indent=1) + "\n")
    arguments.out.with_suffix(".md").write_text("\n\n".join(paragraphs) + "\n", encoding="utf-8")
    rates = {title: results.augmented_rates(own) for title, own in run["corpora"].items()}
    charts.comparison(rates, arguments.out.with_suffix(".svg"))


if __name__ == "__main__":
    main()
