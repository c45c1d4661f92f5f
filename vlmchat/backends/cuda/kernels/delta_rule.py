"""Gated DeltaNet: the short convolution, and the recurrence with each head's state held in registers.

A run of tokens reads one recurrent state and writes another, so a step that is dropped leaves the first whole.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlmchat.backends.cuda.batch import Rows, Spans
from vlmchat.backends.cuda.kernels.overlap import let_next_start, wait
from vlmchat.backends.cuda.kernels.rope import padded
from vlmchat.backends.cuda.weights import DeltaRule

_VALUES = 8
"""Of a head, in one program of the recurrence."""


@triton.jit
def _run(cache, extents, states, stride, STATE: tl.constexpr):
    """This program's run: its first row, its number of tokens, and its old and new state."""
    run = tl.program_id(2)
    first = run if extents is None else tl.load(extents + 3 * run)
    count = 1 if extents is None else tl.load(extents + 3 * run + 1)
    source, target = tl.load(states + run * stride).to(tl.int64), tl.load(states + run * stride + 1).to(tl.int64)
    return first.to(tl.int64), count, cache + source * STATE, cache + target * STATE


@triton.jit(do_not_specialize=["stride"])
def _convolve(
    y, x, kernel, cache, extents, states, stride,
    STATE: tl.constexpr, WIDTH: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr,
    KEYS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, PADDED: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """One head of q, k or v of one token, through the convolution and SiLU. Those of q and k get unit length."""
    let_next_start(OVERLAP)
    token, head, element = tl.program_id(0), tl.program_id(1), tl.arange(0, PADDED)
    first, count, old, new = _run(cache, extents, states, stride, STATE)
    channel = tl.minimum(head, 2 * KEYS) * KEY_SIZE + tl.maximum(head - 2 * KEYS, 0) * VALUE_SIZE + element
    inside = (element < tl.where(head < 2 * KEYS, KEY_SIZE, VALUE_SIZE)) & (token < count)
    wait(OVERLAP)
    total = tl.zeros((PADDED,), tl.float32)
    for tap in tl.static_range(TAPS):
        own = token + tap - (TAPS - 1)
        inputs = tl.load(x + (first + own) * WIDTH + channel, inside & (own >= 0), 0.0).to(tl.float32)
        inputs += tl.load(old + (token + tap) * CHANNELS + channel, inside & (own < 0), 0.0)
        total += inputs * tl.load(kernel + tap * CHANNELS + channel, inside, 0.0)
        if tap:
            tl.store(new + (tap - 1) * CHANNELS + channel, inputs, inside & (token == count - 1))
    total *= tl.sigmoid(total)
    total *= tl.where(head < 2 * KEYS, tl.rsqrt(tl.sum(total * total) + 1e-6), 1.0)
    tl.store(y + (first + token) * CHANNELS + channel, total, inside)


@triton.jit(do_not_specialize=["stride"])
def _recur(
    y, qkv, ba, decays, biases, cache, extents, states, stride, scale,
    STATE: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, KEYS: tl.constexpr, HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, PADDED: tl.constexpr, VALUES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    let_next_start(OVERLAP)
    head, value, key = tl.program_id(1), tl.program_id(0) * VALUES + tl.arange(0, VALUES), tl.arange(0, PADDED)
    first, count, old, new = _run(cache, extents, states, stride, STATE)
    own = (TAPS - 1) * CHANNELS + (head * VALUE_SIZE + value[:, None]) * KEY_SIZE + key[None, :]
    inside = (value[:, None] < VALUE_SIZE) & (key[None, :] < KEY_SIZE)
    decay, bias, key_head = tl.load(decays + head), tl.load(biases + head), head // (HEADS // KEYS)
    state = tl.load(old + own, inside, 0.0)
    wait(OVERLAP)
    for token in tl.range(count, num_stages=4):
        row = first + token
        q = tl.load(qkv + row * CHANNELS + key_head * KEY_SIZE + key, key < KEY_SIZE, 0.0)[None, :]
        k = tl.load(qkv + row * CHANNELS + (KEYS + key_head) * KEY_SIZE + key, key < KEY_SIZE, 0.0)[None, :]
        v = tl.load(qkv + row * CHANNELS + 2 * KEYS * KEY_SIZE + head * VALUE_SIZE + value, value < VALUE_SIZE, 0.0)
        b = tl.load(ba + row * 2 * HEADS + head).to(tl.float32)
        a = tl.load(ba + (row * 2 + 1) * HEADS + head).to(tl.float32) + bias
        state *= tl.exp(decay * (tl.maximum(a, 0.0) + tl.log(1 + tl.exp(-tl.abs(a)))))
        state += (tl.sigmoid(b) * (v - tl.sum(state * k, 1)))[:, None] * k
        tl.store(y + (row * HEADS + head) * VALUE_SIZE + value, tl.sum(state * q, 1) * scale, value < VALUE_SIZE)
    tl.store(new + own, state, inside)


def delta_rule(qkvz: Tensor, ba: Tensor, rule: DeltaRule, cache: Tensor, batch: Rows | Spans, overlap: bool) -> Tensor:
    assert qkvz.is_contiguous() and ba.is_contiguous() and cache.is_contiguous()
    (taps, channels), extents, longest = rule.conv.shape, None, 1
    if isinstance(batch, Spans):
        extents, longest = batch.device_extents, max(tokens for _, tokens, _ in batch.extents)
    runs = cache, extents, batch.states, batch.states.stride(0)
    qkv = qkvz.new_empty(len(qkvz), channels, dtype=torch.float32)
    y = qkvz.new_empty(len(qkvz), rule.value_heads * rule.value_size)
    _convolve[longest, 2 * rule.key_heads + rule.value_heads, len(batch.states)](
        qkv, qkvz, rule.conv, *runs, cache.shape[1], qkvz.shape[1], channels, taps, rule.key_heads, rule.key_size,
        rule.value_size, padded(max(rule.key_size, rule.value_size)), overlap, num_warps=1, launch_pdl=overlap,
    )  # fmt: skip
    _recur[-(-rule.value_size // _VALUES), rule.value_heads, len(batch.states)](
        y, qkv, ba, rule.decay, rule.dt_bias, *runs, rule.key_size**-0.5, cache.shape[1], channels, taps,
        rule.key_heads, rule.value_heads, rule.key_size, rule.value_size, padded(rule.key_size), _VALUES, overlap,
        num_warps=1, launch_pdl=overlap,
    )  # fmt: skip
    return y
