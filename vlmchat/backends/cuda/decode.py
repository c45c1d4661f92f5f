"""Decoding steps as CUDA graphs, and running one step ahead of the host.

While the host looks at a step's tokens, the card already runs the next step from its own draws. If the engine then
brings other tokens, that step is dropped: it has only written past the ends of the sequences.
"""

from collections.abc import Sequence
from functools import partial

import torch

from vlmchat.backends.cuda.batch import RowFormat
from vlmchat.backends.cuda.decoder import Decoder
from vlmchat.backends.cuda.device import Fence, Graph
from vlmchat.backends.cuda.kv_cache import Cache
from vlmchat.backends.cuda.sampling import PADDING, DeviceLogits, DeviceSampler, Draws, Mode, Row, write_records


class _Buffers:
    """What a step's graph reads and writes. Two sets take turns, so that one can be read while the other is in use."""

    def __init__(self, decoder: Decoder, row_format: RowFormat) -> None:
        device, count = decoder.ops.device, decoder.ops.most_rows
        self.staged = torch.zeros(count, row_format.width, dtype=torch.int32, pin_memory=device.type == "cuda")
        self.host_records = self.staged.numpy().view(row_format.dtype)[:, 0]
        self.records = torch.zeros_like(self.staged, device=device)
        self.logits = torch.empty(count, decoder.spec.vocabulary, dtype=torch.float32, device=device)
        self.drawn = torch.zeros(count, dtype=torch.int32, device=device)
        self.done = Fence(device)


class DecodeSteps:
    def __init__(self, decoder: Decoder, cache: Cache, row_format: RowFormat, sampler: DeviceSampler) -> None:
        self._decoder = decoder
        self._ops = decoder.ops
        self._cache = cache
        self._format = row_format
        self._sampler = sampler
        self._buffers = _Buffers(decoder, row_format), _Buffers(decoder, row_format)
        self._turn = 0
        """The buffers of the last launch."""
        self._graphs: dict[tuple[int, int, int, Mode], Graph] = {}
        self._memory_pool = None
        self._ahead: tuple[Draws, Draws] | None = None
        """The step that was given out last, and the one that was launched from its draws."""
        cache.pages.before_moving = cache.states.before_moving = self.forget_graphs

    def forget_graphs(self) -> None:
        for buffers in self._buffers:
            buffers.done.wait()
        self._graphs.clear()
        self._memory_pool = None

    def drop_ahead(self) -> None:
        self._ahead = None

    def step(self, rows: Sequence[Row], run_ahead: bool) -> list[DeviceLogits]:
        draws, indices = self._from_ahead(rows) or (self.launch(rows), range(len(rows)))
        self._ahead = None
        # A row that did not go on with its draw, as under a schema, is likely to do so again.
        if run_ahead and all(row.sampler and row.token == row.state.drawn for row in rows):
            self._run_ahead(draws, indices)
        return [DeviceLogits(draws, index) for index in indices]

    def _from_ahead(self, rows: Sequence[Row]) -> tuple[Draws, Sequence[int]] | None:
        """The step that ran ahead, if it has all of these rows, and where they are in it."""
        if self._ahead is None:
            return None
        before, ahead = self._ahead
        guessed = {row._replace(token=before.tokens[-1 - row.token]): index for index, row in enumerate(ahead.rows)}
        indices = [guessed.get(row, -1) for row in rows]
        return None if -1 in indices else (ahead, indices)

    def _run_ahead(self, draws: Draws, indices: Sequence[int]) -> None:
        rows = []
        for index in indices:
            state, prompt, position, _, sampler, _ = draws.rows[index]
            row = Row.of(state, prompt, position + 1, -1 - index, sampler, ahead=True)
            if row.sampler and row.position < self._cache.context_tokens:  # otherwise its answer ends here
                if not state.reserve_ahead():
                    return
                rows.append(row)
        if rows:
            self._ahead = draws, self.launch(rows)

    def launch(self, rows: Sequence[Row], graphed: bool = True) -> Draws:
        """Graphs are for powers of two, and are captured when they are first needed."""
        buffers, count = self._buffers[1 - self._turn], 1 << (len(rows) - 1).bit_length()
        buffers.done.wait()  # a dropped step may not have read its records yet
        write_records(buffers.host_records, rows)
        rotary, padding = buffers.host_records["rotary"], buffers.host_records[len(rows) : count]
        for index, row in enumerate(rows):
            rotary[index] = row.state.rope_row(row.prompt, row.position, self._format.frequencies)
        if len(padding):
            padding["header"], padding["pages"][:, 0] = PADDING, 0
        self._turn = 1 - self._turn
        key = self._turn, count, self._ops.span(max(row.position for row in rows)), Mode.of(rows)
        try:
            (self._graph(key) if graphed else lambda work: work())(partial(self._compute, *key))
        finally:
            buffers.done.record()
        return Draws(self._sampler, rows, buffers.logits, buffers.drawn, buffers.done)

    def _graph(self, key: tuple[int, int, int, Mode]) -> Graph:
        if key not in self._graphs:
            if self._memory_pool is None and self._ops.device.type == "cuda":
                self._memory_pool = torch.cuda.graph_pool_handle()
            self._graphs[key] = Graph(self._ops.device, self._memory_pool)
        return self._graphs[key]

    def _compute(self, turn: int, count: int, span: int, mode: Mode) -> None:
        own, other = self._buffers[turn], self._buffers[1 - turn]
        rows, logits = self._format.rows(own.records[:count], span), own.logits[:count]
        tokens = self._ops.start_rows(rows, own.staged[:count], other.drawn, self._cache.history)
        self._decoder.score(logits, self._decoder(tokens, rows, self._cache.layers))
        self._sampler.draw(own.drawn[:count], logits, rows, mode)
