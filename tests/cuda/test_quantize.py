"""Quantized weights stay near the whole ones. `benchmarks.gpu.quality` measures how near on real weights."""

import numpy as np
import pytest

from tests.cuda.running import asking, built, distance, logits
from tests.tiny import tiny_folder
from vlmchat.families import open_family

torch = pytest.importorskip("torch")

from vlmchat.backends.cuda import limits, quantize, quantize_model  # noqa: E402
from vlmchat.backends.cuda.engine_files import EngineFiles  # noqa: E402
from vlmchat.backends.cuda.matrix import Matrix, dequantize  # noqa: E402


@pytest.mark.parametrize(("bits", "most"), [(8, 0.008), (4, 0.1)])
@pytest.mark.parametrize("inputs", [76, 256, 576])
def test_dequantizing_gives_back_each_weight_in_its_place(bits, most, inputs):
    torch.manual_seed(0)
    weights = torch.randn(9, inputs) * torch.logspace(-6, 2, 9)[:, None]
    weights[3] = 0
    restored = dequantize(quantize.round_to_nearest(Matrix(weights, inputs), bits), torch.float32)
    assert ((restored - weights).norm(dim=1) <= most * weights.norm(dim=1)).all()


def test_gptq_beats_rounding_on_inputs_that_it_has_not_seen():
    torch.manual_seed(0)
    matrix, mixing = Matrix(torch.randn(32, 200), 200), torch.randn(200, 200) * torch.logspace(0, -2, 200)[:, None]
    seen, unseen = torch.randn(2, 600, 200) @ mixing

    def error(quantized):
        return (unseen @ (dequantize(quantized, torch.float32) - matrix.values).T).norm()

    assert error(quantize.gptq(matrix, 4, seen)) < 0.8 * error(quantize.round_to_nearest(matrix, 4))


@pytest.mark.parametrize("name", ["qwen3_vl", "internvl"])
def test_a_quantized_model_with_a_large_tower_follows_the_whole_one(name, tmp_path, monkeypatch):
    monkeypatch.setattr(quantize_model, "_LARGE_TOWER", {8: 0, 4: 0})
    found = {}
    for weights in ("full", "8bit", "4bit"):
        (tmp_path / weights).mkdir()
        loop = built(tiny_folder(name), tmp_path / weights, weights=weights)
        found[weights] = logits(loop, asking(detail="auto"))
    assert 0 < distance(found["8bit"], found["full"]) < 0.04 < distance(found["4bit"], found["full"]) < 0.45
    assert (
        EngineFiles.open(tmp_path / "4bit").quantized[loop.runner.family.vision.blocks[0].mlp.up.modules[0]]["bits"]
        == 4
    )


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4"])
def test_calibration_passes_through_recurrent_layers_experts_and_shared_caches(name, tmp_path):
    loop = built(tiny_folder(name), tmp_path, weights="4bit")
    planned = {linear.modules[0]: bits for linear, bits in quantize_model.plan(loop.runner.family, 4).items()}
    assert {module: each["bits"] for module, each in EngineFiles.open(tmp_path).quantized.items()} == planned
    assert all(
        getattr(layer.ffn, "router", None) is None or layer.ffn.router.bits == 16
        for layer in loop.runner.decoder.layers
    )
    assert 4 in planned.values() and np.isfinite(logits(loop, asking())).all()


def test_the_vocabulary_keeps_8_bits_and_a_small_tower_stays_whole():
    family = open_family(tiny_folder("llava"))
    plan = quantize_model.plan(family, 4)
    assert (plan[family.decoder.head], plan[family.decoder.blocks[0].mlp.up]) == (8, 4)
    assert family.vision.blocks[0].mlp.up not in plan


@pytest.mark.parametrize("weights", ["8bit", "4bit"])
def test_the_memory_limit_counts_the_bytes_that_are_loaded(weights, tmp_path, monkeypatch):
    for bits in (8, 4):  # so that no row of this narrow model is padded
        monkeypatch.setitem(limits.GROUP, bits, 32)
    runner = built(tiny_folder("llava"), tmp_path, weights=weights).runner
    loaded = [
        runner.decoder.head,
        *(m for x in runner.decoder.layers for m in (*x.mixer.qkv, x.mixer.out, x.ffn.up, x.ffn.down)),
    ]
    assert limits.bytes_a_token(runner.family, weights, 0) == pytest.approx(sum(m.nbytes for m in loaded), rel=0.05)
