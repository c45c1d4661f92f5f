"""The decoder of a family's spec, written as a program of ops."""

import numpy as np

from vlmchat.backends.cpu.layers import Layers, Matrices, columns
from vlmchat.backends.cpu.matrix import Format
from vlmchat.backends.cpu.program import KvLayer, Normalizer, Program
from vlmchat.families.base import SpecFamily
from vlmchat.families.spec import Attention, Block, DeltaNet, Experts, Floats, Mlp


class Decoder(Layers):
    """Before a step, fill the rows of `inputs`, `rope_tables` and `per_layer`. After it, read those of `logits`."""

    def __init__(self, program: Program, family: SpecFamily, matrices: Matrices, kv_format: Format) -> None:
        super().__init__(program, family.checkpoint, matrices)
        self._kv_format = kv_format
        self._caches: dict[int, KvLayer] = {}
        spec, buffer = family.decoder, program.buffer
        self.inputs = [buffer(f"input {index}", spec.width) for index in range(1 + len(family.vision.taps))]
        """The embeddings, and what is added after each of the first blocks."""
        sizes = {bool(each.sliding_window): each.rotary_dim for each in spec.attentions if each.rotary_dim}
        self.rope_tables = {sliding: buffer(f"rope {sliding}", size) for sliding, size in sizes.items()}
        self.per_layer = (
            buffer("per layer", self._checkpoint.shape(spec.per_layer.table)[1]) if spec.per_layer else None
        )
        self.logits = buffer("logits", spec.vocabulary)

        x, *taps = self.inputs
        own = [] if self.per_layer is None else [self.per_layer]
        if spec.per_layer:
            projected = self._linear("projected", spec.per_layer.projection, x)
            program.rowwise(own[0], projected, self._norm(spec.per_layer.norm), plus=own[0])
        # After the last layer that keeps any state, only the scored rows matter.
        last_state = max(i for i, block in enumerate(spec.blocks) if getattr(block.mixer, "kv_source", None) is None)
        for index, block in enumerate(spec.blocks):
            if isinstance(block.mixer, Attention):
                self._attention(x, block.mixer, index)
            else:
                self._delta_net(x, block.mixer)
            if index == last_state:
                program.select(x, *taps[index:], *self.rope_tables.values(), *own)
            self._feed_forward(x, block, np.split(own[0], len(spec.blocks), 1)[index] if own else None)
            if index < len(taps):
                program.rowwise(x, x, plus=taps[index])
        self._linear(self.logits, spec.head, x, self._norm(spec.last_norm))

    def _attention(self, x: Floats, layer: Attention, index: int) -> None:
        program = self.program
        q, k, v, gate = self._qkv(x, layer, self.rope_tables.get(bool(layer.sliding_window)))
        if layer.kv_source is None:
            self._caches[index] = program.append(k, v, layer.head_dim, self._kv_format)
        heads, cache = program.buffer("heads", q.shape[1]), index if layer.kv_source is None else layer.kv_source
        program.attend(heads, q, self._caches[cache], layer.sliding_window, bidirectional=layer.bidirectional)
        self._residual(x, layer.out, layer, heads, gate=gate if layer.gated else None)

    def _delta_net(self, x: Floats, layer: DeltaNet) -> None:
        program, tensor, norm = self.program, self._checkpoint.tensor, self._norm(layer.norm)
        keys, values = layer.key_heads * layer.key_dim, layer.value_heads * layer.value_dim
        qkv, z = columns(self._linear("qkvz", layer.qkvz, x, norm), 2 * keys + values)
        ba, qk, y = self._linear("ba", layer.ba, x, norm), qkv[:, : 2 * keys], program.buffer("heads", values)
        program.convolve(qkv, tensor(layer.conv)[:, 0])
        program.rowwise(qk, qk, Normalizer("rms", layer.key_dim, 1e-6 / layer.key_dim), scale=layer.key_dim**-0.5)
        program.delta(y, columns(qkv, keys, keys), ba, tensor(layer.decay), tensor(layer.dt_bias), layer.key_dim)
        self._linear(x, layer.out, y, self._norm(layer.head_norm), accumulate=True, gate=z, activation="silu")

    def _feed_forward(self, x: Floats, block: Block, own_input: Floats | None) -> None:
        if isinstance(block.ffn, Mlp):
            self._mlp(x, block.ffn)
        else:
            self._experts(x, block.ffn)
        if own := block.per_layer:
            gate = self._linear("per layer gate", own.gate, x)
            branch = self._linear("branch", own.out, own_input, gate=gate, activation=own.activation)
            self.program.rowwise(x, branch, self._norm(own.out_norm), plus=x)
        if block.scale:
            self.program.rowwise(x, x, scale=self._checkpoint.tensor(block.scale).item())

    def _experts(self, x: Floats, layer: Experts) -> None:
        program, norm, y = self.program, self._norm(layer.norm), self.program.buffer("mixture", x.shape[1])
        scores = self._linear("scores", layer.router, x, self._norm(layer.router_norm))
        expert_scale = self._checkpoint.tensor(layer.expert_scale) if layer.expert_scale else None
        with program.routed(scores, layer.top_k, expert_scale) as routing:
            gate, value = columns(self._linear("up", layer.up, x, norm), layer.middle)
            outputs = self._linear("outputs", layer.down, value, gate=gate, activation=layer.activation)
        program.combine(y, outputs, routing)
        if layer.routed_norm:
            program.rowwise(y, y, self._norm(layer.routed_norm))
        if layer.shared:
            shared = self._linear("branch", layer.shared.down, **self._middle(x, layer.shared))
            share = self._linear("share", layer.shared_gate, x, norm) if layer.shared_gate else None
            program.rowwise(y, shared, self._norm(layer.shared.out_norm), gate=share, plus=y)
        program.rowwise(x, y, self._norm(layer.out_norm), plus=x)
