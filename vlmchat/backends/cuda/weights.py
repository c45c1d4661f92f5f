"""A spec's norms and heads, with their weights on the device. `matrix.py` has the matrices."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class NormWeights:
    gain: Tensor
    eps: float
    bias: Tensor | None = None
    centred: bool = False
    """A layer norm; otherwise an RMS norm."""


@dataclass(frozen=True, eq=False)
class Heads:
    """How a row of q, k and v is cut into attention heads, and how far back its queries see."""

    queries: int
    keys: int
    size: int
    q_norm: NormWeights | None = None
    k_norm: NormWeights | None = None
    v_norm: NormWeights | None = None
    """Each spans one head or all, as the length of its gain says."""
    window: int | None = None
    """The sliding window: the most tokens that a query sees, up to its own."""
    bidirectional: bool = False
    """Whether they see ahead, as far as `Spans.attend_until` says."""
    stores: bool = True
    """Otherwise a row holds q alone, and the keys and values are an earlier layer's."""


@dataclass(frozen=True, eq=False)
class DeltaRule:
    """A recurrent state is a row of float32: the last inputs of `conv`, then `[value heads, value size, key size]`."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv: Tensor
    """`[taps, channels]`"""
    decay: Tensor
    dt_bias: Tensor
