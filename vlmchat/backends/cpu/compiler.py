"""Compiles the kernels with Zig's C compiler: one shared library for each variant, and one that tells which can run.

The wheel's build hook runs this file alone, so it imports nothing but the standard library.
"""

import hashlib
import platform
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

SOURCES = Path(__file__).parent / "kernels"
BUILT = Path(__file__).parent / "built"
DETECT = "detect"
FLAGS = (
    *("-std=gnu11", "-O2", "-g0", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-fwrapv", "-Wall", "-Wno-psabi"),
)


@dataclass(frozen=True)
class Platform:
    triple: str
    wheel_tag: str
    variants: dict[str, str]
    """Zig's name for each one's processor, the fastest first."""


_X86 = {
    "amx": "x86_64_v4+avx512vnni+amx_int8-prefer_256_bit",
    "avx512vnni": "x86_64_v4+avx512vnni-prefer_256_bit",
    "avx512": "x86_64_v4-prefer_256_bit",
    "avxvnni": "x86_64_v3+avxvnni",
    "avx2": "x86_64_v3",
    "plain": "baseline",
}
_ARM = {"neon": "baseline+dotprod", "plain": "baseline"}
PLATFORMS = {
    "linux-x86_64": Platform("x86_64-linux-gnu.2.17", "manylinux_2_17_x86_64", _X86),
    "linux-aarch64": Platform("aarch64-linux-gnu.2.17", "manylinux_2_17_aarch64", _ARM),
    "darwin-x86_64": Platform("x86_64-macos.13.0", "macosx_13_0_x86_64", _X86),
    "darwin-arm64": Platform("aarch64-macos.13.0", "macosx_13_0_arm64", _ARM),
}
HOST = f"{sys.platform}-{platform.machine()}"


def sources(name: str) -> list[Path]:
    return [path for path in sorted(SOURCES.glob("*.c")) if (path.stem == DETECT) == (name == DETECT)]


@cache
def _digest() -> str:
    files = [*sorted(SOURCES.glob("*.[ch]")), Path(__file__)]
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12]


def library_path(name: str, target: str = HOST) -> Path:
    """It holds a hash of the sources, so a library is never stale."""
    return BUILT / f"{name}-{target}-{_digest()}.so"


def build(name: str, target: str = HOST) -> Path:
    """The library of a variant, or `DETECT`. It is compiled unless it is there."""
    path, chosen = library_path(name, target), PLATFORMS[target]
    if path.exists():
        return path
    BUILT.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=BUILT) as aside:
        fresh, processor = Path(aside, path.name), chosen.variants.get(name, "baseline")
        command = [sys.executable, "-m", "ziglang", "cc", "-target", chosen.triple, f"-mcpu={processor}", *FLAGS]
        # With F16C nothing is needed of Zig's runtime library, which takes longer to compile than the kernels.
        command += ["-rtlib=none"] * processor.startswith("x86_64_v")
        subprocess.run([*command, *sources(name), "-lm", "-o", fresh], check=True, stdin=subprocess.DEVNULL, stdout=2)
        fresh.replace(path)
    for stale in set(BUILT.glob(f"{name}-{target}-*.so")) - {path}:
        stale.unlink(missing_ok=True)
    return path
