"""Which quantized matrices stay in the host's memory, when the card cannot hold them all.

The card still does all the arithmetic, and reads them over the bus. So those of which a token reads least go first.
"""

import logging

import torch

from vlmchat import machine
from vlmchat.backends.cuda.decoder import table_of
from vlmchat.backends.cuda.engine_files import EngineFiles
from vlmchat.families.base import SpecFamily
from vlmchat.families.spec import DecoderSpec, Experts, Linear
from vlmchat.text import human_size

_GAPS = 1.02
"""What the allocator takes for each byte of weights."""
_log = logging.getLogger(__name__)


def always(spec: DecoderSpec) -> set[str]:
    """A token reads one row of the per-layer embeddings, which can be half of the model."""
    return set(table_of(spec.per_layer.table).modules) if spec.per_layer else set()


def _in_order(spec: DecoderSpec) -> list[Linear]:
    """The decoder's matrices: the tables that are only looked up, the experts, and the layers from the last."""
    table = table_of(spec.embedding)
    mixtures = [block.ffn for block in reversed(spec.blocks) if isinstance(block.ffn, Experts)]
    order = [*map(Linear, always(spec)), *([table] if table != spec.head else [])]
    order += [linear for each in mixtures for linear in (each.up, each.down)]
    order += [*reversed(spec.linears), spec.head, *([spec.per_layer.projection] if spec.per_layer else [])]
    return list(dict.fromkeys(order))


def choose(family: SpecFamily, files: EngineFiles, room_bytes: int) -> set[str]:
    """The first modules of those that leave the decoder within `room_bytes` of the card. If none do, only `always`."""
    order = _in_order(family.decoder)
    sizes = {name: files.nbytes(name) for linear in order for name in linear.modules if name in files.quantized}
    floats = 2 * family.checkpoint.count(*(linear for linear in order if linear not in files))
    missing, chosen = _GAPS * (sum(sizes.values()) + floats) - room_bytes, always(family.decoder)
    for name, size in sizes.items():
        if missing > 0 or name in chosen:
            chosen.add(name)
            missing -= _GAPS * size
    if missing > 0:
        return always(family.decoder)
    if (held := sum(sizes.get(name, 0) for name in chosen)) > machine.free_ram_bytes():
        raise torch.OutOfMemoryError("the host has too little memory for the rest")
    _log.info("%s of weights stay in the host's memory", human_size(held))
    return chosen
