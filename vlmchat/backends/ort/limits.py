"""The soonest that this CPU could give the first token: a prompt's products, at the rates of bare matrix products."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from math import prod
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from vlmchat import machine
from vlmchat.backends.ort.graph import Graph
from vlmchat.backends.ort.session import open_session
from vlmchat.families.base import SpecFamily
from vlmchat.families.prompt import Prompt

_SIDE, _REPEATS = 768, 40


def _rate(operator: str, inputs: DTypeLike, weights: DTypeLike, outputs: DTypeLike) -> float:
    """Operations a second, with a product of its own on each core, at best."""
    random, cores = np.random.default_rng(0), machine.cores()
    x = random.integers(0, 100, (_SIDE, _SIDE)).astype(inputs)
    with tempfile.TemporaryDirectory() as folder, Path(folder, "data").open("wb") as data:
        graph, weight = Graph(data), random.integers(-50, 50, (_SIDE, _SIDE)).astype(weights)
        graph.output("y", graph.op(operator, graph.input("x", inputs, x.shape), weight), outputs)
        graph.save(Path(folder, "product.onnx"))
        session = open_session(Path(folder, "product.onnx"), 1)

        def repeat(_core: int) -> None:
            for _ in range(_REPEATS):
                session.run(None, {"x": x})

        times = []
        with ThreadPoolExecutor(cores) as pool:
            for _ in range(3):
                started = time.perf_counter()
                list(pool.map(repeat, range(cores)))
                times.append(time.perf_counter() - started)
    return 2 * _SIDE**3 * _REPEATS * cores / min(times)


def first_token_limit_s(family: SpecFamily, prompt: Prompt, backend: str) -> float:
    """The blocks' linear layers in 8 bits, and their attention in float32 but for `cpu`'s encoder.

    Windowed attention is not counted.
    """
    vision, decoder, tokens, count = family.vision, family.decoder, len(prompt), family.checkpoint.count
    sizes = [view.size for slot in prompt.slots for view in family.views(slot.picture, slot.layout)]
    patches = [prod(size) // family.patches(*size).side ** 2 for size in sizes]
    linear = 2 * sum(patches) * count(*vision.linears) + 2 * tokens * count(*decoder.linears)
    whole = sum(not block.attention.windowed for block in vision.blocks)
    seeing = 4 * sum(each**2 for each in patches) * vision.width * whole
    attention = 2 * tokens**2 * sum(a.heads * a.head_dim for a in decoder.attentions)  # half of it is masked
    bytes_rate, floats_rate = _rate("MatMulInteger", np.uint8, np.int8, np.int32), _rate("MatMul", *[np.float32] * 3)
    return linear / bytes_rate + seeing / (bytes_rate if backend == "cpu" else floats_rate) + attention / floats_rate
