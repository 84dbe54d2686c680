"""Find the largest batch that fits, by running the step and measuring its peaks."""

import contextlib
import gc
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from ..error_text.explain import family_of
from ..errors import GpumemError
from ..holders import snapshot as snapshots
from ..holders.roots import RootProvider
from ..move import placing
from ..pytorch import allocator, oom, peaks
from . import batches, messages, training_state
from .extrapolation import Extrapolation

_OUT_OF_MEMORY = ("cuda_oom", "hip_oom", "driver_oom", "cublas_init", "cudnn_init")
_MOST_TRIALS = 16


class NothingFits(GpumemError):
    """Not even a batch of 1 fits."""


@dataclass(frozen=True)
class Trial:
    """One run of the step."""

    batch_size: int
    peak: int | None  # This is the highest peak of any GPU, or None if the step ran out of memory.


@dataclass(frozen=True)
class BatchFit:
    """The answer of `fit_batch`."""

    batch_size: int
    accumulation_steps: int | None  # This many steps of at most `batch_size` make up `wanted`.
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
    """Find the largest size for which `step(batch_size)` leaves `headroom` of each GPU free.

    `step` should do all that a real step does, including the optimizer's step. The answer has been
    run, and is at most `wanted`. An answer below `wanted` has been run beside a full set of
    gradients, as it would be in gradient accumulation. Afterwards the weights, buffers, gradients,
    optimizers, schedulers and random generators are as they were.
    """
    batches.check_size("start", start)
    if wanted is not None:
        batches.check_size("wanted", wanted)
        start = min(start, wanted)
    if not 0 <= headroom < 1:
        raise ValueError(f"headroom must be a fraction from 0 to below 1, not {headroom!r}")
    _refuse_if_unmeasurable()
    if progress and _traceback_holds_memory():
        print(messages.CLEAN_FIRST)

    try:
        with training_state.put_back(step) as leaves:
            gradients = _StandInGradients(leaves)
            search = _Search(step, gradients, headroom, progress)
            best = search.run(start, wanted)
    finally:
        placing.give_back()

    steps = None
    if wanted is not None:
        steps = math.ceil(wanted / best)
    if progress:
        print(messages.answer(best, wanted, steps, is_training=bool(gradients.trained)))
    return BatchFit(best, steps, search.peak_of(best), tuple(search.trials))


def _refuse_if_unmeasurable() -> None:
    if not torch.cuda.is_available():
        raise GpumemError(messages.NO_GPU)
    torch.cuda.init()
    reason = allocator.why_no_counters()
    if reason:
        raise GpumemError(messages.cannot_measure(reason))


def _traceback_holds_memory() -> bool:
    """Whether the shell keeps an out-of-memory error whose traceback leads to GPU memory."""
    if not isinstance(getattr(sys, "last_value", None), torch.OutOfMemoryError):
        return False
    holding = snapshots.hidden_references_without_a_map(RootProvider(), [])
    return any(reference.kind == "traceback" for reference in holding)


class _StandInGradients:
    """Makes a trial hold as many gradients as a step of gradient accumulation does.

    Each such step finds the previous step's gradients on the GPU. A trial may drop its own at any
    point, so blocks of the same sizes stand in for them.
    """

    def __init__(self, leaves: list[torch.Tensor]) -> None:
        self._leaves = leaves
        self.trained: dict[int, torch.Tensor] = {}  # These parameters have had a gradient.
        self._blocks: dict[int, torch.Tensor] = {}

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """Keep each block until its new gradient arrives, which would have been added to it."""
        hooks = []
        for leaf in self._leaves:
            if leaf.is_cuda and leaf.requires_grad:
                hooks.append(leaf.register_post_accumulate_grad_hook(self._arrived))
        try:
            for parameter in self.trained.values():
                parameter.grad = None
            for key, parameter in self.trained.items():
                self._blocks[key] = torch.empty_like(parameter)
            yield
        finally:
            self._blocks = {}
            for hook in hooks:
                hook.remove()

    def _arrived(self, parameter: torch.Tensor) -> None:
        self.trained[id(parameter)] = parameter
        self._blocks.pop(id(parameter), None)


class _Search:
    """Runs trials until the largest size that fits is known closely enough."""

    def __init__(
        self,
        step: Callable[[int], object],
        gradients: _StandInGradients,
        headroom: float,
        progress: bool,
    ) -> None:
        self._step = step
        self._gradients = gradients
        self._headroom = headroom
        self._progress = progress
        self._model = Extrapolation()
        self.trials: list[Trial] = []

    def run(self, start: int, wanted: int | None) -> int:
        fits = 0
        too_large = math.inf if wanted is None else wanted + 1
        size = start
        tried = []
        for _ in range(_MOST_TRIALS):
            tried.append(size)
            if self._try(size, is_accumulating=wanted is not None and size < wanted):
                fits = size
            else:
                too_large = size
            size = self._model.next_size(fits, too_large, tried)
            if size <= fits:
                break
        if not fits:
            raise NothingFits(messages.nothing_fits(_traceback_holds_memory()))
        if too_large == math.inf and self._model.size_at_budget() == math.inf:
            raise GpumemError(messages.NO_GROWTH)
        return fits

    def peak_of(self, batch_size: int) -> int:
        return max(self._model.peaks[batch_size].values())

    def _try(self, batch_size: int, is_accumulating: bool) -> bool:
        """Run one trial, and return whether that size fits."""
        peak_by_card = self._measure_a_typical_run(batch_size, is_accumulating)
        if peak_by_card is None:
            self._record(Trial(batch_size, None))
            return False
        if not peak_by_card:
            raise GpumemError(messages.NOTHING_ALLOCATED)
        self._model.peaks[batch_size] = peak_by_card
        self._record(Trial(batch_size, self.peak_of(batch_size)))
        # On Windows a trial can spill into CPU RAM, which must not be counted as capacity.
        allocator.empty_cache()
        for card in peak_by_card:
            self._model.budget[card] = allocator.capacity(card) * (1 - self._headroom)
            self._model.resident[card] = allocator.counters()[card].allocated
        # No batch is smaller than 1, so that size may use the headroom.
        return batch_size == 1 or self._model.is_within_budget(batch_size)

    def _record(self, trial: Trial) -> None:
        self.trials.append(trial)
        if self._progress:
            print(messages.trial(len(self.trials), trial.batch_size, trial.peak), flush=True)

    def _measure_a_typical_run(
        self, batch_size: int, is_accumulating: bool
    ) -> dict[int, int] | None:
        """Run the step once, or twice if the first run was unlike those that would follow it."""

        def step() -> None:
            if is_accumulating:
                with self._gradients.in_place():
                    self._step(batch_size)
            else:
                self._step(batch_size)

        trained_before = len(self._gradients.trained)
        allocated_before = _allocated()
        peak_by_card = _measure(step)
        if not peak_by_card:
            return peak_by_card
        made_optimizer_state = not self.trials and _allocated() > allocated_before
        found_new_gradients = len(self._gradients.trained) > trained_before
        # Under `cudnn.benchmark`, each shape's first run takes the largest workspace that fits.
        if made_optimizer_state or found_new_gradients or torch.backends.cudnn.benchmark:
            return _measure(step)
        return peak_by_card


def _allocated() -> int:
    return allocator.total(allocator.counters()).allocated


def _measure(step: Callable[[], object]) -> dict[int, int] | None:
    """Return the peak on each GPU that the step uses, or None if it ran out of memory."""
    gc.collect()
    allocator.empty_cache()
    with peaks.keeper.installed(), oom.expected(), oom.without_warnings():
        recorder = peaks.PeakRecorder()
        try:
            step()
        except RuntimeError as error:
            if family_of(f"{type(error).__name__}: {error}") not in _OUT_OF_MEMORY:
                raise
            return None
        peak_by_card = {}
        for card, now in enumerate(allocator.counters()):
            peak = recorder.peak(card, now) or now.peak
            if peak > recorder.before_on(card).allocated:
                peak_by_card[card] = peak
        return peak_by_card
