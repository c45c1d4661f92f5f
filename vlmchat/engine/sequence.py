"""A generation as the scheduler sees it: its tokens, its state, and the chunk that comes next."""

from bisect import bisect_left
from collections.abc import Hashable
from functools import cached_property
from typing import Any

import numpy as np

from vlmchat.backends.runner import Chunk, Sized, State, StepRunner
from vlmchat.engine.generation import Generation
from vlmchat.engine.prefix_cache import Prefix
from vlmchat.engine.speculation import PromptLookup
from vlmchat.events import Progress
from vlmchat.families.prompt import Slot

_LONG_PROMPT_TOKENS = 1024
"""From here on a prefill shows its progress."""


class Sequence:
    """Prefill, decode and recomputation are one thing: the state catches up with `keys`, and then a token is added."""

    def __init__(self, generation: Generation, runner: StepRunner[Any, Any]) -> None:
        self.generation = generation
        self.prompt = generation.prompt
        self.keys: list[int] = self.prompt.keys.tolist()
        """Of the prompt, and of the answer so far."""
        self.state: State | None = None
        self.features: dict[Hashable, Sized] = {}
        """Of the pictures in its next chunk, by `Slot.key`."""
        self.suspect = False
        """It was part of a failed call, so from now on it runs alone."""
        self._runner = runner
        self._unbroken = runner.unbroken(self.prompt)
        self._lookup = PromptLookup()
        self._first_rows = [int(slot.indices[0]) for slot in self.prompt.slots]
        self._last_rows = [int(slot.indices[-1]) for slot in self.prompt.slots]
        self._needed_until: dict[Hashable, int] = {slot.key: int(slot.indices[-1]) for slot in self.prompt.slots}
        """Each distinct picture's last row, in the order of their first."""

    @property
    def held(self) -> int:
        return self.state.length if self.state else 0

    @property
    def pending(self) -> int:
        return len(self.keys) - self.held

    @property
    def decoding(self) -> bool:
        return self.pending == 1 and len(self.keys) > len(self.prompt)

    def prefix(self, *, whole: bool) -> Prefix:
        assert self.state
        return Prefix(self.state, np.array(self.keys) if whole else self.prompt.keys, self.prompt.rotary)

    @cached_property
    def _snapshots(self) -> list[int]:
        """Where a later prompt is likely to part from this one: after the last picture, and after the last message.

        What a template writes after that, such as an empty block of reasoning, is often not in the next prompt.
        """
        if not self._runner.recurrent:
            return []
        ends = np.flatnonzero(np.isin(self.prompt.keys[:-1], list(self._runner.family.end_tokens)))
        after_message = int(ends[-1]) + 1 if len(ends) else len(self.prompt) - 1
        return sorted({after_message, *(row + 1 for row in self._last_rows[-1:])})

    def prefill_stop(self, budget: int) -> int:
        """Where a chunk of about this many tokens ends. Only an unbroken run that is longer passes the budget."""
        start = self.held
        stop = min(start + budget, len(self.keys), *(point for point in self._snapshots if point > start))
        if cut := next((run for run in self._unbroken if stop in run[1:]), None):
            return cut.start if cut.start > start else cut.stop
        return stop

    def slots_until(self, stop: int) -> tuple[Slot, ...]:
        """The pictures with rows between what the state holds and `stop`."""
        return self.prompt.slots[bisect_left(self._last_rows, self.held) : bisect_left(self._first_rows, stop)]

    def prefill_chunk(self, stop: int) -> Chunk[Any, Any]:
        generation, start = self.generation, self.held
        if (total := len(self.prompt) - generation.cached_tokens) > _LONG_PROMPT_TOKENS and not generation.tokens:
            slots = self.slots_until(len(self.prompt))
            if all(slot.key in self.features for slot in slots):  # until then the pictures tell the progress
                generation.report(Progress("read", "Reading the chat", max(start - generation.cached_tokens, 0), total))
        tokens = [key if key > 0 else 0 for key in self.keys[start:stop]]
        scored = int(stop == len(self.keys) and generation.sampling.limit > 0)
        features = {slot: self.features[slot.key] for slot in self.slots_until(stop)}
        return Chunk(self.state, self.prompt, tokens, scored, features, generation.sampler)

    def decode_chunk(self, draft_tokens: int) -> Chunk[Any, Any]:
        generation, tokens = self.generation, self.keys[-1:]
        most = min(draft_tokens, generation.sampling.limit - len(generation.tokens) - 1)
        if most > 0 and self.prompt.at_length(len(self.keys) + most) is self.prompt:
            tokens += self._lookup.draft(self.keys, most)
        if len(tokens) > 1 and self.state:
            self.state.snapshot()
        return Chunk(self.state, self.prompt, tokens, len(tokens), sampler=generation.sampler)

    def settle(self) -> None:
        """After a step: take back rejected drafts, and drop what only the last chunk needed."""
        assert self.state
        if (prompt := self.prompt.at_length(len(self.keys))) is not self.prompt:
            self.prompt = prompt  # Long RoPE has changed its table, so all keys are computed again.
            self.state.trim(0)
        elif self.held >= len(self.keys):
            self.state.trim(len(self.keys) - 1)
        elif self.held in self._snapshots:
            self.state.snapshot()
        if self.features:
            self.features = {key: each for key, each in self.features.items() if self._needed_until[key] >= self.held}

    def report_tiles(self, slot: Slot, done: int) -> None:
        pictures = list(self._needed_until)
        which = f"picture {pictures.index(slot.key) + 1} of {len(pictures)}" if len(pictures) > 1 else "the picture"
        self.generation.report(Progress("read", f"Reading {which}", done, slot.layout.tiles))
