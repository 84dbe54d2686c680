"""Load the extension in every IPython and kernel of this environment."""

import sys
from pathlib import Path

from ..errors import GpumemError
from ..results.actions import Autoload

_STARTUP = """\
# Written by `gpumem autoload on`, and removed by `gpumem autoload off`.
if __import__("importlib.util").util.find_spec("jupyter_gpumem"):
    get_ipython().extension_manager.load_extension("jupyter_gpumem")
"""


def autoload(enable: bool | None) -> Autoload:
    """Turn autoloading on or off. With None, only report whether it is on."""
    path = Path(sys.prefix, "etc", "ipython", "startup", "50-jupyter-gpumem.py")
    try:
        if enable:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(_STARTUP, encoding="utf-8")
        elif enable is not None:
            path.unlink(missing_ok=True)
    except OSError as error:
        raise GpumemError(
            f"Cannot change {path}: {error.strerror}. For your user alone, add "
            "c.InteractiveShellApp.extensions = ['jupyter_gpumem'] to ipython_config.py."
        ) from None
    return Autoload(path.exists(), str(path))
