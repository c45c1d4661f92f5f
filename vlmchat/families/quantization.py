"""Quantized weights in the one form that all file formats are unpacked to: `q * scale + min`, by groups of inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlmchat.families.spec import Floats


@dataclass(frozen=True)
class Quantization:
    """The type of a quantized tensor."""

    bits: int
    group: int
    """How many consecutive inputs share a scale and a min."""
    zero: int | None = None
    """For a symmetric type: the q that stands for 0, so that `min == -zero * scale`."""


@dataclass(frozen=True, eq=False)
class SuperBlocks:
    """The scales as GGUF's K types store them. A group has `scale_q * scale` and `-min_q * min`."""

    scale_q: NDArray[np.int8]
    min_q: NDArray[np.int8]
    """Both `[rows, groups]`. Where the type has a `zero`, `min_q` is all 0 and says nothing."""
    scale: NDArray[np.float16]
    min: NDArray[np.float16]
    """Both `[rows, inputs / 256]`."""


@dataclass(frozen=True, eq=False)
class Quantized:
    """Some rows of a quantized matrix."""

    quantization: Quantization
    q: NDArray[np.uint8]
    """`[rows, inputs]`, one in each byte."""
    scale: Floats
    min: Floats
    """Both `[rows, groups]`."""
    superblocks: SuperBlocks | None = None
    """The same scales and mins in fewer bytes."""

    @property
    def bits(self) -> int:
        return self.quantization.bits

    @property
    def group(self) -> int:
        return self.quantization.group

    @property
    def zero(self) -> int | None:
        return self.quantization.zero

    def dequantize(self) -> Floats:
        values = self.q.reshape(*self.scale.shape, self.group) * self.scale[..., None]
        values += self.min[..., None]
        return values.reshape(self.q.shape)

    def __getitem__(self, rows: Any) -> "Quantized":
        return combine([self], lambda arrays: arrays[0][rows])


def combine(parts: Sequence[Quantized], join: Callable[[list[Any]], Any]) -> Quantized:
    """Of one type. `join` is given each of their arrays in turn, and may change only the leading axes."""

    def joined(owners: Sequence[object], *names: str) -> list[Any]:
        return [join([getattr(owner, name) for owner in owners]) for name in names]

    levels = [part.superblocks for part in parts]
    superblocks = SuperBlocks(*joined(levels, "scale_q", "min_q", "scale", "min")) if all(levels) else None
    q, scale, least = joined(parts, "q", "scale", "min")
    return Quantized(parts[0].quantization, q, scale, least, superblocks)


def quantize(values: Floats, quantization: Quantization) -> Quantized:
    """Round to nearest, for weights whose stored type is no grid of integers. Scales are float16, as engines hold them.

    The type is symmetric. Its grid has one more step below 0 than above, which a scale's sign turns to the longer side.
    """
    zero: int = 2 ** (quantization.bits - 1)
    assert quantization.zero == zero
    groups = values.reshape(*values.shape[:-1], -1, quantization.group)
    above, below = groups.max(-1), -groups.min(-1)
    size = np.maximum(np.maximum(above, below) / zero, np.minimum(above, below) / (zero - 1))
    scale = np.where(above > below, -size, size).astype(np.float16).astype(np.float32)
    q = groups / np.where(scale == 0, np.inf, scale)[..., None]
    q += zero + 0.5
    whole = q.clip(0, 2 * zero - 1, out=q).astype(np.uint8)
    return Quantized(quantization, whole.reshape(values.shape), scale, scale * np.float32(-zero))
