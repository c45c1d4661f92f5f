"""Runs the decoder graph over a KV cache that numpy owns and the runtime writes in place."""

import mmap
from collections.abc import Sequence
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from vlmchat.backends.onnx.session import Session, open_session
from vlmchat.families.prompt import Prompt
from vlmchat.families.spec import DecoderSpec, Floats

Cache = list[NDArray[Any]]
"""The keys and then the values of each block, as `[sequences, kv_heads, capacity, head_dim]`."""

_SHOWN, _HIDDEN = np.float32(0), np.float32(-1e30)


def windows(spec: DecoderSpec) -> list[int]:
    """Each kind of block has a rotary table and a mask of its own. 0 stands for those that see all earlier tokens."""
    return sorted({block.sliding_window or 0 for block in spec.blocks})


def rotary_tables(spec: DecoderSpec, prompt: Prompt, start: int, stop: int) -> Floats:
    """Cosines and sines `[2, kinds of block, stop - start, frequencies]`."""
    return np.stack([prompt.rotary_tables(start, stop, sliding=window > 0) for window in windows(spec)], axis=1)


def _untouched(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Zeros that take memory only where they are written. numpy's own would come in huge pages, and so all at once."""
    return np.frombuffer(mmap.mmap(-1, prod(shape) * np.dtype(dtype).itemsize, access=mmap.ACCESS_COPY), dtype).reshape(
        shape
    )


class Decoder:
    def __init__(self, spec: DecoderSpec, engine: Path, threads: int) -> None:
        self._spec = spec
        self._session = open_session(engine / "decoder.onnx", threads)

    def new_cache(self, sequences: int, capacity: int) -> Cache:
        shape = sequences, self._spec.kv_heads, capacity, self._spec.head_dim
        pasts = [graph_input for graph_input in self._session.get_inputs() if graph_input.name.startswith("past")]
        return [_untouched(shape, np.int8 if past.type == "tensor(int8)" else np.float32) for past in pasts]

    def bind(self, cache: Cache, sequences: slice = slice(None)) -> "Bound":
        return Bound(self._session, [half[sequences] for half in cache], self._spec)


class Bound:
    """The graph with one cache bound as both its past and its present."""

    def __init__(self, session: Session, cache: Cache, spec: DecoderSpec) -> None:
        self._capacity = cache[0].shape[2]
        self._cache = cache  # the binding holds only addresses
        self._session, self._binding = session, session.io_binding()
        self._spec, self._windows = spec, windows(spec)
        self._table: Floats | None = None
        if spec.mutual:
            self._mask([np.zeros((1, 1), np.float32)] * len(self._windows))
        for index, half in enumerate(cache):
            assert half.flags.c_contiguous
            self._binding.bind_cpu_input(f"past{index}", half)
            self._output(f"present{index}", half)

    def _output(self, name: str, array: NDArray[Any]) -> None:
        self._binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)

    def _mask(self, masks: list[Floats]) -> None:
        """What each token of a prompt may see, for each kind of block. A step reads none of them."""
        for window, mask in zip(self._windows, masks, strict=True):
            self._binding.bind_cpu_input(f"mask{window}", mask[None, None])

    def read(self, x: Floats, prompt: Prompt, start: int) -> Floats:
        """Append the prompt's tokens from `start` on, and give the last one's logits."""
        stop = start + x.shape[2]
        if self._spec.mutual:
            seen, places = np.arange(stop), np.arange(start, stop)[:, None]
            reached = seen <= prompt.horizons(start, stop)[:, None]
            self._mask([np.where(reached & (seen > places - (w or stop)), _SHOWN, _HIDDEN) for w in self._windows])
        logits: Floats = self._run(x, rotary_tables(self._spec, prompt, start, stop), [start], answering=False)[0, 0]
        return logits

    def step(self, x: Floats, rotary: Floats, starts: Sequence[int]) -> Floats:
        """Append tokens after `starts` cached ones, and give their logits `[sequences, tokens, vocabulary]`.

        `x` is `[1 + taps, sequences, tokens, hidden]`, and `rotary` holds `rotary_tables` for all those tokens.
        """
        return self._run(x, rotary, starts, answering=True)

    def _run(self, x: Floats, rotary: Floats, starts: Sequence[int], *, answering: bool) -> Floats:
        _, sequences, tokens, _ = x.shape
        logits = np.empty((sequences, tokens if answering else 1, self._spec.vocabulary), np.float32)
        self._output("logits", logits)
        assert max(starts) + tokens <= self._capacity
        rows = np.arange(len(self._windows) * sequences * tokens).reshape(-1, sequences, tokens)
        if self._table is None:  # only its first rows are read, but the operator wants one for each cached token
            self._table = np.zeros((2, len(rows) * max(self._capacity, sequences), rotary.shape[-1]), np.float32)
            self._binding.bind_cpu_input("cos", self._table[0])
            self._binding.bind_cpu_input("sin", self._table[1])
        self._table[:, : rows.size] = rotary.reshape(2, rows.size, -1)
        feeds = {
            **{f"x{index}": np.ascontiguousarray(part) for index, part in enumerate(x)},
            **{f"table_rows{window}": part for window, part in zip(self._windows, rows, strict=True)},
            "last_places": np.array(starts, np.int32) + (tokens - 1),
            "start": np.array(starts[:1], np.int64),
            "answering": np.array([answering]),
            "first_scored": np.array([-logits.shape[1]], np.int64),
            "longest": np.array([max(starts) + tokens], np.int32),
        }
        for name, value in feeds.items():
            self._binding.bind_cpu_input(name, value)
        self._session.run_with_iobinding(self._binding)
        return logits
