"""Text to tokens and back, with a way to keep typed text from forming control tokens."""

import re
import threading
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any, Self

from tokenizers import normalizers, pre_tokenizers
from tokenizers.decoders import DecodeStream

from vlm.core.errors import InputError, SettingsError

# Unicode non-characters. One of them inside a control token's text stops the match, and is then removed: by the
# normaliser, or, for tokens that are matched after the normaliser has run, by the pre-tokenizer.
INVISIBLE = "\ufdd0"
_LATE_INVISIBLE = "\ufdd1"
# Byte-level vocabularies write a printable byte as itself, and the others in turn as the letters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_SYMBOL = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + number): byte for number, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))
}
_LONG_TEXT, _LONG_TEXT_TURN = 2**18, threading.Lock()  # each character takes over 100 bytes while it is tokenised


def visible(text: str) -> str:
    return text.replace(INVISIBLE, "").replace(_LATE_INVISIBLE, "")


class Tokenizer:
    """Encodes and decodes text. It takes over its back end, and once set up is safe from several threads."""

    def __init__(self, backend: Any, named_tokens: dict[str, str], chat_template: Any) -> None:
        self._backend, self.named_tokens, self.chat_template = backend, named_tokens, chat_template
        backend.no_truncation()
        backend.no_padding()
        self._is_byte_level = "ByteLevel" in repr(backend.decoder)
        backend.normalizer = normalizers.Sequence(_present(normalizers.Replace(INVISIBLE, ""), backend.normalizer))
        late_split = pre_tokenizers.Split(_LATE_INVISIBLE, "removed")
        backend.pre_tokenizer = pre_tokenizers.Sequence(_present(late_split, backend.pre_tokenizer))
        self.eos_token_id: int | None = backend.token_to_id(named_tokens.get("eos_token", ""))
        self._read_added_tokens()

    @classmethod
    def of_transformers(cls, source: Any) -> Self:
        if not hasattr(source, "backend_tokenizer"):
            raise SettingsError(f"{type(source).__name__} has no `tokenizers` back end. Add a tokenizer.json.")
        return cls(source.backend_tokenizer, dict(source.special_tokens_map), source.chat_template)

    def special_id(self, text: str) -> int:
        """Returns the id of a special token, after adding the token if the files lack it. Call it only in set-up."""
        if text not in self.added:
            self._backend.add_special_tokens([text])
            self._read_added_tokens()
        return int(self._backend.token_to_id(text))

    def _read_added_tokens(self) -> None:
        added = self._backend.get_added_tokens_decoder()
        self.added = {token.content: token for token in added.values()}
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)

    def agrees_with(self, other: "Tokenizer") -> bool:
        """Says whether ordinary text has the same token ids in both. Their added tokens may differ."""
        ours, theirs = (each._backend.get_vocab(with_added_tokens=False) for each in (self, other))
        return all(name in self.added or name in other.added for name, _ in ours.items() ^ theirs.items())

    def lacks_start(self, text: str) -> bool:
        start = self.named_tokens.get("bos_token")
        return not (start and text.startswith(start))

    def encode(self, text: str, add_special_tokens: bool | None = False) -> list[int]:
        """Returns the token ids. With None, it adds the start token unless the text begins with it."""
        if add_special_tokens is None:
            add_special_tokens = self.lacks_start(text)
        _check_unicode(text)
        # The batch call gives up the GIL, so a long prompt does not stall the engine.
        with _LONG_TEXT_TURN if len(text) > _LONG_TEXT else nullcontext():
            return list(self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def continuation(self, text: str) -> list[int]:
        """Returns the tokens that the text has in the middle of an answer, where no space is put before it."""
        anchor = "a" if text.startswith(" ") else "\n"
        before, whole = (self._backend.encode(one, add_special_tokens=False).ids for one in (anchor, anchor + text))
        return list(whole[len(before) :]) if whole[: len(before)] == before else self.encode(text)

    def encode_pair(self, first: str, second: str) -> tuple[list[int], list[int]]:
        """Returns two texts as a cross-encoder reads them, and which of them each token belongs to."""
        _check_unicode(first + second)
        (encoded,) = self._backend.encode_batch_fast([(first, second)])
        return list(encoded.ids), list(encoded.type_ids)

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self._backend.decode(token_ids, skip_special_tokens=False))

    def decode_next(self, stream: DecodeStream, token_id: int) -> str | None:
        """Returns the text that a token adds to a stream, or None while that ends within a character."""
        return stream.step(self._backend, token_id)

    def definition(self) -> str:
        """Returns the tokenizer as JSON."""
        return str(self._backend.to_str())

    @property
    def size(self) -> int:
        return int(self._backend.get_vocab_size())

    def token_name(self, token_id: int) -> str:
        return str(self._backend.id_to_token(token_id) or "")

    def token_bytes(self, token_id: int) -> bytes:
        """Returns what the token adds in the middle of a text, even if that is part of a character."""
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


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"The prompt is not valid Unicode at character {error.start}. Use UTF-8.") from None


def _present(*steps: Any) -> list[Any]:
    return [step for step in steps if step is not None]
