"""The inputs of a prefill: chunks of several sequences, one after the other."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vlmchat.backends.cuda.batch import PAGE, RowFormat, Spans
from vlmchat.backends.cuda.device import upload
from vlmchat.backends.cuda.kv_cache import PagedState, rope_rows
from vlmchat.backends.runner import Chunk

CudaChunk = Chunk[PagedState, Tensor]


def spans_of(chunks: Sequence[CudaChunk], row_format: RowFormat, device: torch.device) -> Spans:
    """For chunks whose tokens have pages, and are not yet counted in their states' lengths."""
    extents, own, slots, rotary, first = [], [], [], [], 0
    attend_until: list[NDArray[Any]] = []
    for chunk in chunks:
        start, stop = chunk.state.length, chunk.state.length + len(chunk.tokens)
        positions = np.arange(start, stop, dtype=np.int32)
        extents.append((first, stop - start, stop))
        own.append(positions)
        slots.append(chunk.state.table[positions // PAGE] * PAGE + positions % PAGE)
        rotary.append(rope_rows(chunk.prompt, start, stop, row_format.frequencies))
        attend_until += [chunk.prompt.attend_until(start, stop), positions[max(len(chunk.prompt) - start, 0) :]]
        first += stop - start
    return Spans(
        extents,
        upload(np.array(extents, np.int32), device),
        upload(np.concatenate(own), device),
        upload(np.concatenate(slots), device),
        upload(np.array([chunk.state.recurrent_states() for chunk in chunks], np.int32), device),
        row_format.tables(upload(np.concatenate(rotary), device)),
        upload(np.stack([chunk.state.table for chunk in chunks]), device),
        upload(np.concatenate(attend_until, dtype=np.int32), device),
    )


def tokens_of(chunks: Sequence[CudaChunk], device: torch.device) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
    """The ids, with the pictures' own placeholders; and the indices of those, with their features."""
    ids, first = np.concatenate([chunk.tokens for chunk in chunks], dtype=np.int32), 0
    indices, features = [], []
    for chunk in chunks:
        start = chunk.state.length
        for slot in chunk.prompt.slots:
            low, high = np.searchsorted(slot.indices, (start, start + len(chunk.tokens)))
            if low < high:
                indices.append(slot.indices[low:high] - start + first)
                ids[indices[-1]] = chunk.prompt.ids[slot.indices[low:high]].clip(min=0)
                features.append(chunk.features[slot][:, low:high])
        first += len(chunk.tokens)
    return upload(ids, device), (upload(np.concatenate(indices), device), torch.cat(features, 1)) if indices else None
