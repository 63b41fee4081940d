"""The engine's settings: what the user said, before the device and the model's files are known."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from vlm.core.errors import InputError, shorten
from vlm.core.options import option
from vlm.core.values import (
    BOOLEAN,
    MAPPING,
    NAMED_PATHS,
    SIZE,
    TEXT,
    TEXT_OR_EMPTY,
    choice,
    integer,
    number,
    token_count,
)

DEVICE_KINDS = ("cuda", "npu", "mps", "cpu")  # in the order that `auto` tries them
PROMPT_FORMATS = (
    *("bare", "chatml", "falcon", "florence", "fuyu", "gemma", "glm4v", "llama2", "llama3", "mistral", "phi15", "phi3"),
    *("phintern", "pixtral", "vicuna", "vicuna0"),
)
# vLLM's names for what a checkpoint already is.
_PREQUANTISED = dict.fromkeys(
    ("awq", "awq_marlin", "gptq", "gptq_marlin", "moe_wna16", "fbgemm_fp8", "compressed-tensors"), "checkpoint"
)
FRAME_SETTINGS = ("fps", "max_frames")  # a request may set these too, among its processor settings
DEFAULT_PROMPT = "Describe this image."
MIB = 1024**2


@dataclass(frozen=True)
class Settings:
    """The options of an engine."""

    model: str = option(
        TEXT,
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        "A shipped config's name, a YAML file, a folder or a Hub id.",
        "model_path",
        short="-m",
    )
    config: str | None = option(
        TEXT, None, "A YAML file or shipped config to apply, or none. Unset: the one shipped for that Hub id."
    )
    revision: str | None = option(TEXT, None, "The Hub branch, tag or commit.")
    trust_remote_code: bool = option(BOOLEAN, False, "Let the model run its own code.")
    lora: str | None = option(TEXT, None, "A PEFT adapter's folder or Hub id, to use for every request.")
    lora_modules: tuple[str, ...] = option(NAMED_PATHS, (), "PEFT adapters that a request picks by its model's name.")
    tokenizer: str | None = option(TEXT, None, "A folder or Hub id to take the tokenizer from.", "tokenizer_path")
    chat_template: str | None = option(TEXT, None, "A Jinja chat template, or a file of one, to replace the model's.")
    prompt_format: str | None = option(
        choice(*PROMPT_FORMATS),
        None,
        "A named prompt format, such as vicuna or chatml, in place of a chat template.",
        "format",
        short="-f",
    )
    mm_processor_kwargs: dict[str, Any] | None = option(MAPPING, None, "Settings for the model's image processor.")
    fps: float = option(number(0, 1000, exclusive=True), 1.0, "Frames to look at for each second of a video.")
    max_frames: int = option(integer(1), 64, "The most frames to look at in a video. They are spread over all of it.")

    devices: str = option(
        TEXT,
        "auto",
        "auto, cuda, npu, mps or cpu, with an optional index, or a list: npu:0,npu:1.",
        "device",
        short="-d",
    )
    cpu_fallback: bool = option(
        BOOLEAN, True, "Run on the CPU, with a warning, if that kind of accelerator is missing."
    )
    tensor_parallel_size: int | None = option(
        integer(1, 64),
        None,
        "Split the model over this many devices. Unset: only if it fits no single one.",
        "num_gpus",
        short="-tp",
    )
    dp_size: int | None = option(
        integer(1, 1024), None, "Run this many copies of the model.", "data_parallel_size", short="-dp"
    )
    ray_address: str | None = option(TEXT, None, "Place the copies on this Ray cluster: HOST:PORT, ray://..., or auto.")
    dtype: str = option(
        choice("auto", "float32", "float16", "bfloat16", float="float32", half="float16"),
        "auto",
        "auto, float32, float16 or bfloat16. On the CPU it applies to the weights alone.",
    )
    compute_dtype: str = option(
        choice("auto", "float32", "bfloat16"),
        "auto",
        "auto, float32 or bfloat16: the CPU's arithmetic. auto is float32, which is exact. On a card it sets dtype.",
    )
    kv_cache_dtype: str = option(
        choice("auto", "float32", "float16", "bfloat16", "fp8", "int8", fp8_e4m3="fp8"),
        "auto",
        "The type of the cached keys and values: auto, float32, float16, bfloat16, fp8 (cards) or int8 (the CPU).",
    )
    quantization: str | None = option(
        choice("int8", "int4", "w8a8", "fp8", "checkpoint", bitsandbytes="int4", **_PREQUANTISED),
        None,
        "int8 or int4: round the language model's weights as they load. w8a8 or fp8: compute in 8 bits too.",
    )
    weight_cache_dir: str | None = option(
        TEXT, None, "Where the CPU keeps the weights that it rounds to int4. Unset: ~/.cache/vlm/weights."
    )
    weight_cache_dir_size: int = option(SIZE, 20480 * MIB, "The most that folder may hold.")
    route: str = option(
        choice("auto", "fused", "paged", "plain"), "auto", "auto, or the route to take: fused, paged or plain."
    )
    kernels: str = option(
        choice("auto", "reference", "triton", "ascend", "metal", "sdpa", "avx512", "avx2", "neon", "portable"),
        "auto",
        "auto; reference (plain torch); triton, ascend, metal, sdpa (cards); avx512, avx2, neon, portable (CPUs).",
    )
    enforce_eager: bool = option(BOOLEAN, False, "Do not record steps as graphs.")
    tune_kernels: bool = option(
        BOOLEAN, True, "Check and time a card's kernels once, and remember the fastest. Off: only check, at each start."
    )
    enable_shm: bool = option(BOOLEAN, False, "Run engines in worker processes, fed through shared memory.")
    input_shm_size: int = option(integer(1, 2**20), 1024, "The most MiB of shared memory for a worker's requests.")
    output_shm_size: int = option(integer(1, 2**20), 128, "The most MiB of shared memory for a worker's results.")
    threads: int | None = option(
        integer(1, 1024), None, "CPU threads for each device. Unset: the cores that it may use."
    )
    stall_timeout: float = option(
        number(0, exclusive=True), 90.0, "Restart an engine that has work and makes no progress for this many seconds."
    )
    seed: int | None = option(integer(), None, "Makes a run repeatable: it seeds the requests that have no seed.")

    max_seqs_per_batch: int | None = option(
        integer(1), None, "The most sequences in a step. Unset: 256, or 32 on the CPU and MPS.", "max_num_seqs"
    )
    max_tokens_per_batch: int | None = option(
        token_count(1),
        None,
        "The most tokens in a step. Unset: 8192, or 512 on the CPU and MPS.",
        "max_num_batched_tokens",
    )
    max_model_len: int | None = option(
        token_count(2), None, "The most tokens in prompt and answer. Unset: the model's."
    )
    block_size: int | None = option(integer(1, 4096), None, "Tokens in a KV block. Unset: 16, or 128 on an NPU.")
    enable_prefix_cache: bool = option(
        BOOLEAN, True, "Reuse the work on a prompt's opening, images included.", "enable_prefix_caching"
    )
    enable_chunked_prefill: bool = option(BOOLEAN, True, "Spread long prompts over steps, so that streams keep going.")
    enable_speculation: bool | None = option(
        BOOLEAN, None, "Check several draft tokens in a step. Unset: on with the fused route."
    )
    draft_model: str | None = option(
        TEXT_OR_EMPTY,
        None,
        "A smaller model with the same tokenizer, or Gemma 4's assistant. The model checks its guesses.",
        "speculative_model",
    )
    num_speculative_tokens: int = option(
        integer(0, 64), 8, "The most tokens that a draft model or a model's own head guesses in a step."
    )
    async_scheduling: bool | None = option(
        BOOLEAN,
        None,
        "Start each step while the last one runs. Unset: on with CUDA and Ascend.",
        "enable_schedule_overlap",
    )
    enable_encoder_cache: bool = option(BOOLEAN, True, "Reuse the vision tower's work on pixels it has seen.")
    encoder_cache_size: int = option(SIZE, 128 * MIB, "The size of the encoder cache.")
    encoder_cache_dir: str | None = option(TEXT, None, "Keep the vision tower's work in this folder, for later runs.")
    encoder_cache_dir_size: int = option(SIZE, 10240 * MIB, "The most that folder may hold.")
    max_memory_utilization: float = option(
        number(0, 1, exclusive=True),
        0.9,
        "The share of memory that may be filled.",
        "gpu_memory_utilization",
        "mem_fraction_static",
    )
    max_cache_size: int | None = option(
        SIZE, None, "The size of the KV cache. Unset or 0: it sizes itself.", "kv_cache_memory_bytes"
    )

    max_image_size: int = option(SIZE, 64 * MIB, "The largest image file.")
    max_video_size: int = option(SIZE, 1024 * MIB, "The largest video file.")
    max_image_pixels: int = option(integer(1), 200_000_000, "The most pixels in an image.")
    max_images_per_prompt: int = option(integer(0), 64, "The most images in a prompt.", "limit_image_per_prompt")
    max_n: int = option(integer(1), 128, "The most answers a request may ask for.")
    max_list_length: int = option(integer(1), 2048, "The most items in stop, bad_words, choice or logit_bias.")
    max_nesting: int = option(integer(1, 200), 100, "The deepest nesting in YAML and JSON.")
    fetch_timeout: float = option(number(0, exclusive=True), 30.0, "Seconds in all to fetch an image URL.")

    # The given values of configs/server.py.
    server: dict[str, Any] = field(default_factory=dict)
    # Only a YAML config sets these.
    pooling: dict[str, Any] = field(default_factory=dict)
    ocr: dict[str, Any] = field(default_factory=dict)
    prompt: str = DEFAULT_PROMPT
    sampling: dict[str, Any] = field(default_factory=dict)
    card_sampling: dict[str, Any] = field(default_factory=dict)  # a shipped config's, in generation_config.json's place
    per_device: dict[str, dict[str, Any]] = field(default_factory=dict)
    # The max_model_len of a config that was not asked for. It may be cut to what fits.
    usual_context: int | None = None

    @property
    def named_adapters(self) -> dict[str, str]:
        return dict(module.split("=", 1) for module in self.lora_modules)

    @property
    def adapter_paths(self) -> list[str]:
        """Every adapter, in the order of their numbers, which start from 1."""
        return [*filter(None, [self.lora]), *self.named_adapters.values()]

    def adapter_number(self, name: str | None) -> int:
        """Returns the number of a named adapter, or else of the one for every request. 0 is the base model."""
        names, first = list(self.named_adapters), int(bool(self.lora))
        if name is not None and name not in names:
            raise InputError(
                f"There is no adapter '{shorten(name)}'. lora_modules has {', '.join(names) or 'none'}.", "model"
            )
        return first if name is None else first + 1 + names.index(name)

    def with_adapters_at(self, place: Callable[[str], str]) -> "Settings":
        """Returns the settings with each adapter's path changed."""
        modules = tuple(f"{name}={place(path)}" for name, path in self.named_adapters.items())
        return replace(self, lora=self.lora and place(self.lora), lora_modules=modules)

    @property
    def first_api_key(self) -> str | None:
        """What a client with these settings sends."""
        return next(iter(self.server.get("api_key", ())), None)

    @property
    def may_draft(self) -> bool:
        """Says whether a draft model or a multi-token head may be used."""
        return self.enable_speculation is not False and self.num_speculative_tokens > 0

    def for_device(self, kind: str) -> "Settings":
        return replace(self, **self.per_device.get(kind, {}), per_device={})
