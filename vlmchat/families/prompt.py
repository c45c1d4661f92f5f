"""A conversation as a back end receives it: token ids, the pictures that fill some of them, and positions."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from vlmchat.families.spec import Floats, Ints
from vlmchat.request import Picture


@dataclass(frozen=True)
class Layout:
    """How one picture is resized and cut. It follows from the picture's size alone."""

    width: int
    height: int
    """After resizing."""
    tiles: int
    """Runs of the vision encoder, an overview tile included."""
    tokens: int
    """Rows of features, which is the number of placeholder tokens."""
    columns: int = 1
    rows: int = 1
    published: bool = False
    """Resized by exactly the steps of the model's own processor, as `--detail high` promises."""
    shrink: float = 1.0
    """For a model with no family file: the share of each side that its own processor then leaves of a document."""

    @property
    def seen(self) -> tuple[int, int]:
        """The width and height that reach the encoder."""
        return round(self.width * self.shrink), round(self.height * self.shrink)


@dataclass(frozen=True, eq=False)
class Slot:
    """One picture's tokens in a prompt."""

    picture: Picture
    layout: Layout
    indices: Ints
    """Where in the prompt each row of its features goes. Ascending, but not always consecutive."""

    @property
    def key(self) -> tuple[str, Layout]:
        """Equal keys mean equal features."""
        return self.picture.sha256, self.layout


@dataclass(frozen=True)
class Rotary:
    """Rotary position embedding (RoPE). It pairs element i of a head with i + len(frequencies)."""

    frequencies: tuple[float, ...]
    axes: tuple[int, ...] | None = None
    """For multimodal positions: the axis (time, height, width) that each frequency follows."""
    scale: float = 1.0
    beyond: "tuple[int, Rotary] | None" = None
    """For long RoPE: the trained length, and what applies to every token once the sequence is longer."""


@dataclass(frozen=True, eq=False)
class Prompt:
    ids: Ints
    slots: tuple[Slot, ...] = ()
    """Each one's rows come before the next one's."""
    rotary: Rotary | None = None
    positions: Ints | None = None
    """`[axes, tokens]`, where they are not simply 0, 1, 2..."""
    sliding_rotary: Rotary | None = None
    """For blocks with a sliding window, where theirs differs."""
    bidirectional: tuple[range, ...] = ()
    """Runs of cache positions whose tokens all see each other. Each lies in one picture, and takes one pass."""

    def __len__(self) -> int:
        return len(self.ids)

    def at_length(self, tokens: int) -> "Prompt":
        """The prompt for a step that brings the sequence to `tokens`. If it is another, no cached key holds."""
        if self.rotary and self.rotary.beyond and tokens > self.rotary.beyond[0]:
            return replace(self, rotary=self.rotary.beyond[1])
        return self

    @cached_property
    def keys(self) -> Ints:
        """The ids, with a negative hash of the picture for each placeholder: what a KV cache compares."""
        keys = self.ids.copy()
        for slot in self.slots:
            keys[slot.indices] = -1 - int.from_bytes(hashlib.sha256(repr(slot.key).encode()).digest()[:7])
        return keys

    def attend_until(self, start: int, stop: int) -> Ints:
        """The last cache position that each of these tokens sees: its own, or the last of its bidirectional run."""
        attend_until = np.arange(max(len(self), stop))
        for run in self.bidirectional:
            attend_until[run] = run[-1]
        return attend_until[start:stop]

    def rotary_tables(self, start: int, stop: int, *, sliding: bool = False) -> tuple[Floats, Floats]:
        """Cosines and sines `[stop - start, frequencies]` for these tokens of the prompt and the answer after it.

        A back end indexes them by cache position, and so needs to know no position scheme.
        """
        rotary = self.sliding_rotary if sliding and self.sliding_rotary else self.rotary
        assert rotary is not None
        known = np.arange(len(self))[None] if self.positions is None else self.positions
        answer = known.max() + 1 + np.arange(max(stop - len(self), 0))
        positions = np.concatenate([known, np.tile(answer, (len(known), 1))], axis=1)[:, start:stop]
        followed = positions[list(rotary.axes)] if rotary.axes else positions[:1]
        angles = followed.T.astype(np.float32) * np.array(rotary.frequencies, np.float32)
        scale = np.float32(rotary.scale)
        return np.cos(angles) * scale, np.sin(angles) * scale
