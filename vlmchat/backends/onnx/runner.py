"""A loaded ONNX engine behind the step interface. Each sequence has a KV cache of its own, and takes its own pass."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vlmchat import machine
from vlmchat.backends.onnx.decoder import Decoder
from vlmchat.backends.onnx.encoder import EncodingRunner
from vlmchat.backends.runner import Chunk, State
from vlmchat.backends.sampling import Logits
from vlmchat.errors import DamagedEngineError
from vlmchat.families.base import SpecFamily
from vlmchat.families.spec import Floats
from vlmchat.request import ResolvedModel

_CONTEXT_TOKENS = 8192


class KvState(State):
    def __init__(self, decoder: Decoder, capacity: int) -> None:
        self._decoder, self._capacity = decoder, capacity
        self.cache = decoder.new_cache(capacity)

    def trim(self, length: int) -> None:
        self.length = min(self.length, length)

    def fork(self, length: int) -> "KvState":
        copy = KvState(self._decoder, self._capacity)
        copy.length = self.reachable(length)
        copy.cache[..., : copy.length, :] = self.cache[..., : copy.length, :]
        return copy


class OnnxRunner(EncodingRunner[KvState]):
    max_sequences = 4

    def __init__(self, family: SpecFamily, target: ResolvedModel, engine: Path) -> None:
        super().__init__(family, target, engine)
        self.context_tokens = min(family.context_tokens, _CONTEXT_TOKENS)
        self._spec, self._taps = family.decoder, len(family.vision.taps)
        try:
            self._embedding = np.load(engine / "embedding.npy", mmap_mode="r")
        except (OSError, ValueError, EOFError) as error:
            raise DamagedEngineError(f"The engine in {engine} cannot be loaded: {error}", "Build it again.") from error
        self._decoder = Decoder(self._spec, engine, machine.cores())

    def new_state(self) -> KvState:
        return KvState(self._decoder, self.context_tokens)

    def draft_tokens(self, sequences: int) -> int:
        return 4

    def step(self, chunks: Sequence[Chunk[KvState, Floats]]) -> list[list[Logits]]:
        return [list(map(Logits, self._advance(chunk))) for chunk in chunks]

    def _advance(self, chunk: Chunk[KvState, Floats]) -> Floats:
        state, prompt = chunk.state, chunk.prompt
        start, stop = state.length, state.length + len(chunk.tokens)
        x = np.zeros((1 + self._taps, 1, stop - start, self._spec.width), np.float32)  # text adds nothing at the taps
        x[0, 0] = self._embedding[list(chunk.tokens)]
        for slot, features in chunk.features.items():
            rows = slice(*np.searchsorted(slot.indices, (start, stop)))
            x[:, 0, slot.indices[rows] - start] = features[:, rows]
        logits = self._decoder.run(state.cache, x, prompt, start, chunk.scored)
        state.length = stop
        return logits
