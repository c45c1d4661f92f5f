"""A back end whose logits are a hash of all that a state holds, so any mix-up of states or features shows."""

import zlib
from types import SimpleNamespace

import numpy as np

from vlmchat.backends.runner import State, StepRunner
from vlmchat.backends.sampling import Logits
from vlmchat.families.prompt import Layout, Prompt, Slot
from vlmchat.request import Picture

VOCABULARY, END_OF_MESSAGE, POISON = 4, 3, 99
"""So few tokens make answers repeat, and drafts hit. A step that holds `POISON` fails."""
PICTURES = [Picture.of(1, 1, bytes([level] * 3)) for level in range(3)]
BROKEN = PICTURES[2]


def prompt_of(parts):
    """From token ids and pictures. A picture has three tiles of two tokens, which one chunk must hold."""
    ids, slots = [], []
    for part in parts:
        if isinstance(part, Picture):
            slots.append(Slot(part, Layout(1, 1, 3, 6), np.arange(len(ids), len(ids) + 6)))
        ids += [7] * 6 if isinstance(part, Picture) else [part]
    runs = [range(start, start + 2) for slot in slots for start in slot.indices[::2]]
    return Prompt(np.array(ids), tuple(slots), bidirectional=tuple(runs))


class FakeState(State):
    def __init__(self, runner):
        self.runner, self.held, self.snapshots, self.reserved = runner, [], [0], 0
        runner.states.add(self)

    @property
    def length(self):
        return len(self.held)

    def reachable(self, length):
        if not self.runner.recurrent or length >= self.length:
            return min(length, self.length)
        return max(point for point in self.snapshots if point <= length)

    def trim(self, length):
        del self.held[self.reachable(length) :]
        self.snapshots = [point for point in self.snapshots if point <= self.length]
        self.reserved = self.length

    def snapshot(self):
        self.snapshots = [0, *self.snapshots[1:][-2:], self.length]

    def fork(self, length):
        if not self.runner.forks:
            return None
        copy = FakeState(self.runner)
        copy.held = self.held[: self.reachable(length)]
        if copy.reserve(copy.length):
            copy.snapshot()
            return copy
        return copy.close()

    def reserve(self, length):
        others = sum(state.reserved for state in self.runner.states if state is not self)
        if fits := others + length <= self.runner.capacity:
            self.reserved = max(self.reserved, length)
        return fits

    def close(self):
        self.runner.states.remove(self)


class FakeRunner(StepRunner):
    capacity, forks, drafts = 10**6, True, 0

    def __init__(self, **settings):
        super().__init__(SimpleNamespace(end_tokens={END_OF_MESSAGE}), None)
        self.context_tokens, self.states, self.steps, self.encoded = 1000, set(), [], 0
        self.failing_steps = set()
        """The numbers of the steps that fail halfway, if they hold several chunks."""
        vars(self).update({"max_sequences": 4, "step_tokens": 8, "step_tiles": 2} | settings)

    def preprocess(self, slot):
        return [(slot.picture, index) for index in range(3)]

    def encode(self, tiles):
        assert len(tiles) <= self.step_tiles
        if any(picture == BROKEN for picture, _ in tiles):
            raise ValueError("a broken picture")
        self.encoded += len(tiles)
        return [np.array([100 + 10 * picture.rgb[0] + index] * 2) for picture, index in tiles]

    def join(self, slot, features):
        return np.concatenate(features)

    def new_state(self):
        return FakeState(self)

    def draft_tokens(self, sequences):
        return self.drafts

    def step(self, chunks):
        assert len({chunk.state for chunk in chunks}) == len(chunks) <= self.max_sequences
        self.steps.append([len(chunk.tokens) for chunk in chunks])
        results = []
        for chunk in chunks:
            state, start = chunk.state, chunk.state.length
            stop = start + len(chunk.tokens)
            assert state in self.states and start < stop <= state.reserved
            assert not any(edge in run[1:] for run in chunk.prompt.bidirectional for edge in (start, stop))
            rows = {
                at: row for slot, rows in chunk.features.items() for at, row in zip(slot.indices, rows, strict=True)
            }
            state.held += [int(rows.get(at, token)) for at, token in enumerate(chunk.tokens, start)]
            if POISON in chunk.tokens or (len(self.steps) in self.failing_steps and len(chunks) > 1):
                raise ValueError("a failed step")
            results.append([self._logits(state.held[: end + 1]) for end in range(stop - chunk.scored, stop)])
        return results

    def _logits(self, held):
        return Logits(np.random.default_rng(zlib.crc32(bytes(held))).normal(size=VOCABULARY).astype(np.float32))
