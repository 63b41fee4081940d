"""Text as people save it, and quantities as people read them."""

import codecs

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def encoding_of(opening: bytes) -> str:
    return next((name for bom, name in _BOMS if opening.startswith(bom)), "utf-8-sig")


def decode_text(data: bytes) -> str:
    """UTF-8, or whatever a byte order mark says, with plain newlines. Raises a ValueError that ends a sentence."""
    try:
        text = data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"is not UTF-8 text (line {line}). Save it as UTF-8.") from None
    if "\0" in text:
        raise ValueError("holds NUL bytes, so it is binary or UTF-16 with no byte order mark. Save it as UTF-8.")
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
