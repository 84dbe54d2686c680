"""Each holder's cell, whether or not the cell's own names lead to it."""

import random

import pytest

CROWD = """
crowd = [torch.empty(9, device="cuda") for _ in range(1500)]
class Box: ...
box, deep = Box(), {}
def hide(name, n): deep[name] = mib(n)  # no name in the calling cell leads to it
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
def test_each_way_of_making_a_tensor(kernel, cell, path):
    kernel.run(CROWD)
    crowd = kernel.run("old = mib(30)").count
    count = kernel.run(cell).count
    path = path.format(count=count)
    assert origins(kernel).items() >= ({"old": crowd} | {path: count}).items()
    kernel.run("hide('later', 5)")
    assert origins(kernel)[path] == count


@pytest.mark.parametrize(
    "swap", ["hide('a', 10); hide('b', 30)", "hide('a', 20); hide('b', 20)"], ids=["same", "sum"]
)
def test_a_swap_out_of_sight_is_not_taken_for_temporaries(kernel, swap):
    kernel.run(CROWD + "mib(200)[:0].numel(); hide('a', 10); hide('b', 30)")
    swapped, later = kernel.run(swap).count, kernel.run("x = mib(30)").count
    kernel.run("hide('c', 1)")
    found = origins(kernel)
    assert (found.get("deep") or found["deep['b']"], found["x"]) == (swapped, later)


def test_a_small_swap_out_of_sight_is_charged_to_its_own_cell(kernel):
    kernel.run(CROWD + "def swap(): deep['small'] = torch.empty(999, device='cuda')\nswap()")
    swapped = kernel.run("swap()").count
    kernel.run("hide('large', 5); del deep['large']")
    assert origins(kernel)["deep['small']"] == swapped


def test_the_place_of_a_resized_storage_is_not_its_own_for_good(kernel):
    kernel.run("x = mib(30)")
    later = kernel.run("x.untyped_storage().resize_(0); globals()[chr(121)] = mib(12)").count
    assert origins(kernel) == {"y": later}


def test_a_result_that_was_named_later_is_known_by_that_name(kernel):
    for cell in ("mib(100)", "x = _", "del x"):
        kernel.run(cell)
    assert [each["deleted"] for each in kernel.json("why x")["holders"]] == ["x"]


@pytest.mark.parametrize("seed", range(2))
def test_random_cells(kernel, seed):
    rng, made = random.Random(seed), {}
    kernel.run(CROWD + "def put(code, n): globals()[chr(code)] = mib(n)")
    for size in rng.sample(range(2, 62, 2), 30):  # no two alike: a remade block can look older
        name = rng.choice("abcd")
        cell = rng.choice(["{0} = mib({1})", "{0} = mib({1}) + 1", "put({2}, {1})", "{0} = None"])
        count = kernel.run(cell.format(name, size, ord(name))).count
        made[name] = None if "None" in cell else count
        if rng.random() < 0.3:
            found = origins(kernel)
            assert {each: found.get(each) for each in made} == made
