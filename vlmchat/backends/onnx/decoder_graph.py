"""The generic Llama-style decoder: new tokens' embeddings in, the last ones' logits out, the KV cache kept in place."""

from collections.abc import Callable
from functools import partial

import numpy as np

from vlmchat.backends.onnx.decoder import windows
from vlmchat.backends.onnx.layers import Layers, Recipe
from vlmchat.backends.ort.graph import Value
from vlmchat.families.spec import Attention, DecoderSpec

_HEAD_SLICE_WEIGHTS = 2**25
"""The output layer is quantized in slices, as its float32 copies would otherwise be a build's peak of memory."""


class DecoderGraph:
    def __init__(self, layers: Layers, spec: DecoderSpec, taps: int, recipe: Recipe) -> None:
        self.layers, self.graph, self.spec, self.taps, self.recipe = layers, layers.graph, spec, taps, recipe
        g = self.graph
        self.positions = [
            g.input("last_position", np.int32, [1]),
            g.input("length", np.int32, [1]),
            g.input("cos", np.float32, ["table", "frequencies"]),
            g.input("sin", np.float32, ["table", "frequencies"]),
        ]
        self.table_rows = {w: g.input(f"table_rows{w}", np.int64, [1, "tokens"]) for w in windows(spec)}
        masked = windows(spec) if spec.bidirectional else []
        self.masks = {w: g.input(f"mask{w}", np.float32, [1, 1, "tokens", "seen"]) for w in masked}

    def write(self, block_done: Callable[[], None]) -> None:
        g, shape = self.graph, (1, "tokens", self.spec.width)
        x = g.input("x0", np.float32, shape)
        for index, block in enumerate(self.spec.blocks):
            x = self.layers.block(x, block, self.recipe, partial(self.attend, index, block.attention))
            if index < self.taps:
                x = g.op("Add", x, g.input(f"x{index + 1}", np.float32, shape))
            block_done()
        x = g.rows_from(x, g.input("first_scored", np.int64, [1]))
        g.output("logits", self.logits(self.layers.norm(x, self.spec.last_norm)))

    def attend(self, index: int, layer: Attention, qkv: Value) -> Value:
        """One operator applies RoPE, appends to the cache and attends."""
        g, window = self.graph, layer.sliding_window or 0
        q, k, v = qkv, "", ""  # it takes them packed
        if layer.q_norm or layer.k_norm:
            q_width, kv_width = layer.heads * layer.head_dim, layer.kv_heads * layer.head_dim
            q, k, v = g.split(qkv, q_width, kv_width, kv_width)
            q, k = self.layers.head_norm(q, layer.q_norm, q_width), self.layers.head_norm(k, layer.k_norm, kv_width)
        halves = 2 * index, 2 * index + 1
        past = [g.input(f"past{half}", np.float32, (1, layer.kv_heads, "capacity", layer.head_dim)) for half in halves]
        operands = [
            q,
            k,
            v,
            *past,
            *self.positions,
            self.table_rows[window],
            *([self.masks[window]] if self.masks else []),
        ]
        sizes = {"num_heads": layer.heads, "kv_num_heads": layer.kv_heads, "do_rotary": 1}
        reach = {"causal": 0} if self.masks else {"local_window_size": window or -1}
        heads, *present = g.ops(3, "ms.GroupQueryAttention", *operands, **sizes, **reach)
        for half, cache in zip(halves, present, strict=True):
            g.output(f"present{half}", cache)
        return heads

    def logits(self, x: Value) -> Value:
        checkpoint, (module,) = self.layers.checkpoint, self.spec.head.modules
        weight = checkpoint.stored(f"{module}.weight")
        slices = np.array_split(weight, -(-weight.size // _HEAD_SLICE_WEIGHTS))
        parts = [self.layers.product(x, rows.astype(np.float32), None, self.recipe.head) for rows in slices]
        logits = parts[0] if len(parts) == 1 else self.graph.op("Concat", *parts, axis=-1)
        bias = f"{module}.bias"
        return self.graph.op("Add", logits, checkpoint.tensor(bias)) if bias in checkpoint else logits
