"""Choose the next batch size to try, from the peaks that smaller batches have had."""

import math

_LARGEST_BATCH = 2**24
_LEAST_GAIN = 1.02  # A size that is less than 2% larger is not worth another trial.
_LEAST_GAIN_AFTER_A_FAILURE = 1.1


class Extrapolation:
    """Models each GPU's peak as a straight line over the batch size."""

    def __init__(self) -> None:
        self.peaks: dict[int, dict[int, int]] = {}  # These are by batch size, and then by GPU.
        self.budget: dict[int, float] = {}  # A peak may be this high on each GPU.
        self.resident: dict[int, int] = {}  # This much stays allocated between steps on each GPU.

    def is_within_budget(self, batch_size: int) -> bool:
        return all(peak <= self.budget[card] for card, peak in self.peaks[batch_size].items())

    def next_size(self, fits: int, too_large: float, tried: list[int]) -> int:
        """Return a size between the two bounds, or `fits` if the search should end there."""
        if not fits:
            return int(too_large // 2)
        guess = min(self._guess(fits), _LARGEST_BATCH)
        if too_large not in tried:
            # Nothing has failed yet, so the bound is only the size that the user wants.
            largest_wanted = too_large - 1
            if guess < min(_LEAST_GAIN * fits, largest_wanted):
                return fits
            return int(min(guess, largest_wanted))
        if min(guess, too_large) <= _LEAST_GAIN_AFTER_A_FAILURE * fits:
            return fits
        # Fragmentation or a curve has made the line wrong, so step back further after each failure.
        failures = sum(size >= too_large for size in tried)
        retreat = too_large * (1 - 0.06 * failures**2)
        halfway = (fits + too_large) / 2
        return int(min(guess, max(retreat, halfway)))

    def size_at_budget(self) -> float:
        """Find where the line through the two largest trials first meets a GPU's budget."""
        if len(self.peaks) < 2:
            return math.inf
        low, high = sorted(self.peaks)[-2:]
        limit = math.inf
        for card, slope in self._slopes(low, high).items():
            spare = self.budget[card] - self.peaks[high][card]
            limit = min(limit, high + spare / slope)
        return limit

    def _guess(self, fits: int) -> float:
        by_line = self.size_at_budget()
        safe = self._size_in_proportion(fits)
        if by_line <= 1.05 * safe or self._is_straight():
            return by_line
        # At small sizes the peak is often the optimizer's, and a line through those overshoots.
        leap = 2 * fits
        is_flat_so_far = by_line == math.inf and len(self.peaks) > 1
        if is_flat_so_far:
            leap = 8 * fits
        return min(max(safe, leap), by_line)

    def _size_in_proportion(self, fits: int) -> float:
        """Find a size that fits even if all that the step allocates grows with the batch."""
        factor = math.inf
        for card, peak in self.peaks[fits].items():
            room = self.budget[card] - self.resident[card]
            used = max(1, peak - self.resident[card])
            factor = min(factor, room / used)
        return fits * factor

    def _slopes(self, low: int, high: int) -> dict[int, float]:
        """Return the bytes per sample between two trials, for each GPU whose peak rose."""
        slopes = {}
        for card, peak in self.peaks[high].items():
            rise = peak - self.peaks[low].get(card, 0)
            if rise > 0:
                slopes[card] = rise / (high - low)
        return slopes

    def _is_straight(self) -> bool:
        """Whether the three largest trials lie on one rising line."""
        if len(self.peaks) < 3:
            return False
        low, middle, high = sorted(self.peaks)[-3:]
        earlier = self._slopes(low, middle)
        later = self._slopes(middle, high)
        for card, slope in later.items():
            if not math.isclose(earlier.get(card, 0), slope, rel_tol=0.1):
                return False
        return bool(later)
