"""The layers that encoder and decoder share, with their weights on the device. `families/spec.py` gives the maths.

Each adds its branch to `x`, which is `[tokens, width]`. Any layer scale is multiplied into the branch's last matrix.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vlmchat.backends.cuda.batch import Rows, Spans
from vlmchat.backends.cuda.budget import MLP_VALUES
from vlmchat.backends.cuda.matrix import Matrix
from vlmchat.backends.cuda.torch_ops import TorchOps
from vlmchat.backends.cuda.weights import DeltaRule, Heads, NormWeights
from vlmchat.families.spec import Activation


def _linear(
    ops: TorchOps,
    x: Tensor,
    matrix: Matrix,
    norm: NormWeights | None = None,
    activation: Activation | None = None,
    gated: bool = False,
) -> Tensor:
    """`ops.linear`, also for the clipped matrices of Gemma 4's encoder."""
    if not (clamps := matrix.clamps):
        return ops.linear(x, matrix, norm, activation, gated)
    x, y = ops.norm(x, norm) if norm else x, None
    for low, high, outputs in clamps.inputs:
        product = ops.linear(x.clamp(low, high), matrix)
        y = product if y is None else product.where(outputs, y)
    assert y is not None
    y.clamp_(clamps.lowest, clamps.highest)
    return ops.activate(y, activation, gated) if activation else y


def _side_by_side(ops: TorchOps, x: Tensor, matrices: Sequence[Matrix], norm: NormWeights) -> Tensor:
    if len(matrices) == 1:
        return _linear(ops, x, matrices[0], norm)
    if any(matrix.clamps for matrix in matrices):
        return torch.cat([_linear(ops, x, matrix, norm) for matrix in matrices], 1)
    return ops.linears(x, matrices, norm)


def _add(ops: TorchOps, total: Tensor, x: Tensor, matrix: Matrix, norm: NormWeights | None) -> None:
    if norm:
        ops.add_norm(total, _linear(ops, x, matrix), norm)
    elif matrix.clamps:
        total += _linear(ops, x, matrix)
    else:
        ops.add_linear(total, x, matrix)


def _slices(x: Tensor, middle: int) -> tuple[Tensor, ...]:
    slices: tuple[Tensor, ...] = x.split(max(MLP_VALUES // middle // 128, 1) * 128)
    return slices


@dataclass(frozen=True, eq=False)
class AttentionLayer:
    norm: NormWeights
    qkv: Sequence[Matrix]
    """Several, where a file gives q, k and v different types."""
    heads: Heads
    gated: bool
    out: Matrix
    out_norm: NormWeights | None

    def __call__(self, ops: TorchOps, x: Tensor, attend: Callable[[Tensor, Heads], Tensor]) -> None:
        qkv = _side_by_side(ops, x, self.qkv, self.norm)
        mixed = attend(qkv, self.heads)
        if self.gated:
            mixed = ops.gate(mixed, qkv[:, -mixed.shape[1] :], "sigmoid")
        _add(ops, x, mixed, self.out, self.out_norm)


@dataclass(frozen=True, eq=False)
class DeltaNetLayer:
    norm: NormWeights
    qkvz: Sequence[Matrix]
    ba: Matrix
    rule: DeltaRule
    head_norm: NormWeights
    out: Matrix

    def __call__(self, ops: TorchOps, x: Tensor, states: Tensor, batch: Rows | Spans) -> None:
        qkvz, ba = _side_by_side(ops, x, self.qkvz, self.norm), ops.linear(x, self.ba, self.norm)
        mixed = ops.delta_rule(qkvz, ba, self.rule, states, batch)
        ops.add_linear(x, ops.gate(mixed, qkvz[:, -mixed.shape[1] :], "silu", self.head_norm), self.out)


@dataclass(frozen=True, eq=False)
class MlpLayer:
    norm: NormWeights
    up: Matrix
    """When gated, gates and values alternate, so that one program computes both of a pair."""
    down: Matrix
    activation: Activation
    gated: bool
    out_norm: NormWeights | None

    def middle(self, ops: TorchOps, x: Tensor) -> Tensor:
        return _linear(ops, x, self.up, self.norm, self.activation, self.gated)

    def __call__(self, ops: TorchOps, x: Tensor) -> None:
        for rows in _slices(x, self.up.outputs):
            _add(ops, rows, self.middle(ops, rows), self.down, self.out_norm)


@dataclass(frozen=True, eq=False)
class ExpertsLayer:
    norm: NormWeights
    router_norm: NormWeights
    router: Matrix
    up: Matrix
    down: Matrix
    activation: Activation
    top_k: int
    expert_scale: Tensor | None
    routed_norm: NormWeights | None
    shared: MlpLayer | None
    shared_gate: Matrix | None
    out_norm: NormWeights | None

    def __call__(self, ops: TorchOps, x: Tensor) -> None:
        for rows in _slices(x, self.top_k * x.shape[1]):
            self._add(ops, rows)

    def _add(self, ops: TorchOps, x: Tensor) -> None:
        shares, chosen = ops.route(ops.linear(x, self.router, self.router_norm), self.top_k, self.expert_scale)
        outputs = ops.experts(x, self.norm, chosen, self.up, self.down, self.activation)
        shared = self._shared(ops, x, self.shared) if self.shared else None
        gate = ops.linear(x, self.shared_gate, self.norm) if self.shared_gate else None
        if not (self.routed_norm or self.out_norm):
            ops.add_mixture(x, outputs, shares, shared, gate)
            return
        ops.add_mixture(y := torch.zeros_like(x), outputs, shares)
        y = ops.norm(y, self.routed_norm) if self.routed_norm else y
        if shared is not None:
            y += shared if gate is None else shared * gate.sigmoid()
        x += ops.norm(y, self.out_norm) if self.out_norm else y

    def _shared(self, ops: TorchOps, x: Tensor, shared: MlpLayer) -> Tensor:
        y = ops.linear(shared.middle(ops, x), shared.down)
        return ops.norm(y, shared.out_norm) if shared.out_norm else y


@dataclass(frozen=True, eq=False)
class PerLayerInputLayer:
    gate: Matrix
    out: Matrix
    activation: Activation
    out_norm: NormWeights

    def __call__(self, ops: TorchOps, x: Tensor, own: Tensor) -> None:
        _add(ops, x, ops.gate(own, ops.linear(x, self.gate), self.activation), self.out, self.out_norm)


@dataclass(frozen=True, eq=False)
class Layer:
    mixer: AttentionLayer | DeltaNetLayer
    ffn: MlpLayer | ExpertsLayer
    per_layer: PerLayerInputLayer | None
    scale: Tensor | None
