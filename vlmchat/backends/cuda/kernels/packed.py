"""Reading quantized weights inside a kernel, and the kernel that dequantizes rows. `L` is a `matrix.Layout`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlmchat.backends.cuda.matrix import Matrix


@triton.jit
def swizzled(word, plane, L: tl.constexpr):
    return plane ^ word // (64 // L.planes) % 4 if L.blocked else plane


@triton.jit
def _column(word, plane, L: tl.constexpr):
    return (word // 4 * L.planes + plane) * 4 + word % 4 if L.blocked else plane * L.length + word


@triton.jit
def input_of(word, plane, L: tl.constexpr):
    """The input that this plane of this word multiplies."""
    return _column(word, swizzled(word, plane, L), L)


@triton.jit
def _level(levels, INDEX: tl.constexpr):
    return (levels.to(tl.int32) << 24 - 8 * INDEX >> 24).to(tl.float32)


@triton.jit
def scale_and_minimum(scales, levels, HALF: tl.constexpr, L: tl.constexpr):
    """In float32, from entries of `Matrix.arguments`. `levels` is a plain 0 for a matrix that has none."""
    PAIR: tl.constexpr = not L.zero
    minimum = 0.0
    if L.scale_type == "bfloat16":
        scale, minimum = (scales << 16).to(tl.float32, bitcast=True), (scales & -65536).to(tl.float32, bitcast=True)
    elif L.scale_type == "float16":
        scale = scales.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
        if PAIR:
            minimum = (scales >> 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        scale = scales.to(tl.int32).to(tl.float32, bitcast=True)
        if PAIR:
            minimum = (scales >> 32).to(tl.int32).to(tl.float32, bitcast=True)
    if L.levelled:
        scale *= _level(levels, HALF * (1 + PAIR))
        if PAIR:
            minimum *= _level(levels, 2 * HALF + 1)
    return scale, minimum if PAIR else scale * -L.zero


@triton.jit(do_not_specialize=["first"])
def _dequantize(y, ids, first, values, high, scales, levels, L: tl.constexpr, BLOCK: tl.constexpr):
    RUN: tl.constexpr = 4 if L.blocked else BLOCK
    BITS: tl.constexpr = 32 // L.planes
    target = tl.program_id(0).to(tl.int64)
    row = first + target if ids is None else tl.load(ids + target).to(tl.int64)
    run = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK // RUN)[:, None, None] * RUN
    word, place = run + tl.arange(0, RUN)[None, None, :], tl.arange(0, L.planes)[None, :, None]
    plane, owner = swizzled(run, place, L), run if L.blocked else word
    q = tl.load(values + row * L.length + word, word < L.length, 0) >> plane * BITS & (1 << BITS) - 1
    if high is not None:
        extra = tl.load(high + row * L.length + word, word < L.length, 0).to(tl.int32) >> plane * (L.bits - 4)
        q |= (extra & (1 << L.bits - 4) - 1) << 4
    own_scales = tl.load(scales + row * L.groups + owner // (L.length // L.groups), owner < L.length, 0)
    own_levels = 0 if levels is None else tl.load(levels + row * (L.length // 4) + owner // 4, owner < L.length, 0)
    scale, minimum = scale_and_minimum(own_scales, own_levels, 0, L)
    if L.halves:
        second = scale_and_minimum(own_scales, own_levels, 1, L)
        scale, minimum = tl.where(place < 4, scale, second[0]), tl.where(place < 4, minimum, second[1])
    column = _column(word, place, L)
    tl.store(y + target * L.inputs + column, q * scale + minimum, (word < L.length) & (column < L.inputs))


def dequantize(matrix: Matrix, dtype: torch.dtype, rows: Tensor | slice) -> Tensor:
    ids, first, count = (None, rows.start, rows.stop - rows.start) if isinstance(rows, slice) else (rows, 0, len(rows))
    y = matrix.values.new_empty(count, matrix.inputs, dtype=dtype)
    _dequantize[count, -(-matrix.layout.length // 512)](y, ids, first, *matrix.arguments, 512)
    return y
