"""A loaded CPU engine behind the step interface. All sequences of a step share one pass over the weights."""

from collections.abc import Sequence
from pathlib import Path
from weakref import WeakSet

import numpy as np

from vlmchat import machine
from vlmchat.backends.cpu import library, weights
from vlmchat.backends.cpu.decoder import Decoder
from vlmchat.backends.cpu.encoder import Encoder
from vlmchat.backends.cpu.matrix import Format
from vlmchat.backends.cpu.program import Program, Span
from vlmchat.backends.cpu.state import PagedState
from vlmchat.backends.runner import Chunk, StepRunner
from vlmchat.backends.sampling import Logits
from vlmchat.errors import DamagedEngineError
from vlmchat.families.base import SpecFamily
from vlmchat.families.pixels import View
from vlmchat.families.prompt import Slot
from vlmchat.families.spec import Floats
from vlmchat.request import ResolvedModel

CONTEXT_TOKENS = 8192
_STEP_WEIGHTS_PER_CORE = 2**36
"""A step's tokens times the weights that each reads: about a second's work."""
_FREE_ROWS = 4
"""About so many rows cost little more than one, as their products hide behind the reading of the weights."""


class CpuRunner(StepRunner[PagedState, Floats]):
    family: SpecFamily
    max_sequences = 16

    def __init__(self, family: SpecFamily, target: ResolvedModel, engine: Path, threads: int | None = None) -> None:
        super().__init__(family, target)
        self.context_tokens = min(family.context_tokens, CONTEXT_TOKENS)
        threads = threads or machine.cores()
        self._pool = library.Pool(library.load(library.chosen_variant()), threads)
        self._states: WeakSet[PagedState] = WeakSet()
        try:
            self._encoder = Encoder(self._pool, family, weights.read(engine / "vision"), exact=target.weights == "full")
            self._matrices = weights.read(engine / "decoder")
            matrices = [matrix for parts in self._matrices.values() for matrix in parts]
            self._weight_bytes = sum(matrix.data.nbytes for matrix in matrices)
            self._sparse = any(matrix.count > 1 for matrix in matrices)
            affordable = _STEP_WEIGHTS_PER_CORE * threads // sum(matrix.outputs * matrix.inputs for matrix in matrices)
            self.step_tokens = 256 if self._sparse else min(max(affordable // 64 * 64, 64), 256)
            self._decoder = self._write_decoder(self.step_tokens + self.max_sequences + _FREE_ROWS)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DamagedEngineError(f"The engine in {engine} cannot be loaded: {error}", "Build it again.") from error
        self.recurrent = self._decoder.program.recurrent_size > 0
        self.idle_states = 2 if self.recurrent else 4

    def _write_decoder(self, rows: int) -> Decoder:
        kv_format = Format.F32 if self.target.weights == "full" else Format.F16
        return Decoder(Program(self._pool, rows, self.context_tokens), self.family, self._matrices, kv_format)

    def _has_room(self, state: PagedState, more_bytes: int) -> bool:
        """Mapped weights count as free memory. Other states must go before they do, but a lone state may press them."""
        self._states.add(state)
        others = any(other.pages for other in self._states if other is not state)
        return more_bytes + others * self._weight_bytes < machine.free_ram_bytes()

    def preprocess(self, slot: Slot) -> list[View]:
        return self.family.views(slot.picture, slot.layout)

    def encode(self, tiles: Sequence[View]) -> list[Floats]:
        return list(map(self._encoder.encode, tiles))

    def join(self, slot: Slot, features: Sequence[Floats]) -> Floats:
        return self.family.join(slot.layout, features)

    def new_state(self) -> PagedState:
        return PagedState(self._decoder.program.page_bytes, self._decoder.program.recurrent_size, self._has_room)

    def draft_tokens(self, sequences: int) -> int:
        """None where a rejected draft costs a copy of the state, or where each token reads other weights."""
        return 0 if self.recurrent or self._sparse else max(_FREE_ROWS // sequences - 1, 0)

    def step(self, chunks: Sequence[Chunk[PagedState, Floats]]) -> list[list[Logits]]:
        if (rows := sum(len(chunk.tokens) for chunk in chunks)) > self._decoder.program.rows:
            self._decoder = self._write_decoder(rows + self.max_sequences + _FREE_ROWS)
        spans, row = [], 0
        for chunk in chunks:
            state, stop = chunk.state, chunk.state.length + len(chunk.tokens)
            self._fill(chunk, row)
            state.make_writable(stop)
            until = chunk.prompt.attend_until(state.length, stop)
            spans.append(Span(state.length, until, chunk.scored, state.pages, state.recurrent))
            row += len(chunk.tokens)
        self._decoder.program.run(spans)
        logits = self._decoder.logits[: sum(chunk.scored for chunk in chunks)]
        if cap := self.family.decoder.soft_cap:
            logits = cap * np.tanh(logits / cap)
        for chunk in chunks:
            chunk.state.length += len(chunk.tokens)
        scored = map(Logits, logits)
        return [[next(scored) for _ in range(chunk.scored)] for chunk in chunks]

    def _fill(self, chunk: Chunk[PagedState, Floats], row: int) -> None:
        """Write the chunk's inputs, from this row on."""
        decoder, spec, checkpoint = self._decoder, self.family.decoder, self.family.checkpoint
        start, stop = chunk.state.length, chunk.state.length + len(chunk.tokens)
        tokens, rows = np.array(chunk.tokens), slice(row, row + stop - start)
        decoder.inputs[0][rows] = checkpoint.rows(spec.embedding, tokens)
        for tap in decoder.inputs[1:]:
            tap[rows] = 0
        for slot, features in chunk.features.items():
            within = slice(*np.searchsorted(slot.indices, (start, stop)))
            for buffer, values in zip(decoder.inputs, features, strict=True):
                buffer[rows][slot.indices[within] - start] = values[within]
        for sliding, table in decoder.rope_tables.items():
            np.concatenate(chunk.prompt.rotary_tables(start, stop, sliding=sliding), axis=1, out=table[rows])
        if spec.per_layer and decoder.per_layer is not None:
            ids = chunk.prompt.ids[start:stop]  # with the pictures' own placeholders
            tokens[: len(ids)] = ids
            decoder.per_layer[rows] = checkpoint.rows(spec.per_layer.table, tokens)
