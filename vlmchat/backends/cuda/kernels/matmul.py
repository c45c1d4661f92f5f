"""Matrix product for several tokens on the tensor cores, with the bias, activation or residual sum after it.

Quantized weights are dequantized in registers, a tile at a time. The weights are the left operand, whose side must be
long, and the tokens the right, whose side may be short. A matrix with too few rows to occupy the card is split along
its inputs too (split-K): the last part to finish sums all of them in a fixed order, so that results repeat.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlmchat.backends.cuda.kernels import Setting
from vlmchat.backends.cuda.kernels.matvec import INTERPRETED
from vlmchat.backends.cuda.kernels.overlap import let_next_start, wait
from vlmchat.backends.cuda.kernels.packed import input_of, scale_and_minimum
from vlmchat.backends.cuda.kernels.rowwise import activated
from vlmchat.backends.cuda.matrix import FULL, Matrix
from vlmchat.families.spec import Activation

MANY = 128
"""Stands for any number of tokens above those of a decoding step."""
_MOST_SPLIT_TILES = 4096


class Routes(NamedTuple):
    """Which expert each row of a product takes."""

    order: Tensor
    """The rows, sorted by expert."""
    ends: Tensor
    """Where each expert's end among those."""
    most: int
    """No expert has more."""


@triton.jit
def _load(pointers, inside, MASKED: tl.constexpr):
    return tl.load(pointers, inside, 0) if MASKED else tl.load(pointers)


@triton.jit
def _by_word(table, row, start, ENTRIES: tl.constexpr, L: tl.constexpr, BLOCK: tl.constexpr):
    """`[rows, BLOCK]`: of a table with `ENTRIES` a row, the entry of each word from `start` on."""
    WORDS: tl.constexpr = L.length // ENTRIES
    # With fewer elements than threads, Triton would have every thread fetch all of them.
    COUNT: tl.constexpr = BLOCK // WORDS if BLOCK > WORDS else 2
    if BLOCK > WORDS:
        entry = start // BLOCK * COUNT + tl.arange(0, COUNT)[None, :]
    else:
        entry = (start + tl.arange(0, COUNT)[None, :] * (BLOCK // COUNT)) // WORDS
    found = tl.load(table + row[:, None] * ENTRIES + entry, entry < ENTRIES, 0)[:, :, None]
    return tl.reshape(tl.broadcast_to(found, (row.shape[0], COUNT, BLOCK // COUNT)), (row.shape[0], BLOCK))


@triton.jit
def _with_field(bits, words, plane, WIDTH: tl.constexpr, AT: tl.constexpr):
    """`bits`, with this plane's field of `words` from bit `AT` on."""
    left, mask = (AT - plane * WIDTH) & 31, (1 << WIDTH) - 1 << AT
    if INTERPRETED:
        bits |= (words << left | (words.to(tl.uint32) >> (32 - left).to(tl.uint32)).to(tl.int32)) & mask
    else:
        instructions: tl.constexpr = "shf.l.wrap.b32 $0, $1, $1, $2; lop3.b32 $0, $0, $3, $4, 0xEA;"
        bits = tl.inline_asm_elementwise(instructions, "=&r,r,r,r,r", [words, left, mask, bits], tl.int32, True, 1)
    return bits


@triton.jit
def _biased(words, high, plane, L: tl.constexpr):
    """`2^bits + q` in float32, made by rotating q to the top of a mantissa. A conversion is four times slower."""
    bits = _with_field(127 + L.bits << 23, words[:, None, :], plane, 32 // L.planes, 23 - L.bits)
    if L.bits % 4:
        bits = _with_field(bits, high[:, None, :].to(tl.int32), plane, L.bits - 4, 27 - L.bits)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _finish(
    y, bias, sums, token, real, first_output,
    OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr,
):  # fmt: skip
    """Write `sums`, which is `[tokens, outputs]`, to the rows `token` that are `real`."""
    TOKENS: tl.constexpr = sums.shape[0]
    ROWS: tl.constexpr = sums.shape[1]
    WIDTH: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    output = first_output + tl.arange(0, ROWS)[None, :]
    if bias is not None:
        sums += tl.load(bias + output, output < OUTPUTS, 0.0).to(tl.float32)
    if GATED:
        gate, value = tl.split(tl.reshape(sums, (TOKENS, ROWS // 2, 2)))
        sums, output = activated(gate, ACTIVATION, False) * value, first_output // 2 + tl.arange(0, ROWS // 2)[None, :]
    elif ACTIVATION is not None:
        sums = activated(sums, ACTIVATION, False)
    own, inside = y + token.to(tl.int64)[:, None] * WIDTH + output, real[:, None] & (output < WIDTH)
    if ADD:
        sums += tl.load(own, inside, 0.0).to(tl.float32)
    tl.store(own, sums, inside)


@triton.jit(do_not_specialize=["tokens"])
def _matmul(
    y, x, bias, partials, arrivals, counting, tokens, order, ends, values, high, scales, levels,
    L: tl.constexpr, SHARING: tl.constexpr, OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr, OVERLAP: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, SPLIT: tl.constexpr, JOINED: tl.constexpr,
):  # fmt: skip
    SHARE: tl.constexpr = (L.length + BLOCK * SPLIT - 1) // (BLOCK * SPLIT) * BLOCK
    RAGGED: tl.constexpr = SHARE * SPLIT * L.planes != L.inputs
    first_token, first_output, part = tl.program_id(0) * TOKENS, tl.program_id(1) * ROWS, tl.program_id(2)
    # Rows and tokens past the end repeat the last, and are not written.
    row = tl.minimum(first_output + tl.arange(0, ROWS), OUTPUTS - 1).to(tl.int64)
    token = first_token + tl.arange(0, TOKENS)
    if order is None:
        real, token = token < tokens, tl.minimum(token, tokens - 1)
    else:  # the third axis is then the expert, which has `OUTPUTS` rows of the matrix and a run of `order`
        before, end = tl.load(ends + part - 1, part > 0, 0), tl.load(ends + part)
        if before + first_token >= end:
            return
        real, token = before + token < end, tl.load(order + tl.minimum(before + token, end - 1))
        row, part = row + part * OUTPUTS, 0
    inputs = x + (token // SHARING).to(tl.int64)[None, :] * L.inputs
    # Triton keeps the weights in registers only if all that they are made from is loaded, so this is no `arange`.
    plane = tl.load(counting + tl.arange(0, JOINED))[None, :, None]
    wait(OVERLAP)

    sums = tl.zeros((ROWS, TOKENS), tl.float32)
    for step in range(SHARE // BLOCK):
        start = part * SHARE + step * BLOCK
        column = start + tl.arange(0, BLOCK)
        stored, inside = row[:, None] * L.length + column[None, :], column[None, :] < L.length
        tile = _load(values + stored, inside, RAGGED)
        if scales is None:
            sums = tl.dot(tile, _load(inputs + column[:, None], column[:, None] < L.inputs, RAGGED), sums)
        else:
            own_high = 0 if high is None else _load(high + stored, inside, RAGGED)
            own_scales = _by_word(scales, row, start, L.groups, L, BLOCK)
            own_levels = 0 if levels is None else _by_word(levels, row, start, L.length // 4, L, BLOCK)
            element = tl.arange(0, JOINED * BLOCK)[:, None]
            for first in tl.static_range(0, tl.constexpr(L.planes), JOINED):
                scale, minimum = scale_and_minimum(own_scales, own_levels, first // 4 if L.halves else 0, L)
                minimum -= scale * (1 << L.bits)
                word = start + element % BLOCK
                index = input_of(word, first + element // BLOCK, L)
                pointers, within = inputs + index, word < L.length
                if L.blocked:
                    pointers = tl.max_contiguous(tl.multiple_of(pointers, (8, 2)), (4, 1))
                operand = _load(pointers, within if L.blocked else within & (index < L.inputs), RAGGED)
                weights = _biased(tile, own_high, first + plane, L) * scale[:, None, :] + minimum[:, None, :]
                sums = tl.dot(tl.reshape(weights.to(operand.dtype), (ROWS, JOINED * BLOCK)), operand, sums)
    let_next_start(OVERLAP)  # only now, or the next kernel's programs would pile up where there is room first

    if SPLIT == 1:
        _finish(y, bias, tl.trans(sums), token, real, first_output, OUTPUTS, ACTIVATION, GATED, ADD)
    else:
        own = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        partials += own * SPLIT * ROWS * TOKENS + tl.arange(0, TOKENS)[:, None] * ROWS + tl.arange(0, ROWS)[None, :]
        tl.store(partials + part * ROWS * TOKENS, tl.trans(sums))
        tl.debug_barrier()
        if tl.atomic_add(arrivals + own, 1) == SPLIT - 1:
            total = tl.load(partials, cache_modifier=".cg")
            for other in tl.static_range(1, SPLIT):
                total += tl.load(partials + other * ROWS * TOKENS, cache_modifier=".cg")
            _finish(y, bias, total, token, real, first_output, OUTPUTS, ACTIVATION, GATED, ADD)
            tl.store(arrivals + own, 0)


def new_scratch(device: torch.device) -> tuple[Tensor, Tensor]:
    """How many parts of each tile have arrived, which is 0 again after every launch; and the numbers from 0."""
    counting = torch.arange(8, dtype=torch.int32, device=device)
    return counting.new_zeros(_MOST_SPLIT_TILES), counting


def settings(matrix: Matrix, tokens: int, multiprocessors: int) -> list[Setting]:
    """For 16, 32, 64 or `MANY` tokens. All fit the 99 KiB of shared memory that consumer cards give a program."""
    if tokens == MANY:
        return [{"tokens": 128, "rows": 128, "block": 16, "split": 1, "warps": 8, "stages": 2, "joined": 4}]
    block, split, stages = 128 // matrix.layout.planes, 1, 4 if tokens <= 32 else 3
    programs = multiprocessors * (0.9 if matrix.bits == FULL else 2.5)  # dequantizing has more latency to hide
    while split < 8 and -(-matrix.outputs // 64) * split < programs and 4 * block * split <= matrix.values.shape[1]:
        split *= 2
    usual = {"tokens": tokens, "rows": 64, "block": block, "split": split, "warps": 4, "stages": stages, "joined": 8}
    if matrix.layout.planes == 8 and split <= 2 and tokens <= 32 and matrix.layout.length % (32 * split) == 0:
        return [usual | {"block": 32, "stages": 3, "joined": 4}]  # a whole line of the cache from each row
    return [usual]


def matmul(
    y: Tensor,
    x: Tensor,
    matrix: Matrix,
    activation: Activation | None,
    gated: bool,
    add: bool,
    scratch: tuple[Tensor, Tensor],
    overlap: bool,
    setting: Setting,
    routes: Routes | None = None,
) -> None:
    """`y = activate(x @ matrix.T)`, or with `add`, `y += x @ matrix.T`.

    With `routes`, each row of `y` comes from one expert, and consecutive rows may share one of `x`.
    """
    assert x.is_contiguous() and y.is_contiguous() and matrix.values.is_contiguous()
    tokens, rows, split = setting["tokens"], setting["rows"], 1 if routes else setting["split"]
    outputs = matrix.outputs // len(routes.ends) if routes else matrix.outputs
    grid = (
        -(-(routes.most if routes else x.shape[0]) // tokens),
        -(-outputs // rows),
        len(routes.ends) if routes else split,
    )
    assert split == 1 or grid[0] * grid[1] <= _MOST_SPLIT_TILES
    partials = x.new_empty(grid[0] * grid[1] * split, rows * tokens, dtype=torch.float32) if split > 1 else None
    joined = min(setting["joined"], 4 if matrix.layout.halves else matrix.layout.planes)
    _matmul[grid](
        y, x, matrix.bias, partials, *scratch, x.shape[0], *(routes[:2] if routes else (None, None)),
        *matrix.arguments, y.shape[0] // x.shape[0], outputs, activation, gated, add, overlap,
        tokens, rows, setting["block"], split, joined,
        num_warps=setting["warps"], num_stages=setting["stages"], launch_pdl=overlap,
    )  # fmt: skip
