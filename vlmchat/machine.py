"""What this machine has, found out without any ML runtime."""

import math
import os
import platform
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path

_ROOT = Path("/")
_FRESH_S = 3


@dataclass(frozen=True)
class Gpu:
    """An NVIDIA card."""

    index: int
    """As in `cuda:1`."""
    name: str
    total_bytes: int
    free_bytes: int
    capability: tuple[int, int]
    """(0, 0) when the driver is too old to tell."""
    driver: str
    uuid: str = ""


def _read(path: str | Path) -> str:
    try:
        return (_ROOT / path).read_text(errors="replace").strip()
    except OSError:
        return ""


def _output(*command: str) -> str:
    try:
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=15, check=True
        ).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return ""


@lru_cache(1)
def _listing(period: int) -> str:
    """nvidia-smi can take a second, and a start asks about the cards ten times."""
    query = "--query-gpu=uuid,driver_version,memory.total,memory.free,name"
    form = "--format=csv,noheader,nounits"
    return _output("nvidia-smi", query + ",compute_cap", form) or _output("nvidia-smi", query, form)


def gpus() -> list[Gpu]:
    """The cards that `CUDA_VISIBLE_DEVICES` leaves, in the order of their slots, as they were a moment ago."""
    cards: list[Gpu] = []
    for line in _listing(int(time.monotonic() / _FRESH_S)).split("\n"):
        with suppress(ValueError):
            uuid, driver, total, free, name, *rest = (part.strip() for part in line.split(","))
            major, minor = map(int, rest[-1].split(".") if rest and "." in rest[-1] else "00")
            # Cards that share the system's memory report none of their own.
            memory = (int(total) << 20, int(free) << 20) if total.isdigit() and free.isdigit() else _ram()
            cards.append(Gpu(len(cards), name, *memory, (major, minor), driver, uuid))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None or visible.startswith("MIG-"):
        return cards
    chosen: list[Gpu] = []
    for word in map(str.strip, visible.split(",")):
        matches = [card for card in cards if word == str(card.index) or (word[4:] and card.uuid.startswith(word))]
        if not matches:  # CUDA too stops at the first entry that names no card
            break
        chosen.append(replace(matches[0], index=len(chosen)))
    return chosen


def gpu(device: str) -> Gpu | None:
    """The card that `cuda` or `cuda:N` names."""
    kind, _, index = device.partition(":")
    return next((card for card in gpus() if str(card.index) == (index or "0")), None) if kind == "cuda" else None


def _cgroups(controller: str) -> list[Path]:
    """This process's control group and those above it, any of which may hold a limit."""
    folders: list[Path] = []
    for line in _read("proc/self/cgroup").splitlines():
        _, names, path = line.split(":", 2)
        if not names or controller in names.split(","):
            group = Path(path.lstrip("/"))
            folders += [Path("sys/fs/cgroup", controller if names else "", part) for part in (group, *group.parents)]
    return folders


def _ram() -> tuple[int, int]:
    import psutil

    memory = psutil.virtual_memory()
    total, free = memory.total, memory.available
    for group in _cgroups("memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdigit():
            use = dict(line.split() for line in _read(group / "memory.stat").splitlines())
            held = int(use.get("anon") or use.get("total_rss") or 0)  # the file cache gives way, so it is not counted
            total, free = min(total, int(limit)), min(free, max(int(limit) - held, 0))
    return total, free


def total_ram_bytes() -> int:
    return _ram()[0]


def free_ram_bytes() -> int:
    """What a new program could take without swapping, inside a container's limit."""
    return _ram()[1]


@cache
def cores() -> int:
    """The physical cores that this process may really use, given its affinity and its container's quota."""
    if sys.platform == "linux":
        topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        count = len({_read(topology.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)})
    else:
        import psutil

        fast = _output("sysctl", "-n", "hw.perflevel0.physicalcpu") if sys.platform == "darwin" else ""
        count = int(fast or psutil.cpu_count(logical=False) or 1)
    for group in _cgroups("cpu"):
        limit = _read(group / "cpu.max") or f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        quota, _, period = limit.partition(" ")
        if quota.isdigit() and period.isdigit():
            count = min(count, math.floor(int(quota) / int(period) + 0.5))
    return max(count, 1)


@cache
def _cpu_info() -> dict[str, str]:
    first = _read("proc/cpuinfo").split("\n\n")[0]
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first.splitlines())}


@cache
def cpu_name() -> str:
    mac = _output("sysctl", "-n", "machdep.cpu.brand_string") if sys.platform == "darwin" else ""
    return _cpu_info().get("model name") or mac or platform.processor() or platform.machine()


def cpu_flags() -> frozenset[str]:
    """Instruction sets as Linux spells them, such as `avx2` and `avx512_vnni`. Empty on other systems."""
    return frozenset((_cpu_info().get("flags") or _cpu_info().get("Features") or "").split())
