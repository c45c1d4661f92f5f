"""Weights that come quantized keep their values and about their size, and what does not fit stays on the host."""

import gguf
import numpy as np
import pytest

from tests.cuda.running import DEVICES, asking, built, distance, loaded, logits, target
from tests.families.interpreter import Interpreter
from tests.tiny import tiny_folder
from tests.tiny.converted import write_converted
from vlmchat.engine.loop import EngineLoop
from vlmchat.families import open_family
from vlmchat.families.quantization import Quantization, Quantized, quantize
from vlmchat.families.spec import Linear
from vlmchat.families.tensors import Tensor

torch = pytest.importorskip("torch")

from tests.cuda.blocks import FLOATS, converted  # noqa: E402
from vlmchat.backends.cuda import convert, offload, runner  # noqa: E402
from vlmchat.backends.cuda.build import build  # noqa: E402
from vlmchat.backends.cuda.engine_files import EngineFiles  # noqa: E402
from vlmchat.backends.cuda.matrix import dequantize  # noqa: E402

CPU = torch.device("cpu")


@pytest.mark.parametrize("kind", FLOATS)
def test_ggufs_blocks_keep_their_values_and_their_size(kind, monkeypatch):
    monkeypatch.setattr(convert, "_WEIGHTS_AT_ONCE", 3 * 768)
    matrix, (weights,) = converted([kind], 7, 768, CPU)
    np.testing.assert_allclose(dequantize(matrix, torch.float32), weights, rtol=1e-6, atol=1e-8)
    size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    assert matrix.nbytes <= 1.03 * weights.size / size * block_bytes


@pytest.mark.parametrize("kinds", [("Q4_K", "Q5_K"), ("Q4_K", "Q6_K"), ("Q4_0", "Q8_0")])
def test_gates_and_values_of_different_types_keep_their_values(kinds):
    matrix, weights = converted(kinds, 3, 256, CPU, gated=True)
    expected = np.stack(weights, 1).reshape(6, 256)
    np.testing.assert_allclose(dequantize(matrix, torch.float32), expected, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(
    "kind", [Quantization(4, 96), Quantization(8, 288, 128), Quantization(3, 48), Quantization(4, 8)]
)
def test_groups_of_other_sizes_are_kept_down_to_16_inputs(kind):
    checkpoint = open_family(tiny_folder("llava")).checkpoint
    chance, middle = np.random.default_rng(0), 2 ** (kind.bits - 1)
    scale = (chance.uniform(1, 3, (5, 288 // kind.group)) / middle).astype(np.float16).astype(np.float32)
    stored = Quantized(kind, chance.integers(0, 2 * middle, (5, 288), np.uint8), scale, -middle * scale)
    checkpoint.add("other", Tensor(stored.q.shape, stored.__getitem__, kind))
    matrix = convert.quantized(checkpoint, Linear("other"), False, 8, CPU)
    assert matrix.blocked == (kind.group >= 16)
    np.testing.assert_allclose(
        dequantize(matrix, torch.float32), stored.dequantize(), atol=1e-6 if matrix.blocked else 0.03
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "weights"), [("Q4_0", "4bit"), ("Q8_0", "8bit")])
def test_a_gguf_model_keeps_its_types_even_where_neighbours_differ(kind, weights, device, tmp_path):
    family = open_family(write_converted("qwen3_5", tmp_path / "model", gguf.GGMLQuantizationType[kind]))
    keys = family.decoder.attentions[0].qkv.modules[1]
    other = quantize(family.checkpoint.tensor(f"{keys}.weight"), Quantization(5, 32, 16))
    family.checkpoint.add(keys, Tensor(other.q.shape, other.__getitem__, other.quantization))
    build(family, own := target(tmp_path, device, weights), tmp_path, lambda event: None, tuning_s=0)
    files = EngineFiles.open(tmp_path)
    assert {each["bits"] for each in files.quantized.values() if each["blocked"]} == {int(kind[1]), 5}
    found = logits(EngineLoop(runner.CudaRunner(family, own, files)), asking())[:1]
    assert distance(found, Interpreter(family).logits(family.prompt(asking(), device))[-1:]) < (
        1e-3 if device == "cpu" else 0.06
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["qwen3_vl_moe", "llava"])
def test_what_does_not_fit_stays_on_the_host_and_gives_the_same_logits(name, device, tmp_path, monkeypatch):
    whole = built(tiny_folder(name), tmp_path, device, "8bit")
    files, choose = EngineFiles.open(tmp_path), offload.choose
    first, *_, last = whole.runner.decoder.layers
    assert not last.ffn.down.offloaded
    room = sum(map(files.nbytes, files.quantized)) - whole.runner.decoder.embedding.table.nbytes - last.ffn.up.nbytes
    monkeypatch.setattr(offload, "choose", lambda family, files, _: choose(family, files, room))
    loop = loaded(tiny_folder(name), tmp_path, device, "8bit")
    first, *_, last = loop.runner.decoder.layers
    assert last.ffn.up.offloaded and last.ffn.down.offloaded
    assert not first.mixer.out.offloaded and not loop.runner.decoder.head.offloaded
    for request in asking(), asking(text="a" + " cat" * 150):
        assert distance(logits(loop, request), logits(whole, request)) < (1e-6 if device == "cpu" else 0.03)
