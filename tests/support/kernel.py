"""Drive a real ipykernel, and collect what each cell shows."""

import json
import os
import queue
import re
import sys
import tempfile
import textwrap
import uuid
from dataclasses import dataclass, field

from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec

from .card import SCALED_IN_CELLS, card

PREAMBLE = """
import functools, gc, os, sys, threading, time, torch, torch.nn as nn
def mib(n, card=0): return torch.empty(n * 2**20, dtype=torch.uint8, device=f"cuda:{card}")
def rows(n): return torch.empty(n * 256, 1024, device="cuda")  # n MiB of float32
"""
UNHURRIED = "__import__('jupyter_gpumem').holders.finder.AUTOMATIC_SECONDS = 60"
WHY = """
(lambda found, show: (show(found), show(found, as_json=True)))(
    __import__("jupyter_gpumem").why(), __import__("jupyter_gpumem").api.current_session().frontend.show);
"""
RESET = """
get_ipython().run_line_magic("unload_ext", "jupyter_gpumem")
get_ipython().run_line_magic("reset", "-f")
import gc, sys, torch
shell = get_ipython()
for name in ("last_value", "last_traceback", "last_exc"): vars(sys).pop(name, None)
shell.InteractiveTB.tb = shell.displayhook._ = shell.displayhook.__ = shell.displayhook.___ = None
shell.config.pop("GpuMem", None)
gc.enable()
if torch.cuda.is_initialized():
    torch._C._cuda_clearCublasWorkspaces()
    for name in ("once", "twice"): torch.cuda.memory_allocated() and gc.collect()
    torch.cuda.empty_cache(); torch.cuda.reset_peak_memory_stats()
gc.collect(); gc.freeze()  # or each later collection would go through the libraries' objects again
del shell, name
"""


@dataclass
class Output:
    status: str = ""
    count: int | None = None
    stdout: str = ""
    stderr: str = ""
    shown: list[str] = field(default_factory=list)
    html: list[str] = field(default_factory=list)
    result: str | None = None
    error: str = ""
    offered: str | None = None  # the source of a new cell for the front end to insert
    messages: list[dict] = field(default_factory=list)

    @property
    def text(self):
        return "\n".join(self.shown)


class Kernel:
    def __init__(self, prefix, env, folder, launcher="ipykernel_launcher"):
        connection_file = str(folder / f"kernel-{uuid.uuid4()}.json")
        # A free port can be taken before the kernel binds it. A socket's path must be short.
        sockets = os.path.join(tempfile.gettempdir(), f"gpumem-{uuid.uuid4().hex[:12]}")
        self.manager = KernelManager(connection_file=connection_file, transport="ipc", ip=sockets)
        command = [
            *prefix,
            sys.executable,
            "-m",
            launcher,
            "-f",
            "{connection_file}",
            "--log-level=ERROR",
        ]
        self.manager._kernel_spec = KernelSpec(argv=command, language="python")
        self.manager.start_kernel(env=env, cwd=str(folder))
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(timeout=60)
        self.pid = self.manager.provisioner.pid

    def prepare(self, load=True, torch=True, hurried=False):
        if load:
            self.loaded = self.run("%load_ext jupyter_gpumem")
        if load and not hurried:  # so that no test depends on how fast the machine is
            self.run(UNHURRIED, silent=True)
        if torch:
            self.run(PREAMBLE + SCALED_IN_CELLS.format(room=card().room))

    def reset(self):
        """Back to an empty card and a new tracker, faster than a new kernel. False if it fails."""
        self.run(RESET, check=False, silent=True)
        self.prepare()
        return self.allocated() == 0

    def send(self, code, subshell=None, silent=False, stop_on_error=False, **more):
        """With `stop_on_error`, ipykernel 6 also aborts a request that follows an error at once."""
        content = {"code": textwrap.dedent(code).strip("\n"), "silent": silent, **more}
        message = self.client.session.msg(
            "execute_request", content | {"stop_on_error": stop_on_error}
        )
        if subshell:
            message["header"]["subshell_id"] = subshell
        self.client.shell_channel.send(message)
        return message["msg_id"]

    def create_subshell(self):
        """None if this ipykernel has none."""
        if "kernel subshells" not in self.reply(self.client.kernel_info()).get(
            "supported_features", ()
        ):
            return None
        self.client.control_channel.send(self.client.session.msg("create_subshell_request", {}))
        return self.client.get_control_msg(timeout=60)["content"]["subshell_id"]

    def run(self, code, check=True, **options):
        output = self.collect(self.send(code, **options))
        assert not check or output.status == "ok", output.error or output.stderr
        assert "Error in callback" not in output.stdout + output.stderr, output.error
        return output

    def collect(self, request, until=None):
        """The cell's output: all of it, or up to the first for which `until` holds."""
        output = Output()
        while not (until and until(output)):
            message = self._next_output()
            if message["parent_header"].get("msg_id") != request:
                continue
            kind, content = message["msg_type"], message["content"]
            output.messages.append(message)
            if kind == "stream":
                setattr(output, content["name"], getattr(output, content["name"]) + content["text"])
            elif kind == "display_data":
                output.shown.append(content["data"]["text/plain"])
                output.html.append(content["data"].get("text/html", ""))
            elif kind == "execute_result":
                output.result = content["data"]["text/plain"]
            elif kind == "error":
                output.error += re.sub(r"\x1b\[[\d;]*m", "", "\n".join(content["traceback"]))
            elif kind == "status" and content["execution_state"] == "idle":
                reply = self.reply(request)
                output.status, output.count = reply["status"], reply.get("execution_count")
                for payload in reply.get("payload", []):
                    output.offered = payload.get("text")
                break
        return output

    def _next_output(self):
        while True:
            was_alive = self.manager.is_alive()
            try:
                return self.client.get_iopub_msg(timeout=1)
            except queue.Empty:
                assert was_alive, "the kernel has died"

    def reply(self, request):
        while True:
            message = self.client.get_shell_msg(timeout=200)
            if message["parent_header"].get("msg_id") == request:
                return message["content"]

    def json(self, command=""):
        return json.loads(self.run(f"%gpumem {command} --json").stdout)

    def why(self):
        """The JSON and the text of one search, which can take seconds."""
        output = self.run(WHY, silent=True)
        return json.loads(output.stdout), output.text

    def value(self, expression):
        """Evaluate without leaving a cell or a result behind."""
        code = f"print(__import__('json').dumps({expression}))"
        return json.loads(self.run(code, silent=True).stdout)

    def allocated(self):
        return self.value("__import__('torch').cuda.memory_allocated()")

    def last_cell(self):
        return self.json("cells")["cells"][-1]

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)
