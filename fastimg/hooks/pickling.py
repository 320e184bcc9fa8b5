"""In a `DataLoader` worker: makes batches in shared memory, and sends tensors to the main process by handle.

torch would copy each tensor into fresh pages of /dev/shm, and pass a file descriptor over a new socket.
"""

import os
import sys
from collections import deque
from collections.abc import Callable
from functools import cache, partial
from multiprocessing.reduction import ForkingPickler

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_tensor
from torch.utils.data import get_worker_info

from fastimg.augment.program import Resources
from fastimg.hooks.patching import passes
from fastimg.loading.memory import Buffers, Handle, Sender, can_share, receive
from fastimg.system.threads import allowed_threads

Reduced = tuple[Callable[..., object], tuple[object, ...]]
_MAX_INLINE_BYTES = 1 << 15  # up to this, the bytes themselves go through the queue more quickly

buffers = Buffers()
_in_main_process = Resources(buffers.allocate, allowed_threads)
_senders: list[Sender] = []
_outbox: deque[Callable[[], None]] = deque(maxlen=1024)


def local_resources() -> Resources:
    """For a batch that is made on the calling thread."""
    worker = get_worker_info()
    return _in_main_process if worker is None else _in_worker(worker.num_workers)


def call_in_parent(callback: Callable[[], None]) -> None:
    """In a worker: sends `callback` with the next tensor. The process that receives the tensor calls it."""
    _outbox.append(callback)


@cache
def _in_worker(workers: int) -> Resources:
    threads = partial(allowed_threads, workers)
    if not (can_share() and passes(_tensors_are_rebuilt)):
        ForkingPickler.register(torch.Tensor, partial(_with_callbacks, reduce_tensor))
        return Resources(buffers.allocate, threads)
    _senders.append(sender := Sender())
    ForkingPickler.register(torch.Tensor, partial(_with_callbacks, partial(_reduce, sender)))
    tv_tensors = sys.modules.get("torchvision.tv_tensors")
    for name in ("Image", "Mask", "BoundingBoxes", "KeyPoints") if tv_tensors else ():
        ForkingPickler.register(getattr(tv_tensors, name), _reduce_subclass)
    return Resources(
        lambda size: sender.allocate(size) if size > _MAX_INLINE_BYTES else np.empty(size, np.uint8), threads
    )


def _after_fork_in_child() -> None:
    """A worker's own child must neither fill the worker's slots nor keep them alive."""
    if _in_worker.cache_info().currsize:
        ForkingPickler.register(torch.Tensor, reduce_tensor)
    _in_worker.cache_clear()
    _outbox.clear()
    while _senders:
        _senders.pop().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)


def _tensors_are_rebuilt() -> bool:
    return _rebuild(bytes(range(6)), "uint8", 1, (2,), (3,)).tolist() == [1, 4]


def _with_callbacks(reduce: Callable[[torch.Tensor], Reduced], tensor: torch.Tensor) -> Reduced:
    if not _outbox:
        return reduce(tensor)
    return _deliver, ([_outbox.popleft() for _ in range(len(_outbox))], *reduce(tensor))


def _deliver(
    callbacks: list[Callable[[], None]], rebuild: Callable[..., object], arguments: tuple[object, ...]
) -> object:
    for callback in callbacks:
        callback()
    return rebuild(*arguments)


def _reduce(sender: Sender, tensor: torch.Tensor) -> Reduced:
    is_plain = tensor.is_cpu and tensor.layout is torch.strided and not tensor.requires_grad
    if not is_plain or tensor.is_nested or tensor.is_quantized or not tensor.numel() or tensor.is_shared():
        return reduce_tensor(tensor)
    tensor = tensor.resolve_conj().resolve_neg()
    storage = tensor.untyped_storage()
    size = storage.nbytes()
    content: Handle | bytes | None = sender.handle(storage.data_ptr(), size)
    if content is None:  # labels, or what user code or a collate_fn has made
        # A small view of a large storage is left to torch, which moves that storage only once.
        if size > max(2 * tensor.nbytes, _MAX_INLINE_BYTES):
            return reduce_tensor(tensor)
        values = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
        if size <= _MAX_INLINE_BYTES:
            content = values.tobytes()
        else:
            copy = sender.allocate(size)
            copy[:] = values
            content = sender.handle(copy.ctypes.data, size)
    dtype = str(tensor.dtype).removeprefix("torch.")
    return _rebuild, (content, dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride())


def _reduce_subclass(tensor: torch.Tensor) -> tuple[Callable[..., torch.Tensor], tuple[object, ...]]:
    """Sends it as a plain tensor, by handle. A subclass's own pickling would send its storage through /dev/shm."""
    plain = tensor.as_subclass(torch.Tensor).detach().requires_grad_(tensor.requires_grad)
    return _rebuild_subclass, (plain, type(tensor), vars(tensor))


def _rebuild_subclass(
    plain: torch.Tensor, kind: type[torch.Tensor], attributes: dict[str, object]
) -> torch.Tensor:
    tensor = plain.as_subclass(kind)
    vars(tensor).update(attributes)
    return tensor


def _rebuild(
    content: Handle | bytes,
    dtype: str,
    offset: int,
    shape: tuple[int, ...],
    stride: tuple[int, ...],
) -> torch.Tensor:
    memory = np.frombuffer(content, np.uint8).copy() if isinstance(content, bytes) else receive(content)
    storage = torch.from_numpy(memory).untyped_storage()
    # Keeps the memory alive for any `.numpy()` view, even if torch moves the storage to send it to another process.
    storage.fastimg_memory = memory  # type: ignore[attr-defined]
    return torch.empty(0, dtype=getattr(torch, dtype), device="cpu").set_(storage, offset, shape, stride)
