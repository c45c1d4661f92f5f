"""Every operation of the encoder and decoder in plain PyTorch, on any device.

This is what the kernels are tested against, and what runs where Triton cannot. `x` is `[tokens, width]`, and
`batch.py` gives the shapes of the KV cache and the RoPE tables. `history` is `[pages, PAGE]`: the token in each slot
of the cache, or -1 for a picture's.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Literal

import torch
from PIL.Image import Resampling
from torch import Tensor
from torch.nn import functional

from vlmchat.backends.cuda.batch import PAGE, Rows, Spans
from vlmchat.backends.cuda.matrix import Matrix, dequantize
from vlmchat.backends.cuda.weights import DeltaRule, Heads, NormWeights
from vlmchat.families.spec import Activation

Gating = Activation | Literal["sigmoid"]
_ACTIVATIONS: dict[Gating, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
}
_VALUES_AT_ONCE = 1 << 25
"""Bounds the memory of dequantized weights, and of the scores of masked attention."""


class TorchOps:
    most_rows = 8
    """Of a decoding step. Here each row's attention is computed by itself, so more would gain little."""
    filters: tuple[Resampling, ...] = ()
    """Those that `resize` has."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    def for_encoder(self) -> "TorchOps":
        """The same operations, without kernels that are only for decoding."""
        return self

    def resize(self, source: Tensor, width: int, height: int, resample: Resampling) -> Tensor:
        """Of bytes `[height, width, 3]`, as Pillow does it."""
        raise NotImplementedError

    def lookup(self, matrix: Matrix, ids: Tensor | slice) -> Tensor:
        """These rows of the matrix, as floats."""
        return dequantize(matrix, self.dtype, ids)

    def norm(self, x: Tensor, norm: NormWeights) -> Tensor:
        if norm.centred:
            return functional.layer_norm(x, norm.gain.shape, norm.gain, norm.bias, norm.eps)
        return functional.rms_norm(x, norm.gain.shape, norm.gain, norm.eps)

    def activate(self, x: Tensor, activation: Activation, gated: bool = False) -> Tensor:
        return _ACTIVATIONS[activation](x[:, ::2]) * x[:, 1::2] if gated else _ACTIVATIONS[activation](x)

    def _slices(self, matrix: Matrix) -> Iterator[tuple[slice, Tensor]]:
        """Some rows at a time, as floats."""
        count = max(_VALUES_AT_ONCE // matrix.inputs // 256, 1) * 256
        for start in range(0, matrix.outputs, count):
            yield (rows := slice(start, min(start + count, matrix.outputs))), self.lookup(matrix, rows)

    def _product(self, x: Tensor, matrix: Matrix) -> Tensor:
        if matrix.scales is None:
            return functional.linear(x, matrix.values, matrix.bias)
        y = x.new_empty(len(x), matrix.outputs)
        for rows, weights in self._slices(matrix):
            torch.mm(x, weights.T, out=y[:, rows])
        return y if matrix.bias is None else y.add_(matrix.bias)

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        norm: NormWeights | None = None,
        activation: Activation | None = None,
        gated: bool = False,
    ) -> Tensor:
        """`activate(matrix @ norm(x))`"""
        y = self._product(self.norm(x, norm) if norm else x, matrix)
        return self.activate(y, activation, gated) if activation else y

    def linears(self, x: Tensor, matrices: Sequence[Matrix], norm: NormWeights) -> Tensor:
        """The outputs of each, side by side."""
        x = self.norm(x, norm)
        return torch.cat([self.linear(x, matrix) for matrix in matrices], 1)

    def add_linear(self, total: Tensor, x: Tensor, matrix: Matrix) -> None:
        """`total += matrix @ x`"""
        if matrix.bias is not None:
            total += self._product(x, matrix)
        elif matrix.scales is None:
            total.addmm_(x, matrix.values.T)
        else:
            for rows, weights in self._slices(matrix):
                total[:, rows].addmm_(x, weights.T)

    def add_norm(self, total: Tensor, x: Tensor, norm: NormWeights) -> None:
        """`total += norm(x)`"""
        total += self.norm(x, norm)

    def score(self, logits: Tensor, x: Tensor, head: Matrix, norm: NormWeights) -> None:
        """Write the float32 logits of the tokens in `x`."""
        logits.copy_(self.linear(x, head, norm))

    def gate(self, x: Tensor, gates: Tensor, activation: Gating, norm: NormWeights | None = None) -> Tensor:
        """`norm(x) * activate(gates)`, where the norm is of each head. Both may be slices of wider rows."""
        normed = self.norm(x.reshape(-1, len(norm.gain)), norm).view(x.shape) if norm else x
        return normed * _ACTIVATIONS[activation](gates)

    def route(self, scores: Tensor, top_k: int, scale: Tensor | None) -> tuple[Tensor, Tensor]:
        """The shares in float32 and the indices of each token's best experts, both `[tokens, top-k]`."""
        best, chosen = scores.topk(top_k)
        shares = best.softmax(1, torch.float32)
        return shares if scale is None else shares * scale[chosen], chosen

    def add_mixture(
        self, total: Tensor, outputs: Tensor, shares: Tensor, shared: Tensor | None = None, gate: Tensor | None = None
    ) -> None:
        """`total += sum(shares * outputs) + sigmoid(gate) * shared`"""
        total += torch.bmm(shares[:, None].to(outputs.dtype), outputs)[:, 0]
        if shared is not None:
            total += shared if gate is None else shared * gate.sigmoid()

    def experts(
        self, x: Tensor, norm: NormWeights, chosen: Tensor, up: Matrix, down: Matrix, activation: Activation
    ) -> Tensor:
        """`[tokens, top-k, width]`: what each token's `chosen` experts make of `norm(x)`."""
        x, count = self.norm(x, norm), down.outputs // x.shape[1]

        def through(x: Tensor, expert: Tensor | int) -> Tensor:
            rows = [expert * (each.outputs // count) + self._arange(each.outputs // count) for each in (up, down)]
            middle = self.activate(x @ dequantize(up, self.dtype, rows[0]).T, activation, True)
            return middle @ dequantize(down, self.dtype, rows[1]).T

        if len(x) <= self.most_rows:  # a graph cannot ask which they are
            pairs = [through(row, expert) for row, own in zip(x.split(1), chosen, strict=True) for expert in own]
            return torch.cat(pairs).view(*chosen.shape, -1)
        y = x.new_empty(*chosen.shape, x.shape[1])
        for expert in chosen.unique().tolist():
            tokens, ranks = torch.where(chosen == expert)
            y[tokens, ranks] = through(x[tokens], expert)
        return y

    def delta_rule(self, qkvz: Tensor, ba: Tensor, rule: DeltaRule, cache: Tensor, batch: Rows | Spans) -> Tensor:
        """DeltaNet's heads, before their norm and gate."""
        (taps, channels), mixed = rule.conv.shape, []
        runs = batch.extents if isinstance(batch, Spans) else [(row, 1, 0) for row in range(len(qkvz))]
        for (first, count, _), slots in zip(runs, batch.states.long(), strict=True):
            old, (b, a) = cache[slots[:1]][0], ba[first : first + count].float().chunk(2, 1)
            inputs = torch.cat(
                [old[: (taps - 1) * channels].view(-1, channels), qkvz[first : first + count, :channels]]
            )
            qkv = functional.silu((inputs.unfold(0, taps, 1) * rule.conv.T).sum(2))
            qk = qkv[:, : 2 * rule.key_heads * rule.key_size].view(count, 2, rule.key_heads, -1, 1)
            qk = (qk * (qk.square().sum(3, True) + 1e-6).rsqrt()).repeat_interleave(b.shape[1] // rule.key_heads, 2)
            values = qkv[:, -rule.value_heads * rule.value_size :].view(count, rule.value_heads, -1, 1)
            decays = (rule.decay * functional.softplus(a + rule.dt_bias)).exp()[..., None, None]
            state = old[(taps - 1) * channels :].view(rule.value_heads, rule.value_size, rule.key_size)
            for (q, k), v, decay, beta in zip(qk, values, decays, b.sigmoid()[..., None, None], strict=True):
                state *= decay
                state.baddbmm_(beta * (v - state @ k), k.mT)
                mixed.append((state @ q).flatten())
            cache[slots[1:]] = torch.cat([inputs[count:].flatten(), state.flatten()])
        return (torch.stack(mixed) * rule.key_size**-0.5).to(self.dtype)

    def _rotated(self, x: Tensor, size: int, norm: NormWeights | None, rotary: Tensor | None) -> Tensor:
        if norm:
            x = self.norm(x.reshape(-1, len(norm.gain)), norm).view(x.shape)
        if rotary is None:
            return x
        cos, sin, half = rotary[:, :1], rotary[:, 1:], rotary.shape[2]
        first, second, still = x.unflatten(1, (-1, size)).split([half, half, size - 2 * half], 2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, still], 2).to(x.dtype).flatten(1)

    def rope(self, qkv: Tensor, heads: Heads, rotary: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v as `[tokens, width]`, after their norms and RoPE."""
        counts, size = (heads.queries, heads.keys, heads.keys), heads.size
        q, k, v = qkv[:, : sum(counts) * size].split([count * size for count in counts], 1)
        q, k = self._rotated(q, size, heads.q_norm, rotary), self._rotated(k, size, heads.k_norm, rotary)
        return q, k, self._rotated(v, size, heads.v_norm, None)

    def store(self, qkv: Tensor, heads: Heads, cache: Tensor, batch: Rows | Spans) -> Tensor:
        """Apply `rope`, write k and v to the batch's slots of the cache, and give q."""
        rotary = batch.rotary[bool(heads.window)]
        if not heads.stores:
            return self._rotated(qkv, heads.size, heads.q_norm, rotary)
        q, k, v = TorchOps.rope(self, qkv, heads, rotary)
        cache[batch.slots // PAGE, :, :, batch.slots % PAGE] = torch.stack([k, v], 1).unflatten(2, (heads.keys, -1))
        return q.contiguous()

    def attend(self, qkv: Tensor, heads: Heads, cache: Tensor, batch: Rows | Spans) -> Tensor:
        if isinstance(batch, Rows):
            return self.attend_rows(qkv, heads, cache, batch)
        return self.attend_spans(qkv, heads, cache, batch)

    def attend_tiles(self, q: Tensor, k: Tensor, v: Tensor, heads: Heads, tiles: int) -> Tensor:
        """Within each of so many equal runs of tokens, all see all."""
        parts = (x.reshape(tiles, -1, heads.queries, heads.size).transpose(1, 2) for x in (q, k, v))
        return functional.scaled_dot_product_attention(*parts).transpose(1, 2).reshape(q.shape)

    def attend_spans(self, qkv: Tensor, heads: Heads, cache: Tensor, spans: Spans) -> Tensor:
        """`store`, and then each token's attention over its sequence."""
        q, mixed = self.store(qkv, heads, cache, spans), []
        last = spans.attend_until if heads.bidirectional else spans.positions
        for (first, tokens, length), pages in zip(spans.extents, spans.pages, strict=True):
            kv, positions = _gather(cache, pages[: -(-length // PAGE)])[:, :, :length], self._arange(length)
            columns = q[first : first + tokens], positions[-tokens:], last[first : first + tokens]
            count = max(_VALUES_AT_ONCE // (length * heads.queries), 1)
            for part, own, until in zip(*(column.split(count) for column in columns), strict=True):
                mixed.append(_attention(part, kv, _visible(positions, own, until, heads.window)))
        return torch.cat(mixed)

    def span(self, position: int) -> int:
        """`Rows.span` for a step that reaches this far. Steps with equal spans can share a graph."""
        return max(1 << position.bit_length(), 256) // PAGE

    def attend_rows(self, qkv: Tensor, heads: Heads, cache: Tensor, rows: Rows) -> Tensor:
        """`store`, and then each row's attention over its sequence. The shapes do not depend on the positions."""
        q, mixed = self.store(qkv, heads, cache, rows), []
        for query, own, pages in zip(q.split(1), rows.positions.split(1), rows.pages[:, : rows.span], strict=True):
            visible = _visible(self._arange(len(pages) * PAGE), own, own, heads.window)
            # What is not filled may not be a number, which no weight of 0 would hide.
            mixed.append(_attention(query, _gather(cache, pages).where(visible.T, 0), visible))
        return torch.cat(mixed)

    def start_rows(self, rows: Rows, staged: Tensor, drawn: Tensor, history: Tensor) -> Tensor:
        """Copy the records from the host, and give the rows' tokens. `drawn` are those of the step before."""
        tokens = rows.records.copy_(staged, non_blocking=True)[:, 0]
        tokens = tokens.where(tokens >= 0, drawn[(-1 - tokens).clamp(min=0)])
        history.view(-1)[rows.slots] = tokens
        return tokens

    def penalize(self, logits: Tensor, rows: Rows, history: Tensor) -> Tensor:
        """As `Sampler.penalize` does, without the bias."""
        tokens = history[rows.pages[:, : rows.span]].flatten(1)
        positions = self._arange(tokens.shape[1])
        known = (positions <= rows.positions[:, None]) & (tokens >= 0)
        seen, said = (
            torch.zeros_like(logits).scatter_add_(1, tokens.where(known, 0).long(), counted.float())
            for counted in (known, known & (positions >= rows.prompt_lengths[:, None]))
        )
        repetition, presence, frequency = rows.penalties.split(1, 1)
        scores = torch.where(logits > 0, logits / repetition, logits * repetition).where(seen > 0, logits)
        return scores - (said > 0) * (presence + frequency * said)

    def draw(self, drawn: Tensor, logits: Tensor, rows: Rows) -> None:
        """Write the tokens that `Sampler.sample` would draw. Greedy is a top-k of 1."""
        temperature, top_p, uniform = rows.draw.split(1, 1)
        ranked, tokens = logits.sort(descending=True, stable=True)
        weights = ((ranked - ranked[:, :1]) / temperature).exp() * (self._arange(logits.shape[1]) < rows.top_k[:, None])
        # In integers, since a GPU's running sum of floats differs from run to run, and a seed must repeat its answer.
        mass = (weights * 2.0**40).long().cumsum(1)

        def reaching(share: Tensor, whole: Tensor) -> Tensor:
            return torch.searchsorted(mass, (share.double() * whole).long()).clamp(max=logits.shape[1] - 1)

        drawn.copy_(tokens.gather(1, reaching(uniform, mass.gather(1, reaching(top_p, mass[:, -1:]))))[:, 0])

    def draw_top_k(self, drawn: Tensor, logits: Tensor, rows: Rows) -> None:
        """`draw`, where no top-k is above `FEW`."""
        self.draw(drawn, logits, rows)

    def _arange(self, length: int) -> Tensor:
        return torch.arange(length, device=self.device)


def _gather(cache: Tensor, pages: Tensor) -> Tensor:
    """`[2, key heads, positions, head size]`"""
    return cache[pages].permute(1, 2, 0, 3, 4).flatten(2, 3)


def _visible(positions: Tensor, own: Tensor, attend_until: Tensor, window: int | None) -> Tensor:
    """`[queries, positions]`, for queries at the positions `own`."""
    visible = positions <= attend_until[:, None]
    return visible & (positions > own[:, None] - window) if window else visible


def _attention(q: Tensor, kv: Tensor, visible: Tensor) -> Tensor:
    """Query heads that share keys become further rows of one head, so the cache is never repeated."""
    _, key_heads, _, size = kv.shape
    grouped = q.reshape(len(q), key_heads, -1, size).transpose(0, 1)
    mask = visible.repeat_interleave(grouped.shape[2], 0)
    mixed = functional.scaled_dot_product_attention(grouped.flatten(1, 2)[None], kv[:1], kv[1:], mask)
    return mixed.reshape(grouped.shape).transpose(0, 1).reshape(q.shape)
