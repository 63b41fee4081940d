"""Reads a model's config with transformers, and decides its route."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import transformers
from transformers.models.auto import modeling_auto
from transformers.utils import logging as transformers_logging

from vlm.configs.settings import Settings
from vlm.core.errors import SettingsError, summary
from vlm.devices.layers import Heads
from vlm.models.architecture import Architecture, eos_token_ids, model_sampling, usable_context
from vlm.models.fallback import florence
from vlm.models.fallback.packages import missing_package, require_quantiser
from vlm.models.fallback.routes import choose_route
from vlm.models.loading.configs import Unsupported
from vlm.models.loading.files import ModelFiles, read_json
from vlm.models.loading.originals import replacement
from vlm.models.loading.schemes import Scheme, method_of, quantisation_config, read_scheme

_VISION, _CAUSAL, _SEQ2SEQ, _ENCODER = (
    "AutoModelForImageTextToText",
    "AutoModelForCausalLM",
    "AutoModelForSeq2SeqLM",
    "AutoModel",
)
_SCORER = "AutoModelForSequenceClassification"
_DUAL_ENCODERS = ("clip", "siglip")
_UNKNOWN_CONTEXT = 8192


@dataclass(frozen=True)
class TransformersConfig:
    """A model's architecture, with what transformers needs to build it."""

    architecture: Architecture
    pretrained: Any  # transformers' own config
    auto_class: Any
    is_remote: bool  # it runs the checkpoint's own code
    has_vision: bool
    route_reason: str | None  # why it takes no faster route
    scheme: Scheme | None  # if it is quantised in a form that we unpack ourselves
    instead: str = ""  # for a model that runs its own code, a sentence that names one which needs none
    is_florence_original: bool = False

    @property
    def needs_quantiser(self) -> bool:
        """Whether it is quantised in a form that only another package can run."""
        return self.architecture.is_prequantised and not self.scheme


@contextmanager
def quietly() -> Iterator[None]:
    """Silences transformers' bars, tables and warnings, some of which are about its own defaults."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.disable_progress_bar()
    transformers_logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)


@quietly()
def read_config(files: ModelFiles, settings: Settings) -> TransformersConfig:
    stored = read_json(files.folder / "config.json")
    is_florence_original = florence.is_original(stored)
    loader, is_remote = (_VISION, False) if is_florence_original else _loader(stored, files, settings)
    quantised = quantisation_config(stored)
    scheme = _scheme(quantised, files) if quantised else None
    try:
        if is_florence_original:
            config = florence.converted_config(stored, files.folder)
        else:
            config = transformers.AutoConfig.from_pretrained(files.folder, trust_remote_code=is_remote)
        if stored.get("model_type") == "glm4v" and "text_config" not in stored:  # transformers drops its flat keys
            flat = {
                name: value
                for name, value in stored.items()
                if name not in ("model_type", "architectures", "vision_config")
            }
            config.text_config = type(config.text_config)(**flat)
    except Exception as error:
        advice = missing_package(error) or _instead_of(files, stored)
        raise SettingsError(
            f"Cannot read the config.json of '{files.name}': {summary(error)}. {advice.strip()}".strip()
        ) from error
    for section in (config, config.get_text_config()) if scheme else ():
        vars(section).pop("quantization_config", None)
    has_image_files = any((files.folder / f"{prefix}processor_config.json").is_file() for prefix in ("pre", ""))
    has_vision = has_image_files if is_remote else loader == _VISION
    generates = loader != _ENCODER or (is_remote and not (files.folder / "modules.json").is_file())
    # InternVL's code has its decoder's config under a name that transformers does not look for.
    text = getattr(config, "llm_config", None) or config.get_text_config()
    folder = files.folder if generates else files.with_pooling_files()
    obstacles = {
        "it runs its own code": is_remote,
        "it is an encoder": not generates,
        "it is an encoder-decoder": config.is_encoder_decoder or getattr(text, "is_encoder_decoder", False),
        "it has cross-attention": getattr(text, "cross_attention_layers", None),
    }
    obstacle = next((why for why, holds in obstacles.items() if holds), None)
    route, reason = choose_route(config, has_vision, obstacle, settings.route, bool(settings.lora))
    generation, dtype = read_json(files.folder / "generation_config.json"), config.dtype or text.dtype
    longest = _number(text, "max_position_embeddings", settings.max_model_len or _UNKNOWN_CONTEXT)
    trained_length = read_json(folder / "sentence_bert_config.json").get("max_seq_length")
    has_head = any(name.endswith("ForSequenceClassification") for name in stored.get("architectures") or ())
    scores_pairs = has_head and not generates and not is_remote and config.num_labels == 1
    architecture = Architecture(
        model_type=config.model_type,
        route=route,
        layers=_number(text, "num_hidden_layers", 1),
        width=_number(text, "hidden_size", 64),
        heads=_heads(text),
        vocab_size=text.vocab_size,
        context=usable_context(longest, getattr(text, "rope_parameters", None) or {}, settings, trained_length),
        checkpoint_dtype=dtype and str(dtype).removeprefix("torch."),
        eos_token_ids=eos_token_ids(generation, getattr(text, "eos_token_id", None)),
        sampling=model_sampling(generation, files.folder),
        generates=generates,
        is_encoder_decoder=bool(config.is_encoder_decoder),
        scores_pairs=scores_pairs,
        is_dual=config.model_type in _DUAL_ENCODERS,
        stored_bits=min(scheme.bits) if scheme else 4 if quantised else None,  # 4 is the least that others take
        stored_activations=scheme.activations if scheme else None,
    )
    auto_class, instead = (
        getattr(transformers, _SCORER if scores_pairs else loader),
        _instead_of(files, stored) if is_remote else "",
    )
    return TransformersConfig(
        architecture, config, auto_class, is_remote, has_vision, reason, scheme, instead, is_florence_original
    )


def _instead_of(files: ModelFiles, stored: dict[str, Any]) -> str:
    return replacement(files.name, *stored.get("architectures") or (), str(stored.get("model_type")))


def _loader(stored: dict[str, Any], files: ModelFiles, settings: Settings) -> tuple[str, bool]:
    """Returns the name of the Auto class, and whether it is to run the checkpoint's code."""
    model_type, classes = stored.get("model_type"), stored.get("architectures") or []
    own = next((name for name in (_VISION, _CAUSAL, _SEQ2SEQ, _ENCODER) if name in stored.get("auto_map", {})), None)
    known = {
        _VISION: modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        _SEQ2SEQ: modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        _ENCODER: modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,  # BERT is listed as a causal model too
        _CAUSAL: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    }
    native = next((name for name, types in known.items() if model_type in types), None)
    native = _ENCODER if model_type in _DUAL_ENCODERS else native
    # First releases that share their type's name with the converted checkpoints.
    is_original = "mm_vision_tower" in stored or (own and "dim_embed" in stored.get("vision_config", {}))
    if (
        own
        and settings.trust_remote_code
        and (is_original or not native or not all(hasattr(transformers, c) for c in classes))
    ):
        return own, True
    if native and not is_original and (not own or all(hasattr(transformers, name) for name in classes)):
        return native, False
    if own:
        problem = "needs its own code. If you trust its authors, add --trust-remote-code."
    elif is_original:
        problem = "is in its authors' own layout, which needs their package."
    else:
        problem = (
            f"is of type '{model_type}', which is no language model that transformers {transformers.__version__} knows."
        )
    raise SettingsError(f"'{files.name}' {problem}{_instead_of(files, stored)}")


def _scheme(quantised: dict[str, Any], files: ModelFiles) -> Scheme | None:
    """Returns None for a scheme that transformers runs with a package that is installed."""
    try:
        return read_scheme(quantised)
    except Unsupported as reason:
        require_quantiser(files.name, method_of(quantised), str(reason))
        return None


def _number(config: Any, name: str, default: int) -> int:
    try:
        value = getattr(config, name)
    except Exception:  # some configs raise for what varies by layer
        return default
    return value if isinstance(value, int) and value > 0 else default


def _heads(text: Any) -> Heads:
    """Returns the heads: exact on the fused route, elsewhere a guess for the start-up check and the budget."""
    query = _number(text, "num_attention_heads", 1)
    size = _number(text, "head_dim", _number(text, "hidden_size", 64) // query)
    return Heads(query, _number(text, "num_key_value_heads", query), size)
