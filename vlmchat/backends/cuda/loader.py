"""From the names in a spec to weights on the device, one tensor at a time."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache
from itertools import groupby
from math import prod
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vlmchat.backends.cuda import layers
from vlmchat.backends.cuda.engine_files import EngineFiles
from vlmchat.backends.cuda.matrix import Clamps, Matrix
from vlmchat.backends.cuda.torch_ops import TorchOps
from vlmchat.backends.cuda.weights import DeltaRule, Heads, NormWeights
from vlmchat.families.checkpoint import Checkpoint
from vlmchat.families.spec import Attention, Block, DeltaNet, Experts, Linear, Mlp, Norm, PerLayerInput

_VALUES_AT_ONCE = 1 << 28
"""Of a tensor that passes through float32 on the host."""


class Loader:
    def __init__(self, checkpoint: Checkpoint, files: EngineFiles, ops: TorchOps) -> None:
        self.ops = ops
        self.offloaded: Collection[str] = ()
        """The first modules of the quantized matrices that stay in the host's memory."""
        self._checkpoint = checkpoint
        self._files = files
        self._open: Callable[[Path], Any] = cache(lambda path: safe_open(path, "pt"))

    def tensor(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        """One that the checkpoint holds quantized is dequantized."""
        checkpoint, device, dtype = self._checkpoint, self.ops.device, dtype or self.ops.dtype
        if path := checkpoint.file(name):
            try:  # A copy even on the CPU, where the tensor would otherwise change with its file.
                return self._open(path).get_tensor(name).to(device, copy=True).to(dtype)
            except (OSError, SafetensorError) as error:
                raise checkpoint.damaged(path.name, error) from error
        if prod(shape := checkpoint.shape(name)) <= _VALUES_AT_ONCE:
            return torch.tensor(checkpoint.tensor(name)).to(device, dtype)
        whole, count = torch.empty(shape, dtype=dtype, device=device), _VALUES_AT_ONCE // prod(shape[1:])
        for start in range(0, len(whole), count):
            whole[start : start + count] = torch.tensor(checkpoint.rows(name, slice(start, start + count)))
        return whole

    def _bias(self, module: str) -> Tensor | None:
        return self.tensor(f"{module}.bias") if f"{module}.bias" in self._checkpoint else None

    def norm(self, norm: Norm) -> NormWeights:
        centred = norm.kind == "layer"
        return NormWeights(self.tensor(f"{norm.module}.weight"), norm.eps, self._bias(norm.module), centred)

    def _any_norm(self, norm: Norm | None) -> NormWeights | None:
        return self.norm(norm) if norm else None

    def matrix(self, linear: Linear, gated: bool = False, scale: str | None = None) -> Matrix:
        """From the engine if it is quantized there. `scale` names a tensor that multiplies the outputs."""
        if linear in self._files:
            matrix = self._files.read(linear, self.ops.device, self.ops.dtype, linear.modules[0] in self.offloaded)
        else:
            matrix = self._whole(linear, gated, scale)
        return replace(matrix, clamps=self._clamps(linear, gated))

    def _matrices(self, linear: Linear) -> list[Matrix]:
        return [self.matrix(part) for part in parts_of(self._checkpoint, linear)]

    def _whole(self, linear: Linear, gated: bool, scale: str | None) -> Matrix:
        weights = joined([self.tensor(f"{module}.weight").flatten(1) for module in linear.modules], gated)
        matrix = Matrix(weights, weights.shape[1], self.biases(linear, gated))
        return (
            matrix.changed(lambda rows: rows * self.tensor(scale).view(-1, *[1] * (rows.ndim - 1))) if scale else matrix
        )

    def biases(self, linear: Linear, gated: bool) -> Tensor | None:
        biases = [self._bias(module) for module in linear.modules]
        if (some := next((bias for bias in biases if bias is not None), None)) is None:
            return None
        counts = [self._checkpoint.shape(f"{module}.weight")[0] for module in linear.modules]
        return joined([some.new_zeros(n) if own is None else own for n, own in zip(counts, biases, strict=True)], gated)

    def _clamps(self, linear: Linear, gated: bool) -> Clamps | None:
        if not (clamps := self._checkpoint.clamps(linear)):
            return None
        counts = [self._checkpoint.shape(f"{module}.weight")[0] for module in linear.modules]
        bounds = joined([torch.tensor([own] * count) for own, count in zip(clamps, counts, strict=True)], gated)
        inputs = [
            (low, high, (bounds[:, :2] == torch.tensor([low, high])).all(1).to(self.ops.device))
            for low, high in dict.fromkeys(own[:2] for own in clamps)
        ]
        return Clamps(inputs, *bounds.T[2:].to(self.ops.device, self.ops.dtype).contiguous())

    def attention(self, spec: Attention) -> layers.AttentionLayer:
        q_norm, k_norm, v_norm = map(self._any_norm, (spec.q_norm, spec.k_norm, spec.v_norm))
        heads = Heads(spec.heads, spec.kv_heads, spec.head_dim, q_norm, k_norm, v_norm)
        return layers.AttentionLayer(
            norm=self.norm(spec.norm),
            qkv=self._matrices(spec.qkv),
            heads=replace(
                heads, window=spec.sliding_window, bidirectional=spec.bidirectional, stores=spec.kv_source is None
            ),
            gated=spec.gated,
            out=self.matrix(spec.out, scale=spec.out_scale),
            out_norm=self._any_norm(spec.out_norm),
        )

    def _delta_net(self, spec: DeltaNet) -> layers.DeltaNetLayer:
        conv, decay, dt_bias = (self.tensor(name, torch.float32) for name in (spec.conv, spec.decay, spec.dt_bias))
        sizes = spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim
        return layers.DeltaNetLayer(
            norm=self.norm(spec.norm),
            qkvz=self._matrices(spec.qkvz),
            ba=self.matrix(spec.ba),
            rule=DeltaRule(*sizes, conv[:, 0].T.contiguous(), decay, dt_bias),
            head_norm=self.norm(spec.head_norm),
            out=self.matrix(spec.out),
        )

    def mlp(self, spec: Mlp) -> layers.MlpLayer:
        up, down = self.matrix(spec.up, gated=spec.gated), self.matrix(spec.down, scale=spec.out_scale)
        return layers.MlpLayer(
            self.norm(spec.norm), up, down, spec.activation, spec.gated, self._any_norm(spec.out_norm)
        )

    def _experts(self, spec: Experts) -> layers.ExpertsLayer:
        return layers.ExpertsLayer(
            norm=self.norm(spec.norm),
            router_norm=self.norm(spec.router_norm),
            router=self.matrix(spec.router),
            up=self.matrix(spec.up, gated=True),
            down=self.matrix(spec.down),
            activation=spec.activation,
            top_k=spec.top_k,
            expert_scale=self.tensor(spec.expert_scale) if spec.expert_scale else None,
            routed_norm=self._any_norm(spec.routed_norm),
            shared=self.mlp(spec.shared) if spec.shared else None,
            shared_gate=self.matrix(spec.shared_gate) if spec.shared_gate else None,
            out_norm=self._any_norm(spec.out_norm),
        )

    def _per_layer(self, spec: PerLayerInput) -> layers.PerLayerInputLayer:
        gate, out = self.matrix(spec.gate), self.matrix(spec.out)
        return layers.PerLayerInputLayer(gate, out, spec.activation, self.norm(spec.out_norm))

    def layer(self, block: Block) -> layers.Layer:
        return layers.Layer(
            self.attention(block.mixer) if isinstance(block.mixer, Attention) else self._delta_net(block.mixer),
            self.mlp(block.ffn) if isinstance(block.ffn, Mlp) else self._experts(block.ffn),
            self._per_layer(block.per_layer) if block.per_layer else None,
            self.tensor(block.scale) if block.scale else None,
        )


def parts_of(checkpoint: Checkpoint, linear: Linear) -> list[Linear]:
    """Its runs of modules that are stored in one type."""
    return [Linear(*run) for _, run in groupby(linear.modules, lambda name: checkpoint.quantization(f"{name}.weight"))]


def joined(parts: list[Tensor], gated: bool) -> Tensor:
    """The rows of all the parts. When gated, those of the first half alternate with those of the second."""
    rows = parts[0] if len(parts) == 1 else torch.cat(parts)
    return torch.stack(rows.chunk(2), 1).flatten(0, 1) if gated else rows
