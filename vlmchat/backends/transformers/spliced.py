"""A chat model that puts picture features into its own prompt. A follow-up pays only for its new words."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from vlmchat.backends.runner import Chunk
from vlmchat.backends.transformers.continuation import Continuation, Inputs
from vlmchat.backends.transformers.kv_cache import KvCache
from vlmchat.backends.transformers.loading import load_model
from vlmchat.backends.transformers.runner import Encoded, ModelRunner, ModelState, as_tensors
from vlmchat.families.base import Family
from vlmchat.families.prompt import Prompt, Slot
from vlmchat.request import ResolvedModel


class KvState(ModelState):
    continuation: Continuation
    prompt: Prompt | None = None
    """The one that `continuation` is for."""

    def __init__(self, kv: KvCache, spares: list[KvCache]) -> None:
        self.kv, self._spares = kv, spares

    def reachable(self, length: int) -> int:
        return min(length, self.length) if self.kv.rewindable else 0

    def trim(self, length: int) -> None:
        """The cache itself is cut when the next prompt comes."""
        if length < self.length:
            self.length, self.prompt = self.reachable(length), None

    def close(self) -> None:
        """A static cache is used again, with the graph that was captured over it."""
        if self.kv.static:
            self._spares[:] = [self.kv]


class SplicedRunner(ModelRunner):
    def __init__(self, family: Family, target: ResolvedModel, static: bool | None = None) -> None:
        """`static` chooses the kind of KV cache. By default it is static where a CUDA graph may use that."""
        model = load_model(family, target)
        super().__init__(family, target, model)
        accepted = inspect.signature(model.forward).parameters
        self._separable = (
            {"mm_encoder_outputs", "position_ids"} <= accepted.keys()
            and hasattr(model.base_model, "get_image_features")
            and not model.config.is_encoder_decoder
        )
        """Whether the model takes features in place of pixels. If not, each prompt is computed whole."""
        graphable = model.device.type == "cuda" and model.get_decoder()._can_compile_fullgraph
        self._static = graphable if static is None else static
        self._spares: list[KvCache] = []

    def _text_inputs(self, prompt: Prompt) -> Inputs:
        """All but the pixels."""
        ids = prompt.ids[None].copy()
        for slot in prompt.slots:
            if slot.picture.pair:  # The model is handed it as a picture, at a video's positions.
                ids[0, slot.indices] = self.family.picture_token
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        if prompt.positions is not None:
            inputs["position_ids"] = prompt.positions[:, None]
        if prompt.bidirectional:
            both_ways = np.isin(np.arange(len(prompt)), np.concatenate(prompt.bidirectional))
            newer = "mm_token_type_ids" in inspect.signature(self._model.forward).parameters
            inputs["mm_token_type_ids" if newer else "token_type_ids"] = both_ways[None].astype(int)
        return as_tensors(inputs, self._model)

    def _spans(self, prompt: Prompt) -> dict[Slot, range]:
        """The tokens that are computed in one pass, because this slot's features go among them."""
        return {slot: range(slot.indices[0], slot.indices[-1] + 1) for slot in prompt.slots}

    def _inputs(self, prompt: Prompt, features: Mapping[Slot, Encoded]) -> Inputs:
        pictures = self.family.transformers_inputs(prompt.slots) if prompt.slots else {}
        return self._text_inputs(prompt) | as_tensors(pictures, self._model)

    def preprocess(self, slot: Slot) -> list[Inputs]:
        return [self.family.transformers_inputs([slot])] if self._separable else []

    def encode(self, tiles: Sequence[Inputs]) -> list[Encoded]:
        encoder = self._model.base_model.get_image_features
        (arrays,), wanted = tiles, inspect.signature(encoder).parameters
        inputs = as_tensors({name: x for name, x in arrays.items() if name in wanted}, self._model)
        outputs = encoder(**inputs, return_dict=True)
        # The encoder's inner states are many times larger, and nothing reads them.
        kept = {name: value for name, value in outputs.items() if name not in ("hidden_states", "last_hidden_state")}
        return [Encoded(type(outputs)(**kept))]

    def new_state(self) -> ModelState:
        if not self._separable:
            return super().new_state()
        return KvState(self._spares.pop() if self._spares else KvCache(self._model, self._static), self._spares)

    def unbroken(self, prompt: Prompt) -> Sequence[range]:
        return list(self._spans(prompt).values()) if self._separable else super().unbroken(prompt)

    def _prefill(self, chunk: Chunk[Any, Encoded], stop: int) -> torch.Tensor:
        if not self._separable:
            return super()._prefill(chunk, stop)
        state, prompt, start = chunk.state, chunk.prompt, chunk.state.length
        if state.prompt is not prompt:
            state.kv.rewind(start, len(prompt), chunk.sampler.sampling.limit if chunk.sampler else 0)
            state.prompt, state.continuation = prompt, Continuation(self._model, self._text_inputs(prompt))
            state.continuation.state["cache"] = state.kv.cache
        continuation = state.continuation
        for slot, span in self._spans(prompt).items():
            if start < span.stop <= stop:
                logits = continuation.prefill_part(start, span.stop, chunk.features[slot].outputs)
                start = span.stop
        if start < stop:
            logits = continuation.prefill_part(start, stop)
        state.advance = continuation.step
        if self._static and stop == len(prompt):
            state.advance = state.kv.static_step(continuation.state["position_ids"][..., -1:], stop)
        return logits
