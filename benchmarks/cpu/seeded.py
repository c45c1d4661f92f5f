"""A checkpoint with seeded weights at a published shape, written at the disk's speed.

Only the speed means anything with them. Each tensor repeats one random block.
"""

import json
from math import prod
from pathlib import Path

import ml_dtypes
import numpy as np

_BLOCK = 2**20 + 1


def write_checkpoint(name: str, folder: Path) -> None:
    """Of one of the GPU benchmark's models."""
    import torch
    from transformers import AutoModelForImageTextToText

    from benchmarks.gpu import models

    config = models.write_config(models.MODELS[name], folder)
    with torch.device("meta"):
        shapes = {key: each.shape for key, each in AutoModelForImageTextToText.from_config(config).named_parameters()}
    header, end = {}, 0
    for key, shape in shapes.items():
        header[key] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * prod(shape)]}
    noise = 0.02 * np.random.default_rng(0).standard_normal(_BLOCK)
    weights, gains = (each.astype(ml_dtypes.bfloat16).tobytes() for each in (noise, 1 + noise))
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for key, shape in shapes.items():
            block = gains if len(shape) == 1 and key.endswith("weight") else weights
            for first in range(0, 2 * prod(shape), len(block)):
                file.write(memoryview(block)[: 2 * prod(shape) - first])
