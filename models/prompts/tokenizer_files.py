"""Reads a tokenizer.json without transformers, into the very tokenizer that transformers would build.

transformers keeps only the vocabulary of that file for the classes that it knows, and supplies their splitting rules
itself. The reference's token ids follow those rules, so ours must too.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from vlm.core.errors import SettingsError, summary
from vlm.core.text import decode_text
from vlm.models.loading.files import read_json
from vlm.models.prompts.tokenizer import Tokenizer

_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Combining marks stay with their letters.
_QWEN3_5_WORDS = _QWEN_WORDS.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
_END = "<|endoftext|>"
AS_STORED = "TokenizersBackend"
_FOR_TRANSFORMERS = ("auto_map", "fix_mistral_regex", "split_special_tokens")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def _plain_bpe(backend: Any, falls_back_to_bytes: bool = False) -> None:
    model, backend.normalizer = backend.model, None
    model.dropout, model.unk_token, model.ignore_merges = None, None, False
    model.fuse_unk = model.byte_fallback = falls_back_to_bytes


def _gpt2(backend: Any, config: dict[str, Any]) -> dict[str, str]:
    _plain_bpe(backend)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(config.get("add_prefix_space")))
    backend.decoder = decoders.ByteLevel()
    return {"bos_token": _END, "eos_token": _END, "unk_token": _END}


def _qwen2(backend: Any, config: dict[str, Any], pattern: str = _QWEN_WORDS) -> dict[str, str]:
    _plain_bpe(backend)
    words = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(config.get("add_prefix_space")), use_regex=False)
    backend.normalizer, backend.pre_tokenizer = normalizers.NFC(), pre_tokenizers.Sequence([words, as_bytes])
    backend.decoder = decoders.ByteLevel()
    return {"eos_token": _END, "unk_token": _END, "pad_token": _END}


def _llama(backend: Any, config: dict[str, Any]) -> dict[str, str]:
    if "ByteLevel" in repr((backend.pre_tokenizer, backend.decoder)):  # Llama 3's kind, under the wrong class name
        return {}
    _plain_bpe(backend, falls_back_to_bytes=True)
    adds_space = config.get("add_prefix_space") is not False
    scheme = "never" if not adds_space else "always" if config.get("legacy") else "first"
    backend.pre_tokenizer = pre_tokenizers.Metaspace("▁", scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if adds_space else steps)
    return {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


def _gemma(backend: Any, config: dict[str, Any]) -> dict[str, str]:
    _plain_bpe(backend, falls_back_to_bytes=True)
    backend.model.unk_token = _content(config.get("unk_token")) or "<unk>"
    backend.normalizer, backend.pre_tokenizer = (
        normalizers.Replace(" ", "▁"),
        pre_tokenizers.Split(" ", "merged_with_previous"),
    )
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")}


# Each sets its class's rules on the back end, and returns the special tokens that the class names by default.
_CLASSES: dict[str | None, Callable[[Any, dict[str, Any]], dict[str, str]]] = {
    "GPT2Tokenizer": _gpt2,
    "Qwen2Tokenizer": _qwen2,
    "Qwen3_5Tokenizer": partial(_qwen2, pattern=_QWEN3_5_WORDS),
    "GemmaTokenizer": _gemma,
    "LlamaTokenizer": _llama,
    **dict.fromkeys((AS_STORED, "PreTrainedTokenizer"), lambda *_: {}),
}


def read_tokenizer(folder: Path, class_name: str | None = None) -> Tokenizer | None:
    """Returns None for a tokenizer that only transformers can build: another class, or files that disagree.

    For some model types, transformers overrules the class that the files name. `class_name` is its choice.
    """
    config = read_json(folder / "tokenizer_config.json")
    declared = str(config.get("tokenizer_class") or "").removesuffix("Fast")
    if not declared or (name := class_name or declared) not in _CLASSES or any(map(config.get, _FOR_TRANSFORMERS)):
        return None
    try:
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception:  # it is missing or damaged, and transformers knows other files and better messages
        return None
    if not isinstance(backend.model, tokenizers.models.BPE) or has_wrong_pattern(folder):
        return None
    if "added_tokens_decoder" not in config:  # then the older files count too
        config |= read_json(folder / "special_tokens_map.json")
        if any(backend.token_to_id(text) != i for text, i in read_json(folder / "added_tokens.json").items()):
            return None
    named = _named_tokens(_CLASSES[name](backend, config) | config)
    if not _has_every_added_token(backend, config, named):
        return None
    template = stored_template(folder) or config.get("chat_template")
    return Tokenizer(
        backend, named, {t["name"]: t["template"] for t in template} if type(template) is list else template
    )


def has_wrong_pattern(folder: Path) -> bool:
    """Says whether this is a Mistral that was published with another model's rule for splitting words."""
    config = read_json(folder / "config.json")
    is_old = str(config.get("transformers_version") or "4.").startswith("4.")
    if not (is_old and config.get("model_type") in ("mistral", "mistral3", "pixtral")):
        return False
    steps = (read_json(folder / "tokenizer.json").get("pre_tokenizer") or {}).get("pretokenizers") or [{}]
    return "'s|'t" in steps[0].get("pattern", {}).get("Regex", "")


def stored_template(folder: Path) -> str | None:
    """Returns the content of chat_template.jinja, if there is one."""
    path = folder / "chat_template.jinja"
    try:
        return decode_text(path.read_bytes()) if path.is_file() else None
    except (OSError, ValueError) as error:
        raise SettingsError(f"The chat template {path} {summary(error)}.") from None


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    extra = config.get("extra_special_tokens")
    given = {name: token for name, token in config.items() if name.endswith("_token")}
    texts = {name: _content(token) for name, token in (given | (extra if isinstance(extra, dict) else {})).items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _has_every_added_token(backend: Any, config: dict[str, Any], named: dict[str, str]) -> bool:
    """Says whether tokenizer.json already has the tokens that transformers would add from the other files."""
    added = {
        str(token_id): {"content": token.content, **{flag: getattr(token, flag) for flag in _FLAGS}}
        for token_id, token in backend.get_added_tokens_decoder().items()
    }
    lists = (config.get(f"{kind}_special_tokens") for kind in ("additional", "extra"))
    listed = {_content(token) for tokens in lists if isinstance(tokens, list) for token in tokens}
    return (
        config.get("added_tokens_decoder", added) == added
        and listed <= {token["content"] for token in added.values()}
        and set(named.values()) <= {token["content"] for token in added.values() if token["special"]}
    )
