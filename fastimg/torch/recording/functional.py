"""torchvision's functional forms that convert or normalise. The others end in calls to Pillow."""

import sys
from collections.abc import Callable, Iterator
from functools import lru_cache, partial, wraps
from typing import Any

import torch

from fastimg.torch.translating import pillow_calls
from fastimg.torch.recording.noting import noted
from fastimg.torch.recording.stand_ins import LazyImage, LazyTensor, make_real, pending_of, through
from fastimg.torch.steps import V1, V2, Transform

Function = Callable[..., Any]

# Each function, with the transform class that takes the same arguments.
_V1_FORMS = {
    "to_tensor": "ToTensor",
    "pil_to_tensor": "PILToTensor",
    "normalize": "Normalize",
    "convert_image_dtype": "ConvertImageDtype",
}
_V2_FORMS = {"to_image": "ToImage", "pil_to_tensor": "PILToTensor"}
_V2_DISPATCHED = {"normalize": "Normalize", "to_dtype": "ToDtype"}


def patches() -> Iterator[tuple[object, str, Callable[[Function], Function]]]:
    for library, forms in ((V1, _V1_FORMS), (V2, _V2_FORMS)):
        if module := sys.modules.get(f"{library}.functional"):
            yield from (
                (module, name, partial(_noting_as_step, library, step)) for name, step in forms.items()
            )
            if library == V1:
                yield module, "adjust_hue", partial(noting_as_pillow, "adjust_hue")


def register_kernels() -> None:
    """v2 finds a kernel by the function's identity and the input's class, so those functions can't be patched."""
    module = sys.modules.get(f"{V2}.functional")
    if module is None or not (registry := getattr(module._utils, "_KERNEL_REGISTRY", None)):
        return
    for name, step in _V2_DISPATCHED.items():
        function = getattr(module, name)
        registry[function][LazyTensor] = _noting_as_step(V2, step, partial(_on_real, function))
    registry[module.adjust_hue][LazyImage] = noting_as_pillow(
        "adjust_hue", partial(_on_real, module.adjust_hue)
    )


def _on_real(function: Function, image: object, *arguments: object, **options: object) -> object:
    return function(make_real(image), *arguments, **options)


def noting_as_pillow(name: str, original: Function) -> Function:
    note = getattr(pillow_calls, name)

    @wraps(original)
    def function(*arguments: object, **options: object) -> object:
        after = through(arguments[0], note, *arguments[1:], **options) if arguments else None
        return after or original(*arguments, **options)

    return function


def _noting_as_step(library: str, name: str, original: Function) -> Function:
    @wraps(original)
    def function(*arguments: object, **options: object) -> object:
        if arguments and (pending := pending_of(arguments[0])):
            try:
                named = {key: _frozen(value) for key, value in options.items()}
                step = _step(library, name, *map(_frozen, arguments[1:]), **named)
            except (TypeError, ValueError):  # the real function accepts or refuses such arguments
                return original(*arguments, **options)
            image, length, _ = noted((step,), arguments[0], pending, True)
            if length:
                return image
        return original(*arguments, **options)

    return function


def _frozen(value: object) -> object:
    """The value as a key for the cache of steps."""
    if isinstance(value, torch.Tensor):
        raise TypeError("a tensor may change without becoming another key")
    return tuple(value) if isinstance(value, list) else value


@lru_cache(64)
def _step(library: str, name: str, *arguments: object, **options: object) -> Transform:
    return getattr(sys.modules[library], name)(*arguments, **options)
