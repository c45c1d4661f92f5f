"""GGUF's block types, unpacked to `Quantized` without rounding. The `gguf` package dequantizes the rarer ones."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlmchat.families.gguf.header import Stored
from vlmchat.families.quantization import Quantization, Quantized, SuperBlocks, combine
from vlmchat.families.spec import Floats
from vlmchat.families.tensors import ALL, Data, Rows, Tensor

Bytes = NDArray[np.uint8]
"""Blocks come as `[blocks, bytes of one]`."""
_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def _half(blocks: Bytes, at: int) -> NDArray[np.float16]:
    return blocks[:, at : at + 2].copy().view(np.float16)


def _times(integers: NDArray[Any], factor: NDArray[np.float16]) -> Floats:
    product: Floats = np.multiply(integers, factor, dtype=np.float32)
    return product


def _fields(packed: Bytes, bits: int, run: int) -> Bytes:
    """Each `run` bytes hold the lowest field of them all, then the next field, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields = packed.reshape(len(packed), -1, 1, run) >> shifts
    fields &= 2**bits - 1
    return fields.reshape(len(packed), -1)


def _legacy(kind: Quantization, blocks: Bytes) -> Quantized:
    """A scale, perhaps a min, perhaps the fifth bits, and then the rest."""
    scale = _half(blocks, 0).astype(np.float32)
    least = _half(blocks, 2).astype(np.float32) if kind.zero is None else scale * np.float32(-kind.zero)
    q: NDArray[Any] = blocks[:, 2:] ^ np.uint8(128) if kind.bits == 8 else _fields(blocks[:, -16:], 4, 16)
    if kind.bits == 5:
        q |= np.unpackbits(blocks[:, -20:-16], 1, bitorder="little") << 4
    return Quantized(kind, q, scale, least)


def _q4_q5_k(kind: Quantization, blocks: Bytes) -> Quantized:
    """Two floats, eight scales and eight mins of 6 bits in 12 bytes, perhaps the fifth bits, and then the rest."""
    first, second, third = np.split(blocks[:, 4:16], 3, 1)
    scale_q = np.hstack([first & 63, third & 15 | first >> 6 << 4]).astype(np.int8)
    min_q = np.hstack([second & 63, third >> 4 | second >> 6 << 4]).astype(np.int8)
    q = _fields(blocks[:, -128:], 4, 32)
    if kind.bits == 5:
        q |= _fields(blocks[:, 16:48], 1, 32) << 4
    own = SuperBlocks(scale_q, min_q, _half(blocks, 0), _half(blocks, 2))
    return Quantized(kind, q, _times(scale_q, own.scale), _times(-min_q, own.min), own)


def _q6_k(kind: Quantization, blocks: Bytes) -> Quantized:
    """The low four bits, the high two, sixteen signed scales, and a float."""
    q = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    scale_q, factor = blocks[:, 192:208].astype(np.int8), _half(blocks, 208)
    scale, own = _times(scale_q, factor), (np.zeros_like(scale_q), factor, np.zeros_like(factor))
    return Quantized(kind, q.astype(np.uint8, copy=False), scale, scale * np.float32(-32), SuperBlocks(scale_q, *own))


def _mxfp4(kind: Quantization, blocks: Bytes) -> Quantized:
    """A power of two, and 4-bit floats. Their doubles are whole numbers from -12 to 12."""
    doubles = np.array([0, 1, 2, 3, 4, 6, 8, 12])
    q = np.concatenate([16 + doubles, 16 - doubles]).astype(np.uint8)[_fields(blocks[:, 1:], 4, 16)]
    scale = np.ldexp(np.float32(1), blocks[:, :1].astype(np.int32) - 128)
    return Quantized(kind, q, scale, scale * np.float32(-16))


_EXACT: dict[str, tuple[int, Quantization, Callable[[Quantization, Bytes], Quantized]]] = {
    "Q4_0": (18, Quantization(4, 32, 8), _legacy),
    "Q4_1": (20, Quantization(4, 32), _legacy),
    "Q5_0": (22, Quantization(5, 32, 16), _legacy),
    "Q5_1": (24, Quantization(5, 32), _legacy),
    "Q8_0": (34, Quantization(8, 32, 128), _legacy),
    "Q4_K": (144, Quantization(4, 32), _q4_q5_k),
    "Q5_K": (176, Quantization(5, 32), _q4_q5_k),
    "Q6_K": (210, Quantization(6, 16, 32), _q6_k),
    "MXFP4": (17, Quantization(5, 32, 16), _mxfp4),
}
"""The bytes of a block, its type, and what unpacks it."""


def _unpack(type_name: str, packed: Bytes) -> Quantized:
    block_bytes, kind, unpack = _EXACT[type_name]
    blocks = unpack(kind, packed.reshape(-1, block_bytes))
    return combine([blocks], lambda arrays: arrays[0].reshape(*packed.shape[:-1], -1))


def _dequantize(stored: Stored, packed: Bytes) -> Floats:
    import gguf

    values: NDArray[Any] = gguf.dequantize(packed, gguf.GGMLQuantizationType[stored.type])
    return values.astype(np.float32, copy=False)


def _quantization(stored: Stored) -> Quantization:
    """A rarer type gets the narrowest grid that adds far less error than it has already."""
    if stored.type in _EXACT:
        return _EXACT[stored.type][1]
    return Quantization(5, 32, 16) if 8 * stored.row_bytes >= 4 * stored.shape[-1] else Quantization(4, 32, 8)


def bits(stored: Stored) -> float:
    """What an engine takes for each of its weights, with their scales."""
    own = 8 * stored.row_bytes / stored.shape[-1]
    return own if stored.type in _FLOATS else max(own, _quantization(stored).bits + 0.5)


def tensor(stored: Stored) -> Tensor:
    import ml_dtypes  # noqa: F401 - teaches numpy bfloat16

    if stored.type in _FLOATS:
        return Tensor.mapped(stored.file, stored.offset, _FLOATS[stored.type], stored.shape)
    packed = Tensor.mapped(stored.file, stored.offset, np.uint8, (*stored.shape[:-1], stored.row_bytes))
    unpack = partial(_unpack, stored.type) if stored.type in _EXACT else partial(_dequantize, stored)

    def read(rows: Rows) -> Data:
        return unpack(np.asarray(packed.read(rows)))

    whole = Tensor(stored.shape, read, _quantization(stored))
    return whole if len(stored.shape) > 1 else Tensor(stored.shape, lambda rows: whole.floats(ALL)[rows])
