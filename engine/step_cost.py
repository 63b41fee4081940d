"""Learns how a step's time grows with its rows."""

_MEMORY = 0.98  # of the step times
_LEAST_VARIANCE = 1.0
_LEAST_FIXED_ROWS, _MOST_FIXED_ROWS = 2, 64  # with less, noise could stop the drafting that would correct it


class StepCost:
    """Estimates what one more row costs, by fitting a line through recent steps' times.

    It starts as a typical CPU's, and stays put while all steps are alike.
    """

    def __init__(self) -> None:
        self.fixed_rows = 5.0  # a step takes as long as its own rows and this many more
        self._weight = self._rows = self._seconds = self._variance = self._covariance = 0.0

    def observe(self, rows: int, seconds: float) -> None:
        self._weight = self._weight * _MEMORY + 1
        share, more_rows, more_seconds = 1 / self._weight, rows - self._rows, seconds - self._seconds
        self._rows, self._seconds = self._rows + share * more_rows, self._seconds + share * more_seconds
        self._variance = (1 - share) * (self._variance + share * more_rows**2)
        self._covariance = (1 - share) * (self._covariance + share * more_rows * more_seconds)
        if self._weight > 8 and self._variance > _LEAST_VARIANCE and self._covariance > 0:
            fixed_rows = self._seconds * self._variance / self._covariance - self._rows
            self.fixed_rows = min(_MOST_FIXED_ROWS, max(_LEAST_FIXED_ROWS, fixed_rows))

    def seconds(self, rows: float) -> float:
        """Returns the time for a step of so many rows, or 0 before any has been seen."""
        return self._seconds * (self.fixed_rows + rows) / (self.fixed_rows + self._rows)
