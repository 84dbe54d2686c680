"""`%%gpuspill` beside `torch.autograd.graph.save_on_cpu`."""

from statistics import median

from support.kernel import Kernel
from support.machine import MIB, Machine
from support.remedies import LIBRARY_SETTINGS
from support.spilling import LEAVE_ROOM, spill

from .tools import Rows

TRANSFORMER = """
def make():
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
    tokens = torch.ones(4, 256, dtype=torch.long)
    return model, {"input_ids": tokens, "labels": tokens}
"""
RESNET = """
def make():
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    return model, {"pixel_values": torch.empty(32, 3, 224, 224), "labels": torch.ones(32).long()}
"""
WORKLOADS = {"distilgpt2's shape, 4 × 256 tokens": TRANSFORMER, "ResNet-50, batch 32": RESNET}
# The weights are never written, so that the simulator has nothing to copy.
TRAIN = """
import contextlib, transformers
def train(steps, around=contextlib.nullcontext):
    with torch.device("meta"):
        model, inputs = make()
    model.to_empty(device="cuda").tie_weights()
    inputs = {name: torch.empty_like(value, device="cuda") for name, value in inputs.items()}
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        with around():
            loss = model(**inputs).loss
        loss.backward(); optimizer.step(); optimizer.zero_grad()
"""
SMALL_OPERATIONS = """
import jupyter_gpumem
from torch.utils._python_dispatch import TorchDispatchMode
class Nothing(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **(kwargs or {}))
layer = nn.TransformerEncoderLayer(256, 4, batch_first=True, device="cuda")
x = torch.empty(8, 32, 256, device="cuda")
def seconds(mode):
    with mode(), torch.autograd.set_multithreading_enabled(False):
        started = time.thread_time()
        for _ in range(100): layer(x).sum().backward()
        return time.thread_time() - started
"""
_LEAST_ROOM = 32


def run(machine: Machine) -> Rows:
    yield ["Measure", "Workload", "`%%gpuspill`", "Compared with"]
    kernel = machine.kernel(**LIBRARY_SETTINGS)
    kernel.run(LEAVE_ROOM + TRAIN)
    for label, workload in WORKLOADS.items():
        kernel.run(workload + "leave_room(); torch.cuda.reset_peak_memory_stats(); train(2)")
        peak = kernel.value("torch.cuda.max_memory_allocated()") / MIB
        ours = _smallest_room(kernel, "%%gpuspill\ntrain(2)", peak)
        theirs = _smallest_room(kernel, "train(2, torch.autograd.graph.save_on_cpu)", peak * 1.3)
        compared = f"{peak:,.0f} MiB plain, {theirs:,.0f} MiB with `save_on_cpu`"
        yield ["Smallest room", label, f"{ours:,.0f} MiB", compared]

        for share in (0.75, 0.5):
            kernel.run(f"leave_room({peak * share})")
            earlier = spill(kernel, "train(3)")
            later = spill(kernel, "train(5)")
            moved = (later["moved"] - earlier["moved"]) / 2
            shortfall = later["need"] - later["room"]
            measure = f"Moved in a steady step, in {share:.0%} of the peak"
            yield [
                measure,
                label,
                f"{moved / MIB:,.0f} MiB",
                f"{moved / shortfall:.1f}× the shortfall",
            ]
        need = later["need"] / MIB
        yield [
            "Reported need",
            label,
            f"{need:,.0f} MiB",
            f"{need / peak - 1:+.1%} on a larger GPU",
        ]

    kernel.run("leave_room()\n" + SMALL_OPERATIONS)
    kernel.run("seconds(Nothing);")
    ratios = [_cost_against_an_empty_mode(kernel) for _ in range(7)]
    ratio = f"{median(ratios):.2f}×"
    yield ["CPU time, nothing to evict", "One small layer", ratio, "An empty dispatch mode"]


def _cost_against_an_empty_mode(kernel: Kernel) -> float:
    return float(kernel.run("seconds(jupyter_gpumem.spill) / seconds(Nothing)").result)


def _smallest_room(kernel: Kernel, cell: str, enough: float) -> float:
    """Halve the interval until it is within 5%, or the room is hardly any."""
    too_little = 0.0
    while enough - too_little > enough / 20 and enough > 2 * _LEAST_ROOM:
        room = (too_little + enough) / 2
        kernel.run("%gpumem clean")
        kernel.run(f"leave_room({room})")
        if kernel.run(cell, check=False).status == "ok":
            enough = room
        else:
            too_little = room
    kernel.run("%gpumem clean")
    return enough
