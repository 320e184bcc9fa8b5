"""Patches of OpenCV's and torchvision's decoders, so that a file is decoded once and then read from the file cache."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from types import ModuleType
from typing import Any, TypeVar

import numpy as np

from fastimg.cache.file_cache import IS_SUPPORTED, Entry
from fastimg.cache.image_files import ImageFile
from fastimg.hooks.patching import Function, is_foreign, patch_function
from fastimg.system import this_run

_TORCHVISION_DECODERS = ("decode_image", "decode_jpeg", "decode_png", "decode_webp", "decode_gif")
T = TypeVar("T")


class _Scope(threading.local):
    is_cached = False
    """This thread is in the loader of a `fastimg.ImageFolder`, which uses the cache in any run."""
    is_lazy = False
    """This thread is on the batch path, and takes lazy images."""
    is_decoding = False
    """A decoder is running. Any other decoder that it calls must bypass the cache."""


scope = _Scope()


def uses_file_cache(is_marked: bool = False) -> bool:
    return (
        (this_run.is_accelerated or is_marked or scope.is_cached) and not scope.is_decoding and IS_SUPPORTED
    )


def uncached(decode: Callable[[], T]) -> T:
    before, scope.is_decoding = scope.is_decoding, True
    try:
        return decode()
    finally:
        scope.is_decoding = before


def _through_cache(
    file: ImageFile | None,
    decode: Callable[[], object],
    take_apart: Callable[[object], tuple[np.ndarray, list[Any]] | None],
    rebuild: Callable[[ImageFile, Entry], object],
) -> object:
    """`take_apart` returns a result's pixels and details, or None. Errors aren't cached: the decoder raises them."""
    try:
        entry = file and file.find()
    except OSError:
        file = entry = None
    if file and entry and (result := rebuild(file, entry)) is not None:
        file.count(is_hit=True)
        return result
    result = uncached(decode)
    if file and (parts := take_apart(result)) is not None and parts[0].size:
        with suppress(OSError):
            if file.cache.is_adding and file.is_unchanged():
                file.keep(parts[1], parts[0].data)
        file.count(is_hit=False)
    return result


def _array_apart(result: object) -> tuple[np.ndarray, list[Any]] | None:
    if type(result) is np.ndarray and result.flags.c_contiguous:
        return result, [result.shape, result.dtype.str]
    return None


def _array_of(file: ImageFile, entry: Entry) -> np.ndarray | None:
    return file.cache.array(entry, *entry.details)


def _in_memory(decoder: bytes, content: object) -> ImageFile | None:
    if isinstance(content, np.ndarray) and content.dtype == np.uint8 and content.flags.c_contiguous:
        return ImageFile(decoder, lambda: content.data)
    return None


def patch_opencv(cv2: ModuleType) -> None:
    for name, first, identify in (("imread", "filename", ImageFile.at), ("imdecode", "buf", _in_memory)):
        original = getattr(cv2, name, None)
        if original is not None and not hasattr(original, "__wrapped__") and not is_foreign(original):
            # OpenCV's environment variables enable codecs and limit sizes, and builds of one version differ in codecs.
            variables = sorted(item for item in os.environ.items() if item[0].startswith("OPENCV_IO"))
            build = f"{name} {cv2.__version__} {cv2.__file__} {variables}"
            function = wraps(original)(_opencv_decoder(original, first, identify, build))
            function.__module__ = "cv2"  # where pickle finds it
            setattr(cv2, name, function)


def _opencv_decoder(
    original: Function, first: str, identify: Callable[[bytes, object], ImageFile | None], build: str
) -> Function:
    is_file = first == "filename"

    def decode(*arguments: Any, **options: Any) -> object:
        source, *flags = arguments or (options.get(first),)
        flags += [value for name, value in options.items() if name != first or arguments]
        is_plain = options.keys() <= {first, "flags"} and list(map(type, flags)) in ([], [int])
        # Only some versions accept a `Path`, so the argument's type is part of the cache key.
        decoder = (
            f"{build} {flags} {type(source).__name__ if is_file else np.shape(source)[1:]} {list(options)}"
        )
        file = identify(os.fsencode(decoder), source) if is_plain and uses_file_cache() else None
        return _through_cache(file, partial(original, *arguments, **options), _array_apart, _array_of)

    return decode


def patch_torchvision(module: ModuleType) -> None:
    """`read_image` needs no patch, as it calls `decode_image`."""
    for name in _TORCHVISION_DECODERS:
        patch_function(getattr(module, name, None), partial(_torchvision_decoder, name))


def _torchvision_decoder(name: str, original: Function) -> Function:
    torch = sys.modules["torch"]

    def decode(*arguments: Any, **options: Any) -> object:
        if not (arguments and uses_file_cache()):
            return original(*arguments, **options)
        source, file = arguments[0], None
        decoder = f"{name} {sys.modules['torchvision'].__version__} {arguments[1:]} {options}".encode()
        if type(source) is not torch.Tensor:
            file = ImageFile.at(decoder, str(source)) if name == "decode_image" else None
        elif source.is_cpu and source.dtype is torch.uint8 and source.ndim == 1:
            file = _in_memory(decoder, source.numpy())
        return _through_cache(file, partial(original, *arguments, **options), tensor_apart, tensor_of)

    def bytes_of(tensor: Any) -> np.ndarray:
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage()).numpy()

    def tensor_apart(result: Any) -> tuple[np.ndarray, list[Any]] | None:
        if (
            type(result) is torch.Tensor
            and result.is_cpu
            and result.untyped_storage().nbytes() == result.nbytes
        ):
            return bytes_of(result), [result.shape, result.stride(), str(result.dtype).removeprefix("torch.")]
        return None

    def tensor_of(file: ImageFile, entry: Entry) -> object:
        shape, strides, dtype = entry.details
        tensor = torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device="cpu")
        return tensor if file.cache.read_into(entry, bytes_of(tensor)) else None

    return decode
