"""The tests' scripted back end at exactly 1,000 tokens a second, for `benchmarks.app`."""

import time

from tests.scripted import Scripted, ScriptedRunner, script

TOKENS_PER_S = 1000


class PacedRunner(ScriptedRunner):
    def step(self, chunks):
        (chunk,) = chunks
        if chunk.state.sampler is not chunk.sampler:
            self._script, self._started = script(), time.monotonic()
        logits = self._advance(chunk, self._script)
        if chunk.state.count == 1:
            self._started = time.monotonic()
        time.sleep(max(0, self._started + chunk.state.count / TOKENS_PER_S - time.monotonic()))
        return [logits]


class Paced(Scripted):
    name = "paced"

    def load(self, family, target, engine):
        return PacedRunner(family, target)


BACKEND = Paced()
