"""The Jupyter Server extension, which feeds the sidebar without sending a kernel anything."""

from jupyter_server.serverapp import ServerApp
from jupyter_server.utils import url_path_join

from .gpu_watch import CardWatch
from .handlers import KillHandler, ReleaseHandler, StateHandler
from .kernels import Kernels


def _load_jupyter_server_extension(app: ServerApp) -> None:
    kernels = Kernels(app)
    shared = {"kernels": kernels, "cards": CardWatch(kernels)}
    routes = {"state": StateHandler, "release": ReleaseHandler, "kill": KillHandler}
    app.web_app.add_handlers(
        ".*$",
        [(url_path_join(app.base_url, "gpumem", name), h, shared) for name, h in routes.items()],
    )
