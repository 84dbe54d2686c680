"""The Jupyter Server extension. It supplies the sidebar, and never sends a kernel anything."""

from jupyter_server.serverapp import ServerApp
from jupyter_server.utils import url_path_join

from .gpu_watch import GpuWatch
from .handlers import DiscardHandler, KillHandler, ReleaseHandler, StateHandler
from .kernels import Kernels

_ROUTES = {
    "state": StateHandler,
    "release": ReleaseHandler,
    "kill": KillHandler,
    "discard": DiscardHandler,
}


def _load_jupyter_server_extension(app: ServerApp) -> None:
    kernels = Kernels(app)
    shared = {"kernels": kernels, "gpus": GpuWatch(kernels)}
    handlers = []
    for name, handler in _ROUTES.items():
        handlers.append((url_path_join(app.base_url, "gpumem", name), handler, shared))
    app.web_app.add_handlers(".*$", handlers)
