"""A list of ops over fixed buffers, which runs as one call into C. Every shape is checked here, as C checks none."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from vlmchat.backends.cpu import abi
from vlmchat.backends.cpu.library import Pool
from vlmchat.backends.cpu.matrix import GROUP, LANES, ROTATION, Format, Matrix
from vlmchat.families.spec import Floats, Ints

_ALL, _SCORED, _ROUTED = range(3)
_CACHE_LINE = 64
_WIDEST_QUANTIZED = 2**16
"""Such a row passes through a thread's stack."""


def zeros(*shape: int, dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """They start at a cache line, and take memory only once they are written."""
    size = prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + _CACHE_LINE, np.uint8)
    return raw[-raw.ctypes.data % _CACHE_LINE :][:size].view(dtype).reshape(shape)


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise ValueError(problem)


def _whole(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Normalizer(NamedTuple):
    kind: Literal["rms", "layer"] | None
    span: int
    eps: float
    weight: Floats | None = None
    bias: Floats | None = None


class KvLayer(NamedTuple):
    """One layer's share of each page of the KV cache."""

    offset: int
    format: Format
    heads: int
    head_dim: int


@dataclass(frozen=True, eq=False)
class Blocks:
    """Rows that are quantized for the weights of one format."""

    data: NDArray[np.uint8]
    format: Format
    width: int


class Routing(NamedTuple):
    rows: int
    places: NDArray[np.int32]
    shares: Floats


class Span(NamedTuple):
    """One sequence's rows of a step."""

    start: int
    attend_until: Ints
    """One for each row."""
    scored: int
    pages: Sequence[NDArray[np.uint8]] = ()
    recurrent: Floats | None = None


class Program:
    """Ops are added in order. They run over all rows until `select`, and then over the scored ones."""

    def __init__(self, pool: Pool, rows: int, context_tokens: int) -> None:
        self.rows, self._pool, self._pages = rows, pool, -(-context_tokens // abi.PAGE_TOKENS)
        self.page_bytes = self.recurrent_size = 0
        """What the ops so far need of each sequence."""
        self._ops: list[Any] = []
        self._compiled = (abi.Op * 0)()
        self._held: list[object] = []  # C has only their addresses
        self._buffers: dict[tuple[object, ...], NDArray[Any]] = {}
        self._batches = (abi.Batch * 3)()
        self._batch, self._batch_rows, self._experts = _ALL, rows, 1

    def buffer(self, name: str, width: int, dtype: DTypeLike = np.float32) -> NDArray[Any]:
        """Rows for the present batch. All layers that ask for the same name and width share them."""
        return self._array(name, self._batch_rows, width, dtype=dtype)

    def _array(self, name: str, *shape: int, dtype: DTypeLike = np.float32) -> NDArray[Any]:
        if (name, shape) not in self._buffers:
            self._buffers[name, shape] = zeros(*shape, dtype=dtype)
        return self._buffers[name, shape]

    def _view(self, array: Floats | None, width: int, rows: int | None = None) -> Any:
        if array is None:
            return abi.View()
        wanted = rows or self._batch_rows, width
        fits = array.shape == wanted and array.dtype == np.float32 and (array.strides[1] == 4 or width == 1)
        _require(fits, f"an op needs float32 rows of {wanted}, not {array.dtype} {array.shape}")
        self._held.append(array)
        return abi.View(array.ctypes.data, array.strides[0] // 4)

    def _vector(self, array: Floats | None, *shape: int) -> int | None:
        if array is None:
            return None
        _require(array.shape == shape, f"an op needs a weight of {shape}, not {array.shape}")
        self._held.append(array := np.ascontiguousarray(array, np.float32))
        return array.ctypes.data

    def _add(self, arguments: Any) -> None:
        run = ctypes.cast(getattr(self._pool.library, f"op_{type(arguments).__name__.lower()}"), ctypes.c_void_p)
        self._held.append(arguments)
        self._ops.append(abi.Op(run, ctypes.addressof(arguments), self._batch))

    def rowwise(
        self,
        y: Floats,
        x: Floats | None,
        norm: Normalizer | None = None,
        *,
        gate: Floats | None = None,
        activation: str = "sigmoid",
        plus: Floats | None = None,
        scale: float = 1.0,
        clip: Sequence[float] | None = None,
        quantize: Format = Format.F32,
    ) -> Blocks | None:
        """`y = (clip(norm(x) * activation(gate)) + plus) * scale`. For a quantized format, blocks take the place of y.

        A gate may be one column wide. Among routed rows, an x with the rows of the step is gathered.
        """
        width, gather = y.shape[1], self._batch == _ROUTED and x is not None and len(x) == self.rows
        scalar_gate = gate is not None and gate.shape[1] == 1
        op = abi.Rowwise(width=width, span=width, scale=scale, gather=gather, scalar_gate=scalar_gate)
        op.x, op.y, op.plus = self._view(x, width, gather * self.rows), self._view(y, width), self._view(plus, width)
        op.gate, op.activation = self._view(gate, 1 if scalar_gate else width), abi.ACTIVATIONS[activation]
        if norm:
            _require(x is not None and width % norm.span == 0, f"a norm over {norm.span} does not fit {width}")
            op.norm, op.span, op.eps = abi.NORMS[norm.kind], norm.span, norm.eps
            op.weight, op.bias = self._vector(norm.weight, norm.span), self._vector(norm.bias, norm.span)
        if clip:
            op.clip, (op.least, op.most) = True, clip
        blocks = None
        if quantize.quantized:
            _require(width <= _WIDEST_QUANTIZED, f"a row of {width} is wider than {_WIDEST_QUANTIZED}")
            shape = [_whole(self._batch_rows, abi.MOST_TILE_ROWS), -(-width // GROUP), abi.BLOCK_BYTES]
            if quantize == Format.Q8_ROTATED:
                _require(self._batch != _ROUTED, "experts cannot be rotated")
                shape = [self._batch_rows + abi.MOST_ROTATED_ROWS, abi.ROW_HEADER_BYTES + _whole(width, ROTATION)]
            blocks = Blocks(self._array("blocks", *shape, dtype=np.uint8), quantize, width)
            op.blocks, op.format = blocks.data.ctypes.data, quantize.kernel
        self._add(op)
        return blocks

    def linear(
        self, y: Floats, x: Floats | Blocks, matrix: Matrix, bias: Floats | None = None, *, accumulate: bool = False
    ) -> None:
        _require(matrix.count == self._experts, f"{matrix.count} matrices cannot serve {self._experts} experts")
        self._held.append(matrix)
        parts = (matrix.data.ctypes.data + start if end > start else None for start, end in pairwise(matrix.offsets))
        op = abi.Linear(abi.Matrix(*parts, matrix.format.kernel, matrix.outputs, matrix.inputs), accumulate=accumulate)
        op.y, op.bias, op.routed = self._view(y, matrix.outputs), self._vector(bias, matrix.outputs), self._experts > 1
        if isinstance(x, Blocks):
            fits = (x.format, x.width) == (matrix.format, matrix.inputs) and len(x.data) >= self._batch_rows
            _require(fits, f"{x.width} activations do not fit a matrix with {matrix.inputs} inputs")
            op.blocks = x.data.ctypes.data
        else:
            _require(not matrix.format.quantized, "a quantized matrix needs quantized activations")
            op.x = self._view(x, matrix.inputs)
        self._add(op)

    def select(self, *buffers: Floats) -> None:
        """Go on with the scored rows alone, which move to the front of these buffers."""
        _require(self._batch == _ALL, "the scored rows are selected once")
        self._batch = _SCORED
        for buffer in buffers:
            self._add(abi.Select(self._view(buffer, buffer.shape[1]), buffer.shape[1]))

    def rope(self, x: Floats, table: Floats, head_dim: int) -> None:
        heads, frequencies = x.shape[1] // head_dim, table.shape[1] // 2
        _require(2 * frequencies <= head_dim, f"{frequencies} frequencies do not fit a head of {head_dim}")
        views = self._view(x, heads * head_dim), self._view(table, 2 * frequencies)
        self._add(abi.Rope(*views, heads, head_dim, frequencies))

    def append(self, k: Floats, v: Floats, head_dim: int, format: Format) -> KvLayer:
        """Write the keys and values to a new layer of the KV cache."""
        _require(self._batch == _ALL and format in (Format.F32, Format.F16), "no such KV cache")
        _require(head_dim <= abi.MAX_HEAD_DIM, f"a head of {head_dim} is wider than {abi.MAX_HEAD_DIM}")
        layer = KvLayer(self.page_bytes, format, k.shape[1] // head_dim, head_dim)
        self.page_bytes += layer.heads * abi.PAGE_TOKENS * (head_dim + _whole(head_dim, LANES)) * format.bits // 8
        self._add(abi.Append(abi.KvLayer(*layer), *(self._view(each, layer.heads * head_dim) for each in (k, v))))
        return layer

    def attend(
        self, y: Floats, q: Floats, layer: KvLayer, window: int | None = None, *, bidirectional: bool = False
    ) -> None:
        heads = q.shape[1] // layer.head_dim
        _require(self._batch != _ROUTED and heads % layer.heads == 0, f"{heads} heads cannot share {layer.heads}")
        partials = self._array("partials", abi.SPLIT_ROWS, heads, self._pages, _whole(layer.head_dim, LANES) + LANES)
        views = (self._view(each, heads * layer.head_dim) for each in (q, y))
        sizes = heads, window or 0, bidirectional, layer.head_dim**-0.5
        self._add(abi.Attend(abi.KvLayer(*layer), *views, partials.ctypes.data, *sizes))

    def attend_windows(self, y: Floats, qkv: Sequence[Floats], head_dim: int, windows: Ints, *, exact: bool) -> None:
        """Each row sees the rows of its window. `windows` lists them, with -1 for padding. Inexact means in 8 bits."""
        (count, size), heads, padded = windows.shape, y.shape[1] // head_dim, _whole(head_dim, ROTATION)
        _require(self._batch == _ALL and head_dim <= abi.MAX_HEAD_DIM, f"a head of {head_dim} is too wide")
        whole = np.array_equal(np.sort(windows[windows >= 0]), np.arange(self.rows))
        _require(whole and (windows >= 0).any(1).all(), "the windows must hold each row once")
        self._held.append(rows := np.ascontiguousarray(windows, np.int32))
        head_bytes = 3 * 4 * abi.MAX_HEAD_DIM + _whole(size, abi.KEY_BLOCK) * (abi.ROW_HEADER_BYTES + 2 * padded)
        rounded = None if exact else self._array(f"heads of {head_dim}", count, heads, head_bytes, dtype=np.uint8)
        views = (self._view(each, heads * head_dim) for each in (*qkv, y))
        addresses = rows.ctypes.data, None if rounded is None else rounded.ctypes.data
        self._add(abi.Windows(*views, *addresses, count, size, heads, head_dim, head_dim**-0.5))

    def _recurrent(self, size: int) -> int:
        _require(self._batch == _ALL, "a recurrent layer needs all rows")
        self.recurrent_size += _whole(size, LANES)
        return self.recurrent_size - _whole(size, LANES)

    def convolve(self, x: Floats, kernel: Floats) -> None:
        """In place, and followed by SiLU. The kernel is `[channels, taps]`."""
        width, taps = kernel.shape
        offset = self._recurrent(width * (taps - 1))
        self._add(abi.Convolve(self._view(x, width), self._vector(kernel.T, taps, width), offset, width, taps))

    def delta(self, y: Floats, qkv: Sequence[Floats], ba: Floats, decay: Floats, dt_bias: Floats, key_dim: int) -> None:
        """The gated delta rule, for q and k of unit length."""
        (q, k, v), heads = qkv, len(decay)
        key_heads, value_dim = q.shape[1] // key_dim, v.shape[1] // heads
        _require(heads % key_heads == 0, f"{heads} value heads cannot share {key_heads} key heads")
        op = abi.Delta(key_heads=key_heads, value_heads=heads, key_dim=key_dim, value_dim=value_dim)
        op.q, op.k = (self._view(each, key_heads * key_dim) for each in (q, k))
        op.v, op.y = (self._view(each, heads * value_dim) for each in (v, y))
        op.b, op.a = self._view(ba[:, :heads], heads), self._view(ba[:, heads:], heads)
        op.decay, op.dt_bias = self._vector(decay, heads), self._vector(dt_bias, heads)
        op.offset = self._recurrent(heads * key_dim * _whole(value_dim, 2 * LANES))
        self._add(op)

    @contextmanager
    def routed(self, scores: Floats, top_k: int, expert_scale: Floats | None = None) -> Iterator[Routing]:
        """Within it, ops run over a row for each choice of an expert, and a matrix is a stack of all experts'."""
        experts, outer, batch = scores.shape[1], self._batch, self._batches[_ROUTED]
        _require(outer != _ROUTED and 1 < experts <= abi.MAX_EXPERTS and top_k <= experts, "no such mixture of experts")
        rows = self.rows * top_k + experts * (abi.MOST_TILE_ROWS - 1)
        sources = self._array("sources", rows, dtype=np.int32)
        _require(batch.sources in (None, sources.ctypes.data), "all layers need as many experts")
        batch.sources = sources.ctypes.data
        batch.chunks = self._array("chunks", abi.MAX_EXPERTS, dtype=np.dtype(abi.Chunk)).ctypes.data
        routing = Routing(rows, self.buffer("places", top_k, np.int32), self.buffer("shares", top_k))
        arrays = self._vector(expert_scale, experts), ctypes.addressof(batch), *(a.ctypes.data for a in routing[1:])
        self._add(abi.Route(self._view(scores, experts), *arrays, experts, top_k))
        self._batch, self._batch_rows, self._experts = _ROUTED, rows, experts
        yield routing
        self._batch, self._batch_rows, self._experts = outer, self.rows, 1

    def combine(self, y: Floats, outputs: Floats, routing: Routing) -> None:
        width, (rows, places, shares) = y.shape[1], routing
        views = self._view(outputs, width, rows), self._view(y, width)
        self._add(abi.Combine(*views, places.ctypes.data, shares.ctypes.data, width, places.shape[1]))

    def _check(self, span: Span) -> None:
        count = len(span.attend_until)
        stop = span.start + count
        _require(span.start >= 0 and 0 <= span.scored <= count and count, "a span has no such rows")
        if self.page_bytes:
            _require(stop <= min(len(span.pages), self._pages) * abi.PAGE_TOKENS, "the KV cache is too short")
            _require(all(page.nbytes == self.page_bytes for page in span.pages), "a page has the wrong size")
            until = span.attend_until
            ordered = count == 1 or ((until >= np.arange(span.start, stop)).all() and (np.diff(until) >= 0).all())
            _require(ordered and until[-1] == stop - 1, "a row must see itself, and nothing beyond its span")
        if self.recurrent_size:
            _require(span.recurrent is not None and span.recurrent.nbytes == 4 * self.recurrent_size, "no such state")

    def run(self, spans: Sequence[Span]) -> None:
        """The buffers' first rows are those of the spans, one after the other."""
        chunks: tuple[list[Any], list[Any]] = [], []
        tables, sources, row = [], list[int](), 0
        for span in spans:
            self._check(span)
            count, state = len(span.attend_until), None if span.recurrent is None else span.recurrent.ctypes.data
            tables.append((ctypes.c_void_p * len(span.pages))(*(page.ctypes.data for page in span.pages)))
            memory = ctypes.addressof(tables[-1]), state
            chunks[_ALL].append(abi.Chunk(row, count, span.start, *memory))
            row += count
            if span.scored:
                chunks[_SCORED].append(abi.Chunk(len(sources), span.scored, span.start + count - span.scored, *memory))
                sources += range(row - span.scored, row)
        _require(row <= self.rows, f"{row} rows do not fit buffers of {self.rows}")
        until, picked = (
            np.concatenate([span.attend_until for span in spans], dtype=np.int32),
            np.array(sources, np.int32),
        )
        untils, arrays = (until, until[picked]), [(abi.Chunk * len(each))(*each) for each in chunks]
        for index, (array, each) in enumerate(zip(arrays, untils, strict=True)):
            self._batches[index] = abi.Batch(len(each), len(array), ctypes.addressof(array), each.ctypes.data)
        self._batches[_SCORED].sources, self._batches[_ROUTED].rows = picked.ctypes.data, 0
        if len(self._compiled) != len(self._ops):
            self._compiled = (abi.Op * len(self._ops))(*self._ops)
        self._pool.library.run_step(self._pool.address, self._compiled, len(self._ops), self._batches)
