"""A real Jupyter server on a machine, and requests to it."""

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
        self.machine, self.token = machine, uuid.uuid4().hex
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
        listening = [
            c for c in psutil.Process(self.process.pid).net_connections() if c.status == "LISTEN"
        ]
        return listening and f"http://127.0.0.1:{listening[0].laddr.port}"

    def request(self, path, body=None, headers=None, method=None):
        """The status and the JSON of the reply. With `headers`, no token is sent."""
        headers = {"Authorization": f"token {self.token}"} if headers is None else headers
        data = body if body is None or type(body) is bytes else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(request, timeout=60) as reply:
                self.cookies = reply.headers.get_all("Set-Cookie") or []
                return reply.status, json.loads(reply.read() or "null")
        except urllib.error.HTTPError as error:
            text = error.read()
            return error.code, json.loads(text) if text.startswith(b"{") else None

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
