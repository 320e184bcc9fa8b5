"""A PIL image and a tensor whose pixels have yet to be made. Each turns into the real thing when it is touched."""

import struct
import threading
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any, cast

import torch
from PIL import Image, ImageFilter
from torch.utils._pytree import tree_map_only

from fastimg import augment
from fastimg.augment.builder import Step
from fastimg.augment.distribution import Distribution
from fastimg.torch.frames import user_call
from fastimg.torch.images import PIL, TENSOR
from fastimg.torch.recording.pending import Pending

_CPU = torch.device("cpu")
_BLANK = {name: value for name, value in vars(Image.Image()).items() if name not in ("_im", "_size")}
_lock = threading.RLock()  # user code may hand one stand-in to several threads


class LazyImage(Image.Image):
    pending: Pending

    def __getattr__(self, name: str) -> Any:
        if name == "_size" and (pending := vars(self).get("pending")):
            return vars(self).setdefault(name, pending.size()[::-1])
        if name in ("_im", "_size"):  # every use of the pixels comes here
            return vars(make_real(self))[name]
        raise AttributeError(f"'Image' object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(make_real(self), name, value)

    def __eq__(self, other: object) -> bool:
        return make_real(self) == (make_real(other) if isinstance(other, LazyImage) else other)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return make_real(self).__reduce_ex__(protocol)

    def copy(self) -> Image.Image:
        return stand_in(pending) if (pending := pending_of(self)) else make_real(self).copy()

    def convert(self, mode: str | None = None, *rest: Any, **options: Any) -> Image.Image:
        if not rest and not options and mode in ("L", "RGB"):
            if mode == self.mode:
                return self.copy()
            if converted := through(self, _grey(len(mode))):
                return converted
        return make_real(self).convert(mode, *rest, **options)

    def filter(self, filter: Any) -> Image.Image:
        from fastimg.augment.ops.box_blur import MAX_RADIUS, BoxBlurs

        radius = filter.radius if type(filter) is ImageFilter.GaussianBlur else None
        is_plain = isinstance(radius, int | float) and 0 <= radius <= MAX_RADIUS
        blurred = through(self, adjusting(BoxBlurs), cast(float, radius)) if is_plain else None
        return blurred or make_real(self).filter(filter)


class LazyTensor(torch.Tensor):
    pending: Pending

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        make_all_real((args, kwargs))
        return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """For the few functions that skip the hook above, such as `torch.tensor`."""
        args, kwargs = tree_map_only(LazyTensor, lambda lazy: _made(lazy.pending), (args, kwargs or {}))
        return func(*args, **kwargs)

    def as_subclass(self, cls: type) -> Any:
        return make_real(self).as_subclass(cls)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return make_real(self).__deepcopy__(memo)


StandIn = LazyImage | LazyTensor


def stand_in(pending: Pending) -> Any:
    lazy: StandIn
    builder = pending.path.translator.builder
    if pending.path.container == PIL:
        lazy = object.__new__(LazyImage)
        vars(lazy).update(_BLANK, info={}, _mode="L" if builder.channels == 1 else "RGB")
    else:
        kind = LazyTensor if pending.path.container == TENSOR else _lazy_tv_image()
        lazy = torch.Tensor._make_wrapper_subclass(
            kind, (0,), dtype=getattr(torch, builder.dtype), device=_CPU
        )
    vars(lazy)["pending"] = pending
    pending.session.stand_ins.append(weakref.ref(lazy))
    return lazy


def pending_of(value: object) -> Pending | None:
    """None unless it is a stand-in whose next call can be noted."""
    if not isinstance(value, StandIn) or (isinstance(value, LazyImage) and value.info):
        return None
    return vars(value).get("pending")


def through(image: object, step: Step, amount: float | None = None) -> Image.Image | None:
    """The stand-in for a call to Pillow that `step` stands for, if `image` is one."""
    if not isinstance(image, LazyImage) or (pending := pending_of(image)) is None:
        return None
    bits = None if amount is None else struct.unpack("q", struct.pack("d", amount))[0]
    return stand_in(pending.then(pending.path.through(step), bits))


def make_real(lazy: Any) -> Any:
    """The same object, with its pixels."""
    if isinstance(lazy, StandIn):
        with _lock:
            if isinstance(lazy, StandIn):
                become(lazy, _made(lazy.pending))
    return lazy


def make_all_real(value: Any) -> None:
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


def _made(pending: Pending) -> Any:
    if pending.session.is_explaining:
        pending.session.stops.append(user_call())
    return pending.made()


@cache
def _lazy_tv_image() -> type[LazyTensor]:
    from torchvision import tv_tensors

    return type("LazyTvImage", (LazyTensor, tv_tensors.Image), {})


@cache
def adjusting(op: type) -> Step:
    from fastimg.augment.ops.adjustment import Adjust

    return Adjust(op, Distribution.given())


@cache
def _grey(channels: int) -> Step:
    return augment.Grayscale(channels)
