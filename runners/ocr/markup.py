"""One block as Markdown, HTML or plain text. Whatever looks like markup on the page stays text."""

import re
from collections.abc import Callable
from html import escape, unescape

from vlm.runners.ocr.answers import markdown_parser
from vlm.runners.ocr.blocks import PICTURES, Block
from vlm.runners.ocr.joining import PAGE_START

# A superscript or a subscript, or else a formula. Two prices in a sentence are neither.
_MATH = re.compile(r" ?\$([_^])\{([^{}$\\]*)\}\$|\$(?=[^$\n]*[\\^_{])(?=[^$\s\d]|\d+[\\^_{])[^$\n]*[^$\s]\$(?!\d)")
_IN_LINE = re.compile(r"[\\`*\[\]|~$]|<(?=[\w/!?])|(?<![^\W_])_|_(?![^\W_])|&(?=#?\w+;)")
_AT_START = re.compile(r"^(\s*)(?:(\d+)([.)])(?=\s|$)|([#>]|[-+](?=\s|$)|[-=](?=[-=\s]*$)))", re.MULTILINE)
_SCRIPTS = {
    "^": str.maketrans("0123456789+-=()n", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁼⁽⁾ⁿ"),
    "_": str.maketrans("0123456789+-=()", "₀₁₂₃₄₅₆₇₈₉₊₋₌₍₎"),
}
_TICKS = {"checkbox_selected": "[x]", "checkbox_unselected": "[ ]"}
_SAFE_TAG = re.compile(r"&lt;(/?(?:br|sub|sup))&gt;")


def _inline(
    text: str, words: Callable[[str], str], script: Callable[[str, str], str], math: Callable[[str], str]
) -> str:
    parts, at = [], 0
    for found in _MATH.finditer(text):
        parts += [words(text[at : found.start()]), script(found[1], found[2]) if found[1] else math(found[0])]
        at = found.end()
    return "".join(parts) + words(text[at:])


def _tagged(words: Callable[[str], str]) -> Callable[[str, str], str]:
    return lambda kind, text: "<{0}>{1}</{0}>".format("sup" if kind == "^" else "sub", words(text))


def _escaped(text: str) -> str:
    return _IN_LINE.sub(r"\\\g<0>", text)


def markdown_text(text: str) -> str:
    text = _inline(text, _escaped, _tagged(_escaped), lambda math: math.replace("<", r"\lt ").replace("|", r"\vert "))
    text = _AT_START.sub(lambda found: f"{found[2] or ''}\\{found[3] or found[4]}", text)
    return re.sub(r"\s*\n\s*", "\n", text.strip())


def html_text(text: str) -> str:
    return _inline(text, escape, _tagged(escape), escape).replace("\n", "<br>")


def plain_text(text: str) -> str:
    def script(kind: str, letters: str) -> str:
        table = _SCRIPTS[kind]
        return letters.translate(table) if all(ord(letter) in table for letter in letters) else f"{kind}({letters})"

    return PAGE_START.sub("", _inline(text, str, script, str))


def comment(text: str) -> str:
    return "<!-- {} -->".format(
        re.sub("-(?=-)", "- ", " ".join(text.split())).replace(">", "&gt;").replace("<", "&lt;")
    )


def as_markdown(block: Block, figure: str | None = None) -> str:
    """`figure` is the address of a picture's file."""
    text = markdown_text(block.text)
    if block.type in PICTURES:
        parts = (f"![Figure]({figure})" if figure else "<!-- image -->", text, block.cells and _markdown_table(block))
        return "\n\n".join(filter(None, parts))  # type: ignore[arg-type]
    if block.markdown is not None and not (block.cells and block.repairs):
        return block.markdown
    match block.type:
        case _ if block.cells:
            return _markdown_table(block)
        case "title" | "section_header":
            return f"{'#' * min(6, block.level + 1)} " + " ".join(text.split("\n")).replace(" #", r" \#")
        case "list_item" | "checkbox_selected" | "checkbox_unselected":
            opening = f"{'    ' * block.level}{f'{block.marker}.' if block.marker else '-'} "
            return opening + f"{_TICKS.get(block.type, '')} {text}".lstrip().replace("\n", "\n" + " " * len(opening))
        case "code":
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", block.text))])
            return f"{fence}{re.sub(r'[^a-z#+]', '', block.marker)}\n{block.text}\n{fence}"
        case "formula":
            return "$${}$$".format(" ".join(block.text.split()).replace("<", r"\lt "))
        case "key" if text:
            return f"**{text}**"
        case "problem":
            return f"> **{' '.join(text.split())}**"
    return text


def _markdown_table(block: Block) -> str:
    rows = [[_inline_cell(text) for text in row] for row in block.grid()]
    widths = [max(3, *(min(40, len(text)) for text in column)) for column in zip(*rows, strict=True)]
    lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]
    return "\n".join([lines[0], f"|{'|'.join('-' * (width + 2) for width in widths)}|", *lines[1:]])


def _inline_cell(text: str) -> str:
    return markdown_text("x" + text)[1:].strip().replace("\n", "<br>")  # a cell is no line's start


def as_html(block: Block, figure: str | None = None) -> str:
    text = html_text(block.text)
    if block.type in PICTURES:
        image = f'<img alt="Figure" src="{escape(figure)}">' if figure else ""
        return f"<figure>{image}{text}{_html_table(block)}</figure>"
    match block.type:
        case _ if block.cells:
            return _html_table(block)
        case _ if block.markdown is not None:
            return _SAFE_TAG.sub(lambda tag: f"<{unescape(tag[1])}>", markdown_parser().render(block.markdown)).strip()
        case "title" | "section_header":
            return "<h{0}>{1}</h{0}>".format(min(6, block.level + 1), text)
        case "list_item":
            tag, start = ("ol", f' start="{escape(block.marker)}"') if block.marker else ("ul", "")
            return f"<{tag}{start}>" * (block.level + 1) + f"<li>{text}</li>" + f"</{tag}>" * (block.level + 1)
        case "checkbox_selected" | "checkbox_unselected":
            return f"<p>{'☑' if block.type == 'checkbox_selected' else '☐'} {text}</p>"
        case "code" | "formula":
            return f"<pre>{escape(block.text)}</pre>"
        case "key":
            return f"<p><b>{text}</b></p>"
    return f"<p>{text}</p>" if text else ""


def _html_table(block: Block) -> str:
    rows = [""] * len(block.grid())
    for cell in block.cells:
        spans = "".join(f' {name}span="{n}"' for name, n in (("row", cell.height), ("col", cell.width)) if n > 1)
        tag = "th" if cell.is_header else "td"
        rows[cell.row] += f"<{tag}{spans}>{html_text(cell.text)}</{tag}>"
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>" if rows else ""


def as_text(block: Block) -> str:
    """Returns the block's words, with tabs between cells."""
    if block.type in ("code", "formula"):
        return block.text
    rows = ("\t".join(" ".join(plain_text(text).split()) for text in row) for row in block.grid())
    opening = _TICKS.get(block.type) or (f"{block.marker}." if block.type == "list_item" and block.marker else "")
    return "\n".join(filter(None, (f"{opening} {plain_text(block.text)}".strip(), *rows)))
