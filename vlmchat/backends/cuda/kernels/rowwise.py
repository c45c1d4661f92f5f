"""Kernels that pass over rows once: activations, gates and norms."""

import triton
import triton.language as tl
from torch import Tensor

from vlmchat.backends.cuda.kernels.overlap import let_next_start, wait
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
def _gate(
    y, x, gates, gain, eps, x_stride, gate_stride,
    WIDTH: tl.constexpr, SPAN: tl.constexpr, ACTIVATION: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    let_next_start(OVERLAP)
    row, element = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(SPAN))
    column = tl.program_id(1) * SPAN + element
    inside = (element < SPAN) & (column < WIDTH)
    wait(OVERLAP)
    gate = activated(tl.load(gates + row * gate_stride + column, inside, 0.0).to(tl.float32), ACTIVATION, False)
    values = tl.load(x + row * x_stride + column, inside, 0.0).to(tl.float32)
    if gain is not None:
        values *= tl.load(gain + element, inside, 0.0).to(tl.float32) * tl.rsqrt(tl.sum(values * values) / SPAN + eps)
    tl.store(y + row * WIDTH + column, values * gate, inside)


def gate(x: Tensor, gates: Tensor, activation: str, norm: NormWeights | None, overlap: bool) -> Tensor:
    assert not (norm and norm.centred)
    y, (tokens, width) = x.new_empty(x.shape), x.shape
    gain, eps, span = (norm.gain, norm.eps, len(norm.gain)) if norm else (None, 0.0, 1024)
    _gate[tokens, -(-width // span)](
        y, x, gates, gain, eps, x.stride(0), gates.stride(0), width, span, activation, overlap,
        num_warps=1 if span <= 256 else 4, launch_pdl=overlap,
    )  # fmt: skip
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
