"""Find out from this thread's stack what IPython is running.

The shell's own attributes cannot tell, because it keeps one set of them for all its subshells.
"""

import sys
from types import FrameType
from typing import Any

from ...interpreter import frames
from ...interpreter.frame_locals import local_variables


def is_inside_a_cell() -> bool:
    """Tell whether the caller was called by a cell's code, as `%%capture` is."""
    calls = _calls_of("run_code")
    return any(frame.f_code.co_filename.endswith("shell.py") for frame in calls)


def execution() -> Any:
    """Return the ExecutionResult of the cell or hidden request that is running, or None."""
    for frame in _calls_of("run_cell_async"):
        # A kernel may wrap this method in one of the same name, which has no such variable.
        if "result" in frame.f_code.co_cellvars:
            return local_variables(frame).get("result")
    return None


def count_of(result: Any) -> int | None:
    """Return the n of `In[n]`. A hidden request has none."""
    if result is None or not result.info.store_history:
        return None
    count: int | None = result.execution_count
    return count


def comm_of_a_widget_event() -> Any:
    """Return the comm that is handling a click or a new value, or None.

    A reloaded page also sends messages, to ask for the widgets' state. Those are not events.
    """
    calls = _calls_of("handle_msg")
    if not calls:
        return None
    arguments: dict[str, Any] = local_variables(calls[0])
    data = arguments.get("msg", {}).get("content", {}).get("data")
    if isinstance(data, dict) and data.get("method") in ("update", "custom"):
        return arguments.get("self")
    return None


def _calls_of(function: str) -> list[FrameType]:
    """Return the frames of functions with this name, from the innermost."""
    stack = frames.outwards(sys._getframe(1))
    return [frame for frame in stack if frame.f_code.co_name == function]
