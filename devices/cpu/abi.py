"""The structs of native/arguments.h, field by field."""

from ctypes import Structure, c_double, c_int64, c_void_p
from typing import Any

PANEL_COLUMNS = 32
PAGE_TOKENS = 16
STRIP_COLUMNS = 32


def _struct(name: str, **fields: Any) -> Any:
    return type(name, (Structure,), {"_fields_": list(fields.items())})


def _all(kind: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), kind)


_address, _int = c_void_p, c_int64

Matrix = _struct(
    "Matrix",
    panels=_address,
    bias=_address,
    **_all(_int, "inputs outputs format gated group scale_format has_zeros"),
    order=_address,
    **_all(_int, "width narrows_rows run is_rotated"),
    input_limit=c_double,
)
RoundArguments = _struct("RoundArguments", matrix=Matrix, weights=_address, format=_int)
CompactArguments = _struct(
    "CompactArguments", matrix=Matrix, weights=_address, outliers=_address, capacity=_int, used=_address
)
RowsArguments = _struct("RowsArguments", matrix=Matrix, indices=_address, out=_address, count=_int)
Activation = _struct("Activation", linear=c_double, cubic=c_double, is_exact_gelu=_int)
Norm = _struct("Norm", weight=_address, bias=_address, eps=c_double)
Rows = _struct("Rows", data=_address, stride=_int)
LinearArguments = _struct(
    "LinearArguments",
    matrix=Matrix,
    norm=Norm,
    activation=Activation,
    x=_address,
    **_all(Rows, "y plus times"),
    **_all(_int, "rows accumulate"),
)
ShortlistArguments = _struct(
    "ShortlistArguments", linear=LinearArguments, rough=Matrix, **_all(_address, "errors norms exact_panels")
)
BridgeArguments = _struct(
    "BridgeArguments", linear=LinearArguments, first=_int, count=_int, **_all(_address, "x weights sums")
)
Batch = _struct("Batch", sequences=_int, **_all(_address, "query_starts lengths table_starts blocks"))
Cache = _struct("Cache", data=_address, block_size=_int, block_stride=_int, format=_int)
Heads = _struct("Heads", query=_int, kv=_int, size=_int, scale=c_double)
HeadRows = _struct("HeadRows", data=_address, token_stride=_int, head_stride=_int)
Rotation = _struct("Rotation", cos=Rows, sin=Rows)
AttentionArguments = _struct(
    "AttentionArguments",
    **_all(HeadRows, "q k v gate"),
    out=_address,
    heads=Heads,
    **_all(Norm, "q_norm k_norm v_norm"),
    **_all(Rotation, "q_rotation k_rotation"),
    batch=Batch,
    cache=Cache,
    **_all(_int, "causal window"),
    ends=_address,
)
LayerAttention = _struct(
    "LayerAttention", attention=AttentionArguments, **_all(_int, "plan has_window_blocks sees_ahead")
)
DeltaRuleArguments = _struct(
    "DeltaRuleArguments",
    **_all(Rows, "qkvz rates mixed out"),
    **_all(_int, "key_heads value_heads key_size value_size taps"),
    **_all(_address, "convolution decay time_bias"),
    norm=Norm,
    states=Rows,
)
ExpertsArguments = _struct(
    "ExpertsArguments",
    **_all(_address, "gate_up down"),
    **_all(_int, "experts chosen normalises"),
    scales=_address,
    norm=Norm,
    activation=Activation,
    x=_address,
    **_all(Rows, "logits y"),
    accumulate=_int,
)
LowRankArguments = _struct("LowRankArguments", down=_address, up=_address, norm=Norm, x=_address, middle=Rows, y=Rows)
CombineArguments = _struct(
    "CombineArguments", **_all(Rows, "x y gate"), width=_int, norm=Norm, scale=c_double, accumulate=_int
)
# In the order of the enum Kind.
OPERATIONS = (LinearArguments, LayerAttention, DeltaRuleArguments, ExpertsArguments, LowRankArguments, CombineArguments)
DecoderArguments = _struct(
    "DecoderArguments",
    operations=_address,
    count=_int,
    batch=Batch,
    **_all(_address, "window_blocks ends states adapters token_states"),
)
ProbeArguments = _struct(
    "ProbeArguments",
    memory=_address,
    result=_address,
    **_all(_int, "operations bytes integer_operations bfloat16_operations"),
)
