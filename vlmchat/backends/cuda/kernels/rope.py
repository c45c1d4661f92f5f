"""QK norm and RoPE of a row of q, k and v, and the write to the paged KV cache."""

import triton
import triton.language as tl
from torch import Tensor

from vlmchat.backends.cuda import batch
from vlmchat.backends.cuda.kernels.overlap import let_next_start, wait
from vlmchat.backends.cuda.weights import Heads

PAGE = tl.constexpr(batch.PAGE)


def padded(size: int) -> int:
    """The side of a block that holds `size` elements and that the tensor cores take."""
    return max(1 << (size - 1).bit_length(), 16)


def norm_arguments(heads: Heads) -> list[Tensor | float | None]:
    """For each of q, k and v: the gain, the epsilon and the span, which is 0 for no norm."""
    norms = heads.q_norm, heads.k_norm, heads.v_norm
    return [part for norm in norms for part in ((norm.gain, norm.eps, norm.gain.shape[0]) if norm else (None, 0.0, 0))]


@triton.jit
def _partner(element, HALF: tl.constexpr):
    return tl.where(element < HALF, element + HALF, element - HALF)


@triton.jit
def factors(head, real, gain, SPAN: tl.constexpr, angles, SIZE: tl.constexpr, PADDED: tl.constexpr, HALF: tl.constexpr):
    """What each element of the heads `head` (a column) takes from itself and from its partner, gains included.

    `angles` points at `HALF` cosines and as many sines. Elements from `2 * HALF` on do not rotate.
    """
    element = tl.arange(0, PADDED)[None, :]
    own, partners = 1.0, 0.0
    if HALF:
        own = tl.load(angles + element % HALF, element < 2 * HALF, 1.0)
        sin = tl.load(angles + HALF + element % HALF, element < 2 * HALF, 0.0)
        partners = tl.where(element < HALF, -sin, sin)
    if SPAN:
        gains, inside = gain, element < SIZE
        if SPAN > SIZE:
            gains, inside = gain + head * SIZE, real & inside
        own *= tl.load(gains + element, inside, 0.0).to(tl.float32)
        if HALF:
            partners *= tl.load(gains + _partner(element, HALF), inside, 0.0).to(tl.float32)
    return own, partners


@triton.jit
def rotated(
    row, head, real, shares, eps, SPAN: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, HALF: tl.constexpr
):
    """`[heads, PADDED]` in float32: these heads of the q or k at `row`, normalised and rotated by `shares`."""
    element = tl.arange(0, PADDED)[None, :]
    x = tl.load(row + head * SIZE + element, real & (element < SIZE), 0.0).to(tl.float32)
    y = x * shares[0]
    if HALF:
        y += tl.load(row + head * SIZE + _partner(element, HALF), real & (element < 2 * HALF), 0.0) * shares[1]
    if SPAN > SIZE:
        index = tl.arange(0, triton.next_power_of_2(SPAN))[None, :]
        x = tl.load(row + index, index < SPAN, 0.0).to(tl.float32)
    if SPAN:
        y *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SPAN + eps)
    return y


@triton.jit
def entry(cache, slot, key_head, KEYS: tl.constexpr, SIZE: tl.constexpr):
    """Where this head's key starts in a layer's cache. Its value is `KEYS * PAGE * SIZE` further on."""
    return cache + (((slot // PAGE).to(tl.int64) * 2 * KEYS + key_head) * PAGE + slot % PAGE) * SIZE


@triton.jit
def normed_values(row, head, real, gain, eps, SPAN: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr):
    return rotated(row, head, real, factors(head, real, gain, SPAN, row, SIZE, PADDED, 0), eps, SPAN, SIZE, PADDED, 0)


@triton.jit(do_not_specialize=["slot_stride"])
def _rope(
    q, out, qkv, rotary, rotary_stride, slots, slot_stride,
    q_gain, q_eps, Q_SPAN: tl.constexpr, k_gain, k_eps, K_SPAN: tl.constexpr, v_gain, v_eps, V_SPAN: tl.constexpr,
    WIDTH: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    HALF: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    let_next_start(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    element = tl.arange(0, PADDED)[None, :]
    row = qkv + token * WIDTH
    angles = rotary + token * rotary_stride if HALF else row
    q_factors = factors(head, head < QUERIES, q_gain, Q_SPAN, angles, SIZE, PADDED, HALF)
    if out is not None:
        k_factors = factors(head, head < KEYS, k_gain, K_SPAN, angles, SIZE, PADDED, HALF)
        if slots is None:
            key, to_value = out + (token * 2 * KEYS + head) * SIZE + element, KEYS * SIZE
        else:
            slot = tl.load(slots + token * slot_stride)
            key, to_value = entry(out, slot, head, KEYS, SIZE) + element, KEYS * PAGE * SIZE
    wait(OVERLAP)
    queries = rotated(row, head, head < QUERIES, q_factors, q_eps, Q_SPAN, SIZE, PADDED, HALF)
    if out is not None:
        k = rotated(row + QUERIES * SIZE, head, head < KEYS, k_factors, k_eps, K_SPAN, SIZE, PADDED, HALF)
        v = normed_values(row + (QUERIES + KEYS) * SIZE, head, head < KEYS, v_gain, v_eps, V_SPAN, SIZE, PADDED)
        tl.store(key, k, (head < KEYS) & (element < SIZE))
        tl.store(key + to_value, v, (head < KEYS) & (element < SIZE))
    tl.store(q + (token * QUERIES + head) * SIZE + element, queries, (head < QUERIES) & (element < SIZE))


def rope(qkv: Tensor, heads: Heads, rotary: Tensor | None, out: Tensor, slots: Tensor | None, overlap: bool) -> Tensor:
    """Gives q. `out` is a layer's cache, which gets k and v at `slots`. Without slots, it has a row for each token."""
    assert qkv.is_contiguous() and out.is_contiguous()
    q, block = qkv.new_empty(qkv.shape[0], heads.queries * heads.size), min(1024 // padded(heads.size), 8)
    _rope[qkv.shape[0], -(-heads.queries // block)](
        q, out if heads.stores else None, qkv, rotary, 0 if rotary is None else rotary.stride(0),
        slots, 0 if slots is None else slots.stride(0), *norm_arguments(heads), qkv.shape[1],
        heads.queries, heads.keys, heads.size, padded(heads.size), 0 if rotary is None else rotary.shape[2], block,
        overlap, num_warps=2, launch_pdl=overlap,
    )  # fmt: skip
    return q
