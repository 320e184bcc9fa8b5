"""What a `collate_fn` gets: samples that torch's own `default_collate` takes whole, instead of stacking them."""

import operator
from collections.abc import Callable, Iterable, Iterator, MutableSequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

import torch
from torch.utils._pytree import register_pytree_node, tree_map_only
from torch.utils.data._utils.collate import default_collate_fn_map

from fastimg.torch.assemble import Batch, new_tensor
from fastimg.torch.callers import is_default_collate, is_the_collate_fn
from fastimg.torch.fields import ImageField, StoredField, geometry
from fastimg.torch.images import PIL
from fastimg.hooks.pickling import local_resources

SourceT = TypeVar("SourceT")


class _Untouched:
    """Stands for a first sample that nobody has looked at. Its type sends `default_collate` to `_collate_whole`."""


_UNTOUCHED = _Untouched()


class Samples(MutableSequence[Any], Generic[SourceT]):
    """A list of samples that are made from `source` only if somebody looks at them.

    `default_collate` looks at the first only for its type, and is shown one that leads to `collate`.
    Any other use might change a sample, so it makes this an ordinary list and ends the shortcut.
    """

    __slots__ = ("_collate", "_make", "_samples", "_source")

    def __init__(
        self,
        source: SourceT,
        make: Callable[[SourceT], list[Any]] = list,  # type: ignore[assignment]
        collate: Callable[[SourceT], Any] | None = None,
    ) -> None:
        """With `source` alone it is a plain copy. Lightning and others rebuild a list as `type(old)(items)`."""
        self._source = source
        self._make = make
        self._collate = collate
        self._samples = None if collate else make(source)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return list  # for a collate_fn that tests with isinstance

    @property
    def samples(self) -> list[Any]:
        if self._samples is None:
            self._samples = self._make(self._source)
        return self._samples

    def collate(self) -> Any:
        return self._collate(self._source)  # type: ignore[misc]

    def __getitem__(self, key: int | slice) -> Any:
        return _UNTOUCHED if self._samples is None and is_default_collate() else self.samples[key]

    def __len__(self) -> int:
        return len(self._source if self._samples is None else self._samples)  # type: ignore[arg-type]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.samples[key] = value

    def __delitem__(self, key: int | slice) -> None:
        del self.samples[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.samples)

    def __eq__(self, other: object) -> bool:
        return self.samples == other

    def __add__(self, other: Iterable[object]) -> list[Any]:
        return [*self, *other]

    def __radd__(self, other: Iterable[object]) -> list[Any]:
        return [*other, *self]

    def __mul__(self, times: int) -> list[Any]:
        return self.samples * times

    __rmul__ = __mul__

    def __reduce__(self) -> tuple[object, ...]:
        return list, (self.copy(),)

    def __repr__(self) -> str:
        return repr(self.samples)

    def insert(self, index: int, value: object) -> None:
        self.samples.insert(index, value)

    def sort(self, **options: Any) -> None:
        self.samples.sort(**options)

    def copy(self) -> list[Any]:
        return list(self.samples)


class LoneSamples(list[Any]):
    """Samples that are single values. `torch.stack` insists on a real list, so these are made at once."""

    def __init__(self, samples: Iterable[Any], batch: Batch | None = None) -> None:
        super().__init__(samples)
        self._batch = batch
        self._given = self.copy()
        # A kernel's tensors are views of the batch's array, so edits to their pixels reach it. Other edits
        # in place show in their geometry.
        self._geometry = (
            list(map(geometry, self)) if batch and isinstance(batch.fields[0], ImageField) else None
        )

    def __getitem__(self, key: Any) -> Any:
        return _UNTOUCHED if self._batch and is_default_collate() else super().__getitem__(key)

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return list, (self.copy(),)

    def collate(self) -> Any:
        batch = self._batch
        assert batch is not None
        if len(self) != len(self._given) or not all(map(operator.is_, self, self._given)):
            return Batch([self.copy()], batch.layout, batch.allocate).collate()
        is_intact = self._geometry is not None and self._geometry == list(map(geometry, self))
        return (batch if is_intact else replace(batch, fields=[self.copy()])).collate()


def for_collate_fn(batch: Batch) -> list[Any]:
    field = batch.fields[0]
    is_pil = (isinstance(field, ImageField) and field.container == PIL) or (
        isinstance(field, StoredField) and field.column.image_type == PIL
    )
    if batch.layout.kind is None and not is_pil:
        return LoneSamples(batch.samples(), batch)
    return Samples(batch, Batch.samples, Batch.collate)  # type: ignore[return-value]


def _collate_whole(samples: Samples[Any] | LoneSamples, *, collate_fn_map: object = None) -> Any:
    if is_the_collate_fn():
        return samples.collate()
    # Copied, as a collate_fn of the user's may edit the result, and then use the samples again.
    return tree_map_only(torch.Tensor, _copy, samples.collate())


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    if type(tensor) is not torch.Tensor or tensor.requires_grad or not tensor.is_cpu or not tensor.numel():
        return tensor  # it was stacked just now, so it shares no memory with the samples
    memory = new_tensor((tensor.numel(),), tensor, local_resources().allocate)
    strides = torch.empty_like(tensor, device="meta").stride()
    return memory.set_(memory.untyped_storage(), 0, tensor.shape, strides).copy_(tensor)


default_collate_fn_map[_Untouched] = _collate_whole
for _kind in (Samples, LoneSamples):
    register_pytree_node(_kind, lambda samples: (list(samples), None), lambda values, _: list(values))
