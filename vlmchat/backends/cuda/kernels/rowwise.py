"""Kernels that pass over rows once: activations, norms, and the embedding lookup in quantized weights."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlmchat.backends.cuda.kernels.overlap import let_next_start, wait
from vlmchat.backends.cuda.matrix import Matrix
from vlmchat.backends.cuda.weights import NormWeights
from vlmchat.families.spec import Activation


@triton.jit
def activated(x, ACTIVATION: tl.constexpr, GATED: tl.constexpr):
    """Of float32. When gated, `x` is a vector whose gates and values alternate, and the result is half as long."""
    if GATED:
        x, value = tl.split(tl.reshape(x, (x.shape[0] // 2, 2)))
    if ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "sigmoid":
        x = tl.sigmoid(x)
    elif ACTIVATION == "quick_gelu":
        x *= tl.sigmoid(1.702 * x)
    elif ACTIVATION == "gelu_tanh":
        x *= tl.sigmoid(1.5957691216 * (x + 0.044715 * x * x * x))  # (1 + tanh(u)) / 2 is sigmoid(2u)
    else:
        tl.static_assert(ACTIVATION == "gelu")
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067812)
    if GATED:
        x *= value
    return x


@triton.jit
def _activate(y, x, WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, BLOCK: tl.constexpr):
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    PAIR: tl.constexpr = 2 if GATED else 1
    read = block * BLOCK * PAIR + tl.arange(0, BLOCK * PAIR)
    values = tl.load(x + row * WIDTH * PAIR + read, read < WIDTH * PAIR, 0.0).to(tl.float32)
    written = block * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + row * WIDTH + written, activated(values, ACTIVATION, GATED), written < WIDTH)


def activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    assert x.is_contiguous()
    tokens, width = x.shape[0], x.shape[1] // (2 if gated else 1)
    y = x.new_empty(tokens, width)
    _activate[tokens, -(-width // 1024)](y, x, width, activation, gated, 1024)
    return y


@triton.jit
def _gate(y, x, gates, x_stride, gate_stride, WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, OVERLAP: tl.constexpr):
    let_next_start(OVERLAP)
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * 1024 + tl.arange(0, 1024)
    wait(OVERLAP)
    gate = activated(tl.load(gates + row * gate_stride + column, column < WIDTH, 0.0).to(tl.float32), ACTIVATION, False)
    tl.store(y + row * WIDTH + column, tl.load(x + row * x_stride + column, column < WIDTH) * gate, column < WIDTH)


def gate(x: Tensor, gates: Tensor, activation: str, overlap: bool) -> Tensor:
    y, (tokens, width) = x.new_empty(x.shape), x.shape
    _gate[tokens, -(-width // 1024)](
        y, x, gates, x.stride(0), gates.stride(0), width, activation, overlap, launch_pdl=overlap
    )
    return y


@triton.jit
def _rms_norm(y, x, gain, eps, WIDTH: tl.constexpr, PADDED: tl.constexpr, ADD: tl.constexpr, OVERLAP: tl.constexpr):
    let_next_start(OVERLAP)
    column = tl.arange(0, PADDED)
    own, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    gains = tl.load(gain + column, inside).to(tl.float32)
    wait(OVERLAP)
    values = tl.load(x + own, inside, 0.0).to(tl.float32)
    before = tl.load(y + own, inside) if ADD else 0.0
    tl.store(y + own, before + values * gains * tl.rsqrt(tl.sum(values * values) / WIDTH + eps), inside)


def rms_norm(y: Tensor, x: Tensor, norm: NormWeights, add: bool, overlap: bool) -> None:
    """`y = norm(x)`, or with `add`, `y += norm(x)`."""
    assert y.is_contiguous() and x.is_contiguous() and not norm.centred
    tokens, width = x.shape
    padded = 1 << (width - 1).bit_length()
    _rms_norm[tokens,](
        y, x, norm.gain, norm.eps, width, padded, add, overlap, num_warps=8 if padded > 1024 else 4, launch_pdl=overlap
    )


@triton.jit
def scale_and_minimum(scales):
    """The two bfloat16 in each int32 of `Matrix.scales`."""
    return (scales << 16).to(tl.float32, bitcast=True), (scales & -65536).to(tl.float32, bitcast=True)


@triton.jit
def _dequantize(
    y, values, scales, ids, INPUTS: tl.constexpr, WORDS: tl.constexpr, GROUPS: tl.constexpr, BITS: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    source = tl.load(ids + row).to(tl.int64)
    word = tl.program_id(1) * 512 + tl.arange(0, 512)
    inside = word < WORDS
    words = tl.load(values + source * WORDS + word, inside, 0)
    scale, minimum = scale_and_minimum(tl.load(scales + source * GROUPS + word // (WORDS // GROUPS), inside, 0))
    for plane in tl.static_range(32 // BITS):
        q = (words >> plane * BITS) & ((1 << BITS) - 1)
        column = plane * WORDS + word
        tl.store(y + row * INPUTS + column, q.to(tl.float32) * scale + minimum, inside & (column < INPUTS))


def dequantize(matrix: Matrix, dtype: torch.dtype, ids: Tensor) -> Tensor:
    assert matrix.scales is not None
    rows, words = len(ids), matrix.values.shape[1]
    y = matrix.values.new_empty(rows, matrix.inputs, dtype=dtype)
    _dequantize[rows, -(-words // 512)](
        y, matrix.values, matrix.scales, ids, matrix.inputs, words, matrix.scales.shape[1], matrix.bits
    )
    return y
