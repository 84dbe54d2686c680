"""`GpuMem.park_after_minutes`."""

import time

import pytest
from support.machine import MIB, eventually
from support.parking import parked

SOON = "%config GpuMem.park_after_minutes = 0.002"
# Counts the looks that the idle thread takes, so that a test can wait for several.
COUNTING = """
idle, looks = __import__("jupyter_gpumem")._extension().loaded().frontend.idle, []
def counted(is_idle=idle._is_idle): looks.append(1); return is_idle()
idle._is_idle = counted
"""


def after_some_looks(kernel):
    time.sleep(0.3)
    enough = kernel.value("len(looks)") + 4
    eventually(lambda: kernel.value("len(looks)") >= enough)


def test_it_parks_and_resumes_before_the_next_cell(kernel):
    kernel.run(f"x = torch.randn(2**20).cuda(); expected = x.cpu()\n{COUNTING}{SOON}")
    eventually(lambda: parked(kernel))
    kernel.run("len(x)", store_history=False)  # as VS Code's variable view does
    kernel.reply(kernel.client.complete("x."))
    assert kernel.value("torch.cuda.memory_reserved()") == 0
    output = kernel.run("print(torch.equal(x.cpu(), expected))")
    assert output.stdout == "True\n" and len(output.shown) == 1
    assert "was parked" in output.text and "4.00 MiB is back" in output.text
    eventually(lambda: parked(kernel))
    kernel.run("%unload_ext jupyter_gpumem")
    assert kernel.allocated() == 4 * MIB


def test_what_the_user_has_parked_waits_for_them(kernel):
    kernel.run(f"x = mib(12)\n{SOON}")
    eventually(lambda: parked(kernel))
    assert "is back" not in kernel.run("%gpumem park").text
    assert kernel.run("pass").shown == [] and parked(kernel) == 12 * MIB


@pytest.mark.parametrize("work", ["x + 1; stop.wait(0.01)", "stop.wait(); x.sum()"])
def test_not_while_a_thread_is_at_work(kernel, work):
    kernel.run(f"""
        x, stop = mib(12), threading.Event()
        def step(): {work}
        def run():
            while not stop.is_set(): step()
        thread = threading.Thread(target=run); thread.start()
    """)
    kernel.run(COUNTING + SOON)
    after_some_looks(kernel)
    was_parked = parked(kernel)
    kernel.run("stop.set(); thread.join()")
    assert not was_parked
    eventually(lambda: parked(kernel))


def test_not_while_a_threads_method_could_get_to_work(kernel):
    kernel.run("""
        x, stop = mib(12), threading.Event()
        class Worker(threading.Thread):
            def run(self): stop.wait(); self.step()
            def step(self): x.sum()
        thread = Worker(); thread.start()
    """)
    kernel.run(COUNTING + SOON)
    after_some_looks(kernel)
    was_parked = parked(kernel)
    kernel.run("stop.set(); thread.join()")
    assert not was_parked


@pytest.mark.parametrize(
    "start",
    [
        "asyncio.ensure_future(work())",
        "asyncio.ensure_future(asyncio.wait_for(work(), 900))",
        "asyncio.get_running_loop().call_later(900, lambda: x.sum())",
        "types.SimpleNamespace(cancel=(timer := PeriodicCallback(lambda: x.sum(), 9e5)).stop); timer.start()",
    ],
)
def test_not_while_a_task_waits_in_the_event_loop(kernel, start):
    kernel.run(f"""
        import asyncio, types
        from tornado.ioloop import PeriodicCallback
        x = mib(12)
        async def work(): await asyncio.sleep(900); x.sum()
        waiting = {start}
    """)
    kernel.run(COUNTING + SOON)
    after_some_looks(kernel)
    was_parked = parked(kernel)
    kernel.run("waiting.cancel()")
    assert not was_parked
    eventually(lambda: parked(kernel))


def test_an_execution_that_never_reported_its_end(kernel):
    kernel.run(f"x = mib(12); get_ipython().events.trigger('pre_execute')\n{SOON}")
    eventually(lambda: parked(kernel))


def test_not_during_a_cell(kernel):
    kernel.run(f"x = mib(12)\n{COUNTING}{SOON}")
    kernel.run("""
        import asyncio
        get_ipython().run_cell("pass"); looks.clear()
        while len(looks) < 4: await asyncio.sleep(0.02)
        x.cpu(); assert x.is_cuda
    """)


def test_a_click_on_a_widget_wakes_it(kernel):
    kernel.run(f"""
        import ipywidgets
        x, seen, button = torch.ones(9).cuda(), [], ipywidgets.Button()
        button.on_click(lambda _: seen.append(x.is_cuda and x.cpu().sum().item()))
        {SOON}
    """)
    eventually(lambda: parked(kernel))
    widget = kernel.value("button.model_id")
    for data in ({"method": "request_state"}, {"method": "custom", "content": {"event": "click"}}):
        assert parked(kernel)
        message = kernel.client.session.msg("comm_msg", {"comm_id": widget, "data": data})
        kernel.client.shell_channel.send(message)
    assert kernel.value("seen") == [9]
    kernel.run("button.close()")


@pytest.mark.simulated
@pytest.mark.long
def test_an_administrators_setting_and_a_card_that_has_filled(machine):
    (machine.folder / "ipython/profile_default").mkdir(parents=True)
    (machine.folder / "ipython/profile_default/ipython_config.py").write_text(
        'c.InteractiveShellApp.extensions.append("jupyter_gpumem")\n'
        "c.GpuMem.park_after_minutes = 0.002\n"
    )
    kernel = machine.kernel(load=False, SIMGPU_MIB=1024)
    kernel.run("x = mib(200)")
    eventually(lambda: parked(kernel))
    neighbour = machine.neighbour(100, SIMGPU_MIB=1024)
    assert kernel.run("print('ran')").stdout == "ran\n"
    output = kernel.run("print('ran', x.sum())", check=False)
    assert output.stdout == "" and f"process {neighbour.pid}" in output.error
    neighbour.kill()
    eventually(lambda: "is back" in kernel.run("x.sum();", check=False).text)
