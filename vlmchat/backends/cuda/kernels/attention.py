"""Flash attention for many queries: within each tile of a picture, and for prefill over the paged KV cache."""

import triton
import triton.language as tl
from torch import Tensor

from vlmchat.backends.cuda.batch import Spans
from vlmchat.backends.cuda.kernels import Setting
from vlmchat.backends.cuda.kernels.rope import PAGE, entry, padded
from vlmchat.backends.cuda.kernels.softmax import absorb, empty, load_block, score_scale
from vlmchat.backends.cuda.weights import Heads


def setting(size: int, paged: bool) -> Setting:
    """These fit the 99 KiB of shared memory that consumer cards give a program."""
    if size > 256:
        return {"rows": 16, "block": 32, "warps": 4, "stages": 1}
    return {"rows": 64, "block": 64 if size <= 128 else 32, "warps": 4, "stages": 3 if size <= 64 or paged else 2}


@triton.jit(do_not_specialize=["tokens"])
def _attend_tiles(
    y, queries, keys, values, tokens, scale,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr, HEADS: tl.constexpr,
    SIZE: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    first, head, before = tl.program_id(0) * ROWS, tl.program_id(1) * SIZE, tl.program_id(2).to(tl.int64) * tokens
    q = load_block(queries + (before + first) * Q_STRIDE + head, tokens - first, Q_STRIDE, SIZE, PADDED, ROWS)
    keys += before * K_STRIDE + head
    values += before * V_STRIDE + head
    state, whole = empty(ROWS, PADDED), tokens // BLOCK * BLOCK
    for start in range(0, whole, BLOCK):
        k = load_block(keys + start * K_STRIDE, None, K_STRIDE, SIZE, PADDED, BLOCK)
        v = load_block(values + start * V_STRIDE, None, V_STRIDE, SIZE, PADDED, BLOCK)
        state = absorb(state, q, (k, v), start, None, None, scale)
    for start in tl.range(whole, tokens, BLOCK, num_stages=1):
        k = load_block(keys + start * K_STRIDE, tokens - start, K_STRIDE, SIZE, PADDED, BLOCK)
        v = load_block(values + start * V_STRIDE, tokens - start, V_STRIDE, SIZE, PADDED, BLOCK)
        state = absorb(state, q, (k, v), start, None, tokens - 1, scale)
    token, element = first + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    own = (before + token) * HEADS * SIZE + head + element
    tl.store(y + own, state[2] / state[1][:, None], (token < tokens) & (element < SIZE))


def attend_tiles(q: Tensor, k: Tensor, v: Tensor, heads: Heads, tiles: int, setting: Setting) -> Tensor:
    """Each of q, k and v is `[tiles * tokens, width]`, and may be a slice of wider rows."""
    assert heads.queries == heads.keys
    y, tokens, rows = q.new_empty(q.shape), q.shape[0] // tiles, setting["rows"]
    _attend_tiles[-(-tokens // rows), heads.queries, tiles](
        y, q, k, v, tokens, score_scale(heads.size), q.stride(0), k.stride(0), v.stride(0), heads.queries,
        heads.size, padded(heads.size), rows, setting["block"],
        num_warps=setting["warps"], num_stages=setting["stages"],
    )  # fmt: skip
    return y


@triton.jit
def page_block(
    cache, page, key_head, start, length,
    KEYS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The keys and values from cache position `start` on, which is in `page`. They are zeros from `length` on."""
    keys = entry(cache, page * PAGE, key_head, KEYS, SIZE) + (start - start // PAGE * PAGE) * SIZE
    if length is None:
        k = load_block(keys, None, SIZE, SIZE, PADDED, BLOCK)
        v = load_block(keys + KEYS * PAGE * SIZE, None, SIZE, SIZE, PADDED, BLOCK)
    else:
        k = load_block(keys, length - start, SIZE, SIZE, PADDED, BLOCK)
        v = load_block(keys + KEYS * PAGE * SIZE, length - start, SIZE, SIZE, PADDED, BLOCK)
    return k, v


@triton.jit(do_not_specialize=["page_stride"])
def _attend_spans(
    y, queries, cache, extents, pages, page_stride, attend_until, scale,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, WINDOW: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * ROWS  # the longest programs start first
    head, span = tl.program_id(1), tl.program_id(2)
    offset, tokens, length = (
        tl.load(extents + 3 * span),
        tl.load(extents + 3 * span + 1),
        tl.load(extents + 3 * span + 2),
    )
    if first >= tokens:
        return
    pages += span * page_stride
    token, element = first + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    own, inside = ((offset + token) * QUERIES + head) * SIZE + element, (token < tokens) & (element < SIZE)
    q, key_head, before = tl.load(queries + own, inside, 0.0), head // (QUERIES // KEYS), length - tokens
    whole, last = (before + first) // BLOCK * BLOCK, tl.load(attend_until + offset + token, token < tokens, 0)
    # Only the blocks at the two ends are hidden from some of the queries.
    state, begin, earliest = empty(ROWS, PADDED), 0, before + token - WINDOW + 1 if WINDOW else None
    if WINDOW:
        begin = tl.minimum(tl.cdiv(tl.maximum(before + first + ROWS - WINDOW, 0), BLOCK) * BLOCK, whole)
        for start in tl.range(tl.maximum(before + first - WINDOW + 1, 0) // BLOCK * BLOCK, begin, BLOCK, num_stages=1):
            block = page_block(cache, tl.load(pages + start // PAGE), key_head, start, None, KEYS, SIZE, PADDED, BLOCK)
            state = absorb(state, q, block, start, earliest, None, scale)
    for start in range(begin, whole, BLOCK):
        block = page_block(cache, tl.load(pages + start // PAGE), key_head, start, None, KEYS, SIZE, PADDED, BLOCK)
        state = absorb(state, q, block, start, None, None, scale)
    for start in tl.range(whole, tl.max(last) + 1, BLOCK, num_stages=1):
        block = page_block(cache, tl.load(pages + start // PAGE), key_head, start, length, KEYS, SIZE, PADDED, BLOCK)
        state = absorb(state, q, block, start, earliest, last, scale)
    tl.store(y + own, state[2] / state[1][:, None], inside)


def attend_spans(q: Tensor, heads: Heads, cache: Tensor, spans: Spans, setting: Setting) -> Tensor:
    assert q.is_contiguous() and cache.is_contiguous()
    y, rows = q.new_empty(q.shape), setting["rows"]
    last = spans.attend_until if heads.bidirectional else spans.positions
    _attend_spans[-(-max(tokens for _, tokens, _ in spans.extents) // rows), heads.queries, len(spans.extents)](
        y, q, cache, spans.device_extents, spans.pages, spans.pages.stride(0), last,
        score_scale(heads.size), heads.queries, heads.keys, heads.size, padded(heads.size), heads.window,
        rows, setting["block"], num_warps=setting["warps"], num_stages=setting["stages"],
    )  # fmt: skip
    return y
