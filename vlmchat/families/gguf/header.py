"""A GGUF file's header: its metadata, and where its tensors lie. No size in it is believed before it is checked.

The `gguf` package's own reader takes many seconds over a vocabulary, and allocates whatever a header claims.
"""

import mmap
import re
import struct
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from vlmchat.errors import DamagedModelError, InputError

MAGIC = b"GGUF"
_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_READABLE = re.compile(r"F32|B?F16|Q[45]_[01]|Q8_0|Q[2-6]_K|IQ[1-4]_[A-Z]+|TQ[12]_0|MXFP4")
"""NVFP4 is not among them, as it needs scales from tensors of their own."""
_MOST_ENTRIES, _MOST_STRINGS, _MOST_BYTES = 2**16, 2**21, 2**28
"""Far beyond any published model, and few enough to read in a moment."""


@dataclass(frozen=True)
class Stored:
    """Where a tensor lies."""

    file: Path
    offset: int
    type: str
    """As llama.cpp names it, such as `Q4_K`."""
    shape: tuple[int, ...]
    """In numpy's order."""
    row_bytes: int


@dataclass(frozen=True, eq=False)
class Header:
    file: Path
    metadata: dict[str, Any]
    """An array of numbers is numpy's, and one of strings a list of `bytes`."""
    tensors: dict[str, Stored]

    def damaged(self, problem: str) -> DamagedModelError:
        return _damaged(self.file, problem)

    def text(self, key: str) -> str:
        value = self.metadata.get(key)
        return value if isinstance(value, str) else ""

    def number(self, key: str, default: float | None = None) -> float:
        value = self.metadata.get(key, default)
        if not isinstance(value, int | float) or not 0 <= value < 2**40:
            raise self.damaged(f"it has no usable value for {key}")
        return value

    def count(self, key: str, default: int | None = None, *, least: int = 1, most: int = 2**20) -> int:
        if not least <= (value := self.number(key, default)) <= most:
            raise self.damaged(f"it gives {value} for {key}")
        return int(value)

    def all_numbers(self, key: str) -> list[Any]:
        """Of an array or of a single number. Empty for a key that is not there."""
        values = self.metadata.get(key)
        return list(np.ravel(values).tolist()) if isinstance(values, np.ndarray | int) else []

    def numbers(self, key: str, length: int) -> list[Any]:
        """The first `length` of an array. One number stands for an array that repeats it."""
        values = self.metadata.get(key)
        if not isinstance(values, np.ndarray):
            return [self.number(key)] * length
        if len(values) < length:
            raise self.damaged(f"it has too few values for {key}")
        return list(values[:length].tolist())


def _damaged(file: Path, problem: str) -> DamagedModelError:
    return DamagedModelError(f"The model file {file} cannot be read: {problem}.", "Fetch it again.")


class _Cursor:
    """Raises `ValueError` at whatever lies beyond the end."""

    def __init__(self, data: mmap.mmap) -> None:
        self.data, self.at, self.end = data, len(MAGIC), min(len(data), _MOST_BYTES)

    def take(self, length: int) -> bytes:
        if length > self.end - self.at:
            raise ValueError("its header is cut short or damaged")
        self.at += length
        return self.data[self.at - length : self.at]

    def number(self, code: str) -> Any:
        (value,) = struct.unpack(f"<{code}", self.take(struct.calcsize(code)))
        return float(str(np.float32(value))) if code == "f" else value  # 1e-06 and not 9.99999997e-07

    def count(self, most: int, code: str = "Q") -> int:
        if (count := self.number(code)) > most:
            raise ValueError(f"its header claims a list of {count:,} items")
        return int(count)

    def text(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def strings(self) -> list[bytes]:
        found, length_at, data, end = [], struct.Struct("<Q").unpack_from, self.data, self.end
        count, at = self.count(_MOST_STRINGS), self.at
        for _ in range(count):  # `take` and `number`, inlined
            start = at + 8
            if start > end or (at := start + length_at(data, at)[0]) > end:
                raise ValueError("its header is cut short or damaged")
            found.append(data[start:at])
        self.at = at
        return found

    def value(self) -> Any:
        if listed := (kind := self.number("I")) == _ARRAY:
            kind = self.number("I")
        if kind == _STRING:
            return self.strings() if listed else self.text()
        if (code := _NUMBERS.get(kind)) is None:
            raise ValueError("its header is damaged")
        if listed:
            return np.frombuffer(self.take(self.number("Q") * struct.calcsize(code)), np.dtype(code).newbyteorder("<"))
        return self.number(code)


def _parse(file: Path, data: mmap.mmap) -> Header:
    from gguf import GGML_QUANT_SIZES  # a tenth of a second, which other models need not wait for

    cursor, types = _Cursor(data), {kind.value: (kind.name, *sizes) for kind, sizes in GGML_QUANT_SIZES.items()}
    if (version := cursor.number("I")) not in (2, 3):
        form = "big-endian" if version % 2**16 == 0 else f"of version {version}"
        raise InputError(f"The GGUF file {file} is {form}, which vlmchat does not read.", "Choose another file.")
    tensors, values = cursor.count(_MOST_ENTRIES), cursor.count(_MOST_ENTRIES)
    header = Header(file, {cursor.text(): cursor.value() for _ in range(values)}, {})
    listed: list[Any] = [
        (cursor.text(), [cursor.number("Q") for _ in range(cursor.count(4, "I"))], *map(cursor.number, "IQ"))
        for _ in range(tensors)
    ]
    start = cursor.at + -cursor.at % header.count("general.alignment", 32)
    for name, sides, kind, offset in listed:
        if not _READABLE.fullmatch(called := types.get(kind, (str(kind),))[0]):
            raise InputError(
                f"The GGUF file {file} has weights of type {called}, which vlmchat does not read.",
                "Choose a usual quantization, such as Q4_K_M.",
            )
        (type_name, block, block_bytes), shape = types[kind], tuple(sides[::-1]) or (1,)
        if shape[-1] % block or not all(shape):
            raise ValueError(f"{name} has an impossible shape")
        header.tensors[name] = Stored(file, start + offset, type_name, shape, shape[-1] // block * block_bytes)
    needed = max((each.offset + prod(each.shape[:-1]) * each.row_bytes for each in header.tensors.values()), default=0)
    if needed > len(data):
        raise ValueError(f"it is cut short, with {len(data):,} of {needed:,} bytes")
    return header


@lru_cache(4)
def _read(file: Path, *_stamp: int) -> Header:
    with file.open("rb") as stream:
        if (start := stream.read(32)).startswith(b"version https://git-lfs"):
            raise ValueError("it is only Git's pointer to the file, which `git lfs pull` fetches")
        if not start.startswith(MAGIC):
            raise ValueError("it is not a GGUF file")
        with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _parse(file, data)


def read_header(file: Path) -> Header:
    try:
        found = file.stat()
        return _read(file, found.st_size, found.st_mtime_ns, found.st_ctime_ns)
    except OSError as error:
        raise _damaged(file, (error.strerror or str(error)).lower()) from error
    except ValueError as error:
        raise _damaged(file, str(error)) from error
