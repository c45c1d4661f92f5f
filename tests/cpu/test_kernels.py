"""Every op of every variant against numpy, at awkward sizes."""

import ml_dtypes
import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize, quantize

from tests.families.interpreter import ACTIVATIONS, rope, sigmoid, softmax
from vlmchat.backends.cpu import matrix
from vlmchat.backends.cpu.abi import PAGE_TOKENS
from vlmchat.backends.cpu.matrix import Format, Matrix
from vlmchat.backends.cpu.program import Normalizer, Program, Span, zeros
from vlmchat.families.quantization import Quantization, Quantized, SuperBlocks

FLOATS = {Format.F32: np.float32, Format.F16: np.float16, Format.BF16: ml_dtypes.bfloat16}
GGUFS = [each for each in Format if each != Format.Q8_ROTATED]


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def run(program):
    program.run([Span(0, np.arange(program.rows), 0)])


def as_matrix(format, outputs, inputs, *panels):
    parts = [array.reshape(-1).view(np.uint8) for kind in zip(*panels, strict=True) for array in kind]
    return Matrix(format, outputs, inputs, np.concatenate(parts), len(panels))


def random_quantized(format, outputs, inputs, seed=0):
    random, group, top = np.random.default_rng(seed), 16 if format.bits == 6 else 32, 2**format.bits
    q, zero = random.integers(0, top, (outputs, inputs), np.uint8), None if format.has_min else top // 2
    q[0], q[1] = top - 1, 0  # the largest sums
    scale, least = random.standard_normal((2, outputs, inputs // group)).astype(np.float16).astype(np.float32)
    blocks = None
    if format >= Format.Q4_K:
        levels = random.integers(-128 if zero else 0, 128 if zero else 64, (2, *scale.shape), np.int8)
        blocks = SuperBlocks(*levels, *random.standard_normal((2, outputs, inputs // 256)).astype(np.float16))
        scale = blocks.scale_q * np.repeat(blocks.scale, 256 // group, 1).astype(np.float32)
        least = blocks.min_q * -np.repeat(blocks.min, 256 // group, 1).astype(np.float32)
    blocks = blocks if format == format.kernel else None
    return Quantized(Quantization(format.bits, group, zero), q, scale, -zero * scale if zero else least, blocks)


def random_panels(format, outputs, inputs, seed=0):
    """And the weights that they stand for."""
    if format in FLOATS:
        weights = noise(outputs, inputs, seed=seed).astype(FLOATS[format])
        return matrix.pack_floats(weights), weights.astype(np.float64)
    weights = random_quantized(format, outputs, inputs, seed)
    assert matrix.format_for(weights) == format
    return matrix.pack_quantized(weights, format), weights.dequantize().astype(np.float64)


def on_the_grid(rows, width):
    """Activations that 8 bits hold exactly, each group with a scale of its own."""
    random = np.random.default_rng(rows)
    q = random.integers(-63, 64, (rows, -(-width // 32), 32))
    q[0] = [64, 63] * 16
    q[..., :2] = -127, 0
    return (q * 2.0 ** random.integers(-9, -5, (*q.shape[:2], 1))).reshape(rows, -1)[:, :width].astype(np.float32)


def product(pool, x, weights, bias=None, onto=None):
    program, y = Program(pool, len(x), 0), np.zeros((len(x), weights.outputs), np.float32) if onto is None else onto
    blocks = program.rowwise(x, x, quantize=weights.format)
    program.linear(y, blocks or x, weights, bias, accumulate=onto is not None)
    run(program)
    return y


def assert_close(got, wanted, tolerance=2e-6):
    np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * np.abs(wanted).max())


@pytest.mark.parametrize("format", GGUFS, ids=lambda format: format.name)
def test_products_are_exact_and_the_same_for_a_row_alone(pool, format):
    for rows, outputs, inputs in (15, 83, 768), (5, 7, 256), (70, 18, 6144):
        inputs -= 0 if format >= Format.Q4_K else 32 if format.quantized else 3
        panels, wanted = random_panels(format, outputs, inputs)
        weights, x, bias = as_matrix(format, outputs, inputs, panels), on_the_grid(rows, inputs), noise(outputs)
        y = product(pool, x, weights, bias, onto=noise(rows, outputs))
        assert_close(y, x @ wanted.T + bias + noise(rows, outputs), 1e-5)
        np.testing.assert_array_equal(product(pool, x[-1:], weights, bias, onto=noise(rows, outputs)[-1:]), y[-1:])


@pytest.mark.parametrize("format", [each for each in GGUFS if each.quantized], ids=lambda format: format.name)
def test_no_sum_overflows_at_its_largest(pool, format):
    (panels, wanted), x = random_panels(format, 2, 256), np.float32([[1], [-1]]).repeat(256, 1)
    got = product(pool, x, as_matrix(format, 2, 256, panels))
    np.testing.assert_allclose(got, x @ wanted.T, rtol=0.01)


@pytest.mark.parametrize("format", [Format.Q4_0, Format.Q5_0, Format.Q8_0], ids=lambda format: format.name)
def test_quantized_weights_are_closer_than_ggufs_own(pool, format):
    weights, kind = noise(37, 128) ** 3, GGMLQuantizationType[format.name]
    weights[3], weights[:, 77:] = 0, 0
    ours = as_matrix(format, 37, 77, matrix.quantize(pool.library, weights[:, :77], format))
    error = product(pool, np.eye(77, dtype=np.float32), ours).T - weights[:, :77]
    theirs = dequantize(quantize(weights, kind), kind) - weights
    assert np.linalg.norm(error) < np.linalg.norm(theirs) * (1.0 if format.bits == 8 else 0.97)
    assert not error[3].any()
    assert sum(format.panel_bytes(32)) == 16 * GGML_QUANT_SIZES[kind][1]


@pytest.mark.parametrize("activation", [*ACTIVATIONS, "sigmoid"])
@pytest.mark.parametrize("kind", ["rms", "layer"])
def test_norms_and_activations(pool, kind, activation):
    program, (x, plus, y), gate = Program(pool, 3, 0), noise(3, 3, 74) + 1, noise(3, 74) * 4
    gate[0, :2] = -1e4, 200
    weight, bias = noise(2, 37)
    program.rowwise(y, x, Normalizer(kind, 37, 0.1, weight, bias), gate=gate, activation=activation, plus=plus, scale=2)
    run(program)
    spans = x.reshape(-1, 37) - x.reshape(-1, 37).mean(1, keepdims=True) * (kind == "layer")
    normed = (spans / np.sqrt((spans**2).mean(1, keepdims=True) + 0.1) * weight + bias).reshape(3, 74)
    np.testing.assert_allclose(y, 2 * (normed * ACTIVATIONS.get(activation, sigmoid)(gate) + plus), 1e-5, 1e-5)


def test_rope_leaves_the_rest_of_a_head_alone(pool):
    program, x, table = Program(pool, 3, 0), noise(3, 100), noise(3, 38)
    program.rope(x, table, 50)
    run(program)
    assert_close(x, rope(noise(3, 100).reshape(3, 2, 50), *np.split(table, 2, 1)).reshape(3, 100))


def in_steps(program, inputs, y, cuts, until=None):
    """Feed one sequence's rows to their buffers, in steps that end at `cuts`. A stranger shares each step."""

    def memory():
        pages = [zeros(program.page_bytes, dtype=np.uint8) for _ in range(-(-(cuts[-1] + len(cuts)) // PAGE_TOKENS))]
        return pages, zeros(program.recurrent_size)

    own, other, results, until = memory(), memory(), [], np.arange(cuts[-1]) if until is None else until
    for index, (start, stop) in enumerate(zip([0, *cuts], cuts, strict=False)):
        for buffer, values in inputs:
            buffer[0], buffer[1 : 1 + stop - start] = 1, values[start:stop]
        program.run([Span(index, np.array([index]), 0, *other), Span(start, until[start:stop], 0, *own)])
        results.append(y[1 : 1 + stop - start].copy())
    return np.concatenate(results)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window", "format"),
    [(6, 2, 24, None, Format.F32), (7, 1, 80, 100, Format.F16), (2, 2, 512, 3, Format.F16), (4, 2, 6, 140, Format.F32)],
)
def test_attention_has_the_same_bits_however_it_is_cut(pool, heads, kv_heads, size, window, format):
    tokens = np.arange(300)
    until = np.where((tokens >= 120) & (tokens < 135), 134, tokens)  # a picture across two pages
    values = [noise(300, count * size, seed=seed) for seed, count in enumerate((heads, kv_heads, kv_heads))]
    program = Program(pool, 301, 400)
    (q, k, v), y = (np.zeros((301, each.shape[1]), np.float32) for each in values), program.buffer("y", heads * size)
    program.attend(y, q, program.append(k, v, size, format), window, bidirectional=True)
    inputs = list(zip((q, k, v), values, strict=True))
    whole = in_steps(program, inputs, y, [300], until)
    np.testing.assert_array_equal(
        in_steps(program, inputs, y, [1, 2, 120, 135, 250, 255, 256, 257, 262, 300], until), whole
    )

    q, k, v = (each.reshape(300, -1, size).transpose(1, 0, 2) for each in values)
    k, v = (np.repeat(each.astype(FLOATS[format]).astype(np.float32), heads // kv_heads, 0) for each in (k, v))
    seen = (tokens <= until[:, None]) & (tokens > tokens[:, None] - (window or 300))
    wanted = softmax(np.where(seen, q @ k.transpose(0, 2, 1) / size**0.5, -np.inf)) @ v
    assert_close(whole, wanted.transpose(1, 0, 2).reshape(300, -1), 1e-5)


def test_the_convolution_remembers_its_inputs_between_steps(pool):
    program, values, kernel = Program(pool, 10, 0), noise(9, 531), noise(531, 4)
    program.convolve(x := program.buffer("x", 531), kernel)
    whole = in_steps(program, [(x, values)], x, [9])
    np.testing.assert_array_equal(in_steps(program, [(x, values)], x, [1, 3, 4, 9]), whole)
    padded = np.pad(values, ((3, 0), (0, 0)))
    assert_close(whole, ACTIVATIONS["silu"](sum(padded[tap : tap + 9] * kernel[:, tap] for tap in range(4))))


def test_the_delta_rule_has_the_same_bits_however_it_is_cut(pool):
    values = [noise(9, 2 * 11), noise(9, 2 * 11, seed=1) / 4, noise(9, 4 * 41), noise(9, 8) * 9]
    program, decay, dt_bias = Program(pool, 10, 0), -np.abs(noise(4)) / 9, noise(4, seed=1)
    *qkv, ba, y = buffers = [np.zeros((10, width), np.float32) for width in (22, 22, 164, 8, 164)]
    program.delta(y, qkv, ba, decay, dt_bias, 11)
    inputs = list(zip(buffers, values, strict=False))
    whole = in_steps(program, inputs, y, [9])
    np.testing.assert_array_equal(in_steps(program, inputs, y, [1, 3, 4, 9]), whole)
    state = np.zeros((4, 11, 41))
    for got, q, k, v, ba in zip(whole, *values, strict=True):
        q, k = (np.repeat(each.reshape(2, 1, 11), 2, 0) for each in (q, k))
        state *= np.exp(decay * np.logaddexp(0, ba[4:] + dt_bias))[:, None, None]
        state += k.transpose(0, 2, 1) * sigmoid(ba[:4, None, None]) * (v.reshape(4, 1, 41) - k @ state)
        assert_close(got, (q @ state).ravel() / 11**0.5, 1e-5)


@pytest.mark.parametrize("format", [Format.F32, Format.Q4_K], ids=lambda format: format.name)
@pytest.mark.parametrize("rows", [1, 21])
def test_each_row_gets_its_best_experts(pool, format, rows):
    panels, wanted = zip(*(random_panels(format, 19, 256, seed) for seed in range(7)), strict=True)
    program, x, scores, scale = Program(pool, rows, 0), on_the_grid(rows, 256), noise(rows, 7), noise(7)
    with program.routed(scores, 3, scale) as routing:
        h, outputs = program.buffer("h", 256), program.buffer("outputs", 19)
        program.linear(outputs, program.rowwise(h, x, quantize=format) or h, as_matrix(format, 19, 256, *panels))
    program.combine(y := program.buffer("y", 19), outputs, routing)
    run(program)
    shares = softmax(np.where(scores >= np.sort(scores)[:, -3, None], scores, -np.inf)) * scale
    assert_close(y, np.einsum("re,eoi,ri->ro", shares, np.stack(wanted), x), 1e-5)
    scores[:] = np.nan  # a broken model still stays inside its buffers
    run(program)


def test_wrong_shapes_never_reach_c(pool):
    program, x = Program(pool, 2, 128), noise(2, 32)
    weights = as_matrix(Format.Q4_0, 16, 64, random_panels(Format.Q4_0, 16, 64)[0])
    layer, page = program.append(x, x, 16, Format.F16), zeros(program.page_bytes, dtype=np.uint8)
    for wrong in (
        lambda: program.rowwise(x, noise(2, 33)),
        lambda: program.rowwise(x, noise(1, 32)),
        lambda: program.rowwise(x, x.astype(np.float64)),
        lambda: program.rowwise(x, x, Normalizer("rms", 16, 0.1, noise(15))),
        lambda: program.linear(noise(2, 16), program.rowwise(x, x, quantize=Format.Q4_0), weights),
        lambda: program.linear(noise(2, 16), noise(2, 64), weights),
        lambda: program.attend(noise(2, 48), noise(2, 48), layer),
        lambda: program.rope(x, noise(2, 18), 16),
        lambda: Matrix(Format.Q4_0, 17, 64, weights.data),
        lambda: program.run([Span(0, np.arange(3), 0, [page])]),
        lambda: program.run([Span(127, np.arange(127, 129), 0, [page])]),
        lambda: program.run([Span(0, np.array([1, 2]), 0, [page])]),
        lambda: program.run([Span(0, np.arange(2), 0, [page[1:]])]),
    ):
        with pytest.raises(ValueError):
            wrong()
