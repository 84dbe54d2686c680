"""Follow a kernel from cell to cell. All that concerns GPUs is in `gpu`, which loads later."""

import contextlib
import functools
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..ledger.history import Cell, CellDevice
from ..probes import frames, own_process
from ..probes.pytorch import ImportWatch
from . import watch
from .guard import never_failing_the_cell
from .notices import Notices
from .publisher import Publisher
from .running import RunningCell
from .settings import GpuMem

if TYPE_CHECKING:
    from .gpu import GpuTracker

active: "Tracker | None" = None


class Tracker:
    def __init__(self, shell: Any, settings: GpuMem) -> None:
        self.shell, self.settings = shell, settings
        self.cells: deque[Cell] = deque()
        self.notices = Notices(shell)
        self.publisher = Publisher(self)
        self.running: RunningCell | None = None
        self.cells_started = 0
        self.on_change: Callable[[], None] | None = None
        self._hooks = {"pre_run_cell": self._before_cell, "post_run_cell": self._after_cell}
        self._undo = contextlib.ExitStack()

    @functools.cached_property
    def gpu(self) -> "GpuTracker":
        from .gpu import GpuTracker

        gpu = GpuTracker(self)
        self._undo.callback(gpu.stop)
        return gpu

    @property
    def gpu_so_far(self) -> "GpuTracker | None":
        """None until PyTorch is imported or a command is run."""
        return vars(self).get("gpu")

    def start(self) -> None:
        self._undo.enter_context(own_process.marking_descendants())
        self._undo.callback(ImportWatch(self._on_pytorch).remove)
        self._undo.callback(self.publisher.stop)
        for event, hook in self._hooks.items():
            self.shell.events.register(event, hook)
            self._undo.callback(self.shell.events.unregister, event, hook)
        with never_failing_the_cell():
            self.publisher.start()
            self.notices.at_load()
            if frames.inside_cell():  # the rest of the loading cell counts too
                self._open(getattr(self.shell.displayhook.exec_result, "info", None))

    def stop(self) -> None:
        self._close()
        self._undo.close()

    def hush(self) -> None:
        """Add nothing to the running cell's output."""
        if self.running:
            self.running.hushed = True

    def _on_pytorch(self) -> None:
        with never_failing_the_cell():
            self.gpu.attach()

    def _before_cell(self, info: Any) -> None:
        with never_failing_the_cell():
            if not frames.inside_cell():
                self._close()
                self._open(info)
            if options := watch.options_of(info.raw_cell):
                self.gpu.watch(options)

    def _open(self, info: Any) -> None:
        source, cell_id = getattr(info, "raw_cell", ""), getattr(info, "cell_id", None)
        cell = RunningCell(source, cell_id, own_process.host_memory())
        if gpu := self.gpu_so_far:
            gpu.open(cell)
        self.cells_started += 1
        self.running = cell

    def _close(self) -> RunningCell | None:
        cell, self.running = self.running, None
        if cell:
            cell.finish()
        return cell

    def _after_cell(self, result: Any) -> None:
        # An interrupt that lands here was meant for the cell, which is already over.
        with contextlib.suppress(KeyboardInterrupt), never_failing_the_cell():
            if not frames.inside_cell() and (cell := self._close()):
                self._account_for(cell, result)

    def _account_for(self, cell: RunningCell, result: Any) -> None:
        seconds, host = time.monotonic() - cell.started, own_process.host_memory()
        count = result.execution_count if result and result.info.store_history else None
        error = result.error_in_exec if result else None
        gpu = self.gpu_so_far if error is None else self.gpu
        devices: tuple[CellDevice, ...] = ()
        try:
            if gpu:
                devices = gpu.measure(cell, count)
                gpu.report(cell, count, devices, error)
        finally:
            record = Cell(
                count=count,
                ok=bool(result and result.success),
                host_delta=host - cell.host_before if host and cell.host_before else None,
                devices=devices,
                warnings=tuple(cell.warnings),
                seconds=seconds,
                cell_id=cell.cell_id,
                title=cell.title,
            )
            self.cells.append(record)
            while len(self.cells) > self.settings.history_length:
                self.cells.popleft()
        if cell.watch:
            self.gpu.report_watched(cell, record)
        if devices or cell.warnings:
            self.publisher.publish()
            if self.on_change:
                self.on_change()
