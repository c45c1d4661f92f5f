"""A SmolVLM checkpoint in llama.cpp's format, made from the same specs that our engines are made from."""

from pathlib import Path

import gguf
import numpy as np

from vlmchat.families.base import SpecFamily
from vlmchat.families.spec import Floats

Q8 = gguf.GGMLQuantizationType.Q8_0


def _write(path: Path, architecture: str, settings: dict[str, object], tensors: dict[str, Floats], kind: str) -> None:
    writer = gguf.GGUFWriter(path, architecture)
    for name, value in settings.items():
        getattr(writer, f"add_{name}")(value)
    for name, tensor in tensors.items():
        if kind == "f32" or tensor.ndim != 2 or "position" in name:
            writer.add_tensor(name, tensor)
        elif kind == "q8_0":
            writer.add_tensor(name, gguf.quantize(tensor, Q8), raw_dtype=Q8)
        else:
            writer.add_tensor(name, tensor.astype(np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _renamed(family: SpecFamily, architecture: gguf.MODEL_ARCH, blocks: int, *prefixes: str) -> dict[str, Floats]:
    from safetensors import safe_open

    names = gguf.get_tensor_name_map(architecture, blocks)
    with safe_open(family.checkpoint.folder / "model.safetensors", "numpy") as file:
        chosen = [name for name in file.keys() if name.startswith(prefixes)]  # noqa: SIM118 - not a mapping
    return {
        names.get_name(name.replace(".text_model", ""), (".weight", ".bias")): family.checkpoint.tensor(name)
        for name in chosen
    }


def write_decoder(family: SpecFamily, path: Path) -> None:
    spec, text, tokenizer = family.decoder, family.text_config, family.checkpoint.json("tokenizer.json")
    tokens = [family.text.tokenizer.id_to_token(index) for index in range(spec.vocabulary)]
    sizes = spec.attentions[0]
    control = {token["id"] for token in tokenizer["added_tokens"]}
    kinds = [gguf.TokenType.CONTROL if index in control else gguf.TokenType.NORMAL for index in range(len(tokens))]
    settings = {
        "context_length": family.context_tokens,
        "block_count": len(spec.blocks),
        "embedding_length": spec.width,
        "feed_forward_length": text["intermediate_size"],
        "head_count": sizes.heads,
        "head_count_kv": sizes.kv_heads,
        "rope_freq_base": text["rope_theta"],
        "layer_norm_rms_eps": spec.last_norm.eps,
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "smollm",
        "token_list": tokens,
        "token_types": kinds,
        "token_merges": [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]],
        "bos_token_id": tokens.index(family.text.named_tokens["bos_token"]),
        "eos_token_id": max(family.end_tokens),
        "add_bos_token": False,
        "chat_template": family.text.template_source(),
    }
    tensors = _renamed(family, gguf.MODEL_ARCH.LLAMA, len(spec.blocks), "model.text_model", "lm_head")
    interleaved = np.arange(sizes.head_dim).reshape(2, -1).T.ravel()  # its rotary pairs are neighbours
    for name in [name for name in tensors if name.endswith(("attn_q.weight", "attn_k.weight"))]:
        tensors[name] = tensors[name].reshape(-1, sizes.head_dim, spec.width)[:, interleaved].reshape(-1, spec.width)
    _write(path, "llama", settings, tensors, "q8_0")


def write_vision(family: SpecFamily, path: Path, kind: str) -> None:
    """`kind` is `q8_0`, `f16` or `f32`."""
    spec, config, preprocessor = family.vision, family.checkpoint.config, family.checkpoint.preprocessor
    tower = config["vision_config"]
    settings = {
        "clip_has_vision_encoder": True,
        "clip_projector_type": "idefics3",
        "vision_block_count": len(spec.blocks),
        "vision_embedding_length": spec.width,
        "vision_feed_forward_length": tower["intermediate_size"],
        "vision_head_count": spec.heads,
        "vision_image_size": tower["image_size"],
        "vision_patch_size": tower["patch_size"],
        "vision_preproc_image_size": preprocessor["size"]["longest_edge"],
        "vision_projection_dim": family.decoder.width,
        "vision_projector_scale_factor": config["scale_factor"],
        "vision_attention_layernorm_eps": tower["layer_norm_eps"],
        "vision_use_gelu": True,
        "vision_image_mean": preprocessor["image_mean"],
        "vision_image_std": preprocessor["image_std"],
    }
    tensors = _renamed(family, gguf.MODEL_ARCH.MMPROJ, len(spec.blocks), "model.vision_model", "model.connector")
    _write(path, "clip", settings, tensors, kind)
