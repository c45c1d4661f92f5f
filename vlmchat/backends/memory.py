"""Memory estimates, from which each back end states its needs. They err upwards."""

from collections.abc import Mapping
from dataclasses import dataclass

from vlmchat.families.base import Family
from vlmchat.families.gguf import GgufCheckpoint
from vlmchat.families.quantized_safetensors import quantization_settings
from vlmchat.models import store
from vlmchat.models.catalogue import Shape
from vlmchat.request import Detail, Weights

GB = 10**9
_QUANTIZED_BYTES = {"8bit": 1.15, "4bit": 0.7}
"""For each parameter, with scales and the layers that stay wider."""
_REPACKED = 1.06
"""An engine's layout of quantized weights has wider scales than a file's."""
_TEXT_TOKENS = 2048
_ROWS_ALIVE = 16
"""How many times a vision layer's input is in memory at its peak: q, k, v, the MLP's middle and the residual."""


@dataclass(frozen=True)
class Needs:
    ram_bytes: int
    gpu_bytes: int
    """On each card."""
    engine_bytes: int
    """On disk."""


def _value_bytes(device: str) -> int:
    return 4 if device == "cpu" else 2


def weight_bytes(shape: Shape, device: str, weights: Weights) -> int:
    """A CPU's quantized engine leaves per-layer embeddings in their file."""
    if weights not in _QUANTIZED_BYTES:
        return shape.parameters * _value_bytes(device)
    kept = shape.quantized_bytes and (shape.narrow or weights == "8bit")
    size = shape.quantized_bytes * _REPACKED if kept else shape.parameters * _QUANTIZED_BYTES[weights]
    return int(size - (shape.share(shape.table_parameters) * size if device == "cpu" else 0))


def estimate(shape: Shape, device: str, weight_bytes: int, cards: int, runtime_bytes: int = GB) -> Needs:
    """The weights, the runtime itself, and a context with the largest picture allowed and some pages of text."""
    cache_bytes = shape.cache_values * (shape.picture_tokens + _TEXT_TOKENS) * _value_bytes(device)
    picture_bytes = shape.tiles * shape.tile_patches * shape.vision_width * _ROWS_ALIVE * _value_bytes(device)
    total = (weight_bytes + cache_bytes) // cards + picture_bytes + runtime_bytes
    return Needs(3 * GB, total, weight_bytes) if device.startswith("cuda") else Needs(total, 0, weight_bytes)


def _size(config: Mapping[str, object], *spellings: str, default: int) -> int:
    """Any model's config may come here, and some give a size for each layer, or none."""
    values = (max(value) if isinstance(value, list) and value else value for value in map(config.get, spellings))
    return next((value for value in values if isinstance(value, int) and value > 0), default)


def _weights(family: Family) -> tuple[int, int, bool]:
    """The number of parameters, their bytes if they are quantized, and whether some have under 8 bits."""
    config, text = family.checkpoint.config, family.text_config
    if isinstance(family.checkpoint, GgufCheckpoint):
        counts = family.checkpoint.weights_by_bits()
        size = int(sum(bits * count for bits, count in counts.items()) / 8)
        quantized = 2 * sum(count for bits, count in counts.items() if bits < 16) > counts.total()
        return counts.total(), size * quantized, quantized and min(counts) < 8
    size = store.weight_bytes(family.checkpoint.folder)[0]
    if settings := quantization_settings(config):
        groups = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]
        widths = [settings.get("bits"), *(group.get("num_bits") for group in groups)]
        narrow = bool({2, 4} & set(widths) or settings.get("load_in_4bit"))
        return int(size / (_QUANTIZED_BYTES["4bit"] if narrow else 1)), size, narrow
    stored = config.get("dtype") or config.get("torch_dtype") or text.get("dtype") or text.get("torch_dtype")
    return size // (4 if stored == "float32" else 2), 0, False


def _sparse(text: Mapping[str, object], layers: int) -> tuple[int, int]:
    """`Shape.idle_parameters` and `table_parameters`."""
    used = _size(text, "num_experts_per_tok", "top_k_experts", default=0)
    idle = max(_size(text, "num_experts", "num_local_experts", default=0) - used, 0)
    expert = 3 * _size(text, "hidden_size", default=0) * _size(text, "moe_intermediate_size", default=0)
    table = _size(text, "vocab_size", default=0) * _size(text, "hidden_size_per_layer_input", default=0)
    return layers * idle * expert, layers * table


def shape_of(family: Family, device: str, detail: Detail = "auto") -> Shape:
    """From the model's JSON files and the size of its weights, which need not have arrived yet."""
    config = family.checkpoint.config
    text, vision = family.text_config, config.get("vision_config") or {}
    parameters, quantized_bytes, narrow = _weights(family)
    heads = _size(text, "num_heads", "num_attention_heads", default=32)
    layers = _size(text, "num_layers", "num_hidden_layers", default=32)
    rest = (quantized_bytes, narrow, *_sparse(text, layers))
    layers -= sum(map((text.get("layer_types") or []).count, ("linear_attention", "conv")))  # these keep no cache
    layers -= _size(text, "num_kv_shared_layers", default=0)
    head_size = _size(text, "head_dim", default=_size(text, "hidden_size", default=4096) // heads)
    cache_values = 2 * layers * _size(text, "num_key_value_heads", default=heads) * head_size
    width = _size(vision, "hidden_size", default=1024)
    layout = family.largest_layout(detail, device)
    if layout is None:  # only the model's own processor knows, so take the most that today's models allow
        return Shape(parameters, cache_values, 4096, 1, 16384, width, *rest)
    tile_pixels = layout.width * layout.height // (layout.columns * layout.rows)
    patches = tile_pixels // _size(vision, "patch_size", default=14) ** 2
    return Shape(parameters, cache_values, layout.tokens, layout.tiles, patches, width, *rest)
