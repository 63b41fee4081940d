"""From a model's files and a device to an engine. It runs on the thread that will own the device."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch

from vlm.configs.model_config import model_named
from vlm.configs.settings import Settings
from vlm.core.errors import SettingsError, VlmError
from vlm.devices.base import Device
from vlm.devices.ranks import Ranks, SplitRanks
from vlm.engine.disk_cache import DiskCache
from vlm.engine.draft_model import CachedDraftModel, DraftModel
from vlm.engine.engine import Engine
from vlm.engine.grammar.compiler import GrammarCompiler
from vlm.engine.output import StepOutput
from vlm.engine.sizing import scheduler_limits, size_engine
from vlm.models.loader import ModelLoader
from vlm.models.loading.checkpoint import Checkpoint
from vlm.models.loading.configs import Unsupported
from vlm.models.loading.files import ModelFiles, read_json
from vlm.models.model import Model, Place
from vlm.models.native.model import NativeModel
from vlm.models.native.weights import Weights

logger = logging.getLogger(__name__)


def _place(loader: ModelLoader, settings: Settings, devices: Sequence[Device], device: Device, ranks: Ranks) -> Place:
    device.make_current()
    kernels = loader.kernels(device, settings)
    if settings.dtype == "auto" and loader.architecture.overflows_float16 and "bfloat16" not in device.dtypes():
        logger.warning(
            "Slow path: this model overflows in float16 and %s has no bfloat16, so it runs in float32.", device
        )
    if settings.kv_cache_dtype != "auto" and loader.architecture.route == "plain":
        logger.warning("kv_cache_dtype has no effect on the plain route.")
    if settings.kv_cache_dtype == "int8" and loader.architecture.route == "paged":
        raise SettingsError("kv_cache_dtype int8 needs the fused route. Use float16.")
    if kernels.rounding_note:
        logger.warning("%s.", kernels.rounding_note)
    if settings.compute_dtype == "bfloat16" and "bfloat16" not in (kernels.arithmetic, kernels.tower_attention):
        logger.warning(
            "compute_dtype stays float32: bfloat16 would be slower on this CPU with the %s kernels.", kernels.name
        )
    if settings.kernels == "auto" and (note := device.kernel_note()):
        logger.warning("Slow path: %s.", note)
    # Only the fused route's steps are plain enough to record.
    checked = settings if loader.is_fused else replace(settings, enforce_eager=True)
    device.check_kernels(
        kernels, checked, loader.source.shapes(scheduler_limits(settings, devices[0]).block_size, ranks), ranks
    )
    return Place(device, kernels)


def _places(loader: ModelLoader, settings: Settings, devices: Sequence[Device], ranks: Ranks) -> list[Place]:
    loader.check_fit(devices, sum(device.memory().free for device in devices), ranks.rank, ranks.size)
    places = [_place(loader, settings, devices, device, ranks) for device in devices]
    devices[0].make_current()
    return places


def build_engine(
    loader: ModelLoader,
    grammars: GrammarCompiler,
    settings: Settings,
    devices: Sequence[Device],
    ranks: Ranks,
    on_output: Callable[[StepOutput], None],
) -> Engine:
    """Loads the model and builds its engine. With several devices, the layers are spread over them."""
    model = loader.source.load(_places(loader, settings, devices, ranks), ranks)
    draft_model = _draft_model(loader, model, settings, devices[0], ranks)  # before the cache takes what is left
    for device in devices:
        device.release_memory()
    context, disk_cache = loader.architecture.context, _disk_cache(loader, model, settings)
    return Engine(model, grammars, context, devices, settings, ranks, disk_cache, on_output, draft_model)


def _draft_model(
    loader: ModelLoader, model: Model, settings: Settings, device: Device, ranks: Ranks
) -> DraftModel | None:
    """Loads the draft model, or else takes the model's own head. No answer depends on it, so a fault is a warning."""
    sizes, draft = [loader.architecture], model.token_head if isinstance(model, NativeModel) else None
    block_size, most_tokens = scheduler_limits(settings, device).block_size, settings.num_speculative_tokens
    try:
        if settings.draft_model and not (draft and settings.draft_model == settings.model):
            if not settings.may_draft:
                raise SettingsError("speculation is off.")
            if not isinstance(model, NativeModel):
                raise SettingsError(f"the {model.route} route has no speculation.")
            own = _draft_settings(settings)
            if assistant := _assistant(loader, model, own, device, ranks):
                return DraftModel(assistant, loader.architecture.vocab_size, most_tokens)
            smaller = _smaller_loader(loader, own)
            draft = smaller.load_decoder(_places(smaller, own, [device], Ranks())[0], Ranks())
            sizes.append(smaller.architecture)
    except VlmError as error:
        logger.warning("The draft model is not used: %s", error)
    vocab_size, context = min(one.vocab_size for one in sizes), min(one.context for one in sizes)
    with torch.inference_mode():
        return CachedDraftModel(draft, vocab_size, most_tokens, context, block_size) if draft else None


def _draft_settings(settings: Settings) -> Settings:
    own: dict[str, Any] = dict.fromkeys(("revision", "tokenizer", "lora", "max_model_len", "mm_processor_kwargs"))
    own |= {"model": model_named(settings.draft_model or "", settings.max_nesting), "lora_modules": ()}
    own["quantization"] = None if settings.quantization == "checkpoint" else settings.quantization
    return replace(settings, **own)


def _assistant(target: ModelLoader, model: NativeModel, own: Settings, device: Device, ranks: Ranks) -> Model | None:
    """Loads the draft model if it is Gemma 4's assistant."""
    files = ModelFiles(own.model, None, False)
    if (stored := read_json(files.folder / "config.json")).get("model_type") != "gemma4_assistant":
        return None
    from vlm.models.native.families.gemma4_assistant import Assistant, assistant_decoder

    if ranks.size > 1:
        raise SettingsError("an assistant cannot read a split model's cache.")
    try:
        decoder = assistant_decoder(stored, model.decoder)
    except Unsupported as reason:
        raise SettingsError(f"{reason}.") from reason
    kernels = target.kernels(device, target.settings.for_device(device.kind))  # the cache's layout must be the same
    device.check_kernels(kernels, own, decoder.shapes(scheduler_limits(own, device).block_size, ranks), ranks)
    return Assistant(stored, decoder, Weights(Checkpoint(files.weights(), str), kernels), model, target.architecture)


def _smaller_loader(target: ModelLoader, own: Settings) -> ModelLoader:
    if not (loader := ModelLoader(own)).is_fused:
        raise SettingsError("it is not a native model.")
    if not loader.prompt_parts[0].agrees_with(target.prompt_parts[0]):
        raise SettingsError("its tokenizer is not the model's.")
    return loader


def _disk_cache(loader: ModelLoader, model: Model, settings: Settings) -> DiskCache | None:
    if not settings.encoder_cache_dir:
        return None
    if model.route == "plain" or not settings.enable_encoder_cache:
        logger.warning("encoder_cache_dir has no effect on the plain route, or with the encoder cache off.")
        return None
    kernels = model.kernels
    arithmetic = (
        kernels.name,
        kernels.arithmetic,
        kernels.weight_dtype,
        kernels.tower_attention,
        kernels.byte_arithmetic,
    )
    identity = repr((loader.identity(), model.route, arithmetic))
    return DiskCache(settings.encoder_cache_dir, settings.encoder_cache_dir_size, identity, kernels.device)


def follow_engine(loader: ModelLoader, settings: Settings, device: Device, ranks: SplitRanks) -> NoReturn:
    """Runs a rank other than the first. The ranks poll each other at the same points as `build_engine`."""
    model = loader.load_decoder(_places(loader, settings, [device], ranks)[0], ranks)
    device.release_memory()
    model.allocate_cache(size_engine(model, loader.architecture.context, [device], settings, ranks)[1])
    model.follow(ranks)
