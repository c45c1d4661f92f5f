"""Matrix-vector product for one token, with the norm before it and the bias, activation or residual sum after it.

Decoding spends nearly all its time here, bound by reading the weights. A program owns a few rows; a thread reads 16
bytes of each at a time and sums in float32, or in integers within a group of quantized weights.
"""

import triton
import triton.language as tl
from torch import Tensor

from vlmchat.backends.cuda.kernels import Setting
from vlmchat.backends.cuda.kernels.overlap import let_next_start, wait
from vlmchat.backends.cuda.kernels.rowwise import activated, scale_and_minimum
from vlmchat.backends.cuda.matrix import FULL, Matrix
from vlmchat.backends.cuda.weights import NormWeights
from vlmchat.families.spec import Activation

_SHAPES = {
    FULL: ((8, 4), (4, 8), (8, 8), (16, 8), (4, 4), (8, 2), (2, 4), (2, 8), (2, 1)),
    8: ((8, 4), (4, 4), (8, 2), (8, 8), (4, 8), (16, 4), (8, 1), (8, 16)),
    4: ((8, 2), (8, 4), (4, 2), (8, 1), (16, 1), (8, 8), (16, 2), (4, 8)),
}
"""A program's rows and warps, by bits: those that won somewhere on an H200."""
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
def _tile(
    values, scales, left, start,
    LENGTH: tl.constexpr, GROUPS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, THREADS: tl.constexpr,
):  # fmt: skip
    """The stored elements from `start` on of up to `left` rows, and the scales of each thread's share."""
    row, column = tl.arange(0, ROWS)[:, None], start + tl.arange(0, BLOCK)[None, :]
    tile = tl.load(values + row * LENGTH + column, (row < left) & (column < LENGTH), 0, eviction_policy="evict_first")
    pairs = 0
    if scales is not None:
        # Read as one flat vector, each scale arrives in the thread that needs it and not through shared memory.
        owner, thread = tl.arange(0, ROWS * THREADS) // THREADS, tl.arange(0, ROWS * THREADS) % THREADS
        group = (start // 4 + thread) // (LENGTH // GROUPS // 4)
        pairs = tl.reshape(
            tl.load(scales + owner * GROUPS + group, (owner < left) & (group < GROUPS), 0), ROWS, THREADS
        )
    return tile, pairs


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
    """`total` plus two int16 times the two bytes in the `lo` or `hi` half of `q`, which is one instruction."""
    if INTERPRETED:
        half = q if HALF == "lo" else q >> 16
        total += (shorts << 16 >> 16) * (half & 255) + (shorts >> 16) * (half >> 8 & 255)
    else:
        instruction: tl.constexpr = "dp2a." + HALF + ".s32.u32 $0, $1, $2, $3;"
        total = tl.inline_asm_elementwise(instruction, "=r,r,r,r", [shorts, q, total], tl.int32, True, 1)
    return total


@triton.jit
def _quantized_products(
    words, pairs, x, gain, word, INPUTS: tl.constexpr, WORDS: tl.constexpr, BITS: tl.constexpr, THREADS: tl.constexpr
):
    """Each thread's sums of weights times inputs, and the inputs' squares.

    Converting q to floats is too slow to keep up with memory. So a thread rounds its 16 or 32 inputs to int16, in
    units of 1/32767 of their largest, and multiplies q as it is stored.
    """
    planes, squares, largest = (), tl.zeros(word.shape, tl.float32), tl.full(word.shape, 1e-30, tl.float32)
    for plane in tl.static_range(32 // BITS):
        column = plane * WORDS + word
        inputs, squared = _inputs(x, gain, column, (word < WORDS) & (column < INPUTS))
        planes += (inputs,)  # type: ignore[assignment]  # Triton takes no annotation for a tuple
        squares += squared
        largest = tl.maximum(largest, tl.abs(inputs))
    unit = tl.max(tl.reshape(largest, (1, THREADS, 4)), 2) * (1 / 32767)
    factor = tl.reshape(tl.broadcast_to((1 / unit)[:, :, None], (1, THREADS, 4)), word.shape)
    products, sums = tl.zeros(words.shape, tl.int32), tl.zeros(word.shape, tl.int32)
    ones = tl.full(word.shape, 0x01010101, tl.int32)
    IN_BYTE: tl.constexpr = 8 // BITS
    for n in tl.static_range(IN_BYTE):
        q = words if BITS == 8 else words >> 4 * n & 0x0F0F0F0F
        low = _two_shorts(planes[n] * factor, planes[n + IN_BYTE] * factor)
        high = _two_shorts(planes[n + 2 * IN_BYTE] * factor, planes[n + 3 * IN_BYTE] * factor)
        products = _add_products(_add_products(products, low, q, "lo"), high, q, "hi")
        sums = _add_products(_add_products(sums, low, ones, "lo"), high, ones, "hi")
    scale, minimum = scale_and_minimum(pairs)
    return (_by_thread(products, THREADS) * scale + _by_thread(sums, THREADS) * minimum) * unit, squares


@triton.jit
def _matvec(
    y, x, gain, values, scales, bias, eps, experts, TOP_K: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, LENGTH: tl.constexpr, GROUPS: tl.constexpr, BITS: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr, OVERLAP: tl.constexpr,
    ROWS: tl.constexpr, THREADS: tl.constexpr,
):  # fmt: skip
    BLOCK: tl.constexpr = THREADS * (8 if scales is None else 4)
    let_next_start(OVERLAP)
    program = tl.program_id(0)
    output = program * ROWS + tl.arange(0, ROWS)
    left = OUTPUTS - program * ROWS if OUTPUTS % ROWS else ROWS
    real = tl.arange(0, ROWS) < left
    if experts is not None:  # each of a token's experts has programs of its own, and `OUTPUTS` rows of the matrix
        pair = tl.program_id(1)
        expert = tl.load(experts + pair)
        values += expert * OUTPUTS * LENGTH
        if scales is not None:
            scales += expert * OUTPUTS * GROUPS
        x += pair // TOP_K * INPUTS
        y += pair * (OUTPUTS // 2 if GATED else OUTPUTS)
    values += program.to(tl.int64) * ROWS * LENGTH
    if scales is not None:
        scales += program * ROWS * GROUPS
    tile, pairs = _tile(values, scales, left, 0, LENGTH, GROUPS, ROWS, BLOCK, THREADS)
    offset = tl.zeros((ROWS,), tl.float32) if bias is None else tl.load(bias + output, real, 0.0).to(tl.float32)

    wait(OVERLAP)
    if ADD:
        offset += tl.load(y + output, real, 0.0).to(tl.float32)
    sums, squares = tl.zeros((ROWS, THREADS), tl.float32), tl.zeros((1, THREADS), tl.float32)
    for start in tl.range(0, LENGTH, BLOCK, num_stages=1):
        column = start + tl.arange(0, BLOCK)[None, :]
        if scales is None:
            inputs, squared = _inputs(x, gain, column, column < INPUTS)
            products = _by_thread(tile.to(tl.float32) * inputs, THREADS)
        else:
            products, squared = _quantized_products(tile, pairs, x, gain, column, INPUTS, LENGTH, BITS, THREADS)
        sums += products
        squares += _by_thread(squared, THREADS)
        tile, pairs = _tile(values, scales, left, start + BLOCK, LENGTH, GROUPS, ROWS, BLOCK, THREADS)

    result = tl.sum(sums, 1)
    if gain is not None:
        result *= tl.rsqrt(tl.sum(squares, 1) / INPUTS + eps)
    result += offset
    if ACTIVATION is not None:
        result = activated(result, ACTIVATION, GATED)
    if GATED:
        output = program * (ROWS // 2) + tl.arange(0, ROWS // 2)
        real = output < OUTPUTS // 2
    tl.store(y + output, result, real)


def settings(matrix: Matrix) -> list[Setting]:
    """What is worth timing for this matrix, the likeliest first."""
    threads = -(-matrix.values.shape[1] // (8 if matrix.bits == FULL else 4))
    return [{"rows": rows, "warps": warps} for rows, warps in _SHAPES[matrix.bits] if 16 * warps < max(threads, 32)]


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
) -> None:
    """`y = activate(matrix @ norm(x))` for an RMS norm, or with `add`, `y += matrix @ x`."""
    assert x.is_contiguous() and matrix.values.is_contiguous() and not (norm and norm.centred)
    rows, warps = setting["rows"], setting["warps"]
    _matvec[-(-matrix.outputs // rows),](
        y, x, norm.gain if norm else None, matrix.values, matrix.scales, matrix.bias, norm.eps if norm else 0.0,
        None, 0, matrix.outputs, matrix.inputs, matrix.values.shape[1],
        0 if matrix.scales is None else matrix.scales.shape[1], matrix.bits, activation, gated, add, overlap,
        rows, 32 * warps, num_warps=warps, launch_pdl=overlap,
    )  # fmt: skip


def expert_matvec(
    y: Tensor, x: Tensor, matrix: Matrix, count: int, experts: Tensor, activation: Activation | None, setting: Setting
) -> None:
    """Row i of `y` comes from the i-th of `experts`. Consecutive rows share one of `x`. An activation is gated."""
    assert x.is_contiguous() and experts.is_contiguous() and experts.dtype.itemsize == 8
    rows, warps, outputs = setting["rows"], setting["warps"], matrix.outputs // count
    _matvec[-(-outputs // rows), len(y)](
        y, x, None, matrix.values, matrix.scales, None, 0.0, experts, len(y) // len(x),
        outputs, matrix.inputs, matrix.values.shape[1], 0 if matrix.scales is None else matrix.scales.shape[1],
        matrix.bits, activation, activation is not None, False, False, rows, 32 * warps, num_warps=warps,
    )  # fmt: skip
