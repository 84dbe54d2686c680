"""Whatever happens in and around the kernel, cells run as without us."""

import os
import subprocess

import pytest
from support.machine import MIB, eventually

pytestmark = [pytest.mark.cuda, pytest.mark.long]


def check_state_file_recovers(kernel, path, mend):
    stale = path.read_text()
    output = kernel.run("x = mib(100); time.sleep(1.5)")  # long enough for a write to be tried
    assert "+100 MiB" in output.text and output.stderr == "" and path.read_text() == stale
    mend()
    kernel.run("y = mib(50)")
    eventually(lambda: str(150 * MIB) in path.read_text())
    eventually(lambda: not list(path.parent.glob("*.tmp")))


def test_a_read_only_runtime_folder(machine):
    if os.geteuid() == 0:  # root may write anywhere, unless it gives that up
        unprivileged = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
        if subprocess.run([*unprivileged, "true"], check=False).returncode:
            pytest.skip("root cannot give up its right to write here")
        machine.prefix = [*unprivileged, *machine.prefix]
    kernel = machine.kernel()
    (path,) = eventually(lambda: list(machine.folder.glob("*.gpumem")))
    machine.folder.chmod(0o500)
    try:
        check_state_file_recovers(kernel, path, lambda: machine.folder.chmod(0o700))
    finally:
        machine.folder.chmod(0o700)


def test_a_full_runtime_folder(machine):
    """A limit on the size of files fails a write half way, as a full disk does."""
    kernel = machine.kernel()
    (path,) = eventually(lambda: list(machine.folder.glob("*.gpumem")))
    kernel.run("""
        import resource; mib(400)  # into the cache, since the simulator keeps its books in a file
        get_ipython().history_manager.db_cache_size = 1000  # or IPython would complain itself
        limits = resource.getrlimit(resource.RLIMIT_FSIZE); time.sleep(0.5)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20, limits[1]))
    """)
    mend = "resource.setrlimit(resource.RLIMIT_FSIZE, limits)"
    check_state_file_recovers(kernel, path, lambda: kernel.run(mend))


def test_a_fork_a_reset_and_autoreload(machine):
    kernel = machine.kernel()
    kernel.run("%load_ext autoreload\n%autoreload 2\nx = mib(100)")
    kernel.run(
        "if not (pid := os.fork()): torch.cuda.empty_cache(); os._exit(7)\nstatus = os.wait()[1]"
    )
    assert kernel.value("os.waitstatus_to_exitcode(status)") == 7
    assert "-100 MiB" in kernel.run("%reset -f").text
    made = kernel.run("import torch; y = torch.empty(2**20, device='cuda')")
    assert [(h["path"], h["origin"]) for h in kernel.json("why")["holders"]] == [("y", made.count)]


def test_an_interrupt_inside_our_hook(kernel):
    kernel.run("""
        import signal
        def interrupt_once(message):
            publisher.unregister_hook(interrupt_once); signal.raise_signal(signal.SIGINT)
        publisher = get_ipython().display_pub; publisher.register_hook(interrupt_once)
    """)
    output = kernel.run("x = mib(100)")
    assert (output.error, output.shown) == ("", [])
    assert kernel.last_cell()["devices"][0]["allocated_delta"] == 100 * MIB
    assert "+50.0 MiB" in kernel.run("y = mib(50)").text


def test_a_thread_that_allocates_between_cells(kernel, tmp_path):
    kernel.run(f"""
        kept = []
        def later():
            while not os.path.exists({str(tmp_path / "go")!r}): time.sleep(0.01)
            kept.append(mib(100)); open({str(tmp_path / "done")!r}, "w").close()
        threading.Thread(target=later).start()
    """)
    (tmp_path / "go").touch()
    eventually((tmp_path / "done").exists)
    assert "+10.0 MiB → 110 MiB" in kernel.run("x = mib(10)").text
    assert kernel.json("why")["holders"][0]["origin"] is None
