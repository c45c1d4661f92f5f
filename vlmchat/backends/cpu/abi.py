"""The structures and constants of kernels.h."""

import ctypes
from ctypes import c_float, c_int32, c_int64, c_void_p
from typing import Any

PAGE_TOKENS, MAX_HEAD_DIM, MAX_EXPERTS, SPLIT_ROWS = 128, 512, 1024, 16
BLOCK_BYTES, ROW_HEADER_BYTES, KEY_BLOCK = 44, 64, 64
MOST_ROTATED_ROWS = 32
"""A tile of Q8_ROTATED reads at most so many rows."""
MOST_TILE_ROWS = 8
"""Every variant's TILE_ROWS divides it."""
NORMS = {None: 0, "rms": 1, "layer": 2}
ACTIVATIONS = {"silu": 0, "gelu": 1, "gelu_tanh": 2, "quick_gelu": 3, "sigmoid": 4}


def _struct(name: str, *runs: tuple[Any, str]) -> Any:
    fields = [(field, kind) for kind, names in runs for field in names.split()]
    return type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})


View = _struct("View", (c_void_p, "data"), (c_int64, "stride"))
Chunk = _struct("Chunk", (c_int32, "row count start"), (c_void_p, "pages recurrent"))
Batch = _struct("Batch", (c_int32, "rows chunk_count"), (c_void_p, "chunks attend_until sources"))
Op = _struct("Op", (c_void_p, "run arguments"), (c_int32, "batch"))
Matrix = _struct("Matrix", (c_void_p, "values scales factors"), (c_int32, "format outputs inputs"))
KvLayer = _struct("KvLayer", (c_int64, "offset"), (c_int32, "format heads head_dim"))

Rowwise = _struct(
    "Rowwise",
    (View, "x gate plus y"),
    (c_void_p, "weight bias blocks"),
    (c_int32, "width span norm activation format scalar_gate gather clip"),
    (c_float, "eps scale least most"),
)
Linear = _struct("Linear", (Matrix, "matrix"), (View, "x y"), (c_void_p, "blocks bias"), (c_int32, "accumulate routed"))
Select = _struct("Select", (View, "x"), (c_int32, "width"))
Rope = _struct("Rope", (View, "x table"), (c_int32, "heads head_dim frequencies"))
Append = _struct("Append", (KvLayer, "layer"), (View, "k v"))
Attend = _struct(
    "Attend",
    (KvLayer, "layer"),
    (View, "q y"),
    (c_void_p, "partials"),
    (c_int32, "heads window bidirectional"),
    (c_float, "scale"),
)
Windows = _struct(
    "Windows",
    (View, "q k v y"),
    (c_void_p, "rows rounded"),
    (c_int32, "count size heads head_dim"),
    (c_float, "scale"),
)
Convolve = _struct("Convolve", (View, "x"), (c_void_p, "kernel"), (c_int64, "offset"), (c_int32, "width taps"))
Delta = _struct(
    "Delta",
    (View, "q k v b a y"),
    (c_void_p, "decay dt_bias"),
    (c_int64, "offset"),
    (c_int32, "key_heads value_heads key_dim value_dim"),
)
Route = _struct("Route", (View, "scores"), (c_void_p, "expert_scale routed places shares"), (c_int32, "experts top_k"))
Combine = _struct("Combine", (View, "outputs y"), (c_void_p, "places shares"), (c_int32, "width top_k"))
