"""Actions take paths as `why` prints them, and `why NAME` opens an object up."""

import pytest
from support.machine import MIB

pytestmark = pytest.mark.heap

HOOKED = """
net = nn.Sequential(*[nn.Sequential(nn.Linear(1024, 1024), nn.BatchNorm1d(1024)) for _ in range(4)]).cuda()
for block in net: block[1].seen = rows(30)
del block
"""


@pytest.mark.parametrize(
    "cell",
    [
        "box = {'a b, #c': [0, mib(50)], 'rate': 1}",
        "box = {('x', 1): mib(50), 'rate': 1}",
        "box = {object(): mib(50), 'rate': 1}",
        "class Box: __slots__ = 'value', 'rate'\nbox = Box(); box.value = mib(50)",
        "box = nn.ModuleDict({'run-1': nn.Identity()}); box['run-1'].cache = mib(50)",
        "import collections; box = collections.deque([1, mib(50)])",
        "mib(50)",
        "class Output(dict):\n    def __delitem__(self, key): 1 / 0\nbox = Output(x=mib(50)); box.x = box['x']",
        "class Store: cache, rate = mib(50), 1",
        "def fail():\n    held = mib(50)\n    1 / 0\nfail()",
    ],
)
@pytest.mark.parametrize("verb", ["offload", "free"])
def test_an_action_takes_any_path_that_why_prints(kernel, cell, verb):
    kernel.run(cell, check=False)
    path = kernel.json("why")["holders"][0]["path"]
    typed = f'"{path}"' if "→" in path else path
    assert kernel.json(f"why {typed}")["holders"][0]["bytes"] == 50 * MIB
    assert kernel.json(f"{verb} {typed} --dry-run")["allocated_freed"] == 50 * MIB
    assert kernel.json(f"{verb} {typed}")["allocated_freed"] == 50 * MIB
    assert kernel.value("'box' in globals()") == ("box" in cell)


# Each class keeps an object under a short private path, and under a longer public one.
LIBRARY = """
import types
class Engine:
    def __init__(self, held): self._held = held
    @property
    def held(self): return self._held
class Aliased:
    def __init__(self, held): self._fast, self.parts = held, types.SimpleNamespace(main=held)
class Forwarding:
    def __init__(self, held): self._fast, self._engine = held, Engine(held)
    @property
    def model(self): return self._engine.held
class Slotted:
    __slots__ = "_fast", "stages"
    def __init__(self, held): self._fast, self.stages = held, {"fit": [held]}
class Layered(nn.Module):
    def __init__(self, held):
        super().__init__(); self._fast, self.body = held, nn.Sequential(nn.Identity())
        self.body[0].seen = held
class Registry:
    def __init__(self, held): self._all = [held]
class Computed(Registry):
    @property
    def first(self): return 1 / 0
held = types.SimpleNamespace(data=mib(50))
"""


@pytest.mark.parametrize(
    ("cell", "path"),
    [
        ("box = Engine(held)", "box.held.data"),
        ("box = Aliased(held)", "box.parts.main.data"),
        ("box = Forwarding(held)", "box.model.data"),
        ("box = Slotted(held)", "box.stages['fit'][0].data"),
        ("box = Layered(held)", "box.body[0].seen.data"),
        ("box = {'run': [Forwarding(held)]}", "box['run'][0].model.data"),
        ("a_registry, box = Registry(held), Engine(held)", "box.held.data"),
        ("box = Computed(held)", "box._all[0].data"),
    ],
)
def test_a_public_path_is_named_where_there_is_one(kernel, cell, path):
    kernel.run(f"{LIBRARY}{cell}; del held")
    (holder,) = kernel.json("why")["holders"]
    assert holder["path"] == path
    assert kernel.value(f"{path}.numel()") == 50 * MIB
    assert kernel.json(f"free {path}")["allocated_freed"] == 50 * MIB


def test_a_fix_and_the_contents_take_the_public_path_too(kernel):
    kernel.run(f"""{LIBRARY}
net = nn.Linear(2048, 2048).cuda(); net.outputs = [mib(20) for _ in range(8)]
box = Forwarding(net); del held, net
""")
    (holder,) = kernel.json("why box")["holders"]
    assert holder["fix"] == "%gpumem offload box.model.outputs"
    assert holder["contents"][0]["path"] == "box.model.outputs[*]"
    assert kernel.json("free box.model.outputs")["allocated_freed"] == holder["frees"] == 160 * MIB


def test_a_statement_reaches_a_numbered_layer_by_its_number(kernel):
    kernel.run("""
        net = nn.Sequential(nn.Identity(), nn.Identity())
        net[1].table = functools.lru_cache(lambda n: mib(n)); net[1].table(50);
    """)
    assert kernel.json("why")["holders"][0]["fix"].startswith("net[1].table.cache_clear()")


@pytest.mark.parametrize("then", ["pass", "del made"])
def test_free_takes_a_modules_global(kernel, then):
    kernel.run(f"made = sys.modules['made'] = type(sys)('made'); made.cache = [mib(50)]; {then}")
    freed = kernel.json("free made.cache[0]")["allocated_freed"]
    kernel.run("del sys.modules['made']")
    assert freed == 50 * MIB


def test_free_leaves_every_other_path_meaning_what_it_did(kernel):
    kernel.run("""
        import types
        job = types.SimpleNamespace(parts=[mib(1), mib(2), mib(3)], table={'a': mib(4), 'b': 1},
                                    cache=[mib(5)], last=mib(6), weight=rows(7).requires_grad_())
        job.weight.grad = rows(7)
    """)
    freed = kernel.json(
        "free job.parts[0] job.parts[-2] job.table['a'] job.cache job.last job.weight.grad"
    )
    assert freed["allocated_freed"] == 25 * MIB
    left = "[job.parts[:2], job.parts[2].numel() >> 20, job.table, job.cache, job.last, job.weight.grad]"
    assert kernel.value(left) == [[None, None], 3, {"b": 1}, [], None, None]


@pytest.mark.parametrize(
    ("command", "problem"),
    [
        ("offload box[7]", "box has no [7]"),
        ("offload box[0].size", "box[0] has no .size"),
        ("offload box[n]", "the key must be"),
        ("offload bax[0]", "Did you mean box?"),
        ("offload box[0]()", "neither a variable nor a path"),
        ("free box[0] box[1][0]", "cannot be taken out of the tuple"),
        ("free box → x", "in quotes"),
    ],
)
def test_a_bad_path_is_refused_and_nothing_changes(kernel, command, problem):
    kernel.run("box = [mib(10), (mib(20),)]")
    assert problem in kernel.run(f"%gpumem {command}", check=False).stderr
    assert kernel.allocated() == 30 * MIB


def test_the_fix_for_stray_attributes_leaves_the_model_working(kernel):
    kernel.run(HOOKED)
    (holder,) = kernel.json("why")["holders"]
    assert holder["fix"] == "%gpumem offload net[*][*].seen" and ".seen" in holder["description"]
    assert holder["frees"] == kernel.json("free net[*][*].seen")["allocated_freed"] == 120 * MIB
    kernel.run("net(rows(1));")


def test_why_of_a_name_opens_it_up(kernel):
    kernel.run(
        HOOKED + "run = {'net': net, 'rate': 1, 'logs': [mib(5) for _ in range(20)]}; del net"
    )
    (holder,) = kernel.json("why run")["holders"]
    assert [(each["path"], each["bytes"] // MIB) for each in holder["contents"]][:2] == [
        ("run['net'][*][*].seen", 120),
        ("run['logs'][*]", 100),
    ]
    assert kernel.json("why run['logs']")["holders"][0]["fix"] == "%gpumem offload run['logs']"
    assert kernel.json("why")["holders"][0]["contents"] == []


def test_an_offload_of_a_part_says_what_will_not_run(kernel):
    kernel.run("""
        net = nn.Sequential(nn.Linear(2048, 2048), nn.Linear(2048, 2048)).cuda()
        optimizer = torch.optim.Adam(net.parameters())
        def step(): net(torch.ones(1, 2048, device="cuda")).sum().backward(); optimizer.step()
        step()
    """)
    assert "cannot step" in kernel.run("%gpumem offload optimizer.state[*]").text
    kernel.run("%gpumem resume optimizer\nstep()")
    assert "on two devices" in kernel.run("%gpumem offload net[0]").text


def test_a_bound_method_is_not_the_way_to_its_object(kernel):
    kernel.run("""
        outer = nn.Sequential(nn.Sequential(nn.Linear(2048, 2048))).cuda()
        outer.shortcut = outer[0][0].forward
    """)
    assert "shortcut" not in kernel.run("%gpumem why outer").text


def test_a_suggested_free_says_what_else_goes(kernel):
    kernel.run("run = {'outputs': mib(50), 'accuracy': 0.9, 'notes': 'best so far'}")
    advice = kernel.json("why")["holders"][0]["advice"]
    assert "`%gpumem free run`" in advice
    assert "That also deletes `run['accuracy']` and `run['notes']`." in advice


def test_free_is_not_suggested_where_it_frees_nothing(machine):
    """dill keeps the module that was `__main__` when it was imported."""
    pytest.importorskip("dill")
    kernel = machine.kernel(torch=False)
    (machine.folder / "job.py").write_text(
        "import dill, torch\nx = torch.empty(1 << 24, device='cuda')"
    )
    kernel.run("%run job.py")
    assert "free" not in kernel.json("why")["holders"][0]["advice"]
    kernel.run("del x")
    kernel.run(kernel.json("why")["holders"][0]["fix"])
    assert kernel.allocated() == 0


def test_a_free_that_worked_does_not_list_the_live_model(kernel):
    kernel.run("""
        model = nn.Linear(2048, 2048).cuda(); optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(1, 2048, device="cuda")).sum().backward(); optimizer.step(); best = model
    """)
    assert kernel.json("free optimizer")["still_held_by"] == []
    assert [each["path"] for each in kernel.json("free best")["still_held_by"]] == ["model"]


def test_cycles_and_callbacks_are_named_by_their_makers(kernel):
    kernel.run("""
        import atexit
        class Saver:
            def save(self): pass
        saver = Saver(); saver.data = mib(80); atexit.register(saver.save); del saver
        gc.disable()
        from traitlets.config import Configurable
        owner = Configurable(); owner.data, owner.itself = mib(50), owner; del owner
    """)
    callback, cycle = kernel.json("why")["holders"]
    kernel.run("[each for each in gc.get_objects() if type(each) is Saver][0].data = None")
    assert callback["path"].startswith("registered callback Saver.save")
    assert cycle["description"].startswith("traitlets's Configurable")
