"""All that is recorded of a watched span, beyond what every span has."""

from typing import Any

from ..pytorch import runtime
from .layer_tracer import LayerTracer
from .line_tracer import LineTracer
from .record import PeakRecord


class Watch:
    """Its recorders."""

    def __init__(self) -> None:
        self.record = PeakRecord()
        self.lines: LineTracer | None = None
        self.layers: LayerTracer | None = None
        self.notes: list[str] = []
        # Of the blocks from before the span, by address:
        self.roles_before: dict[int, tuple[str, int]] = {}  # with their sizes
        self.cells_before: dict[int, int | None] = {}

    def start(self, namespace: dict[str, Any], lines: bool, layers: bool) -> None:
        """`namespace` has the globals of the watched code."""
        if runtime.loaded():  # otherwise the session starts it, at the import
            self.record.start()
        if layers and (obstacle := LayerTracer.obstacle()):
            self.notes.append(f"Layers were not traced: {obstacle}.")
        elif layers:
            self.layers = LayerTracer(namespace)
            self.layers.start()
        if lines and (obstacle := LineTracer.obstacle()):
            self.notes.append(f"Lines were not traced: {obstacle}.")
        elif lines:
            self.lines = LineTracer(namespace)
            self.lines.start()

    def stop(self, wants_a_report: bool) -> None:
        try:
            for name, tracer in (("Lines", self.lines), ("Layers", self.layers)):
                if tracer and not tracer.stop():
                    self.notes.append(
                        f"{name} may be incomplete: an interrupt or another tool ended the tracing."
                    )
        finally:
            self.record.finish(wants_a_report)
