"""The Triton kernels that suit a card, each with the options that the start-up check times."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from vlm.devices.checks.choosing import Candidate, Candidates
from vlm.devices.cuda import attention, delta_rule, elementwise, experts, heads, matmul, rounding, top_p
from vlm.devices.layers import Shapes
from vlm.devices.scaled import FP8


def _triton(version: Any, **options: Sequence[Any]) -> list[Candidate]:
    return [Candidate("triton", version, options)]


def triton_candidates(shapes: Shapes, has_tensor_cores: bool, is_hopper: bool) -> Candidates:
    cublas = [matmul.CUBLAS] * (shapes.byte_arithmetic == "float8")
    candidates = {
        "norm": _triton(elementwise.add_and_norm, warps=elementwise.NORM_WARPS),
        "rotary": _triton(heads.rotate, warps=heads.WARPS),
        "swiglu": _triton(elementwise.swiglu, columns=elementwise.GATE_COLUMNS),
        "kv_write": _triton(heads.write_kv),
        "fused_qkv": _triton(heads.rotate_and_cache, warps=heads.WARPS),
        "scale_rows": _triton(rounding.activate_and_scale, runs=rounding.RUNS),
        "scaled_linear": _triton(
            matmul.multiply_scaled,
            few_rows=matmul.FEW_ROWS,
            some_rows=(*matmul.SOME_ROWS, *cublas),
            many_rows=(*matmul.MANY_ROWS, *cublas),
        ),
        "routing": _triton(experts.route),
        "expert_sum": _triton(experts.sum_experts),
        "top_p": _triton(top_p.cut_off, columns=top_p.COLUMNS),
    }
    if not has_tensor_cores:
        small, columns = matmul.WITHOUT_TENSOR_CORES, delta_rule.DECODE_COLUMNS
        return candidates | {
            "attention": _triton(attention.TritonDecodes),
            "delta_rule": _triton(partial(delta_rule.TritonRecurrence, levels=0), decodes=columns, prompts=columns),
            "quantised_linear": _triton(matmul.multiply_few_rows),
            "grouped_matmul": _triton(partial(experts.TritonMatmul, few_rows=small, many_rows=small)),
        }
    prompts = (*(attention.HOPPER_PROMPTS if is_hopper else attention.PROMPTS), attention.FLASH)
    kinds, is_fp8 = (shapes.heads, *shapes.other_heads), shapes.cache_dtype == FP8
    return candidates | {
        "attention": _triton(
            partial(attention.TritonAttention, heads=kinds, is_fp8=is_fp8), decodes=attention.DECODES, prompts=prompts
        ),
        "vision_attention": _triton(
            partial(attention.attention_within, size=shapes.vision_head_size),  # type: ignore[arg-type]
            images=prompts,
            windows=(*attention.WINDOWS, attention.FLASH),
        ),
        "delta_rule": _triton(
            partial(delta_rule.TritonRecurrence, levels=delta_rule.CHUNK_LEVELS),
            decodes=delta_rule.DECODE_COLUMNS,
            prompts=delta_rule.PROMPT_COLUMNS,
        ),
        "quantised_linear": _triton(
            matmul.multiply_quantised, few_rows=matmul.FEW_ROWS, some_rows=matmul.SOME_ROWS, many_rows=matmul.MANY_ROWS
        ),
        "grouped_matmul": _triton(experts.TritonMatmul, few_rows=matmul.FEW_ROWS, many_rows=matmul.SOME_ROWS),
    }
