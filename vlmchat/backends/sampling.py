"""Sampling: penalties, temperature, top-k and top-p. This is the definition that a device's kernels follow."""

import secrets
from collections import Counter
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from vlmchat.families.prompt import Prompt
from vlmchat.families.spec import Floats, Ints
from vlmchat.request import Sampling

Mask = NDArray[np.bool_]
"""True for each token that may be chosen. It is as long as the logits."""

COLDEST = 1e-6
"""A lower temperature is greedy."""


class Sampler:
    """Chooses the tokens of one answer. A choice depends only on the logits, the seed and the tokens so far."""

    def __init__(self, sampling: Sampling, prompt: Prompt) -> None:
        """`sampling` is settled by the family."""
        self.sampling = sampling
        self.prompt = prompt
        self.tokens: list[int] = []
        """The answer so far."""
        self.counts: Counter[int] = Counter()
        self.greedy = (sampling.temperature or 0.0) < COLDEST
        self.penalized = bool(
            sampling.repetition_penalty not in (None, 1.0) or sampling.presence_penalty or sampling.frequency_penalty
        )

    @cached_property
    def prompt_tokens(self) -> Ints:
        """The distinct tokens of the prompt's text, which the repetition penalty counts too."""
        keys = self.prompt.keys
        return np.unique(keys[keys >= 0])

    @cached_property
    def uniforms(self) -> Floats:
        """`[max_tokens, 2]`: for each token of the answer, the number for its free draw and for its masked one."""
        seed = secrets.randbits(64) if self.sampling.seed is None else self.sampling.seed % 2**64
        return np.random.default_rng(seed).random((self.sampling.limit, 2), np.float32)

    def accept(self, token: int) -> None:
        self.tokens.append(token)
        self.counts[token] += 1

    def penalize(self, logits: Floats) -> Floats:
        """The bias, then the repetition penalty, then the presence and frequency penalties."""
        sampling = self.sampling
        if not self.penalized and not sampling.logit_bias:
            return logits
        logits = logits.copy()
        for token, bias in sampling.logit_bias:
            logits[token] += bias
        said = np.fromiter(self.counts, np.int64, len(self.counts))
        if (penalty := sampling.repetition_penalty or 1.0) != 1.0:
            seen = np.concatenate([self.prompt_tokens, said])
            logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        counts = np.fromiter(self.counts.values(), np.float32, len(said))
        logits[said] -= (sampling.presence_penalty or 0.0) + (sampling.frequency_penalty or 0.0) * counts
        return logits

    def sample(self, logits: Floats, allowed: Mask | None = None) -> int:
        """The next token. It counts as part of the answer only after `accept`."""
        logits = self.penalize(logits)
        if allowed is not None:
            logits = np.where(allowed, logits, -np.inf)
        if self.greedy:
            return int(logits.argmax())
        temperature = self.sampling.temperature or 1.0
        # Tokens below e^-20 of the best cannot matter, and leaving them out keeps the sort short.
        values = logits.compress(logits >= float(logits.max()) - 20 * temperature)
        if 0 < (top_k := self.sampling.top_k or 0) < len(values):
            values = np.partition(values, -top_k)[-top_k:]
        values = np.sort(values)[::-1]  # many times faster than a stable argsort
        mass = np.cumsum(np.exp((values.astype(np.float64) - values[0]) / temperature))
        mass = mass[: np.searchsorted(mass, (self.sampling.top_p or 1.0) * mass[-1]) + 1]
        uniform = self.uniforms[len(self.tokens), int(allowed is not None)]
        rank = np.searchsorted(mass, uniform * mass[-1])
        tied = np.flatnonzero(logits == values[rank])  # They rank by their ids.
        return int(tied[rank - np.count_nonzero(values > values[rank])])


class Logits:
    """The scores of the next token, on the host. A runner that samples on its device overrides both methods."""

    def __init__(self, values: Floats) -> None:
        self._values = values

    def values(self) -> Floats:
        """`[vocabulary]`, before any penalty."""
        return self._values

    def sample(self, sampler: Sampler, allowed: Mask | None = None) -> int:
        """The engine draws freely first, and again with a mask only when a constraint refuses that token."""
        return sampler.sample(self.values(), allowed)
