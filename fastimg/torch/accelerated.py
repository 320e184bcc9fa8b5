"""What `fastimg run` adds to a `DataLoader` loop: tuning its workers, timing it for the summary, and `--check`.

Importing this module patches the loop.
"""

import ctypes
import gc
import math
import multiprocessing
import random
import re
import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, get_worker_info

from fastimg.errors import printable
from fastimg.hooks.loaders import patch_loops, with_one_forked_worker
from fastimg.hooks.patching import Function
from fastimg.system import this_run
from fastimg.torch.report import FUSED, UNFUSED, WITHIN, quoted, run_report
from fastimg.torch.serving.dispatch import start_epoch
from fastimg.torch.serving.timing import Loops, line_shares

# ---- fastimg run --check ----
# It makes a loader's first batches with and without fastimg, and compares them. Each trial runs in a forked process, so
# all start from the same state of every generator, dataset and sampler, and the script's own state doesn't change.


_COMPARED, _FIRST_TIMED, _BATCHES = 3, 5, 10  # those before the timed ones fill a queue and load kernels
_MAX_DEPTH = 12
checked: set[int] = set()
"""The ids of the datasets whose loader has been checked."""

Values = list[tuple[str, object]]
"""Each value in some batches, after a description of its place and type."""


class Trial(NamedTuple):
    values: Values
    batches_a_second: float
    """0 if the loader has too few batches to time."""


def _check(loader: DataLoader[object], start: Function) -> None:
    """`start` is torch's own `iter`. Ends the script if the batches differ."""
    if id(loader.dataset) in checked or multiprocessing.current_process().daemon:
        return
    checked.add(id(loader.dataset))
    title = f"fastimg: check of the loader over {type(loader.dataset).__name__}:"
    start_epoch(loader.dataset, 1)
    if isinstance(plain := _trial(loader, start, False), str):
        return _say(
            f"{title} it can't be made, as the loader fails in a forked process without fastimg: {plain}"
        )
    trials = [_trial(loader, start, True) for _ in ("filling the cache", "served from it")]
    if failure := next((trial for trial in trials if isinstance(trial, str)), None):
        sys.exit(printable(f"{title} it fails only with fastimg: {failure}"))
    gap, place = max(_difference(plain.values, trial.values) for trial in trials)  # type: ignore[union-attr]
    fast, size = trials[1].batches_a_second, loader.batch_size  # type: ignore[union-attr]
    rates = [f"{rate * (size or 1):,.{0 if size else 1}f}" for rate in (plain.batches_a_second, fast)]
    speeds = f"{'Samples' if size else 'Batches'} a second on one core: {rates[0]} without fastimg, {rates[1]} with it"
    if not fast:
        speeds = f"Timing it needs more than {_FIRST_TIMED} batches"
    if not gap:
        return _say(f"{title} the same batches (largest difference 0). {speeds}.")
    if (
        isinstance(again := _trial(loader, start, False), Trial)
        and _difference(plain.values, again.values)[0]
    ):
        return _say(
            f"{title} it can't be made, as the batches differ from run to run without fastimg too. {speeds}."
        )
    sys.exit(printable(f"{title} the batches DIFFER (largest difference {gap:.3g}, in {place}). {speeds}."))


def _say(message: str) -> None:
    print(printable(message), file=sys.stderr)


def _trial(loader: DataLoader[object], start: Function, is_accelerated: bool) -> Trial | str:
    """Returns the trial's result, or a description of what went wrong."""
    forking = multiprocessing.get_context("fork")
    ours, theirs = forking.Pipe(False)
    child = forking.Process(target=_make, args=(loader, start, is_accelerated, random.getstate(), theirs))
    child.start()
    theirs.close()
    try:
        return ours.recv()
    except EOFError:
        return "its process died"
    finally:
        ours.close()
        child.join()


def _make(
    loader: DataLoader[object],
    start: Function,
    is_accelerated: bool,
    state: tuple[object, ...],
    pipe: Connection,
) -> None:
    random.setstate(state)  # Python reseeds it after a fork
    torch.set_num_threads(1)  # as in a worker: torch's threads don't survive a fork
    this_run.is_accelerated = is_accelerated
    values: Values = []
    times = [time.perf_counter()]
    try:
        for number, batch in enumerate(islice(start(with_one_forked_worker(loader)), _BATCHES)):
            values += _values_in(batch, f"batch {number}", 0) if number < _COMPARED else ()
            times.append(time.perf_counter())
    except Exception as error:
        return pipe.send(f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2]}")
    timed = times[_FIRST_TIMED:]
    pipe.send(Trial(values, (len(timed) - 1) / max(timed[-1] - timed[0], 1e-9) if timed else 0))


def _values_in(value: object, place: str, depth: int) -> Iterator[tuple[str, object]]:
    kind = f"{place} ({type(value).__name__})"
    if isinstance(value, torch.Tensor):
        dense = value.detach().cpu().as_subclass(torch.Tensor).to_dense()
        yield (
            f"{kind[:-1]} of {value.dtype})",
            np.array((dense.float() if dense.dtype is torch.bfloat16 else dense).numpy()),
        )
    elif isinstance(value, Image.Image):
        yield f"{kind[:-1]} of mode {value.mode})", np.array(value)
    elif (
        isinstance(value, int | float | np.number | np.ndarray)
        and (array := np.array(value)).dtype.kind in "biufc"
    ):
        yield f"{kind[:-1]} of {array.dtype})", array
    elif isinstance(value, str | bytes | int | np.generic):
        yield kind, repr(value)
    else:
        yield kind, None
        inner: Any = getattr(value, "__dict__", {}).items()
        if isinstance(value, Mapping | list | tuple | np.ndarray):
            inner = value.items() if isinstance(value, Mapping) else enumerate(getattr(value, "flat", value))
        for key, item in inner if depth < _MAX_DEPTH and not callable(value) else ():
            yield from _values_in(item, f"{place}[{key!r}]", depth + 1)


def _difference(first: Values, second: Values) -> tuple[float, str]:
    """The largest difference, and where it is. Values of another shape or type differ infinitely."""
    gaps = [(0.0 if len(first) == len(second) else math.inf, "the number of values")]
    for (place, one), (other_place, other) in zip(first, second, strict=False):
        if place != other_place or np.shape(one) != np.shape(other):  # type: ignore[call-overload]
            return math.inf, place
        if not isinstance(one, np.ndarray) or not isinstance(other, np.ndarray):
            gaps.append((0 if one == other else math.inf, place))
        elif not np.array_equal(one, other, equal_nan=True):
            differ = (one != other) & ((one == one) | (other == other))
            gap = np.abs(one[differ].astype(np.complex128) - other[differ]).max()
            gaps.append((float(gap) if gap > 0 else math.inf, place))
    return max(gaps)


# ---- Tuning and timing ----


_MIN_SHARE = 0.15
_MALLOC_OPTIONS = {-1: 512 << 20, -3: 32 << 20}  # glibc's M_TRIM_THRESHOLD and M_MMAP_THRESHOLD


def tune_worker() -> None:
    """Saves a worker's page faults, which can take as long as its decoding did. Other processes are left alone."""
    if get_worker_info() is None or not this_run.is_accelerated:
        return
    gc.freeze()  # or a collection copies every page of the objects that it was forked with
    # By default each batch's memory goes back to the system, and is cleared again for the next.
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        for option, size in _MALLOC_OPTIONS.items():
            mallopt(option, size)


def _start(loader: DataLoader[object], start: Function) -> object:
    if this_run.is_checked and this_run.is_accelerated:
        _check(loader, start)
    return Loops.timed(loader, start)


def has_looped() -> bool:
    return Loops.total > 0


def lines(most: int, has_files: bool) -> Iterator[str]:
    """The summary's lines about the loop, with at most `most` of each kind."""
    counts = Counter(run_report.counts)
    if not has_files:
        yield "fastimg: no batch came from image files."
    yield f"  Waiting for data took {Loops.waiting / Loops.total:.0%} of the loop's {Loops.total:,.1f} s."
    total = sum(line_shares.values())
    for line, share in Counter(line_shares).most_common(most):
        if line is not None and share >= _MIN_SHARE * total:
            yield f"  {share / total:.0%} of the time for a sample: {quoted(*line)}"
    steps = (line for text in counts if text.startswith(FUSED) for line in re.split("[\0\n]", text))
    written = (step.removeprefix(FUSED).rpartition(WITHIN)[2] for step in steps)  # as the script names them
    if names := dict.fromkeys(step.strip().partition("(")[0] for step in written):
        yield f"  Fused: {', '.join(names)}"
    causes = [text.removeprefix(UNFUSED) for text, _ in counts.most_common() if text.startswith(UNFUSED)]
    yield from (f"  Not fused: {cause}" for cause in causes[:most])
    if causes[most:]:
        yield f"  Not fused: {len(causes) - most} more"


patch_loops(_start, Loops.timed)
