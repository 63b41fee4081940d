"""The structs of native/arguments.h, field by field."""

from ctypes import Structure, c_double, c_int64, c_void_p
from typing import Any

PANEL_COLUMNS = 32
PAGE_TOKENS = 16


def _struct(name: str, **fields: Any) -> Any:
    return type(name, (Structure,), {"_fields_": list(fields.items())})


_address, _int = c_void_p, c_int64

Matrix = _struct("Matrix", panels=_address, bias=_address, inputs=_int, outputs=_int, format=_int, gated=_int)
CompactArguments = _struct(
    "CompactArguments", matrix=Matrix, weights=_address, outliers=_address, capacity=_int, used=_address
)
RowsArguments = _struct("RowsArguments", matrix=Matrix, indices=_address, out=_address, count=_int)
Activation = _struct("Activation", linear=c_double, cubic=c_double)
Norm = _struct("Norm", weight=_address, bias=_address, eps=c_double)
LinearArguments = _struct(
    "LinearArguments",
    matrix=Matrix,
    norm=Norm,
    activation=Activation,
    x=_address,
    y=_address,
    rows=_int,
    accumulate=_int,
)
Batch = _struct(
    "Batch", sequences=_int, query_starts=_address, lengths=_address, table_starts=_address, blocks=_address
)
Cache = _struct("Cache", data=_address, block_size=_int, block_stride=_int, layer_stride=_int)
Heads = _struct("Heads", query=_int, kv=_int, size=_int, scale=c_double)
HeadRows = _struct("HeadRows", data=_address, token_stride=_int, head_stride=_int)
AttentionArguments = _struct(
    "AttentionArguments",
    q=HeadRows,
    k=HeadRows,
    v=HeadRows,
    out=_address,
    heads=Heads,
    q_norm=Norm,
    k_norm=Norm,
    cos=_address,
    sin=_address,
    batch=Batch,
    cache=Cache,
    causal=_int,
    window=_int,
)
Layer = _struct(
    "Layer",
    attention_norm=Norm,
    q_norm=Norm,
    k_norm=Norm,
    mlp_norm=Norm,
    qkv=Matrix,
    out=Matrix,
    gate_up=Matrix,
    down=Matrix,
    window=_int,
)
DecoderArguments = _struct(
    "DecoderArguments",
    layers=_address,
    layer_count=_int,
    first_half=_int,
    end_half=_int,
    partial=_int,
    hidden=_address,
    heads=Heads,
    activation=Activation,
    cos=_address,
    sin=_address,
    batch=Batch,
    cache=Cache,
)
ProbeArguments = _struct("ProbeArguments", memory=_address, result=_address, operations=_int, bytes=_int)
