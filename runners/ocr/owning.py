"""Decides which of a PDF's words each block has read. A model's boxes can drift by lines, so text comes first."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate

from rapidfuzz import fuzz

from vlm.inputs.ink import Box
from vlm.inputs.pdf_words import Word
from vlm.runners.ocr.blocks import PICTURES, Block
from vlm.runners.ocr.matching import around, centre, compare, flat_key, holds, lines_of, similarity

SAME_TEXT = 0.6  # with less in common, a block is not a reading of those words
_MARGIN = 0.007  # by which a right box may be off
_DRIFT = 0.08  # how far from its box a short text is looked for
_LONG = 20  # letters, which are unlikely to stand twice by chance


def ordered(text: str, words: list[Word]) -> list[Word]:
    """Returns the words in the file's order or in the page's, whichever is more like the text."""
    return max(words, [word for line in lines_of(words) for word in line], key=lambda own: similarity(text, own))


def share_out(blocks: list[Block], words: list[Word]) -> tuple[list[list[Word]], list[Word]]:
    """Returns each block's words, and the rest. A block whose words stand elsewhere gets their box."""
    owners: dict[Word, int] = {}
    texts = {index: block for index, block in enumerate(blocks) if block.text and not block.cells}

    def free() -> list[Word]:
        return [word for word in words if word not in owners]

    def take(index: int, own: Sequence[Word]) -> None:
        owners.update(dict.fromkeys(own, index))
        box, block = blocks[index].box, texts.pop(index)
        if not (box and all(holds(box, word, _MARGIN) for word in own)):
            block.box = around([word.box for word in own])

    for is_long in (True, False):  # or a short text could take its like out of a paragraph
        group = sorted(
            (n for n in texts if (len(texts[n].text) >= _LONG) == is_long), key=lambda n: -len(texts[n].text)
        )
        for index in group:
            if own := _nearest(blocks[index], list(_spelt(flat_key(blocks[index].text), free()))):
                take(index, own)
        for index, block in [(index, blocks[index]) for index in sorted(group) if index in texts]:
            near = ordered(block.text, [word for word in free() if block.box and holds(block.box, word, _MARGIN)])
            found = _nearest(block, [_search(block.text, free())]) if block.type != "formula" else []
            if found and similarity(block.text, found) > similarity(block.text, near) + 0.1:
                take(index, found)
            else:
                owners |= dict.fromkeys(compare(block.text, near)[1], index)
    boxed = sorted(
        ((index, one.box) for index, one in enumerate(blocks) if one.box),
        key=lambda pair: blocks[pair[0]].type in PICTURES,
    )
    for margin in (0, _MARGIN):
        for index, box in boxed:
            owners |= {word: index for word in free() if holds(box, word, margin)}
    for index, block in enumerate(blocks):  # a table with no box, or the wrong one
        if block.cells and _overlap(block.content, [word for word in words if owners.get(word) == index]) < SAME_TEXT:
            open_to = [
                word for word in words if owners.get(word, index) == index or blocks[owners[word]].type in PICTURES
            ]
            if found := _search(block.content, open_to):
                owners = {word: owner for word, owner in owners.items() if owner != index} | dict.fromkeys(found, index)
                block.box = around([word.box for word in found])
    return [[word for word in words if owners.get(word) == index] for index in range(len(blocks))], free()


def _spelt(wanted: str, words: list[Word]) -> Iterator[list[Word]]:
    """Yields each run of whole words that has just this text."""
    keys = [flat_key(word.text) for word in words]
    edges = list(accumulate(map(len, keys), initial=0))
    starts, ends = {at: n for n, at in enumerate(edges)}, {at: n for n, at in reversed(list(enumerate(edges)))}
    whole, at = "".join(keys), -1
    while wanted and (at := whole.find(wanted, at + 1)) >= 0:
        if at in starts and at + len(wanted) in ends:
            yield words[starts[at] : ends[at + len(wanted)]]


def _nearest(block: Block, runs: list[list[Word]]) -> list[Word]:
    """A misread number may well stand somewhere else on the page, so a text with digits must be in its place."""
    box, runs = block.box, list(filter(None, runs))
    if not (box and runs):
        return runs[0] if runs else []
    run = min(runs, key=lambda own: _distance(box, own))
    letters = sum(map(str.isalpha, block.text))
    if letters < _LONG and any(map(str.isdecimal, block.text)):
        return run if any(holds(box, word, _MARGIN) for word in run) else []
    return run if letters >= _LONG or len(runs) == 1 or _distance(box, run) < _DRIFT else []


def _distance(box: Box, words: list[Word]) -> float:
    own = around([word.box for word in words])
    return abs(centre(box, 1) - centre(own, 1)) + max(0, own[0] - box[2], box[0] - own[2])


def _overlap(text: str, words: list[Word]) -> float:
    """Returns the share of the text's pairs of letters that the words have, in any order."""
    keys = flat_key(text), "".join(flat_key(word.text) for word in words)
    ours, theirs = (Counter(zip(own, own[1:] + " ", strict=False)) for own in keys)
    return (ours & theirs).total() / max(1, ours.total())


def _search(text: str, words: list[Word]) -> list[Word]:
    keys, wanted = [flat_key(word.text) for word in words], flat_key(text)
    found = fuzz.partial_ratio_alignment(wanted, "".join(keys), score_cutoff=80 if len(wanted) > 12 else 100)
    if not found or found.dest_end - found.dest_start < SAME_TEXT * len(wanted):
        return []
    middles = (end - len(own) / 2 for own, end in zip(keys, accumulate(map(len, keys)), strict=True))
    return [word for word, middle in zip(words, middles, strict=True) if found.dest_start <= middle < found.dest_end]
