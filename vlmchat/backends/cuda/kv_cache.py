"""The paged KV cache and the recurrent states: their pools, and each sequence's share. Prefixes are shared."""

from functools import partial
from math import prod

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vlmchat.backends.cuda.batch import PAGE
from vlmchat.backends.cuda.pool import Pool
from vlmchat.backends.cuda.torch_ops import TorchOps
from vlmchat.backends.runner import State
from vlmchat.families.prompt import Prompt
from vlmchat.families.spec import Attention, DecoderSpec, DeltaNet, Floats

EMPTY_STATE, PADDING_STATE = 0, 1
_SNAPSHOTS = 2
_LEAST_STATES = 4 + _SNAPSHOTS
"""The two above, and for one sequence its present state, its next, and its snapshots."""
_HISTORY = -1
_ROPE_AT_ONCE = 128


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def _page_shapes(spec: DecoderSpec) -> dict[int, tuple[int, ...]]:
    return {
        index: (2, block.mixer.kv_heads, PAGE, block.mixer.head_dim)
        for index, block in enumerate(spec.blocks)
        if isinstance(block.mixer, Attention) and block.mixer.kv_source is None
    }


def _state_sizes(spec: DecoderSpec) -> dict[int, int]:
    mixers = {index: block.mixer for index, block in enumerate(spec.blocks) if isinstance(block.mixer, DeltaNet)}
    return {
        index: (own.taps - 1) * (2 * own.key_heads * own.key_dim + own.value_heads * own.value_dim)
        + own.value_heads * own.value_dim * own.key_dim
        for index, own in mixers.items()
    }


def cache_bytes(ops: TorchOps, spec: DecoderSpec, context_tokens: int) -> int:
    page_bytes = sum(map(prod, _page_shapes(spec).values())) * ops.dtype.itemsize
    return int(4 * _LEAST_STATES * sum(_state_sizes(spec).values()) + (1 + pages_for(context_tokens)) * page_bytes)


def fitting_tokens(ops: TorchOps, spec: DecoderSpec, room_bytes: int) -> int:
    """The longest context whose cache fits."""
    least = cache_bytes(ops, spec, 0)
    return (room_bytes - least) // (cache_bytes(ops, spec, PAGE) - least) * PAGE


class Cache:
    """It starts with room for one whole context. Page 0 is for padding rows."""

    def __init__(self, ops: TorchOps, spec: DecoderSpec, context_tokens: int, spare_bytes: int = 0) -> None:
        count, empty = 1 + pages_for(context_tokens), partial(torch.empty, dtype=ops.dtype, device=ops.device)
        pages = {index: empty(count, *shape) for index, shape in _page_shapes(spec).items()}
        sizes = _state_sizes(spec).items()
        states = {index: empty(_LEAST_STATES, size, dtype=torch.float32).zero_() for index, size in sizes}
        self.pages = Pool(pages | {_HISTORY: empty(count, PAGE, dtype=torch.int32).zero_()}, 1, spare_bytes)
        self.states = Pool(states, 2, spare_bytes)
        self.recurrent = bool(states)
        self.context_tokens = context_tokens

    @property
    def layers(self) -> dict[int, Tensor]:
        return self.pages.tensors | self.states.tensors

    @property
    def history(self) -> Tensor:
        """The token in each slot, from which the penalties are counted."""
        return self.pages.tensors[_HISTORY]

    def new_state(self) -> "PagedState":
        return HybridState(self) if self.recurrent else PagedState(self)


def rope_rows(prompt: Prompt, start: int, stop: int, frequencies: tuple[int, int]) -> Floats:
    """For each of these cache positions, the global and the sliding RoPE table side by side."""
    kinds = [sliding for sliding, count in zip((False, True), frequencies, strict=True) if count]
    return np.hstack([table for sliding in kinds for table in prompt.rotary_tables(start, stop, sliding=sliding)])


class PagedState(State):
    """One sequence's pages. A shared page is never written: `reserve` copies it first."""

    def __init__(self, cache: Cache) -> None:
        self.table: NDArray[np.int32] = np.zeros(pages_for(cache.context_tokens), np.int32)
        self.drawn: int | None = None
        """The token that the card drew after its last."""
        self._cache = cache
        self._pool = cache.pages
        self._count = 0
        self._rope: tuple[Prompt, int, Floats] | None = None

    def _pages(self, start: int, stop: int) -> list[int]:
        pages: list[int] = self.table[start:stop].tolist()
        return pages

    def _keep_pages(self, count: int) -> None:
        self._pool.release(self._pages(count, self._count))
        self.table[count:], self._count = 0, count

    def trim(self, length: int) -> None:
        if length < self.length:  # otherwise a step that runs ahead may be writing to its spare page
            self.length = length
            self._keep_pages(pages_for(length))

    def close(self) -> None:
        self.length, self._rope = 0, None
        self._keep_pages(0)

    def fork(self, length: int) -> "PagedState | None":
        """Whole pages are shared. The rest is copied now, since this state may be about to write after it."""
        other = self._cache.new_state()
        other.length = self.reachable(length)
        other._count = pages_for(other.length)
        other.table[: other._count] = pages = self._pages(0, other._count)
        self._pool.share(pages)
        self._fork_into(other)
        if other.reserve(other.length):
            return other
        other.close()
        return None

    def _fork_into(self, other: "PagedState") -> None:
        pass

    def advance(self, tokens: int) -> None:
        """Count what a step has appended."""
        self.length += tokens

    def recurrent_states(self, ahead: bool = False) -> tuple[int, int]:
        """Which the next step reads and writes, or with `ahead` the step after it."""
        return EMPTY_STATE, PADDING_STATE

    def reserve(self, length: int, grow: bool = True) -> bool:
        missing, last = max(pages_for(length) - self._count, 0), self.length // PAGE
        shared = self.length % PAGE > 0 and self._pool.is_shared(self.table[last])
        if not missing and not shared:
            return True
        if self._count + missing > len(self.table) or (pages := self._pool.take(missing + shared, grow)) is None:
            return False
        if shared:
            self._pool.copy(source := int(self.table[last]), pages[-1])
            self._pool.release([source])
            self.table[last] = pages.pop()
        self.table[self._count : self._count + missing] = pages
        self._count += missing
        return True

    def reserve_ahead(self) -> bool:
        """Get what the step after the next one needs, if that is at hand."""
        return self.reserve(self.length + 2, grow=False)

    def rope_row(self, prompt: Prompt, position: int, frequencies: tuple[int, int]) -> Floats:
        """One of `rope_rows`, of which many are computed at once."""
        if not (self._rope and self._rope[0] is prompt and 0 <= position - self._rope[1] < _ROPE_AT_ONCE):
            self._rope = prompt, position, rope_rows(prompt, position, position + _ROPE_AT_ONCE, frequencies)
        row: Floats = self._rope[2][position - self._rope[1]]
        return row


class HybridState(PagedState):
    """With recurrent layers. A step never writes the state that it reads, so a snapshot is one more reference to it."""

    def __init__(self, cache: Cache) -> None:
        super().__init__(cache)
        self._states = cache.states
        self._states.share([EMPTY_STATE])  # so it always counts as shared, and is never written
        self._now = EMPTY_STATE
        self._next: list[int] = []
        self._snapshots: dict[int, int] = {}
        """By length."""

    def reachable(self, length: int) -> int:
        return self.length if length >= self.length else max((at for at in self._snapshots if at <= length), default=0)

    def _at(self, length: int) -> int:
        return self._now if length == self.length else self._snapshots.get(length, EMPTY_STATE)

    def _go_to(self, state: int) -> None:
        self._states.share([state])
        self._states.release([self._now])
        self._now = state

    def snapshot(self) -> None:
        if self.length not in self._snapshots:
            self._states.share([self._now])
            self._snapshots[self.length] = self._now
            self._states.release([self._snapshots.pop(at) for at in sorted(self._snapshots)[:-_SNAPSHOTS]])

    def trim(self, length: int) -> None:
        self._go_to(self._at(length := self.reachable(length)))
        self._states.release([self._snapshots.pop(at) for at in list(self._snapshots) if at > length])
        super().trim(length)

    def close(self) -> None:
        self.trim(0)
        self._states.release(self._next)
        self._next = []
        super().close()

    def _fork_into(self, other: PagedState) -> None:
        assert isinstance(other, HybridState)
        other._go_to(self._at(other.length))
        other.snapshot()

    def advance(self, tokens: int) -> None:
        super().advance(tokens)
        self._now, self._next = self._next[0], [self._now]

    def recurrent_states(self, ahead: bool = False) -> tuple[int, int]:
        return (self._next[0], self._now) if ahead else (self._now, self._next[0])

    def reserve_ahead(self) -> bool:
        return not self._states.is_shared(self._now) and super().reserve_ahead()

    def reserve(self, length: int, grow: bool = True) -> bool:
        if self._next and self._states.is_shared(self._next[0]):
            self._states.release([self._next.pop()])
        self._next = self._next or self._states.take(1, grow) or []
        return bool(self._next) and super().reserve(length, grow)
