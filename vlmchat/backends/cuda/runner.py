"""A loaded model behind the step interface, and its memory budget."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from vlmchat.backends import memory
from vlmchat.backends.cuda import budget, offload
from vlmchat.backends.cuda.decode import DecodeSteps
from vlmchat.backends.cuda.decoder import Decoder, row_format
from vlmchat.backends.cuda.device import Fence, free_bytes, out_of_memory, upload
from vlmchat.backends.cuda.encoder import Encoder
from vlmchat.backends.cuda.engine_files import EngineFiles
from vlmchat.backends.cuda.kv_cache import Cache, PagedState, cache_bytes, fitting_tokens, pages_for
from vlmchat.backends.cuda.loader import Loader
from vlmchat.backends.cuda.ops import open_ops
from vlmchat.backends.cuda.pixels import Tile
from vlmchat.backends.cuda.prefill import CudaChunk, spans_of, tokens_of
from vlmchat.backends.cuda.sampling import DeviceLogits, DeviceSampler, Draws, Row
from vlmchat.backends.runner import StepRunner
from vlmchat.errors import VlmchatError
from vlmchat.families.base import SpecFamily
from vlmchat.families.prompt import Slot
from vlmchat.request import ResolvedModel
from vlmchat.text import human_size

_LONGEST_CONTEXT, _SHORTEST_CONTEXT = 32768, 2048
_USEFUL_CONTEXT = 8192
"""Weights go to the host's memory until so many tokens fit."""
_DRAFT_ROWS, _LONGEST_DRAFT = 16, 7
"""Up to 16 rows, a step takes hardly longer than for two."""
_LEAST_DRAFTED = 3
"""Besides one token for each sequence. A step with drafts cannot be run ahead, and takes as long as two or three."""
_Result = TypeVar("_Result")


class CudaRunner(StepRunner[PagedState, Tensor]):
    family: SpecFamily
    feature_cache_bytes = budget.FEATURE_CACHE_BYTES
    idle_states = 8
    least_reused_tokens = 16

    @torch.inference_mode()
    def __init__(
        self, family: SpecFamily, target: ResolvedModel, files: EngineFiles, context_tokens: int | None = None
    ) -> None:
        """The context is the longest that fits the card, up to `context_tokens`."""
        super().__init__(family, target)
        self.ops = open_ops(target.device, files.settings, family.overflows_float16)
        self.max_sequences = self.ops.most_rows
        self.step_tokens = budget.step_tokens(family)
        self.step_tiles = budget.step_tiles(family, target.device)
        self._prefilled = Fence(self.ops.device)
        with suppress(torch.OutOfMemoryError):
            if self._load(files, context_tokens or _LONGEST_CONTEXT):
                return
        self.close()
        raise too_big(family, target, self.ops.device)

    def _load(self, files: EngineFiles, most_tokens: int) -> bool:
        loader, wanted = Loader(self.family.checkpoint, files, self.ops), min(self.family.context_tokens, most_tokens)
        self.encoder = Encoder(self.family, loader)
        working = budget.working_bytes(self.family, self.target)
        cache = cache_bytes(self.ops, self.family.decoder, min(wanted, _USEFUL_CONTEXT))
        loader.offloaded = offload.choose(self.family, files, free_bytes(self.ops.device) - working - cache)
        self.offloaded_bytes = sum(map(files.nbytes, files.quantized.keys() & loader.offloaded))
        self.decoder = Decoder(self.family.decoder, loader)
        fitting = fitting_tokens(self.ops, self.family.decoder, free_bytes(self.ops.device) - working)
        self.context_tokens = min(wanted, fitting)
        if self.context_tokens < min(wanted, _SHORTEST_CONTEXT):
            return False
        self.cache = Cache(self.ops, self.family.decoder, self.context_tokens, working + budget.LEFT_TO_OTHERS_BYTES)
        self.recurrent = self.cache.recurrent
        self._format = row_format(self.family.decoder, pages_for(self.context_tokens))
        self._sampler = DeviceSampler(self.ops, self.cache, self._format)
        self.steps = DecodeSteps(self.decoder, self.cache, self._format, self._sampler)
        return True

    def close(self) -> None:
        Fence(self.ops.device).record().wait()  # a step may still be running ahead
        if cache := vars(self).get("cache"):
            cache.pages.close()
            cache.states.close()
        for name in ("steps", "_sampler", "cache", "decoder", "encoder"):
            vars(self).pop(name, None)
        torch.cuda.empty_cache()

    def _guarded(self, task: str, work: Callable[[], _Result]) -> _Result:
        with suppress(torch.OutOfMemoryError), torch.inference_mode():
            return work()
        # Out here the traceback is gone, and with it the tensors that its frames held.
        hint = "Close other GPU programs, or try --detail low or fewer pictures. The model stays loaded."
        error = out_of_memory(self.ops.device, task, hint)
        torch.cuda.empty_cache()
        raise error

    def preprocess(self, slot: Slot) -> list[Tile]:
        return self.encoder.preprocess(slot)

    def encode(self, tiles: Sequence[Tile]) -> list[Tensor]:
        return self._guarded("for this picture", lambda: self.encoder.encode(tiles))

    def join(self, slot: Slot, features: Sequence[Tensor]) -> Tensor:
        return self._guarded("for this picture", lambda: self.encoder.join(slot, features))

    def new_state(self) -> PagedState:
        return self.cache.new_state()

    def draft_tokens(self, sequences: int) -> int:
        """A recurrent state cannot go back to the middle of a draft."""
        return (
            0 if self.recurrent else min(max(min(_DRAFT_ROWS, self.ops.most_rows) // sequences - 1, 0), _LONGEST_DRAFT)
        )

    def step(self, chunks: Sequence[CudaChunk]) -> list[list[DeviceLogits]]:
        return self._guarded("for this request", lambda: self._step(chunks))

    def _step(self, chunks: Sequence[CudaChunk]) -> list[list[DeviceLogits]]:
        """Answers go on in a graph. Prompts follow in a pass of their own, which is launched while the graph runs."""
        if not all(chunk.state.reserve(chunk.state.length + len(chunk.tokens)) for chunk in chunks):
            raise MemoryError
        decoding = [
            each for each in chunks if each.scored == len(each.tokens) and each.state.length >= len(each.prompt)
        ]
        drafted = sum(chunk.scored - 1 for chunk in decoding)
        verified = not self.recurrent and len(decoding) + _LEAST_DRAFTED <= drafted <= self.ops.most_rows - len(
            decoding
        )
        rows = {chunk: _scored_rows(chunk)[: None if verified else 1] for chunk in decoding}
        prefilling = [chunk for chunk in chunks if chunk not in rows]
        logits: list[DeviceLogits] = []
        if decoding:
            logits += self.steps.step([row for own in rows.values() for row in own], not prefilling and not verified)
        else:
            self.steps.drop_ahead()
        if prefilling:
            rows |= {chunk: _scored_rows(chunk) for chunk in prefilling}
            logits += self._prefill(prefilling, [row for chunk in prefilling for row in rows[chunk]])
        given = iter(logits)
        found = {chunk: [next(given) for _ in own] for chunk, own in rows.items()}
        for chunk, own in rows.items():
            chunk.state.advance(len(chunk.tokens) - (chunk.scored - len(own)))
        return [found[chunk] for chunk in chunks]

    def _prefill(self, chunks: Sequence[CudaChunk], scored: Sequence[Row]) -> list[DeviceLogits]:
        device, spans = self.ops.device, spans_of(chunks, self._format, self.ops.device)
        ids, pictures = tokens_of(chunks, device)
        self._prefilled.wait()  # so that a long prompt is not queued whole, and can be cancelled
        self.cache.history.view(-1)[spans.slots] = ids.index_fill(0, pictures[0], -1) if pictures else ids
        x = self.decoder(ids, spans, self.cache.layers, pictures)
        if not scored:
            self._prefilled.record()
            return []
        ends = [first + count for first, count, _ in spans.extents]
        indices = np.concatenate([np.arange(end - chunk.scored, end) for chunk, end in zip(chunks, ends, strict=True)])
        logits = x.new_empty(len(scored), self.family.decoder.vocabulary, dtype=torch.float32)
        self.decoder.score(logits, x[upload(indices, device)])
        draws = Draws(self._sampler, scored, logits, self._sampler.draw_for(logits, scored), self._prefilled.record())
        return [DeviceLogits(draws, index) for index in range(len(scored))]


def _scored_rows(chunk: CudaChunk) -> list[Row]:
    state, count = chunk.state, len(chunk.tokens)
    scored = range(count - chunk.scored, count)
    return [Row.of(state, chunk.prompt, state.length + index, chunk.tokens[index], chunk.sampler) for index in scored]


def too_big(family: SpecFamily, target: ResolvedModel, device: torch.device) -> VlmchatError:
    shape = memory.shape_of(family, target.device)
    needs = budget.needs(shape, target.device, target.weights)
    smaller = {"full": "--weights 8bit, ", "8bit": "--weights 4bit, "}.get(target.weights, "")
    return out_of_memory(
        device,
        f"for {target.model}, which needs about {human_size(needs.gpu_bytes)} with {target.weights} weights",
        f"Close other GPU programs, or try {smaller}a smaller model or --device cpu.",
    )
