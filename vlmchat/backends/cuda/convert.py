"""A checkpoint's matrix as a quantized `Matrix` on the host. It passes through the card a few rows at a time."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import gcd

import numpy as np
import torch
from torch import Tensor

from vlmchat import machine
from vlmchat.backends.cuda import quantize
from vlmchat.backends.cuda.loader import joined
from vlmchat.backends.cuda.matrix import Matrix, pack_blocked
from vlmchat.families.checkpoint import Checkpoint
from vlmchat.families.quantization import Quantized
from vlmchat.families.spec import Linear

_WEIGHTS_AT_ONCE = 1 << 22
_MOST_THREADS = 8


@dataclass(frozen=True)
class _Format:
    """One that holds all of some quantized tensors exactly."""

    bits: int
    group: int
    zero: int
    levelled: bool

    @classmethod
    def of(cls, samples: Sequence[Quantized]) -> "_Format | None":
        alike = len({(sample.group, sample.zero) for sample in samples}) == 1
        bits, group = max(4, *(each.bits for each in samples)), gcd(2**30, *(each.group for each in samples))
        levelled = alike and bits <= 6 and all(sample.superblocks for sample in samples)
        if group < 16:
            return None
        # Four words have one scale, and hold 16 weights only at 8 bits.
        bits = bits if bits <= 6 and (group > 16 or levelled) else 8
        return cls(bits, group, samples[0].zero or 0 if alike else 0, levelled)

    def pack(self, rows: Quantized, device: torch.device) -> Matrix:
        values, high = pack_blocked(torch.from_numpy(np.require(rows.q, requirements=["C", "W"])).to(device), self.bits)
        levels, stored = None, 1 if self.zero else 2
        if self.levelled and (own := rows.superblocks):
            scales = np.stack([own.scale, -own.min], 2)
            levels = torch.tensor(np.stack([own.scale_q, own.min_q][:stored], 2)).unflatten(1, (-1, 32 // self.group))
        else:
            scales = np.stack([rows.scale, rows.min][:stored], 2).repeat(rows.group // self.group, 1)
        return Matrix(values, rows.q.shape[1], None, self.bits, torch.tensor(scales), high, levels, True, self.zero)


def _narrowed(scales: Tensor) -> Tensor:
    return scales.half() if scales.dtype == torch.float32 and torch.equal(scales.half().float(), scales) else scales


@contextmanager
def _alone_on_each_thread() -> Iterator[None]:
    """PyTorch would give each of a pool's threads a team of its own, and the teams would spin on each other's cores."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def quantized(checkpoint: Checkpoint, linear: Linear, gated: bool, bits: int, device: torch.device) -> Matrix:
    """Without its bias. At 8 bits, weights that come quantized are not rounded again."""
    names = [f"{module}.weight" for module in linear.modules]
    samples = [sample for name in names if (sample := checkpoint.quantized(name, slice(1)))]
    kept = _Format.of(samples) if bits == 8 and len(samples) == len(names) else None

    def piece(name: str, rows: slice) -> Matrix:
        if kept and (stored := checkpoint.quantized(name, rows)):
            return kept.pack(stored, device).changed(Tensor.cpu)
        floats = torch.tensor(checkpoint.rows(name, rows), device=device)
        return quantize.round_to_nearest(Matrix(floats, floats.shape[1]), bits).changed(Tensor.cpu)

    count = max(_WEIGHTS_AT_ONCE // checkpoint.shape(names[0])[1], 1)
    ends = [(name, checkpoint.shape(name)[0]) for name in names]
    work = [(name, slice(start, min(start + count, end))) for name, end in ends for start in range(0, end, count)]
    with _alone_on_each_thread(), ThreadPoolExecutor(min(machine.cores(), _MOST_THREADS)) as pool:
        pieces = list(pool.map(piece, *zip(*work, strict=True)))
    whole = {name: joined([each.tensors[name] for each in pieces], gated) for name in pieces[0].tensors}
    return replace(pieces[0], **whole | {"scales": _narrowed(whole["scales"])})
