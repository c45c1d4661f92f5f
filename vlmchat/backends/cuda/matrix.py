"""A weight matrix, in floats or quantized: `weight = q * scale + minimum`, with one scale and minimum for each group.

A 32-bit word holds one q from each of 8 planes, or of 4 at 8 bits. There are two orders of the inputs:

- **Planar**, for weights that are quantized here. A row is padded to whole groups and cut into planes of equal length,
  so the inputs that a thread needs for neighbouring words are neighbours too. A group is a run of words.
- **Blocked**, for weights that come quantized in groups of consecutive inputs. Each four words, which is one thread's
  share, hold consecutive inputs. Their planes are swizzled, so that threads read from different banks of the L1 cache.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

FULL = 16
"""The `bits` of a matrix that is not quantized, whatever its type."""
GROUP = {8: 128, 4: 64}
"""Weights in a planar group, by bits."""
TENSORS = ("values", "bias", "scales", "high", "levels")
"""The fields of `Matrix` that have a row for each output."""


def planes_of(bits: int) -> int:
    return {FULL: 1, 8: 4}.get(bits, 8)


@dataclass(frozen=True, eq=False)
class Clamps:
    """The bounds to which a matrix's inputs are clipped, and then its outputs."""

    inputs: list[tuple[float, float, Tensor]]
    """Each pair of bounds, with a mask of the outputs that it applies to."""
    lowest: Tensor
    highest: Tensor


@dataclass(frozen=True)
class Layout:
    """What a kernel must know of a matrix when it is compiled."""

    inputs: int
    length: int
    """Of a row of `values`."""
    bits: int
    planes: int
    blocked: bool
    zero: int
    groups: int
    scale_type: str
    levelled: bool
    halves: bool
    """Whether each half of four words has a level of its own."""


@dataclass(frozen=True, eq=False)
class Matrix:
    values: Tensor
    """`[outputs, inputs]` floats, or `[outputs, words]` int32."""
    inputs: int
    bias: Tensor | None = None
    bits: int = FULL
    scales: Tensor | None = None
    """`[outputs, groups, 2]` floats: scale and minimum. Where `zero` gives the minimum, it may be left out."""
    high: Tensor | None = None
    """`[outputs, words]`: each plane's fifth bit in a uint8, or its fifth and sixth in an int16."""
    levels: Tensor | None = None
    """`[outputs, words / 4, 1 or 2, like scales]` int8, which multiply the scales, as in GGUF's K types."""
    blocked: bool = False
    zero: int = 0
    """Unless it is 0, the q that stands for 0."""
    offloaded: bool = False
    """Whether it lies in the host's memory."""
    clamps: Clamps | None = None

    @property
    def outputs(self) -> int:
        return int(self.values.shape[0])

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name in TENSORS if (tensor := getattr(self, name)) is not None}

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def changed(self, change: Callable[[Tensor], Tensor]) -> "Matrix":
        return replace(self, **{name: change(tensor) for name, tensor in self.tensors.items()})

    @cached_property
    def layout(self) -> Layout:
        groups, scale_type = (0, "") if self.scales is None else (self.scales.shape[1], str(self.scales.dtype))
        levels = self.levels is not None, self.levels is not None and self.levels.shape[2] == 2
        sizes = self.inputs, self.values.shape[1], self.bits, planes_of(self.bits)
        return Layout(*sizes, self.blocked, self.zero, groups, scale_type.removeprefix("torch."), *levels)

    @cached_property
    def arguments(self) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Layout]:
        """For a kernel: values, high bits, scales and levels. An entry of the last two is one integer, for one load."""
        return self.values, self.high, _as_integers(self.scales), _as_integers(self.levels), self.layout


def _as_integers(entries: Tensor | None) -> Tensor | None:
    if entries is None:
        return None
    return entries.flatten(1).view(getattr(torch, f"int{8 * entries[0, 0].nbytes}"))


def to_groups(weight: Tensor, bits: int) -> Tensor:
    """`[outputs, inputs]` as planar `[outputs, groups, group]`, padded with zeros."""
    planes, group = planes_of(bits), GROUP[bits]
    padded = pad(weight, (0, -weight.shape[1] % group))
    return padded.view(len(weight), planes, -1, group // planes).transpose(1, 2).flatten(2)


def _fields(planes: Tensor, bits: int) -> Tensor:
    """`[outputs, planes, words]` as `[outputs, words]`."""
    words = torch.zeros_like(planes[:, 0], dtype=torch.int32, memory_format=torch.contiguous_format)
    for index, plane in enumerate(planes.unbind(1)):
        words |= plane.int() << bits * index
    return words


def _planes(words: Tensor, count: int, bits: int) -> Tensor:
    """The reverse of `_fields`."""
    shifts = torch.arange(0, count * bits, bits, dtype=torch.int32, device=words.device)
    return words[:, None] >> shifts[:, None] & (1 << bits) - 1


def pack(matrix: Matrix, bits: int, q: Tensor, scale: Tensor, minimum: Tensor) -> Matrix:
    """`matrix` with its values replaced. `q` is laid out by `to_groups`; the others are `[outputs, groups, 1]`."""
    words = _fields(q.unflatten(2, (planes_of(bits), -1)).transpose(1, 2), bits).flatten(1)
    return replace(matrix, values=words, bits=bits, scales=torch.cat([scale, minimum], 2).bfloat16())


def _places(inputs: int, planes: int, device: torch.device) -> Tensor:
    """Where each input of a blocked row is, in `[planes * words]`. `kernels/packed.py` has the reverse."""
    column = torch.arange(inputs, device=device)
    plane = column // 4 % planes ^ column // 64 % 4
    return plane * (inputs // planes) + column // (4 * planes) * 4 + column % 4


def pack_blocked(q: Tensor, bits: int) -> tuple[Tensor, Tensor | None]:
    """`Matrix.values` and `Matrix.high` of `[outputs, inputs]` bytes."""
    count = planes_of(bits)
    planes = torch.empty_like(q).index_copy_(1, _places(q.shape[1], count, q.device), q).unflatten(1, (count, -1))
    if bits in GROUP:
        return _fields(planes, bits), None
    return _fields(planes & 15, 4), _fields(planes >> 4, bits - 4).to(torch.uint8 if bits == 5 else torch.int16)


def dequantize(matrix: Matrix, dtype: torch.dtype, rows: Tensor | slice = slice(None)) -> Tensor:
    """These rows as `[rows, inputs]` floats."""
    values, count = matrix.values[rows], planes_of(matrix.bits)
    if matrix.scales is None:
        return values
    q, scales = _planes(values, count, 32 // count), matrix.scales[rows].float()
    if matrix.high is not None:
        q |= _planes(matrix.high[rows], count, matrix.bits - 4) << 4
    if matrix.levels is not None:
        levels = matrix.levels[rows].reshape(*scales.shape[:2], -1, matrix.levels.shape[3])
        scales = (scales[:, :, None, : levels.shape[3]] * levels).flatten(1, 2)
    if matrix.blocked:
        q = q.flatten(1)[:, None, _places(matrix.inputs, count, q.device)]
    scale = scales[:, None, :, :1]
    minimum = scale * -matrix.zero if matrix.zero else scales[:, None, :, 1:]
    weights = torch.addcmul(minimum, q.unflatten(2, (scales.shape[1], -1)), scale)
    return weights.flatten(1)[:, : matrix.inputs].to(dtype).contiguous()
