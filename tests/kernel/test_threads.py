"""Other threads go on building and dropping things while we look."""

import pytest

pytestmark = [pytest.mark.cuda, pytest.mark.heap]

STRESS = """
import collections, random, jupyter_gpumem

def small(): return torch.empty(256, device="cuda")
def tuples(rng): return tuple(small() for _ in range(rng.randrange(40)))
def lists(rng): return sorted(map(lambda _: small(), range(rng.randrange(40))), key=id) + list(small().unbind())
def dicts(rng): return collections.OrderedDict((n, {n: small()}) for n in range(rng.randrange(40)))
def generators(rng):
    def paused():
        held = small(); yield frozenset(small() for _ in range(3)); yield held
    made = [paused() for _ in range(8)]
    return made, [next(each) for each in rng.sample(made, 4)]
def graphs(rng):
    shared["loss"] = loss = functools.reduce(lambda x, _: (x * small()).tanh(), range(20), weight).sum()
    return loss.backward() if rng.random() < 0.7 else loss

def work(build, seed):
    rng, mine, rounds = random.Random(seed), small(), 0
    if seed % 2: sys.setprofile(lambda *_: None)  # a profiler writes a frame's `f_locals` back
    try:
        while not stop.is_set():
            shared[build.__name__, rounds % 3] = build(rng)
            rounds += 1
            assert mine.numel() == 256
            time.sleep(0.002)
    except BaseException as error:
        errors.append(repr(error))
    finished[build.__name__] = rounds

weight, steady = small().requires_grad_(), mib(100)
shared, errors, finished, stop = {}, [], {}, threading.Event()
builders = (tuples, lists, dicts, generators, graphs)
threads = [threading.Thread(target=work, args=(build, seed)) for seed, build in enumerate(builders)]
interval = sys.getswitchinterval(); sys.setswitchinterval(1e-4)
for thread in threads: thread.start()
"""
# A whole search takes seconds, so most looks leave out the libraries, which no thread is changing.
LOOKS = """
from jupyter_gpumem.holders.snapshot import _Search
def brief_stages(search):
    walk, roots = search._walk, search._roots
    return [lambda: walk.start(roots.variables()), lambda: walk.start(roots.threads()), walk.sweep]
gc.collect(); gc.freeze()  # the sweep then meets only what is new
all_stages, _Search._stages = _Search._stages, brief_stages
try:
    largest = {jupyter_gpumem.why().holders[0].path for look in range(looks)}
finally:
    _Search._stages = all_stages; gc.unfreeze()
largest |= {jupyter_gpumem.why().holders[0].path}
plan = jupyter_gpumem.offload("shared", dry_run=True)
stop.set(); sys.setswitchinterval(interval)
for thread in threads: thread.join()
"""


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("looks", [25, pytest.param(200, marks=pytest.mark.slow)])
def test_looks_harm_no_thread(machine, looks):
    kernel = machine.kernel()
    kernel.run("%gpumem quiet all\n" + STRESS)
    kernel.run(f"looks = {looks}\n" + LOOKS)
    assert kernel.value("[errors, list(largest)]") == [[], ["steady"]]
    rounds = kernel.value("finished")
    assert len(rounds) == 5 and min(rounds.values()) > 1


@pytest.mark.since_torch(2, 10)
def test_saved_tensors_are_not_read_during_another_threads_backward_pass(kernel):
    kernel.run("""
        from jupyter_gpumem.session.session import Session
        inside, go = threading.Event(), threading.Event()
        w = torch.ones(1024, device="cuda", requires_grad=True)
        loss = (rows(50) * w).sum()
        loss.register_hook(lambda grad: (inside.set(), go.wait(), None)[-1])
        worker = threading.Thread(target=loss.backward, kwargs={"retain_graph": True})
        worker.start(); inside.wait()
        during = Session.current.finder.find(seconds=0.5)
        go.set(); worker.join()
    """)
    assert kernel.value("[during.complete, during.unexplained >> 20]") == [False, 50]
    assert kernel.json("why")["holders"][0]["path"] == "loss"
