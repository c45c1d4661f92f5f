"""Weights as 8-bit and 4-bit integers, and the rotation that lets activations be rounded too. Needs no sample data."""

from functools import cache
from math import gcd

import numpy as np
from numpy.typing import NDArray

from vlmchat.families.spec import Floats


@cache
def hadamard(size: int) -> Floats:
    """An orthogonal matrix whose entries are all of one magnitude, so it spreads an outlier evenly."""
    matrix = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (size, 1))  # or a constant row would become an outlier
    return np.asarray(signs * matrix / np.sqrt(size), np.float32)


def rotation_for(inputs: int, largest: int) -> Floats:
    return hadamard(gcd(inputs, largest))


def rotate(weight: Floats, rotation: Floats) -> Floats:
    """The weight that gives the same product once each block of the input is multiplied by `rotation`."""
    return (weight.reshape(-1, len(rotation)) @ rotation).reshape(weight.shape)


def to_8bit(weight: Floats) -> tuple[NDArray[np.int8], Floats]:
    """Integers `[outputs, inputs]` and a scale for each output.

    Without VNNI, x86 adds two neighbouring byte products in 16 bits, and saturates. The scale keeps each such pair of
    weights within 128 in total, so that 255 * 128 fits whatever the input, and every processor gives the same sums.
    """
    even = weight[:, : weight.shape[1] // 2 * 2]
    pairs = np.abs(even[:, ::2] + even[:, 1::2]).max(axis=1)
    scales = np.maximum(np.maximum(np.abs(weight).max(axis=1), pairs) / 127, np.float32(1e-12))
    return np.rint(weight / scales[:, None]).astype(np.int8), scales


def to_4bit(weight: Floats, group: int) -> tuple[NDArray[np.uint8], Floats]:
    """Pairs of nibbles `[outputs, groups, group / 2]` with 8 as zero, and a scale for each group.

    Each group takes the best of several scales, as clipping its largest weight often serves the others better.
    """
    groups = weight.reshape(-1, group)
    peak = np.take_along_axis(groups, np.abs(groups).argmax(axis=1)[:, None], axis=1)
    unit = groups / np.where(peak == 0, np.float32(1), -peak)
    best_gain, best_reach = np.full(len(groups), -1, np.float32), np.zeros(len(groups), np.float32)
    scales = np.zeros(len(groups), np.float32)
    for reach in (7.0, 7.5, 8.0, 8.5, 9.0):
        levels = np.clip(np.rint(unit * reach), -8, 7)
        overlap = np.einsum("ij,ij->i", levels, groups)
        fitted = overlap / np.maximum(np.einsum("ij,ij->i", levels, levels), 1)  # the least-squares scale
        better = fitted * overlap > best_gain
        best_gain[better], best_reach[better], scales[better] = (fitted * overlap)[better], reach, fitted[better]
    nibbles = (np.clip(np.rint(unit * best_reach[:, None]), -8, 7) + 8).astype(np.uint8)
    return (nibbles[:, ::2] | nibbles[:, 1::2] << 4).reshape(len(weight), -1, group // 2), scales
