"""The generic vision encoder: one tile's `Patches` in, features `[1 + taps, tokens, hidden]` out."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from vlmchat.backends.onnx.layers import FOUR_BIT, Layers, Recipe, Scheme
from vlmchat.backends.ort.graph import Graph, Value, ints
from vlmchat.families.base import SpecFamily
from vlmchat.families.spec import Attention, Linear, Merge, Norm, Pool, Step, VisionSpec
from vlmchat.request import Weights

_RECIPES: dict[Weights, Recipe] = {
    "full": Recipe(),
    # Here each extra pass over the activations shows in the first token's time, so only those that pay are kept.
    "8bit": Recipe(qkv=Scheme(8, 32), out=Scheme(8), up=Scheme(8, 32), down=Scheme(8, 16, by_row=True)),
    "4bit": Recipe(qkv=FOUR_BIT, out=FOUR_BIT, up=FOUR_BIT, down=FOUR_BIT),
}
_WIDE_ENCODER = 2048
"""A narrower vision encoder stays at 8 bits: it takes little memory, and 4 bits would make it three times slower."""


def write_encoder(family: SpecFamily, weights: Weights, folder: Path, block_done: Callable[[], None]) -> None:
    """As `vision.onnx`, with its weights in `vision.data`."""
    narrow = weights == "4bit" and family.vision.width < _WIDE_ENCODER
    with (folder / "vision.data").open("wb") as data:
        layers = Layers(Graph(data), family.checkpoint)
        VisionGraph(layers, family.vision, _RECIPES["8bit" if narrow else weights]).write(block_done)
        layers.graph.save(folder / "vision.onnx")


class VisionGraph:
    def __init__(self, layers: Layers, spec: VisionSpec, recipe: Recipe) -> None:
        self.layers, self.graph, self.spec, self.recipe = layers, layers.graph, spec, recipe
        if spec.rotary:
            angles = self.graph.input("angles", np.float32, [1, "patches", spec.width // spec.heads // 2])
            self.cos, self.sin = self.graph.op("Cos", angles), self.graph.op("Sin", angles)
        if any(block.attention.windowed for block in spec.blocks):
            self.windows = self.graph.input("windows", np.int64, ["windows", "window"])
            self.window_mask = self.graph.input("window_mask", np.int32, ["windows", "window"])
            self.window_places = self.graph.input("window_places", np.int64, ["patches"])

    def write(self, block_done: Callable[[], None]) -> None:
        x = self.embed()
        outputs = []
        for block in self.spec.blocks:
            x = self.layers.block(x, block, self.recipe, partial(self.attend, block.attention))
            outputs.append(x)
            block_done()
        features = [self.project(x, self.spec.projector)]
        features += [self.project(outputs[index], steps) for index, steps in self.spec.taps]
        self.graph.output("features", self.graph.op("Concat", *features, axis=0))

    def embed(self) -> Value:
        g, spec, checkpoint = self.graph, self.spec, self.layers.checkpoint
        x = self.layers.linear(g.input("values", np.float32, [1, "patches", "values"]), spec.patch_embedding)
        first = np.zeros(spec.width, np.float32)
        if spec.position_table:
            table = checkpoint.tensor(spec.position_table).reshape(-1, spec.width)
            rows = g.op("Gather", table, g.input("table_rows", np.int64, ["k", "patches"]))
            weighted = g.op("Mul", rows, g.input("table_weights", np.float32, ["k", "patches", 1]))
            x, first = g.op("Add", x, g.op("ReduceSum", weighted, ints(0))), table[0]
        if spec.class_token:
            x = g.op("Concat", checkpoint.tensor(spec.class_token).reshape(1, 1, -1) + first, x, axis=1)
        return self.layers.norm(x, spec.first_norm)

    def attend(self, layer: Attention, qkv: Value) -> Value:
        g, width, heads = self.graph, self.spec.width, self.spec.heads
        q, k, v = g.split(qkv, width, width, width)
        q, k = self.layers.head_norm(q, layer.q_norm, width), self.layers.head_norm(k, layer.k_norm, width)
        if self.spec.rotary:
            q, k = (g.op("RotaryEmbedding", part, self.cos, self.sin, num_heads=heads) for part in (q, k))
        if not layer.windowed:
            return g.op("ms.MultiHeadAttention", q, k, v, num_heads=heads)
        q, k, v = (g.op("Gather", g.reshape(part, -1, width), self.windows) for part in (q, k, v))
        by_window = g.op("ms.MultiHeadAttention", q, k, v, "", self.window_mask, num_heads=heads)
        return g.op("Gather", g.reshape(by_window, 1, -1, width), self.window_places, axis=1)

    def project(self, x: Value, steps: tuple[Step, ...]) -> Value:
        if self.spec.class_token:
            x = self.graph.rows_from(x, ints(1))
        width = self.spec.width
        for step in steps:
            match step:
                case Linear(modules):
                    x = self.layers.linear(x, step, self.recipe.down)
                    width = sum(self.layers.checkpoint.shape(f"{module}.weight")[0] for module in modules)
                case Norm():
                    x = self.layers.norm(x, step)
                case Merge(rows):
                    width *= rows
                    x = self.graph.reshape(x, 1, -1, width)
                case Pool(rows):
                    x = self.graph.op("ReduceMean", self.graph.reshape(x, 1, -1, rows, width), ints(2), keepdims=0)
                case _:
                    assert isinstance(step, str)
                    x = self.layers.activate(x, step)
        return x
