"""GGUF files with seeded weights at published shapes, written at the disk's speed. llama.cpp and vlmchat read them.

`python -m benchmarks.seeded_gguf MODEL FOLDER` writes MODEL's Q4_K_M file and its mmproj. They have a tiny checkpoint's
tokenizer and chat template, and answer with nonsense that depends on the prompt.
"""

import argparse
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod
from pathlib import Path
from zlib import crc32

import gguf
import ml_dtypes
import numpy as np

from tests.tiny import converted

Type = gguf.GGMLQuantizationType
Metadata = dict[str, object]
Shapes = dict[str, tuple[int, ...]]
_POOL = 262147
"""A tensor repeats this many random blocks. It is a prime above any vocabulary's size, so no two rows are alike."""
_SCALES = {Type.Q8_0: (0, [1 / 74]), Type.Q4_K: (0, [1 / 258, 7.5 / 258]), Type.Q6_K: (208, [1 / 1367])}
"""Where a block has its float16 scales, and the values that give random bytes a mean of 0 and a deviation of 1."""
_FLOATS = {Type.F32: np.float32, Type.F16: np.float16, Type.BF16: ml_dtypes.bfloat16}


@dataclass(frozen=True)
class Model:
    architecture: str
    layers: int
    width: int
    middle: int
    heads: int
    kv_heads: int
    tower: tuple[int, int, int]
    """The vision encoder's layers, width and middle."""
    tied: bool = False
    value_heads: int = 0
    experts: int = 0


MODELS = {
    "qwen3.5-4b": Model("qwen35", 32, 2560, 9216, 16, 4, (24, 1024, 4096), tied=True, value_heads=32),
    "qwen3.5-9b": Model("qwen35", 32, 4096, 12288, 16, 4, (27, 1152, 4304), value_heads=32),
    "qwen3.5-27b": Model("qwen35", 64, 5120, 17408, 24, 4, (27, 1152, 4304), value_heads=48),
    "qwen3.5-35b-a3b": Model("qwen35moe", 40, 2048, 512, 16, 2, (27, 1152, 4304), value_heads=32, experts=256),
    "gemma4-e2b": Model("gemma4", 35, 1536, 6144, 8, 1, (16, 768, 3072), tied=True),
}
DECODERS = {
    "qwen3-vl-2b": (Model("qwen3", 28, 2048, 6144, 16, 8, (24, 1024, 4096), tied=True), 151936),
    "llava-1.5-7b": (Model("llama", 32, 4096, 11008, 32, 32, (24, 1024, 4096)), 32064),
}
"""With the sizes of their vocabularies."""


def q4_k_m(shapes: Shapes, layers: int) -> dict[str, Type]:
    """The types that `llama-quantize` chooses: Q6_K for the head and for half of the value and down matrices."""
    values = [name for name in shapes if re.search(r"attn_(qk)?v\.weight", name)]

    def finer(index: int, count: int) -> bool:
        return index < count // 8 or index >= 7 * count // 8 or (index - count // 8) % 3 == 2

    def kind(name: str) -> Type:
        if len(shapes[name]) == 1 or re.search("ffn_gate_inp|ssm_conv1d", name):
            return Type.F32
        if name == "per_layer_model_proj.weight":
            return Type.BF16
        head = name == "output.weight" or ("token_embd" in name and "output.weight" not in shapes)
        value = name in values and finer(values.index(name), len(values))
        down = "ffn_down" in name and finer(int(name.split(".")[1]), layers)
        return Type.Q6_K if head or value or down else Type.Q4_K

    return {name: kind(name) for name in shapes}


def _spread(name: str, shapes: Shapes) -> tuple[float, float]:
    """The mean and deviation of a tensor. They keep activations near 1, and a token's own embedding visible in them."""
    shape = shapes[name]
    if name.endswith(("_min", "_max")):
        return (-8 if name.endswith("_min") else 8), 0
    if name.endswith("ssm_a"):
        return -0.5, 0.1
    if name == "output_norm.weight":  # with gains of one sign, a tied head would only repeat the last token
        return 0, 1
    if len(shape) == 1 and "gate_inp" not in name:
        unscaled = re.search("[qk]_norm", name) and any("post_norm" in each for each in shapes)  # Gemma 4's scores
        gain = shape[0] ** -0.25 if unscaled else int(name.endswith("weight"))
        return gain, 0.02
    if name == "token_embd.weight" and "output.weight" in shapes:
        return 0, 1
    inputs = prod(shape[1:]) if "patch_embd" in name else shape[-1]
    return 0, (0.25 if re.search("ssm_out|attn_out", name) else 1) * inputs**-0.5


@lru_cache(16)
def _pool(kind: Type, mean: float, deviation: float) -> np.ndarray:
    """`[_POOL, bytes of a block]`."""
    generator = np.random.default_rng(0)
    if kind in _FLOATS:
        return (mean + deviation * generator.standard_normal((_POOL, 1))).astype(_FLOATS[kind]).view(np.uint8)
    blocks, (at, scales) = generator.integers(0, 256, (_POOL, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), _SCALES[kind]
    blocks[:, at : at + 2 * len(scales)].view(np.float16)[:] = deviation * np.array(scales)
    return blocks


def _pieces(name: str, shapes: Shapes, kind: Type) -> Iterator[np.ndarray]:
    pool, start = _pool(kind, *_spread(name, shapes)), crc32(name.encode()) % _POOL
    left = prod(shapes[name]) // gguf.GGML_QUANT_SIZES[kind][0]
    while left:
        yield (piece := pool[start : start + left])
        left, start = left - len(piece), 0


def _write(path: Path, architecture: str, metadata: Metadata, shapes: Shapes, types: dict[str, Type]) -> None:
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key.replace("*", architecture), value, kind)
    for name, shape in shapes.items():
        size, block_bytes = gguf.GGML_QUANT_SIZES[types[name]]
        writer.add_tensor_info(name, shape, np.dtype(np.float32), prod(shape) // size * block_bytes, types[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("ab") as file:
        for name in shapes:
            file.write(bytes(-file.tell() % writer.data_alignment))
            if name == "rope_freqs.weight":  # only the first quarter of Gemma 4's frequencies turn
                file.write(np.float32([1] * 64 + [1e30] * 192))
            else:
                file.writelines(_pieces(name, shapes, types[name]))
        file.write(bytes(-file.tell() % writer.data_alignment))


def _named(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}{name}" + ("" if re.search(r"\.|ssm_a$", name) else ".weight"): x for name, x in shapes.items()}


def _attention(model: Model, size: int) -> Shapes:
    queries, keys = model.heads * size, model.kv_heads * size
    shapes = {"attn_q": (queries, model.width), "attn_k": (keys, model.width), "attn_v": (keys, model.width)}
    return shapes | {"attn_output": (model.width, queries), "attn_q_norm": (size,), "attn_k_norm": (size,)}


def _mlp(width: int, middle: int, suffix: str = "", *stack: int) -> Shapes:
    sides = {"gate": (middle, width), "up": (middle, width), "down": (width, middle)}
    return {f"ffn_{name}{suffix}": (*stack, *shape) for name, shape in sides.items()}


def _decoder(model: Model, size: int, vocabulary: int, blocks: list[Shapes]) -> tuple[Metadata, Shapes]:
    metadata = {"context_length": 131072, "block_count": model.layers, "embedding_length": model.width}
    metadata |= {"feed_forward_length": model.middle, "attention.layer_norm_rms_epsilon": 1e-6}
    metadata |= {"attention.head_count": model.heads, "attention.head_count_kv": model.kv_heads}
    metadata |= {"attention.key_length": size, "attention.value_length": size, "vocab_size": vocabulary}
    shapes = dict.fromkeys(("token_embd", "output")[: 2 - model.tied], (vocabulary, model.width))
    shapes = _named("", shapes | {"output_norm": (model.width,)})
    for index, block in enumerate(blocks):
        shapes |= _named(f"blk.{index}.", {"attn_norm": (model.width,)} | block)
    return metadata, shapes


def _qwen35(model: Model) -> tuple[Metadata, Shapes]:
    width, heads, inner = model.width, model.value_heads, 128 * model.value_heads
    attention = _attention(model, 256) | {"attn_q": (2 * model.heads * 256, width)}
    delta = {"attn_qkv": (4096 + inner, width), "attn_gate": (inner, width), "ssm_out": (width, inner)}
    delta |= {"ssm_alpha": (heads, width), "ssm_beta": (heads, width), "ssm_a": (heads,), "ssm_dt.bias": (heads,)}
    delta |= {"ssm_conv1d": (4096 + inner, 4), "ssm_norm": (128,)}
    ffn, own = _mlp(width, model.middle), {}
    if model.experts:
        ffn = _mlp(width, model.middle, "_exps", model.experts) | _mlp(width, model.middle, "_shexp")
        ffn |= {"ffn_gate_inp": (model.experts, width), "ffn_gate_inp_shexp": (width,)}
        own = {"expert_count": model.experts, "expert_used_count": 8}
        own |= {"expert_feed_forward_length": model.middle, "expert_shared_feed_forward_length": model.middle}
    ffn["post_attention_norm"] = (width,)
    blocks = [(attention if index % 4 == 3 else delta) | ffn for index in range(model.layers)]
    metadata, shapes = _decoder(model, 256, 248320, blocks)
    ssm = {"state_size": 128, "group_count": 16, "time_step_rank": heads, "inner_size": inner, "conv_kernel": 4}
    own |= {f"ssm.{key}": value for key, value in ssm.items()} | {"full_attention_interval": 4}
    own |= {"rope.freq_base": 1e7, "rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]}
    return metadata | own, shapes


def _gemma4(model: Model) -> tuple[Metadata, Shapes]:
    width, layers, shared = model.width, model.layers, model.layers * 4 // 7
    sliding = [index % 5 != 4 for index in range(layers)]
    middles = [model.middle] * (layers - shared) + [2 * model.middle] * shared
    rest = dict.fromkeys(("post_attention_norm", "ffn_norm", "post_ffw_norm", "post_norm"), (width,))
    rest |= {"inp_gate": (256, width), "proj": (width, 256), "layer_output_scale": (1,)}
    blocks = [_attention(model, 256 if sliding[i] else 512) | _mlp(width, middles[i]) | rest for i in range(layers)]
    metadata, shapes = _decoder(model, 512, 262144, blocks)
    tables = {"per_layer_token_embd": (262144, 256 * layers), "per_layer_model_proj": (256 * layers, width)}
    own = {"feed_forward_length": middles, "embedding_length_per_layer_input": 256, "final_logit_softcapping": 30.0}
    attention = {"sliding_window": 512, "sliding_window_pattern": sliding, "shared_kv_layers": shared}
    attention |= {"key_length_swa": 256, "value_length_swa": 256}
    rope = {"freq_base": 1e6, "freq_base_swa": 1e4, "dimension_count": 512, "dimension_count_swa": 256}
    own |= {f"attention.{key}": x for key, x in attention.items()} | {f"rope.{key}": x for key, x in rope.items()}
    return metadata | own, shapes | _named("", tables | {"per_layer_proj_norm": (256,), "rope_freqs": (256,)})


def _qwen_tower(model: Model) -> tuple[Metadata, Shapes]:
    layers, width, middle = model.tower
    block = {"attn_qkv": (3 * width, width), "attn_out": (width, width), "ln1": (width,), "ln2": (width,)}
    block |= {"ffn_up": (middle, width), "ffn_down": (width, middle)}
    modules = {f"v.blk.{index}.{name}": shape for index in range(layers) for name, shape in block.items()}
    modules |= {"v.patch_embd": (width, 3, 16, 16), "v.post_ln": (width,)}
    modules |= {"mm.0": (4 * width, 4 * width), "mm.2": (model.width, 4 * width)}
    shapes = {f"{name}.weight": shape for name, shape in modules.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in modules.items()}
    shapes |= {"v.patch_embd.weight.1": (width, 3, 16, 16), "v.position_embd.weight": (2304, width)}
    own = {"image_size": 768, "attention.head_count": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    own = {f"vision.{key}": value for key, value in (own | {"spatial_merge_size": 2}).items()}
    return own | {"projector_type": "qwen3vl_merger", "use_gelu": True}, shapes


def _gemma4_tower(model: Model) -> tuple[Metadata, Shapes]:
    layers, width, middle = model.tower
    block = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_out"), (width, width)) | _mlp(width, middle)
    block |= {f"{name}.{side}put_{end}": (1,) for name in block for side in ("in", "out") for end in ("min", "max")}
    block |= dict.fromkeys(("ln1", "ln2", "attn_post_norm", "ffn_post_norm"), (width,))
    block |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (64,))
    shapes = _named("v.", {"patch_embd": (width, 3, 16, 16), "position_embd": (2, 10240, width)})
    for index in range(layers):
        shapes |= _named(f"v.blk.{index}.", block)
    own = {"image_size": 224, "attention.head_count": width // 64, "image_mean": [0.0] * 3, "image_std": [1.0] * 3}
    own = {f"vision.{key}": value for key, value in (own | {"projector_type": "gemma4v"}).items()}
    return own, shapes | {"mm.input_projection.weight": (model.width, width)}


def _tokenizer(tiny: str, vocabulary: int) -> Metadata:
    metadata = converted.tokenizer(tiny)
    spare = range(len(metadata["tokenizer.ggml.tokens"]), vocabulary)
    metadata["tokenizer.ggml.tokens"] += [f"word{index}" for index in spare]
    metadata["tokenizer.ggml.token_type"] += [1] * len(spare)
    return metadata


def write(name: str, path: Path, layers: int | None = None) -> Path:
    """The Q4_K_M file `path`, and `mmproj.gguf` beside it. Fewer `layers` are a multiple of 4, or for Gemma of 10."""
    model = MODELS[name]
    if layers:
        model = replace(model, layers=layers, tower=(2, *model.tower[1:]))
    gemma = model.architecture == "gemma4"
    path.parent.mkdir(parents=True, exist_ok=True)
    sizes, shapes = (_gemma4 if gemma else _qwen35)(model)
    metadata = _tokenizer("gemma4" if gemma else "qwen3_5", shapes["token_embd.weight"][0])
    metadata |= {f"*.{key}": value for key, value in sizes.items()}
    metadata |= {"general.name": name, "general.file_type": int(gguf.LlamaFileType.MOSTLY_Q4_K_M)}
    _write(path, model.architecture, metadata, shapes, q4_k_m(shapes, model.layers))

    own, shapes = (_gemma4_tower if gemma else _qwen_tower)(model)
    sizes = dict(zip(("block_count", "embedding_length", "feed_forward_length"), model.tower, strict=True))
    sizes |= {"projection_dim": model.width, "patch_size": 16, "attention.layer_norm_epsilon": 1e-6}
    own |= {f"vision.{key}": value for key, value in sizes.items()} | {"has_vision_encoder": True}
    types = {key: Type.F32 if len(shape) == 1 or "embd" in key else Type.F16 for key, shape in shapes.items()}
    _write(path.with_name("mmproj.gguf"), "clip", {f"clip.{key}": x for key, x in own.items()}, shapes, types)
    return path


def write_decoder(name: str, kind: str, path: Path) -> None:
    """One of `DECODERS` as Q4_K_M, Q8_0 or F16, for llama.cpp alone."""
    model, vocabulary = DECODERS[name]
    block = _attention(model, 128) | _mlp(model.width, model.middle) | {"ffn_norm": (model.width,)}
    block = {
        key: shape for key, shape in block.items() if model.architecture == "qwen3" or "attn" not in key or shape[1:]
    }
    sizes, shapes = _decoder(model, 128, vocabulary, [block] * model.layers)
    types = q4_k_m(shapes, model.layers)
    if kind != "Q4_K_M":
        types = {key: Type[kind] if each in _SCALES else each for key, each in types.items()}
    metadata = {f"*.{key}": value for key, value in sizes.items()} | {"tokenizer.ggml.model": "none"}
    _write(path, model.architecture, metadata, shapes, types)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=list(MODELS))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, help="fewer than published, for a quick check")
    options = parser.parse_args()
    print(write(options.model, options.folder / f"{options.model}-Q4_K_M.gguf", options.layers))
