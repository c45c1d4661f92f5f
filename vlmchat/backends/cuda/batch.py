"""A step's inputs on the device: `Rows` for decoding and sampling, and `Spans` for prefill.

The KV cache is paged. A layer's is `[pages, 2, key heads, PAGE, head size]` (keys, then values), and a token's slot is
its page times `PAGE` plus its offset there. RoPE tables are `[tokens, 2, frequencies]` (cosines, then sines).
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

PAGE = 64
"""Tokens in a page. The attention kernels' blocks divide it, so that none straddles two pages."""
FEW = 64
"""The largest top-k that is drawn without sorting the vocabulary."""
_INTEGERS = ("token", "position", "slot", "prompt_length", "top_k", "old_state", "new_state")
_FLOATS = ("temperature", "top_p", "uniform", "repetition_penalty", "presence_penalty", "frequency_penalty")
_HEADER = 16


class RowFormat:
    """The record that describes one decoded token, so that a whole step reaches the device in one copy."""

    def __init__(self, frequencies: tuple[int, int], pages: int) -> None:
        """`frequencies` are those of the global RoPE and of the sliding one."""
        self.frequencies = frequencies
        self.rotary = slice(_HEADER, _HEADER + 2 * sum(frequencies))
        self.width = -(-(self.rotary.stop + pages) // 16) * 16
        """In int32. A multiple of 16, since Triton compiles a kernel again for a stride that is not."""
        header = [*((name, np.int32) for name in _INTEGERS), *((name, np.float32) for name in _FLOATS)]
        self.dtype: np.dtype[Any] = np.dtype(
            {
                "names": ["header", "rotary", "pages"],
                "formats": [header, (np.float32, (2 * sum(frequencies),)), (np.int32, (pages,))],
                "offsets": [0, 4 * self.rotary.start, 4 * self.rotary.stop],
                "itemsize": 4 * self.width,
            }
        )

    def tables(self, rotary: Tensor) -> tuple[Tensor, Tensor]:
        """The global and the sliding RoPE table, from rows that hold them side by side."""
        full, sliding = rotary.split([2 * count for count in self.frequencies], 1)
        return full.unflatten(1, (2, -1)), sliding.unflatten(1, (2, -1))

    def rows(self, records: Tensor, span: int) -> "Rows":
        """Views of `records`, which is `[rows, width]` int32."""
        floats = records.view(torch.float32)
        _, positions, slots, prompt_lengths, top_k = records[:, :5].unbind(1)
        draw, penalties = floats[:, len(_INTEGERS) :][:, : len(_FLOATS)].chunk(2, 1)
        rotary, pages = self.tables(floats[:, self.rotary]), records[:, self.rotary.stop :]
        states = records[:, 5:7]
        return Rows(records, positions, slots, states, rotary, pages, span, prompt_lengths, top_k, draw, penalties)


@dataclass(frozen=True, eq=False)
class Rows:
    """Tokens that are decoded together: one for each sequence, and any drafts. All the tensors have one stride."""

    records: Tensor
    """Their first column is the token. There, `-1 - n` stands for the one that row n of the step before drew."""
    positions: Tensor
    slots: Tensor
    states: Tensor
    """Each row's recurrent state before the step, and where the one after it goes."""
    rotary: tuple[Tensor, Tensor]
    pages: Tensor
    """Each row's page table."""
    span: int
    """No row has more pages than this. Plain PyTorch reads so many, filled or not."""
    prompt_lengths: Tensor
    top_k: Tensor
    draw: Tensor
    """Temperature, top-p and the uniform number."""
    penalties: Tensor
    """Repetition, presence and frequency."""


@dataclass(frozen=True, eq=False)
class Spans:
    """Runs of tokens that are prefilled together, one after the other. Each is the end of its sequence."""

    extents: list[tuple[int, int, int]]
    """Each run's first row, its number of tokens, and the length of its sequence."""
    device_extents: Tensor
    positions: Tensor
    slots: Tensor
    states: Tensor
    """As in `Rows`, for each run."""
    rotary: tuple[Tensor, Tensor]
    pages: Tensor
    """Each run's page table."""
    attend_until: Tensor
    """The last cache position that each token sees in a bidirectional layer."""
