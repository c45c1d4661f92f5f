"""Paged attention for decoding, split along the KV cache so that all multiprocessors read it (flash decoding).

A lone token is bound by latency, so its kernel also applies RoPE and writes the cache. Several rows are bound by the
rate of memory, and may be drafts that see each other, so `rope.py` runs before theirs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlmchat.backends.cuda.batch import Rows
from vlmchat.backends.cuda.kernels import Setting
from vlmchat.backends.cuda.kernels.attention import page_block
from vlmchat.backends.cuda.kernels.overlap import let_next_start, wait
from vlmchat.backends.cuda.kernels.rope import PAGE, entry, factors, norm_arguments, normed_values, padded, rotated
from vlmchat.backends.cuda.kernels.softmax import NOTHING, absorb, empty, score_scale
from vlmchat.backends.cuda.weights import Heads


@triton.jit
def _begin(position, WINDOW: tl.constexpr, BLOCK: tl.constexpr):
    """The start of the first block that the token at `position` sees."""
    return tl.maximum(position - WINDOW + 1, 0) // BLOCK * BLOCK if WINDOW else 0


@triton.jit
def _store_part(mixes, weights, state, head, real, part, PARTS: tl.constexpr):
    top, total, mixed = state
    tl.store(weights + (head * 2) * PARTS + part, top, real)
    tl.store(weights + (head * 2 + 1) * PARTS + part, total, real)
    element = tl.arange(0, mixed.shape[1])[None, :]
    tl.store(mixes + (head[:, None] * PARTS + part) * mixed.shape[1] + element, mixed, real[:, None])


@triton.jit
def _attend_one(
    mixes, weights, qkv, cache, angles, positions, slots, pages, scale,
    q_gain, q_eps, Q_SPAN: tl.constexpr, k_gain, k_eps, K_SPAN: tl.constexpr, v_gain, v_eps, V_SPAN: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, HALF: tl.constexpr,
    WINDOW: tl.constexpr, ROWS: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """One key head's queries against one part of the cache. Part 0 is the new token, which it also stores."""
    STRIDE: tl.constexpr = (PARTS - 1) * BLOCK
    let_next_start(OVERLAP)
    key_head, part = tl.program_id(0), tl.program_id(1)
    position = tl.load(positions)
    first = _begin(position, WINDOW, BLOCK) + (part - 1) * BLOCK
    page = tl.load(pages + tl.maximum(first, 0) // PAGE, first < position, 0)
    if first >= position:
        return
    member, element = tl.arange(0, ROWS), tl.arange(0, PADDED)[None, :]
    head, real = key_head * (QUERIES // KEYS) + member, member < QUERIES // KEYS
    state = empty(ROWS, PADDED)
    if part == 0:  # Triton 3.6 fails to compile `q_factors` that both branches use
        q_factors = factors(head[:, None], real[:, None], q_gain, Q_SPAN, angles, SIZE, PADDED, HALF)
        own = tl.full((1, 1), 0, tl.int32) + key_head
        k_factors = factors(own, own < KEYS, k_gain, K_SPAN, angles, SIZE, PADDED, HALF)
        key = entry(cache, tl.load(slots), key_head, KEYS, SIZE) + element
        wait(OVERLAP)
        v = normed_values(qkv + (QUERIES + KEYS) * SIZE, own, own < KEYS, v_gain, v_eps, V_SPAN, SIZE, PADDED)
        k = rotated(qkv + QUERIES * SIZE, own, own < KEYS, k_factors, k_eps, K_SPAN, SIZE, PADDED, HALF)
        q = rotated(qkv, head[:, None], real[:, None], q_factors, q_eps, Q_SPAN, SIZE, PADDED, HALF)
        tl.store(key, k, element < SIZE)
        tl.store(key + KEYS * PAGE * SIZE, v, element < SIZE)
        state = tl.sum(q * k, 1) * scale, state[1] + 1.0, state[2] + v
    else:
        q_factors = factors(head[:, None], real[:, None], q_gain, Q_SPAN, angles, SIZE, PADDED, HALF)
        block = page_block(cache, page, key_head, first, position, KEYS, SIZE, PADDED, BLOCK)
        page = tl.load(pages + (first + STRIDE) // PAGE, first + STRIDE < position, 0)
        wait(OVERLAP)
        q = rotated(qkv, head[:, None], real[:, None], q_factors, q_eps, Q_SPAN, SIZE, PADDED, HALF)
        rounded = q.to(cache.dtype.element_ty)
        state = absorb(state, rounded, block, first, position - WINDOW + 1 if WINDOW else None, position - 1, scale)
        for start in tl.range(first + STRIDE, position, STRIDE, num_stages=1):
            later = page_block(cache, page, key_head, start, position, KEYS, SIZE, PADDED, BLOCK)
            page = tl.load(pages + (start + STRIDE) // PAGE, start + STRIDE < position, 0)
            state = absorb(state, rounded, later, start, None, position - 1, scale)
    _store_part(mixes, weights, state, head, real, part, PARTS)


@triton.jit
def _attend_rows(
    y, mixes, weights, queries, cache, positions, pages, stride, scale,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    WINDOW: tl.constexpr, ROWS: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """One key head's queries of one row against one part of that row's cache."""
    key_head, part, row = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    position = tl.load(positions + row * stride)
    pages += row * stride
    begin = _begin(position, WINDOW, BLOCK)
    blocks = tl.cdiv(position + 1 - begin, BLOCK)
    member, element = tl.arange(0, ROWS), tl.arange(0, PADDED)[None, :]
    head, real = row * QUERIES + key_head * (QUERIES // KEYS) + member, member < QUERIES // KEYS
    own, inside = head[:, None] * SIZE + element, real[:, None] & (element < SIZE)
    wait(OVERLAP)
    q, state = tl.load(queries + own, inside, 0.0), empty(ROWS, PADDED)
    for index in range(blocks * part // PARTS, blocks * (part + 1) // PARTS):
        start = begin + index * BLOCK
        page = tl.load(pages + start // PAGE)
        block = page_block(cache, page, key_head, start, position + 1, KEYS, SIZE, PADDED, BLOCK)
        state = absorb(state, q, block, start, position - WINDOW + 1 if WINDOW else None, position, scale)
    let_next_start(OVERLAP)
    if PARTS == 1:
        tl.store(y + own, state[2] / state[1][:, None], inside)
    else:
        _store_part(mixes, weights, state, head, real, part, PARTS)


@triton.jit
def _join_parts(
    y, mixes, weights, positions, WINDOW: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    PARTS: tl.constexpr, BLOCK: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """`positions` is given for a lone token, whose parts without work write nothing."""
    let_next_start(OVERLAP)
    head = tl.program_id(0)
    part, element = tl.arange(0, PARTS)[:, None], tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    used = part < PARTS
    if positions is not None:
        position = tl.load(positions)
        used = _begin(position, WINDOW, BLOCK) + (part - 1) * BLOCK < position
    wait(OVERLAP)
    tops = tl.load(weights + head * 2 * PARTS + part, used, NOTHING)
    totals = tl.load(weights + (head * 2 + 1) * PARTS + part, used, 0.0)
    mixed = tl.load(mixes + (head * PARTS + part) * PADDED + element, used, 0.0)
    fading = tl.exp2(tops - tl.max(tops, 0, keep_dims=True))
    result = tl.sum(mixed * fading, 0, keep_dims=True) / tl.sum(totals * fading, 0, keep_dims=True)
    tl.store(y + head * SIZE + element, result, element < SIZE)


def _parts(x: Tensor, heads: Heads, parts: int) -> tuple[Tensor, Tensor]:
    count = x.shape[0] * heads.queries
    mixes = x.new_empty(count, parts, padded(heads.size), dtype=torch.float32)
    return mixes, x.new_empty(count, 2, parts, dtype=torch.float32)


def _group(heads: Heads) -> int:
    return 1 << (heads.queries // heads.keys - 1).bit_length()


def settings_for_one() -> list[Setting]:
    """What is worth timing for `attend_one`, the likeliest first."""
    shapes = (64, 32, 2), (64, 32, 1), (32, 64, 4), (32, 32, 2), (32, 32, 1), (64, 64, 4), (64, 32, 4)
    return [{"parts": parts, "block": block, "warps": warps} for parts, block, warps in shapes]


def attend_one(
    y: Tensor, qkv: Tensor, heads: Heads, cache: Tensor, rows: Rows, overlap: bool, setting: Setting
) -> None:
    """The parts take the blocks of the cache in turn."""
    assert qkv.is_contiguous() and cache.is_contiguous()
    parts, block, size = setting["parts"], setting["block"], padded(heads.size)
    (mixes, weights), rotary = _parts(qkv, heads, parts), rows.rotary[bool(heads.window)]
    _attend_one[heads.keys, parts](
        mixes, weights, qkv, cache, rotary, rows.positions, rows.slots, rows.pages, score_scale(heads.size),
        *norm_arguments(heads), heads.queries, heads.keys, heads.size, size,
        rotary.shape[2], heads.window, _group(heads), parts, block, overlap,
        num_warps=setting["warps"], launch_pdl=overlap,
    )  # fmt: skip
    _join_parts[heads.queries, size // 16](
        y, mixes, weights, rows.positions, heads.window, heads.size, size, parts, block, 16, overlap,
        num_warps=1, launch_pdl=overlap,
    )  # fmt: skip


def settings_for_rows(heads: Heads, rows: int, multiprocessors: int) -> list[Setting]:
    parts = 1
    while parts < 32 and rows * heads.keys * parts < 1.5 * multiprocessors:
        parts *= 2
    block = 64 if heads.size <= 256 else 32
    return [{"parts": parts, "block": block, "warps": 4, "stages": 3}]


def attend_rows(y: Tensor, q: Tensor, heads: Heads, cache: Tensor, rows: Rows, overlap: bool, setting: Setting) -> None:
    """The rows' own keys and values are in the cache already."""
    assert q.is_contiguous() and cache.is_contiguous()
    parts, block, size = setting["parts"], setting["block"], padded(heads.size)
    mixes, weights = _parts(q, heads, parts)
    _attend_rows[heads.keys, parts, q.shape[0]](
        y, mixes, weights, q, cache, rows.positions, rows.pages, rows.pages.stride(0), score_scale(heads.size),
        heads.queries, heads.keys, heads.size, size, heads.window, _group(heads), parts, block, overlap,
        num_warps=setting["warps"], num_stages=setting["stages"], launch_pdl=overlap,
    )  # fmt: skip
    if parts > 1:
        columns = min(size, 1024 // parts)
        _join_parts[len(mixes), size // columns](
            y, mixes, weights, None, None, heads.size, size, parts, 0, columns, overlap, num_warps=1, launch_pdl=overlap
        )
