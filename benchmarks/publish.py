"""Puts the saved tables into the docs, each below its `<!-- table: NAME -->`, and draws the charts."""

import argparse
import json
import re
import sys
import textwrap
from pathlib import Path

from benchmarks import charts
from benchmarks.tables import RESULTS

PLACE = re.compile(r"<!-- table: ([\w-]+) -->\n(?:.+\n)*")
"""A table's name, and the lines below it as far as a blank one."""


def publish(folder, docs):
    results = {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}
    machines = sorted({own["machine"] for own in results.values()})
    if len(machines) != 1:
        sys.exit(f"{folder} must hold results from one machine, and has {machines or 'none'}")
    versions = {f"{name} {number}" for own in results.values() for name, number in own["versions"].items()}
    tables = {name: own["table"] for name, own in results.items()}
    tables["machine"] = textwrap.fill(f"{machines[0]}; {', '.join(sorted(versions))}.", 120)

    def filled(place):
        if place[1] not in tables:
            print(f"{place[1]} has not been run, and stays as it is")
            return place[0]
        return f"<!-- table: {place[1]} -->\n{tables.pop(place[1])}\n"

    for page in sorted(docs.rglob("*.md")):
        page.write_text(PLACE.sub(filled, page.read_text(encoding="utf-8")), encoding="utf-8")
    for name in tables:
        print(f"{name} has no place in {docs}")
    if "unedited-recipes" in results:
        charts.recipes(results["unedited-recipes"]["chart"], docs / "recipes.svg")


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    publish(RESULTS, Path("docs"))
