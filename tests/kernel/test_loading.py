"""Loading changes nothing, works at any time and anywhere, and can be undone."""

import importlib.util
import pkgutil
import sys

import pexpect
import pytest
from support.machine import MIB, eventually

import jupyter_gpumem

PATCHED = """[name for name, value in vars(torch._C).items()
              if type(value).__module__.startswith("jupyter_gpumem")]"""


@pytest.mark.needs(cards=2)
def test_loading_and_looking_start_nothing(machine):
    kernel = machine.kernel(torch=False, SIMGPU_MIB="8192,4096")
    assert kernel.loaded.shown == []
    for command in ("", "why", "cells", "clean", "doctor", "processes"):
        kernel.json(command)
    assert kernel.value("'torch' in __import__('sys').modules") is False
    kernel.run("import os, torch")
    cards = kernel.json()["devices"]
    assert {card["index"] for card in cards} == {None}
    kernel.json("doctor")
    second = cards[1]["uuid"]
    kernel.run(f"os.environ['CUDA_VISIBLE_DEVICES'] = {second!r}; torch.empty(9, device='cuda');")
    indices = {card["uuid"]: card["index"] for card in kernel.json()["devices"]}
    assert indices == {card["uuid"]: None for card in cards} | {second: 0}


@pytest.mark.cuda
def test_load_import_and_trouble_all_in_one_cell(machine):
    output = machine.kernel(load=False, torch=False).run("""
        %load_ext jupyter_gpumem
        from torch.cuda import empty_cache as tidy
        import torch
        x = torch.empty(200 * 2**20, dtype=torch.uint8, device="cuda")
        tidy()
    """)
    assert "+200 MiB" in output.shown[0] and "freed nothing" in output.shown[1]


@pytest.mark.cuda
def test_loading_late_twice_again_and_unloading(machine):
    kernel = machine.kernel(load=False)
    kernel.run("from torch.cuda import empty_cache; old = mib(300); mib(600);")
    footprint = """[len(get_ipython().events.callbacks["post_run_cell"]), len(sys.meta_path),
        len(get_ipython().input_transformers_cleanup), sorted(os.environ),
        [t.name for t in threading.enumerate() if "gpumem" in t.name]]"""
    untouched = kernel.value(footprint)
    kernel.run("%load_ext jupyter_gpumem")
    (holder,) = kernel.json("why")["holders"]
    assert (holder["origin"], holder["before_tracking"]) == (None, True)
    kernel.run("empty_cache()")
    assert "before tracking began" in kernel.run("empty_cache()").text
    for again in ("%load_ext jupyter_gpumem", "%reload_ext jupyter_gpumem"):
        kernel.run(again)
        assert len(kernel.run("mib(20);").shown) == 1

    kernel.run("%unload_ext jupyter_gpumem")
    assert kernel.run("x = mib(20); empty_cache()").shown == []
    assert kernel.run("%gpumem", check=False).status == "error"
    eventually(lambda: kernel.value(footprint) == untouched)
    assert not list(machine.folder.glob("*.gpumem"))
    # The wrappers that keep the user's peak stay for only as long as it needs them.
    assert kernel.value("torch.cuda.max_memory_allocated()") == 900 * MIB
    kernel.run("torch.cuda.reset_peak_memory_stats()")
    assert kernel.value(PATCHED) == []


@pytest.mark.cuda
def test_terminal_ipython_gets_text_and_can_be_released(machine):
    command = [*machine.prefix, sys.executable, "-m", "IPython", "--simple-prompt", "--no-banner"]
    shell = pexpect.spawn(
        command[0], command[1:], env=machine.environment({}), encoding="utf-8", timeout=60
    )
    shell.sendline("%load_ext jupyter_gpumem")
    shell.sendline("import torch; x = torch.empty(2**27, dtype=torch.uint8, device='cuda')")
    shell.expect_exact("GPU 0  +128 MiB → 128 MiB in tensors")
    shell.sendline("%gpumem release")
    shell.expect_exact("Variables lost: x.")
    shell.expect(pexpect.EOF)
    shell.close()
    assert shell.pid not in machine.on_cards()


def test_without_pytorch_it_says_so_once_and_tracks_ram(machine):
    kernel = machine.kernel(load=False, torch=False)
    kernel.run("import sys; sys.modules['torch'] = None")  # Python's own way to make it absent
    assert "PyTorch is not installed" in kernel.run("%load_ext jupyter_gpumem").text
    assert kernel.run("data = b'x' * (100 * 2**20)").shown == []
    assert kernel.last_cell()["host_delta"] > 90 * MIB
    assert kernel.json("why")["holders"] == []


@pytest.mark.simulated
def test_with_no_driver_or_a_cpu_build_it_says_so_once(machine):
    machine.prefix = []
    kernel = machine.kernel()
    assert "NVML was not found" in kernel.loaded.text or "is a CPU build" in kernel.loaded.text
    assert "RAM" in kernel.loaded.text
    assert kernel.run("x = torch.ones(1000); torch.cuda.empty_cache()").shown == []
    assert kernel.json()["devices"] == []
    assert kernel.json("clean")["freed"] == 0


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("%gpumem claen", "Did you mean clean?"),
        ("%gpumem clean --dryrun", "Did you mean --dry-run?"),
        ("%gpumem free", "usage: %gpumem free"),
        ("%gpumem kill me", "invalid int value"),
        ("%gpumem quiet loud", "takes all or off"),
        ("%gpumem autoload on", "in a terminal"),
        ("%%gpumem clean\nran = 1", "Only explain takes a cell"),
        ("%%gpuwatch --line\nran = 1", "Did you mean --lines?"),
    ],
)
def test_a_mistake_gets_a_usage_message(kernel, line, hint):
    output = kernel.run(line, check=False)
    assert output.status == "error" and hint in output.stderr
    assert kernel.value("'ran' in globals()") is False


def test_the_help_page(kernel):
    request = kernel.send("%gpumem?")
    (page,) = kernel.reply(request)["payload"]
    assert "%gpumem why [NAME]" in page["data"]["text/plain"]


def test_no_submodule_has_the_name_of_a_public_function():
    """Importing such a submodule would put it in the function's place."""
    submodules = {module.name for module in pkgutil.iter_modules(jupyter_gpumem.__path__)}
    assert "holders" in submodules and submodules.isdisjoint(jupyter_gpumem.__all__)


def test_loading_imports_no_feature_before_its_first_use(machine):
    kernel = machine.kernel(torch=False)
    heavy = ["diagnosis", "error_text", "holders.search", "keep.keeping", "peak", "recipes"]
    assert all(importlib.util.find_spec(f"jupyter_gpumem.{name}") for name in heavy)
    loaded = kernel.value("list(__import__('sys').modules)")
    assert [name for name in heavy if f"jupyter_gpumem.{name}" in loaded] == []
