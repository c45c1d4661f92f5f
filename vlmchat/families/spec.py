"""A network described as data: sizes, switches and the names of its weights.

Families fill these in, and each runtime holds one generic encoder and decoder that read them.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]
Activation = Literal["gelu", "gelu_tanh", "quick_gelu", "silu"]

ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "silu": "silu",
}
"""By the names that configs use."""


class Feature(StrEnum):
    """What a network may need beyond attention and a dense MLP. A back end lists those that it has."""

    DELTA_NET = "Gated DeltaNet layers"
    GATED_ATTENTION = "gated attention"
    """`Attention.gated`, and a `rotary_dim` below `head_dim`."""
    EXPERTS = "mixtures of experts"
    GEMMA4 = "Gemma 4's layers"
    """Heads and RoPE tables of two sizes, `v_norm`, `kv_source`, `bidirectional` in only some blocks, `Block.scale`,
    per-layer embeddings and `soft_cap`. In the encoder also `out_norm`, `Affine` and `Checkpoint.clamps`."""


@dataclass(frozen=True, init=False)
class Linear:
    """Modules whose outputs stand side by side, such as q, k and v. Each has `.weight` and perhaps `.bias`."""

    modules: tuple[str, ...]

    def __init__(self, *modules: str) -> None:
        object.__setattr__(self, "modules", modules)


@dataclass(frozen=True)
class Norm:
    """Normalises the last axis. A layer norm has `.weight` and `.bias`; an RMS norm has `.weight`."""

    module: str
    kind: Literal["layer", "rms"]
    eps: float


@dataclass(frozen=True)
class Merge:
    """Joins each `rows` consecutive rows into one. Families order their patches so that this is a pixel shuffle."""

    rows: int


@dataclass(frozen=True)
class Pool:
    """Replaces each `rows` consecutive rows by their mean."""

    rows: int


@dataclass(frozen=True)
class Affine:
    """Multiplies each row by the vector `.weight`, and adds `.bias`."""

    module: str


Step = Linear | Norm | Merge | Pool | Affine | Activation


@dataclass(frozen=True, kw_only=True)
class Attention:
    """Softmax attention: `out_norm(out(attend(qkv(norm(x)))))`. Scores are divided by the root of `head_dim`.

    Its state is a KV cache, which can be trimmed.
    """

    norm: Norm
    qkv: Linear
    out: Linear
    heads: int
    kv_heads: int
    """Consecutive query heads share one."""
    head_dim: int
    rotary_dim: int = 0
    """RoPE pairs element i of a head with i + rotary_dim / 2, and leaves those from `rotary_dim` on alone."""
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    v_norm: Norm | None = None
    """All three before RoPE. The length of the weight says whether it spans one head or all."""
    gated: bool = False
    """After v, `qkv` gives a gate as wide as q. The heads' outputs are multiplied by its sigmoid before `out`."""
    kv_source: int | None = None
    """The index of an earlier block whose KV cache it reads. `qkv` then gives q alone."""
    sliding_window: int | None = None
    """In a decoder: the token at cache position p sees none before p - sliding_window + 1. RoPE is the sliding one."""
    bidirectional: bool = False
    """In a decoder: it sees ahead as far as `Prompt.attend_until` says."""
    windowed: bool = False
    """In an encoder: it stays inside `Patches.windows`."""
    out_scale: str | None = None
    """A tensor that multiplies the outputs of `out` (layer scale)."""
    out_norm: Norm | None = None

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.qkv, self.out


@dataclass(frozen=True, kw_only=True)
class DeltaNet:
    """Gated DeltaNet, a linear attention. For each token, with `h = norm(x)`:

        q, k, v, z = qkvz(h);  b, a = ba(h)
        q, k, v = silu(conv(q, k, v))
        q, k = each head over sqrt(its sum of squares + 1e-6);  q /= sqrt(key_dim)

    Then each value head, with its state S `[key_dim, value_dim]` in float32:

        S *= exp(decay * softplus(a + dt_bias))
        S += outer(k, sigmoid(b) * (v - k @ S))
        y = head_norm(q @ S) * silu(z)

    The result is `out(y)`. Its state, S and the last `taps - 1` inputs of `conv`, can be copied but not trimmed.
    """

    norm: Norm
    qkvz: Linear
    ba: Linear
    """One b for each value head, then one a. It is small, and quantization hurts it."""
    conv: str
    """A causal depthwise kernel `[channels of q, k and v, 1, taps]` with no bias. The last tap takes the new token."""
    decay: str
    dt_bias: str
    """Both `[value_heads]`. `decay` is negative."""
    head_norm: Norm
    out: Linear
    key_heads: int
    """Consecutive value heads share one."""
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.qkvz, self.ba, self.out


@dataclass(frozen=True, kw_only=True)
class Mlp:
    """A dense feed-forward layer: `out_norm(down(activate(up(norm(x)))))`."""

    norm: Norm
    up: Linear
    down: Linear
    activation: Activation
    gated: bool = False
    """`up` gives the gate and then the value, and the middle is `activate(gate) * value`."""
    out_scale: str | None = None
    """A tensor that multiplies the outputs of `down` (layer scale)."""
    out_norm: Norm | None = None

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.up, self.down


@dataclass(frozen=True, kw_only=True)
class Experts:
    """A mixture of experts, each a gated MLP without biases. For each token, with `h = norm(x)`:

        scores, chosen = top_k(router(router_norm(x)));  shares = softmax(scores) * expert_scale[chosen]
        routed = routed_norm(sum(share * expert(h)))

    The result is `out_norm(routed + sigmoid(shared_gate(h)) * shared(x))`, less the parts that are `None`.
    """

    norm: Norm
    router_norm: Norm
    """Often equal to `norm`, as that of `shared` is."""
    router: Linear
    up: Linear
    """Two modules, gate and value. Each is `[count * middle, width]`, one expert's rows after the other's."""
    down: Linear
    """`[count * width, middle]`, likewise."""
    activation: Activation
    count: int
    top_k: int
    middle: int
    expert_scale: str | None = None
    routed_norm: Norm | None = None
    shared: Mlp | None = None
    shared_gate: Linear | None = None
    out_norm: Norm | None = None

    @property
    def linears(self) -> tuple[Linear, ...]:
        gate = (self.shared_gate,) if self.shared_gate else ()
        return self.router, self.up, self.down, *(self.shared.linears if self.shared else ()), *gate


@dataclass(frozen=True, kw_only=True)
class PerLayerInput:
    """Mixes in the block's slice of the `PerLayerEmbedding`: `out_norm(out(activate(gate(x)) * slice))`."""

    gate: Linear
    out: Linear
    activation: Activation
    out_norm: Norm


@dataclass(frozen=True)
class Block:
    """A pre-norm residual layer: `x += mixer(x)`, `x += ffn(x)`, and perhaps `x += per_layer(x)` and `x *= scale`."""

    mixer: Attention | DeltaNet
    ffn: Mlp | Experts
    per_layer: PerLayerInput | None = None
    scale: str | None = None
    """A tensor of one number."""

    @property
    def attention(self) -> Attention:
        """The mixer, in an encoder or in a back end that has no other kind."""
        assert isinstance(self.mixer, Attention)
        return self.mixer

    @property
    def mlp(self) -> Mlp:
        """The feed-forward layer, in an encoder or in a back end that has no other kind."""
        assert isinstance(self.ffn, Mlp)
        return self.ffn

    @property
    def linears(self) -> tuple[Linear, ...]:
        extra = (self.per_layer.gate, self.per_layer.out) if self.per_layer else ()
        return *self.mixer.linears, *self.ffn.linears, *extra


@dataclass(frozen=True)
class VisionSpec:
    """A ViT and its projector, which make one tile's `Patches` into features `[1 + len(taps), tokens, hidden]`."""

    width: int
    patch_embedding: Linear
    """A convolution's kernel counts as a matrix over flattened patches."""
    blocks: tuple[Block, ...]
    """Only those that run. All have heads of one size, which together are as wide as the encoder."""
    projector: tuple[Step, ...]
    position_table: str | None = None
    class_token: str | None = None
    """Stands before the patches with row 0 of the position table, and is dropped before the projector."""
    first_norm: Norm | None = None
    taps: tuple[tuple[int, tuple[Step, ...]], ...] = ()
    """(index of a block, projector of its output). The k-th is added to the output of the decoder's k-th block."""

    @property
    def heads(self) -> int:
        return self.blocks[0].attention.heads

    @property
    def rotary(self) -> bool:
        return self.blocks[0].attention.rotary_dim > 0

    @property
    def linears(self) -> list[Linear]:
        """Those of the blocks."""
        return [linear for block in self.blocks for linear in block.linears]


@dataclass(frozen=True)
class Patches:
    """How the vision encoder takes a tile of one size. All its patches attend to each other, and to nothing else."""

    side: int
    merge: int = 1
    """The patches go row by row, but each square of `merge` x `merge` is consecutive."""
    frames: int = 1
    """An encoder that reads video gets each channel of a still patch this many times."""
    table_rows: Ints | None = None
    table_weights: Floats | None = None
    """Both `[k, patches]`: a patch's position embedding is this weighted sum of rows of the position table."""
    angles: Floats | None = None
    """`[patches, head_dim / 2]`, for a rotary encoder. RoPE pairs element i of a head with i + head_dim / 2."""
    windows: Ints | None = None
    """`[windows, largest window]`: the indices of each window's patches, padded with -1."""

    def window_places(self) -> Ints:
        """Where each patch stands in the flattened `windows`."""
        assert self.windows is not None
        return np.argsort(self.windows.ravel())[np.count_nonzero(self.windows < 0) :]  # the padding sorts first

    def cut(self, tile: Floats) -> Floats:
        """From `[3, height, width]` to `[patches, 3 * frames * side * side]`, each like a convolution's kernel.

        A video's tile has a plane for each frame of each channel: red, red, green and so on.
        """
        side, merge = self.side, self.merge
        rows, columns = (length // side // merge for length in tile.shape[1:])
        # A patch's line of pixels is copied as one item, which is several times faster than number by number.
        lines = np.ascontiguousarray(tile).view(f"V{side * tile.itemsize}")
        grid = lines.reshape(3, -1, rows, merge, side, columns, merge).transpose(2, 5, 3, 6, 0, 1, 4)
        repeated = np.array(np.broadcast_to(grid, (rows, columns, merge, merge, 3, self.frames, side)), order="C")
        return repeated.view(tile.dtype).reshape(-1, 3 * self.frames * side * side)


@dataclass(frozen=True)
class PerLayerEmbedding:
    """A second input for each block: `table[ids] + norm(projection(x))`, cut into one slice a block.

    `x` is the first block's input, pictures' features included, and `norm` spans one slice.
    """

    table: str
    """`[vocabulary, blocks * slice]`. It is huge, so read the rows that are needed with `Checkpoint.rows`."""
    projection: Linear
    norm: Norm


@dataclass(frozen=True)
class DecoderSpec:
    """A decoder-only language model. Its RoPE tables come with each `Prompt`."""

    width: int
    vocabulary: int
    embedding: str
    blocks: tuple[Block, ...]
    last_norm: Norm
    head: Linear
    """Names the embedding's module when the two are tied."""
    per_layer: PerLayerEmbedding | None = None
    soft_cap: float | None = None
    """The logits are `soft_cap * tanh(head(x) / soft_cap)`."""

    @property
    def attentions(self) -> list[Attention]:
        return [block.mixer for block in self.blocks if isinstance(block.mixer, Attention)]

    @property
    def bidirectional(self) -> bool:
        """Whether its prompts have runs of tokens that all see each other."""
        return any(attention.bidirectional for attention in self.attentions)

    @property
    def linears(self) -> list[Linear]:
        """Those of the blocks."""
        return [linear for block in self.blocks for linear in block.linears]

    def seen_values(self, context_tokens: int) -> int:
        """How many numbers of the KV cache a token reads."""
        return sum(
            2 * min(context_tokens, each.sliding_window or context_tokens) * each.kv_heads * each.head_dim
            for each in self.attentions
        )
