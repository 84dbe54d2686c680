"""After a refusal, a failure or an interrupt the user's objects are as before, or all is said."""

import pytest
from support.machine import MIB
from support.parking import parked

VIEWS = """
parts = [torch.full([2**16], float(n)).cuda()[:64] for n in range(40)]
def whole(): return [each.cpu().tolist() == [n] * 64 for n, each in enumerate(parts)] == [True] * 40
def state(): return sorted({(each.device.type, each.untyped_storage().nbytes()) for each in parts})
"""
# A real signal, at the n-th call of one of our functions.
INTERRUPT_AT = """
import signal
from jupyter_gpumem.move import rebinding
from jupyter_gpumem.pytorch import transfers
def interrupt_at(module, name, n):
    function, calls = getattr(module, name), []
    def counted(*args, **options):
        calls.append(1)
        if len(calls) == n: setattr(module, name, function); signal.raise_signal(signal.SIGINT)
        return function(*args, **options)
    setattr(module, name, counted)
"""


@pytest.mark.parametrize(
    ("verb", "step", "after"),
    [
        ("compact", "transfers, 'copy', 20", ["cuda", 2**18]),
        ("offload", "transfers, 'copy', 20", ["cuda", 2**18]),
        ("compact", "rebinding, 'rebind', 20", ["cuda", 256]),
        ("compact", "transfers, 'copy', 60", ["cuda", 256]),
        ("offload", "rebinding, 'rebind', 20", ["cpu", 256]),
    ],
)
def test_an_interrupt(kernel, verb, step, after):
    kernel.run(VIEWS + INTERRUPT_AT + f"interrupt_at({step})")
    output = kernel.run(f"%gpumem {verb} parts", check=False)
    assert kernel.value("[state(), whole()]") == [[after], True]
    if after[1] == 2**18:
        assert "changed nothing" in output.error and "`parts`" not in output.text
    else:
        assert "too far to stop" in output.error and "`parts`" in output.text


@pytest.mark.parametrize("verb", ["park", "resume"])
def test_an_interrupt_of_a_park_or_a_resume(kernel, verb):
    kernel.run(VIEWS + INTERRUPT_AT + "%gpumem park" * (verb == "resume"))
    kernel.run("interrupt_at(transfers, 'copy', 20)", silent=True)
    before = kernel.allocated(), parked(kernel)
    assert "changed nothing" in kernel.run(f"%gpumem {verb}", check=False).error
    assert (kernel.allocated(), parked(kernel)) == before
    assert kernel.run("print(whole())").stdout == "True\n"


@pytest.mark.simulated
def test_a_limit_on_the_address_space_is_respected(machine):
    kernel = machine.kernel()
    kernel.run("""
        import psutil, resource
        model = nn.Sequential(*(nn.Linear(4096, 4096, device="cuda") for _ in range(8)))
        room = psutil.Process().memory_info().vms + 300 * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (room, resource.RLIM_INFINITY))
    """)
    assert kernel.json("why")["holders"][0]["fix"] == "%gpumem free model"
    assert (
        "RLIMIT_AS. Nothing was changed" in kernel.run("%gpumem offload model", check=False).stderr
    )
    # Something else may take the RAM after the check.
    kernel.run("from jupyter_gpumem.move import placing; placing.check_ram = bool")
    assert "nothing was changed" in kernel.run("%gpumem offload model", check=False).stderr
    assert kernel.value("all(p.is_cuda for p in model.parameters())")


def test_compact_refuses_where_the_copies_could_not_return(kernel):
    kernel.run("part = mib(500)[: 100 * 2**20]; torch.cuda.set_per_process_memory_fraction(0.0001)")
    output = kernel.run("%gpumem compact part", check=False)
    kernel.run("torch.cuda.set_per_process_memory_fraction(1.0)")
    assert "of the 100 MiB that is needed" in output.stderr
    assert kernel.value("[part.is_cuda, part.untyped_storage().nbytes()]") == [True, 500 * MIB]


def test_what_compact_cannot_bring_back_is_parked(kernel):
    kernel.run("""
        part = mib(500)[: 100 * 2**20]; part[:16] = torch.arange(16, dtype=torch.uint8)
        from jupyter_gpumem.pytorch import allocator
        empty_cache = allocator.empty_cache
        def and_lose_the_room():
            allocator.empty_cache = empty_cache; empty_cache()
            torch.cuda.set_per_process_memory_fraction(0.0001)
        allocator.empty_cache = and_lose_the_room
    """)
    output = kernel.run("%gpumem compact part", check=False)
    kernel.run("torch.cuda.set_per_process_memory_fraction(1.0)")
    assert "`part` could not return" in output.stderr and parked(kernel) == 100 * MIB
    assert kernel.json("resume")["bytes"] == 100 * MIB and kernel.value("part.is_cuda")
    assert kernel.value("part[:16].tolist()") == list(range(16))
    assert kernel.json("park")["bytes"] == 100 * MIB


@pytest.mark.parametrize("view", ["[2**20 : 2**20 + 16]", ".view(4, -1)[:, 5:21]"])
def test_only_what_a_view_shows_is_copied(kernel, view):
    kernel.run(f"small = mib(600){view}")
    kernel.run(
        "for row in small.view(-1, 16): row.copy_(torch.arange(16, dtype=torch.uint8))\ndel row"
    )
    assert kernel.json("offload small")["allocated_freed"] == 600 * MIB
    assert kernel.value("small.untyped_storage().nbytes() == small.numel() and not small.is_cuda")
    assert kernel.value("small.view(-1, 16)[-1].tolist()") == list(range(16))


def test_columns_are_copied_apart_and_overlapping_views_together(kernel):
    kernel.run("""
        grid = torch.arange(2.0**22).view(1024, 4096).cuda()
        first, last = grid[:, 0], grid[:, -1]
        row = torch.arange(2.0**22).cuda()[:1024]; tail = row[512:]; del grid
    """)
    assert kernel.json("compact first last row tail")["left"] == []
    assert kernel.allocated() == 3 * 4096
    assert kernel.value("[first.cpu()[2].item(), last.cpu()[2].item()]") == [8192, 12287]
    assert kernel.value("tail.data_ptr() - row.data_ptr()") == 2048


def test_a_model_with_a_weight_tied_elsewhere_stays_whole(kernel):
    kernel.run("""
        encoder, head = nn.Linear(2048, 2048).cuda(), nn.Linear(2048, 2048, bias=False)
        head.weight = nn.Parameter(encoder.weight.data)
    """)
    done = kernel.json("offload encoder")
    assert done["dropped"] == [] and kernel.value("encoder.bias.is_cuda")
    assert {each["path"]: each["reason"][:22] for each in done["left"]} == {
        "encoder.weight": "it shares its elements",
        "encoder.bias": "it belongs with a tens",
    }
    assert kernel.json("offload encoder head")["dropped"] == ["encoder", "head"]
    assert kernel.value("head.weight.data_ptr() == encoder.weight.data_ptr()")


def test_the_report_has_what_changed_and_no_more(kernel):
    kernel.run("""
        x, on_host, w = mib(10), torch.ones(3), torch.ones(1024, device="cuda", requires_grad=True)
        alias, loss = [x], (rows(1) * w).sum()
        sparse = torch.sparse_coo_tensor(torch.zeros(1, 9).long(), torch.ones(9), [9]).cuda()
    """)
    output = kernel.run("%gpumem offload x on_host w sparse")
    assert "Moved `x` and `w` to the CPU.\nThis also changes tensors in `alias`." in output.text
    assert "of `sparse` unchanged: sparse, quantised" in output.text
    assert kernel.json("detach x on_host")["dropped"] == []


def test_a_gradient_does_not_leave_its_tensor(kernel):
    kernel.run("w = rows(4).requires_grad_(); w.grad = g = rows(4)")
    assert "gradient of a tensor that stays" in kernel.json("offload g")["left"][0]["reason"]


def test_hooks_on_a_gradient_accumulator_survive_every_move(kernel):
    kernel.run("""
        mib(500); weight, calls = nn.Parameter(rows(2)), []
        accumulator = torch.autograd.graph.get_gradient_edge(weight).node
        accumulator.register_hook(lambda *_: calls.append(1));
    """)
    assert kernel.json("compact weight")["freed"] == 480 * MIB
    assert "would lose the hooks" in kernel.json("offload weight")["left"][0]["reason"]
    kernel.run("%gpumem park")
    kernel.run("weight.sum().backward()")
    assert kernel.value("calls") == [1]


def test_an_optimizer_takes_its_whole_model_along(kernel):
    kernel.run("""
        models = {"a": nn.Sequential(nn.Linear(1024, 1024), nn.BatchNorm1d(1024)).cuda()}
        optimizer = torch.optim.SGD(models["a"][0].parameters(), lr=1)
    """)
    assert kernel.json("offload optimizer")["dropped"] == ["optimizer", "models"]
    assert kernel.allocated() == 0


def test_detach_parts_a_view_made_without_gradients_from_its_bases_graph(kernel):
    kernel.run("""
        out = (rows(50) * torch.ones(1024, device="cuda", requires_grad=True)).sum(0)
        with torch.no_grad(): kept = [out[:10]]
        del out
    """)
    assert kernel.json("detach kept")["allocated_freed"] >= 50 * MIB


def test_a_gradient_that_could_not_be_given_back_is_not_taken(kernel):
    kernel.run("p = nn.Parameter(rows(2)); p.grad = rows(4)[:512]; p.data = p.data.half()")
    assert kernel.json("offload p")["dropped"] == []
    assert kernel.value("p.is_cuda and p.grad.is_cuda")


def test_weights_cut_from_one_buffer_keep_it(kernel):
    kernel.run("mib(500); flat = [nn.Parameter(part) for part in rows(4).chunk(4)]")
    assert kernel.json("compact flat")["freed"] == 480 * MIB
    assert kernel.value("len({p.untyped_storage().data_ptr() for p in flat})") == 1


@pytest.mark.parametrize(
    "outside",
    ["s['flat'].detach()[:5]", "s['flat'].detach().as_subclass(type('T', (torch.Tensor,), {}))"],
)
def test_views_stay_with_a_base_that_stays(kernel, outside):
    kernel.run(f"s = dict(flat=rows(4)); s['part'] = s['flat'][:100]; other = {outside}")
    assert kernel.json("offload s")["dropped"] == []


TRAINER = """
class Trainer: ...
trainer, model = Trainer(), nn.Linear(2048, 2048).cuda()
trainer.model, trainer.optimizer = model, torch.optim.Adam(model.parameters())
model.weight.sum().backward(); trainer.optimizer.step(); saved = model.state_dict()
"""


def test_an_offload_is_offered_with_the_optimizer_and_what_is_tied(kernel):
    kernel.run(TRAINER)
    for holder in kernel.json("why")["holders"]:
        assert sorted(holder["fix"].split()) == ["%gpumem", "model", "offload", "saved", "trainer"]
    assert (
        "32.0 MiB of an optimizer's tensors stays" in kernel.run("%gpumem offload model saved").text
    )


@pytest.mark.parametrize("verb", ["offload", "compact"])
@pytest.mark.parametrize("work", ["model(rows(1))", "torch.no_grad()(model.weight.add_)(1)"])
def test_weights_are_not_moved_while_another_thread_is_at_work(kernel, verb, work):
    kernel.run(f"""
        from jupyter_gpumem.pytorch import transfers
        mib(500); model, copy = nn.Linear(1024, 1024).cuda(), transfers.copy
        def during_a_step(*args):
            transfers.copy = copy; copy(*args)
            step = threading.Thread(target=lambda: {work}); step.start(); step.join()
        transfers.copy = during_a_step; address = model.weight.data_ptr()
    """)
    assert "Another thread is working" in kernel.run(f"%gpumem {verb} model", check=False).stderr
    assert kernel.value("model.weight.data_ptr() == address")


@pytest.mark.since_torch(2, 10)
def test_a_long_chain_of_views_is_detached_in_one_pass(kernel):
    kernel.run("""
        from jupyter_gpumem.pytorch import detaching
        chain = [torch.ones(4, device="cuda", requires_grad=True) * 2]
        for _ in range(500): chain.append(chain[-1].sin().view(4))
        swaps, swap = [], detaching._swap_for_detached
        detaching._swap_for_detached = lambda view: swaps.append(1) or swap(view)
    """)
    kernel.run("%gpumem detach chain\ndetaching._swap_for_detached = swap")
    assert kernel.value("[len(swaps), any(each.requires_grad for each in chain)]") == [500, False]


GRAPH = """
mib(2048); source = torch.ones(1024, 1024, device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph): source.add_(1)
later = rows(600)
"""


@pytest.mark.cuda
@pytest.mark.parametrize("is_loaded_first", [True, False])
def test_what_a_cuda_graph_may_read_stays_until_the_graph_goes(machine, is_loaded_first):
    kernel = machine.kernel(load=is_loaded_first)
    kernel.run(GRAPH + "%load_ext jupyter_gpumem")
    assert "%gpumem compact" not in kernel.run("torch.cuda.empty_cache()").text
    holders = {each["path"]: each for each in kernel.json("why")["holders"]}
    assert holders["source"]["fix"] is None and "CUDA graph" in holders["source"]["advice"]
    assert (holders["later"]["fix"] == "%gpumem offload later") == is_loaded_first
    kernel.run("del later")
    for verb in ("compact", "offload"):
        (left,) = kernel.json(f"{verb} source")["left"]
        assert "CUDA graph" in left["reason"]
    kernel.run("graph.replay(); torch.cuda.synchronize(); del graph")
    assert kernel.json("offload source")["dropped"] == ["source"]


@pytest.mark.cuda
@pytest.mark.simulated
def test_the_simulator_fails_a_replay_of_freed_memory(machine):
    kernel = machine.kernel()
    kernel.run(GRAPH + "del later; torch.cuda.empty_cache(); graph.replay()")
    kernel.run("del source; torch.cuda.empty_cache()")
    assert "illegal memory access" in kernel.run("graph.replay()", check=False).error
