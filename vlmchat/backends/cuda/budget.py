"""The memory budget: how much work goes into one call, and what that takes besides weights and KV cache.

It imports no runtime, as the fit check reads it too.
"""

from dataclasses import replace

from vlmchat.backends import memory
from vlmchat.families.base import SpecFamily
from vlmchat.models.catalogue import Shape
from vlmchat.request import Detail, ResolvedModel, Weights

FEATURE_CACHE_BYTES = 64 * 2**20
LEFT_TO_OTHERS_BYTES = 2**30
"""The KV cache does not grow into this much of the card."""
VISION_VALUES = 1 << 24
"""Patches times the encoder's width, at once. More would take memory and gain no speed. A larger tile goes alone."""
MLP_VALUES = 1 << 26
"""Of the MLP's middle, at once. It would otherwise be most of the memory that a large picture takes."""
_PREFILL_VALUES = 1 << 23
"""Tokens times the decoder's width. A narrow model needs many tokens to outlast the launching of its kernels."""
_BYTES_A_VALUE = 24
"""At a layer's peak: its input, the normalised copy, q, k and v before and after RoPE, and the allocator's gaps."""
_FIXED_BYTES = 4 * MLP_VALUES + FEATURE_CACHE_BYTES + 450 * 2**20
"""The last is for logits, graphs, cuBLAS, and the kernels that the driver loads on their first use."""
_RUNTIME_BYTES = 600 * 2**20
"""The CUDA context and the loaded kernels."""


def step_tokens(family: SpecFamily) -> int:
    return min(max(_PREFILL_VALUES // family.decoder.width, 2048), 8192)


def _tile_values(family: SpecFamily, detail: Detail, device: str) -> int:
    shape = memory.shape_of(family, device, detail)
    return shape.tile_patches * shape.vision_width


def step_tiles(family: SpecFamily, device: str) -> int:
    """One call of the encoder, or several where half of a prefill needs them: launching it takes as long for few."""
    shape = memory.shape_of(family, device)
    for_prefill = step_tokens(family) // 2 * shape.tiles // shape.picture_tokens
    return min(max(VISION_VALUES // _tile_values(family, "auto", device), for_prefill, 1), 64)


def _working_bytes(tile_values: int) -> int:
    return _BYTES_A_VALUE * max(tile_values, VISION_VALUES) + _FIXED_BYTES


def working_bytes(family: SpecFamily, target: ResolvedModel) -> int:
    """For the largest picture of `--detail auto`. A prefill takes less."""
    return _working_bytes(_tile_values(family, "auto", target.device))


def needs(shape: Shape, device: str, weights: Weights) -> memory.Needs:
    """Tiles are encoded a few at a time, so their number does not count."""
    shape = replace(shape, tiles=0)
    working = _working_bytes(shape.tile_patches * shape.vision_width) + _RUNTIME_BYTES
    return memory.estimate(shape, device, memory.weight_bytes(shape, device, weights), 1, working)
