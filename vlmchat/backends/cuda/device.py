"""CUDA plumbing: choosing the card, copies that do not block, mapped host memory, CUDA graphs, and free memory."""

import ctypes
import gc
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from vlmchat.errors import VlmchatError
from vlmchat.text import human_size

_PORTABLE_AND_MAPPED = 3


def use_card(name: str) -> torch.device:
    """Make it the current device."""
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # as nvidia-smi counts
    try:
        torch.cuda.set_device(device := torch.device("cuda", torch.device(name).index or 0))
        _side_stream(device)  # the first stream takes memory for PyTorch's whole pool, which a budget must not count on
    except RuntimeError as error:
        raise VlmchatError(
            f"PyTorch {torch.__version__} cannot use {name}: {str(error).splitlines()[0].rstrip('.')}.",
            "Close any programs that fill the GPU, update the driver, or install a PyTorch that is made for it.",
        ) from error
    return device


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Through pinned memory, so that the host does not wait for the work that is already queued."""
    staged = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), pin_memory=device.type == "cuda")
    staged.numpy()[...] = array
    return staged.to(device, non_blocking=True)


class _Mapped:
    """A copy of a tensor in page-locked memory. PyTorch's own rounds each size up to a power of two, and keeps it."""

    def __init__(self, tensor: Tensor) -> None:
        driver, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        if driver.cuMemHostAlloc(ctypes.byref(address), ctypes.c_size_t(tensor.nbytes), _PORTABLE_AND_MAPPED):
            raise torch.OutOfMemoryError("the host has too little memory to lock")
        weakref.finalize(self, driver.cuMemFreeHost, address).atexit = False
        ctypes.memmove(address, tensor.data_ptr(), tensor.nbytes)
        self.__cuda_array_interface__ = {
            "shape": (tensor.nbytes,),
            "typestr": "|u1",
            "data": (address.value, False),
            "version": 2,
        }


def in_host_memory(tensor: Tensor, device: torch.device) -> Tensor:
    """A tensor of the device whose bytes stay on the host. Kernels read them over the bus."""
    if device.type != "cuda":
        return tensor
    return torch.as_tensor(_Mapped(tensor.contiguous()), device=device).view(tensor.dtype).view(tensor.shape)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


class Fence:
    """A point in the device's queue of work."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._event = torch.cuda.Event() if device.type == "cuda" else None

    def record(self) -> "Fence":
        """Move it to the queue's present end."""
        if self._event is not None:
            self._event.record()
        return self

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    @contextmanager
    def passed(self) -> Iterator[None]:
        """Wait for it. Work inside the block does not queue behind what came after it, and must end in a fetch."""
        self.wait()
        with nullcontext() if self._event is None else torch.cuda.stream(_side_stream(self._device)):
            yield


class Graph:
    """Runs the same work on tensors that stay where they are. On a GPU it captures the first run, and replays that."""

    def __init__(self, device: torch.device, memory_pool: Any = None) -> None:
        """Graphs that leave nothing in their own memory may share a pool."""
        self._device = device
        self._memory_pool = memory_pool
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, work: Callable[[], object]) -> None:
        if self._graph:
            self._graph.replay()
            return
        work()
        if self._device.type == "cuda":
            graph = torch.cuda.CUDAGraph()
            with ExitStack() as stack:
                if gc.isenabled():  # collecting an old graph would break the capture
                    gc.disable()
                    stack.callback(gc.enable)
                stack.enter_context(torch.cuda.stream(_side_stream(self._device)))
                graph.capture_begin(self._memory_pool, capture_error_mode="thread_local")
                stack.callback(graph.capture_end)
                work()
            self._graph = graph


def free_bytes(device: torch.device) -> int:
    """What this process could still allocate. A CPU, which only tests use, has no limit."""
    if device.type != "cuda":
        return 1 << 62
    return int(
        torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    )


def out_of_memory(device: torch.device, task: str, hint: str) -> VlmchatError:
    free, total = torch.cuda.mem_get_info(device)
    room = free + torch.cuda.memory_reserved(device)
    return VlmchatError(
        f"The GPU has too little memory {task}: vlmchat can have {human_size(room)} of its {human_size(total)}.", hint
    )
