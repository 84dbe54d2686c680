import json
import sys
import venv
from pathlib import Path

import pytest

from jupyter_gpumem.units import size


def test_the_account_needs_no_torch_or_ipython(machine):
    code = """
import sys
from jupyter_gpumem.frontends.cli import main
main([]), main(["processes"])
assert not {"torch", "IPython"} & set(sys.modules)
"""
    done = machine.run(sys.executable, "-c", code)
    assert done.returncode == 0 and "GPU 0 · " in done.stdout
    card = json.loads(machine.gpumem("--json").stdout)["devices"][0]
    truth = machine.nvml()
    assert f"GPU 0 · {card['name']} · {size(truth['total'])}" in done.stdout
    assert card["free"] == pytest.approx(truth["free"], rel=0.01)
    assert machine.gpumem(PYTHONIOENCODING="ascii").returncode == 0


@pytest.mark.parametrize(
    ("words", "status", "hint"),
    [
        (["proceses"], 2, "Did you mean processes?"),
        (["why"], 2, "in a notebook"),
        (["autoload", "yes"], 2, "on or off"),
        (["explain", "absent.log"], 1, "No such file"),
        (["explain"], 1, "no text"),
        (["pick", "0"], 1, "at least 1"),
    ],
)
def test_mistakes(machine, words, status, hint):
    done = machine.gpumem(*words, input="")
    assert (done.returncode, done.stdout) == (status, "") and hint in done.stderr


def test_autoload(machine):
    """In an environment of its own, which borrows this one's packages."""
    home = machine.folder / "env"
    venv.create(home)
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(p for p in sys.path if Path(p).is_dir()))
    python = home / "bin" / "python"

    def is_loaded():
        code = "print('jupyter_gpumem' in get_ipython().extension_manager.loaded)"
        done = machine.run(python, "-m", "IPython", "-c", code)
        assert done.returncode == 0
        return done.stdout.split("\a")[-1].split()[-1]  # older IPython sets the title first

    assert "is on" in machine.run(python, "-m", "jupyter_gpumem", "autoload", "on").stdout
    assert is_loaded() == "True"
    assert "is off" in machine.run(python, "-m", "jupyter_gpumem", "autoload", "off").stdout
    assert is_loaded() == "False"
