"""Which cards and machines can run the Triton kernels. It imports no runtime."""

import os
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path

AMPERE = (8, 0)
HOPPER = (9, 0)
OLDEST = (7, 0)
DATA_CENTRE = (9, 10)
"""The major versions of the cards whose tensor cores are faster than weights can be dequantized for them."""


def without_kernels(capability: tuple[int, int]) -> str | None:
    """Why a card runs on plain PyTorch, which is several times slower, and the remedy. `None` when Triton serves it."""
    if capability < AMPERE:
        return "The fast kernels need an Ampere card (RTX 30 series) or newer."
    if not find_spec("triton"):
        return "The fast kernels need Triton. Install it with `pip install triton`."
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "The fast kernels need a C compiler. Install gcc, or name a compiler in CC."
    if not Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists():
        return "The fast kernels need Python's C headers. Install python3-dev (or python3-devel)."
    return None
