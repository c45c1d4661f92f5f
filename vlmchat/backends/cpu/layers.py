"""The layers that the vision encoder and the decoder share, written as ops."""

from collections.abc import Mapping
from itertools import accumulate, zip_longest
from typing import Any

import numpy as np

from vlmchat.backends.cpu.matrix import Format, Matrix
from vlmchat.backends.cpu.program import Normalizer, Program
from vlmchat.families.checkpoint import Checkpoint
from vlmchat.families.spec import Attention, Floats, Linear, Mlp, Norm

Matrices = Mapping[tuple[str, ...], list[Matrix]]
"""For the modules of each linear layer, the matrices whose outputs stand side by side."""


def columns(rows: Floats, *widths: int) -> list[Floats]:
    """Views of these widths, and one of the rest."""
    return np.split(rows, list(accumulate(widths)), 1)


class Layers:
    def __init__(self, program: Program, checkpoint: Checkpoint, matrices: Matrices) -> None:
        self.program, self._checkpoint, self._matrices = program, checkpoint, matrices

    def _norm(self, norm: Norm | None) -> Normalizer | None:
        if norm is None:
            return None
        weight = self._checkpoint.tensor(f"{norm.module}.weight")
        bias = self._checkpoint.tensor(f"{norm.module}.bias") if norm.kind == "layer" else None
        return Normalizer(norm.kind, len(weight), norm.eps, weight, bias)

    def _bias(self, linear: Linear) -> Floats | None:
        checkpoint = self._checkpoint
        if not any(f"{module}.bias" in checkpoint for module in linear.modules):
            return None
        parts = [
            checkpoint.tensor(f"{module}.bias")
            if f"{module}.bias" in checkpoint
            else np.zeros(checkpoint.shape(f"{module}.weight")[0], np.float32)
            for module in linear.modules
        ]
        return np.concatenate(parts)

    def _linear(
        self, y: Floats | str, linear: Linear, x: Floats | None, *norm: Any, accumulate: bool = False, **gating: Any
    ) -> Floats:
        """`y = linear(norm(x) * activation(gate))`. A string names a buffer for it."""
        program, matrices, bias = self.program, self._matrices[linear.modules], self._bias(linear)
        widths, clamps = [matrix.outputs for matrix in matrices], self._checkpoint.clamps(linear)
        y = program.buffer(y, sum(widths)) if isinstance(y, str) else y
        if sum(widths) != y.shape[1]:
            raise ValueError(f"{linear.modules[0]} has {sum(widths)} outputs in place of {y.shape[1]}")
        h, made_for, first = program.buffer("h", matrices[0].inputs), None, 0
        for matrix, clamp in zip_longest(matrices, clamps or ()):
            wanted = matrix.format if matrix.format.quantized else Format.F32, clamp and clamp[:2]
            if wanted != made_for:
                source = program.rowwise(h, x, *norm, **gating, quantize=wanted[0], clip=wanted[1]) or h
            made_for, own, first = wanted, slice(first, first + matrix.outputs), first + matrix.outputs
            own_bias = bias if bias is None else bias[own]
            if clamp:
                program.linear(part := program.buffer("unclamped", matrix.outputs), source, matrix, own_bias)
                program.rowwise(y[:, own], part, clip=clamp[2:], plus=y[:, own] if accumulate else None)
            else:
                program.linear(y[:, own], source, matrix, own_bias, accumulate=accumulate)
        return y

    def _residual(self, x: Floats, linear: Linear, layer: Attention | Mlp, *source: Any, **gating: Any) -> None:
        """`x += linear(...)`, through the layer's `out_scale` and `out_norm`."""
        if not (layer.out_scale or layer.out_norm):
            self._linear(x, linear, *source, accumulate=True, **gating)
            return
        assert not (layer.out_scale and layer.out_norm)
        scale = Normalizer(None, x.shape[1], 0, self._checkpoint.tensor(layer.out_scale)) if layer.out_scale else None
        branch = self._linear("branch", linear, *source, **gating)
        self.program.rowwise(x, branch, scale or self._norm(layer.out_norm), plus=x)

    def _qkv(self, x: Floats, layer: Attention, rope_table: Floats | None) -> list[Floats]:
        """q, k, v and the gate, after their norms and RoPE. Those that the layer lacks have no columns."""
        kv_width = layer.kv_heads * layer.head_dim * (layer.kv_source is None)
        qkv = self._linear("qkv", layer.qkv, x, self._norm(layer.norm))
        q, k, v, gate = columns(qkv, layer.heads * layer.head_dim, kv_width, kv_width)
        for part, norm in (q, layer.q_norm), (k, layer.k_norm), (v, layer.v_norm):
            if norm:
                self.program.rowwise(part, part, self._norm(norm))
        if layer.rotary_dim:
            assert rope_table is not None
            self.program.rope(qkv[:, : q.shape[1] + kv_width], rope_table, layer.head_dim)
        return [q, k, v, gate]

    def _middle(self, x: Floats, layer: Mlp) -> dict[str, Any]:
        """The input of `down`, as arguments of `_linear`."""
        gate, *value = np.split(self._linear("up", layer.up, x, self._norm(layer.norm)), 1 + layer.gated, 1)
        return {"x": value[0] if value else None, "gate": gate, "activation": layer.activation}

    def _mlp(self, x: Floats, layer: Mlp) -> None:
        middle = self._middle(x, layer)
        self._residual(x, layer.down, layer, middle.pop("x"), **middle)
