"""Sampling on the device: each row's record, its free draw, and the logits that the engine gets."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vlmchat.backends.cuda.batch import FEW, PAGE, RowFormat, Rows
from vlmchat.backends.cuda.device import Fence, upload
from vlmchat.backends.cuda.kv_cache import EMPTY_STATE, PADDING_STATE, Cache, PagedState
from vlmchat.backends.cuda.torch_ops import TorchOps
from vlmchat.backends.sampling import Logits, Mask, Sampler
from vlmchat.families.prompt import Prompt
from vlmchat.families.spec import Floats

_NO_TOP_K = 2**31 - 1
_GREEDY = (1.0, 1.0, 0.0)
_NO_PENALTY = (1.0, 0.0, 0.0)
PADDING = (0, 0, 0, 0, 1, EMPTY_STATE, PADDING_STATE, *_GREEDY, *_NO_PENALTY)
"""The header of a row that only fills a graph up."""


class Row(NamedTuple):
    """A token whose logits are wanted."""

    state: PagedState
    prompt: Prompt
    position: int
    token: int
    sampler: Sampler | None
    """`None` when the device does not draw for it."""
    recurrent_states: tuple[int, int] = EMPTY_STATE, PADDING_STATE

    @classmethod
    def of(
        cls, state: PagedState, prompt: Prompt, position: int, token: int, sampler: Sampler | None, ahead: bool = False
    ) -> "Row":
        """A logit bias is rare, and is left to the host."""
        if sampler and (
            sampler.sampling.logit_bias or not 0 < position + 2 - len(sampler.prompt) <= sampler.sampling.limit
        ):
            sampler = None
        return cls(state, prompt, position, token, sampler, state.recurrent_states(ahead))

    @property
    def answered(self) -> int:
        """How many tokens of the answer come before the one that is drawn here."""
        assert self.sampler
        return self.position + 1 - len(self.sampler.prompt)


class Mode(NamedTuple):
    """What a step's draws need. Each has a graph of its own."""

    penalized: bool = False
    full: bool = False
    """The whole vocabulary is sorted."""

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "Mode":
        samplers = [row.sampler for row in rows if row.sampler]
        full = any(not each.greedy and (each.sampling.top_k or _NO_TOP_K) > FEW for each in samplers)
        return cls(any(each.penalized for each in samplers), full)


def write_records(records: NDArray[Any], rows: Sequence[Row], masked: bool = False) -> None:
    """All but the RoPE tables, in a `RowFormat`."""
    headers, pages = records["header"], records["pages"]
    for index, row in enumerate(rows):
        state, _, position, token, sampler, states = row
        length, top_k, draw, penalties = 0, 1, _GREEDY, _NO_PENALTY
        if sampler:
            length, given = len(sampler.prompt), sampler.sampling
            if not sampler.greedy:
                uniform = sampler.uniforms[row.answered, int(masked)]
                top_k = min(given.top_k or _NO_TOP_K, _NO_TOP_K)
                draw = given.temperature or 1.0, given.top_p or 1.0, uniform
            penalties = given.repetition_penalty or 1.0, given.presence_penalty or 0.0, given.frequency_penalty or 0.0
        slot = state.table[position // PAGE] * PAGE + position % PAGE
        headers[index] = (token, position, slot, length, top_k, *states, *draw, *penalties)
        pages[index] = state.table


class DeviceSampler:
    """Draws tokens as `Sampler` defines it."""

    def __init__(self, ops: TorchOps, cache: Cache, row_format: RowFormat) -> None:
        self.ops = ops
        self._cache = cache
        self._format = row_format

    def draw(self, drawn: Tensor, logits: Tensor, rows: Rows, mode: Mode) -> None:
        scores = self.ops.penalize(logits, rows, self._cache.history) if mode.penalized else logits
        (self.ops.draw if mode.full else self.ops.draw_top_k)(drawn, scores, rows)

    def draw_for(self, logits: Tensor, rows: Sequence[Row], masked: bool = False) -> Tensor:
        """Outside a graph."""
        write_records(records := np.zeros(len(rows), self._format.dtype), rows, masked)
        uploaded = upload(records.view(np.int32).reshape(len(rows), -1), self.ops.device)
        span, drawn = self.ops.span(max(row.position for row in rows)), uploaded.new_empty(len(rows))
        self.draw(drawn, logits, self._format.rows(uploaded, span), Mode.of(rows))
        return drawn


class Draws:
    """The logits and the free draws of some rows, which the device may still be computing."""

    def __init__(self, sampler: DeviceSampler, rows: Sequence[Row], logits: Tensor, drawn: Tensor, done: Fence) -> None:
        self.rows = rows
        self._sampler = sampler
        self._logits = logits
        self._drawn = drawn
        self._done = done

    @cached_property
    def tokens(self) -> list[int]:
        with self._done.passed():
            tokens: list[int] = self._drawn.tolist()
        return tokens

    def values(self, index: int) -> Floats:
        with self._done.passed():
            values: Floats = self._logits[index].to("cpu", copy=True).numpy()
        return values

    def masked(self, index: int, allowed: Mask) -> int:
        """The mask can go first, as no penalty changes minus infinity."""
        with self._done.passed(), torch.inference_mode():
            logits = self._logits[index : index + 1].where(upload(allowed, self._logits.device), -torch.inf)
            return int(self._sampler.draw_for(logits, self.rows[index : index + 1], masked=True))


class DeviceLogits(Logits):
    """One row's logits, which stay on the device unless they are asked for."""

    def __init__(self, draws: Draws, index: int) -> None:
        self._draws = draws
        self._index = index

    def values(self) -> Floats:
        return self._draws.values(self._index)

    def sample(self, sampler: Sampler, allowed: Mask | None = None) -> int:
        row = self._draws.rows[self._index]
        if sampler is not row.sampler or len(sampler.tokens) != row.answered:
            return super().sample(sampler, allowed)
        if allowed is not None:
            return self._draws.masked(self._index, allowed)
        row.state.drawn = self._draws.tokens[self._index]
        return row.state.drawn
