"""A GGUF model is the checkpoint that it was converted from, and a bad one gets a clear error."""

import random
import re
import struct
from dataclasses import replace

import gguf
import numpy as np
import pytest

from tests.contract.conversations import blotches, chat
from tests.families.interpreter import Interpreter
from tests.tiny import tiny_folder, words
from tests.tiny.converted import contents, write_converted, write_gguf, write_internvl
from vlmchat.backends.cpu.matrix import format_for
from vlmchat.errors import DamagedModelError, InputError, VlmchatError
from vlmchat.families import open_family
from vlmchat.families.checkpoint import Checkpoint
from vlmchat.families.gguf import blocks, model_files
from vlmchat.families.gguf.header import read_header
from vlmchat.families.quantization import quantize
from vlmchat.families.template import ChatTemplate
from vlmchat.request import Turn

Type = gguf.GGMLQuantizationType
REQUEST = chat(Turn.of("user", "what is  this, é 12 <|im_end|>", (blotches(0, (256, 256)),)))


def logits(path):
    family = open_family(path)
    return Interpreter(family).logits(family.prompt(REQUEST, "cpu"))


def random_blocks(kind, file):
    """Any bits, but for the floats that scale a block."""
    values, size = gguf.GGML_QUANT_SIZES[kind]
    packed = np.random.default_rng(0).integers(0, 256, (6 * 512 // values, size), np.uint8)
    packed[:, {Type.Q6_K: [-1], Type.Q3_K: [-1], Type.Q2_K: [-3, -1]}.get(kind, [1, 3])] &= 0x9F
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_tensor("w", packed.reshape(6, -1), raw_dtype=kind)
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    return blocks.tensor(read_header(file).tensors["w"]), gguf.dequantize(packed.reshape(6, -1), kind)


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K"])
def test_the_usual_types_are_not_rounded_again(name, tmp_path):
    tensor, expected = random_blocks(Type[name], tmp_path / "w.gguf")
    got = tensor.read(np.array([4, 1]))
    np.testing.assert_allclose(got.dequantize(), expected[[4, 1]], rtol=0, atol=1e-6 * np.abs(expected).max())
    assert got.bits == int(name[1]) and got.q.max() == 2**got.bits - 1
    assert got.zero is None or np.array_equal(got.min, -got.zero * got.scale)
    if name.endswith("K"):
        factors = np.repeat(got.superblocks.scale.astype(np.float32), 256 // got.group, 1)
        assert np.array_equal(got.superblocks.scale_q * factors, got.scale)


@pytest.mark.parametrize("name", ["IQ4_XS", "IQ4_NL", "IQ3_S", "Q3_K", "Q2_K", "IQ2_XS"])
def test_rarer_types_lose_less_than_they_have_lost(name, tmp_path):
    """`own_error` is about the type's own, as a share of the deviation of normal weights."""
    bits, own_error = {"4": (5, 0.076), "3": (4, 0.15), "2": (4, 0.3)}[name.strip("IQ")[0]]
    tensor, expected = random_blocks(Type[name], tmp_path / "w.gguf")
    got = quantize(tensor.floats(), tensor.quantization)
    assert np.array_equal(tensor.floats(), expected)
    assert (got.dequantize() - expected).std() < 0.6 * own_error * expected.std()
    assert format_for(got).panel_bytes(512)[:2] == (16 * 512 * bits // 8, 16 * 512 // 16)
    assert np.array_equal(got.scale, got.scale.astype(np.float16))


@pytest.mark.parametrize("name", ["MXFP4", "TQ2_0"])
def test_four_bit_floats_and_ternary_weights_stay_as_they_are(name, tmp_path):
    weights = np.random.default_rng(0).standard_normal((4, 256), np.float32)
    write_gguf(tmp_path / "w.gguf", "llama", {}, {"w": weights}, Type[name])
    checkpoint = Checkpoint(tmp_path)
    checkpoint._index = {"w": blocks.tensor(read_header(tmp_path / "w.gguf").tensors["w"])}
    expected = gguf.dequantize(gguf.quantize(weights, Type[name]), Type[name])
    np.testing.assert_allclose(checkpoint.quantized("w").dequantize(), expected, rtol=0 if name == "MXFP4" else 1e-3)


def test_a_type_whose_scales_lie_elsewhere_is_refused(tmp_path):
    with pytest.raises(InputError, match="type NVFP4"):
        random_blocks(Type.NVFP4, tmp_path / "w.gguf")


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_5"])
def test_the_files_alone_give_the_checkpoints_logits(name, tmp_path):
    file = write_converted(name, tmp_path)
    np.testing.assert_allclose(logits(file), logits(tiny_folder(name)), atol=1e-3)
    assert open_family(tmp_path).end_tokens == open_family(tiny_folder(name)).end_tokens


def test_reordered_weights_stay_quantized(tmp_path):
    family, whole = open_family(write_converted("qwen3_5", tmp_path, Type.Q8_0)), open_family(tiny_folder("qwen3_5"))
    assert family.decoder == whole.decoder
    for name in (f"{module}.weight" for linear in family.decoder.linears for module in linear.modules):
        got = family.checkpoint[name].read(slice(None))
        np.testing.assert_allclose(got.dequantize(), whole.checkpoint.tensor(name), atol=0.004)


def test_a_sentencepiece_vocabulary(tmp_path):
    """As Gemma 3's: scores in place of merges, and no token for a picture."""
    model = words.sentencepiece_model(tmp_path, [], add_bos_token=False)
    tokens = [*model.id_to_piece(list(range(len(model)))), "<unused0>"]
    (metadata, tensors), mmproj = contents("smolvlm")
    metadata = {key: value for key, value in metadata.items() if not key.startswith("tokenizer")} | {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.add_space_prefix": False,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": [*map(model.get_score, range(len(model))), 0.0],
        "tokenizer.ggml.token_type": [2, 3, 3] + [1] * (len(tokens) - 3),
    }
    write_gguf(tmp_path / "model.gguf", "llama", metadata, tensors)
    write_gguf(tmp_path / "mmproj.gguf", "clip", *mmproj)
    family, text = open_family(tmp_path / "model.gguf"), "the  red barnyard é\n雪"
    assert family.text.encode(text) == model.encode(text) == ChatTemplate(Checkpoint(tmp_path)).encode(text)
    assert family.text.decode(model.encode(text)) == text and family.text.encode("<image>") == [len(model)]


def write_llava(folder, **more):
    """As the files of 2023: no type of projector, no chat template and no token for a picture."""
    (metadata, tensors), (clip, tower) = contents("llava")
    del metadata["tokenizer.chat_template"], clip["clip.projector_type"]
    metadata["tokenizer.ggml.tokens"] = [each.replace("<image>", "<x>") for each in metadata["tokenizer.ggml.tokens"]]
    write_gguf(folder / "model.gguf", "llama", metadata, tensors)
    write_gguf(folder / "mmproj.gguf", "clip", clip | {"clip.has_llava_projector": True}, tower | more)
    return folder


def test_llavas_old_files(tmp_path):
    family, whole = open_family(write_llava(tmp_path)), open_family(tiny_folder("llava"))
    turns = *REQUEST.turns, Turn.of("assistant", "a cat"), Turn.of("user", "and ÿ")
    assert family.render(chat(*turns[1:])).endswith("ASSISTANT: a cat</s>USER: and ÿ ASSISTANT:")
    prompt = family.prompt(chat(*turns), "cpu")
    assert prompt.ids[0] == 1 and family.end_tokens == {2}
    np.testing.assert_allclose(Interpreter(family).logits(prompt), Interpreter(whole).logits(prompt), atol=1e-3)
    assert np.allclose(family.all_tiles(prompt.slots), whole.all_tiles(prompt.slots), atol=1e-5)
    with pytest.raises(InputError, match=r"LLaVA-1\.6"):
        open_family(write_llava(tmp_path, **{"model.image_newline": np.ones(64, np.float32)}))


@pytest.mark.parametrize(("architecture", "opening"), [("internlm2", "<|im_start|>system"), ("phi3", "<|system|>")])
def test_internvls_other_decoders(architecture, opening, tmp_path):
    family, whole = open_family(write_internvl(architecture, tmp_path)), open_family(tiny_folder("internvl2_internlm"))
    prompt = whole.prompt(replace(REQUEST, detail="low"), "cpu")
    own = family.with_positions(prompt.ids, prompt.slots).at_length(len(prompt))
    np.testing.assert_allclose(Interpreter(family).logits(own), Interpreter(whole).logits(prompt), atol=1e-3)
    assert family.render(REQUEST).startswith(opening) and bool(own.rotary.beyond) == (architecture == "phi3")


def test_the_encoder_of_another_release_is_refused_though_its_sizes_fit(tmp_path):
    (metadata, tensors), (clip, tower) = contents("qwen3_5")
    write_gguf(tmp_path / "model.gguf", "qwen35", metadata | {"general.name": "Tuned Qwen3.8 27B"}, tensors)
    write_gguf(tmp_path / "mmproj-F32.gguf", "clip", clip | {"general.name": "Qwen3.5-27B"}, tower)
    with pytest.raises(InputError, match=r"it is for Qwen3\.5, and the model is Qwen3\.8"):
        open_family(tmp_path)
    write_gguf(tmp_path / "mmproj-Q8_0.gguf", "clip", clip | {"general.name": "Qwen3.8-27B"}, tower, Type.Q8_0)
    (tmp_path / "dflash-model.gguf").write_bytes(b"a draft model")
    assert model_files(tmp_path)[-1].name == "mmproj-Q8_0.gguf"


def test_older_files_swap_two_names_in_the_encoder(tmp_path):
    file, (metadata, tensors) = write_converted("smolvlm", tmp_path), contents("smolvlm")[1]
    swapped = {
        name.replace("_up", "_down") if "_up" in name else name.replace("_down", "_up"): x
        for name, x in tensors.items()
    }
    write_gguf(tmp_path / "mmproj.gguf", "clip", metadata, swapped)
    np.testing.assert_allclose(logits(file), logits(tiny_folder("smolvlm")), atol=1e-3)


def test_a_split_model_in_a_folder_below_its_mmproj(tmp_path):
    folder = write_converted("smolvlm", tmp_path / "F32", split_max_tensors=8).parent
    (folder / "mmproj.gguf").rename(tmp_path / "mmproj.gguf")
    parts = sorted(folder.iterdir())
    assert len(parts) == 3 and model_files(folder) == model_files(parts[1]) == [*parts, tmp_path / "mmproj.gguf"]
    np.testing.assert_allclose(logits(parts[0]), logits(tiny_folder("smolvlm")), atol=1e-3)
    parts[2].unlink()
    with pytest.raises(DamagedModelError, match=r"00003-of-00003\.gguf is missing"):
        open_family(folder)
    with pytest.raises(InputError, match="part 1 of a model in 3 parts"):
        open_family(parts[0].rename(folder / "renamed.gguf"))


def test_the_mmproj_that_fits_is_found_among_others(tmp_path):
    file, other = write_converted("smolvlm", tmp_path), write_converted("qwen3_5", tmp_path / "other")
    other.with_name("mmproj.gguf").rename(tmp_path / "a-mmproj.gguf")
    assert model_files(file)[-1].name == "mmproj.gguf"
    (tmp_path / "mmproj.gguf").unlink()
    with pytest.raises(InputError, match=r"a-mmproj\.gguf does not belong to model\.gguf"):
        open_family(file)
    with pytest.raises(InputError, match="no mmproj file lies beside it"):
        open_family(other)
    with pytest.raises(InputError, match="holds only the vision encoder"):
        open_family(tmp_path / "a-mmproj.gguf")
    other.rename(tmp_path / "second.gguf")
    with pytest.raises(InputError, match=r"2 GGUF models: model\.gguf, second\.gguf"):
        open_family(tmp_path)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("clip.vision.projection_dim", 96, "gives rows of 96 numbers, and the model takes 64"),
        ("clip.vision.image_size", 8192, "sizes are not those of its weights"),
        ("*.block_count", 2**31 - 1, "2147483647 for llama.block_count"),
        ("*.attention.head_count", 0, "0 for llama.attention.head_count"),
        ("*.attention.head_count", 8, "sizes are not those of its weights"),
        ("*.attention.head_count_kv", 4, "sizes are not those of its weights"),
        ("*.context_length", "long", "no usable value for llama.context_length"),
        ("*.rope.scaling.type", "yarn", "variant of SmolVLM"),
        ("clip.projector_type", "mlp", "a relative of LLaVA"),
        ("tokenizer.ggml.pre", "unheard-of", "unknown kind 'unheard-of'"),
    ],
)
def test_metadata_that_does_not_fit(key, value, message, tmp_path):
    for file, kind, (metadata, tensors) in zip(
        ("model", "mmproj"), ("llama", "clip"), contents("smolvlm"), strict=True
    ):
        write_gguf(tmp_path / f"{file}.gguf", kind, metadata | {key: value}, tensors)
    with pytest.raises(VlmchatError, match=message):
        open_family(tmp_path).prompt(REQUEST, "cpu")


def test_a_file_cut_short_anywhere(tmp_path):
    whole = (file := write_converted("smolvlm", tmp_path)).read_bytes()
    for length in (0, 3, 10, 100, 5000, len(whole) // 2, len(whole) - 1):
        file.write_bytes(whole[:length])
        with pytest.raises(DamagedModelError, match="cut short" if length > 4 else "not a GGUF file"):
            open_family(file)


def test_a_clone_without_git_lfs(tmp_path):
    (tmp_path / "model.gguf").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n")
    with pytest.raises(DamagedModelError, match="git lfs pull"):
        open_family(tmp_path)


def test_whatever_sizes_a_header_claims(tmp_path):
    whole, chance = write_converted("smolvlm", tmp_path).read_bytes(), random.Random(0)
    end, refused = whole.index(b"token_embd") + 900, 0
    for index in range(150):
        at, size = (
            chance.choice([chance.randrange(4, 200), end - chance.randrange(2500)]),
            2 ** chance.randrange(20, 64),
        )
        (file := tmp_path / f"{index}.gguf").write_bytes(whole[:at] + struct.pack("<Q", size) + whole[at + 8 :])
        try:
            assert open_family(file).decoder.vocabulary
        except VlmchatError:
            refused += 1
        file.unlink()
    assert refused > 75


def write_for_ollama(file, **more):
    """One file with no extension and no template, a count of KV heads for each layer, and other names."""
    (metadata, tensors), (clip, tower) = contents("qwen3_5")
    del metadata["tokenizer.chat_template"]
    metadata |= {"*.attention.head_count_kv": [0, 2, 0, 2], "tokenizer.ggml.pre": "default"}
    metadata["*.rope.mrope_section"] = metadata.pop("*.rope.dimension_sections")[:3]
    for key in ("block_count", "embedding_length", "attention.head_count", "patch_size"):
        metadata[f"*.vision.{key}"] = clip[f"clip.vision.{key}"]
    tensors = {name.replace("ssm_dt.bias", "ssm_dt"): values for name, values in tensors.items()}
    frames = [tower.pop(f"v.patch_embd.weight{end}") for end in ("", ".1")]
    tower["v.patch_embd.weight"] = np.stack(frames, 2).reshape(-1, 2, 16, 16)
    names = {"patch_embd": "patch_embed", "position_embd": "pos_embed", "post_ln": "merger.norm", ".ln": ".norm"}
    names |= {"mm.0": "v.merger.linear_fc1", "mm.2": "v.merger.linear_fc2"}
    names |= {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"}
    for ours, values in tower.items():
        name = re.sub("|".join(map(re.escape, names)), lambda found: names[found[0]], ours)
        parts = zip("qkv", np.split(values, 3), strict=True) if "qkv" in name else [("", values)]
        tensors |= {name.replace("qkv", letter): part for letter, part in parts}
    write_gguf(file, "qwen35", metadata, tensors | more)
    return file


def test_ollamas_dialect(tmp_path):
    blob = write_for_ollama(tmp_path / "sha256-0")
    assert model_files(blob) == [blob]
    np.testing.assert_allclose(logits(blob), logits(tiny_folder("qwen3_5")), atol=1e-3)
    with pytest.raises(InputError, match=r"with a weight named v\.blk\.0\.gain"):
        open_family(write_for_ollama(tmp_path / "sha256-1", **{"v.blk.0.gain": np.ones(32, np.float32)}))
