"""Weight formats and their layout in panels.

A panel is 16 outputs, one in each lane of a vector, so a product needs no sum across lanes. Float panels are
`[inputs, 16]`. A quantized panel has three arrays, each running along its inputs:

- values: for each group of 32 inputs, one vector of 16 words for each bit of q. A word's bytes are four consecutive
  inputs, a quad. Up to 6 bits, vector i holds the low nibbles of quads 2i and 2i + 1, and the higher bits follow.
- scales: for each group, float16 scales and perhaps mins; in the K formats, two vectors of signed bytes.
- factors: in the K formats, what those bytes are multiplied by, in float16 for each 256 inputs.

A K matrix whose columns were reordered has lost its blocks of 256. It stays exact with two float32 vectors of scales
for each group, and no factors.

Q8_ROTATED is the vision encoder's. Each 64 inputs are multiplied by a Hadamard matrix, as the activations will be. Its
values are laid out as Q8_0's, and each output has one float32 scale.
"""

import ctypes
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlmchat.families.quantization import Quantized
from vlmchat.families.spec import Floats

LANES, GROUP, ROTATION, SUPER_BLOCK = 16, 32, 64, 256
Panels = tuple[NDArray[Any], ...]
"""The values, scales and factors of some panels, as far as the format has them."""


class Format(IntEnum):
    """GGUF's types and one of ours, in the order of kernels.h."""

    F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q4_K, Q5_K, Q6_K = range(11)
    Q4_K_FLAT, Q5_K_FLAT, Q6_K_FLAT = range(11, 14)
    Q8_ROTATED = 14

    @property
    def kernel(self) -> "Format":
        """The format whose kernel reads it."""
        return Format[self.name.removesuffix("_FLAT")]

    @property
    def quantized(self) -> bool:
        return self > Format.BF16

    @property
    def bits(self) -> int:
        return int(self.name[1]) if self.quantized else int(self.name[-2:])

    @property
    def has_min(self) -> bool:
        return self.kernel in (Format.Q4_1, Format.Q5_1, Format.Q4_K, Format.Q5_K)

    def panel_bytes(self, inputs: int) -> tuple[int, int, int]:
        """Of the values, scales and factors."""
        if not self.quantized:
            return inputs * LANES * self.bits // 8, 0, 0
        if self == Format.Q8_ROTATED:
            return (inputs + -inputs % ROTATION) * LANES, 4 * LANES, 0
        groups, halves = -(-inputs // GROUP), 2 * LANES * (1 + self.has_min)
        values = groups * self.bits * 4 * LANES
        if self < Format.Q4_K:
            return values, groups * halves, 0
        if self != self.kernel:
            return values, groups * 8 * LANES, 0
        assert inputs % SUPER_BLOCK == 0
        return values, groups * 2 * LANES, inputs // SUPER_BLOCK * halves


FLOAT_FORMATS = {"float32": Format.F32, "float16": Format.F16, "bfloat16": Format.BF16}


@dataclass(frozen=True, eq=False)
class Matrix:
    format: Format
    outputs: int
    inputs: int
    data: NDArray[np.uint8]
    """All values, then all scales, then all factors."""
    count: int = 1
    """A stack has one matrix for each expert."""

    def __post_init__(self) -> None:
        if len(self.data) != self.offsets[-1]:
            raise ValueError(f"a matrix has {len(self.data)} bytes in place of {self.offsets[-1]}")

    @property
    def offsets(self) -> list[int]:
        return offsets(self.format, self.outputs, self.inputs, self.count)


def offsets(format: Format, outputs: int, inputs: int, count: int = 1) -> list[int]:
    """Where the values, scales and factors start, and where they end."""
    panels, (values, scales, factors) = count * -(-outputs // LANES), format.panel_bytes(inputs)
    return [0, panels * values, panels * (values + scales), panels * (values + scales + factors)]


def _padded(array: NDArray[Any], axis: int, multiple: int) -> NDArray[Any]:
    missing = -array.shape[axis] % multiple
    return np.pad(array, [(0, missing * (each == axis)) for each in range(array.ndim)]) if missing else array


def _in_lanes(array: NDArray[Any]) -> NDArray[Any]:
    """From `[outputs, ...]` to `[panels, the rest, 16]`."""
    array = _padded(array, 0, LANES)
    return array.reshape(len(array) // LANES, LANES, -1).transpose(0, 2, 1).copy()


def _values(q: NDArray[np.uint8], bits: int) -> NDArray[np.uint32]:
    lanes = _in_lanes(np.ascontiguousarray(q).view(np.uint32))
    if bits == 8:
        return lanes
    quads = lanes.reshape(-1, 8, LANES)
    planes = np.zeros((len(quads), bits, LANES), np.uint32)
    planes[:, :4] = quads[:, ::2] & 0x0F0F0F0F | (quads[:, 1::2] & 0x0F0F0F0F) << 4
    for quad in range(8 * (bits > 4)):
        plane, shift = divmod(quad * (bits - 4), 8)
        planes[:, 4 + plane] |= (quads[:, quad] >> 4 & 0x03030303) << shift
    return planes


def pack_floats(weights: NDArray[Any]) -> Panels:
    return (_in_lanes(weights.view(f"u{weights.itemsize}")),)


def quantize(library: ctypes.CDLL, weights: Floats, format: Format) -> Panels:
    """To Q4_0, Q5_0, Q8_0 or Q8_ROTATED."""
    if format == Format.Q8_ROTATED:
        (outputs, inputs), weights = weights.shape, np.ascontiguousarray(weights, np.float32)
        rotated, row_scales = np.empty((outputs, inputs + -inputs % ROTATION), np.uint8), np.empty(outputs, np.float32)
        library.rotate_weights(weights.ctypes.data, outputs, inputs, rotated.ctypes.data, row_scales.ctypes.data)
        return _values(rotated, 8), _in_lanes(row_scales)
    assert format in (Format.Q4_0, Format.Q5_0, Format.Q8_0)
    weights = np.ascontiguousarray(_padded(weights, 1, GROUP), np.float32)
    q, scales = np.empty(weights.shape, np.uint8), np.empty((len(weights), weights.shape[1] // GROUP), np.float16)
    library.quantize_weights(weights.ctypes.data, scales.size, format.bits, q.ctypes.data, scales.ctypes.data)
    return _values(q, format.bits), _in_lanes(scales)


def format_for(weights: Quantized) -> Format | None:
    """The smallest that holds the same values. `None` if none does. Groups over 32 get float16 scales and mins."""
    bits, symmetric = max(weights.bits, 4), weights.zero == 2 ** (weights.bits - 1)
    k_kind = "K" if weights.superblocks else "K_FLAT"
    if weights.q.shape[1] % GROUP or weights.group % GROUP:
        halves = weights.group == GROUP // 2 and weights.q.shape[1] % GROUP == 0
        return Format[f"Q6_{k_kind}"] if halves and symmetric and bits <= 6 else None
    if symmetric:
        return Format.__members__.get(f"Q{bits}_0")
    both = np.stack([weights.scale, weights.min])
    plain = not weights.superblocks and (weights.group > GROUP or np.array_equal(both.astype(np.float16), both))
    return Format[f"Q{bits}_{1 if plain else k_kind}"] if bits <= 5 else None


def pack_quantized(weights: Quantized, format: Format) -> Panels:
    """`format` is `format_for` them."""
    q = weights.q if format.has_min else weights.q + np.uint8(2 ** (format.bits - 1) - 2 ** (weights.bits - 1))
    values, blocks = _values(q, format.bits), weights.superblocks
    if format < Format.Q4_K or format != format.kernel:
        scales = np.stack([weights.scale, weights.min][: 1 + format.has_min], -1)
        scales = np.repeat(scales, max(weights.group // GROUP, 1), 1)
        return values, _in_lanes(scales.astype(np.float16 if format < Format.Q4_K else np.float32))
    assert blocks
    if format == Format.Q6_K:
        return values, _in_lanes(blocks.scale_q), _in_lanes(blocks.scale)
    factors = np.stack([blocks.scale, -blocks.min], -1)
    return values, _in_lanes(np.stack([blocks.scale_q, blocks.min_q], -1)), _in_lanes(factors)
