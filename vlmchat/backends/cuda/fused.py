"""The operations of `torch_ops.py` as Triton kernels. Products of many tokens stay with cuBLAS where it is faster."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial

import torch
from PIL.Image import Resampling
from torch import Tensor

from vlmchat.backends.cuda.batch import Rows, Spans
from vlmchat.backends.cuda.kernels import (
    Setting,
    attention,
    decode_attention,
    delta_rule,
    experts,
    matmul,
    matvec,
    packed,
    resize,
    rowwise,
    sampling,
)
from vlmchat.backends.cuda.kernels.rope import rope
from vlmchat.backends.cuda.matrix import FULL, Matrix
from vlmchat.backends.cuda.support import DATA_CENTRE, HOPPER
from vlmchat.backends.cuda.torch_ops import Gating, TorchOps
from vlmchat.backends.cuda.weights import DeltaRule, Heads, NormWeights
from vlmchat.families.spec import Activation

Launch = Callable[[Setting], None]
Uses = dict[str, tuple[list[Setting], list[Launch]]]
_FEW = 2
"""So many tokens share `matvec`'s pass over quantized weights. From four on, dequantizing for `matmul` is as quick."""


def _layer_normed(heads: Heads) -> bool:
    """The kernels know only RMS norms of q, k and v."""
    return any(norm and norm.centred for norm in (heads.q_norm, heads.k_norm, heads.v_norm))


def _use(matrix: Matrix) -> str:
    return f"{matrix.outputs}x{matrix.inputs}/{matrix.bits}"


class FusedOps(TorchOps):
    most_rows = 64
    filters = tuple(resize.FILTERS)

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        capability: tuple[int, int],
        multiprocessors: int,
        chosen: dict[str, Setting],
    ) -> None:
        super().__init__(device, dtype)
        self.overlap = capability >= HOPPER
        self._outruns_matmul = capability[0] in DATA_CENTRE
        self.chosen = chosen
        """By the name of a kernel's use. A use that is missing gets the first of its candidates."""
        self.uses: Uses | None = None
        """While this is a dictionary, each use leaves its candidates and its launch here, in place of running."""
        self._multiprocessors = multiprocessors
        self._scratch = matmul.new_scratch(device)

    def for_encoder(self) -> "FusedOps":
        """So that a small picture does not need kernels that the build has not compiled."""
        ops = copy(self)
        ops.most_rows = 0
        return ops

    def _tuned(self, use: str, candidates: Callable[[], list[Setting]], launch: Launch) -> None:
        if use not in self.chosen:
            self.chosen[use] = candidates()[0]
        if self.uses is None:
            launch(self.chosen[use])
        else:
            self.uses.setdefault(use, (candidates(), []))[1].append(launch)

    def _has_kernel(self, x: Tensor, matrix: Matrix) -> bool:
        """On a long prompt `matmul` would fetch offloaded weights many times, or keep fast tensor cores waiting."""
        if matrix.bits == FULL:
            return len(x) <= self.most_rows
        return len(x) <= matmul.MANY or not (matrix.offloaded or self._outruns_matmul)

    def _project(
        self,
        y: Tensor,
        x: Tensor,
        matrix: Matrix,
        norm: NormWeights | None = None,
        activation: Activation | None = None,
        gated: bool = False,
        add: bool = False,
    ) -> None:
        use, tokens = _use(matrix), x.shape[0]
        few = self.most_rows and tokens <= (1 if matrix.bits == FULL else _FEW)
        if norm and (norm.centred or not few):
            x, norm = self.norm(x, norm), None
        if few:
            launch = partial(matvec.matvec, y, x, matrix, norm, activation, gated, add, self.overlap)
            self._tuned(use if tokens == 1 else f"{use}@{tokens}", partial(matvec.settings, matrix, tokens), launch)
        else:
            tokens = max(1 << (tokens - 1).bit_length(), 16) if tokens <= self.most_rows else matmul.MANY
            launch = partial(matmul.matmul, y, x, matrix, activation, gated, add, self._scratch, self.overlap)
            self._tuned(f"{use}@{tokens}", partial(matmul.settings, matrix, tokens, self._multiprocessors), launch)

    def resize(self, source: Tensor, width: int, height: int, resample: Resampling) -> Tensor:
        return resize.resize(source, width, height, resample)

    def lookup(self, matrix: Matrix, ids: Tensor | slice) -> Tensor:
        return matrix.values[ids] if matrix.bits == FULL else packed.dequantize(matrix, self.dtype, ids)

    def norm(self, x: Tensor, norm: NormWeights) -> Tensor:
        if norm.centred or not x.is_contiguous() or not self.most_rows:
            return super().norm(x, norm)
        rowwise.rms_norm(y := torch.empty_like(x), x, norm, False, self.overlap)
        return y

    def activate(self, x: Tensor, activation: Activation, gated: bool = False) -> Tensor:
        if gated or activation == "quick_gelu":  # PyTorch has one kernel for each of the others, and launches faster
            return rowwise.activate(x, activation, gated)
        return super().activate(x, activation)

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        norm: NormWeights | None = None,
        activation: Activation | None = None,
        gated: bool = False,
    ) -> Tensor:
        if not self._has_kernel(x, matrix):
            return super().linear(x, matrix, norm, activation, gated)
        y = x.new_empty(x.shape[0], matrix.outputs // (2 if gated else 1))
        self._project(y, x, matrix, norm, activation, gated)
        return y

    def linears(self, x: Tensor, matrices: Sequence[Matrix], norm: NormWeights) -> Tensor:
        if len(x) > 1 or not self.most_rows:
            return super().linears(x, matrices, norm)
        y = x.new_empty(1, sum(counts := [matrix.outputs for matrix in matrices]))
        for own, matrix in zip(y.split(counts, 1), matrices, strict=True):
            self._project(own, x, matrix, norm)
        return y

    def add_linear(self, total: Tensor, x: Tensor, matrix: Matrix) -> None:
        if self._has_kernel(x, matrix):
            self._project(total, x, matrix, add=True)
        else:
            super().add_linear(total, x, matrix)

    def add_norm(self, total: Tensor, x: Tensor, norm: NormWeights) -> None:
        if norm.centred:
            super().add_norm(total, x, norm)
        else:
            rowwise.rms_norm(total, x, norm, True, self.overlap)

    def score(self, logits: Tensor, x: Tensor, head: Matrix, norm: NormWeights) -> None:
        if self._has_kernel(x, head):
            self._project(logits, x, head, norm)
        else:
            super().score(logits, x, head, norm)

    def gate(self, x: Tensor, gates: Tensor, activation: Gating, norm: NormWeights | None = None) -> Tensor:
        return rowwise.gate(x, gates, activation, norm, self.overlap)

    def route(self, scores: Tensor, top_k: int, scale: Tensor | None) -> tuple[Tensor, Tensor]:
        return experts.route(scores, top_k, scale, self.overlap)

    def add_mixture(
        self, total: Tensor, outputs: Tensor, shares: Tensor, shared: Tensor | None = None, gate: Tensor | None = None
    ) -> None:
        experts.add_mixture(total, outputs, shares, shared, gate, self.overlap)

    def experts(
        self, x: Tensor, norm: NormWeights, chosen: Tensor, up: Matrix, down: Matrix, activation: Activation
    ) -> Tensor:
        """While few tokens share an expert, each is multiplied by itself. Otherwise they are sorted by expert."""
        count = down.outputs // x.shape[1]
        middle, y = (x.new_empty(chosen.numel(), width) for width in (down.inputs, x.shape[1]))
        if chosen.numel() <= count // 2:
            for out, inputs, matrix, own in (middle, x, up, activation), (y, middle, down, None):
                operands = out, inputs, matrix, norm if own else None
                launch = partial(matvec.matvec, *operands, own, bool(own), False, self.overlap, experts=chosen)
                self._tuned(f"experts {_use(matrix)}", partial(matvec.settings, matrix), launch)
        else:
            ranked, order = chosen.flatten().sort(stable=True)
            routes = matmul.Routes(order, torch.searchsorted(ranked, self._arange(count), right=True), len(x))
            for out, inputs, matrix, own in (middle, self.norm(x, norm), up, activation), (y, middle, down, None):
                (setting,) = matmul.settings(matrix, 16 if len(x) <= self.most_rows else 64, self._multiprocessors)
                matmul.matmul(out, inputs, matrix, own, bool(own), False, self._scratch, False, setting, routes)
        return y.view(*chosen.shape, -1)

    def delta_rule(self, qkvz: Tensor, ba: Tensor, rule: DeltaRule, cache: Tensor, batch: Rows | Spans) -> Tensor:
        return delta_rule.delta_rule(qkvz, ba, rule, cache, batch, self.overlap)

    def rope(self, qkv: Tensor, heads: Heads, rotary: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        if _layer_normed(heads) or (rotary is None and not (heads.q_norm or heads.k_norm or heads.v_norm)):
            return super().rope(qkv, heads, rotary)
        k, v = (kv := qkv.new_empty(qkv.shape[0], 2 * heads.keys * heads.size)).chunk(2, 1)
        return rope(qkv, heads, rotary, kv, None, False), k, v

    def store(self, qkv: Tensor, heads: Heads, cache: Tensor, batch: Rows | Spans) -> Tensor:
        if _layer_normed(heads):
            return super().store(qkv, heads, cache, batch)
        return rope(qkv, heads, batch.rotary[bool(heads.window)], cache, batch.slots, self.overlap)

    def attend_tiles(self, q: Tensor, k: Tensor, v: Tensor, heads: Heads, tiles: int) -> Tensor:
        return attention.attend_tiles(q, k, v, heads, tiles, attention.setting(heads.size, paged=False))

    def attend_spans(self, qkv: Tensor, heads: Heads, cache: Tensor, spans: Spans) -> Tensor:
        q = self.store(qkv, heads, cache, spans)
        return attention.attend_spans(q, heads, cache, spans, attention.setting(heads.size, paged=True))

    def span(self, position: int) -> int:
        return 0

    def attend_rows(self, qkv: Tensor, heads: Heads, cache: Tensor, rows: Rows) -> Tensor:
        count, use = qkv.shape[0], f"attention {heads.keys}x{heads.size}"
        y = qkv.new_empty(count, heads.queries * heads.size)
        if count == 1 and heads.stores and heads.size <= 256 and not _layer_normed(heads):
            launch = partial(decode_attention.attend_one, y, qkv, heads, cache, rows, self.overlap)
            self._tuned(use, decode_attention.settings_for_one, launch)
        else:
            q = self.store(qkv, heads, cache, rows)
            launch = partial(decode_attention.attend_rows, y, q, heads, cache, rows, self.overlap)
            candidates = partial(decode_attention.settings_for_rows, heads, count, self._multiprocessors)
            self._tuned(f"{use}@{count}", candidates, launch)
        return y

    def start_rows(self, rows: Rows, staged: Tensor, drawn: Tensor, history: Tensor) -> Tensor:
        return sampling.start_rows(rows, staged, drawn, history)

    def penalize(self, logits: Tensor, rows: Rows, history: Tensor) -> Tensor:
        return sampling.penalize(logits, rows, history)

    def draw_top_k(self, drawn: Tensor, logits: Tensor, rows: Rows) -> None:
        sampling.draw_top_k(drawn, logits, rows, self.overlap)
