"""How long it takes to learn what holds the memory."""

from collections.abc import Sequence

from support.machine import Machine

from .tools import Rows, fill_heap, inside_ms, round_trip_ms, verdict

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
HIDING_PLACES = {
    "a library's global": f"import json; json.kept = {TENSORS}\n%gpumem clean",
    "an old cycle": "json.kept.append(json.kept); gc.collect(); gc.disable(); del json.kept",
    # Nothing short of every object in the heap can show that no Python object refers to this.
    "C code": "import atexit, weakref; registered = []\n"
    "def register(kept): registered.append(weakref.ref(atexit.register(lambda: kept)))\n"
    "register(max((o for o in gc.get_objects() if type(o) is list and o and o[-1] is o), key=len))",
}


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
    often, seldom = (15, 3) if scale == 1 else (3, 1)
    collection = inside_ms(kernel, "gc.collect()", seldom)

    def row(place: str, ms: float, limit: float, peers: Sequence[float] = ()) -> list[str]:
        compared = [f"{each:.0f} ms ({each / ms:.1f}×)" for each in peers] or [""] * len(PEERS)
        label = f"{10_000 * scale:,}, {2 * scale} million"
        return [
            label,
            place,
            f"{ms:.0f} ms",
            f"{ms / collection:.2f}×",
            *compared,
            verdict(ms, limit),
        ]

    ours = inside_ms(kernel, WHY, often)
    yield row("a list", ours, 100 * scale, [inside_ms(kernel, c, seldom) for c in PEERS.values()])
    kernel.run("tensors = [dict(item=each) for each in tensors]")
    yield row("a dict each, in a list", inside_ms(kernel, WHY, often), 100 * scale)
    kernel.run("tensors = [each['item'] for each in tensors]")
    kernel.run("def fail(x): 1 / 0\nfail(globals().pop('tensors'))", check=False)
    yield row("a traceback", inside_ms(kernel, WHY, often), 100 * scale)
    for place, cell in HIDING_PLACES.items():
        kernel.run(cell)
        yield row(place, inside_ms(kernel, WHY, seldom), 2000 * scale)
    kernel.run("weights = mib(100)")
    warned, idle = (round_trip_ms(kernel, cell, 5) for cell in ("torch.cuda.empty_cache()", "pass"))
    yield row("C code, in a warning", warned - idle, 250)
    kernel.run(f"atexit.unregister(registered[0]())\n%gpumem clean\n{LOSSES.format(5000 * scale)}")
    yield row("a list of losses, with their graphs", inside_ms(kernel, WHY, seldom), 100 * scale)
