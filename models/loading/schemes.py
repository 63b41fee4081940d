"""Reads a checkpoint's quantization_config: AWQ, GPTQ, FP8 or compressed-tensors."""

from dataclasses import dataclass
from typing import Any, Literal

from vlm.devices.layers import ByteFormat
from vlm.models.loading.configs import Unsupported

_PACKED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision")
_STRATEGIES = ("tensor", "channel", "group", "block", None)


@dataclass(frozen=True)
class Scheme:
    """What the tensors themselves do not tell about a quantised checkpoint."""

    method: Literal["awq", "gptq", "fp8", "compressed-tensors"]
    bits: tuple[int, ...]  # modules may differ
    group_sizes: tuple[int, ...] = ()  # of the inputs that share a scale
    block_heights: tuple[int, ...] = ()  # of the rows that do
    zero_offset: int = 0  # GPTQ's first format stores each zero point less 1
    activations: ByteFormat | None = None  # the format that its makers meant its inputs to be rounded to


def quantisation_config(stored: dict[str, Any]) -> dict[str, Any]:
    """Finds the quantization_config in config.json. It is empty if the checkpoint is not quantised."""
    sections = (stored, stored.get("text_config"), stored.get("llm_config"))
    names = ("quantization_config", "compression_config")
    found = (section.get(name) for section in sections if isinstance(section, dict) for name in names)
    return next((config for config in found if config and isinstance(config, dict)), {})


def method_of(config: dict[str, Any]) -> str:
    is_bitsandbytes = config.get("load_in_4bit") or config.get("load_in_8bit")
    return str(config.get("quant_method") or ("bitsandbytes" if is_bitsandbytes else "an unnamed method")).lower()


def read_scheme(config: dict[str, Any]) -> Scheme:
    """Raises Unsupported, with the scheme's name, for any that the native loader cannot unpack."""
    try:
        match method := method_of(config):
            case "awq":
                return _awq(config)
            case "gptq":
                return _gptq(config)
            case "fp8" | "fbgemm_fp8":
                _require(method, "format", config.get("fmt") or "e4m3", ("e4m3",))
                rows, inputs = config.get("weight_block_size") or (128, 128)
                return Scheme("fp8", (8,), _sizes(inputs), _sizes(rows), activations="float8")
            case "compressed-tensors":
                return _compressed_tensors(config)
    except (AttributeError, TypeError, ValueError):
        raise Unsupported(f"it is quantised with {method}, but its quantization_config is malformed") from None
    raise Unsupported(f"it is quantised with {method}")


def _require(method: str, what: str, value: object, known: tuple[object, ...]) -> None:
    if value not in known:
        raise Unsupported(f"it is quantised with {method}, with {what} {value}")


def _sizes(*sizes: Any) -> tuple[int, ...]:
    return tuple(int(size) for size in sizes if size and int(size) > 0)


def _awq(config: dict[str, Any]) -> Scheme:
    _require("awq", "bits", config.get("bits", config.get("w_bit", 4)), (4,))
    _require("awq", "version", str(config.get("version") or config.get("format") or "gemm").lower(), ("gemm",))
    return Scheme("awq", (4,), _sizes(config.get("group_size", config.get("q_group_size", 128))))


def _gptq(config: dict[str, Any]) -> Scheme:
    layout = "marlin" if config.get("is_marlin_format") else config.get("checkpoint_format") or config.get("format")
    _require("gptq", "format", layout, ("gptq", "gptq_v2", None))
    _require("gptq", "pack_dtype", config.get("pack_dtype") or "int32", ("int32",))
    variants = [config, *(config | own for own in (config.get("dynamic") or {}).values() if isinstance(own, dict))]
    for variant in variants:
        _require("gptq", "bits", variant.get("bits"), (4, 8))
    bits, sizes = tuple(one["bits"] for one in variants), _sizes(*(one.get("group_size", 128) for one in variants))
    return Scheme("gptq", bits, sizes, zero_offset=layout != "gptq_v2")


def _compressed_tensors(config: dict[str, Any]) -> Scheme:
    method, groups = "compressed-tensors", (config.get("config_groups") or {}).values()
    for section in (config, *groups):
        _require(method, "format", section.get("format") or "dense", (*_PACKED_FORMATS, "dense"))
    _require(method, "sparsity", (config.get("sparsity_config") or {}).get("format", "dense"), ("dense",))
    _require(method, "transforms", ", ".join((config.get("transform_config") or {}).get("config_groups", ())), ("",))
    bits, sizes, heights = [], [], []
    for weights in filter(None, (group.get("weights") for group in groups)):
        bits.append(weights.get("num_bits", 8))
        _require(method, "weights of", f"{weights.get('type', 'int')}{bits[-1]}", ("int4", "int8", "float8"))
        _require(method, "strategy", weights.get("strategy"), _STRATEGIES)
        rows, columns = weights.get("block_structure") or (None, weights.get("group_size"))
        sizes.append(columns)
        heights.append(rows)
    # Before it is compressed, such a checkpoint holds weights that are not quantised yet.
    status = config.get("quantization_status") if bits and config.get("format") in (None, "dense") else "compressed"
    _require(method, "status", status, ("compressed",))
    inputs = [group.get("input_activations") or {} for group in groups]
    formats = {f"{one.get('type', 'int')}{one.get('num_bits', 8)}" if one else None for one in inputs}
    activations: ByteFormat | None = "float8" if formats == {"float8"} else "int8" if formats == {"int8"} else None
    return Scheme("compressed-tensors", tuple(bits) or (16,), _sizes(*sizes), _sizes(*heights), 0, activations)
