"""The one way of timing: all cases take turns in each round, and ratios are taken within a round."""

import gc
import os
import platform
import statistics
import timeit
from importlib.metadata import version
from pathlib import Path

from fastimg.system.machine import usable_cores


class Measured(float):
    """Seconds that a case returns if it has timed itself, as one in another process must."""


def interleaved(cases, rounds, before=None):
    """Seconds for each case in each round. All cases run in every round, so drift hits them alike."""
    times = {name: [] for name in cases}
    for _ in range(rounds):
        for name, case in cases.items():
            if before:
                before()
            gc.collect()
            times[name].append(_seconds(case))
    return times


def _seconds(case):
    results = []
    # timeit turns the collector off, which no training script does.
    seconds = timeit.timeit(lambda: results.append(case()), setup=gc.enable, number=1)
    return float(results[0]) if isinstance(results[0], Measured) else seconds


def fastest(sides, rounds):
    """`sides` has each side's set-ups. All run in the first round, and each side's fastest in the others.

    Returns each side's seconds in each round, and the set-up that it used.
    """
    first = interleaved({(side, name): case for side in sides for name, case in sides[side].items()}, 1)
    chosen = {side: min(sides[side], key=lambda name, side=side: first[side, name]) for side in sides}
    later = interleaved({side: sides[side][name] for side, name in chosen.items()}, rounds - 1)
    return {side: first[side, name] + later[side] for side, name in chosen.items()}, chosen


def per_image(times, counts):
    """For cases that did different numbers of images."""
    return {name: [seconds / counts[name] for seconds in own] for name, own in times.items()}


def ratio(times, slow, fast):
    """Median, lowest and highest of the ratios within a round."""
    ratios = [a / b for a, b in zip(times[slow], times[fast], strict=True)]
    return statistics.median(ratios), min(ratios), max(ratios)


def print_target(what, measured, *, least=None, most=None, unit="×"):
    met = measured >= least if most is None else measured <= most
    goal = f"at least {least}" if most is None else f"at most {most}"
    print(f"  {'met   ' if met else 'MISSED'} {what}: {measured:.2f}{unit} ({goal}{unit})")


def machine():
    cpu = platform.processor() or platform.machine()
    if os.path.exists("/proc/cpuinfo"):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        cpu = next((line.split(": ")[1] for line in lines if line.startswith("model name")), cpu)
    return f"{cpu}, {usable_cores()} cores, {platform.system()}, Python {platform.python_version()}"


def print_machine(*packages):
    print(f"{machine()}; {', '.join(f'{name} {version(name)}' for name in packages)}")
