"""Start a real Jupyter server on a machine, and send it requests."""

import json
import sys
import urllib.error
import urllib.request
import uuid

import psutil
from jupyter_client import BlockingKernelClient

from .machine import eventually


class Lab:
    def __init__(
        self, machine, *options, base_url="/", app="jupyterlab", python=sys.executable, **settings
    ):
        self.machine = machine
        self.token = uuid.uuid4().hex
        settings_folder = machine.folder / "config/lab/user-settings/@jupyterlab/apputils-extension"
        settings_folder.mkdir(parents=True)
        (settings_folder / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
        with open(machine.folder / "server.log", "w") as log:
            self.process = machine.start(
                *(python, "-m", app, "--no-browser", "--allow-root", "--ip=127.0.0.1"),
                *("--port=0", "--expose-app-in-browser", f"--ServerApp.base_url={base_url}"),
                f"--IdentityProvider.token={self.token}",
                "--LabApp.news_url=None",
                "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
                "--LabApp.extension_manager=readonly",
                "--ServerApp.jpserver_extensions=jupyter_lsp=False",
                *options,
                stdout=log,
                **settings,
            )
        self.url = eventually(self._address, 60) + base_url
        eventually(lambda: self.request("api/status")[0] == 200)

    def _address(self):
        """Find the port that our own server process has chosen, once it listens."""
        for connection in psutil.Process(self.process.pid).net_connections():
            if connection.status == "LISTEN":
                return f"http://127.0.0.1:{connection.laddr.port}"
        return None

    def request(self, path, body=None, headers=None, method=None):
        """Return the status and the JSON of the reply. With `headers`, no token is sent."""
        if headers is None:
            headers = {"Authorization": f"token {self.token}"}
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, body, headers, method=method)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(request, timeout=60) as reply:
                self.cookies = reply.headers.get_all("Set-Cookie") or []
                return reply.status, json.loads(reply.read() or "null")
        except urllib.error.HTTPError as error:
            text = error.read()
            if text.startswith(b"{"):
                return error.code, json.loads(text)
            return error.code, None

    def state(self, kernel=""):
        status, reply = self.request(f"gpumem/state?kernel={kernel}")
        assert status == 200, reply
        return reply

    def start_kernel(self, path):
        session = {"path": path, "type": "notebook", "name": path, "kernel": {"name": "python3"}}
        return self.request("api/sessions", session)[1]["kernel"]["id"]

    def execute(self, kernel, code, wait=True):
        """Run code without a tab, as a notebook that has since been closed did."""
        client = BlockingKernelClient()
        client.load_connection_file(str(self.connection_file(kernel)))
        client.start_channels()
        try:
            client.wait_for_ready(timeout=60)
            if not wait:
                client.execute(code)
                while client.get_iopub_msg(timeout=60)["msg_type"] != "execute_input":
                    pass
                return
            reply = client.execute_interactive(code, timeout=120, output_hook=lambda _: None)
            assert reply["content"]["status"] == "ok", reply["content"]
        finally:
            client.stop_channels()

    def connection_file(self, kernel):
        return self.machine.folder / "runtime" / f"kernel-{kernel}.json"
