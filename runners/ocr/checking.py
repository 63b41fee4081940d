"""Checks a page's blocks against the PDF's own words, or else against its ink and the model's probabilities."""

import re
from collections.abc import Sequence

import numpy as np

from vlm.core.errors import shorten
from vlm.inputs.ink import Box, Ink
from vlm.inputs.pdf_words import RAISED, UNKNOWN, Word
from vlm.runners.ocr.blocks import FURNITURE, PICTURES, Block, Repair
from vlm.runners.ocr.matching import (
    Difference,
    around,
    centre,
    compare,
    digits,
    flat_key,
    holds,
    is_clean,
    key,
    line_height,
    lines_of,
    phrases_of,
    similarity,
    text_of,
)
from vlm.runners.ocr.owning import SAME_TEXT, ordered, share_out
from vlm.runners.ocr.table_check import check_table

_REPAIRABLE = 0.75  # how much of a block must agree, for the rest to be a misreading
_UNSURE, _UNSURE_DIGIT = 0.5, 0.8
_MOST_ADDED = 3  # words at a block's start or end. More may be another block
_EDGE = 0.09  # of the page's height, where running headers and footers stand
_MOST_LABELS = 60  # a picture with more words than this is probably a table or a text
_BULLET = re.compile(rf"[a-z•◦▪■□☐☑☒●○►–*·{UNKNOWN}-]")
_NUMBER = re.compile(r"\(?\w{1,3}[.)]")
_MATH = re.compile(r"\\[a-zA-Z]|\$(?![_^]\{)[^$]*[_^][^$]*\$")


def check_page(blocks: list[Block], words: Sequence[Word], is_printed: bool, ink: Ink) -> list[Block]:
    """Returns the blocks with their repairs and doubts, and with any that the model missed.

    Only printed words repair anything. A scanner's can only raise a doubt. Words that leave no ink are ignored.
    """
    words = _shown(blocks, [word for word in words if ink.has_strokes(word.box)])
    owned, spare = share_out(blocks, words)
    # A font may map its letters to the wrong characters, and then hardly a block agrees.
    scores = [
        (len(block.content), similarity(block.content, own)) for block, own in zip(blocks, owned, strict=True) if own
    ]
    agreement = sum(size * score for size, score in scores) / (sum(size for size, _ in scores) or 1)
    is_true = is_printed and (agreement >= SAME_TEXT or not any(size for size, _ in scores))
    for block, own in zip(blocks, owned, strict=True):
        probability = block.confidence
        if block.type in PICTURES and not block.content:
            if len(own) > _MOST_LABELS:
                block.doubt("missed", f'It has {len(own)} words, which were not read: "{shorten(text_of(own))}".')
        elif own and block.cells:
            spare += check_table(block, own, is_true)
        elif own:
            spare += _check_text(block, own, is_true)
        elif block.box and block.content and not ink.within(block.box).any():
            block.doubt("invented", "The page has no ink here.")
        elif is_true and block.content and words:
            block.doubt("invented", "The PDF has no such text. It may be a picture of text.")
        if not (own and is_true):
            known = [one for one in (probability, block.confidence) if one is not None]
            block.confidence = min(known, default=None)
            _doubt_unsure(block, {flat_key(word.text) for word in own})
        is_ticked = ink.is_ticked(block.box) if block.type.startswith("checkbox") and block.box else None
        if is_ticked not in (None, block.type == "checkbox_selected"):
            block.doubt("differs", f"Its box looks {'ticked' if is_ticked else 'empty'} on the page.")
        block.unsure = []
    for paragraph in _paragraphs(spare):
        _insert(blocks, _missed(paragraph, is_true))
    if not is_true and all(block.box for block in blocks):
        for box in ink.outside([block.box for block in blocks if block.box]):
            _insert(blocks, block := Block("text", box=box))
            block.doubt("missed", "There is ink here that the model did not read.")
    return blocks


def _shown(blocks: list[Block], words: list[Word]) -> list[Word]:
    """Of words that lie on each other, keeps only one that the model has read. A covered word must never come out."""
    boxes, read = (
        np.array([word.box for word in words]).reshape(-1, 4),
        flat_key("".join(block.content for block in blocks)),
    )
    areas, kept = (boxes[:, 2:] - boxes[:, :2]).prod(1), []
    for index, word in enumerate(words):
        shared = (
            (np.minimum(boxes[:, 2:], boxes[index, 2:]) - np.maximum(boxes[:, :2], boxes[index, :2])).clip(0).prod(1)
        )
        others = [other for other in (shared > areas[index] / 2).nonzero()[0].tolist() if other != index]
        is_repeat = any(other < index and words[other].text == word.text for other in others)
        if not is_repeat and (all(words[other].text == word.text for other in others) or flat_key(word.text) in read):
            kept.append(word)
    return kept


def _check_text(block: Block, words: list[Word], may_repair: bool) -> list[Word]:
    """Repairs or doubts each difference. Returns any words that turn out to be no part of the block."""
    text, words = block.text, ordered(block.text, words)
    if block.type == "formula":
        if sorted(digits(text)) != sorted("".join(digits(word.text) for word in words)):
            block.doubt("differs", f'Its digits are not those of the PDF, which has "{shorten(text_of(words))}".')
        return []
    if len(words) > 1 and block.type in ("list_item", "checkbox_selected", "checkbox_unselected", "list"):
        words = _without_marker(block, words)
    differences, agreed = compare(text, words)
    is_same_text = similarity(text, words) >= _REPAIRABLE or sum(
        len(word.text) for word in agreed
    ) >= _REPAIRABLE * len(flat_key(text))
    doubted, spare = 0, list[Word]()
    for difference in reversed(differences):
        read, printed = text[difference.start : difference.end], text_of(difference.words)
        if _is_trivial(read, printed):
            continue
        is_beside = block.box and not any(holds(block.box, word) for word in difference.words)
        if not read and difference.is_at_edge and (is_beside or len(difference.words) > _MOST_ADDED):
            spare += difference.words
        elif (
            may_repair and is_same_text and _is_certain(read, difference) and _replace(block, difference, read, printed)
        ):
            block.repairs.insert(0, Repair(read, printed))
        elif may_repair or digits(read) != digits(printed) or max(len(read), len(printed)) > 20:
            doubted += max(len(difference.words), len(read.split()))
            _doubt(block, read, printed, "PDF" if may_repair else "PDF's own recognised text")
    block.doubts.reverse()
    block.confidence = round(len(agreed) / (len(agreed) + doubted), 3) if doubted else 1
    return spare


def _without_marker(block: Block, words: list[Word]) -> list[Word]:
    """Leaves out an item's bullet or number, which the model need not write. The PDF's number is the true one."""
    first = words[0].text
    if block.type == "list":
        return [word for word in words if not re.fullmatch(r"\d+[.)]|[–*·-]", word.text)]
    if flat_key(block.text).startswith(flat_key(first + words[1].text)[:4]) or not (
        _BULLET.fullmatch(first) or _NUMBER.fullmatch(first)
    ):
        return words
    if block.type == "list_item" and first[:-1].isdecimal():
        block.marker = first[:-1]
    return words if _NUMBER.fullmatch(first) and not first[:-1].isdecimal() else words[1:]


def _is_trivial(read: str, printed: str) -> bool:
    """Says whether the two differ only in punctuation that changes no number, or in the markup of a formula."""
    if "⁄" in printed and flat_key(read) == flat_key(printed):
        return True
    if _MATH.search(read):
        return digits(read) == digits(printed) and len(printed) < len(read)
    ours, theirs = (re.sub(rf"[^\w{RAISED}]|_", "", key(text)) for text in (read, printed))
    numbers = (
        re.findall(r"[-+(]?[$€£]?\d[\d.,:/]*\d%?|[-+]?\d%?", flat_key(text).replace("--", "-"))
        for text in (read, printed)
    )
    return ours == theirs and len(set(map(tuple, numbers))) == 1


def _is_certain(read: str, difference: Difference) -> bool:
    """Words that only the model has may be a picture of text, so they are never removed."""
    if not (difference.words and is_clean(difference.words)) or _MATH.search(read):
        return False
    return len(flat_key(read)) <= sum(len(word.text) for word in difference.words) + 6


def _replace(block: Block, difference: Difference, read: str, printed: str) -> bool:
    if block.markdown is not None:
        if not read or block.markdown.count(read) != 1 or re.search(r"[\\*_`<\[|]", printed):
            return False
        block.markdown = block.markdown.replace(read, printed)
    before, after = block.text[: difference.start], block.text[difference.end :]
    if not read:
        printed = " " * bool(before and not before[-1].isspace()) + printed + " " * bool(after)
    block.text = before + printed + after
    return True


def _doubt(block: Block, read: str, printed: str, source: str) -> None:
    read, printed = shorten(read, 200), shorten(printed, 200)
    if not printed:
        block.doubt("invented", f'"{read}" is not in the {source}.')
    elif not read:
        block.doubt("missed", f'The {source} also has "{printed}".')
    else:
        block.doubt("differs", f'The model read "{read}" where the {source} has "{printed}".')


def _doubt_unsure(block: Block, confirmed: set[str]) -> None:
    unsure = [
        (word, probability)
        for word, probability in block.unsure
        if probability < (_UNSURE_DIGIT if digits(word) or word.startswith("<") else _UNSURE)
        and flat_key(word) not in confirmed
    ]
    if layout := [probability for word, probability in unsure if word.startswith("<")]:
        block.doubt("table", f"The model was only {min(layout):.0%} sure of the rows and columns.")
    if words := list(
        {word: f'"{word}" ({p:.0%})' for word, p in reversed(unsure) if not word.startswith("<")}.values()
    ):
        block.doubt("unsure", f"The model was unsure of {', '.join(words[::-1][:5])}.")


def _paragraphs(words: list[Word]) -> list[list[Word]]:
    """Gathers words that stand together. Lone Latin letters are bullets in a font of symbols."""
    paragraphs: list[list[Word]] = []
    for line in lines_of(words):
        for phrase in phrases_of(line, 2 * line_height(line)):
            (left, top, right, _), height = around([word.box for word in phrase]), line_height(phrase)
            edges = ((own, around([word.box for word in own])) for own in paragraphs)
            if above := next(
                (own for own, box in edges if box[0] < right and left < box[2] and top - box[3] < 1.2 * height), None
            ):
                above += phrase
            else:
                paragraphs.append(phrase)
    return [own for own in paragraphs if any(re.search(r"\d|\w\w|[^\W\0-\u024f]", word.text) for word in own)]


def _missed(words: list[Word], is_true: bool) -> Block:
    box, text = around([word.box for word in words]), text_of(words)
    block = Block("text", text if is_true and is_clean(words) else "", box)
    is_aside = box[2] < _EDGE or box[0] > 1 - _EDGE
    if block.text and (is_aside or (len(lines_of(words)) <= 2 and (box[3] < _EDGE or box[1] > 1 - _EDGE))):
        block.type, block.confidence = FURNITURE[box[1] > 0.5], 1
        block.repairs.append(Repair("", text))
    elif block.text:
        block.doubt("missed", "The model missed this, so it is the PDF's own text, and may be out of order.")
    else:
        block.doubt("missed", f'The model missed this. The PDF has "{shorten(text, 200)}".')
    return block


def _insert(blocks: list[Block], new: Block) -> None:
    """Puts a block after the nearest one above it in its column, or else before the first below it."""
    box: Box = new.box  # type: ignore[assignment]
    placed = [(index, block.box) for index, block in enumerate(blocks) if block.box]
    level = [
        (own[0], index) for index, own in placed if own[1] <= centre(box, 1) <= own[3] and 0 <= box[0] - own[2] < 0.3
    ]
    above = [
        (own[3], index) for index, own in placed if centre(own, 1) < box[1] and own[0] < box[2] and box[0] < own[2]
    ]
    below = [index for index, own in placed if own[3] > box[1]]
    is_line = box[3] - box[1] < 0.03
    blocks.insert(
        max(nearest)[1] + 1 if (nearest := (is_line and level) or above) else min(below, default=len(blocks)), new
    )
