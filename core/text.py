"""Text as people save it, and quantities as people read them."""

import json


def encoding_of(opening: bytes, given: str | None = None) -> str:
    """Returns the encoding that the user named, unless the first bytes show UTF-16, UTF-32 or a byte order mark."""
    shown = json.detect_encoding(opening)
    return given if given and shown == "utf-8" else shown


def not_text(given: str | None) -> str:
    """Ends a sentence about text that --encoding could name, and that did not decode."""
    if given:
        return f"is not {given} text. Name another --encoding."
    return "is not UTF-8 text. Save it as UTF-8, or name its encoding, as in --encoding cp1252 or --encoding gbk."


def decode_text(data: bytes, encoding: str | None = None) -> str:
    """Decodes UTF-8, UTF-16, UTF-32 or `encoding`, with plain newlines. Raises a ValueError that ends a sentence."""
    try:
        text = data.decode(encoding_of(data, encoding))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"is not {encoding or 'UTF-8'} text (line {line}). Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def format_size(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.0f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"


def pairs(values: dict[str, str]) -> str:
    return ", ".join(f"{name} {value}" for name, value in values.items())


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
