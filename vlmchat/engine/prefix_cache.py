"""The prefix cache: the states of finished requests, found again by the longest common prefix of their tokens."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vlmchat.backends.runner import State, StepRunner
from vlmchat.families.prompt import Prompt, Rotary
from vlmchat.families.spec import Ints

_log = logging.getLogger(__name__)


def close_state(state: State) -> None:
    """Close a state. No request needs it any more, so a failure is only logged."""
    try:
        state.close()
    except Exception:
        _log.exception("A state could not be closed")


def _trimmed(state: State, length: int) -> bool:
    """After a failure the state is closed, which costs only a prefill."""
    try:
        state.trim(length)
    except Exception:
        _log.exception("A cached state could not be trimmed")
        close_state(state)
        return False
    return True


@dataclass(eq=False)
class Prefix:
    state: State
    keys: Ints
    """As in `Prompt.keys`, so two pictures' tokens are equal only when their pixels are."""
    rotary: Rotary | None

    def common(self, keys: Ints, rotary: Rotary | None) -> int:
        length = min(len(self.keys), len(keys), self.state.length)
        differences = np.flatnonzero(self.keys[:length] != keys[:length])
        length = int(differences[0]) if len(differences) else length
        return length if length and rotary == self.rotary else 0

    def usable(self, keys: Ints, rotary: Rotary | None, unbroken: Sequence[range]) -> int:
        """How many of `keys` its state can be trimmed to. Never the last, whose logits are needed."""
        length = self.state.reachable(self.common(keys[:-1], rotary))
        while cut := next((run for run in unbroken if length in run[1:]), None):
            length = self.state.reachable(cut.start)
        return length


class PrefixCache:
    def __init__(self, runner: StepRunner[Any, Any]) -> None:
        self._runner = runner
        self._idle: list[Prefix] = []
        """The least recently used first."""
        self._pinned: Prefix | None = None
        """A person's latest chat, which a batch must not push out."""

    def acquire(self, prompt: Prompt, keys: Ints, running: Iterable[Prefix]) -> State:
        """A state that holds as much of `keys` as can be had. Those of `running` requests are only forked."""
        unbroken, least = self._runner.unbroken(prompt), self._runner.least_reused_tokens
        start = keys[:least].tobytes()
        alike = [each for each in (*reversed(self._idle), *running) if each.keys[:least].tobytes() == start]
        found = [(each.usable(keys, prompt.rotary, unbroken), each) for each in alike]
        for length, prefix in sorted(found, key=lambda match: -match[0]):
            if not length:
                break
            # A follow-up takes its chat's state over. Another chat leaves it whole, unless that costs more.
            lost, idle = prefix.state.length - length, prefix in self._idle
            if (not idle or lost > length // 4) and (forked := prefix.state.fork(length)):
                return forked
            if idle and lost <= length:
                self._idle.remove(prefix)
                if _trimmed(prefix.state, length):
                    return prefix.state
        state: State = self._runner.new_state()
        return state

    def release(self, prefix: Prefix, *, pin: bool) -> None:
        """Take over a finished request's state, less any draft that it holds beyond the keys."""
        if not _trimmed(prefix.state, len(prefix.keys)):
            return
        if not prefix.state.reachable(prefix.state.length):
            close_state(prefix.state)
            return
        self._idle.append(prefix)
        self._pinned = prefix if pin else self._pinned
        while len(self._idle) > self._runner.idle_states or (len(self._idle) > 2 and self._too_long()):
            self.evict()

    def _too_long(self) -> bool:
        return sum(each.state.length for each in self._idle) > self._runner.idle_tokens

    def evict(self) -> bool:
        """Close one idle state. False when there is none."""
        if not self._idle:
            return False
        oldest = next((each for each in self._idle if each is not self._pinned), self._idle[0])
        self._idle.remove(oldest)
        self._pinned = None if oldest is self._pinned else self._pinned
        close_state(oldest.state)
        return True
