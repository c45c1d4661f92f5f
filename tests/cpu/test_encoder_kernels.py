"""The vision encoder's ops in every variant against numpy, at awkward sizes."""

import numpy as np
import pytest

from tests.cpu.test_kernels import as_matrix, assert_close, noise, product, run
from tests.families.interpreter import softmax
from vlmchat.backends.cpu import matrix
from vlmchat.backends.cpu.matrix import Format
from vlmchat.backends.cpu.program import Program


def rotated(pool, weights):
    return as_matrix(Format.Q8_ROTATED, *weights.shape, matrix.quantize(pool.library, weights, Format.Q8_ROTATED))


def worst_row(got, wanted):
    return (np.linalg.norm(got - wanted, axis=1) / np.linalg.norm(wanted, axis=1)).max()


@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(15, 83, 765), (1, 40, 3), (131, 150, 4304)])
def test_rotated_products_bear_outliers_and_are_the_same_for_a_row_alone(pool, rows, outputs, inputs):
    x, weights, bias = noise(rows, inputs), noise(outputs, inputs, seed=1), noise(outputs)
    x[:, 1] *= 60  # a channel, which without the rotation would cost 5%
    x[rows // 2] *= 1e4  # a token
    x[0], weights[2] = 1, 0
    y = product(pool, x, rotated(pool, weights), bias, onto=noise(rows, outputs))
    assert worst_row(y - bias - noise(rows, outputs), x @ weights.T) < 0.025
    alone = product(pool, x[-1:], rotated(pool, weights), bias, onto=noise(rows, outputs)[-1:])
    np.testing.assert_array_equal(alone, y[-1:])


def test_no_rotated_sum_overflows_at_its_largest(pool):
    spikes = np.concatenate([np.eye(64, dtype=np.float32), -np.eye(64, dtype=np.float32)])  # each turns into 64 peaks
    got = product(pool, spikes, rotated(pool, spikes))
    np.testing.assert_allclose(got, spikes @ spikes.T, atol=0.01)


def attended(pool, qkv, size, windows, exact):
    program, y = Program(pool, qkv.shape[1], 0), np.zeros_like(qkv[0])
    program.attend_windows(y, qkv, size, windows, exact=exact)
    run(program)
    return y


@pytest.mark.parametrize("exact", [True, False], ids=["floats", "bytes"])
@pytest.mark.parametrize(
    ("heads", "size", "lengths"), [(2, 64, [193]), (3, 72, [1, 70, 33]), (2, 6, [5]), (1, 130, [64])]
)
def test_attention_stays_inside_its_windows(pool, heads, size, lengths, exact):
    rows, windows = sum(lengths), np.full((len(lengths), max(lengths) + 70 * (len(lengths) > 1)), -1)
    members = np.split(np.random.default_rng(0).permutation(rows), np.cumsum(lengths)[:-1])
    for window, own in zip(windows, members, strict=True):
        window[-len(own) :] = own
    means = noise(3, 1, heads * size) * np.float32([1, 20, 20])[:, None, None]  # which must cost no precision
    qkv = noise(3, rows, heads * size) + means
    wanted = np.empty((rows, heads, size))
    for own in members:
        q, k, v = qkv[:, own].astype(np.float64).reshape(3, -1, heads, size).transpose(0, 2, 1, 3)
        wanted[own] = (softmax(q @ k.transpose(0, 2, 1) / size**0.5) @ v).transpose(1, 0, 2)
    got, wanted = attended(pool, qkv, size, windows, exact), wanted.reshape(rows, -1)
    assert worst_row(got - means[2], wanted - means[2]) < (1e-4 if exact else 0.05)


def test_no_sum_of_attention_overflows_at_its_largest(pool):
    qkv = np.zeros((3, 128, 16), np.float32)
    qkv[2, :64], qkv[2, 64:] = 1, -1
    qkv[0, :, 0], qkv[1, :64, 0] = 1, 4  # so that the first block's equal weights count e times as much
    assert_close(attended(pool, qkv, 16, np.arange(128)[None], False), np.full((128, 16), np.tanh(0.5)), 1e-4)


def test_a_row_is_clipped_before_it_is_added(pool):
    program, (x, plus, y) = Program(pool, 3, 0), noise(3, 3, 37)
    program.rowwise(y, x, clip=(-0.5, 0.25), plus=plus)
    run(program)
    np.testing.assert_array_equal(y, x.clip(-0.5, 0.25) + plus)


@pytest.mark.parametrize("windows", [[[0, 1, 3]], [[0, 1, 1]], [[0, 1, -1]], [[0, 1, 2], [-1, -1, -1]]])
def test_wrong_windows_never_reach_c(pool, windows):
    with pytest.raises(ValueError, match="each row once"):
        attended(pool, noise(3, 3, 16), 16, np.array(windows), False)
