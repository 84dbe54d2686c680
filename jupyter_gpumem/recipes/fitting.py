"""Find the largest batch that fits, from measured peaks and not by halving."""

import contextlib
import gc
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ..error_text.explain import family_of
from ..errors import GpumemError
from ..holders import snapshot as snapshots
from ..holders.roots import RootProvider
from ..move import placing
from ..pytorch import allocator, oom, peaks
from ..units import size
from . import gradients, training_state

_OUT_OF_MEMORY = ("cuda_oom", "hip_oom", "driver_oom", "cublas_init", "cudnn_init")
_MOST_TRIALS = 16
_LARGEST = 2**24
_TRACEBACK = (
    "The last error's traceback may hold memory that the trials need. "
    "Run `jupyter_gpumem.clean()` first."
)


class NothingFits(GpumemError):
    """Not even a batch of 1 fits."""


@dataclass(frozen=True)
class Trial:
    """One run of the step."""

    batch_size: int
    peak: int | None  # the highest card's; None if it ran out of memory


@dataclass(frozen=True)
class BatchFit:
    """The answer of `fit_batch`."""

    batch_size: int
    accumulation_steps: int | None  # of at most `batch_size` samples, to make up `wanted`
    peak: int | None
    trials: tuple[Trial, ...]


def fit_batch(
    step: Callable[[int], object],
    wanted: int | None = None,
    *,
    start: int = 2,
    headroom: float = 0.05,
    progress: bool = True,
) -> BatchFit:
    """The largest batch size for which `step(batch_size)` fits, with `headroom` of each card spare.

    `step` should do all that a real step does, with the optimizer's step too. The answer has been
    run, and is at most `wanted`. A smaller one has been run beside a full set of gradients, as a
    part of an accumulation would be. Afterwards the weights, buffers, gradients, optimizers,
    schedulers and random generators are as they were.
    """
    for name, value in (("start", start), ("wanted", start if wanted is None else wanted)):
        if isinstance(value, bool) or not isinstance(value, int) or value < 1:
            raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}")
    if not 0 <= headroom < 1:
        raise ValueError(f"headroom is a fraction from 0 to below 1, not {headroom!r}")
    if not torch.cuda.is_available():
        raise GpumemError("fit_batch needs a GPU, and PyTorch sees none.")
    torch.cuda.init()
    if allocator.why_no_counters():
        raise GpumemError(f"fit_batch cannot measure: {allocator.why_no_counters()}.")
    if progress and _has_a_traceback():
        print(_TRACEBACK)
    try:
        with training_state.put_back(step) as leaves:
            search = _Search(step, gradients.StandIns(leaves), headroom, progress)
            best = search.run(min(start, wanted or start), wanted)
    finally:
        placing.give_back()
    steps = None if wanted is None else math.ceil(wanted / best)
    if progress:
        print(f"Batch size {best} fits{_in_parts(steps, wanted, search.is_training)}.")
    return BatchFit(best, steps, max(search.peaks[best].values()), tuple(search.trials))


def _in_parts(steps: int | None, wanted: int | None, is_training: bool) -> str:
    if steps is None or steps == 1:
        return ""
    if is_training:
        return f"; accumulate {steps} steps for {wanted}"
    return f"; {wanted} samples take {steps} batches"


def _has_a_traceback() -> bool:
    """Whether that of an out-of-memory error, which a shell keeps, still leads to GPU memory."""
    if not isinstance(getattr(sys, "last_value", None), torch.OutOfMemoryError):
        return False
    holding = snapshots.hidden_references_without_a_map(RootProvider(), [])
    return any(reference.kind == "traceback" for reference in holding)


class _Search:
    def __init__(
        self,
        step: Callable[[int], object],
        stand_ins: gradients.StandIns,
        headroom: float,
        progress: bool,
    ) -> None:
        self._step, self._headroom, self._progress = step, headroom, progress
        self.trials: list[Trial] = []
        self._stand_ins = stand_ins
        self.peaks: dict[int, dict[int, int]] = {}  # by batch size, then by card
        self._budget: dict[int, float] = {}
        self._resident: dict[int, int] = {}  # what stays allocated between steps

    @property
    def is_training(self) -> bool:
        return bool(self._stand_ins.trained)

    def run(self, start: int, wanted: int | None) -> int:
        fits, too_large = 0, math.inf if wanted is None else wanted + 1
        size = start
        for _ in range(_MOST_TRIALS):
            if self._try(size, accumulating=wanted is not None and size < wanted):
                fits = size
            else:
                too_large = size
            size = self._next(fits, too_large)
            if size <= fits:
                break
        if not fits:
            why = _TRACEBACK if _has_a_traceback() else "No batch size will help."
            raise NothingFits(f"Not even a batch of 1 fits. {why}")
        if wanted is None and too_large == math.inf and self._line() == math.inf:
            raise GpumemError("The step's memory does not grow with the batch size it is given.")
        return fits

    def _next(self, fits: int, too_large: float) -> int:
        """The size to try next; `fits` if that is the answer."""
        if not fits:
            return int(too_large // 2)
        line, safe = self._line(), self._in_proportion(fits)
        # At small sizes the peak is often the optimizer's, and a line through those overshoots.
        is_trusted = line <= 1.05 * safe or self._is_straight()
        leap = fits * (8 if line == math.inf and len(self.peaks) > 1 else 2)
        guess = min(line, _LARGEST) if is_trusted else min(max(safe, leap), line, _LARGEST)
        if not any(trial.batch_size == too_large for trial in self.trials):
            return (
                fits if guess < min(1.02 * fits, too_large - 1) else int(min(guess, too_large - 1))
            )
        if min(guess, too_large) <= 1.1 * fits:
            return fits
        # Fragmentation, or a curve, has beaten the line: step back further each time.
        failures = sum(trial.batch_size >= too_large for trial in self.trials)
        retreat = max(too_large * (1 - 0.06 * failures**2), (fits + too_large) / 2)
        return int(min(guess, retreat))

    def _in_proportion(self, fits: int) -> float:
        """A size that is sure to fit if all that the step allocates grows with the batch."""
        shares = (
            (self._budget[card] - self._resident[card]) / max(1, peak - self._resident[card])
            for card, peak in self.peaks[fits].items()
        )
        return fits * min(shares)

    def _slopes(self, low: int, high: int) -> dict[int, float]:
        rises = {card: n - self.peaks[low].get(card, 0) for card, n in self.peaks[high].items()}
        return {card: rise / (high - low) for card, rise in rises.items() if rise > 0}

    def _line(self) -> float:
        """Where the line through the two largest trials meets the budget, on the tightest card."""
        if len(self.peaks) < 2:
            return math.inf
        low, high = sorted(self.peaks)[-2:]
        slopes = self._slopes(low, high).items()
        limits = (high + (self._budget[c] - self.peaks[high][c]) / slope for c, slope in slopes)
        return min(limits, default=math.inf)

    def _is_straight(self) -> bool:
        if len(self.peaks) < 3:
            return False
        low, middle, high = sorted(self.peaks)[-3:]
        earlier, later = self._slopes(low, middle), self._slopes(middle, high)
        return bool(later) and all(
            math.isclose(earlier.get(c, 0), n, rel_tol=0.1) for c, n in later.items()
        )

    def _try(self, batch_size: int, accumulating: bool) -> bool:
        before = len(self._stand_ins.trained), allocator.total(allocator.counters()).allocated
        found = self._run(batch_size, accumulating)
        if found and self._was_unlike_the_next(*before):
            found = self._run(batch_size, accumulating)
        if found == {}:
            raise GpumemError("The step allocated nothing on a GPU.")
        self.trials.append(Trial(batch_size, max(found.values()) if found else None))
        if self._progress:
            outcome = f"peak {size(max(found.values()))}" if found else "out of memory"
            print(f"Trial {len(self.trials)}: batch size {batch_size}, {outcome}", flush=True)
        if found is None:
            return False
        self.peaks[batch_size] = found
        allocator.empty_cache()  # on Windows a trial can spill into host RAM, which is no room
        self._budget |= {card: allocator.capacity(card) * (1 - self._headroom) for card in found}
        self._resident |= {card: torch.cuda.memory_allocated(card) for card in found}
        return batch_size == 1 or all(peak <= self._budget[card] for card, peak in found.items())

    def _run(self, batch_size: int, accumulating: bool) -> dict[int, int] | None:
        def step() -> None:
            with self._stand_ins.in_place() if accumulating else contextlib.nullcontext():
                self._step(batch_size)

        return _measure(step)

    def _was_unlike_the_next(self, trained: int, allocated: int) -> bool:
        """The first run makes the optimizer's state, and shows which gradients there will be. Under
        `cudnn.benchmark`, the first of each shape takes the largest workspace that fits."""
        has_grown = allocator.total(allocator.counters()).allocated > allocated
        is_first = (has_grown and not self.trials) or len(self._stand_ins.trained) > trained
        return is_first or bool(torch.backends.cudnn.benchmark)


def _measure(step: Callable[[], object]) -> dict[int, int] | None:
    """The peak on each card that the step uses, or None if it ran out of memory."""
    gc.collect()
    allocator.empty_cache()
    with peaks.keeper.installed(), oom.expected():
        recorder = peaks.PeakRecorder()
        try:
            step()
        except RuntimeError as error:
            if family_of(f"{type(error).__name__}: {error}") not in _OUT_OF_MEMORY:
                raise
            return None
        found = {}
        for card, now in enumerate(allocator.counters()):
            peak = recorder.peak(card, now) or now.peak
            if peak > recorder.before_on(card).allocated:
                found[card] = peak
        return found
