"""Text to tokens and back, with a way to keep typed text from forming control tokens."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tokenizers import normalizers, pre_tokenizers
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from vlm.core.errors import InputError, SettingsError, summary
from vlm.models.packages import missing_package

# Unicode non-characters. One of them inside a control token's text stops the match, and is then removed: by the
# normaliser, or, for tokens that are matched after the normaliser has run, by the pre-tokenizer.
INVISIBLE = "\ufdd0"
_LATE_INVISIBLE = "\ufdd1"
_BYTE_OF_SYMBOL = {symbol: byte for byte, symbol in bytes_to_unicode().items()}


def load_transformers_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise SettingsError(
            f"Cannot load the tokenizer in {folder}. {missing_package(error) or summary(error) + '.'}"
        ) from error
    # Without its vocabulary file, transformers quietly builds a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 3:
        raise SettingsError(f"{folder} has no tokenizer files. Add them, or name another tokenizer with --tokenizer.")
    return tokenizer


def visible(text: str) -> str:
    return text.replace(INVISIBLE, "").replace(_LATE_INVISIBLE, "")


class Tokenizer:
    """Safe to use from several threads: it takes over the back end, and never changes it again."""

    def __init__(self, source: Any) -> None:
        if not hasattr(source, "backend_tokenizer"):
            raise SettingsError(f"{type(source).__name__} has no `tokenizers` back end. Add a tokenizer.json.")
        self._backend = backend = source.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        self._is_byte_level = "ByteLevel" in repr(backend.decoder)
        backend.normalizer = normalizers.Sequence(_present(normalizers.Replace(INVISIBLE, ""), backend.normalizer))
        late_split = pre_tokenizers.Split(_LATE_INVISIBLE, "removed")
        backend.pre_tokenizer = pre_tokenizers.Sequence(_present(late_split, backend.pre_tokenizer))
        added = backend.get_added_tokens_decoder()
        self.added = {token.content: token for token in added.values()}
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self.named_tokens: dict[str, str] = dict(source.special_tokens_map)
        self.eos_token_id: int | None = source.eos_token_id

    def lacks_start(self, text: str) -> bool:
        start = self.named_tokens.get("bos_token")
        return not (start and text.startswith(start))

    def encode(self, text: str, add_special_tokens: bool | None = False) -> list[int]:
        """None adds the start token unless the text begins with it."""
        if add_special_tokens is None:
            add_special_tokens = self.lacks_start(text)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"The prompt is not valid Unicode at character {error.start}. Use UTF-8.") from None
        # The batch call gives up the GIL, so a long prompt does not stall the engine.
        return list(self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self._backend.decode(token_ids, skip_special_tokens=False))

    def definition(self) -> tuple[str, int]:
        """The tokenizer as JSON, and its number of tokens."""
        return self._backend.to_str(), self._backend.get_vocab_size()

    def token_name(self, token_id: int) -> str:
        return str(self._backend.id_to_token(token_id) or "")

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds in the middle of a text, even if that is part of a character."""
        name = self.token_name(token_id)
        if name in self.added:
            return name.encode()
        if self._is_byte_level:
            return bytes(_BYTE_OF_SYMBOL.get(symbol, ord("?")) for symbol in name)
        if re.fullmatch("<0x[0-9A-F]{2}>", name):
            return bytes.fromhex(name[3:5])
        return name.replace("▁", " ").encode()


class Escaper:
    """Rewrites text so that the given control tokens in it are tokenised as the plain characters they are made of."""

    def __init__(self, tokenizer: Tokenizer, control_tokens: Iterable[str]) -> None:
        self._escaped = {
            text: text[0] + (_LATE_INVISIBLE if tokenizer.added[text].normalized else INVISIBLE) + text[1:]
            for text in control_tokens
            if len(text) > 1 and text in tokenizer.added
        }
        self._pattern = re.compile("|".join(map(re.escape, sorted(self._escaped, key=len, reverse=True))) or "(?!)")

    def __call__(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._pattern.sub(lambda match: self._escaped[match[0]], value)
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        return [self(item) for item in value] if isinstance(value, list | tuple) else value


def _present(*steps: Any) -> list[Any]:
    return [step for step in steps if step is not None]
