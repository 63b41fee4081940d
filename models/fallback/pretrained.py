"""Loads transformers' own model on the host."""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from vlm.core.errors import SettingsError, summary
from vlm.devices.kernels import Kernels
from vlm.devices.quantised import expanded
from vlm.models.fallback import florence
from vlm.models.fallback.config import TransformersConfig, quietly
from vlm.models.fallback.packages import missing_package
from vlm.models.fallback.placing import weights_read_by
from vlm.models.fallback.projections import KernelLinear
from vlm.models.loading.checkpoint import Checkpoint, stored_dtypes
from vlm.models.loading.files import ModelFiles


@contextmanager
def loading(files: ModelFiles, config: TransformersConfig) -> Iterator[None]:
    """Silences transformers' bars and tables, and explains its errors."""
    try:
        with quietly():
            yield
    except (SettingsError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        advice = missing_package(error) or config.instead
        raise SettingsError(f"Cannot load '{files.name}': {summary(error)}. {advice.strip()}".strip()) from error


def load_options(config: TransformersConfig, pretrained: Any = None) -> dict[str, Any]:
    # SDPA has no soft cap on its scores, and transformers would leave that out without a word.
    is_capped = getattr(config.pretrained.get_text_config(), "attn_logit_softcapping", None)
    options = {"config": copy.deepcopy(pretrained or config.pretrained), "trust_remote_code": config.is_remote}
    return options | ({"attn_implementation": "eager"} if is_capped else {})


def without_weights() -> Any:
    from accelerate import init_empty_weights  # slow to import, and the fused route seldom needs it

    return init_empty_weights(include_buffers=False)


def build_skeleton(files: ModelFiles, config: TransformersConfig) -> Any:
    """Builds transformers' model with no weights, which names the tensors and gives their shapes."""
    # Other people's code may compute with its buffers as it builds itself.
    with loading(files, config), without_weights() if config.is_remote else torch.device("meta"):
        return config.auto_class.from_config(**load_options(config) | {"attn_implementation": "eager"}).eval()


def load_pretrained(files: ModelFiles, config: TransformersConfig, kernels: Kernels, pretrained: Any = None) -> Any:
    """Loads the model on the host, mapped from its files if the dtype allows. `pretrained` may leave parts out."""
    if config.scheme:
        return load_by_name(files, config, kernels.dtype, kernels, pretrained)
    dtypes, dtype = stored_dtypes(files.weights()), kernels.weight_dtype or kernels.dtype
    options = load_options(config, pretrained)
    if config.needs_quantiser:
        options["device_map"] = {"": kernels.device}
    elif len(dtypes) == 1 and not kernels.weight_dtype and dtype == torch.float32:
        (dtype,) = dtypes  # it is widened later, one module at a time
    with loading(files, config):
        model, report = from_pretrained(files, config, dtype=dtype, output_loading_info=True, **options)
        if dtype != kernels.dtype and not config.needs_quantiser:
            _widen_buffers(model, config, pretrained)
    # An encoder's pooler is a head for another task.
    if missing := [name for name in report["missing_keys"] if config.architecture.generates or "pooler" not in name]:
        raise SettingsError(f"The weights in {files.folder} lack {min(missing)}, which config.json calls for.")
    return model.eval().requires_grad_(False)


def from_pretrained(files: ModelFiles, source: TransformersConfig, **options: Any) -> Any:
    if not source.is_florence_original:
        return source.auto_class.from_pretrained(files.folder, **options)
    return transformers.Florence2ForConditionalGeneration.from_pretrained(
        None, state_dict=florence.converted_weights(files), **options
    )


def load_by_name(
    files: ModelFiles, config: TransformersConfig, dtype: torch.dtype, kernels: Kernels | None, pretrained: Any = None
) -> Any:
    """Loads a checkpoint that transformers cannot. Quantised linear layers stay so on the kernels, if there are any."""
    with loading(files, config), without_weights():
        model = config.auto_class.from_config(**load_options(config, pretrained), dtype=dtype)
    checkpoint, tied = open_checkpoint(files, config, model), model.all_tied_weights_keys
    for path, module in list(model.named_modules()):
        for name, child in list(module.named_children()) if kernels else ():
            own = f"{path}.{name}".lstrip(".")
            if (
                kernels
                and type(child) is nn.Linear
                and checkpoint.is_quantised(own)
                and name not in weights_read_by(module.__class__)
            ):
                bias = None if child.bias is None else checkpoint.read(f"{own}.bias", child.bias.shape)
                linear = kernels.decoder_linear(checkpoint.matrix(own, child.weight.shape), bias)
                setattr(module, name, KernelLinear(linear, kernels, child))
    for name, empty in model.state_dict().items():
        path, _, ending = name.rpartition(".")
        if name in tied and not (checkpoint.has(name) or checkpoint.is_quantised(path)):
            name = tied[name]
        stored = (
            _experts(checkpoint, path, ending, empty)
            if path.endswith(".experts")
            else checkpoint.read(name, empty.shape)
        )
        model.get_submodule(path).load_state_dict({ending: stored.to(empty.dtype)}, strict=False, assign=True)
    return model.eval().requires_grad_(False)


def _experts(checkpoint: Checkpoint, module: str, ending: str, like: Tensor) -> Tensor:
    (count, outputs, inputs), is_down = like.shape, ending == "down_proj"
    inner, width = (inputs, outputs) if is_down else (outputs // 2, inputs)
    each = checkpoint.experts(module, (count, inner, width), range(inner), is_down)
    return torch.stack([torch.cat([expanded(part).to(like.dtype) for part in parts]) for parts in each])


def current_names(model: Any) -> Callable[[str], str]:
    """Returns what gives the model's name for a stored tensor, which may be that of an earlier release."""
    rules = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
    modules, prefix = dict(model.named_modules()), model.base_model_prefix

    def is_known(name: str) -> bool:
        if "." not in name:
            return hasattr(model, name)
        return re.sub(r"(?<=\.experts)\.\d+\..*|\.?[^.]*$", "", name) in modules

    def rename(stored: str) -> str:
        renamed = str(rename_source_key(stored, rules, [])[0])
        return next(
            filter(is_known, (stored, renamed, f"{prefix}.{renamed}", renamed.removeprefix(f"{prefix}."))), renamed
        )

    return rename


def open_checkpoint(files: ModelFiles, config: TransformersConfig, model: Any) -> Checkpoint:
    return Checkpoint(files.weights(), current_names(model), scheme=config.scheme)


def _widen_buffers(model: Any, config: TransformersConfig, pretrained: Any) -> None:
    """Scales and tables that a model computes for itself were rounded to the checkpoint's dtype."""
    with without_weights():
        twin = config.auto_class.from_config(**load_options(config, pretrained), dtype=torch.float32)
    for path, exact in twin.named_modules():
        for name in exact._non_persistent_buffers_set:
            setattr(model.get_submodule(path), name, getattr(exact, name))
