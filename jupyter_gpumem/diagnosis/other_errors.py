"""Add what this process knows to the errors that are not its own lack of GPU memory."""

import os
import traceback
from dataclasses import replace

from ..error_text.explain import explain_text
from ..holders import reach, targets
from ..holders.roots import RootProvider
from ..interpreter.objects import is_a
from ..interpreter.source import Source
from ..machine import gpu_processes, nvml_thread
from ..machine.mask import MASK
from ..pytorch import allocator, moved, runtime
from ..results.diagnoses import Explanation
from ..results.fixes import Command, Fix, Wording
from ..tracking import own_account
from . import messages
from .oom import plans
from .oom.plans import Plan

Diagnosis = tuple[Explanation, list[Plan]]

_FULL_GPU = ("cuda_oom", "hip_oom", "driver_oom", "cublas_init", "cudnn_init", "gpu_oom")
_MAY_HIDE_A_FULL_GPU = ("cublas_init", "cudnn_init", "driver_oom", "device_busy", "nvml_assert")


def of_a_shell_command(printed: str, cell: Source, wording: Wording) -> Diagnosis | None:
    """Explain a lack of memory that a command such as `!python train.py` has printed."""
    if not printed.strip():
        return None
    stated = explain_text(printed, wording)
    if stated.family not in _FULL_GPU:
        return None
    held = allocator.total(allocator.counters()).reserved
    missing = stated.facts.get("requested", 0) - stated.facts.get("free", 0)
    if held < max(missing, stated.facts.get("total", 0) / 20, 1):
        return stated, []
    text = messages.PARK_FOR_THE_COMMAND
    plan = plans.of_commands(held, text, Fix((Command("park"),)), cell, wording)
    summary = messages.command_ran_beside(held)
    return replace(stated, summary=summary, advice=(text,), remedies=(plan.remedy,)), [plan]


def after_our_move(
    error: BaseException, stated: Explanation, roots: RootProvider, cell: Source, wording: Wording
) -> Diagnosis | None:
    """Explain a device mismatch, if the failed code could reach tensors that we have moved."""
    on_cpu = {}
    for handle, entry in moved.entries().items():
        if not entry.is_parked:
            on_cpu[handle] = entry
    if not on_cpu or "numpy" in str(error):
        return None
    with reach.exploring(roots, on_cpu, on_cpu) as walk:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            walk.add_frame(frame)
    if not walk.reached.blocks:
        return None
    names: set[str] = set()
    for handle in walk.reached.blocks:
        names.update(on_cpu[handle].names)
    command = wording.mention("offload" if names else "restore")
    if not set(map(targets.start_of, names)) <= set(roots.variable_names()):
        names = set()  # Without names, `resume` brings everything back.
    steps = Fix((Command("resume", tuple(sorted(names))),))
    plan = plans.of_commands(0, messages.MOVE_BACK, steps, cell, wording)
    explanation = replace(
        stated,
        summary=messages.moved_to_the_cpu(command, sorted(names)),
        advice=(messages.run_first(steps, wording),),
        remedies=(plan.remedy,),
    )
    return explanation, [plan]


def present_state(family: str) -> list[str]:
    """Say what this process can see now that bears on this family of errors."""
    if family == "invalid_device" and allocator.devices():
        return [messages.visible_gpus(len(allocator.devices()), MASK, os.environ.get(MASK))]
    if family in _MAY_HIDE_A_FULL_GPU:
        gpus = own_account.devices(nvml_thread.read(nvml_thread.BRIEF))
        free = []
        for gpu in gpus:
            if gpu.free is not None:
                free.append((gpu.label, gpu.free))
        if free:
            return [messages.free_now(free), *_other_notebooks()]
    return []


def _other_notebooks() -> list[str]:
    """This works without a CUDA context, which a full GPU may have had no room for."""
    reading = nvml_thread.read(nvml_thread.BRIEF)
    own_pids = own_account.aliases(reading)
    users = []
    for process in gpu_processes.identify(reading, own_pids).processes:
        is_own = process.pid in own_pids or process.local_pid == os.getpid()
        if process.notebook and process.bytes and not is_own:
            users.append((os.path.basename(process.notebook), process.bytes))
    if not users:
        return []
    return [messages.other_notebooks(users)]


def uses_data_parallel(roots: RootProvider) -> bool:
    gpus_in_use = sum(counters.turnover > 0 for counters in allocator.counters())
    if gpus_in_use > 1:
        return True
    torch = runtime.loaded()
    if not torch:
        return False
    for name in roots.variable_names():
        if is_a(roots.namespace.get(name), torch.nn.DataParallel):
            return True
    return False
