"""The soonest that this CPU could give the first token: a prompt's products, at the rates of bare matrix products."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from math import prod
from pathlib import Path

import numpy as np

from vlmchat import machine
from vlmchat.backends.onnx.graph import Graph
from vlmchat.backends.onnx.session import open_session
from vlmchat.families.base import TunedFamily
from vlmchat.families.prompt import Prompt
from vlmchat.families.spec import Block

SIDE, REPEATS = 768, 40


def rate(operator: str, inputs: type, weights: type, outputs: type) -> float:
    """Operations a second, with a product of its own on each core, at best."""
    random, cores = np.random.default_rng(0), machine.cores()
    x = random.integers(0, 100, (SIDE, SIDE)).astype(inputs)
    with tempfile.TemporaryDirectory() as folder, Path(folder, "data").open("wb") as data:
        graph, weight = Graph(data), random.integers(-50, 50, (SIDE, SIDE)).astype(weights)
        graph.output("y", graph.op(operator, graph.input("x", inputs, x.shape), weight), outputs)
        graph.save(Path(folder, "product.onnx"))
        session = open_session(Path(folder, "product.onnx"), 1)

        def repeat(_core: int) -> None:
            for _ in range(REPEATS):
                session.run(None, {"x": x})

        times = []
        with ThreadPoolExecutor(cores) as pool:
            for _ in range(3):
                started = time.perf_counter()
                list(pool.map(repeat, range(cores)))
                times.append(time.perf_counter() - started)
    return 2 * SIDE**3 * REPEATS * cores / min(times)


def first_token_limit_s(family: TunedFamily, prompt: Prompt) -> float:
    """The blocks' linear layers in 8 bits and their attention in float32. Nothing else is counted."""

    def weights(blocks: tuple[Block, ...]) -> int:
        linears = [each for block in blocks for each in (block.qkv, block.out, block.up, block.down)]
        return sum(prod(family.checkpoint.shape(f"{module}.weight")) for each in linears for module in each.modules)

    vision, decoder, tokens = family.vision, family.decoder, len(prompt)
    tiles = [tile for slot in prompt.slots for tile in family.tiles(slot.picture, slot.layout)]
    patches = [len(family.patches(tile.shape[2], tile.shape[1]).cut(tile)) for tile in tiles]
    linear = 2 * sum(patches) * weights(vision.blocks) + 2 * tokens * weights(decoder.blocks)
    attention = 4 * sum(count**2 for count in patches) * vision.width * len(vision.blocks)
    attention += 2 * tokens**2 * decoder.heads * decoder.head_dim * len(decoder.blocks)  # half of it is masked
    bytes_rate, floats_rate = rate("MatMulInteger", np.uint8, np.int8, np.int32), rate("MatMul", *[np.float32] * 3)
    return linear / bytes_rate + attention / floats_rate
