"""The fastest that this CPU could decode: each token has to read every weight and the whole KV cache once."""

import time
from concurrent.futures import ThreadPoolExecutor
from math import prod

import numpy as np

from vlmchat import machine
from vlmchat.families.base import TunedFamily

_PROBE_BYTES = 2**29  # far more than any CPU's caches hold
_WEIGHT_BYTES = {"full": 4, "8bit": 1, "4bit": 0.5}


def read_rate() -> float:
    """Bytes a second that all cores together read from memory, at best."""
    parts = np.array_split(np.ones(_PROBE_BYTES // 4, np.float32), machine.cores())
    times = []
    with ThreadPoolExecutor(len(parts)) as pool:
        for _ in range(7):
            started = time.perf_counter()
            list(pool.map(np.max, parts))
            times.append(time.perf_counter() - started)
    return _PROBE_BYTES / min(times)


def decode_limit(family: TunedFamily, weights: str, context_tokens: int, bytes_per_s: float) -> float:
    """Tokens a second. Scales and the layers that stay wider are not counted, so only guessing can pass it."""
    spec = family.decoder
    linears = [spec.head, *(each for block in spec.blocks for each in (block.qkv, block.out, block.up, block.down))]
    count = sum(prod(family.checkpoint.shape(f"{module}.weight")) for each in linears for module in each.modules)
    cached = 2 * len(spec.blocks) * spec.kv_heads * spec.head_dim * context_tokens
    return bytes_per_s / (count * _WEIGHT_BYTES[weights] + cached * max(_WEIGHT_BYTES[weights], 1))
