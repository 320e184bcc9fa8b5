"""Lets torch's own `default_collate` take a batch whole, instead of stacking it row by row."""

from collections.abc import Callable, Iterator, MutableSequence
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from fastimg.torch.images import to_tensor


class _TupleRow(tuple[Any, ...]):
    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


class _DictRow(dict[str, Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


_MARKED: dict[type, Any] = {tuple: _TupleRow, dict: _DictRow}


class Batch(MutableSequence[Any]):
    """A list of samples that are made only if somebody looks at them.

    `default_collate` looks at the first, whose type sends it to `_collate_rows`. Any other use
    might change a sample, so it turns this into an ordinary list and ends the shortcut.
    """

    def __init__(self, length: int, sample: Callable[[int], Any], whole: Callable[[], Any]) -> None:
        self._length = length
        self._sample = sample
        self._whole = whole
        self._first: list[Any] = []
        self._samples: list[Any] | None = None

    @property
    def samples(self) -> list[Any]:
        if self._samples is None:
            self._samples = [*self._first, *map(self._sample, range(len(self._first), self._length))]
        return self._samples

    def __getitem__(self, key: Any) -> Any:
        if type(key) is int and key == 0 and self._samples is None and not self._first:
            sample = self._sample(0)
            marked = _MARKED.get(type(sample))
            self._first = [marked(sample) if marked else sample]
            return self._first[0]
        return self.samples[key]

    def __len__(self) -> int:
        return self._length if self._samples is None else len(self._samples)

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


def _collate_rows(batch: Any, *, collate_fn_map: Any = None) -> Any:
    if type(batch) is Batch and batch._samples is None and collate_fn_map is default_collate_fn_map:
        return batch._whole()
    samples = list(batch)
    if isinstance(samples[0], Image.Image):
        samples = [to_tensor(np.asarray(image)) for image in samples]
    else:
        samples[0] = tuple(samples[0]) if isinstance(samples[0], tuple) else dict(samples[0])
    return collate(samples, collate_fn_map=collate_fn_map)


default_collate_fn_map[_TupleRow] = default_collate_fn_map[_DictRow] = _collate_rows
# torch refuses PIL images. Collating them makes a dataset with no transform give the same batches
# through a subclass or a ConcatDataset as it does alone.
default_collate_fn_map.setdefault(Image.Image, _collate_rows)
