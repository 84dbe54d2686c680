"""`why` beyond single leaks: grouping, sharing, origins, and leaving no trace."""

import pytest
from support import snapshots
from support.machine import MIB

pytestmark = pytest.mark.heap

TRAINED = """
model = nn.Sequential(nn.Linear(2048, 2048, bias=False), nn.Linear(2048, 2048, bias=False)).cuda()
optimizer = torch.optim.Adam(model.parameters())
model(torch.ones(1, 2048, device="cuda")).sum().backward()
optimizer.step()
for p in model.parameters(): pass
"""


def sizes(answer):
    return {holder["path"]: holder["bytes"] // MIB for holder in answer["holders"]}


def test_a_model_is_one_line_and_so_is_a_long_list(kernel):
    kernel.run(TRAINED + "many = [torch.empty(256, device='cuda') for _ in range(10_240)]")
    answer = kernel.json("why")
    assert sizes(answer) == {"model": 64, "optimizer": 64, "many": 10}
    by_path = {holder["path"]: holder for holder in answer["holders"]}
    assert by_path["model"]["parts"] == {"parameters": 32 * MIB, "gradients": 32 * MIB}
    assert by_path["model"]["shared_with"] == ["optimizer", "p"]
    assert by_path["model"]["fix"] == "%gpumem offload model optimizer"
    assert by_path["many"]["description"] == "10,240 tensors"
    assert [part["reason"] for part in answer["unexplained_parts"]] == ["cublas"]


def test_the_wording_of_the_reports(kernel):
    kernel.run("""
        model = nn.Sequential(nn.Linear(2048, 2048, bias=False), nn.Linear(2048, 2048, bias=False)).cuda()
        for weight in model.parameters(): weight.grad = torch.empty_like(weight)
        run = {"outputs": [rows(10) for _ in range(8)], "best": rows(20), "accuracy": 0.9}
        last, tiny, big = rows(40)[-1], torch.empty(128, device="cuda"), rows(30)
        table = functools.lru_cache(lambda n: rows(n)); table(24); del weight
    """)
    kernel.run("big")
    kernel.run("del big")
    reports = []
    for command in ("why", "why run", "why tiny.shape", "why modle"):
        output = kernel.run(f"%gpumem {command}", check=False)
        reports.append(f"%gpumem {command}\n{output.text}{output.stderr.strip()}")
    snapshots.check("why", "\n\n".join(reports), {r"GPU \d+( \(cuda:\d+\))?": "GPU N"})


def test_the_parts_of_a_mixed_holder_are_named(kernel):
    kernel.run("run = {'train': [mib(30), mib(30)], 'test': mib(40), 'name': 'first'}")
    (holder,) = kernel.json("why")["holders"]
    assert holder["path"] == "run"
    assert "['train'] (60.0 MiB) and ['test'] (40.0 MiB)" in holder["description"]


def test_why_of_one_name(kernel):
    kernel.run("a = mib(100); b = [a, mib(20)]; c = 3; gone = mib(50); keeper = [gone]")
    kernel.run("del gone")
    assert sizes(kernel.json("why a")) == {"a": 100}
    assert sizes(kernel.json("why gone")) == {"keeper[0]": 50}
    assert "holds no GPU memory" in kernel.run("%gpumem why c").text
    assert "Did you mean keeper?" in kernel.run("%gpumem why keepr", check=False).stderr


@pytest.mark.parametrize("make", ["mib(100)", "nn.Linear(4096, 4096, device='cuda')"])
def test_what_is_made_again_in_the_same_place_is_new(kernel, make):
    kernel.run(f"x = {make}")
    again = kernel.run(f"del x; x = {make}")
    kernel.run("mib(100);")
    assert kernel.json("why")["holders"][0]["origin"] == again.count


@pytest.mark.since_torch(2, 10)
def test_weights_that_a_graph_leads_to_stay_their_models(kernel):
    kernel.run("model = nn.Linear(1024, 4096).cuda()")
    kernel.run("out, bias = model(rows(8)).tanh(), model.bias")
    kernel.run("del bias")
    assert sizes(kernel.json("why out")) == {"out": 40}
    assert [each["deleted"] for each in kernel.json("why model")["holders"]] == [None]
    assert kernel.json("free out")["still_held_by"] == []


def test_none_of_the_users_code_runs(kernel):
    kernel.run("""
        calls = []
        def spy(name): return lambda *args, **kwargs: calls.append(name) or 1 / 0
        NAMES = "repr str len iter bool eq getattr getitem contains instancecheck".split()
        traps = {f"__{name}__": spy(name) for name in NAMES}
        Meta = type("Meta", (type,), {**traps, "__hash__": lambda cls: calls.append("hash") or 1})
        traps |= {"__class__": property(spy("class")), "__hash__": lambda self: 1}
        Box = Meta("Box", (), {**traps, "__getattribute__": spy("getattribute")})
        Items, Table = Meta("Items", (list,), traps), Meta("Table", (dict,), traps)
        class Sub(torch.Tensor):
            __torch_function__ = classmethod(spy("torch_function"))
            grad = data = is_cuda = property(spy("property"))
        box = Box(); box.value = mib(10)
        items = Items([Box() for _ in range(3000)] + [mib(20)])
        table = Table({Box(): mib(30)})
        sub = torch.Tensor._make_subclass(Sub, mib(40))
        calls.clear()
    """)
    assert sizes(kernel.json("why")) == {
        "sub": 40,
        "table[…]": 30,
        "items[3000]": 20,
        "box.value": 10,
    }
    kernel.run("torch.cuda.empty_cache()")
    kernel.json("free box items --dry-run")
    assert kernel.value("calls") == []


def test_it_keeps_nothing_alive_and_collects_nothing(kernel):
    kernel.run("""
        gc.disable()
        x, cycle = mib(100), [mib(50)]; cycle.append(cycle); del cycle
        def paused():
            local = mib(30); yield; del local; yield
        generator = paused(); next(generator)
        import jupyter_gpumem; answer = jupyter_gpumem.why()
    """)
    assert kernel.run("%gpumem why").result is None
    assert kernel.allocated() == 180 * MIB
    kernel.run("del x; next(generator)")
    assert kernel.allocated() == 50 * MIB
    assert kernel.value("[len(Out), gc.isenabled()]") == [0, False]


def test_an_interrupted_search_keeps_nothing_alive(kernel):
    kernel.run("""
        import signal
        from jupyter_gpumem.holders.clock import Clock
        haystack = functools.reduce(lambda inner, n: [inner, n], range(50_000), mib(100))
        x, check = mib(200), Clock.check
        def interrupt(*_): Clock.check = check; signal.raise_signal(signal.SIGINT)
        Clock.check = interrupt
    """)
    assert "KeyboardInterrupt" in kernel.run("%gpumem why", check=False).error
    kernel.run("del x, haystack")
    assert kernel.value("[torch.cuda.memory_allocated(), gc.isenabled()]") == [0, True]


def test_a_reference_that_python_cannot_see_voids_the_promise(kernel):
    kernel.run("x = mib(100); capsule = torch.utils.dlpack.to_dlpack(x[1:])")
    (holder,) = kernel.json("why")["holders"]
    assert holder["frees"] is None and "Python cannot see" in holder["advice"]
    assert kernel.json("free x --dry-run")["allocated_freed"] == 0 == kernel.json("free x")["freed"]


def test_names_stay_text(kernel):
    kernel.run(r"""
        class Holder: cache = {"<img src=x onerror=alert(1)>'\n\x1b[2J": mib(100)}
    """)
    output = kernel.run("%gpumem why")
    assert "<img" not in output.html[0] and "&lt;img" in output.html[0]
    assert "\x1b" not in output.text
    kernel.run(kernel.json("why")["holders"][0]["fix"])
    assert kernel.allocated() == 0


def test_an_optimizer_is_never_offloaded_without_its_model(kernel):
    kernel.run(TRAINED)
    fixes = {holder["path"]: holder["fix"] for holder in kernel.json("why")["holders"]}
    assert fixes["optimizer"] == "%gpumem offload optimizer model"


def test_no_promise_where_one_statement_leaves_a_second_name(kernel):
    kernel.run("class Store: ...\nStore.net = Store.best = mib(100)")
    assert kernel.json("why")["holders"][0]["fix"] == "%gpumem free Store"
