"""Cuts Markdown, plain text and the JSON of `vlm ocr` into chunks by heading, each with its source and its pages."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from vlm.core.errors import InputError
from vlm.core.text import decode_text

TEXT_ENDINGS = (".md", ".markdown", ".txt", ".json")
_SIZE = 200  # in rough tokens. Small embedding models read about 256
_ROUGH_TOKEN = re.compile(r"[a-zA-Z]{1,7}|[^\W\d\u2e80-\uffff]{1,2}|\d{1,2}|\S")
_PAGE = re.compile(r"<!-- page (\d+) -->")
_UNREAD = re.compile(r"(?<!\\)(?:<!--(?! page \d+ -->).*?-->|!\[Figure\]\([^)]*\))", re.DOTALL)
_HEADING = re.compile(r" {0,3}(#{1,6})[ \t]+(.*?)(?:[ \t]+#+)?[ \t]*")
_FRONT_MATTER = re.compile(r"\A---\n((?:[\w-]+:.*\n|[ \t-].*\n)+?)---\n")
_RULE = re.compile(r"[-|: ]*-[-|: ]*")
_SPLITS = (r"(?<=\n)", r"(?<=[.!?。！？])(?=\s|[^\x00-\x7f])", r"(?=\s)", r"(?<=.)")


@dataclass(frozen=True)
class Chunk:
    """A stretch of a document that is short enough to embed."""

    text: str
    source: str
    heading: str  # with those above it
    pages: tuple[int, ...]

    @property
    def in_context(self) -> str:
        return f"{self.heading}\n\n{self.text}".strip()


def is_our_json(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(re.match(rb'\W*"source":\s*"(?:[^"\\]|\\.)*",\s*"pages":', file.read(2000).replace(b"\0", b"")))


def is_text_document(path: Path) -> bool:
    ending = path.suffix.lower()
    try:
        return ending in TEXT_ENDINGS and (ending != ".json" or is_our_json(path))
    except OSError:
        return True  # so that it is reported


def read_text_document(path: Path, name: str, encoding: str | None) -> tuple[str, str]:
    """Returns the name of the document that a file is the text of, and that text."""
    try:
        text = decode_text(path.read_bytes(), encoding)
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"{name} {error} Or name its --encoding.") from None
    if path.suffix.lower() != ".json":
        return name, text
    try:
        document = json.loads(text)
        return document["source"], "\n\n".join(
            f"<!-- page {one['page']} -->\n\n{one['markdown']}" for one in document["pages"]
        )
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{name} is damaged: it is not the JSON that vlm ocr writes.") from None


def chunks_of(path: Path, name: str, encoding: str | None) -> Iterator[Chunk]:
    source, text = read_text_document(path, name, encoding)
    page, is_markdown = 0, path.suffix.lower() != ".txt"
    for heading, paragraphs in _sections(text) if is_markdown else [("", re.split(r"\n\s*\n", text))]:
        for piece in _packed([part for paragraph in paragraphs for part in _fitted(paragraph.strip())], "\n\n"):
            pages, parts = list[int](), _PAGE.split(piece)
            for number, part in zip([page, *map(int, parts[1::2])], parts[::2], strict=True):
                page, pages = number, [*pages, number] if number and part.strip() else pages
            if (own := "".join(parts[::2]).strip()) or (heading and not any(paragraphs)):
                yield Chunk(re.sub(r"\n{3,}", "\n\n", own), source, heading, tuple(dict.fromkeys(pages)))


def _sections(text: str) -> Iterator[tuple[str, list[str]]]:
    """Yields the paragraphs under each heading. A heading that has none, and no lower heading, stands for itself."""
    from markdown_it import MarkdownIt

    text = _FRONT_MATTER.sub(r"\1\n", text)
    lines, parsed = (
        text.split("\n"),
        MarkdownIt("commonmark").enable("table").disable(["inline", "reference"]).parse(text),
    )
    above, paragraphs = dict[int, str](), list[str]()

    def section(next_level: int) -> tuple[str, list[str]]:
        is_bare = above and next_level <= max(above) and not _PAGE.sub("", "".join(paragraphs)).strip()
        return " > ".join(above.values()), [above[max(above)], *paragraphs] if is_bare else paragraphs

    for token, following in zip_longest(parsed, parsed[1:]):
        if token.level or not token.map:
            continue
        if token.type == "heading_open" and following:
            yield section(level := int(token.tag[1]))
            above, paragraphs = (
                {n: title for n, title in above.items() if n < level} | {level: following.content[:200]},
                [],
            )
        else:
            source = "\n".join(lines[slice(*token.map)])
            source = source if token.type in ("fence", "code_block") else _UNREAD.sub("", source)
            paragraphs.append(re.sub(r"(?<=-)-{3,}|(?<= ) +", "", source) if token.type == "table_open" else source)
    yield section(0)


def _size(text: str) -> int:
    return len(_ROUGH_TOKEN.findall(_PAGE.sub("", text)))


def _fitted(text: str, depth: int = 0) -> list[str]:
    """Cuts a paragraph that is too long: at lines, else sentences, else words. A table's parts each get its header."""
    if _size(text) <= _SIZE:
        return [text] * bool(text)
    lines = text.split("\n")
    if not depth and len(lines) > 2 and _RULE.fullmatch(lines[1]) and _size(header := "\n".join(lines[:2])) < _SIZE / 2:
        rows = [part for line in lines[2:] for part in _fitted(line, 1)]
        return [f"{header}\n{part}" for part in _packed(rows, "\n", _SIZE - _size(header))]
    pieces = re.split(_SPLITS[depth], _PAGE.sub(lambda found: found[0].replace(" ", "\0"), text))
    return _packed([part for piece in pieces for part in _fitted(piece.replace("\0", " "), depth + 1)], "")


def _packed(pieces: list[str], separator: str, most: int = _SIZE) -> list[str]:
    """Joins neighbours while they fit. Each page starts anew, so that a hit names as few pages as it can."""
    packed, size = list[str](), 0
    for piece in pieces:
        own = _size(piece)
        if packed and size + own <= most and not (separator == "\n\n" and _PAGE.fullmatch(piece)):
            packed[-1], size = packed[-1] + separator + piece, size + own
        else:
            packed, size = [*packed, piece], own
    return packed
