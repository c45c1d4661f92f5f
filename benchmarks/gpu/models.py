"""Checkpoints with seeded weights at the published shapes, and the requests that are put to them."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from tests.tiny import write_tiny
from vlmchat.request import Picture, Request, Turn


@dataclass(frozen=True)
class Model:
    tiny: str | None
    """The tiny checkpoint that lends its tokenizer and chat template. `None` for one of `seeded_gguf`'s files."""
    side: int
    prompt_tokens: int
    published: dict
    """What changes in the tiny checkpoint's JSON files."""


MODELS = {
    "llava-1.5-7b": Model(
        "llava",
        side=336,
        prompt_tokens=608,
        published={
            "config": {
                "vocab_size": 32064,
                "text_config": {
                    "hidden_size": 4096,
                    "intermediate_size": 11008,
                    "num_hidden_layers": 32,
                    "num_attention_heads": 32,
                    "vocab_size": 32064,
                },
                "vision_config": {
                    "hidden_size": 1024,
                    "intermediate_size": 4096,
                    "num_hidden_layers": 24,
                    "num_attention_heads": 16,
                    "image_size": 336,
                },
            },
            "preprocessor_config": {"size": {"shortest_edge": 336}, "crop_size": {"height": 336, "width": 336}},
        },
    ),
    "qwen3-vl-2b": Model(
        "qwen3_vl",
        side=1024,
        prompt_tokens=1056,
        published={
            "config": {
                "text_config": {
                    "hidden_size": 2048,
                    "intermediate_size": 6144,
                    "num_hidden_layers": 28,
                    "num_attention_heads": 16,
                    "num_key_value_heads": 8,
                    "head_dim": 128,
                    "vocab_size": 151936,
                    "max_position_embeddings": 262144,
                    "rope_theta": 5000000,
                    "rope_scaling": {"mrope_section": [24, 20, 20]},
                },
                "vision_config": {
                    "depth": 24,
                    "hidden_size": 1024,
                    "intermediate_size": 4096,
                    "num_heads": 16,
                    "num_position_embeddings": 2304,
                    "out_hidden_size": 2048,
                    "deepstack_visual_indexes": [5, 11, 17],
                },
            },
            "preprocessor_config": {"size": {"shortest_edge": 65536, "longest_edge": 16777216}},
        },
    ),
    "gemma3-4b": Model(
        "gemma3",
        side=896,
        prompt_tokens=1280,  # more than the window
        published={
            "config": {
                "mm_tokens_per_image": 256,
                "text_config": {
                    "hidden_size": 2560,
                    "intermediate_size": 10240,
                    "num_hidden_layers": 34,
                    "head_dim": 256,
                    "query_pre_attn_scalar": 256,
                    "sliding_window": 1024,
                    "rms_norm_eps": 1e-6,
                    "vocab_size": 262208,
                },
                "vision_config": {
                    "hidden_size": 1152,
                    "intermediate_size": 4304,
                    "num_hidden_layers": 27,
                    "num_attention_heads": 16,
                    "image_size": 896,
                    "patch_size": 14,
                },
            },
            "preprocessor_config": {"size": {"height": 896, "width": 896}},
            "processor_config": {"image_seq_length": 256},
        },
    ),
    "qwen3.5-27b": Model(None, side=1024, prompt_tokens=1056, published={}),
    "qwen3.5-35b-a3b": Model(None, side=1024, prompt_tokens=1056, published={}),
    "gemma4-e2b": Model(None, side=768, prompt_tokens=1152, published={}),
}
USUAL = ["llava-1.5-7b", "qwen3-vl-2b"]


def _merged(old, new):
    return old | {
        key: _merged(old.get(key, {}), value) if isinstance(value, dict) else value for key, value in new.items()
    }


def _fill_vocabulary(file: Path, size: int):
    """Give every id a text, so that detokenising does its real work."""
    tokenizer = json.loads(file.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    vocabulary |= {f"word{index}": index for index in range(len(vocabulary), size)}
    file.write_text(json.dumps(tokenizer))


def write_config(model: Model, folder: Path):
    """Write all of the checkpoint but its weights, and give transformers' config of it."""
    from transformers import AutoConfig

    write_tiny(model.tiny, folder)
    for file in folder.glob("model*.safetensors*"):
        file.unlink()
    for name, changes in model.published.items():
        file = folder / f"{name}.json"
        file.write_text(json.dumps(_merged(json.loads(file.read_text()), changes)))
    config = AutoConfig.from_pretrained(folder)
    _fill_vocabulary(folder / "tokenizer.json", config.text_config.vocab_size)
    return config


def write(model: Model, folder: Path, device: str = "cuda"):
    """Write the checkpoint, and give transformers' model of it."""
    from transformers import AutoModelForImageTextToText

    config = write_config(model, folder)
    torch.manual_seed(0)
    with torch.device(device), torch.no_grad():
        network = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).eval()
        for parameter in network.parameters():
            if parameter.ndim == 1 or not parameter.any():  # gains of 1 and weights of 0 would hide mistakes
                parameter += 0.05 * torch.randn_like(parameter)
    kept = {file: file.read_bytes() for file in folder.glob("*config.json")}
    network.save_pretrained(folder, max_shard_size="5GB")
    for file, content in kept.items():
        file.write_bytes(content)
    return network


def picture(side: int, seed: int) -> Picture:
    return Picture.of(side, side, np.random.default_rng(seed).bytes(side * side * 3))


def request(family, model: Model, seed: int, tokens: int = 0, resized: bool = False) -> Request:
    """A picture that no other seed has, and as many words as make the prompt this long.

    The picture has the size that the encoder takes, or with `resized` is a little larger.
    """
    pictures = (picture(model.side + 8 * resized, seed),)

    def asking(words):
        return Request((Turn.of("user", "a" + " cat" * words, pictures),), detail="high")

    return asking((tokens or model.prompt_tokens) - len(family.prompt(asking(0), "cuda")))


def chat(family, model: Model) -> list[Request]:
    """Two turns, each with a picture, for the accuracy check. The second needs resizing."""
    first = request(family, model, 0)
    more = Turn.of("assistant", "a red barn"), Turn.of("user", "and this?", (picture(450, 1),))
    return [first, Request((*first.turns, *more), detail="high")]


FORCED_ANSWER = list(range(300, 316))
"""Both sides are fed these tokens, so that their logits stay comparable."""


def logit_error(logits, exact) -> float:
    """The largest relative distance between rows."""
    return float((np.linalg.norm(logits - exact, axis=1) / np.linalg.norm(exact, axis=1)).max())
