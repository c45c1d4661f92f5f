"""A GGUF model's tensors under Hugging Face's names, with what llama.cpp's converter did to them undone."""

import re
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from vlmchat.families.checkpoint import Config
from vlmchat.families.gguf.blocks import tensor
from vlmchat.families.gguf.files import Files
from vlmchat.families.spec import Ints
from vlmchat.families.tensors import Tensor, concatenate

Names = dict[str, str]
"""Ours by theirs, for a module or for a whole name. `blk.` is for every block, and `#` stands for its number."""
Tensors = dict[str, Tensor]

_BODY = "model.language_model"


def _in_blocks(prefix: str, **names: str) -> Names:
    return {f"blk.{theirs}": f"{prefix}.#.{ours}" for theirs, ours in names.items()}


_LAYERS = f"{_BODY}.layers"
_QKV = {f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"}
_QK_NORMS = {f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"}
_GATED = {f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")}
_DECODER: Names = {
    "token_embd": f"{_BODY}.embed_tokens",
    "output_norm": f"{_BODY}.norm",
    "output": "lm_head",
    **_in_blocks(_LAYERS, **_QKV, **_QK_NORMS, **_GATED, attn_output="self_attn.o_proj", attn_norm="input_layernorm"),
    **_in_blocks(_LAYERS, post_attention_norm="post_attention_layernorm"),
}
_STACKS = ("gate", "up", "gate_up", "down")
_QWEN: Names = {
    **_in_blocks(_LAYERS, ffn_norm="post_attention_layernorm"),
    **_in_blocks(_LAYERS, ffn_gate_inp="mlp.gate", ffn_gate_inp_shexp="mlp.shared_expert_gate"),
    **{f"blk.ffn_{name}_exps.weight": f"{_LAYERS}.#.mlp.experts.{name}_proj" for name in _STACKS},
    **{f"blk.ffn_{name}_shexp": f"{_LAYERS}.#.mlp.shared_expert.{name}_proj" for name in _STACKS},
    **_in_blocks(_LAYERS, attn_qkv="linear_attn.in_proj_qkv", attn_gate="linear_attn.in_proj_z"),
    **_in_blocks(_LAYERS, ssm_alpha="linear_attn.in_proj_a", ssm_beta="linear_attn.in_proj_b"),
    **_in_blocks(_LAYERS, ssm_conv1d="linear_attn.conv1d", ssm_norm="linear_attn.norm"),
    **_in_blocks(_LAYERS, ssm_out="linear_attn.out_proj", ssm_a="linear_attn.A_log"),
    "blk.ssm_dt.bias": f"{_LAYERS}.#.linear_attn.dt_bias",
}
_PHI3 = _in_blocks(_LAYERS, attn_qkv="self_attn.qkv_proj", ffn_up="mlp.gate_up_proj")
_GEMMA: Names = {
    "per_layer_token_embd": f"{_BODY}.embed_tokens_per_layer",
    "per_layer_model_proj": f"{_BODY}.per_layer_model_projection",
    "per_layer_proj_norm": f"{_BODY}.per_layer_projection_norm",
    **_in_blocks(_LAYERS, ffn_norm="pre_feedforward_layernorm", pre_ffw_norm_2="pre_feedforward_layernorm_2"),
    **{f"blk.post_ffw_norm{end}": f"{_LAYERS}.#.post_feedforward_layernorm{end}" for end in ("", "_1", "_2")},
    **_in_blocks(_LAYERS, inp_gate="per_layer_input_gate", proj="per_layer_projection"),
    **_in_blocks(_LAYERS, post_norm="post_per_layer_input_norm", ffn_gate_inp="router.proj"),
    **{f"blk.ffn_{name}_exps.weight": f"{_LAYERS}.#.experts.{name}_proj" for name in _STACKS},
    "blk.layer_output_scale.weight": f"{_LAYERS}.#.layer_scalar",
    "blk.ffn_gate_inp.scale": f"{_LAYERS}.#.router.scale",
    "blk.ffn_down_exps.scale": f"{_LAYERS}.#.router.per_expert_scale",
}


def _siglip(tower: str) -> Names:
    layers = f"{tower}.encoder.layers"
    return {
        "patch_embd": f"{tower}.embeddings.patch_embedding",
        "position_embd": f"{tower}.embeddings.position_embedding",
        "post_ln": f"{tower}.post_layernorm",
        **_in_blocks(layers, **_QKV, attn_out="self_attn.out_proj", ln1="layer_norm1", ln2="layer_norm2"),
        **_in_blocks(layers, ffn_up="mlp.fc1", ffn_down="mlp.fc2"),
    }


_QWEN_TOWER: Names = {
    "patch_embd": "model.visual.patch_embed.proj",
    **_in_blocks("model.visual.blocks", attn_qkv="attn.qkv", attn_out="attn.proj", ln1="norm1", ln2="norm2"),
}
_INTERN, _GEMMA4 = "vision_model.encoder.layers", "model.vision_tower.encoder.layers"
_GEMMA4_LINEARS = _in_blocks(_GEMMA4, **_QKV, **_GATED, attn_out="self_attn.o_proj")
_TOWERS: dict[str, Names] = {
    "idefics3": _siglip("model.vision_model") | {"mm.model.fc": "model.connector.modality_projection.proj"},
    "mlp": {
        **_siglip("vision_tower"),
        "class_embd": "vision_tower.embeddings.class_embedding",
        "pre_ln": "vision_tower.pre_layrnorm",
        "mm.0": "multi_modal_projector.linear_1",
        "mm.2": "multi_modal_projector.linear_2",
    },
    "gemma3": {
        **_siglip("vision_tower.vision_model"),
        "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
        "mm.input_projection.weight": "multi_modal_projector.mm_input_projection_weight",
    },
    "qwen2.5vl_merger": {
        **_QWEN_TOWER,
        **_in_blocks("model.visual.blocks", **_GATED),
        "post_ln": "model.visual.merger.ln_q",
        **{f"mm.{index}": f"model.visual.merger.mlp.{index}" for index in (0, 2)},
    },
    "qwen3vl_merger": {
        **_QWEN_TOWER,
        **_in_blocks("model.visual.blocks", ffn_up="mlp.linear_fc1", ffn_down="mlp.linear_fc2"),
        "position_embd": "model.visual.pos_embed",
        "post_ln": "model.visual.merger.norm",
        "mm.0": "model.visual.merger.linear_fc1",
        "mm.2": "model.visual.merger.linear_fc2",
    },
    "internvl": {
        "patch_embd": "vision_model.embeddings.patch_embedding",
        "position_embd.weight": "vision_model.embeddings.position_embedding",
        "class_embd": "vision_model.embeddings.class_embedding",
        **_in_blocks(_INTERN, attn_qkv="attn.qkv", attn_out="attn.proj", ln1="norm1", ln2="norm2"),
        **_in_blocks(
            _INTERN, attn_q_norm="attn.q_norm", attn_k_norm="attn.k_norm", ffn_up="mlp.fc1", ffn_down="mlp.fc2"
        ),
        **{f"blk.{name}.weight": f"{_INTERN}.#.{name}" for name in ("ls1", "ls2")},
        **{f"mm.model.mlp.{index}": f"mlp1.{index}" for index in (0, 1, 3)},
    },
    "gemma4v": {
        "patch_embd": "model.vision_tower.patch_embedder.input_proj",
        "position_embd.weight": "model.vision_tower.patch_embedder.position_embedding_table",
        **{name: f"model.vision_tower.{name}" for name in ("std_bias", "std_scale")},
        "mm.input_projection": "model.embed_vision.embedding_projection",
        **_GEMMA4_LINEARS,
        **{f"{theirs}.weight": f"{ours}.linear.weight" for theirs, ours in _GEMMA4_LINEARS.items()},
        **_in_blocks(_GEMMA4, **_QK_NORMS, ln1="input_layernorm", ln2="pre_feedforward_layernorm"),
        **_in_blocks(_GEMMA4, attn_post_norm="post_attention_layernorm", ffn_post_norm="post_feedforward_layernorm"),
    },
}


def _renamed(tensors: Tensors, names: Names) -> Tensors:
    """Those without a name here are of no use to us: a sound encoder, a draft head, a table of frequencies."""
    found = {}
    for name, each in tensors.items():
        block = re.match(r"blk\.(\d+)\.", name)
        plain = f"blk.{name[block.end() :]}" if block else name
        module, _, part = plain.rpartition(".")
        if ours := names.get(plain) or (module in names and f"{names[module]}.{part}"):
            found[ours.replace("#", block[1]) if block else ours] = each
    return found


def _change(tensors: Tensors, pattern: str, change: Callable[[Tensor], Tensor]) -> None:
    for name in filter(re.compile(f"(?:{pattern})$").search, list(tensors)):
        tensors[name] = change(tensors[name])


def _less_one(norm: Tensor) -> Tensor:
    return norm.changed(lambda gain: gain - 1)


def _regrouped(order: Ints, size: int, stored: Tensor, *, columns: bool = False) -> Tensor:
    """With its last rows or columns, which are heads of this `size`, in `order`."""
    first = stored.shape[columns] - len(order) * size
    if first < 0:
        raise ValueError("its sizes are not those of its weights")
    indices = np.concatenate([np.arange(first), first + (order[:, None] * size + np.arange(size)).ravel()])
    if np.array_equal(order, np.arange(len(order))):
        return stored
    return stored.take_columns(indices) if columns else stored.take(indices)


def _undo_qwen35(tensors: Tensors, text: Config) -> None:
    """The converter deals the value heads out in turn to the key heads."""
    order = np.arange(text["linear_num_value_heads"]).reshape(-1, text["linear_num_key_heads"]).T.ravel()
    heads = partial(_regrouped, order, text["linear_value_head_dim"])
    _change(tensors, r"(in_proj_qkv|in_proj_z|conv1d)\.weight", heads)
    _change(tensors, r"linear_attn\.out_proj\.weight", partial(heads, columns=True))
    _change(tensors, r"in_proj_[ab]\.weight|A_log|dt_bias", partial(_regrouped, order, 1))
    _change(tensors, r"conv1d\.weight", lambda kernel: kernel.reshaped(kernel.shape[0], 1, kernel.shape[-1]))
    _change(tensors, "A_log", lambda decay: decay.changed(lambda values: np.log(-values)))
    _change(tensors, r"shared_expert_gate\.weight", lambda gate: gate.reshaped(1, gate.shape[-1]))
    _change(tensors, r"(?<!linear_attn\.)norm\.weight", _less_one)


def _decoder(files: Files, text: Config) -> Tensors:
    kind, size = files.architecture, text["head_dim"]
    stored = {name: tensor(each) for name, each in files.model_tensors.items()}
    own = _GEMMA if kind.startswith("gemma") else _QWEN | _PHI3 if kind == "phi3" else _QWEN
    tensors = _renamed(stored, _DECODER | own)
    if kind in ("llama", "internlm2"):  # their RoPE pairs are neighbours
        _change(
            tensors,
            r"[qk]_proj\.(weight|bias)",
            lambda rows: rows.take(np.arange(rows.shape[0]).reshape(-1, size // 2, 2).transpose(0, 2, 1).ravel()),
        )
    elif kind == "gemma3":
        _change(tensors, r"norm\.weight", _less_one)
    elif kind.startswith("qwen35"):
        _undo_qwen35(tensors, text)
    return tensors


def _mend_block(stored: Tensors, block: str, width: int, *, joined: bool) -> None:
    """Older files have the names of `ffn_up` and `ffn_down` the wrong way round."""
    swapped = (down := stored.get(f"{block}.ffn_down.weight")) and down.shape[0] != width
    for part in ("weight", "bias"):
        names = [f"{block}.ffn_{name}.{part}" for name in ("up", "down")]
        if swapped and all(name in stored for name in names):
            stored[names[0]], stored[names[1]] = stored[names[1]], stored[names[0]]
        if joined and f"{block}.attn_q.{part}" in stored:
            stored[f"{block}.attn_qkv.{part}"] = concatenate([stored[f"{block}.attn_{x}.{part}"] for x in "qkv"])


def _tower(files: Files, tower: Config) -> Tensors:
    stored = {name.removeprefix("v."): tensor(each) for name, each in files.mmproj.tensors.items()}
    names, width, patch = dict(_TOWERS[files.projector]), tower["hidden_size"], tower["patch_size"]
    for index in range(tower.get("depth") or tower["num_hidden_layers"]):
        _mend_block(stored, f"blk.{index}", width, joined="blk.attn_qkv" in names)
    for number, index in enumerate(tower.get("deepstack_visual_indexes", ())):
        parts = {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}
        names |= {
            f"deepstack.{index}.{a}": f"model.visual.deepstack_merger_list.{number}.{b}" for a, b in parts.items()
        }
    kernel = stored["patch_embd.weight"]
    if files.projector.startswith("qwen") and len(kernel.shape) == 4:  # one kernel for each frame
        second, shape = stored["patch_embd.weight.1"], (width, 3, 2, patch, patch)
        stored["patch_embd.weight"] = kernel.changed(lambda first: np.stack([first, second.floats()], 2), *shape)
    elif files.projector == "gemma4v":
        stored["patch_embd.weight"] = kernel.changed(
            lambda values: values.transpose(0, 2, 3, 1).reshape(width, -1), width, 3 * patch**2
        )
    elif files.projector == "gemma3":
        _change(stored, r"soft_emb_norm\.weight", _less_one)
    return _renamed(stored, names)


def weights(files: Files, config: Mapping[str, Config]) -> Tensors:
    found: Tensors = {}
    for header, part, key in ((files.model, _decoder, "text_config"), (files.mmproj, _tower, "vision_config")):
        try:
            found |= part(files, config[key])
        except KeyError as error:
            raise header.damaged(f"it has no {error}") from error
        except ValueError as error:
            raise header.damaged("its sizes are not those of its weights") from error
    return found
