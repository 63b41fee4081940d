"""The settings of `vlm serve`, of pooling and of `vlm ocr`."""

import json
from dataclasses import dataclass
from typing import Any

from vlm.core.options import option
from vlm.core.values import BOOLEAN, MAPPING, SIZE, TEXT, TEXTS, ValueType, choice, integer, number


def _names(value: object) -> tuple[str, ...]:
    """Repeated, separated by commas, or a JSON list, as each of the other servers has it."""
    groups = (json.loads(text) if text.startswith('["') else text.split(",") for text in TEXTS.parse(value))
    return tuple(TEXT.parse(name.strip()) for group in groups for name in group)


NAMES = ValueType.of_function("NAMES", "one or more names", _names, repeatable=True)
_KEYS = ValueType.of_function("KEY", "non-empty text", lambda value: tuple(TEXTS.parse(value)), repeatable=True)


@dataclass(frozen=True)
class ServerSettings:
    """The options of `vlm serve`."""

    host: str = option(
        TEXT, "127.0.0.1", "The address to listen on. 0.0.0.0 opens the server to the network.", short="-H"
    )
    port: int = option(integer(0, 65535), 8000, "The port to listen on; 0 takes a free one.", short="-P")
    uds: str | None = option(TEXT, None, "Listen on this Unix socket instead.")
    root_path: str | None = option(TEXT, None, "The path prefix that a proxy in front strips.")
    ssl_certfile: str | None = option(TEXT, None, "Serve HTTPS with this certificate.")
    ssl_keyfile: str | None = option(TEXT, None, "The certificate's key.")
    api_key: tuple[str, ...] = option(_KEYS, (), "Ask for this bearer key, except on probes and the page. Repeatable.")
    api_key_file: str | None = option(TEXT, None, "A YAML file of named keys, each with its rate limits.")
    share_files_between_keys: bool = option(
        BOOLEAN, False, "Let every key see all files, batches and stored responses."
    )
    share_cache_between_keys: bool = option(BOOLEAN, False, "Let one key's cached prompts and images serve another's.")
    served_model_name: tuple[str, ...] = option(NAMES, (), "Answer only to these model names.", "model_names")
    allowed_origins: tuple[str, ...] = option(NAMES, (), "Web origins that may call the server (CORS), or *.")
    allowed_local_media_path: str | None = option(TEXT, None, "Let requests read images in this folder.")
    allowed_media_domains: tuple[str, ...] = option(
        NAMES, (), "Fetch images only from these hosts, private ones too. Unset: any public address."
    )
    trust_request_chat_template: bool = option(BOOLEAN, False, "Let a request bring its own chat template.")
    allow_runtime_lora_updating: bool = option(BOOLEAN, False, "Let requests load and unload adapters.")
    default_chat_template_kwargs: dict[str, Any] | None = option(
        MAPPING, None, "Variables for the chat template, unless a request sets them."
    )
    max_request_size: int = option(SIZE, 256 * 1024**2, "The largest request body.")
    response_store_size: int = option(SIZE, 256 * 1024**2, "The memory for conversations that /v1/responses keeps.")
    max_waiting_requests: int = option(
        integer(1), 4096, "Answer 429 once this many requests wait.", "max_num_queued_reqs"
    )
    max_logprobs: int = option(integer(-1), 20, "The most log-probabilities a token that a request may ask for.")
    max_total_logprobs: int = option(
        integer(1), 350_000, "The most log-probabilities that a request with several answers could be sent."
    )
    batch_dir: str | None = option(
        TEXT, None, "Where uploaded files and batches are kept. Unset: ~/.local/share/vlm/batches/MODEL-PORT."
    )
    batch_dir_size: int = option(SIZE, 20 * 1024**3, "Refuse uploads and new batches once that folder holds this much.")
    max_loaded_models: int | None = option(integer(1), None, "Of several, keep this many loaded. Unset: all that fit.")
    unload_timer: float | None = option(
        number(0, exclusive=True), None, "Free the model after this many idle seconds. The next request loads it."
    )
    shutdown_timeout: float = option(number(0), 60.0, "After SIGTERM, requests have this many seconds to finish.")
    log_format: str = option(choice("text", "json"), "text", "text, or json for an object on each line.")
    preload: bool = option(BOOLEAN, False, "Download and load the model, then exit.")
    log_level: str = option(
        choice("debug", "info", "warning", "error", trace="debug", critical="error"),
        "info",
        "debug, info (a line for each request), warning or error.",
        "uvicorn_log_level",
        short="-L",
    )

    controller_address: str | None = option(TEXT, None, "Register as a worker with this FastChat controller.")
    worker_address: str | None = option(TEXT, None, "The URL by which the controller reaches this server.")
    register: bool = option(BOOLEAN, True, "Register with the controller.")
    conv_template: str | None = option(TEXT, None, "The FastChat template to hand out. Unset: the model's own.")
    limit_worker_concurrency: int | None = option(integer(1), None, "FastChat requests beyond this many wait.")


@dataclass(frozen=True)
class PoolingSettings:
    """A config's `pooling` section."""

    method: str | None = option(
        choice("last", "mean", "first", cls="first"), None, "Which tokens make an embedding.", "type", "pooling_type"
    )
    normalize: bool | None = option(BOOLEAN, None, "Scale embeddings to length 1.")
    matryoshka: bool = option(BOOLEAN, False, "The model is trained for `dimensions`, so requests may use it.")


@dataclass(frozen=True)
class OcrSettings:
    """A config's `ocr` section."""

    prompt: str = option(
        TEXT,
        "Convert this page to Markdown. Keep the headings, the reading order and the tables. Write nothing else.",
        "What the model is asked about each page.",
    )
    format: str = option(choice("markdown", "doctags", "text"), "markdown", "What the model answers in.")
    dpi: int = option(integer(10, 1200), 150, "The resolution of PDF pages.")
    max_tokens: int | None = option(integer(1), None, "The most tokens for a page. Unset: the rest of the context.")
