"""A weight matrix, in floats or quantized to 8 or 4 bits.

A quantized row is padded to whole groups and cut into `32 / bits` planes of equal length. Word i holds element i of
every plane, so the inputs that a thread needs for neighbouring words are neighbours too. A group is a run of words,
and has one scale and one minimum: `weight = q * scale + minimum`.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

FULL = 16
"""The `bits` of a matrix that is not quantized, whatever its type."""
GROUP = {8: 128, 4: 64}
"""Weights in a group, by bits."""


@dataclass(frozen=True, eq=False)
class Clamps:
    """The bounds to which a matrix's inputs are clipped, and then its outputs."""

    inputs: list[tuple[float, float, Tensor]]
    """Each pair of bounds, with a mask of the outputs that it applies to."""
    lowest: Tensor
    highest: Tensor


@dataclass(frozen=True, eq=False)
class Matrix:
    values: Tensor
    """`[outputs, inputs]` floats, or `[outputs, words]` int32."""
    inputs: int
    bias: Tensor | None = None
    bits: int = FULL
    scales: Tensor | None = None
    """`[outputs, groups]` int32: a group's scale and minimum as two bfloat16, so that one load fetches both."""
    clamps: Clamps | None = None

    @property
    def outputs(self) -> int:
        return int(self.values.shape[0])

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.values, self.bias, self.scales) if part is not None)


def to_groups(weight: Tensor, bits: int) -> Tensor:
    """`[outputs, inputs]` as `[outputs, groups, group]`, padded with zeros."""
    planes, group = 32 // bits, GROUP[bits]
    padded = pad(weight, (0, -weight.shape[1] % group))
    return padded.view(len(weight), planes, -1, group // planes).transpose(1, 2).flatten(2)


def pack(matrix: Matrix, bits: int, q: Tensor, scale: Tensor, minimum: Tensor) -> Matrix:
    """`matrix` with its values replaced. `q` is laid out by `to_groups`; the others are `[outputs, groups, 1]`."""
    planes = q.unflatten(2, (32 // bits, -1)).unbind(2)
    words = torch.zeros_like(planes[0], dtype=torch.int32, memory_format=torch.contiguous_format)
    for index, plane in enumerate(planes):
        words |= plane.int() << bits * index
    scales = torch.cat([scale, minimum], 2).bfloat16().view(torch.int32)
    return replace(matrix, values=words.flatten(1), bits=bits, scales=scales.flatten(1))


def dequantize(matrix: Matrix, dtype: torch.dtype, rows: Tensor | slice = slice(None)) -> Tensor:
    """These rows as `[rows, inputs]` floats."""
    values = matrix.values[rows]
    if matrix.scales is None:
        return values
    scale, minimum = matrix.scales[rows][:, None, :, None].view(torch.bfloat16).float().split(1, 3)
    shifts = torch.arange(0, 32, matrix.bits, dtype=torch.int32, device=values.device)
    q = values.view(len(values), 1, scale.shape[2], -1) >> shifts[:, None, None] & (1 << matrix.bits) - 1
    return torch.addcmul(minimum, q, scale).flatten(1)[:, : matrix.inputs].to(dtype)
