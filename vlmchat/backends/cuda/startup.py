"""What makes a worker's first answer come sooner. It runs before PyTorch is imported, which takes most of the time."""

import ctypes
import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

from vlmchat import paths


def use_cache(folder: Path) -> None:
    """Keep compiled kernels here, and PyTorch's bytecode too where it has none and cannot get any.

    That is so in many container images, and compiling it anew for each start takes over two seconds.
    """
    os.environ.setdefault("TRITON_CACHE_DIR", str(folder))
    if "torch" in sys.modules or sys.pycache_prefix or not (torch := find_spec("torch")) or not torch.cached:
        return
    bytecode = Path(torch.cached)
    if not bytecode.exists() and (sys.dont_write_bytecode or not paths.writable(bytecode.parent)):
        sys.pycache_prefix, sys.dont_write_bytecode = str(folder / "bytecode"), False


def open_card_ahead(device: str) -> None:
    """Start the driver and make the card's context on another core. PyTorch finds it there, or reports what failed."""
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # as nvidia-smi counts
    os.environ.setdefault("CUDA_MODULE_LOADING", "LAZY")

    def open_card() -> None:
        with suppress(OSError):
            driver, card = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
            if not (driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(card), int(device.partition(":")[2] or 0))):
                driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), card)

    if "torch" not in sys.modules:
        threading.Thread(target=open_card, name="cuda context", daemon=True).start()


@contextmanager
def importing() -> Iterator[None]:
    """Imports make many objects and no garbage, so the collector rests, and never looks at those objects later."""
    if "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def hash_triton_ahead() -> None:
    """Triton hashes its own 400 MB before its first launch. Another core can do that during the imports."""
    with suppress(ImportError):  # the function is not public, and only time is lost without it
        from triton.runtime.cache import triton_key

        threading.Thread(target=triton_key, name="triton key", daemon=True).start()
