"""Writes a tiny random-weight checkpoint of any transformers model type, for `vlm doctor` and the tests.

Widths and depths shrink. The image geometry mostly stays the type's own, so its default processor fits it.
"""

import importlib.util
import inspect
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock, patch

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from vlm.models.fallback.tiny_recipes import Recipe

HAS_TORCHVISION = importlib.util.find_spec("torchvision") is not None
_SIZES = {
    64: """hidden_size d_model n_embd embed_dim out_hidden_size projection_dim projector_hidden_size word_embed_proj_dim
        vision_output_dim text_hidden_size""",
    96: """intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim mlp_dim d_ff alignment_intermediate_size
        projection_intermediate_size""",
    32: "moe_intermediate_size shared_expert_intermediate_size output_channels",
    16: "head_dim d_kv global_head_dim linear_key_head_dim linear_value_head_dim query_pre_attn_scalar",
    4: """num_attention_heads num_heads n_head attention_heads encoder_attention_heads decoder_attention_heads
        linear_num_value_heads num_experts num_local_experts n_routed_experts moe_num_experts""",
    2: """num_hidden_layers depth n_layer num_layers encoder_layers decoder_layers num_decoder_layers
        num_key_value_heads linear_num_key_heads num_experts_per_tok moe_topk""",
    12: "sliding_window",
    8: "hidden_size_per_layer_input",
    512: "vocab_size vocab_size_per_layer_input",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
_NAMED = """image video audio boi eoi boa eoa start_image end_image context_image vision_start vision_end image_wrapper
    eof image_start image_end video_start video_end slice_start slice_end image_id_start image_id_end image_thumbnail
    img_line_break image_boundary image_break end_of_utterance global_image"""
TOKENS = {f"{name}_token": f"<{name}>" for name in _NAMED.split()}


def randomised(model_class: Any, config: Any, dtype: torch.dtype) -> Any:
    """Makes a model with weights large enough for sharp attention. Flat attention would hide a wrong mask."""
    torch.manual_seed(0)
    model = model_class.from_config(config)
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            parameter.data.normal_(0, 1.5 * parameter[0].numel() ** -0.5)
        else:
            parameter.data.normal_(0 if name.endswith("bias") else 1, 0.2)
        if config.model_type.startswith("gemma4") and name.endswith("k_norm.weight"):
            parameter.data /= 2  # its scores are not scaled, and any sharper, float32 itself would be off by 1e-4
    for name, buffer in model.named_buffers():  # Gemma 4 stores these
        if name.endswith(("layer_scalar", "std_bias", "std_scale")):
            buffer.normal_(1, 0.2)
        elif name.endswith(("put_min", "put_max")):
            buffer.fill_(2 if name.endswith("max") else -1.5)
    return model.to(dtype)


def _shrunk(stored: dict[str, Any], ids: dict[str, int]) -> dict[str, Any]:
    small = {}
    for name, value in stored.items():
        if name == "per_layer_config":
            continue
        if isinstance(value, dict):
            value = _shrunk(value, ids)
        elif name in _SIZE_OF and isinstance(value, int) and value > 0:
            value = _SIZE_OF[name]
        elif str(name).endswith(("_token_id", "_token_index", "_patch_id")) and value is not None:
            value = ids.get(name.rpartition("_")[0], ids["pad_token"] if name.startswith("pad") else 500)
        elif name == "layer_types" and value:
            value = [*dict.fromkeys(value), value[0]][:2]
        small[name] = value
    return small


def _widened(stored: dict[str, Any], times: int) -> dict[str, Any]:
    """Makes every head so many times as large."""
    wide = dict(stored)
    for name, value in stored.items():
        if isinstance(value, dict):
            wide[name] = _widened(value, times)
        elif name == "mrope_section":
            wide[name] = [size * times for size in value]
        elif _SIZE_OF.get(name) in (16, 64) and isinstance(value, int):
            wide[name] = value * times
    return wide


def _merged(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    inner = {
        k: _merged(base[k], v) for k, v in overrides.items() if isinstance(v, dict) and isinstance(base.get(k), dict)
    }
    return base | overrides | inner


def _tokenizer(extra: Sequence[str], words: Sequence[str]) -> Any:
    """One token a byte. With `words` it is like SentencePiece: those are plain tokens, and text gains a leading one."""
    vocabulary = {text: index for index, text in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), *words])}
    backend = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    steps = [pre_tokenizers.Split(word, "isolated") for word in words]
    backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    if words:
        backend.normalizer = normalizers.Prepend("_")
    usual = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    tokenizer = transformers.TokenizersBackend(tokenizer_object=backend, extra_special_tokens=TOKENS, **usual)
    tokenizer.add_tokens(list(extra), special_tokens=True)
    return tokenizer


def _processor(model_type: str, tokenizer: Any, recipe: Recipe) -> Any:
    kind = getattr(transformers, recipe.get("processor_class") or PROCESSOR_MAPPING_NAMES[model_type])
    backends = IMAGE_PROCESSOR_MAPPING_NAMES[recipe.get("images_like", model_type)]
    images = getattr(transformers, backends.get(recipe.get("backend", "pil")) or backends["torchvision"])(
        **recipe.get("images", {})
    )
    parts, accepted = {"image_processor": images, "tokenizer": tokenizer}, inspect.signature(kind.__init__).parameters
    # The real ones need torchvision or audio libraries, and images never reach them.
    parts |= {
        name: MagicMock(valid_kwargs=None) for name in ("video_processor", "feature_extractor") if name in accepted
    }
    with patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"):
        return kind(**parts, **recipe.get("processor", {}))


def make(folder: Path, model_type: str, recipe: Recipe, head_size: int = 16) -> Any:
    """Saves the checkpoint, and returns the processor or tokenizer that it was saved from."""
    tokenizer = _tokenizer(recipe.get("tokens", ()), recipe.get("words", ()))
    has_vision = model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    processor = _processor(model_type, tokenizer, recipe) if has_vision else None
    texts = {name: getattr(tokenizer, name) for name in (*TOKENS, "bos_token", "eos_token", "pad_token")}
    if image_token := getattr(processor, "image_token", None):
        texts["image_token"] = str(image_token)
    ids = {name: tokenizer.convert_tokens_to_ids(text) for name, text in (texts | recipe.get("ids", {})).items()}
    kind = type(transformers.AutoConfig.for_model(model_type, **recipe.get("base", {})))
    stored = _shrunk(kind(**recipe.get("base", {})).to_dict(), ids)
    overrides = recipe.get("config", {})
    stored = _merged(stored, overrides(tokenizer) if callable(overrides) else overrides)
    config = kind.from_dict(_widened(stored, head_size // 16))
    loader = "ImageTextToText" if has_vision else "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
    model = randomised(getattr(transformers, f"AutoModelFor{loader}"), config, torch.bfloat16)
    model.save_pretrained(folder)
    marker = recipe.get("marker", str(getattr(processor, "image_token", "") or ""))
    tokenizer.chat_template = recipe.get("template") or (
        "{% for m in messages %}{{ m.role }}: "
        "{% for p in ([{'text': m.content}] if m.content is string else m.content) %}"
        f"{{{{ {json.dumps(marker)} if p.type == 'image' else p.text }}}}"
        "{% endfor %};{% endfor %} reply:"
    )
    tokenizer.save_pretrained(folder)
    if processor:
        processor.image_processor.save_pretrained(folder)
        settings = {"processor_class": type(processor).__name__, **recipe.get("processor", {})}
        (folder / "processor_config.json").write_text(json.dumps(settings))
    return processor or tokenizer
