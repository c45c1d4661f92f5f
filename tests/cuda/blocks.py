"""Matrices that come quantized: random GGUF blocks, and what the `gguf` package makes of them."""

import tempfile
from pathlib import Path

import gguf
import numpy as np

from vlmchat.backends.cuda import convert
from vlmchat.families.checkpoint import Checkpoint
from vlmchat.families.gguf import blocks
from vlmchat.families.gguf.header import Stored
from vlmchat.families.spec import Linear

FLOATS = {"Q4_0": (0, 2), "Q4_1": (0, 4), "Q5_0": (0, 2), "Q5_1": (0, 4), "Q8_0": (0, 2)}
FLOATS |= {"Q4_K": (0, 4), "Q5_K": (0, 4), "Q6_K": (208, 210)}
"""Where a block of each type has its float16."""


def random_blocks(kind, outputs, inputs):
    """The rows' bytes, and their weights."""
    random, own = np.random.default_rng(outputs), gguf.GGMLQuantizationType[kind]
    size, block_bytes = gguf.GGML_QUANT_SIZES[own]
    packed = random.integers(0, 256, (outputs * inputs // size, block_bytes), np.uint8)
    floats = packed[:, slice(*FLOATS[kind])].view(np.float16)
    floats[:] = random.normal(size=floats.shape)
    floats *= inputs**-0.5 / gguf.dequantize(packed, own).std()
    return packed.reshape(outputs, -1), gguf.dequantize(packed.reshape(outputs, -1), own)


def converted(kinds, outputs, inputs, device, gated=False):
    """A matrix of one module for each type, and the modules' weights."""
    with tempfile.TemporaryDirectory() as folder:
        checkpoint, weights = Checkpoint(Path(folder)), []
        vars(checkpoint)["_index"] = {}
        for kind in kinds:
            packed, own = random_blocks(kind, outputs, inputs)
            packed.tofile(file := Path(folder, kind))
            checkpoint.add(kind, blocks.tensor(Stored(file, 0, kind, (outputs, inputs), packed.shape[1])))
            weights.append(own)
        matrix = convert.quantized(checkpoint, Linear(*kinds), gated, 8, device)
    return matrix.changed(lambda tensor: tensor.to(device)), weights
