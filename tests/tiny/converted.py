"""Tiny checkpoints as GGUF files. The `gguf` package gives the names, so they owe nothing to vlmchat's tables."""

import json
import re
from itertools import product

import gguf
import ml_dtypes
import numpy as np
from safetensors.numpy import load_file

from tests.tiny import internvl2_internlm, tiny_folder
from tests.tiny.weights import CLIP_COLOURS
from vlmchat.families import open_family
from vlmchat.families.internvl2 import IMAGENET

ARCHITECTURES = {"smolvlm": gguf.MODEL_ARCH.LLAMA, "llava": gguf.MODEL_ARCH.LLAMA, "qwen3_5": gguf.MODEL_ARCH.QWEN35}


def write_gguf(file, architecture, metadata, tensors, kind=None, **options):
    """Matrices whose rows are long enough get the type `kind`."""
    writer = gguf.GGUFWriter(file, architecture, **options)
    for key, value in metadata.items():
        own = gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key.replace("*", architecture), value, own)
    for name, values in tensors.items():
        if kind and values.ndim == 2 and values.shape[1] % 32 == 0:
            writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, np.ascontiguousarray(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def tokenizer(name):
    """The metadata of a tiny checkpoint's tokenizer and chat template."""
    family = open_family(tiny_folder(name))
    stored = json.loads((family.checkpoint.folder / "tokenizer.json").read_text())
    rows, added = range(family.decoder.vocabulary), {token["id"] for token in stored["added_tokens"]}
    tokens = [family.text.tokenizer.id_to_token(index) or f"[PAD{index}]" for index in rows]
    own = {"model": "gpt2", "pre": "gpt-2" if stored["normalizer"] is None else "qwen2"}
    if name == "llava":
        own = {"model": "llama", "bos_token_id": 1, "unknown_token_id": 0}
    if name == "gemma4":
        own = {"model": "gemma4", "add_space_prefix": False, "add_bos_token": True}
        own |= {"bos_token_id": 1, "unknown_token_id": 0, "padding_token_id": family.token("<pad>")}
    own |= {
        "tokens": tokens,
        "token_type": [3 if index in added else 6 if tokens[index].startswith("<0x") else 1 for index in rows],
        "merges": [" ".join(pair) for pair in stored["model"]["merges"]],
        "eos_token_id": family.token(family.text.named_tokens["eos_token"]),
    }
    template = {"tokenizer.chat_template": family.text.template_source()}
    return {f"tokenizer.ggml.{key}": value for key, value in own.items()} | template


def _llama(name, values):
    """The halves of each head are interleaved."""
    if re.search(r"(text|language)_model.*[qk]_proj", name):
        return values.reshape(-1, 2, 8, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
    return values


def _qwen35(name, values):
    """The value heads of the first key head come first in Hugging Face's order, and every second in llama.cpp's."""
    if re.search(r"language_model.*(?<!attn\.)norm\.weight", name):
        return values + 1
    if "linear_attn" not in name or "norm" in name:
        return values
    values = -np.exp(values) if "A_log" in name else values.T if "out_proj" in name else values.squeeze()
    keys, heads = np.split(values, [128 if re.search("qkv|conv", name) else 0])
    values = np.concatenate([keys, *(np.split(heads, 6)[head] for head in (0, 3, 1, 4, 2, 5))])
    return values.T if "out_proj" in name else values


def contents(name):
    """The metadata and the tensors of the model, and then those of its mmproj."""
    family, qwen = open_family(tiny_folder(name)), name == "qwen3_5"
    text, vision, attention = family.text_config, family.checkpoint.vision_config, family.decoder.attentions[0]
    model = tokenizer(name) | {
        "*.block_count": text["num_hidden_layers"],
        "*.context_length": text["max_position_embeddings"],
        "*.embedding_length": text["hidden_size"],
        "*.attention.head_count": attention.heads,
        "*.attention.head_count_kv": attention.kv_heads,
        "*.attention.key_length": attention.head_dim,
        "*.attention.layer_norm_rms_epsilon": text["rms_norm_eps"],
        "*.rope.freq_base": float(text.get("rope_parameters", text)["rope_theta"]),
        "*.rope.dimension_count": attention.rotary_dim,
    }
    tower = {"embedding_length": 32, "block_count": len(family.vision.blocks), "attention.head_count": 2}
    tower |= {"projection_dim": 64, "patch_size": vision["patch_size"], "image_size": vision.get("image_size", 96)}
    tower |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "projector.scale_factor": 2, "preproc_image_size": 192}
    mmproj = {f"clip.vision.{key}": value for key, value in tower.items()}
    mmproj["clip.projector_type"] = "qwen3vl_merger" if qwen else "idefics3"
    if name == "llava":
        mmproj |= {f"clip.vision.{key}": list(value) for key, value in CLIP_COLOURS.items()}
        mmproj |= {"clip.projector_type": "mlp", "clip.vision.attention.layer_norm_epsilon": 1e-5}
        mmproj["clip.vision.projection_dim"] = 768  # CLIP's own
    if qwen:
        sizes = {"state_size": 32, "group_count": 2, "time_step_rank": 6, "inner_size": 192}
        model |= {f"*.ssm.{key}": value for key, value in sizes.items()} | {"*.rope.dimension_sections": [3, 3, 2, 0]}
    maps = [gguf.get_tensor_name_map(kind, 4) for kind in (ARCHITECTURES[name], gguf.MODEL_ARCH.MMPROJ)]
    merger = {"visual.merger.norm": "v.post_ln", "visual.merger.linear_fc1": "mm.0", "visual.merger.linear_fc2": "mm.2"}
    merger |= {"multi_modal_projector.linear_1": "mm.0", "multi_modal_projector.linear_2": "mm.2"}
    tensors, stored = ({}, {}), {}
    for shard in tiny_folder(name).glob("*.safetensors"):
        stored |= load_file(shard)
    for key, values in stored.items():
        if name == "llava" and re.search(r"vision_model\.(post_layernorm|encoder\.layers\.2)", key):
            continue
        sees = bool(re.search("vis|connector|projector", key))
        plain = re.sub(r"(text|language)_model\.|^model\.(?=visual)", "", key).replace("dt_bias", "dt_proj.bias")
        module, _, part = plain.rpartition(".")
        theirs = f"{merger[module]}.{part}" if module in merger else maps[sees].get_name(plain, (".weight", ".bias"))
        tensors[sees][theirs] = (_qwen35 if qwen else _llama)(key, values.astype(np.float32))
    if qwen:
        frames = np.moveaxis(tensors[1]["v.patch_embd.weight"], 2, 0)
        tensors[1].update(zip(("v.patch_embd.weight", "v.patch_embd.weight.1"), frames, strict=True))
    return (model, tensors[0]), (mmproj, tensors[1])


def write_internvl(architecture, folder):
    """The tiny InternVL2 with InternLM2's weights, laid out as `internlm2` or as `phi3`. It has another tokenizer."""
    original = open_family(tiny_folder("internvl2_internlm"))
    text, names = original.text_config, gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    metadata = tokenizer("llava") | {"*.block_count": 2, "*.context_length": 4096, "*.embedding_length": 64}
    metadata["tokenizer.ggml.tokens"][-4:] = "<img>", "</img>", "<IMG_CONTEXT>", "<|end|>"
    metadata |= {"*.attention.head_count": 4, "*.attention.head_count_kv": 2, "*.rope.freq_base": 1000.0}
    metadata |= {"*.attention.layer_norm_rms_epsilon": text["rms_norm_eps"]}
    tensors = {}
    for key, values in internvl2_internlm.as_llama().items():
        rounded = values.astype(ml_dtypes.bfloat16).astype(np.float32)
        permuted = _llama(f"text_model.{key}", rounded) if architecture == "internlm2" else rounded
        tensors[names.get_name(key, (".weight",))] = permuted
    if architecture == "phi3":
        joined = {"attn_qkv": ("attn_q", "attn_k", "attn_v"), "ffn_up": ("ffn_gate", "ffn_up")}
        for block, (name, parts) in product(("blk.0", "blk.1"), joined.items()):
            tensors[f"{block}.{name}.weight"] = np.vstack([tensors.pop(f"{block}.{part}.weight") for part in parts])
        tensors |= {"rope_factors_short.weight": np.ones(8, "f"), "rope_factors_long.weight": np.full(8, 4, "f")}
        metadata["*.rope.scaling.original_context_length"] = 4096
    write_gguf(folder / "model.gguf", architecture, metadata, tensors)

    sizes = {"embedding_length": 32, "block_count": 2, "attention.head_count": 2, "projection_dim": 64}
    sizes |= {"patch_size": 14, "image_size": 56, "projector.scale_factor": 2}
    sizes |= {key: list(value) for key, value in IMAGENET.items()}
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 4), {}
    for key in (key for key in load_file(original.checkpoint.folder / "model.safetensors") if "language" not in key):
        own, values = re.sub(r"(ls\d|position_embedding)$", r"\1.weight", key), original.checkpoint.tensor(key)
        own = own.replace("vision_model", "vision_tower.vision_model")
        for letter, part in zip("qkv", np.split(values, 3 if ".qkv" in key else 1), strict=False):
            tensors[names.get_name(own.replace("attn.qkv", f"self_attn.{letter}_proj"), (".weight", ".bias"))] = part
    clip = {f"clip.vision.{key}": value for key, value in sizes.items()} | {"clip.projector_type": "internvl"}
    write_gguf(folder / "mmproj.gguf", "clip", clip, tensors)
    return folder


def write_converted(name, folder, kind=None, **options):
    """Gives the path of `model.gguf`, which has `mmproj.gguf` beside it."""
    folder.mkdir(parents=True, exist_ok=True)
    model, mmproj = contents(name)
    write_gguf(folder / "model.gguf", gguf.MODEL_ARCH_NAMES[ARCHITECTURES[name]], *model, kind, **options)
    write_gguf(folder / "mmproj.gguf", "clip", *mmproj)
    return folder / "model.gguf"
