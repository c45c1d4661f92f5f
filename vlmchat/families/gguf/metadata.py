"""Hugging Face's JSON files, made from a GGUF model's metadata and from what its family is known to use."""

import re
from dataclasses import dataclass
from math import isqrt

from vlmchat.errors import InputError
from vlmchat.families.checkpoint import Config
from vlmchat.families.gguf.blocks import tensor
from vlmchat.families.gguf.files import Files
from vlmchat.families.gguf.header import Header

CONTROL, USER_DEFINED, UNKNOWN = 3, 4, 2
"""Types of token."""
_QWEN = "<|image_pad|>", "<|im_end|>", "<|endoftext|>"
_TOKENS = {
    "idefics3": ("<image>", "<end_of_utterance>"),
    "internvl_chat": ("<IMG_CONTEXT>", "<|im_end|>"),
    "llava": ("<image>", "</s>", "<|end|>", "<|im_end|>"),
    "gemma3": ("<image_soft_token>", "<eos>", "<end_of_turn>"),
    "gemma4": ("<|image|>", "<eos>", "<turn|>", "<|tool_response>"),
}
"""The token that stands for a picture, and those that end an answer."""
QWEN_LETTERS = {"qwen2": r"\p{L}", "qwen35": r"\p{L}\p{M}"}
_SPLITTERS = ("gpt-2", "smollm", *QWEN_LETTERS)
"""llama.cpp's names for the ways that a byte-level tokenizer cuts a text into words."""
_VICUNA = r"""
{%- for turn in messages %}
{{- turn.role | upper ~ ': ' if turn.role != 'system' }}
{%- for part in turn.content %}{{ '<image>\n' if part.type == 'image' else part.text }}{% endfor %}
{{- eos_token if turn.role == 'assistant' else ' ' }}
{%- endfor %}
{{- 'ASSISTANT:' if add_generation_prompt }}"""
"""LLaVA-1.5's files are older than chat templates."""
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "penalty_repeat": "repetition_penalty"}
_NAMED = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}


@dataclass(frozen=True)
class Vocabulary:
    tokens: list[bytes]
    types: list[int]
    picture_token: int


def vocabulary(files: Files) -> Vocabulary:
    model, picture = files.model, _TOKENS.get(files.model_type, _QWEN)[0].encode()
    if not isinstance(tokens := model.metadata.get("tokenizer.ggml.tokens"), list):
        raise model.damaged("it has no tokenizer")
    tokens = tokens[: _shape(model, files, "token_embd.weight")[0]]
    types = model.numbers("tokenizer.ggml.token_type", len(tokens))
    if b"<0x0A>" not in tokens and (splitter := model.text("tokenizer.ggml.pre")) not in _SPLITTERS:
        raise InputError(
            f"{model.file} has a tokenizer of the unknown kind {splitter!r}.", "Choose the model's original repository."
        )
    if picture not in tokens:
        # Gemma 3's and LLaVA's lie past the end of the vocabulary. Its embedding is never used, so a spare token will
        # do, or a byte that no UTF-8 text has.
        spares = (i for i in reversed(range(len(tokens))) if re.fullmatch(rb"<unused\d+>|<0xFF>", tokens[i]))
        if (spare := next(spares, None)) is None:
            raise model.damaged(f"its tokenizer has no {picture.decode()}, so it is not a vision model")
        tokens[spare], types[spare] = picture, CONTROL
    return Vocabulary(tokens, types, tokens.index(picture))


def _shape(header: Header, files: Files, name: str) -> tuple[int, ...]:
    tensors = header.tensors if header is files.mmproj else files.model_tensors
    if name not in tensors:
        raise header.damaged(f"it has no {name}")
    return tensors[name].shape


def _blocks(header: Header, key: str, names: list[str], prefix: str) -> int:
    """The number that `key` gives, which must be that of the blocks with weights."""
    found = {name.removeprefix(prefix).partition(".")[0] for name in names if name.startswith(prefix)}
    return header.count(key, least=len(found), most=len(found))


def _factors(files: Files, name: str, length: int) -> list[float]:
    if _shape(files.model, files, name) != (length,):
        raise files.model.damaged("its sizes are not those of its weights")
    return list(tensor(files.model_tensors[name]).floats().tolist())


def _gemma4(model: Header, layers: int) -> Config:
    sliding = model.numbers("gemma4.attention.sliding_window_pattern", layers)
    kv_heads = model.numbers("gemma4.attention.head_count_kv", layers)
    slice_size = model.count("gemma4.embedding_length_per_layer_input", 0, least=0)
    full = {"rope_type": "proportional", "rope_theta": model.number("gemma4.rope.freq_base")}
    return {
        "layer_types": ["sliding_attention" if each else "full_attention" for each in sliding],
        "num_key_value_heads": kv_heads[0],
        "num_global_key_value_heads": kv_heads[-1],
        "head_dim": model.count("gemma4.attention.key_length_swa"),
        "global_head_dim": model.count("gemma4.attention.key_length"),
        "num_kv_shared_layers": model.count("gemma4.attention.shared_kv_layers", 0, least=0, most=layers - 1),
        "hidden_size_per_layer_input": slice_size,
        "final_logit_softcapping": model.number("gemma4.final_logit_softcapping", 0) or None,
        "enable_moe_block": bool(model.number("gemma4.expert_count", 0)),
        "top_k_experts": model.count("gemma4.expert_used_count", 0, least=0),
        "use_bidirectional_attention": None if slice_size else "vision",  # not stored: E2B and E4B are causal
        "pad_token_id": model.count("tokenizer.ggml.padding_token_id", 0, least=0),
        "rope_parameters": {
            "full_attention": full | {"partial_rotary_factor": 0.25},
            "sliding_attention": {"rope_type": "default", "rope_theta": model.number("gemma4.rope.freq_base_swa", 1e4)},
        },
    }


def _text_config(files: Files) -> Config:
    model, kind, stored = files.model, files.architecture, files.model_tensors

    def count(key: str, default: int | None = None) -> int:
        return model.count(f"{kind}.{key}", default, least=int(default != 0), most=2**24)

    layers = _blocks(model, f"{kind}.block_count", list(stored), "blk.") - count("nextn_predict_layers", 0)
    width, heads = count("embedding_length"), count("attention.head_count")
    size = count("attention.key_length", width // heads)
    last = _shape(model, files, f"blk.{layers - 1}.attn_output.weight")
    if last != (width, heads * size) or _shape(model, files, "token_embd.weight")[1:] != (width,):
        raise model.damaged("its sizes are not those of its weights")
    scaling = model.text(f"{kind}.rope.scaling.type")
    rope: Config = {"rope_type": "default" if scaling in ("", "none") else scaling}
    if scaling == "linear":
        rope["factor"] = model.number(f"{kind}.rope.scaling.factor")
    if f"{kind}.rope.dimension_sections" in model.metadata:
        rope["mrope_section"] = model.numbers(f"{kind}.rope.dimension_sections", 3)
    if "rope_factors_long.weight" in stored:
        rope = {f"{x}_factor": _factors(files, f"rope_factors_{x}.weight", size // 2) for x in ("long", "short")}
        rope["rope_type"] = "longrope"
        rope["original_max_position_embeddings"] = count("rope.scaling.original_context_length")
    elif "rope_freqs.weight" in stored and kind != "gemma4":
        rope["rope_type"] = "llama3"
    text: Config = {
        "model_type": "llama"
        if files.model_type in ("idefics3", "llava", "internvl_chat")
        else f"{files.model_type}_text",
        "vocab_size": stored["token_embd.weight"].shape[0],
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads if kind == "gemma4" else count("attention.head_count_kv", heads),
        "head_dim": size,
        "max_position_embeddings": count("context_length"),
        "rms_norm_eps": model.number(f"{kind}.attention.layer_norm_rms_epsilon", 0) or 1e-6,
        "rope_theta": model.number(f"{kind}.rope.freq_base", 1e4),
        "rope_scaling": rope,
    }
    keys = stored.get(f"blk.{layers - 1}.attn_k.weight")
    if kind != "gemma4" and keys and keys.shape[0] != text["num_key_value_heads"] * size:
        raise model.damaged("its sizes are not those of its weights")
    if experts := count("expert_count", 0):
        text |= {
            "num_experts": experts,
            "num_experts_per_tok": model.count(f"{kind}.expert_used_count", most=experts),
            "moe_intermediate_size": _shape(model, files, f"blk.{layers - 1}.ffn_down_exps.weight")[-1],
        }
    if kind.startswith("qwen35"):
        recurrent = [f"blk.{index}.ssm_a" in stored for index in range(layers)]
        text |= {
            "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
            "partial_rotary_factor": count("rope.dimension_count") / size,
            "linear_key_head_dim": count("ssm.state_size"),
            "linear_num_key_heads": count("ssm.group_count"),
            "linear_num_value_heads": count("ssm.time_step_rank"),
            "linear_value_head_dim": count("ssm.inner_size") // count("ssm.time_step_rank"),
        }
    if kind.startswith("gemma"):
        text["sliding_window"] = count("attention.sliding_window")
    if kind == "phi3":
        text["sliding_window"] = count("attention.sliding_window", 0)
    if kind == "gemma3":  # the scale of its scores is not stored, and differs in the 27B alone
        text["query_pre_attn_scalar"] = width // heads if layers == 62 else size
    if kind == "gemma4":
        text |= _gemma4(model, layers)
        text["attention_k_eq_v"] = any(
            f"blk.{index}.attn_k.weight" in stored and f"blk.{index}.attn_v.weight" not in stored
            for index in range(layers - text["num_kv_shared_layers"])
        )
    return text


def _vision(files: Files) -> tuple[Config, Config]:
    """What `config.json` says about pictures, and the preprocessor's settings."""
    mmproj, stored = files.mmproj, files.mmproj.tensors

    def count(key: str, default: int | None = None) -> int:
        return mmproj.count(f"clip.vision.{key}", default, most=2**14)

    layers = _blocks(mmproj, "clip.vision.block_count", list(stored), "v.blk.")
    width, heads, side, patch = map(count, ("embedding_length", "attention.head_count", "image_size", "patch_size"))
    kernels = (width, 3, patch, patch), (width, 3, 2, patch, patch)
    if _shape(mmproj, files, "v.patch_embd.weight") not in kernels or width % heads:
        raise mmproj.damaged("its sizes are not those of its weights")
    eps = mmproj.number("clip.vision.attention.layer_norm_epsilon", 1e-6)
    tower: Config = {"hidden_size": width, "patch_size": patch}
    pictures: Config = {key: mmproj.numbers(f"clip.vision.{key}", 3) for key in ("image_mean", "image_std")}
    if files.projector == "qwen2.5vl_merger":
        every = count("n_wa_pattern")
        tower |= {"depth": layers, "num_heads": heads, "fullatt_block_indexes": list(range(every - 1, layers, every))}
        tower["tokens_per_second"] = 2  # The file lacks it, and every published size has this.
        return {"vision_config": tower}, pictures | {"min_pixels": 56 * 56, "max_pixels": 16384 * 28 * 28}
    rows = (1, *_shape(mmproj, files, "v.position_embd.weight"))[-2]
    if files.projector == "qwen3vl_merger":
        taps = [index for index in range(layers) if f"v.deepstack.{index}.fc1.weight" in stored]
        tower |= {"depth": layers, "num_heads": heads, "num_position_embeddings": rows}
        tower |= {"spatial_merge_size": count("spatial_merge_size", 2), "deepstack_visual_indexes": taps}
        return {"vision_config": tower}, pictures | {"min_pixels": 2**16, "max_pixels": 2**24}
    tower |= {"num_hidden_layers": layers, "num_attention_heads": heads}
    if files.projector == "gemma4v":
        tower |= {"num_key_value_heads": heads, "head_dim": width // heads, "position_embedding_size": rows}
        tower |= {"pooling_kernel_size": count("projector.scale_factor", 3), "standardize": "v.std_scale" in stored}
        return {"vision_config": tower}, pictures
    if isqrt(rows) != side // patch:
        raise mmproj.damaged("its sizes are not those of its weights")
    config: Config = {"vision_config": tower | {"image_size": side, "layer_norm_eps": eps}}
    if files.projector == "gemma3":
        return config | {"mm_tokens_per_image": (side // patch // count("projector.scale_factor", 4)) ** 2}, pictures
    if files.projector == "mlp":  # the converter leaves out the layers after the one that is used
        activation = "gelu" if mmproj.metadata.get("clip.use_gelu") else "quick_gelu"
        config["vision_config"] |= {"hidden_act": activation}
        return config | {"vision_feature_layer": -1}, pictures | {"size": side, "resample": 3}
    if files.projector == "internvl":
        config |= {
            "template": "phi3-chat" if files.architecture == "phi3" else "internvl2_5",
            "ps_version": "v2",
            "downsample_ratio": 1 / count("projector.scale_factor"),
        }
        return config | {"max_dynamic_patch": count("preproc_max_tiles", 12)}, pictures
    sizes = {"max_image_size": {"longest_edge": side}, "size": {"longest_edge": count("preproc_image_size", 4 * side)}}
    return config | {"scale_factor": count("projector.scale_factor")}, pictures | sizes | {"resample": 1}


def json_files(files: Files, words: Vocabulary) -> dict[str, Config]:
    """By file name."""
    model, (config, pictures) = files.model, _vision(files)

    def token(name: str) -> int | None:
        key = f"tokenizer.ggml.{name}_token_id"
        return model.count(key, least=0, most=len(words.tokens) - 1) if key in model.metadata else None

    usual = [text.encode() for text in _TOKENS.get(files.model_type, _QWEN)[1:]]
    ends = {token("eos"), token("eot"), *(words.tokens.index(text) for text in usual if text in words.tokens)}
    config |= {
        "model_type": files.model_type,
        "text_config": _text_config(files),
        "image_token_id": words.picture_token,
        "eos_token_id": sorted(end for end in ends if end is not None),
    }
    named = {f"{ours}_token": token(theirs) for theirs, ours in _NAMED.items()}
    settings = {
        name: words.tokens[index].decode(errors="replace") for name, index in named.items() if index is not None
    }
    stated = {ours: model.metadata.get(f"general.sampling.{theirs}") for theirs, ours in _SAMPLING.items()}
    sampling = {name: value for name, value in stated.items() if isinstance(value, int | float)}
    template = model.text("tokenizer.chat_template") or (_VICUNA if files.model_type == "llava" else None)
    return {
        "config.json": config,
        "preprocessor_config.json": pictures,
        "tokenizer_config.json": settings | {"chat_template": template},
        "generation_config.json": sampling and sampling | {"do_sample": True},
    }
