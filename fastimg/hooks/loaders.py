"""Patches of torch's `DataLoader`: where an epoch starts, where a batch is fetched, and where tensors are stacked."""

import copy
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, Dataset, _utils, dataloader

from fastimg.hooks.patching import Function, passes, patch_method

Stack = Callable[[Sequence[torch.Tensor]], torch.Tensor | None]
"""Does what `torch.stack` does, or returns None to leave the call to torch."""
Wrapper = Callable[[Any, Function], object]
"""Replaces a method that has no arguments. It receives the object and the original method."""


def patch_loader(
    start_epoch: Callable[[Dataset[object], int, bool], None],
    fetch_batch: Callable[[Dataset[object], Sequence[Any], Function], object],
    fetch_otherwise: Callable[[Dataset[object], Callable[[], object]], object],
) -> None:
    """`start_epoch` gets the dataset, the number of workers and whether they persist, before those start.

    `fetch_batch` gets the dataset, the indices and the `collate_fn`. For a loader without batches of indices,
    `fetch_otherwise` gets the dataset, and torch's own way to fetch.
    """

    def starting(original: Function) -> Function:
        def __init__(self: object, loader: DataLoader[object], *rest: object, **options: object) -> None:
            start_epoch(loader.dataset, loader.num_workers, loader.persistent_workers)
            original(self, loader, *rest, **options)

        return __init__

    def fetching(is_indexed: bool, original: Function) -> Function:
        def fetch(self: Any, possibly_batched_index: Sequence[object]) -> object:
            if is_indexed and self.auto_collation:
                return fetch_batch(self.dataset, possibly_batched_index, self.collate_fn)
            return fetch_otherwise(self.dataset, partial(original, self, possibly_batched_index))

        return fetch

    if passes(fetches_as_expected):
        patch_method(dataloader._BaseDataLoaderIter, "__init__", starting)
        patch_method(_utils.fetch._MapDatasetFetcher, "fetch", partial(fetching, True))
        patch_method(_utils.fetch._IterableDatasetFetcher, "fetch", partial(fetching, False))


def patch_loops(start: Wrapper, step: Wrapper) -> None:
    """Wraps `iter(loader)` in `start`, and `next(iterator)` in `step`."""

    def through(wrapper: Wrapper, original: Function) -> Function:
        return lambda self: wrapper(self, original)

    patch_method(DataLoader, "__iter__", partial(through, start))
    patch_method(dataloader._BaseDataLoaderIter, "__next__", partial(through, step))


def with_one_forked_worker(loader: DataLoader[object]) -> DataLoader[object]:
    """A copy that makes batches as the loader's first worker would, or as the loader itself does if it has none."""
    other = copy.copy(loader)
    vars(other).update(_iterator=None, persistent_workers=False, pin_memory=False)
    other.num_workers = min(loader.num_workers, 1)
    other.multiprocessing_context = "fork" if loader.num_workers else None
    return other


def fetches_as_expected() -> bool:
    """Whether torch's fetcher does no more than `fetch_batch` does for a dataset that isn't fastimg's."""

    class Batched(list[int]):
        def __getitems__(self, indices: list[int]) -> list[int]:
            return indices

    plain, batched = (
        _utils.fetch._MapDatasetFetcher(kind([7, 8]), True, repr, False) for kind in (list, Batched)
    )
    has_names = (plain.dataset, plain.auto_collation, plain.collate_fn) == ([7, 8], True, repr)
    has_classes = hasattr(dataloader, "_BaseDataLoaderIter") and hasattr(
        _utils.fetch, "_IterableDatasetFetcher"
    )
    return has_names and has_classes and (plain.fetch([1, 0]), batched.fetch([1])) == ("[8, 7]", "[1]")


def patch_collation(stack: Stack, to_tensor: Callable[[Image.Image], torch.Tensor]) -> None:
    """Uses torch's documented `default_collate_fn_map`. It also lets `default_collate` stack PIL images."""
    functions = _utils.collate.default_collate_fn_map
    original = functions[torch.Tensor]

    def collate_tensors(tensors: Sequence[torch.Tensor], *, collate_fn_map: object = None) -> object:
        stacked = stack(tensors)
        return original(tensors, collate_fn_map=collate_fn_map) if stacked is None else stacked

    def collate_images(images: Sequence[Image.Image], *, collate_fn_map: object = None) -> object:
        tensors = [to_tensor(image) if isinstance(image, Image.Image) else image for image in images]
        return torch.utils.data.default_collate(tensors)

    if original is getattr(_utils.collate, "collate_tensor_fn", None):  # and not a script's own
        functions[torch.Tensor] = collate_tensors
    functions.setdefault(Image.Image, collate_images)


class Stacking(TorchFunctionMode):
    """A context in which this thread's plain calls of `torch.stack` go to `stack`."""

    def __init__(self, stack: Stack) -> None:
        super().__init__()
        self._stack = stack

    def __torch_function__(
        self, func: Function, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        is_plain = (
            func is torch.stack and args and args[1:] in ((), (0,)) and kwargs in (None, {}, {"dim": 0})
        )
        stacked = self._stack(args[0]) if is_plain else None
        return func(*args, **(kwargs or {})) if stacked is None else stacked


def keeps_tv_types() -> bool:
    """Whether `tv_tensors.set_return_type` has made operations on a `tv_tensor`, such as stacking, return one."""
    module = sys.modules.get("torchvision.tv_tensors._torch_function_helpers")
    return getattr(module, "_TORCHFUNCTION_SUBCLASS", False)


without_subclasses = torch._C.DisableTorchFunctionSubclass
"""A context in which a `tv_tensor` acts as a plain tensor, which makes its methods ten times as fast."""
