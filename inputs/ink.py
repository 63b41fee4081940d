"""Where a scanned page has ink, which way its lines run, and where it can be cut."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
from PIL import ImageFilter

Box = tuple[float, float, float, float]  # left, top, right and bottom, as shares of the page
Mask = np.ndarray[Any, Any]

_SIDE = 1600  # pages are looked at with so many pixels along their longer side, which is about 140 dpi
_CONTRAST = 40  # of 255. Text that shows through from the back has less
_SPECK, _WINDOW = 9, 8  # ink is more than so many pixels within a square of this side
_EDGE = 0.025  # of each side, where a scanner leaves shadows
_TILE, _STRIP = 48, 160
_MOST_SKEW, _LEAST_SKEW = 8.0, 0.5


@dataclass(frozen=True)
class Pose:
    """How a page is made upright: turned anticlockwise by a multiple of 90 degrees, and then by a few more."""

    turn: int = 0
    skew: float = 0

    def apply(self, picture: PIL.Image.Image) -> PIL.Image.Image:
        picture = picture.rotate(self.turn, expand=True) if self.turn else picture
        return (
            picture.rotate(self.skew, PIL.Image.Resampling.BICUBIC, True, fillcolor="white") if self.skew else picture
        )

    def flipped(self) -> "Pose":
        return Pose((self.turn + 180) % 360, self.skew)

    def forward(self, box: Box, size: tuple[int, int]) -> Box:
        """Moves a box from the page as it came, which has this size, to the upright page."""
        return _turned_box(box, self.turn + self.skew, size, self._upright(size))

    def backward(self, box: Box, size: tuple[int, int]) -> Box:
        return _turned_box(box, -self.turn - self.skew, self._upright(size), size)

    def _upright(self, size: tuple[int, int]) -> Any:
        return np.abs(_rotation(self.turn + self.skew)) @ size


def _rotation(degrees: float) -> Any:
    cos, sin = np.cos(angle := np.radians(degrees)), np.sin(angle)
    return np.array([[cos, sin], [-sin, cos]])


def _turned_box(box: Box, degrees: float, size: Any, new_size: Any) -> Box:
    if not degrees:
        return box
    corners = np.array([(x, y) for x in box[::2] for y in box[1::2]])
    moved = ((corners - 0.5) * size @ _rotation(degrees).T / new_size + 0.5).clip(0, 1)
    (left, top), (right, bottom) = moved.min(0).tolist(), moved.max(0).tolist()
    return left, top, right, bottom


class Guess(NamedTuple):
    """A likely pose, and whether the page might as well be upside down in it."""

    pose: Pose
    is_sure: bool


class Ink:
    """The pixels that differ from the paper around them, without specks."""

    def __init__(self, picture: PIL.Image.Image) -> None:
        scale = min(_SIDE / max(picture.size), 1)
        size = max(1, round(picture.width * scale)), max(1, round(picture.height * scale))
        grey = picture.convert("L").resize(size, PIL.Image.Resampling.BOX)
        paper = grey.reduce(8).filter(ImageFilter.MedianFilter(7)).resize(size, PIL.Image.Resampling.BILINEAR)
        self._grey = np.asarray(grey)
        mask = np.abs(self._grey - np.asarray(paper, np.int16)) > _CONTRAST
        self.mask: Mask = mask & (_in_windows(mask, _WINDOW) > _SPECK)

    @property
    def is_blank(self) -> bool:
        """Straight lines along the edges are the scanner's."""
        mask, (height, width) = self.mask.copy(), self.mask.shape
        for lines, size in ((mask, height), (mask.T, width)):
            is_near = np.minimum(np.arange(size), np.arange(size)[::-1]) < 2 * _EDGE * size
            lines[is_near & (_in_windows(np.atleast_2d(lines.mean(1)) > 0.25, 16)[0] > 0)] = False
        return not mask.any()

    def within(self, box: Box) -> Mask:
        return self.mask[self._slices(box)]

    def has_strokes(self, box: Box) -> bool:
        """Says whether a word could be seen here. One that is hidden, or under a black bar, leaves an even area."""
        grey = self._grey[self._slices(box)]
        inner = grey[1:-1, 1:-1] if min(grey.shape) > 4 else grey
        if not inner.size:
            return False
        is_uneven = np.ptp(inner, axis=0) > _CONTRAST  # for each column
        return bool(is_uneven.mean() > 0.3 or (inner.shape[1] < 12 and np.ptp(grey) > _CONTRAST))

    def is_ticked(self, box: Box) -> bool | None:
        """Looks into the square at the start of a line. It is None if there is no such square."""
        grey = self._grey[self._slices((box[0] - 0.04, box[1] - 0.005, box[0] + 0.04, box[3] + 0.005))]
        dark: Any = grey < np.median(grey) - _CONTRAST if grey.size else grey
        for left, right in zip(*_runs(dark.any(0)), strict=True):
            rows = dark[:, left:right].any(1).nonzero()[0]
            square, side = dark[rows[0] : rows[-1] + 1, left:right], right - left
            edges = (part[:3].any(0).mean() for part in (square, square[::-1], square.T, square.T[::-1]))
            if side >= 12 and abs(len(square) - side) <= side / 5 and min(edges) > 0.9:
                return bool(square[side // 4 : -side // 4, side // 4 : -side // 4].mean() > 0.05)
        return None

    def guess(self) -> Guess:
        """Finds the pose from the shapes of the lines. Latin letters tell up from down, since more rise than hang."""
        marks = _without_rules(self.mask)
        turn = 90 if _lininess(marks.T) > 1.03 * _lininess(marks) else 0
        skew = _skew(marks := np.rot90(marks, turn // 90))
        rising = _rising(np.asarray(PIL.Image.fromarray(marks).rotate(skew)) if skew else marks)
        pose = Pose(turn, skew)
        return Guess(pose.flipped() if rising < (0 if turn else -0.1) else pose, not turn and rising > 0.15)

    def gap(self) -> float | None:
        """Returns the height of the widest blank band near the middle of the ink, if there is one."""
        counts = _without_rules(self.mask).sum(1)
        if not len(rows := counts.nonzero()[0]):
            return None
        low, high = np.searchsorted(counts.cumsum(), np.array([0.25, 0.75]) * counts.sum())
        starts, ends = _runs(counts[low:high] <= counts[rows].mean() / 50)
        return float(low + (starts + ends)[np.argmax(ends - starts)] / 2) / len(counts) if len(starts) else None

    def outside(self, boxes: list[Box]) -> list[Box]:
        """Returns the stretches of writing that none of these boxes covers."""
        marks, (height, width) = _without_rules(self.mask), self.mask.shape
        for left, top, right, bottom in boxes:
            marks[self._slices((left - 0.015, top - 0.008, right + 0.015, bottom + 0.008))] = False
        across, down = round(_EDGE * width), round(_EDGE * height)
        marks[:down] = marks[height - down :] = marks[:, :across] = marks[:, width - across :] = False
        found = []
        for top, bottom in zip(*_runs(_in_windows(np.atleast_2d(marks.any(1)), 24)[0] > 0), strict=True):
            rows, columns = marks[top:bottom].nonzero()
            if len(rows) > 250 and np.ptp(rows) > 6:  # about two words
                edges = (
                    columns.min() / width,
                    (top + rows.min()) / height,
                    columns.max() / width,
                    (top + rows.max()) / height,
                )
                found.append(tuple(map(float, edges)))
        return found  # type: ignore[return-value]

    def _slices(self, box: Box) -> tuple[slice, slice]:
        height, width = self.mask.shape
        left, top, right, bottom = (max(0, edge * size) for edge, size in zip(box, (width, height) * 2, strict=True))
        return slice(int(top), int(bottom) + 1), slice(int(left), int(right) + 1)


def _in_windows(mask: Mask, side: int) -> Mask:
    """Counts the set pixels in a square around each."""
    sums = np.pad(mask, ((side // 2 + 1, side - side // 2 - 1),) * 2).cumsum(0, np.int32).cumsum(1, np.int32)
    return sums[side:, side:] - sums[:-side, side:] - sums[side:, :-side] + sums[:-side, :-side]  # type: ignore[no-any-return]


def _runs(flags: Mask) -> tuple[Mask, Mask]:
    edges = np.diff(flags.astype(np.int8), prepend=0, append=0)
    return (edges > 0).nonzero()[0], (edges < 0).nonzero()[0]


def _without_rules(mask: Mask, length: int = 40) -> Mask:
    """Removes straight lines, and with them solid areas."""
    rules = np.zeros_like(mask)
    for lines, found in ((mask, rules), (mask.T, rules.T)):
        sums = np.pad(lines, ((0, 0), (length, length))).cumsum(1, np.int16)
        ends = (sums[:, length:] - sums[:, :-length] == length).cumsum(1, np.int16)
        found |= ends[:, length:] - np.pad(ends, ((0, 0), (1, 0)))[:, : lines.shape[1]] > 0
    return mask & ~rules


def _lininess(marks: Mask) -> float:
    """Says how much of the ink in small tiles gathers in rows."""
    height, width = (size - size % _TILE for size in marks.shape)
    sums = marks[:height, :width].reshape(height, -1, _TILE).sum(2, np.int32) if width and height else np.zeros(1)
    return float(np.square(sums).sum())


def _skew(marks: Mask) -> float:
    rows, columns = marks.nonzero()
    rows, columns = (x[:: 1 + len(rows) // 40_000] for x in (rows, columns - marks.shape[1] / 2))

    def sharpness(degrees: float) -> float:
        heights = np.rint(rows - columns * np.tan(np.radians(degrees)) + marks.shape[1]).astype(np.int64)
        return float(np.square(np.bincount(heights)).sum())

    rough = max(np.arange(-_MOST_SKEW, _MOST_SKEW + 0.1, 0.5), key=sharpness)
    best = max(rough + np.arange(-0.4, 0.41, 0.1), key=sharpness)
    return round(float(best), 1) if abs(best) >= _LEAST_SKEW and sharpness(best) > 1.1 * sharpness(0) else 0


def _rising(marks: Mask) -> float:
    """Returns from -1 to 1 how much more ink stands above the lines' bodies than hangs below them."""
    above = below = 0
    for left in range(0, marks.shape[1], _STRIP):
        counts = marks[:, left : left + _STRIP].sum(1)
        for top, bottom in zip(*_runs(counts > 0), strict=True):
            if 6 <= bottom - top <= 60:
                body = ((line := counts[top:bottom]) > line.max() * 0.4).nonzero()[0]
                above, below = above + line[: max(0, body[0] - 1)].sum(), below + line[body[-1] + 2 :].sum()
    return float(above - below) / (above + below + 60)
