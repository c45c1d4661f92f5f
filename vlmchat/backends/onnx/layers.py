"""The layers that the encoder and the decoder share. Values are `[batch, tokens, width]`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from vlmchat.backends.onnx import quantize
from vlmchat.backends.ort.graph import Graph, Value
from vlmchat.families.checkpoint import Checkpoint
from vlmchat.families.spec import Activation, Block, Floats, Linear, Norm


@dataclass(frozen=True)
class Scheme:
    """How one linear layer is quantized."""

    bits: int
    rotation: int = 1
    """Rotate blocks of this many inputs first, so that no single channel sets the range."""
    by_row: bool = False
    """Bring each token to the same size first, so that no single token does."""
    group: int | None = None
    """For 4 bits: give this many inputs a scale of their own, in weights and activations."""


FOUR_BIT = Scheme(4, rotation=32, group=32)


@dataclass(frozen=True)
class Recipe:
    """The scheme of each linear layer of a block, and of a decoder's output layer. `None` is float32."""

    qkv: Scheme | None = None
    out: Scheme | None = None
    up: Scheme | None = None
    down: Scheme | None = None
    head: Scheme | None = None


class Layers:
    def __init__(self, graph: Graph, checkpoint: Checkpoint) -> None:
        self.graph = graph
        self.checkpoint = checkpoint

    def linear(self, x: Value, linear: Linear, scheme: Scheme | None = None, scale: str | None = None) -> Value:
        """`x @ weight.T + bias`, times the tensor named `scale`."""
        weight, bias = self.checkpoint.linear(linear)
        if scale is not None:
            factors = self.checkpoint.tensor(scale)
            weight, bias = weight * factors[:, None], None if bias is None else bias * factors
        return self.product(x, weight, bias, scheme)

    def product(self, x: Value, weight: Floats, bias: Floats | None, scheme: Scheme | None) -> Value:
        g, inputs = self.graph, weight.shape[1]
        if scheme is None:
            return self._add(g.op("MatMul", x, weight.T), bias)
        if scheme.rotation > 1:
            rotation = quantize.rotation_for(inputs, scheme.rotation)
            weight = quantize.rotate(weight, rotation)
            x = g.reshape(g.op("MatMul", g.reshape(x, 0, -1, len(rotation)), rotation), 0, -1, inputs)
        if scheme.group and inputs % scheme.group == 0:
            shape = {"K": inputs, "N": len(weight), "bits": scheme.bits, "block_size": scheme.group}
            packed = quantize.to_4bit(weight, scheme.group)
            return self._add(g.op("ms.MatMulNBits", x, *packed, **shape, accuracy_level=4), bias)
        integers, scales = quantize.to_8bit(weight)
        if not scheme.by_row:
            return g.op("ms.DynamicQuantizeMatMul", x, integers.T, scales, "", "" if bias is None else bias)
        x, shrink = g.ops(2, "SimplifiedLayerNormalization", x, np.ones(inputs, np.float32), epsilon=1e-12)
        return self._add(g.op("Div", g.op("ms.DynamicQuantizeMatMul", x, integers.T, scales), shrink), bias)

    def _add(self, x: Value, bias: Floats | None) -> Value:
        return x if bias is None else self.graph.op("Add", x, bias)

    def norm(self, x: Value, norm: Norm | None) -> Value:
        if norm is None:
            return x
        weight = self.checkpoint.tensor(f"{norm.module}.weight")
        if norm.kind == "rms":
            return self.graph.op("SimplifiedLayerNormalization", x, weight, epsilon=norm.eps)
        bias = self.checkpoint.tensor(f"{norm.module}.bias")
        return self.graph.op("LayerNormalization", x, weight, bias, epsilon=norm.eps)

    def head_norm(self, x: Value, norm: Norm | None, width: int) -> Value:
        """A QK norm, over each head or over all as its weight's length says."""
        if norm is None:
            return x
        (span,) = self.checkpoint.shape(f"{norm.module}.weight")
        return self.graph.reshape(self.norm(self.graph.reshape(x, 0, -1, span), norm), 0, -1, width)

    def activate(self, x: Value, activation: Activation) -> Value:
        if activation in ("silu", "quick_gelu"):  # both are x * sigmoid(alpha * x)
            return self.graph.op("ms.QuickGelu", x, alpha=1.0 if activation == "silu" else 1.702)
        return self.graph.op("ms.FastGelu" if activation == "gelu_tanh" else "ms.Gelu", x)

    def block(self, x: Value, block: Block, recipe: Recipe, attend: Callable[[Value], Value]) -> Value:
        """`attend` turns q, k and v, side by side, into the heads' outputs."""
        g, attention, mlp = self.graph, block.attention, block.mlp
        heads = attend(self.linear(self.norm(x, attention.norm), attention.qkv, recipe.qkv))
        branch = self.linear(heads, attention.out, recipe.out, attention.out_scale)
        x = g.op("Add", x, self.norm(branch, attention.out_norm))
        middle = self.linear(self.norm(x, mlp.norm), mlp.up, recipe.up)
        if mlp.gated:
            gate, value = g.ops(2, "Split", middle, axis=-1, num_outputs=2)
            middle = g.op("Mul", self.activate(gate, mlp.activation), value)
        else:
            middle = self.activate(middle, mlp.activation)
        branch = self.linear(middle, mlp.down, recipe.down, mlp.out_scale)
        return g.op("Add", x, self.norm(branch, mlp.out_norm))
