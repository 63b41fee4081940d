"""Compares a model's text with a PDF's words, whatever their spacing, quotation marks, ligatures and markup."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from statistics import median

from rapidfuzz import fuzz
from rapidfuzz.distance import Levenshtein

from vlm.inputs.ink import Box
from vlm.inputs.pdf_words import RAISED, UNKNOWN, Word

_ALIKE = str.maketrans("‘’‚′`´“”„″‐‑‒–—―−", "''''''\"\"\"\"-------", "\xad•◦▪■●○►◀▸" + UNKNOWN)
_SCRIPT = re.compile(r"\$([_^])\{([^{}$]*)\}\$")
_PIECE = re.compile(
    r"(?:\$[_^]\{[^{}$]*\}\$|\$[^$]*\\[^$]*\$|[^\s\u3000-\u9fff])+|\S"
)  # a word, or one Chinese character
_ANCHOR = 4  # fewer equal letters between two differences are chance


def key(text: str) -> str:
    """Returns what must be equal in two readings of the same words."""
    text = _SCRIPT.sub(lambda found: "".join(RAISED * (found[1] == "^") + letter for letter in found[2]), text)
    text = re.sub("[⁰¹²³⁴-⁹]", lambda found: RAISED + found[0], text)
    return "".join(unicodedata.normalize("NFKC", text.translate(_ALIKE)).casefold().split()).replace("''", '"')


def flat_key(text: str) -> str:
    return key(text).replace(RAISED, "")


def digits(text: str) -> str:
    return "".join(filter(str.isdecimal, flat_key(text)))


def text_of(words: Sequence[Word]) -> str:
    """Joins words as the model would write them."""
    text = "".join(word.text + " " * (not word.goes_on) for word in words).strip()
    text = re.sub(rf"((?:{RAISED}\d)+) ?⁄ ?", lambda found: found[1].replace(RAISED, "") + "⁄", text)
    text = re.sub(rf" ?((?:{RAISED}. ?)*{RAISED}.)", lambda found: f"$^{{{found[1].replace(RAISED, '')}}}$", text)
    text = re.sub(r"(?<=[\u3000-\u9fff]) (?=[\u3000-\u9fff])", "", text)
    return re.sub("[ﬀ-ﬆ]", lambda found: unicodedata.normalize("NFKC", found[0]), text)


def is_clean(words: Sequence[Word]) -> bool:
    """Says whether the file tells every letter, in the order of reading."""
    return not any(c == UNKNOWN or unicodedata.bidirectional(c) in ("R", "AL") for word in words for c in word.text)


def similarity(text: str, words: Sequence[Word]) -> float:
    return fuzz.ratio(flat_key(text), "".join(flat_key(word.text) for word in words)) / 100


def centre(box: Box, axis: int) -> float:
    return (box[axis] + box[axis + 2]) / 2


def holds(box: Box, word: Word, margin: float = 0) -> bool:
    """The margin is a share of the page's height. Sideways it counts twice."""
    x, y = centre(word.box, 0), centre(word.box, 1)
    return box[0] - 2 * margin <= x <= box[2] + 2 * margin and box[1] - margin <= y <= box[3] + margin


def around(boxes: Sequence[Box]) -> Box:
    lefts, tops, rights, bottoms = zip(*boxes, strict=True)
    return min(lefts), min(tops), max(rights), max(bottoms)


def line_height(words: Sequence[Word]) -> float:
    return median(word.box[3] - word.box[1] for word in words)


def lines_of(words: Sequence[Word]) -> list[list[Word]]:
    """Sorts words into lines, from the top and from the left."""
    lines, height = list[list[Word]](), line_height(words) if words else 0
    for word in sorted(words, key=lambda word: centre(word.box, 1)):
        if lines and centre(word.box, 1) - median(centre(one.box, 1) for one in lines[-1]) < 0.75 * height:
            lines[-1].append(word)
        else:
            lines.append([word])
    return [sorted(line, key=lambda word: word.box[0]) for line in lines]


def phrases_of(line: Sequence[Word], height: float) -> list[list[Word]]:
    """Cuts a line at each gap that is wider than a space."""
    phrases = [[line[0]]]
    for before, word in pairwise(line):
        if word.box[0] - before.box[2] > 1.2 * height:
            phrases.append([])
        phrases[-1].append(word)
    return phrases


@dataclass(frozen=True)
class Difference:
    """A stretch of the model's text, and the words that the PDF has in its place. Either may be empty."""

    start: int
    end: int
    words: Sequence[Word]
    is_at_edge: bool  # before or after all that the two agree on


def compare(text: str, words: Sequence[Word]) -> tuple[list[Difference], list[Word]]:
    """Returns where the two differ, in whole words, and the words that they agree on."""
    pieces = list(_PIECE.finditer(text))
    ours, theirs = [flat_key(piece[0]) for piece in pieces], [flat_key(word.text) for word in words]
    differences, agreed, cuts = [], list[Word](), list(_cuts(ours, theirs))
    stretches = [(a, b, c, d) for (a, c), (b, d) in pairwise(cuts)]

    def is_equal(stretch: tuple[int, int, int, int]) -> bool:
        a, b, c, d = stretch
        read, printed = "".join(key(piece[0]) for piece in pieces[a:b]), "".join(key(word.text) for word in words[c:d])
        return read == printed or (RAISED not in printed and read.replace(RAISED, "") == printed)

    for equal, group in groupby(stretches, is_equal):
        (a, _, c, _), *_ = run = list(group)
        _, b, _, d = run[-1]
        if equal:
            agreed += words[c:d]
            continue
        start = pieces[a].start() if a < len(pieces) else len(text)
        differences.append(
            Difference(start, pieces[b - 1].end() if b > a else start, words[c:d], a == 0 or b == len(pieces))
        )
    return differences, agreed


def _cuts(ours: list[str], theirs: list[str]) -> Iterator[tuple[int, int]]:
    """Yields the places, in words, at which both sides have a word's edge within text that they share."""
    edges = [{at: index for index, at in enumerate(accumulate(map(len, side), initial=0))} for side in (ours, theirs)]
    first, second, last = "".join(ours), "".join(theirs), (0, 0)
    yield last
    for block in _shared(first, second):
        for step in range(block[2] + 1):
            cut = edges[0].get(block[0] + step, -1), edges[1].get(block[1] + step, -1)
            if cut[0] >= last[0] and cut[1] >= last[1] and cut != last:
                yield (last := cut)
    if last != (len(ours), len(theirs)):
        yield len(ours), len(theirs)


def _shared(first: str, second: str) -> list[tuple[int, int, int]]:
    """Returns the runs that two texts share. Long ones are found first, so that a missed line stays in one piece."""
    from difflib import SequenceMatcher

    if len(first) * len(second) > 4e7:  # too slow for difflib
        blocks = [(one.a, one.b, one.size) for one in Levenshtein.opcodes(first, second).as_matching_blocks()]
    else:
        blocks = (
            [(0, 0, len(first))]
            if first == second
            else list(SequenceMatcher(None, first, second, False).get_matching_blocks())
        )
    return [
        (a, b, size) for a, b, size in blocks if size >= _ANCHOR or (size and (a == b == 0 or a + size == len(first)))
    ]
