"""Each holder's cell, also where there are too many blocks to read their map after every cell."""

import random

import pytest

CROWD = """
crowd = [torch.empty(9, device="cuda") for _ in range(1500)]
class Box: ...
box, deep = Box(), {}
def hide(name, n): deep[name] = mib(n)  # no name in the calling cell leads to it
maps, read_map = [], torch.cuda.memory_snapshot
def counted(**options): maps.append(1); return read_map(**options)
"""


def origins(kernel):
    return {holder["path"]: holder["origin"] for holder in kernel.json("why")["holders"]}


@pytest.mark.parametrize(
    ("cell", "path"),
    [
        ("x = mib(30)", "x"),
        ("x = torch.empty(5000, 5000, device='cuda')", "x"),  # its block is larger than it
        ("x = (rows(30) + 1) * 2", "x"),
        ("old = old + 1", "old"),
        ("del old; old = mib(30)", "old"),
        ("crowd.append(mib(300))", "crowd[1500]"),
        ("box.item = {'a': mib(30)}", "box.item['a']"),
        ("x = nn.Linear(2048, 2048).cuda()", "x"),
        ("mib(30)", "Out[{count}]"),
    ],
)
def test_what_the_cells_variables_show_needs_no_map(kernel, cell, path):
    crowd = kernel.run(CROWD + "old = mib(30)").count
    kernel.run("torch.cuda.memory_snapshot = counted")
    count = kernel.run(cell).count
    kernel.run("torch.cuda.memory_snapshot = read_map")
    assert kernel.value("maps") == []
    path = path.format(count=count)
    assert origins(kernel).items() >= ({"old": crowd} | {path: count}).items()
    kernel.run("hide('later', 5)")
    assert origins(kernel)[path] == count


def test_a_swap_that_was_not_seen_is_charged_to_no_other_cell(kernel):
    kernel.run(CROWD)
    kernel.run("hide('a', 30)")
    kernel.run("hide('a', 30)")
    assert origins(kernel)["deep['a']"] is None
    later = kernel.run("globals()[chr(121)] = mib(7)").count
    assert origins(kernel).items() >= {"deep['a']": None, "y": later}.items()


@pytest.mark.parametrize("seed", range(2))
def test_random_cells(kernel, seed):
    rng, made = random.Random(seed), {}
    kernel.run(CROWD + "def put(code, n): globals()[chr(code)] = mib(n)")
    for size in rng.sample(range(2, 62, 2), 30):  # no two alike, so that none is in doubt
        name = rng.choice("abcd")
        cell = rng.choice(["{0} = mib({1})", "{0} = mib({1}) + 1", "put({2}, {1})", "{0} = None"])
        count = kernel.run(cell.format(name, size, ord(name))).count
        made[name] = None if "None" in cell else count
        if rng.random() < 0.3:
            found = origins(kernel)
            assert {each: found.get(each) for each in made} == made
