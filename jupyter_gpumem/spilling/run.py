"""Begin and end one spill, and put back all that it changes."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from ..errors import GpumemError
from ..holders import snapshot as snapshots
from ..holders.clock import Clock
from ..holders.roots import RootProvider
from ..pytorch import allocator, oom, peaks, runtime, spilled
from ..pytorch.patches import Patch
from ..results.spills import Spilled
from ..tracking.origins import Origins
from . import addresses, dating, returning, survey, threads
from .gpus import Gpus
from .ledger import SMALLEST
from .spiller import Spiller

_ONE_LOADING_THREAD = "HF_DEACTIVATE_ASYNC_LOAD"


class Spill:
    """From `begin` to `end`, this thread's operations make room for themselves."""

    def __init__(
        self, roots: RootProvider, origins: Origins, on_first_move: Callable[[], None]
    ) -> None:
        self._roots = roots
        self._origins = origins
        self._on_first_move = on_first_move
        self._undo = contextlib.ExitStack()

    def begin(self) -> None:
        """If this raises, nothing has been changed."""
        movable, fixed = self._survey()
        with contextlib.ExitStack() as undo:
            undo.callback(self._give_back_ram)
            spilled.running = self
            undo.enter_context(peaks.keeper.installed())
            undo.enter_context(oom.without_warnings())
            failed_requests = undo.enter_context(oom.expected())
            self._gpus = Gpus(failed_requests, set(fixed))
            undo.callback(self._gpus.close)
            self._spiller = Spiller(self._gpus, self._note_first_move)
            for index in allocator.cards_in_use():
                self._gpus.open(index)
            self._adopt(list(movable.values()))
            self._peaks = peaks.PeakRecorder()
            self._settings = undo.enter_context(contextlib.ExitStack())
            self._change_settings(self._settings)
            self._undo = undo.pop_all()

    def end(self, has_finished: bool) -> Spilled:
        with self._undo:
            self._settings.close()
            device, need, room = self._fullest_gpu()
            self._gpus.close()
            self._spiller.ledger.clear()
            self._settle()
        shelf = self._spiller.shelf
        batch_size = None
        if need > room and has_finished:
            batch_size = self._spiller.batches.size_that_fits
        still_out = allocator.total(allocator.counters()).spilled
        return Spilled(
            need, room, shelf.moved, still_out, shelf.seconds, batch_size, device, has_finished
        )

    def new_storage(self, index: int, size: int) -> Any:
        gpu = self._gpus.open(index)
        with gpu.moving():
            storage = gpu.new_storage_anywhere(size)
        if gpu.is_out(storage):
            self._spiller.shelf.note_that_some_are_out()
        return storage

    def _survey(self) -> survey.Survey:
        if not runtime.started():
            return survey.Survey({}, {})
        with snapshots.take(self._roots, Clock(), with_spilled=True) as snapshot:
            if not snapshot.complete:
                raise GpumemError("Cannot spill while another thread is in a backward pass.")
            found = survey.of(snapshot)
        dating.remember(self._origins, found.movable)
        return found

    def _adopt(self, storages: list[Any]) -> None:
        """The tensors of earlier cells can make room too, although no operation has used them."""
        for storage in storages:
            if storage.nbytes() >= SMALLEST:
                self._spiller.ledger.add(storage)

    def _change_settings(self, undo: contextlib.ExitStack) -> None:
        undo.enter_context(addresses.watched())
        undo.callback(Patch(torch.cuda.graph, "__enter__", _refuse_a_capture).remove)
        undo.callback(Patch(torch.cuda.CUDAGraph, "capture_begin", _refuse_a_capture).remove)
        # The backward pass then runs on this thread, so that only one thread ever moves tensors.
        undo.enter_context(torch.autograd.set_multithreading_enabled(False))
        undo.enter_context(_loading_on_one_thread())
        undo.enter_context(self._spiller)

    def _note_first_move(self) -> None:
        spilled.note_an_episode()
        self._on_first_move()

    def _fullest_gpu(self) -> tuple[int | None, int, int]:
        """Return its index, the need there, and the room."""
        candidates = []
        for index, gpu in self._gpus.opened.items():
            need = self._peaks.peak_with_spilled(index)
            candidates.append((index, need, gpu.measure_room()))
        return max(candidates, key=lambda gpu: gpu[1] - gpu[2], default=(None, 0, 0))

    def _settle(self) -> None:
        """Leave on each GPU what fits and is most wanted there."""
        shelf = self._spiller.shelf
        has_some_out = allocator.total(allocator.counters()).spilled > 0
        if not (shelf.has_moved or has_some_out) or allocator.sticky_error():
            return
        started = time.perf_counter()
        # Beside another thread, or without more RAM, every tensor is still valid where it is.
        with contextlib.suppress(GpumemError):
            threads.require_none_on_the_gpu()
            # One of cuBLAS's workspaces may be in CPU RAM, and would slow every later cell.
            torch._C._cuda_clearCublasWorkspaces()
            movable = list(self._survey().movable.values())
            for gpu in self._gpus.opened.values():
                shelf.moved += returning.settle(gpu, movable)
            dating.tell(self._origins, movable)
        shelf.seconds += time.perf_counter() - started

    def _give_back_ram(self) -> None:
        spilled.running = None
        if not allocator.sticky_error():
            spilled.give_back_free_ram()


def _refuse_a_capture(*_: object, **__: object) -> NoReturn:
    raise GpumemError("A CUDA graph cannot be captured while spilling, since tensors may move.")


@contextlib.contextmanager
def _loading_on_one_thread() -> Iterator[None]:
    """`transformers` would put a model on the GPU from other threads, which cannot spill."""
    if _ONE_LOADING_THREAD in os.environ:
        yield
        return
    os.environ[_ONE_LOADING_THREAD] = "1"
    try:
        yield
    finally:
        os.environ.pop(_ONE_LOADING_THREAD, None)


def _step_aside_in_a_fork() -> None:
    """A data loader's worker inherits the dispatch mode, and must not call CUDA."""
    if isinstance(spilled.running, Spill):
        spilled.running._spiller.is_off = True


os.register_at_fork(after_in_child=_step_aside_in_a_fork)
