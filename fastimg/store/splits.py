"""Choosing rows as Hugging Face's `datasets` does: slices of splits, shuffles, and train and test parts."""

import math
import numbers
import re
from typing import NamedTuple

import numpy as np

from fastimg.errors import UsageError
from fastimg.store.columns.base import Column
from fastimg.system.units import counted, require_int

# ---- Slices and sums of splits, such as `train[:10%]+test` ----


_BOUND = r"(?:(-?\d[\d_]*)(%?))?"
_SLICE = re.compile(rf"([\w.\-]+)(?:\[{_BOUND}:{_BOUND}\])?(?:\((closest|pct1_dropremainder)\))?")


class Slice(NamedTuple):
    split: str
    start: int | None
    stop: int | None
    is_percent: bool
    drops_remainder: bool
    """Every percent has the same number of rows."""

    def rows(self, count: int) -> range:
        if self.drops_remainder and count < 100:
            raise UsageError(f"pct1_dropremainder needs 100 rows, and {self.split!r} has {count}")

        def row(bound: int | None) -> int | None:
            if bound is None or not self.is_percent:
                return bound
            return bound * (count // 100) if self.drops_remainder else round(bound * count / 100)

        return range(count)[row(self.start) : row(self.stop)]


def slices_of(split: str | None) -> list[Slice]:
    """Parses `split`. The result is empty for a plain name."""
    if split is None or not re.search(r"\[.*:.*\]|[\w\])] *\+ *\w", split):
        return []
    slices = []
    for text in re.split(r"\s*\+\s*", split.strip()):
        if (match := _SLICE.fullmatch(text)) is None:
            raise UsageError(
                f'split={split!r} is neither a name nor a slice such as "train[:10%]" or "train[100:200]"'
            )
        name, start, start_unit, stop, stop_unit, rounding = match.groups()
        bounds = [None if bound is None else int(bound.replace("_", "")) for bound in (start, stop)]
        if (is_percent := bool(start_unit or stop_unit)) and any(abs(bound or 0) > 100 for bound in bounds):
            raise UsageError(f"split={split!r} goes beyond 100%")
        slices.append(
            Slice(name, bounds[0], bounds[1], is_percent, is_percent and rounding == "pct1_dropremainder")
        )
    return slices


def split_names(split: str | None) -> list[str]:
    """The splits that `split` takes rows from."""
    if split is None:
        return []
    return list(dict.fromkeys(piece.split for piece in slices_of(split))) or [split]


def sliced_rows(slices: list[Slice], count: int) -> range | np.ndarray:
    """The rows that the slices take from one split of `count` rows."""
    runs = [piece.rows(count) for piece in slices]
    return runs[0] if len(runs) == 1 else np.concatenate([np.arange(run.start, run.stop) for run in runs])


# ---- Shuffling and `train_test_split` ----
# Random numbers are drawn in the same order as in `datasets`, so a seed gives the same rows.


SplitSize = int | float | None
"""A number of rows, or a share of them."""


def random_generator(seed: int | None, generator: np.random.Generator | None) -> np.random.Generator:
    if generator is not None:
        if seed is not None or not isinstance(generator, np.random.Generator):
            raise UsageError("give either seed=, or a numpy.random.Generator as generator=")
        return generator
    if seed is None:  # it follows NumPy's global state, so ranks that called `set_seed` agree
        _, words, position, *_ = np.random.get_state()
        np.random.random()
        seed = int(words[int(position) % len(words)])
    return np.random.default_rng(require_int("seed", seed, least=0))


def split_sizes(rows: int, train_size: SplitSize, test_size: SplitSize) -> tuple[int, int]:
    """The rows for training and for testing. A share is rounded down for the first, and up for the second."""
    if train_size is None and test_size is None:
        test_size = 0.25
    train = None if train_size is None else math.floor(_as_rows("train_size", train_size, rows))
    test = rows - (train or 0) if test_size is None else math.ceil(_as_rows("test_size", test_size, rows))
    train = rows - test if train is None else train
    if train < 1 or train + test > rows:
        raise UsageError(
            f"train_size={train_size} and test_size={test_size} ask for {train:,} and {test:,} of "
            f"{counted(rows, 'row')}. Each part needs a row, and none can be in both."
        )
    return train, test


def _as_rows(name: str, size: float, rows: int) -> float:
    if isinstance(size, numbers.Integral) and not isinstance(size, bool) and 0 < size < rows:
        return int(size)
    if isinstance(size, numbers.Real) and 0 < size < 1:
        return float(size) * rows
    raise UsageError(f"{name} must be a share between 0 and 1, or fewer rows than {rows:,}, not {size!r:.60}")


def stratified_rows(
    labels: Column, train: int, test: int, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The rows of two parts of those sizes, in which each label has the share that it has in the whole."""
    values, codes, counts = np.unique(_labels(labels), return_inverse=True, return_counts=True)
    if counts.min() < 2:
        rare = values[counts.argmin()].item()
        rare = dict(enumerate(labels.classes or ())).get(rare, rare)
        raise UsageError(f"can't stratify by {labels.spec.name!r}: only one row has the label {rare!r:.60}")
    if min(train, test) < len(values):
        raise UsageError(
            f"can't stratify by {labels.spec.name!r}: its {len(values):,} labels don't fit in a part of "
            f"{counted(min(train, test), 'row')}"
        )
    in_train = _apportion(train, counts, generator)
    in_test = _apportion(test, counts - in_train, generator)
    starts = np.cumsum(counts) - counts
    # Row numbers grouped by label, and shuffled within each group. `place` counts from a group's start.
    grouped = np.argsort(codes, kind="stable")
    for start, count in zip(starts.tolist(), counts.tolist(), strict=True):
        generator.shuffle(grouped[start : start + count])
    place = np.arange(len(grouped)) - starts.repeat(counts)
    is_train, is_taken = place < in_train.repeat(counts), place < (in_train + in_test).repeat(counts)
    return generator.permutation(grouped[is_train]), generator.permutation(grouped[is_taken & ~is_train])


def _labels(column: Column) -> np.ndarray:
    if len(column.shape) == 1:
        values = column[:]
        if isinstance(values, np.ndarray) and values.dtype.kind in "biu":
            return values
        if isinstance(values, list) and all(isinstance(value, str) for value in values):
            return np.array(values)
    raise UsageError(
        f"can't stratify by {column.spec.name!r}, which must have one whole number or one text in every row"
    )


def _apportion(total: int, counts: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Shares `total` out in proportion to `counts`. What rounding leaves goes to the largest remainders."""
    exact = total * counts / counts.sum()
    shares = exact.astype(np.int64)
    remainders, left = exact - shares, total - int(shares.sum())
    for remainder in np.unique(remainders)[::-1]:
        if not left:
            break
        tied = np.flatnonzero(remainders == remainder)
        winners = generator.choice(tied, min(left, len(tied)), replace=False)
        shares[winners] += 1
        left -= len(winners)
    return shares
