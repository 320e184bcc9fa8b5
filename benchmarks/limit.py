"""Where a sample's time goes under `fastimg run`, on one core, beside the time for only moving its bytes."""

import argparse
import ctypes
import os
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from unittest import mock

import numba
import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

import fastimg
from benchmarks import launcher, photo_data, tables
from benchmarks.timing import interleaved, print_machine
from fastimg.augment.kernels import calls
from fastimg.augment.kernels.simd import i64
from fastimg.augment.program import kernels
from fastimg.system.cache_settings import cache_folder

# The columns, by the start of an op's name. Any other op changes colours.
GROUPS = {"Resize": "Resize", "BoxBlurs": "Blur", "Warp": "Warp", "Erase": "Output", "Formula": "Output"}
COLUMNS = ("Resize", "Colour", "Blur", "Warp", "Output", "The rest")
_clock = ctypes.CDLL(None).clock_gettime
_clock.argtypes = ctypes.c_int, ctypes.c_int64
_now = np.zeros(2, np.int64)
_NOW = _now.ctypes.data
_MONOTONIC = time.CLOCK_MONOTONIC


@numba.njit
def _nanoseconds():
    _clock(_MONOTONIC, _NOW)
    return i64(_NOW)[0] * 10**9 + i64(_NOW)[1]


class OpTimer:
    """Stands in for `compile_op`, and puts a clock around each op."""

    def __init__(self):
        self.totals, self._wrappers = {}, {}

    def __call__(self, op, method):
        address = calls.compile_op(op, method)
        if method != "run" or not address:
            return address
        if op not in self._wrappers:
            total = self.totals.setdefault(op.__name__, np.zeros(2, np.int64)).ctypes.data
            area = op.__name__.startswith("Resize")

            @numba.cfunc(numba.int64(numba.int64, numba.int64, *calls.RUN_ARGUMENTS))
            def timed(arguments, parameters, target, source, context):
                started = _nanoseconds()
                result = calls.call_run(address, arguments, parameters, target, source, context)
                i64(total)[0] += _nanoseconds() - started
                # A resize reads the share of its source that later crops keep.
                share = target.height / context.down.length * target.width / context.across.length
                i64(total)[1] += area * int(share * source.height * source.width * source.channels)
                return result

            self._wrappers[op] = timed
        return self._wrappers[op].address

    def take(self):
        """Each op's seconds, and the bytes read, since the last call."""
        seconds = {name: own[0] / 1e9 for name, own in self.totals.items() if own[0]}
        read = sum(own[1] for own in self.totals.values())
        for own in self.totals.values():
            own[:] = 0
        return seconds, read


def profile(loader, timer, rounds):
    """For a sample: the seconds of each op and of all, and the bytes read and written."""
    count, memory, samples = len(loader.dataset), np.ones(1 << 27, np.int64), defaultdict(list)
    written = sum(tensor.nbytes for tensor in tree_leaves(next(iter(loader)))) / loader.batch_size
    cases = {
        "all": lambda: sum(1 for _ in loader),
        "read": memory.max,
        "write": lambda: memory.view("u1").fill(1),
    }
    cases["all"](), os.sync()
    for _ in range(rounds):
        timer.take()
        times = {name: own[0] for name, own in interleaved(cases, 1).items()}
        seconds, read = timer.take()
        # Several views of a photo bring it from memory once. With no resize, each float comes from one byte.
        read = min(read / count, 500 * 375 * 3) or written / 4
        limit = (times["read"] * read + times["write"] * written) / memory.nbytes
        for name, value in {**seconds, "all": times["all"], "limit": limit * count}.items():
            samples[name].append(value / count)
    return {name: statistics.median(own) for name, own in samples.items()}, read, written


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    photo_data.add_photo_options(parser)
    parser.add_argument("--rounds", type=int, default=3)
    titles = {next(iter(spellings)): title for title, spellings in launcher.RECIPES.items()}
    parser.add_argument("--scripts", nargs="+", default=list(titles))
    arguments = parser.parse_args()
    print_machine("torch", "torchvision", "timm", "pillow", "numba")
    corpus, rows, timer = photo_data.corpus(arguments.photos, arguments.count), [], OpTimer()
    sys.path.insert(0, str(Path(launcher.SCRIPT).parent))
    from main import SCRIPTS

    with tempfile.TemporaryDirectory(dir=tables.RESULTS) as cache:
        os.environ.setdefault("NUMBA_CACHE_DIR", str(cache_folder()))
        os.environ.update(FASTIMG_CACHE=cache, FASTIMG_THREADS="1")
        torch.set_num_threads(1)
        fastimg.accelerate()
        with mock.patch.object(kernels(), "compile_op", timer):
            for name in arguments.scripts:
                dataset, options = SCRIPTS[name](corpus)
                loader = DataLoader(dataset, **{"batch_size": 64, "shuffle": True, **options})
                seconds, read, written = profile(loader, timer, arguments.rounds)
                print(name, {op: round(1e6 * own) for op, own in seconds.items()}, file=sys.stderr)
                total, limit, columns = seconds.pop("all"), seconds.pop("limit"), Counter()
                for op, own in seconds.items():
                    columns[next((GROUPS[key] for key in GROUPS if op.startswith(key)), "Colour")] += own
                columns["The rest"] = total - columns.total()
                times = [limit, *map(columns.get, COLUMNS), total]
                cells = [tables.rounded(1e6 * own, 2) if own else "" for own in times]
                sizes = f"{read / 1e6:.2f}, {written / 1e6:.2f}"
                rows.append([titles.get(name, name), sizes, *cells, tables.factor(total / limit)])
    tables.show(
        "limit", ["µs a sample", "MB read, written", "Limit", *COLUMNS, "All", "Against the limit"], rows
    )


if __name__ == "__main__":
    main()
