"""What explaining a peak costs, and how its roles compare with MemTracker's."""

import json
import time
from statistics import median

from support.kernel import Kernel
from support.machine import MIB, Machine

from .tools import Rows, verdict
from .training import SET_UP

STEPS, ROUNDS = 600, 7
TIMED = "{}\nstart = time.perf_counter()\n{}\nspent = time.perf_counter() - start"
TRAIN = f"train({STEPS})"
TRACKER = """
from torch.distributed._tools.mem_tracker import MemTracker
def tracked(step, steps):
    tracker = MemTracker(); tracker.track_external(model, optimizer)
    with tracker:
        for _ in range(steps): step(); tracker.reset_mod_stats()
    return tracker
"""
TOOLS = (
    ("control", "", TRAIN, None),
    ("`%%gpuwatch`", "%%gpuwatch", TRAIN, 1.25),
    ("`%%gpuwatch --layers`", "%%gpuwatch --layers", TRAIN, 2),
    ("`%%gpuwatch --lines`", "%%gpuwatch --lines", TRAIN, None),
    ("MemTracker", "", f"tracked(lambda: train(1), {STEPS})", None),
    ("pytorch_memlab's `%mlrun`", "", f"%mlrun -q -f train {TRAIN}", None),
)
TRANSFORMER = """
import transformers
model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").cuda().train()
optimizer = torch.optim.AdamW(model.parameters())
def step():
    tokens = torch.ones(shape, dtype=torch.long, device="cuda")
    model(tokens, labels=tokens).loss.backward(); optimizer.step(); optimizer.zero_grad()
"""
# Its roles, and ours that stand for each.
ROLES = {
    ("Parameter", "Buffer"): ("parameters",),
    ("Gradient",): ("gradients",),
    ("Optstate",): ("optimizer_state", "optimizer_step"),
    ("Activation",): ("activations", "other"),
    ("Temp",): ("backward",),
    ("Other",): ("workspaces", "earlier", "unknown"),
}


def _run(kernel: Kernel, magic: str, code: str) -> tuple[float, float]:
    """The seconds of the loop, and those that the rest of the cell's round trip took."""
    started = time.perf_counter()
    kernel.run(TIMED.format(magic, code))
    whole, spent = time.perf_counter() - started, kernel.value("spent")
    return spent, whole - spent


def cost(machine: Machine) -> Rows:
    yield ["Tool", "Loop, against no tool", "Target", "Outside the loop", "Target"]
    kernel = machine.kernel(hurried=True)
    kernel.run(f"{SET_UP}\n{TRACKER}\n%load_ext pytorch_memlab")
    for label, magic, code, limit in TOOLS:
        ratios, rests, bare = [], [], _run(kernel, "", TRAIN)[0]
        for _ in range(ROUNDS if magic or code == TRAIN else 1):
            spent, rest = _run(kernel, magic, code)
            before, bare = bare, _run(kernel, "", TRAIN)[0]
            ratios.append(2 * spent / (before + bare))
            rests.append(rest * 1000)
        ratio, ms = median(ratios), median(rests)
        report = [f"{ms:.0f} ms", verdict(ms, 1000)] if magic else ["", ""]
        yield [label, f"{ratio:.2f}×", verdict(ratio, limit, "×") if limit else "", *report]


def roles(machine: Machine) -> Rows:
    yield ["Batch", "MemTracker's role", "Ours", "Its MiB", "Our MiB", "Difference"]
    kernel = machine.kernel(HF_HUB_DISABLE_PROGRESS_BARS=1, USE_HUB_KERNELS=0)
    kernel.run(TRANSFORMER + TRACKER)
    for shape in ((8, 256), (1, 16)):
        kernel.run(f"shape = {shape}; step()")
        report = json.loads(kernel.run("%%gpuwatch --json\nstep()").stdout)
        ours = report["devices"][0]["at_peak"]["roles"]
        peak = "tracked(step, 1).get_tracker_snapshot('peak')[torch.device('cuda', 0)]"
        theirs = kernel.value(f"{{getattr(k, 'value', k): n for k, n in {peak}.items()}}")
        for their_roles, our_roles in ROLES.items():
            a, b = sum(theirs[r] for r in their_roles), sum(ours[r] for r in our_roles)
            if max(a, b) >= MIB:
                names = " + ".join(their_roles), " + ".join(f"`{r}`" for r in our_roles)
                difference = f"{b / a - 1:+.1%}" if a >= MIB else "only ours"
                yield [f"{list(shape)}", *names, f"{a / MIB:.0f}", f"{b / MIB:.0f}", difference]
