"""What bounds decoding on a GPU: the bytes that a token reads, and the rate of the card's memory."""

from statistics import median

import torch

from vlmchat.backends.cuda.device import use_card
from vlmchat.backends.cuda.matrix import GROUP
from vlmchat.backends.cuda.quantize_model import plan
from vlmchat.errors import VlmchatError
from vlmchat.families.base import SpecFamily
from vlmchat.families.spec import Experts, Linear

_PROBE_BYTES, _LEAST_PROBE_BYTES = 2**32, 2**28  # the least is still far more than an L2 cache holds
_COPIES = 10


def bytes_a_token(family: SpecFamily, weights: str, context_tokens: int) -> float:
    """The matrices that a token passes through, with their scales, and what it sees of the cache."""
    spec = family.decoder
    planned = {} if weights == "full" else plan(family, int(weights.removesuffix("bit")))
    chosen = {module: bits for linear, bits in planned.items() for module in linear.modules}

    def width(module: str) -> float:
        bits, stored = chosen.get(module), family.checkpoint.quantization(f"{module}.weight")
        if stored and bits == 8:
            return max(stored.bits, 4) / 8 + 2 / max(stored.group, 32)
        return bits / 8 + 4 / GROUP[bits] if bits else 2

    def size(*linears: Linear) -> float:
        return sum(family.checkpoint.count(Linear(name)) * width(name) for each in linears for name in each.modules)

    mixtures = [block.ffn for block in spec.blocks if isinstance(block.ffn, Experts)]
    unread = sum(size(each.up, each.down) * (1 - each.top_k / each.count) for each in mixtures)
    return size(*spec.linears, spec.head) - unread + 2 * spec.seen_values(context_tokens)


def copy_rate(name: str) -> float | None:
    """Bytes read plus written a second, or `None` if the card is too full to find out."""
    try:
        device = use_card(name)
        size = min(_PROBE_BYTES, torch.cuda.mem_get_info(device)[0] // 3)
        if size < _LEAST_PROBE_BYTES:
            return None
        source = torch.randn(size // 4, device=device)
        target = torch.empty_like(source)
    except (RuntimeError, VlmchatError):  # even a context of its own takes memory
        return None
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(_COPIES + 1)]
    for mark in marks:
        target.copy_(source)
        mark.record()
    marks[-1].synchronize()
    return float(2 * source.nbytes / median(map(torch.cuda.Event.elapsed_time, marks, marks[1:])) * 1e3)
