"""The loops of an accelerated run. Importing this starts to time them, and to check their loaders if that is asked."""

import ctypes
import gc
import re
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch.utils.data import get_worker_info

from fastimg.hooks.loaders import patch_loops
from fastimg.hooks.patching import Function
from fastimg.system import this_run
from fastimg.torch import checking
from fastimg.torch.report import FUSED, UNFUSED, quoted, run_report
from fastimg.torch.timing import Loops, line_shares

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


def _start(loader: Any, start: Function) -> object:
    if this_run.is_checked and this_run.is_accelerated:
        checking.check(loader, start)
    return Loops.timed(loader, start)


def has_looped() -> bool:
    return Loops.total > 0


def lines(most: int, has_files: bool) -> Iterator[str]:
    """For the summary."""
    counts = Counter(run_report.counts)
    if not has_files:
        yield "fastimg: no batch came from image files."
    yield f"  Waiting for data took {Loops.waiting / Loops.total:.0%} of the loop's {Loops.total:,.1f} s."
    total = sum(line_shares.values())
    for line, share in Counter(line_shares).most_common(most):
        if line is not None and share >= _MIN_SHARE * total:
            yield f"  {share / total:.0%} of the time for a sample: {quoted(*line)}"
    steps = (line for text in counts if text.startswith(FUSED) for line in re.split("[\0\n]", text))
    if names := dict.fromkeys(step.removeprefix(FUSED).strip().partition("(")[0] for step in steps):
        yield f"  Fused: {', '.join(names)}"
    losses = [text.removeprefix(UNFUSED) for text, _ in counts.most_common() if text.startswith(UNFUSED)]
    yield from (f"  Not fused: {loss}" for loss in losses[:most])
    if losses[most:]:
        yield f"  Not fused: {len(losses) - most} more"


patch_loops(_start, Loops.timed)
