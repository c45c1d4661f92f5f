import numpy as np
import pytest

from vlmchat.backends.onnx import quantize
from vlmchat.backends.onnx.layers import Layers, Scheme
from vlmchat.backends.ort.graph import Graph
from vlmchat.backends.ort.session import open_session


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def row_errors(tmp_path, x, weight, scheme):
    """Of each token's product in the real runtime, relative to the exact one."""
    with (tmp_path / "layer.data").open("wb") as data:
        graph = Graph(data)
        graph.output("y", Layers(graph, None).product(graph.input("x", np.float32, x.shape), weight, None, scheme))
        graph.save(tmp_path / "layer.onnx")
    (y,) = open_session(tmp_path / "layer.onnx", 1).run(None, {"x": x})
    exact = x.astype(np.float64) @ weight.T
    return (np.linalg.norm(y - exact, axis=-1) / np.linalg.norm(exact, axis=-1))[0]


def test_byte_products_do_not_saturate_at_their_worst(tmp_path):
    x, weight = np.ones((1, 8, 64), np.float32), np.ones((16, 64), np.float32)
    assert row_errors(tmp_path, x, weight, Scheme(8)).max() < 0.01


def test_one_huge_token_does_not_blur_the_others(tmp_path):
    x = noise(1, 8, 128)
    x[0, 0] *= 1000
    assert row_errors(tmp_path, x, noise(64, 128), Scheme(8))[1:].min() > 0.5
    assert row_errors(tmp_path, x, noise(64, 128), Scheme(8, by_row=True)).max() < 0.03


def test_one_huge_channel_does_not_blur_the_others(tmp_path):
    x, weight = noise(1, 8, 128), noise(64, 128, seed=1)
    x[..., 5], weight[:, 5] = 100, 0
    plain, rotated = (row_errors(tmp_path, x, weight, Scheme(8, rotation)).mean() for rotation in (1, 64))
    assert rotated < plain * 0.9


@pytest.mark.parametrize("inputs", [128, 40, 7])
def test_4_bit_products_are_close_at_any_width(tmp_path, inputs):
    assert row_errors(tmp_path, noise(1, 4, inputs), noise(64, inputs, seed=1), Scheme(4, 32, group=32)).max() < 0.12


def test_zero_weights_stay_zero():
    zeros = np.zeros((2, 32), np.float32)
    integers, scales = quantize.to_8bit(zeros)
    assert not integers.any() and np.isfinite(scales).all()
    assert not quantize.to_4bit(zeros, 32)[1].any()
