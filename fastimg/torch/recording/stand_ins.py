"""A PIL image and a tensor whose pixels have yet to be made. Each turns into the real thing when it is touched."""

import threading
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any, SupportsIndex

import torch
from PIL import Image
from torch.utils._pytree import tree_map_only

from fastimg.torch.callers import user_call
from fastimg.torch.images import PIL, TENSOR
from fastimg.torch.translating import pillow_calls
from fastimg.torch.recording.pending import PendingImage

_CPU = torch.device("cpu")
_BLANK = {name: value for name, value in vars(Image.Image()).items() if name not in ("_im", "_size")}
_set_attributes = vars(Image.Image)["__dict__"].__set__  # past the stand-in's own `__setattr__`
_make_tensor = torch.Tensor._make_wrapper_subclass
_lock = threading.RLock()  # user code may hand one stand-in to several threads


def _noting(name: str) -> Callable[..., Any]:
    """A method that notes a call to Pillow's method of that name, or else runs it."""
    note = getattr(pillow_calls, name)

    def method(self: "LazyImage", *arguments: object, **options: object) -> Any:
        return through(self, note, *arguments, **options) or getattr(make_real(self), name)(
            *arguments, **options
        )

    return method


class LazyImage(Image.Image):
    pending: PendingImage
    crop, filter, resize, rotate, transform, transpose = map(  # type: ignore[assignment]
        _noting, ("crop", "filter", "resize", "rotate", "transform", "transpose")
    )
    _convert = _noting("convert")

    def __getattr__(self, name: str) -> Any:
        if name == "_size" and (pending := vars(self).get("pending")):
            return vars(self).setdefault(name, pending.size()[::-1])
        if name in ("_im", "_size"):  # every use of the pixels comes here
            return vars(make_real(self))[name]
        raise AttributeError(f"'Image' object has no attribute {name!r}")

    def __setattr__(self, name: str, value: object) -> None:
        object.__setattr__(make_real(self), name, value)

    def __eq__(self, other: object) -> bool:
        return make_real(self) == (make_real(other) if isinstance(other, LazyImage) else other)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return make_real(self).__reduce_ex__(protocol)

    def copy(self) -> Image.Image:
        return stand_in(pending) if (pending := pending_of(self)) else make_real(self).copy()

    def convert(self, mode: str | None = None, *rest: object, **options: object) -> Image.Image:
        return (
            self.copy()
            if mode == self.mode and not rest and not options
            else self._convert(mode, *rest, **options)
        )


class LazyTensor(torch.Tensor):
    pending: PendingImage

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        make_all_real((args, kwargs))
        return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        """For the few functions that skip the hook above, such as `torch.tensor`."""
        args, kwargs = tree_map_only(LazyTensor, lambda lazy: _made(lazy.pending), (args, kwargs or {}))
        return func(*args, **kwargs)

    def as_subclass(self, cls: type) -> Any:
        return make_real(self).as_subclass(cls)

    def __deepcopy__(self, memo: dict[int, object]) -> Any:
        return make_real(self).__deepcopy__(memo)


StandIn = LazyImage | LazyTensor


def stand_in(pending: PendingImage) -> Any:
    lazy: StandIn
    path = pending.path
    if path.container == PIL:
        lazy = object.__new__(LazyImage)
        _set_attributes(lazy, {**_BLANK, "info": {}, "_mode": path.mode, "pending": pending})
    else:
        kind = LazyTensor if path.container == TENSOR else _lazy_tv_image()
        lazy = _make_tensor(kind, (0,), dtype=path.dtype, device=_CPU)
        lazy.pending = pending
    pending.recording.stand_ins.append(weakref.ref(lazy))
    return lazy


def pending_of(value: object) -> PendingImage | None:
    """None unless it is a stand-in whose next call can be noted."""
    if type(value) is LazyImage:
        return None if value.info else value.__dict__.get("pending")
    return value.__dict__.get("pending") if isinstance(value, LazyTensor) else None


def through(
    image: object, note: Callable[..., pillow_calls.Note], *arguments: object, **options: object
) -> Any:
    """The stand-in for a call to Pillow, or None if that has to be run."""
    if type(image) is not LazyImage or (pending := pending_of(image)) is None:
        return None
    try:
        noted = note(image, *arguments, **options)
    except (TypeError, ValueError):  # rare arguments, or wrong ones that Pillow will name
        return None
    if noted is None or (path := pending.path.through(noted[0])) is None:
        return None
    return stand_in(PendingImage(pending.recording, pending.place, path, (*pending.given, noted[1])))


def make_real(lazy: Any) -> Any:
    """The same object, with its pixels."""
    if isinstance(lazy, StandIn):
        with _lock:
            if isinstance(lazy, StandIn):
                become(lazy, _made(lazy.pending))
    return lazy


def make_all_real(value: object) -> None:
    """Within lists and tuples of any class, as torch looks into those."""
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            make_all_real(item)
    else:
        make_real(value)


def become(lazy: StandIn, real: Any) -> None:
    """Gives `lazy` the content and the class of `real`, which is of no use afterwards."""
    if isinstance(lazy, LazyImage):
        vars(lazy).update(_im=real.im, _size=real.size)
    else:
        torch._C._swap_tensor_impl(lazy, real)
    object.__setattr__(lazy, "__class__", type(real))
    del vars(lazy)["pending"]


def _made(pending: PendingImage) -> Any:
    if pending.recording.stops is not None:
        pending.recording.stops.append(user_call())
    return pending.made()


@cache
def _lazy_tv_image() -> type[LazyTensor]:
    from torchvision import tv_tensors

    return type("LazyTvImage", (LazyTensor, tv_tensors.Image), {})
