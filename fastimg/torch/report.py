"""Counts which steps really ran fused, for `explain()` and the summary, and warns once when a step didn't."""

import itertools
import linecache
import logging
import os
import site
import sys
import sysconfig
import traceback
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from types import FrameType

from torch.utils.data import get_worker_info

from fastimg.hooks import patching
from fastimg.hooks.pickling import call_in_parent, local_resources
from fastimg.system import this_run

FUSED, UNFUSED, OWN, LIBRARY = (f"{kind:12}" for kind in ("fused", "per sample", "your code", "library"))
WITHIN = ", within "
"""Joins a fused call to the unfused library step that made it."""
BATCH_PATH, SAMPLE_PATH = "the batch path", "the sample path"
_ADVICE = "Steps that run per sample use one core. To spread them, use torch's DataLoader with num_workers."
_INSTALLED = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    sysconfig.get_path("stdlib"),
    "<frozen",
    "<string>",
)
_reports: "weakref.WeakValueDictionary[tuple[int, int], Report]" = weakref.WeakValueDictionary()
_numbers = itertools.count()
_told: set[str] = set()


class Explanation(str):
    def __repr__(self) -> str:
        return str(self)  # readable at a prompt without print


class Report:
    """The counts of one dataset. A worker's copy sends its counts to the one in the main process."""

    def __init__(self, name: tuple[int, int] | None = None, is_trial: bool = False) -> None:
        self.counts: dict[str, int] = defaultdict(int)
        """The number of samples on each path, and how often each entry, of one or more lines, has applied."""
        self.first_cause: str | None = None
        """Why the first unfused step wasn't fused."""
        self._name = name or (os.getpid(), next(_numbers))
        self._is_trial = self._has_warned = is_trial
        self._had_workers = False
        _reports[self._name] = self

    def __reduce__(self) -> tuple[object, ...]:
        return _named, (self._name,)

    def __deepcopy__(self, _: object) -> "Report":
        return Report()

    def note_unfused(self, cause: str) -> None:
        self.counts[UNFUSED + cause] += 1
        self.first_cause = self.first_cause or cause

    def end_batch(self) -> None:
        if get_worker_info() is not None:
            call_in_parent(partial(_receive, self._name, dict(self.counts), self.first_cause))
            self.counts.clear()
            if this_run.images:
                local_resources()  # which installs the pickling that carries callbacks
                call_in_parent(partial(_receive_files, dict(this_run.images), this_run.notices.copy()))
                this_run.images.clear()
        elif self.first_cause is not None and not self._has_warned:
            self._has_warned = True
            if self.first_cause not in _told:
                _told.add(self.first_cause)
                advice = "" if self._had_workers else f" {_ADVICE}"
                message = "fastimg: not fused: %s. The dataset's explain() has the details.%s"
                logging.getLogger("fastimg").warning(message, self.first_cause, advice)

    @property
    def samples(self) -> int:
        return sum(self.counts.get(path, 0) for path in (BATCH_PATH, SAMPLE_PATH))

    def lines(self) -> Iterator[str]:
        counts = Counter(self.counts)
        paths = [
            f"{count:,} on {path}" for path in (BATCH_PATH, SAMPLE_PATH) if (count := counts.pop(path, 0))
        ]
        steps: Counter[str] = Counter()
        for text, count in counts.items():
            for step in text.split("\0"):
                steps[step] += count
        # A random step may be unfused on only some samples. Its two lines are then kept together.
        names = [step[len(FUSED) :].partition(": ")[0] for step in steps]
        for _, (step, count) in sorted(zip(map(names.index, names), steps.items(), strict=True)):
            first, *inner = step.split("\n")
            yield first + ("" if count == self.samples else f" [{count / max(self.samples, 1):.2g} a sample]")
            yield from inner
        title = "No loader has made a batch yet. Samples in a trial" if self._is_trial else "Samples"
        yield f"{title}: {' and '.join(paths) or 'none'}."
        if self.first_cause is not None and not self._had_workers:
            yield _ADVICE


run_report = Report((0, 0), is_trial=True)
"""Shared by the datasets of an accelerated run. The summary shows it, so it logs no warning of its own."""


def _receive_files(images: dict[str, int], notices: dict[str, str]) -> None:
    this_run.images.update(images)
    for topic, message in notices.items():
        this_run.notice(topic, message)


def _named(name: tuple[int, int]) -> Report:
    return _reports.get(name) or Report(name)


def _receive(name: tuple[int, int], counts: dict[str, int], first_cause: str | None) -> None:
    report = _named(name)
    for text, count in counts.items():
        report.counts[text] += count
    report.first_cause, report._had_workers = report.first_cause or first_cause, True
    report.end_batch()


def _forget_counts() -> None:
    """A forked worker must not send the parent's own counts back to it."""
    for report in _reports.values():
        report.counts.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_counts)


def user_line() -> str:
    """The innermost line of user code on this fetch's stack, for a message. Empty if there is none."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == "fastimg.torch.serving.dispatch":
            break
        if is_user_code(frame):
            return quoted(frame.f_code.co_filename, line)
    return ""


def is_user_code(frame: FrameType) -> bool:
    """Whether the frame's code isn't installed, or is in the package that `python -m` has started."""
    module = str(frame.f_globals.get("__name__"))
    # A patched function runs fastimg's code with its library's globals.
    if (package := module.partition(".")[0]) == "fastimg" or frame.f_code.co_filename == patching.__file__:
        return module == "fastimg.torch.recipes"
    started = getattr(sys.modules.get("__main__"), "__package__", None) or "__main__"
    return not frame.f_code.co_filename.startswith(_INSTALLED) or package in (
        "__main__",
        started.partition(".")[0],
    )


def quoted(file: str, line: int) -> str:
    return f"{os.path.basename(file)}, line {line}: {linecache.getline(file, line).strip()}".rstrip(": ")
