"""The two ends of a mixture of experts: choosing a token's experts, and summing what they give."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlmchat.backends.cuda.kernels.overlap import let_next_start, wait


@triton.jit
def _route(shares, chosen, scores, scale, COUNT: tl.constexpr, TOP_K: tl.constexpr, OVERLAP: tl.constexpr):
    """A score has 16 bits, so one int32 holds it above its expert's index, in a form that sorts as the scores do."""
    let_next_start(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    expert, rank = tl.arange(0, triton.next_power_of_2(COUNT)), tl.arange(0, triton.next_power_of_2(TOP_K))
    wait(OVERLAP)
    bits = tl.load(scores + token * COUNT + expert, expert < COUNT, 0.0).to(tl.float32).to(tl.int32, bitcast=True)
    keys = tl.where(expert < COUNT, (bits ^ bits >> 31 & 0x7FFFF000) & -4096 | 4095 - expert, -(2**31))
    best = tl.zeros(rank.shape, tl.int32)
    for index in tl.static_range(TOP_K):
        top = tl.max(keys)
        best, keys = tl.where(rank == index, top, best), tl.where(keys == top, -(2**31), keys)
    own = ((best ^ best >> 31 & 0x7FFFF000) & -4096).to(tl.float32, bitcast=True)
    own = tl.where(rank < TOP_K, own, float("-inf"))
    own, found = tl.exp(own - tl.max(own)), 4095 - (best & 4095)
    own /= tl.sum(own)
    if scale is not None:
        own *= tl.load(scale + found, rank < TOP_K, 0.0).to(tl.float32)
    tl.store(shares + token * TOP_K + rank, own, rank < TOP_K)
    tl.store(chosen + token * TOP_K + rank, found, rank < TOP_K)


def route(scores: Tensor, top_k: int, scale: Tensor | None, overlap: bool) -> tuple[Tensor, Tensor]:
    tokens, count = scores.shape
    assert scores.is_contiguous() and scores.itemsize == 2 and count <= 4096
    shares, chosen = (scores.new_empty(tokens, top_k, dtype=dtype) for dtype in (torch.float32, torch.int64))
    _route[tokens,](shares, chosen, scores, scale, count, top_k, overlap, num_warps=1, launch_pdl=overlap)
    return shares, chosen


@triton.jit
def _add_mixture(y, outputs, shares, shared, gate, WIDTH: tl.constexpr, TOP_K: tl.constexpr, OVERLAP: tl.constexpr):
    let_next_start(OVERLAP)
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * 256 + tl.arange(0, 256)
    own, inside = token * WIDTH + column, column < WIDTH
    wait(OVERLAP)
    total = tl.load(y + own, inside).to(tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = token * TOP_K + rank
        total += tl.load(shares + pair) * tl.load(outputs + pair * WIDTH + column, inside).to(tl.float32)
    if shared is not None:
        share = 1.0 if gate is None else tl.sigmoid(tl.load(gate + token).to(tl.float32))
        total += share * tl.load(shared + own, inside).to(tl.float32)
    tl.store(y + own, total, inside)


def add_mixture(
    total: Tensor, outputs: Tensor, shares: Tensor, shared: Tensor | None, gate: Tensor | None, overlap: bool
) -> None:
    assert total.is_contiguous() and outputs.is_contiguous()
    tokens, top_k, width = outputs.shape
    _add_mixture[tokens, -(-width // 256)](
        total, outputs, shares, shared, gate, width, top_k, overlap, num_warps=2, launch_pdl=overlap
    )
