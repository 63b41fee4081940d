"""Learns from recent steps: how their time grows with their rows, and how often their drafts are right."""

import math

_MEMORY, _OUTLIER, _FEWEST_STEPS = 0.98, 2, 2.5
_LEAST_VARIANCE = 4.0  # of the squared rows, over their mean: the rows then vary by about one
_LEAST_RIDGE, _MOST_RIDGE = 2, 64  # with less, noise could stop the drafting that would correct it


class FadingMean:
    """A mean in which older values count for less."""

    def __init__(self, value: float = 0, weight: float = 0) -> None:
        self.value, self.weight = value, weight

    def observe(self, value: float) -> None:
        self.weight = self.weight * _MEMORY + 1
        self.value += (value - self.value) / self.weight


class StepCost:
    """Estimates a step's time from its rows. A few rows wait on memory, and many on arithmetic.

    It fits time = k * hypot(ridge, rows). It starts as a typical CPU's or card's, and stays put while steps are alike.
    """

    def __init__(self, is_card: bool = False) -> None:
        self.ridge = 24.0 if is_card else 4.0  # the rows whose arithmetic takes as long as reading the weights
        self._x, self._y, self._xx, self._xy = (FadingMean() for _ in range(4))  # of squared rows and squared times

    def observe(self, rows: int, seconds: float) -> None:
        # A step may also compile a kernel or load weights, which says nothing of the next.
        if (expected := self._estimate(rows)) > _OUTLIER * seconds and self._x.weight < _FEWEST_STEPS:
            self._x.weight = self._y.weight = self._xx.weight = self._xy.weight = 0
        seconds = min(seconds, _OUTLIER * expected or seconds)
        x, y, means = rows**2, seconds**2, (self._x, self._y, self._xx, self._xy)
        for mean, value in zip(means, (x, y, x * x, x * y), strict=True):
            mean.observe(value)
        mean_x, mean_y, mean_xx, mean_xy = (mean.value for mean in means)
        variance, covariance = mean_xx - mean_x**2, mean_xy - mean_x * mean_y
        if self._x.weight > 8 and variance > _LEAST_VARIANCE * mean_x and covariance > 0:
            squared = mean_y * variance / covariance - mean_x
            self.ridge = math.sqrt(min(_MOST_RIDGE**2, max(_LEAST_RIDGE**2, squared)))

    def size(self, rows: float) -> float:
        """Returns a number that the time for so many rows is in proportion to."""
        return math.hypot(self.ridge, rows)

    def seconds(self, rows: float) -> float:
        """Returns the time for a step of so many rows, or 0 before a few have been seen."""
        return self._estimate(rows) if self._x.weight >= _FEWEST_STEPS else 0

    def _estimate(self, rows: float) -> float:
        return math.sqrt(self._y.value / (self.ridge**2 + self._x.value)) * self.size(rows)
