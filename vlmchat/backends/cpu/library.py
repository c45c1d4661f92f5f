"""Loads the variant of the kernels that suits this processor."""

import ctypes
import os
import subprocess
import weakref
from functools import cache
from importlib.util import find_spec

from vlmchat.backends.cpu import compiler
from vlmchat.errors import InputError, VlmchatError

VARIANT_VARIABLE = "VLMCHAT_CPU_KERNELS"


def problem() -> str | None:
    """Why there are no kernels here, with the remedy."""
    if compiler.HOST not in compiler.PLATFORMS:
        return f"It has no kernels for {compiler.HOST}."
    if not compiler.library_path(compiler.DETECT).exists() and not find_spec("ziglang"):
        return "Its kernels are missing, or older than their sources. Install vlmchat again."
    return None


def _open(name: str) -> ctypes.CDLL:
    """In a checkout whose C has changed, it is compiled first."""
    try:
        return ctypes.CDLL(str(compiler.build(name)))
    except (OSError, subprocess.CalledProcessError) as error:
        raise VlmchatError(
            f"The CPU kernels cannot be loaded: {error}", "Install vlmchat again, or use --backend onnx."
        ) from error


@cache
def variants() -> list[str]:
    """Those that this processor can run, the fastest first."""
    can_run = _open(compiler.DETECT).can_run
    can_run.restype = ctypes.c_bool
    return [name for name in compiler.PLATFORMS[compiler.HOST].variants if can_run(name.encode())]


def chosen_variant() -> str:
    name = os.environ.get(VARIANT_VARIABLE) or variants()[0]
    if name not in variants():
        raise InputError(
            f"{VARIANT_VARIABLE} is {name!r}, which this processor cannot run.", f"Use {', '.join(variants())}."
        )
    return name


@cache
def load(variant: str) -> ctypes.CDLL:
    return declared(_open(variant))


def declared(library: ctypes.CDLL) -> ctypes.CDLL:
    """With the types of the functions that Python calls."""
    address, integer = ctypes.c_void_p, ctypes.c_int
    library.pool_open.argtypes, library.pool_open.restype = [integer], address
    library.pool_close.argtypes = [address]
    library.run_step.argtypes = [address, address, integer, address]
    library.quantize_weights.argtypes = [address, ctypes.c_int64, integer, address, address]
    library.rotate_weights.argtypes = [address, integer, integer, address, address]
    return library


class Pool:
    """The kernels' threads, of which the caller is one. They sleep between answers, and end with this object."""

    def __init__(self, library: ctypes.CDLL, threads: int) -> None:
        self.library = library
        self.address: int = library.pool_open(threads)
        if not self.address:
            raise MemoryError
        weakref.finalize(self, library.pool_close, self.address).atexit = False  # a step may still be running then
