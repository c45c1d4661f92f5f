"""Matrix-vector products for one or two tokens, with the norm before and the bias, activation or residual after.

Decoding spends nearly all its time here, bound by reading the weights. A program owns a few rows; a thread reads 16
bytes of each at a time and sums in float32, or in integers within a group of quantized weights.
"""
# Triton takes no annotation for a tuple.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl
from torch import Tensor

from vlmchat.backends.cuda.kernels import Setting
from vlmchat.backends.cuda.kernels.overlap import let_next_start, wait
from vlmchat.backends.cuda.kernels.packed import input_of, scale_and_minimum
from vlmchat.backends.cuda.kernels.rowwise import activated
from vlmchat.backends.cuda.matrix import FULL, Matrix
from vlmchat.backends.cuda.weights import NormWeights
from vlmchat.families.spec import Activation

_SHAPES = {
    1: ((8, 4), (4, 8), (8, 8), (16, 8), (4, 4), (8, 2), (2, 4), (2, 8), (2, 1)),
    4: ((8, 4), (4, 4), (8, 2), (8, 8), (4, 8), (16, 4), (8, 1), (8, 16)),
    8: ((8, 2), (8, 4), (4, 2), (8, 1), (16, 1), (8, 8), (16, 2), (4, 8)),
}
"""A program's rows and warps, by planes: those that won somewhere on an H200."""
_REGISTERS = 128
"""A thread's budget that is tried too. Unless it is given one, the assembler may save registers by loading later."""
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _by_thread(x, THREADS: tl.constexpr):
    """`[rows, columns]` summed to `[rows, THREADS]`, which takes no exchange between threads."""
    return tl.sum(tl.reshape(x, (x.shape[0], THREADS, x.shape[1] // THREADS)), 2)


@triton.jit
def _inputs(x, gain, column, inside):
    """These inputs times their gains, and their squares. The norm's divisor is applied to the finished sums."""
    values = tl.load(x + column, inside, 0.0).to(tl.float32)
    squares = values * values
    if gain is not None:
        values *= tl.load(gain + column, inside, 0.0).to(tl.float32)
    return values, squares


@triton.jit
def _entries(
    table, first, left, start, COUNT: tl.constexpr, L: tl.constexpr, ROWS: tl.constexpr, THREADS: tl.constexpr
):
    """`[ROWS, THREADS]`: of a table with `COUNT` entries a row, the one for each thread's four words."""
    # Read as one flat vector of single loads, each arrives in the thread that needs it and not through shared memory.
    owner, thread = tl.arange(0, ROWS * THREADS) // THREADS, tl.arange(0, ROWS * THREADS) % THREADS
    entry = (start // 4 + thread) // (L.length // COUNT // 4)
    pointers = tl.max_contiguous(table + first * COUNT + (owner * COUNT + entry), 1)
    return tl.reshape(tl.load(pointers, (owner < left) & (entry < COUNT), 0), ROWS, THREADS)


@triton.jit
def _tile(
    values, high, scales, levels, first, left, start,
    L: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, THREADS: tl.constexpr,
):  # fmt: skip
    """The stored elements from `start` on of up to `left` rows, and each thread's high bits, scales and levels."""
    row, column = tl.arange(0, ROWS)[:, None], start + tl.arange(0, BLOCK)[None, :]
    pointers = values + first * L.length + (row * L.length + column)
    tile = tl.load(pointers, (row < left) & (column < L.length), 0, eviction_policy="evict_first")
    own_high, own_scales, own_levels = 0, 0, 0
    if high is not None:
        by_thread = high.to(tl.pointer_type(tl.int32 if L.bits == 5 else tl.int64))
        own_high = _entries(by_thread, first, left, start, L.length // 4, L, ROWS, THREADS)
    if scales is not None:
        own_scales = _entries(scales, first, left, start, L.groups, L, ROWS, THREADS)
    if levels is not None:
        own_levels = _entries(levels, first, left, start, L.length // 4, L, ROWS, THREADS)
    return tile, own_high, own_scales, own_levels


@triton.jit
def _spread(high, EXTRA: tl.constexpr):
    """For each word, an int32 in which each byte starts with the high bits of that byte's two planes."""
    own = (high[:, :, None] >> tl.arange(0, 4)[None, None, :] * (8 * EXTRA)).to(tl.int32) & (1 << 8 * EXTRA) - 1
    own = tl.reshape(own, (high.shape[0], 4 * high.shape[1]))
    if EXTRA == 1:
        own |= own << 12
        own |= own << 6
    else:
        own = (own | own << 8) & 0x00FF00FF
        own |= own << 4
    return own


@triton.jit
def _two_shorts(low, high):
    """Two floats, rounded to int16, in one int32. Adding 1.5 * 2^23 leaves a float's integer in its lowest bits."""
    low, high = (low + 12582912.0).to(tl.int32, bitcast=True), (high + 12582912.0).to(tl.int32, bitcast=True)
    if INTERPRETED:
        both = low & 0xFFFF | high << 16
    else:
        both = tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, 0x5410;", "=r,r,r", [low, high], tl.int32, True, 1)
    return both


@triton.jit
def _add_products(total, shorts, q, HALF: tl.constexpr):
    """`total` plus two int16 times the two bytes in half 0 or 1 of `q`, which is one instruction."""
    if INTERPRETED:
        half = q >> 16 * HALF
        total += (shorts << 16 >> 16) * (half & 255) + (shorts >> 16) * (half >> 8 & 255)
    else:
        instruction: tl.constexpr = ("dp2a.hi" if HALF else "dp2a.lo") + ".s32.u32 $0, $1, $2, $3;"
        total = tl.inline_asm_elementwise(instruction, "=r,r,r,r", [shorts, q, total], tl.int32, True, 1)
    return total


@triton.jit
def _quantized_products(tile, x, gain, word, L: tl.constexpr, THREADS: tl.constexpr):
    """Each thread's sums of weights times inputs, and the inputs' squares.

    Converting q to floats is too slow to keep up with memory. So a thread rounds its 16 or 32 inputs to int16, in
    units of 1/32767 of their largest, and multiplies q as it is stored.
    """
    planes, squares, largest = (), tl.zeros(word.shape, tl.float32), tl.full(word.shape, 1e-30, tl.float32)
    for plane in tl.static_range(tl.constexpr(L.planes)):
        column, inside = input_of(word, plane, L), word < L.length
        inputs, squared = _inputs(x, gain, column, inside if L.blocked else inside & (column < L.inputs))
        planes += (inputs,)
        squares += squared
        largest = tl.maximum(largest, tl.abs(inputs))
    unit = tl.max(tl.reshape(largest, (1, THREADS, 4)), 2) * (1 / 32767)
    factor = tl.reshape(tl.broadcast_to((1 / unit)[:, :, None], (1, THREADS, 4)), word.shape)
    words, high, scales, levels = tile
    products, sums = tl.zeros(words.shape, tl.int32), tl.zeros(word.shape, tl.int32)
    ones, total = tl.full(word.shape, 0x01010101, tl.int32), tl.zeros(scales.shape, tl.float32)
    IN_BYTE: tl.constexpr = L.planes // 4
    for half in tl.static_range(2):
        for n in tl.static_range(IN_BYTE):
            q = words if L.bits == 8 else words >> 4 * n & 0x0F0F0F0F
            if L.bits % 4:
                q |= _spread(high, L.bits - 4) << 4 - n * (L.bits - 4) & (0x10101010 if L.bits == 5 else 0x30303030)
            shorts = _two_shorts(planes[2 * half * IN_BYTE + n] * factor, planes[(2 * half + 1) * IN_BYTE + n] * factor)
            products, sums = _add_products(products, shorts, q, half), _add_products(sums, shorts, ones, half)
        if half or L.halves:
            scale, minimum = scale_and_minimum(scales, levels, half if L.halves else 0, L)
            total += _by_thread(products, THREADS) * scale + _by_thread(sums, THREADS) * minimum
            products, sums = tl.zeros_like(products), tl.zeros_like(sums)
    return total * unit, squares


@triton.jit
def _products(tile, x, gain, column, L: tl.constexpr, THREADS: tl.constexpr):
    if L.groups:
        products, squares = _quantized_products(tile, x, gain, column, L, THREADS)
    else:
        inputs, squares = _inputs(x, gain, column, column < L.inputs)
        products = _by_thread(tile[0].to(tl.float32) * inputs, THREADS)
    return products, squares


@triton.jit
def _matvec(
    y, x, gain, eps, bias, experts, values, high, scales, levels, L: tl.constexpr, SHARING: tl.constexpr,
    OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr, OVERLAP: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, THREADS: tl.constexpr,
):  # fmt: skip
    BLOCK: tl.constexpr = THREADS * (8 if scales is None else 4)
    WIDTH: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    let_next_start(OVERLAP)
    program = tl.program_id(0)
    first, output = program.to(tl.int64) * ROWS, program * ROWS + tl.arange(0, ROWS)
    left = OUTPUTS - program * ROWS if OUTPUTS % ROWS else ROWS
    real = tl.arange(0, ROWS) < left
    if experts is not None:  # each of a token's experts has programs of its own, and `OUTPUTS` rows of the matrix
        wait(OVERLAP)
        pair = tl.program_id(1)
        first += tl.load(experts + pair) * OUTPUTS
        x += pair // SHARING * L.inputs
        y += pair * WIDTH
    tile = _tile(values, high, scales, levels, first, left, 0, L, ROWS, BLOCK, THREADS)
    offset = tl.zeros((ROWS,), tl.float32) if bias is None else tl.load(bias + output, real, 0.0).to(tl.float32)

    wait(OVERLAP)
    offsets, sums, squares = (), (), ()
    for token in tl.static_range(TOKENS):
        own = offset + tl.load(y + token * WIDTH + output, real, 0.0).to(tl.float32) if ADD else offset
        offsets += (own,)
        sums += (tl.zeros((ROWS, THREADS), tl.float32),)
        squares += (tl.zeros((1, THREADS), tl.float32),)
    for start in tl.range(0, L.length, BLOCK, num_stages=1):
        column, new_sums, new_squares = start + tl.arange(0, BLOCK)[None, :], (), ()
        for token in tl.static_range(TOKENS):
            products, squared = _products(tile, x + token * L.inputs, gain, column, L, THREADS)
            new_sums += (sums[token] + products,)
            new_squares += (squares[token] + _by_thread(squared, THREADS),)
        sums, squares = new_sums, new_squares
        tile = _tile(values, high, scales, levels, first, left, start + BLOCK, L, ROWS, BLOCK, THREADS)

    if GATED:
        output = program * (ROWS // 2) + tl.arange(0, ROWS // 2)
        real = output < WIDTH
    for token in tl.static_range(TOKENS):
        result = tl.sum(sums[token], 1)
        if gain is not None:
            result *= tl.rsqrt(tl.sum(squares[token], 1) / L.inputs + eps)
        result += offsets[token]
        if ACTIVATION is not None:
            result = activated(result, ACTIVATION, GATED)
        tl.store(y + token * WIDTH + output, result, real)


def _threads(matrix: Matrix) -> int:
    """How many a whole row would occupy."""
    return -(-matrix.layout.length // (8 if matrix.bits == FULL else 4))


def settings(matrix: Matrix, tokens: int = 1) -> list[Setting]:
    """What is worth timing for this matrix, the likeliest first."""
    shapes = _SHAPES[matrix.layout.planes]
    if tokens > 1 and matrix.layout.planes == 8 and matrix.outputs >= 8192:
        shapes = ((8, 1),)
    found = [{"rows": rows, "warps": warps} for rows, warps in shapes if 16 * warps < max(_threads(matrix), 32)]
    return [found[0], found[0] | {"registers": _REGISTERS}, *found[1:]]


def matvec(
    y: Tensor,
    x: Tensor,
    matrix: Matrix,
    norm: NormWeights | None,
    activation: Activation | None,
    gated: bool,
    add: bool,
    overlap: bool,
    setting: Setting,
    experts: Tensor | None = None,
) -> None:
    """`y = activate(matrix @ norm(x))` for an RMS norm, or with `add`, `y += matrix @ x`.

    With `experts`, row i of `y` comes from the i-th of those, and consecutive rows may share one of `x`.
    """
    assert x.is_contiguous() and matrix.values.is_contiguous() and not (norm and norm.centred)
    rows, warps, outputs = setting["rows"], setting["warps"], y.shape[1] * (2 if gated else 1)
    tokens = len(y) if experts is None else 1
    _matvec[-(-outputs // rows), len(y) // tokens](
        y, x, norm.gain if norm else None, norm.eps if norm else 0.0, matrix.bias, experts, *matrix.arguments,
        len(y) // len(x), outputs, activation, gated, add, overlap,
        tokens, rows, 16 if _threads(matrix) <= 16 else 32 * warps,
        num_warps=warps, maxnreg=setting.get("registers"), launch_pdl=overlap,
    )  # fmt: skip
