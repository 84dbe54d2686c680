"""`release` ends the kernel that the test started, all that belongs to it, and nothing else."""

import gzip
import json
import lzma
import zipfile
from pathlib import Path

import pytest
from support.machine import eventually, is_alive

pytestmark = pytest.mark.cuda

FAMILY = """
import signal, subprocess
x = mib(500)
loader = iter(torch.utils.data.DataLoader(range(9), num_workers=2, multiprocessing_context="fork"))
stubborn = "import signal, time; signal.signal(15, signal.SIG_IGN); print(); time.sleep(99)"
child = subprocess.Popen([sys.executable, "-uc", stubborn], stdout=-1)
child.stdout.readline()
in_a_terminal = __import__("pexpect").spawn("sleep 99")  # as a running `!command` is
read, write = os.pipe()
if not (middle := os.fork()):
    os.setsid()
    if not os.fork():
        os.write(write, str(os.getpid()).encode()); time.sleep(99)
    os._exit(0)
os.waitpid(middle, 0)
family = [*(w.pid for w in loader._workers), child.pid, in_a_terminal.pid, int(os.read(read, 20))]
"""


def test_release(machine):
    kernel, neighbour = machine.kernel(), machine.neighbour(10)
    kernel.run(FAMILY)
    family = kernel.value("family")
    for pid in family:
        machine.adopt(pid)
    plan = kernel.json("release --dry-run")
    assert sorted(plan["descendants"]) == sorted(family) and "x" in plan["variables"]
    assert all(map(is_alive, family))

    request = kernel.send("%gpumem release", stop_on_error=True)
    queued = kernel.send("open('ran', 'w')")
    output = kernel.collect(request)
    assert f"Ending process {kernel.pid} and 5 child processes" in output.text
    assert "Variables lost:" in output.text and "loader" in output.text
    assert kernel.reply(queued)["status"] == "aborted"
    eventually(lambda: not any(map(is_alive, [kernel.pid, *family])))
    eventually(lambda: kernel.pid not in machine.on_cards())
    assert is_alive(neighbour.pid)
    assert not (machine.folder / "ran").exists()


def test_no_cell_runs_even_for_a_client_that_ignores_errors(machine):
    kernel = machine.kernel(torch=False)
    request = kernel.send("%gpumem release --json")
    kernel.send("open('ran', 'w')")
    assert json.loads(kernel.collect(request).stdout)["pid"] == kernel.pid
    eventually(lambda: not is_alive(kernel.pid))
    assert not (machine.folder / "ran").exists()


JOBS = """
import signal, subprocess
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests themselves may run under nohup.
x = mib(100)
def in_the_background(command): return int(subprocess.check_output(f"{command} >/dev/null 2>&1 & echo $!", shell=True))
forking = "import os, time; print(os.fork() or time.sleep(99), flush=True); time.sleep(99)"
trainer = subprocess.Popen([sys.executable, "-c", forking], start_new_session=True, stdout=-1)
jobs = [trainer.pid, int(trainer.stdout.readline()), in_the_background("setsid sleep 99")]
in_the_group = [in_the_background("nohup sleep 98"), subprocess.Popen(["nohup", "sleep", "98"]).pid]
"""


def test_a_job_that_was_detached_on_purpose_goes_on(machine):
    kernel = machine.kernel()
    kernel.run(JOBS)
    jobs, in_the_group = kernel.value("[jobs, in_the_group]")
    for pid in jobs + in_the_group:
        machine.adopt(pid)
    plan = kernel.json("release --dry-run")
    found = {job["pid"]: job["in_kernels_group"] for job in plan["detached"]}
    assert found == dict.fromkeys(jobs, False) | dict.fromkeys(in_the_group, True)
    assert plan["descendants"] == []
    text = kernel.run("%gpumem release", check=False).text
    assert f"{jobs[2]} (`sleep 99`)" in text and f"{in_the_group[0]} (`sleep 98`)" in text
    eventually(lambda: not is_alive(kernel.pid))
    eventually(lambda: machine.on_cards() == {})
    assert all(map(is_alive, jobs + in_the_group))


def test_open_files_are_written_out(machine):
    kernel = machine.kernel(torch=False)
    kernel.run("""
        import csv, gzip, lzma, os, zipfile
        def start(): return csv.writer(open("rows.csv", "w"))
        rows = start(); rows.writerow([1, 2])
        logs = [open("plain", "wb"), gzip.open("log.gz", "wt"), lzma.open("log.xz", "wb")]
        logs[0].write(b"a"), logs[1].write("b"), logs[2].write(b"c")
        archive = zipfile.ZipFile("all.zip", "w"); archive.writestr("member", "d")
        reading, writing = os.pipe(); os.write(writing, bytes(65536))
        full_pipe = open(writing, "wb"); full_pipe.write(b"more")
    """)
    kernel.run("%gpumem release", check=False)
    eventually(lambda: not is_alive(kernel.pid))
    folder = machine.folder
    assert (folder / "rows.csv").read_text() == "1,2\n" and (folder / "plain").read_text() == "a"
    assert gzip.decompress((folder / "log.gz").read_bytes()) == b"b"
    assert lzma.decompress((folder / "log.xz").read_bytes()) == b"c"
    assert zipfile.Path(folder / "all.zip", "member").read_text() == "d"


@pytest.mark.libraries
def test_a_librarys_writer_is_finished(machine):
    parquet = pytest.importorskip("pyarrow.parquet")
    kernel = machine.kernel(torch=False)
    kernel.run("""
        import pyarrow, pyarrow.parquet
        table = pyarrow.table({"n": [1, 2]})
        writer = pyarrow.parquet.ParquetWriter("rows.parquet", table.schema); writer.write(table)
    """)
    kernel.run("%gpumem release", check=False)
    eventually(lambda: not is_alive(kernel.pid))
    assert parquet.read_table(machine.folder / "rows.parquet").num_rows == 2


def test_a_kernel_with_the_same_command_line_is_no_descendant(machine):
    kernel = machine.kernel(torch=False)
    words = Path(f"/proc/{kernel.pid}/cmdline").read_text().split("\0")[:-1]
    stand_in = machine.folder / "elsewhere"
    stand_in.mkdir()
    (stand_in / "sitecustomize.py").write_text("import time; print(flush=True); time.sleep(99)")
    machine.start(*words, PYTHONPATH=stand_in).stdout.readline()
    assert kernel.json("release --dry-run")["descendants"] == []
