"""Looking and acting leave the notebook's threads, data and code whole."""

import pytest
from support.leaks import load
from support.machine import MIB

pytestmark = [pytest.mark.cuda, pytest.mark.heap]


SLOW = {"thread-building-tuples": pytest.mark.slow}  # sixty searches of the whole heap


@pytest.mark.parametrize(
    "case",
    [pytest.param(c, id=c["name"], marks=SLOW.get(c["name"], ())) for c in load("harm.toml")],
)
@pytest.mark.timeout(900)
def test_case(machine, case):
    kernel = machine.kernel(SIMGPU_MIB=case.get("cards", 8192))
    for cell in case["cells"]:
        if cell == "FIX":  # an earlier fix may have left nothing to do
            cell = "".join(each["fix"] for each in kernel.json("why")["holders"][:1]) or "pass"
        output = kernel.run(cell)
    assert [word for word in case.get("says", []) if word not in output.text] == []
    if "check" in case:
        assert kernel.value(case["check"]) is True


@pytest.mark.parametrize(
    "cell",
    [
        "class Shadow(dict):\n    def __getitem__(self, key): return keep\n"
        "class Store: table = Shadow(a=[mib(50)], b=1)",
        "class Box:\n    item = property(lambda self: keep)\n"
        "class Store: box = Box()\nvars(Store.box)['item'] = [mib(50)]",
        "class Loud(list):\n    def clear(self): keep.clear()\nclass Store: items = Loud([mib(50)])",
        "class Meta(type): cache = property(lambda cls: keep)\n"
        "class Store(metaclass=Meta): cache = [mib(50)]",
        "class Store: ...\nsetattr(Store, 'a b', [mib(50)]); getattr = lambda *_: keep",
        "import types; made = sys.modules['made'] = types.ModuleType('made'); made.__file__ = 'made.py'\n"
        "name = 'X;keep.clear();made.X'; made.X = type('X', (), {'cache': keep})\n"
        "setattr(made, name, type(name, (), {'__module__': 'made', 'cache': [mib(50)]}))",
        "import types; made = sys.modules['made'] = types.ModuleType('made'); made.__file__ = 'made.py'\n"
        "made.old = type('X', (), {'__module__': 'made', 'cache': [mib(50)]})\n"
        "made.X = type('X', (), {'__module__': 'made', 'cache': keep})",
        "def make(table): return functools.lru_cache(lambda: table.numel())\nlook_up = make(mib(50))",
    ],
    ids=[
        "item",
        "property",
        "clear",
        "metaclass",
        "builtin",
        "name-as-code",
        "redefined",
        "closure",
    ],
)
def test_a_fix_reaches_only_what_was_found(kernel, cell):
    kernel.run("keep = ['precious']\n" + cell)
    (holder,) = kernel.json("why")["holders"]
    kernel.run(holder["fix"])
    assert holder["frees"] == 50 * MIB and kernel.allocated() == 0
    assert kernel.value("keep") == ["precious"]
    kernel.run("sys.modules.pop('made', None);")


def test_a_fix_takes_one_entry_and_leaves_the_rest(kernel):
    kernel.run("class Store: state = {'rate': 1, 'table': mib(50)}")
    kernel.run(kernel.json("why")["holders"][0]["fix"])
    assert kernel.value("Store.state") == {"rate": 1}


def test_where_no_code_is_sure_it_gives_words(kernel):
    kernel.run("""
        import types; made = sys.modules["made"] = types.ModuleType("made"); made.__file__ = "made.py"
        made.cache = [mib(50)]; __import__ = None
    """)
    (holder,) = kernel.json("why")["holders"]
    kernel.run("del __import__, sys.modules['made'], made.cache")
    assert (holder["path"], holder["fix"]) == ("made.cache[0]", None)
    assert "made keeps it" in holder["advice"]


def test_a_debuggers_edits_and_a_frames_locals_survive(kernel):
    kernel.run("def f(x, n): 1 / 0\nf(mib(50), 1)", check=False)
    kernel.run("seen = sys.last_traceback.tb_next.tb_next.tb_frame.f_locals; seen['n'] = 'edited'")
    assert kernel.json("why")["holders"][0]["bytes"] == 50 * MIB
    assert kernel.value("[seen['n'], seen['x'].numel()]") == ["edited", 50 * MIB]


def test_a_look_does_not_keep_a_running_functions_local(kernel):
    kernel.run("""
        import jupyter_gpumem
        def work():
            held = mib(50)
            path = jupyter_gpumem.why().holders[0].path
            del held
            return path, torch.cuda.memory_allocated()
    """)
    assert kernel.value("work()") == ["the running cell → held in work()", 0]
