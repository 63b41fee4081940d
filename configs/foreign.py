"""Settings of xLLM, vLLM, FastChat and openedai-vision that are not simply our own under another name."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vlm.configs import vllm_flags
from vlm.core.values import BOOLEAN, MAPPING, TEXT_OR_EMPTY, integer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Foreign:
    """Another engine's setting. A value that is not `neutral` gets the `note`, as a warning or an error."""

    note: str
    neutral: tuple[object, ...] = ()
    refused: bool = False
    is_switch: bool = False
    short: str | None = None
    sets: dict[str, Any] | None = None  # a switch that stands for settings of ours


def _each(names: str, setting: Foreign) -> dict[str, Foreign]:
    return dict.fromkeys(names.split(), setting)


def _refused(what: str, *neutral: object, short: str | None = None) -> Foreign:
    return Foreign(f"vlm does not support {what}", neutral, True, neutral == (False,), short)


_ON_RAY = "to use several machines, start one vlm with ray_address"
_REPORTING = "vlm has its own log and metrics"
_TUNING = "it only tunes another engine"

FOREIGN: dict[str, Foreign] = {
    **_each(
        """backend chat_template_content_format communication_backend compilation_config device_ip device_map
        distributed_executor_backend draft_devices expert_parallel_degree instance_name
        kv_cache_transfer_mode load_format master_node_addr max_memory max_seq_len_to_capture
        max_tokens_for_graph_mode max_tokens_per_chunk_for_prefill mm_processor_cache_gb num_request_handling_threads
        rank_tablefile speculative_algorithm swap_space
        transfer_listen_port""",
        Foreign(_TUNING),
    ),
    **_each(
        """disable_custom_all_reduce disable_log_requests disable_log_stats disable_mm_preprocessor_cache
        disable_ttft_profiling enable_forward_interruption enable_graph enable_graph_mode_decode_no_padding enable_mla
        enable_multi_stream_parallel enable_prefill_piecewise_graph enable_prefill_sp
        enable_sleep_mode is_local multimodal use_cpp_chat_template use_double_quant""",
        Foreign(_TUNING, (False,), is_switch=True),
    ),
    "attn_implementation": Foreign(_TUNING, short="-A"),
    "use_flash_attn": Foreign(_TUNING, (False,), is_switch=True, short="-F"),
    **_each(
        "enable_auto_tool_choice enable_prompt_tokens_details trust_request_mm_kwargs",
        Foreign("it is always on", (True,), is_switch=True),
    ),
    "tool_call_parser": Foreign(
        "tool calls are recognised in Hermes's, Qwen3.5's and GLM's tags, or as plain JSON",
        ("hermes", "llama3_json", "qwen3_coder", "qwen3_xml", "glm45", "glm47"),
    ),
    "response_role": _refused("another role for answers", "assistant"),
    "tokenizer_mode": Foreign("there is one tokenizer for both the slow and the fast mode", ("auto",)),
    "pipeline_parallel_size": _refused("pipeline parallelism; use tensor_parallel_size", 1, short="-pp"),
    "ep_size": _refused("expert parallelism", 1),
    "nnodes": Foreign(_ON_RAY, (1,), refused=True),
    "node_rank": Foreign(_ON_RAY, (0,), refused=True),
    "load_in_8bit": Foreign("it sets quantization", is_switch=True, short="-8", sets={"quantization": "int8"}),
    "load_in_4bit": Foreign("it sets quantization", is_switch=True, short="-4", sets={"quantization": "int4"}),
    "cpu_offload_gb": _refused("offloading weights", 0),
    **_each(
        "task runner convert",
        _refused("tasks other than generation and embedding", "generate", "embed", "pooling", "auto", "none"),
    ),
    "instance_role": _refused("splitting prefill from decode", "default"),
    **_each("enable_disagg_pd enable_pd_ooc", _refused("splitting prefill from decode", False)),
    "enable_lora": Foreign("adapters need no switch", (True, False), is_switch=True),
    **_each("max_loras max_cpu_loras max_lora_rank", Foreign("every adapter stays loaded, at its own rank")),
    **_each("lora_dtype lora_extra_vocab_size", Foreign(_TUNING, ("auto",))),
    "fully_sharded_loras": Foreign(_TUNING, (False,), is_switch=True),
    "enable_tower_connector_lora": Foreign("it is always on", (True,), is_switch=True),
    "enable_expert_parallel": Foreign("each device has a part of every expert", (False,), is_switch=True),
    **_each("override_pooler_config pooler_config", _refused("this spelling; use a YAML config's pooling section")),
    "skip_tokenizer_init": _refused("running without a tokenizer", False),
    "hf_overrides": _refused("overriding config.json; edit a copy of it", "{}"),
    "generation_config": Foreign("the model's own applies, under a YAML config's sampling section", ("auto",)),
    "download_dir": Foreign("models are kept in the Hub's cache; set HF_HUB_CACHE to move it"),
    **_each(
        "reasoning_parser reasoning_config",
        Foreign("the server finds thinking in <think> tags by itself, and in no other form"),
    ),
    "scheduling_policy": Foreign("requests are served in their order", ("fcfs",)),
    "logprobs_mode": _refused("log-probabilities other than the model's own", "raw_logprobs"),
    "language_model_only": Foreign("it allows no images", is_switch=True, sets={"max_images_per_prompt": 0}),
    **_each("allowed_methods allowed_headers", Foreign("an allowed origin may use any", ('["*"]',))),
    **_each(
        "allow_credentials enable_ssl_refresh enable_force_include_usage",
        Foreign("it is always off", (False,), is_switch=True),
    ),
    **_each(
        "enable_request_id_headers exclude_tools_when_tool_choice_none",
        Foreign("it is always on", (True,), is_switch=True),
    ),
    **_each(vllm_flags.TUNING, Foreign(_TUNING)),
    **_each(vllm_flags.TUNING_SWITCHES, Foreign(_TUNING, (False,), is_switch=True)),
    **_each(vllm_flags.REPORTING, Foreign(_REPORTING)),
    **_each(vllm_flags.REPORTING_SWITCHES, Foreign(_REPORTING, (False,), is_switch=True)),
    **{name: _refused(what) for what, names in vllm_flags.REFUSED.items() for name in names.split()},
    **{name: _refused(what, False) for what, names in vllm_flags.REFUSED_SWITCHES.items() for name in names.split()},
    "max_tiles": _refused("a tile limit; set mm_processor_kwargs or detail"),
}


def _image_limit(value: object) -> dict[str, Any]:
    is_pairs = isinstance(value, str) and "=" in value and "{" not in value
    limits = (
        dict(pair.partition("=")[::2] for pair in str(value).replace(" ", "").split(","))
        if is_pairs
        else MAPPING.parse(value)
    )
    counts = {
        kind: integer(0).parse(own.get("count") if isinstance(own, dict) else own) for kind, own in limits.items()
    }
    if "video" in counts:
        logger.warning("limit_mm_per_prompt: videos have no limit of their own. Each counts as one image.")
    return {"max_images_per_prompt": max(counts["image"], counts.get("video", 0))} if "image" in counts else {}


def _speculation(value: object) -> dict[str, Any]:
    if not (config := dict(MAPPING.parse(value or {}))):
        return {}
    model, most = config.pop("model", None), config.pop("num_speculative_tokens", None)
    method = config.pop("method", None) or ("ngram" if model in ("ngram", "[ngram]") else "draft_model")
    if method not in ("ngram", "draft_model") and not str(method).endswith("mtp"):
        logger.warning(
            "speculative_config has no effect: vlm drafts by ngram, mtp or draft_model, and not by %s.", method
        )
        return {}
    if config:
        logger.warning("speculative_config: %s has no effect, since vlm measures what pays.", ", ".join(config))
    if method == "ngram":
        return {"enable_speculation": True}
    limit = {} if most is None else {"num_speculative_tokens": integer(0, 64).parse(most)}
    # With mtp, a model is Gemma 4's assistant, or the model itself.
    is_named = model or method == "draft_model"
    return limit | ({"draft_model": TEXT_OR_EMPTY.parse(model or "")} if is_named else {"enable_speculation": True})


# Ours in another unit or shape.
CONVERTED: dict[str, Callable[[object], dict[str, Any]]] = {
    "limit_mm_per_prompt": _image_limit,
    "speculative_config": _speculation,
    "max_encoder_cache_size": lambda mib: {"encoder_cache_size": integer(0).parse(mib) * 1024**2},
}


def accept_foreign(name: str, value: object) -> dict[str, Any]:
    """Warns about a setting that changes nothing here, or raises a ValueError for one that we cannot honour."""
    setting = FOREIGN[name]
    if setting.is_switch:
        value = BOOLEAN.parse(value)
    if setting.sets:
        return setting.sets if value else {}
    if str(value).lower().removesuffix(".0") in {str(neutral).lower() for neutral in setting.neutral}:
        return {}
    if setting.refused:
        raise ValueError(f"cannot be {value!r}: {setting.note}")
    logger.warning("%s=%r has no effect: %s.", name, value, setting.note)
    return {}
