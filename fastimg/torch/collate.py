"""Lets torch's own `default_collate` take a batch whole, instead of stacking it row by row."""

import sys
from collections.abc import Callable, Iterator, MutableSequence
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data._utils.collate import collate, default_collate, default_collate_fn_map

from fastimg.torch.images import to_tensor

_COLLATE, _DEFAULT_COLLATE = collate.__code__, default_collate.__code__


class _Untouched:
    """The type by which `default_collate` finds the shortcut."""


_UNTOUCHED = _Untouched()


class Batch(MutableSequence[Any]):
    """A list of samples that are made only if somebody looks at them.

    `default_collate` looks at the first only for its type, and is shown one that leads to `whole`.
    Any other use might change a sample, so it makes this an ordinary list and ends the shortcut.
    """

    __slots__ = ("_keys", "_sample", "_samples", "_whole")

    def __init__(
        self, keys: np.ndarray, sample: Callable[[int], Any], whole: Callable[[np.ndarray], Any]
    ) -> None:
        self._keys = keys
        self._sample = sample
        self._whole = whole
        self._samples: list[Any] | None = None

    @property
    def samples(self) -> list[Any]:
        if self._samples is None:
            self._samples = list(map(self._sample, self._keys.tolist()))
        return self._samples

    def __getitem__(self, key: Any) -> Any:
        if (
            self._samples is None
            and sys._getframe(1).f_code is _COLLATE
            and sys._getframe(2).f_code is _DEFAULT_COLLATE
        ):
            return _UNTOUCHED
        return self.samples[key]

    def __len__(self) -> int:
        return len(self._keys if self._samples is None else self._samples)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.samples[key] = value

    def __delitem__(self, key: Any) -> None:
        del self.samples[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.samples)

    def __eq__(self, other: object) -> bool:
        return self.samples == other

    def __add__(self, other: Any) -> list[Any]:
        return [*self, *other]

    def __radd__(self, other: Any) -> list[Any]:
        return [*other, *self]

    def __mul__(self, times: int) -> list[Any]:
        return self.samples * times

    __rmul__ = __mul__

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.copy(),)

    def __repr__(self) -> str:
        return repr(self.samples)

    def insert(self, index: int, value: Any) -> None:
        self.samples.insert(index, value)

    def sort(self, **how: Any) -> None:
        self.samples.sort(**how)

    def copy(self) -> list[Any]:
        return list(self.samples)


def _collate_whole(batch: Batch, *, collate_fn_map: Any = None) -> Any:
    return batch._whole(batch._keys)


def _collate_images(images: Any, *, collate_fn_map: Any = None) -> Any:
    return collate([to_tensor(np.asarray(image)) for image in images], collate_fn_map=collate_fn_map)


default_collate_fn_map[_Untouched] = _collate_whole
# torch refuses PIL images. Collating them makes a dataset with no transform give the same batches
# through a subclass or a ConcatDataset as it does alone.
default_collate_fn_map.setdefault(Image.Image, _collate_images)
