"""Learns from recent steps: how their time grows with their rows, and how often their drafts are right."""

_MEMORY = 0.98
_LEAST_VARIANCE = 1.0
_LEAST_FIXED_ROWS, _MOST_FIXED_ROWS = 2, 64  # with less, noise could stop the drafting that would correct it


class FadingMean:
    """A mean in which older values count for less."""

    def __init__(self, value: float = 0, weight: float = 0) -> None:
        self.value, self.weight = value, weight

    def observe(self, value: float) -> None:
        self.weight = self.weight * _MEMORY + 1
        self.value += (value - self.value) / self.weight


class StepCost:
    """Estimates what one more row costs, by fitting a line through recent steps' times.

    It starts as a typical CPU's or card's, and stays put while all steps are alike.
    """

    def __init__(self, is_card: bool = False) -> None:
        self.fixed_rows = 24.0 if is_card else 5.0  # a step takes as long as its own rows and this many more
        self._rows, self._seconds, self._squares, self._products = (FadingMean() for _ in range(4))

    def observe(self, rows: int, seconds: float) -> None:
        means = self._rows, self._seconds, self._squares, self._products
        for mean, value in zip(means, (rows, seconds, rows * rows, rows * seconds), strict=True):
            mean.observe(value)
        usual_rows, usual_seconds, squares, products = (mean.value for mean in means)
        variance, covariance = squares - usual_rows**2, products - usual_rows * usual_seconds
        if self._rows.weight > 8 and variance > _LEAST_VARIANCE and covariance > 0:
            fixed_rows = usual_seconds * variance / covariance - usual_rows
            self.fixed_rows = min(_MOST_FIXED_ROWS, max(_LEAST_FIXED_ROWS, fixed_rows))

    def seconds(self, rows: float) -> float:
        """Returns the time for a step of so many rows, or 0 before any has been seen."""
        return self._seconds.value * (self.fixed_rows + rows) / (self.fixed_rows + self._rows.value)
