"""How long it takes to learn what holds the memory."""

import time
from statistics import median

from support.machine import Machine

from .tools import Rows, fill_heap, inside_ms, verdict

WHY = "%gpumem why"
PEERS = {
    "pytorch_memlab": "from pytorch_memlab import MemReporter\n"
    "with contextlib.redirect_stdout(io.StringIO()): MemReporter().report()",
    "stormlog": "from stormlog.cuda_native_debug import build_cuda_tensor_attribution_index\n"
    "build_cuda_tensor_attribution_index()",
}
TENSORS = 'sys.last_traceback.tb_next.tb_next.tb_frame.f_locals["x"]'
LOSSES = """
w = torch.ones(100, device="cuda", requires_grad=True)
losses = [(torch.empty(100, device="cuda") * w).sum() for _ in range({})]
"""
# Each cell moves the tensors on from where the last one put them. Then comes the limit.
HIDING_PLACES = {
    "a library's global": (f"import json; json.kept = {TENSORS}\n%gpumem clean", 3),
    "an old cycle": ("json.kept.append(json.kept); gc.collect(); gc.disable(); del json.kept", 10),
    # Nothing short of every object in the heap can show that no Python object refers to this.
    "C code": (
        "import atexit, weakref; registered = []\n"
        "def register(kept): registered.append(weakref.ref(atexit.register(lambda: kept)))\n"
        "cycles = (o for o in gc.get_objects() if type(o) is list and o and o[-1] is o)\n"
        "register(max(cycles, key=len))",
        10,
    ),
}
ERRORS = (
    ("a list of losses", "kept = []\nwhile True: kept.append(net(rows(2)).mean())", "`kept`"),
    (
        "a batch",
        "bs = 2**18\nfor _ in [0]: net(torch.ones(bs, 1024).cuda()).sum().backward()",
        "`bs`",
    ),
)
TIME_THE_END = """
net = nn.Sequential(*[m for _ in range(4) for m in (nn.Linear(1024, 1024), nn.Tanh())]).cuda()
ends, hooks = [], get_ipython().events.callbacks["post_run_cell"]
hooks.insert(0, lambda _: ends.append(time.perf_counter()))
hooks.append(lambda _: ends and ends.append(time.perf_counter() - ends.pop()))
"""
CHAIN = """
chain = [torch.ones(4, device="cuda", requires_grad=True) * 2]
for _ in range({}): chain.append(chain[-1].sin().view(4))
"""


def run(machine: Machine) -> Rows:
    yield ["Tensors, among objects", "Held by", "`why`", "Against `gc.collect()`", *PEERS, "Target"]
    for scale in (1, 10):
        yield from _at(machine, scale)
        machine.close()


def _at(machine: Machine, scale: int) -> Rows:
    kernel = machine.kernel()
    kernel.run(
        "%gpumem quiet all\nimport contextlib, io, warnings; warnings.simplefilter('ignore')"
    )
    fill_heap(kernel, 2_000_000 * scale, 10_000 * scale)

    def row(place: str, limit: float, with_peers: bool = False) -> list[str]:
        """A collection is timed beside each search, since the machine's speed drifts."""
        times = [
            (inside_ms(kernel, WHY), inside_ms(kernel, "gc.collect()") if is_safe else collection)
            for _ in range(3 if scale == 1 else 1)
        ]
        ms, ratio = median(ms for ms, _ in times), median(ms / full for ms, full in times)
        peers = [""] * len(PEERS)
        if with_peers:
            peers = [f"{inside_ms(kernel, cell) / ms:.1f}× ours" for cell in PEERS.values()]
        label = f"{10_000 * scale:,}, {2 * scale} million"
        return [label, place, f"{ms:.0f} ms", f"{ratio:.2f}×", *peers, verdict(ratio, limit, "×")]

    collection, is_safe = inside_ms(kernel, "gc.collect()"), True
    yield row("a list", 1, with_peers=True)
    kernel.run("tensors = [dict(item=each) for each in tensors]")
    yield row("a dict each, in a list", 1)
    kernel.run("tensors = [each['item'] for each in tensors]")
    kernel.run("def fail(x): 1 / 0\nfail(globals().pop('tensors'))", check=False)
    yield row("a traceback", 1)
    for place, (cell, limit) in HIDING_PLACES.items():
        collection = inside_ms(kernel, "gc.collect()") if is_safe else collection
        kernel.run(cell)
        is_safe = place != "an old cycle"  # a collection would free it
        yield row(place, limit)
    kernel.run(f"atexit.unregister(registered[0]())\n%gpumem clean\n{LOSSES.format(5000 * scale)}")
    yield row("a list of losses, with their graphs", 3)


def warnings(machine: Machine) -> Rows:
    yield ["A warning about 100 MiB in", "Time", "Against `gc.collect()`", "Names it", "Target"]
    for objects in (0, 2_000_000):
        kernel = machine.kernel(hurried=True)
        fill_heap(kernel, objects, 10_000)
        kernel.run("import json; gc.disable()\nclass Trainer: ...")
        for place, cell, name in (
            ("a variable", "kept = mib(100)", "kept"),
            ("a cycle", "t = Trainer(); t.t, t.kept = t, mib(100); del t", "cycles"),
            ("a library's global", "json.kept = mib(100)", "json.kept"),
        ):
            collection = inside_ms(kernel, "gc.collect()")
            kernel.run(cell)
            started = time.perf_counter()
            text = kernel.run("torch.cuda.empty_cache()").text
            ms = (time.perf_counter() - started) * 1000
            named = "no" if name not in text else "at least" if "at least" in text else "yes"
            label = f"{place}, beside 10,000 tensors and {objects:,} other objects"
            yield [label, f"{ms:.0f} ms", f"{ms / collection:.1f}×", named, verdict(ms, 2000)]
            kernel.run("kept = json.kept = None; gc.collect();")
        machine.close()


def diagnoses(machine: Machine) -> Rows:
    yield ["An error, caused by", "Time", "Against `gc.collect()`", "Names it", "Target"]
    for objects in (0, 2_000_000):
        for cause, cell, name in ERRORS:
            kernel = machine.kernel(hurried=True, SIMGPU_MIB=3072)
            fill_heap(kernel, objects, 10_000)
            kernel.run(TIME_THE_END)
            collection = inside_ms(kernel, "gc.collect()")
            text = kernel.run(cell, check=False).text
            ms = kernel.value("ends[-1]") * 1000
            label = f"{cause}, beside 10,000 tensors and {objects:,} other objects"
            named = "yes" if name in text else "no"
            yield [label, f"{ms:.0f} ms", f"{ms / collection:.1f}×", named, verdict(ms, 2000)]
            machine.close()


def detach(machine: Machine) -> Rows:
    yield ["`detach` on a chain of", "Time", "For each view, against the first row"]
    kernel, first = machine.kernel(), None
    for views in (2000, 8000, 20_000):
        kernel.run(CHAIN.format(views))
        ms = inside_ms(kernel, "%gpumem detach chain")
        first = first or ms / views
        yield [f"{views:,} views", f"{ms:.0f} ms", f"{ms / views / first:.2f}×"]
