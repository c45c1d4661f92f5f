"""The request scheduler: continuous batching with chunked prefill. A step is schedule, run, post-process.

Only the highest priority that has work runs. Within it, requests start in order of arrival, running answers get a
token in every step, and the shortest prefill goes first. When memory runs out, the latest arrival is preempted and
later recomputed.
"""

import time
from bisect import insort
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from vlmchat.backends.runner import Chunk, Interrupted, StepRunner
from vlmchat.backends.sampling import Logits
from vlmchat.engine.encoding import Encoder
from vlmchat.engine.generation import Generation
from vlmchat.engine.prefix_cache import PrefixCache, close_state
from vlmchat.engine.sequence import Sequence
from vlmchat.events import Progress
from vlmchat.families.prompt import Slot
from vlmchat.request import Priority
from vlmchat.text import counted

_DECODE_SHARE = 0.25
"""After a slice of prefill, running answers get this share of its time to themselves. A tile can take a second."""
_DECODING_PER_WAITING = 4
"""Batch rows wait to be prefilled together, while running answers outnumber them by more than this factor."""
_PREPROCESS_WAIT_S = 0.01
_Batch = dict[Sequence, Chunk[Any, Any]]


class Scheduler:
    def __init__(self, runner: StepRunner[Any, Any]) -> None:
        self._runner = runner
        self._cache = PrefixCache(runner)
        self._encoder = Encoder(runner)
        self._sequences: list[Sequence] = []
        """By priority, and then by arrival."""
        self._no_room_for: Sequence | None = None
        """It is not tried again until memory has been given back."""
        self._decode_until = 0.0

    def __len__(self) -> int:
        return len(self._sequences)

    def add(self, generation: Generation) -> None:
        ahead = sum(each.generation.priority <= generation.priority for each in self._sequences)
        if ahead >= self._runner.max_sequences and generation.priority == Priority.PERSON:
            generation.report(Progress("queue", f"Waiting for {counted(ahead, 'other request')}"))
        insort(self._sequences, Sequence(generation, self._runner), key=lambda each: each.generation.priority)

    def step(self) -> None:
        for sequence in [each for each in self._sequences if each.generation.cancelled.is_set()]:
            self._end(sequence)
        started, active = time.perf_counter(), self._admit()
        decoding = [each for each in active if each.decoding]
        prefilling = sorted((each for each in active if not each.decoding), key=lambda each: each.pending)
        if decoding and (started < self._decode_until or self._gathering(prefilling, len(decoding))):
            prefilling = []
        if prefilling:
            self._encode(prefilling, 0 if decoding else _PREPROCESS_WAIT_S)
        if batch := self._schedule(decoding, prefilling):
            self._run(batch)
        if prefilling and decoding:
            self._decode_until = (now := time.perf_counter()) + (now - started) * _DECODE_SHARE

    def close(self) -> None:
        for sequence in list(self._sequences):
            sequence.generation.cancelled.set()
            self._end(sequence)
        while self._cache.evict():
            pass
        self._encoder.close()

    def _gathering(self, prefilling: list[Sequence], decoding: int) -> bool:
        """Whether batch rows are too few to start yet. Launching a prefill takes as long for one prompt as for many."""
        return (
            all(each.generation.priority == Priority.BATCH for each in prefilling)
            and len(prefilling) * _DECODING_PER_WAITING < decoding
            and sum(each.pending for each in prefilling) < self._runner.step_tokens
        )

    def _admit(self) -> list[Sequence]:
        """Those that may run now, each with a state."""
        first = self._sequences[: self._runner.max_sequences]
        first = [each for each in first if each.generation.priority == first[0].generation.priority]
        waiting = False
        for sequence in (first := [each for each in first if each.suspect][:1] or first):
            if not sequence.state and not waiting:
                waiting = sequence is self._no_room_for or not self._start(sequence)
        return [each for each in first if each.state]

    def _start(self, sequence: Sequence) -> bool:
        running = [each.prefix(whole=False) for each in self._sequences if each.state]
        with self._failing(sequence):
            sequence.state = self._cache.acquire(sequence.prompt, np.array(sequence.keys), running)
            self._reserve(sequence, len(sequence.keys))
        if not sequence.state:
            return False
        if not sequence.generation.tokens:
            sequence.generation.cached_tokens = sequence.held
        return True

    def _reserve(self, sequence: Sequence, length: int) -> None:
        """Idle states go first, then those of later requests, and last its own."""
        while sequence.state and not sequence.state.reserve(length):
            if self._cache.evict():
                continue
            holders = [each for each in self._sequences if each.state]
            if holders == [sequence]:
                raise MemoryError
            victim = [each for each in holders if each is not sequence or not each.suspect][-1]
            self._drop_state(victim)
            self._no_room_for = victim

    def _encode(self, prefilling: list[Sequence], timeout_s: float) -> None:
        """One slice of the tiles that the next chunks need."""
        missing: dict[Slot, Sequence] = {}
        ahead: list[Slot] = []
        for sequence in prefilling:
            needed = sequence.slots_until(sequence.prefill_stop(self._runner.step_tokens))
            for slot in needed:
                if slot.key not in sequence.features:
                    if (features := self._encoder.cache.get(slot.key)) is None:
                        missing[slot] = sequence
                    else:
                        sequence.features[slot.key] = features
            ahead += sequence.slots_until(len(sequence.prompt))[len(needed) :][:1]
        self._encoder.want([*missing, *ahead])
        if not missing or not (slots := self._encoder.next_slice(missing, timeout_s)):
            return
        keys = {slot.key for slot in slots}
        served = {slot: sequence for slot, sequence in missing.items() if slot.key in keys}
        for slot, sequence in served.items():
            sequence.report_tiles(slot, self._encoder.done_tiles(slot))
        owners = [*dict.fromkeys(served.values())]
        self._watch(owners)
        complete = {}
        with self._failing(*owners):
            complete = self._encoder.encode(slots)
        for slot, sequence in served.items():
            if slot.key in complete:
                sequence.features[slot.key] = complete[slot.key]
                sequence.report_tiles(slot, slot.layout.tiles)

    def _schedule(self, decoding: list[Sequence], prefilling: list[Sequence]) -> _Batch:
        draft_tokens = self._runner.draft_tokens(len(decoding)) if decoding else 0
        batch: _Batch = {}
        for sequence in decoding:
            with self._failing(sequence):
                batch[sequence] = sequence.decode_chunk(draft_tokens)
        budget = self._runner.step_tokens
        for sequence in prefilling:
            if budget > 0 and sequence.state and not sequence.generation.cancelled.is_set():
                stop = sequence.prefill_stop(budget)
                if all(slot.key in sequence.features for slot in sequence.slots_until(stop)):
                    batch[sequence] = sequence.prefill_chunk(stop)
                    budget -= stop - sequence.held
        for sequence, chunk in batch.items():
            with self._failing(sequence):
                self._reserve(sequence, sequence.held + len(chunk.tokens))
        return {sequence: chunk for sequence, chunk in batch.items() if sequence.state}

    def _run(self, batch: _Batch) -> None:
        self._watch(list(batch))
        results = []
        with self._failing(*batch):
            results = list(zip(batch, self._runner.step(list(batch.values())), strict=True))
        for sequence, logits in results:
            try:
                going = self._accept(sequence, batch[sequence], list(logits))
            except Exception as error:
                self._end(sequence, error)
                continue
            if not going:
                self._end(sequence)
                continue
            with self._failing(sequence):
                sequence.settle()

    def _accept(self, sequence: Sequence, chunk: Chunk[Any, Any], logits: list[Logits]) -> bool:
        """Choose tokens for as long as they are those of the draft. False when the generation is complete."""
        generation, drafted = sequence.generation, [*chunk.tokens[len(chunk.tokens) - chunk.scored + 1 :], None]
        for scores, expected in zip(logits, drafted, strict=False):
            token = generation.choose(scores)
            if not generation.add(token):
                return False
            sequence.keys.append(token)
            if token != expected:
                break
        return generation.sampling.limit > 0 or sequence.pending > 0

    def _watch(self, sequences: list[Sequence]) -> None:
        self._runner.interrupted = lambda: all(each.generation.cancelled.is_set() for each in sequences)

    @contextmanager
    def _failing(self, *sequences: Sequence) -> Iterator[None]:
        """Confines an error in the block to these requests. If they are several, each is tried again alone."""
        try:
            yield
        except Exception as error:
            for sequence in sequences:
                self._drop_state(sequence)
                if not isinstance(error, Interrupted):
                    sequence.suspect = True
                    if len(sequences) == 1:
                        self._end(sequence, error)

    def _drop_state(self, sequence: Sequence) -> None:
        if sequence.state:
            close_state(sequence.state)
        sequence.state, sequence.features, self._no_room_for = None, {}, None

    def _end(self, sequence: Sequence, error: Exception | None = None) -> None:
        self._sequences.remove(sequence)
        if sequence.state:
            self._cache.release(sequence.prefix(whole=True), pin=sequence.generation.priority != Priority.BATCH)
            sequence.state = None
        self._drop_state(sequence)
        sequence.generation.end(error)
