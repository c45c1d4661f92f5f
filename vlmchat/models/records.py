"""The small versioned JSON files that say what a folder should hold, and the check that it still does."""

import hashlib
import json
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from vlmchat import files, paths
from vlmchat.errors import VlmchatError
from vlmchat.events import Progress, Report

FORMAT = 1
_SLOW_TO_HASH_BYTES = 16 << 20
_PLAIN_NAME = re.compile(r'(?!(?i:con|prn|aux|nul|com\d|lpt\d)(\.|$))[^\x00-\x1f\x7f-\x9f/\\:*?"<>|]{1,200}(?<![. ])')


class NewerFormatError(VlmchatError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} was written by a newer vlmchat, and is left untouched.", "Upgrade vlmchat to use it.")


def plain_name(name: str) -> bool:
    """Whether `name` is that of a file directly inside a folder, on every system."""
    return bool(_PLAIN_NAME.fullmatch(name))


@dataclass(frozen=True)
class FileRecord:
    size: int
    checksum: str
    """In hex: SHA-256, or the git object id, which is all that the hub tells of a small file."""
    mtime_ns: int = 0
    """When the file last matched. While this stands, only a thorough check reads it again."""

    def __post_init__(self) -> None:
        if not (type(self.size) is int and self.size >= 0 and re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", self.checksum)):
            raise ValueError("not a size and a checksum")

    def digest(self) -> "hashlib._Hash":
        """A hash that ends as `checksum` when fed the right bytes."""
        if len(self.checksum) == 64:
            return hashlib.sha256()
        return hashlib.sha1(b"blob %d\0" % self.size, usedforsecurity=False)

    def stamped(self, path: Path) -> "FileRecord":
        return replace(self, mtime_ns=path.stat().st_mtime_ns)


Inventory = Mapping[str, FileRecord]
"""By path inside a folder, with forward slashes."""


def inventory(stored: Mapping[str, Any]) -> dict[str, FileRecord]:
    """Raises `ValueError` for a name that would leave the folder."""
    for name in stored:
        if not all(map(plain_name, name.split("/"))):
            raise ValueError(f"{name!r} is not a plain file name")
    return {name: FileRecord(**record) for name, record in stored.items()}


def size_of(inventory: Inventory) -> int:
    return sum(record.size for record in inventory.values())


def read(path: Path) -> dict[str, Any] | None:
    """`None` when the file is missing or damaged."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        content: dict[str, Any] = json.loads(path.read_bytes())
        if content["format"] > FORMAT:
            raise NewerFormatError(path)
        return content
    return None


def write(path: Path, content: Mapping[str, Any]) -> None:
    files.write_atomic(path, json.dumps({"format": FORMAT, **content}, indent=1, default=asdict))


class Meter:
    """Reports a count of bytes, at most twenty times a second, and never backwards."""

    def __init__(self, report: Report, stage: Literal["download", "verify", "copy"], label: str, total: int = 0):
        self.report, self.stage, self.label, self.total = report, stage, label, total
        self.done = 0
        self._highest = 0
        self._next_time = 0.0

    def advance(self, count: int = 0) -> None:
        """With no bytes, this still gives `report` its chance to cancel."""
        self.done += count
        if time.monotonic() >= self._next_time or (count and self.done == self.total):
            self._next_time = time.monotonic() + 0.05
            self._highest = max(self._highest, self.done)
            self.report(Progress(self.stage, self.label, self._highest, self.total, "bytes"))


def matches(path: Path, record: FileRecord, meter: Meter) -> bool:
    """Reads the whole file."""
    digest = record.digest()
    try:
        if path.stat().st_size != record.size:
            return False
        with path.open("rb") as file:
            while chunk := file.read(files.CHUNK_BYTES):
                digest.update(chunk)
                meter.advance(len(chunk))
    except BrokenPipeError:  # from the progress display, not from the file
        raise
    except OSError:
        return False
    return digest.hexdigest() == record.checksum


def _receipt(path: Path, record: FileRecord) -> Path:
    """Copying a store changes its times, and it may be read-only. This mark spares reading it at every start."""
    stamp = ascii((str(path), record.checksum, path.stat().st_mtime_ns))
    return paths.receipts_dir() / hashlib.sha256(stamp.encode()).hexdigest()[:32]


def receipts(folder: Path, expected: Inventory) -> Iterator[Path]:
    """The marks that these files, as they are now, would have."""
    for name, record in expected.items():
        with suppress(OSError):
            yield _receipt(folder / name, record)


def _unchanged(path: Path, record: FileRecord) -> bool:
    with suppress(OSError):
        status = path.stat()
        if status.st_size == record.size:
            return status.st_mtime_ns == record.mtime_ns or _receipt(path, record).exists()
    return False


def damaged(folder: Path, expected: Inventory, report: Report, label: str, *, thorough: bool = False) -> list[str]:
    """The files that are missing or wrong. Unless `thorough`, only those touched since their record are read."""
    suspects = {name: record for name, record in expected.items() if thorough or not _unchanged(folder / name, record)}
    total = size_of(suspects)
    meter = Meter(report if total > _SLOW_TO_HASH_BYTES else lambda event: None, "verify", f"Checking {label}", total)
    wrong = []
    for name, record in suspects.items():
        if not matches(folder / name, record, meter):
            wrong.append(name)
        elif not _unchanged(folder / name, record):
            with suppress(VlmchatError):
                files.write_atomic(_receipt(folder / name, record), b"")
    return wrong


def take_inventory(folder: Path, names: list[str], report: Report, label: str) -> dict[str, FileRecord]:
    sizes = {name: (folder / name).stat().st_size for name in names}
    meter = Meter(report, "verify", label, sum(sizes.values()))
    return {
        name: FileRecord(size, files.sha256_of(folder / name, meter.advance)).stamped(folder / name)
        for name, size in sizes.items()
    }
