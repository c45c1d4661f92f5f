"""The matrices of an engine's `vision` and `decoder`: a `.data` file, which is mapped, and its `.json` index.

Embeddings, norms and biases are read from the checkpoint, as a step needs little of them.
"""

import ctypes
import json
import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np

from vlmchat import machine
from vlmchat.backends.cpu import matrix
from vlmchat.backends.cpu.matrix import LANES, Format, Matrix, Panels
from vlmchat.families.checkpoint import Checkpoint
from vlmchat.families.spec import Block, DecoderSpec, DeltaNet, Experts, Linear, VisionSpec
from vlmchat.request import Weights

_ALIGNMENT_BYTES = 4096
_PIECE_WEIGHTS = 2**19
"""A matrix is converted in pieces that stay in the CPU's cache."""
_WIDE_ENCODER = 2048
"""A narrower vision encoder stays at 8 bits: it takes little memory, and is faster so."""


@dataclass(frozen=True)
class _Layer:
    linear: Linear
    format: Format | None
    """What floats are rounded to. `None` keeps them."""
    count: int = 1


def _block_layers(block: Block, format: Format | None) -> Iterator[_Layer]:
    mixer, ffn = block.mixer, block.ffn
    delicate: list[Linear | None] = [mixer.ba] if isinstance(mixer, DeltaNet) else []
    counts = {}
    if isinstance(ffn, Experts):
        delicate += ffn.router, ffn.shared_gate
        counts = dict.fromkeys((ffn.up, ffn.down), ffn.count)
    return (_Layer(linear, None if linear in delicate else format, counts.get(linear, 1)) for linear in block.linears)


def vision_layers(spec: VisionSpec, weights: Weights) -> list[list[_Layer]]:
    """Those of each block, and then the rest."""
    wide = weights == "4bit" and spec.width >= _WIDE_ENCODER
    usual = None if weights == "full" else Format.Q4_0 if wide else Format.Q8_ROTATED
    steps = [*spec.projector, *(step for _, steps in spec.taps for step in steps)]
    rest = [_Layer(spec.patch_embedding, None), *(_Layer(step, usual) for step in steps if isinstance(step, Linear))]
    return [*(list(_block_layers(block, usual)) for block in spec.blocks), rest]


def decoder_layers(spec: DecoderSpec, weights: Weights) -> list[list[_Layer]]:
    """Those of each block, and then the rest."""
    usual, head = {"8bit": (Format.Q8_0, Format.Q8_0), "4bit": (Format.Q4_0, Format.Q5_0)}.get(weights, (None, None))
    rest = [
        _Layer(spec.head, head),
        *([_Layer(spec.per_layer.projection, usual and Format.Q8_0)] if spec.per_layer else []),
    ]
    return [*(list(_block_layers(block, usual)) for block in spec.blocks), rest]


class _Source:
    """One module's weight, and the format that it gets."""

    def __init__(self, library: ctypes.CDLL, checkpoint: Checkpoint, module: str, layer: _Layer) -> None:
        self._library, self._tensor, self._name = library, checkpoint[f"{module}.weight"], f"{module}.weight"
        self._checkpoint = checkpoint
        self.outputs, self.inputs = self._tensor.shape[0] // layer.count, prod(self._tensor.shape[1:])
        sample = None if layer.format == Format.Q8_ROTATED else checkpoint.quantized(self._name, slice(LANES))
        own = sample and matrix.format_for(sample)
        # Weights that are quantized already are not rounded again, unless 4 bits are asked of 8.
        self._kept = bool(own and layer.format and (own.bits < 8 or layer.format.bits == 8))
        if own and self._kept:
            self.format = own
        elif layer.format:
            self.format = Format.Q8_0 if sample and sample.bits < 8 else layer.format
        else:
            stored = self._tensor.read(slice(1))
            self.format = matrix.FLOAT_FORMATS.get(
                stored.dtype.name if isinstance(stored, np.ndarray) else "", Format.F32
            )

    def pack(self, rows: slice) -> Panels:
        if self._kept and (quantized := self._checkpoint.quantized(self._name, rows)):
            return matrix.pack_quantized(quantized, self.format)
        if self.format.quantized:
            return matrix.quantize(self._library, self._tensor.floats(rows), self.format)
        stored = self._tensor.floats(rows) if self.format == Format.F32 else self._tensor.read(rows)
        assert isinstance(stored, np.ndarray)
        return matrix.pack_floats(stored.reshape(len(stored), -1))


def _joined(sources: Sequence[_Source]) -> list[list[_Source]]:
    """Neighbours of one format become one matrix, where they meet at the edge of a panel."""
    runs = [[sources[0]]]
    for source in sources[1:]:
        if source.format == runs[-1][-1].format and runs[-1][-1].outputs % LANES == 0:
            runs[-1].append(source)
        else:
            runs.append([source])
    return runs


def _pieces(run: Sequence[_Source], count: int) -> Iterator[tuple[_Source, slice, int]]:
    """Rows of a source, and the panel at which they go."""
    panel, most = 0, max(_PIECE_WEIGHTS // run[0].inputs // LANES, 1) * LANES
    for expert in range(count):
        for source in run:
            for first in range(0, source.outputs, most):
                rows, start = min(most, source.outputs - first), expert * source.outputs + first
                yield source, slice(start, start + rows), panel
                panel += -(-rows // LANES)


def _write_matrix(file: int, start: int, run: Sequence[_Source], count: int, pool: ThreadPoolExecutor) -> list[int]:
    """Gives its entry of the index."""
    format, inputs, outputs = run[0].format, run[0].inputs, sum(source.outputs for source in run)
    offsets = matrix.offsets(format, outputs, inputs, count)

    def write(piece: tuple[_Source, slice, int]) -> None:
        source, rows, panel = piece
        for array, offset, size in zip(source.pack(rows), offsets, format.panel_bytes(inputs), strict=False):
            data, at = array.reshape(-1).view(np.uint8).data, start + offset + panel * size
            while data:  # a write may be short
                written = os.pwrite(file, data, at)
                data, at = data[written:], at + written

    list(pool.map(write, _pieces(run, count)))
    return [format, outputs, inputs, count, start, start + offsets[-1]]


def write(
    library: ctypes.CDLL,
    checkpoint: Checkpoint,
    groups: Sequence[Sequence[_Layer]],
    path: Path,
    done: Callable[[], None],
) -> None:
    """`path` has no suffix. `done` is called after each group of layers."""
    index, end = [], 0
    with path.with_suffix(".data").open("wb") as data, ThreadPoolExecutor(machine.cores()) as pool:
        for layers in groups:
            for layer in layers:
                entries, sources = [], [_Source(library, checkpoint, module, layer) for module in layer.linear.modules]
                for run in [[each] for each in sources] if checkpoint.clamps(layer.linear) else _joined(sources):
                    entries.append(_write_matrix(data.fileno(), end + -end % _ALIGNMENT_BYTES, run, layer.count, pool))
                    end = entries[-1][-1]
                index.append({"modules": layer.linear.modules, "matrices": entries})
            done()
    path.with_suffix(".json").write_text(json.dumps(index))


def read(path: Path) -> dict[tuple[str, ...], list[Matrix]]:
    """By the modules of each linear layer."""
    with path.with_suffix(".data").open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with suppress(AttributeError, OSError):  # only Linux has huge pages for files, and not everywhere
        mapped.madvise(mmap.MADV_HUGEPAGE)
    data = np.frombuffer(mapped, np.uint8)
    return {
        tuple(layer["modules"]): [
            Matrix(Format(format), outputs, inputs, data[start:end], count)
            for format, outputs, inputs, count, start, end in layer["matrices"]
        ]
        for layer in json.loads(path.with_suffix(".json").read_text())
    }
