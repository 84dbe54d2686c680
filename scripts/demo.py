"""Open the tour, on a real GPU if there is one and else on the simulator."""

import os
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat

from jupyter_gpumem.machine import nvml_thread

ROOT = Path(__file__).parents[1]
TOUR = ROOT / "notebooks" / "tour.ipynb"


def choose_machine() -> None:
    """Returns on a real GPU or the simulator; else starts again under the simulator."""
    if "SIMGPU_DIR" in os.environ:
        print("No NVIDIA GPU was found, so the tour runs on the simulator.", flush=True)
    elif cards := nvml_thread.read().cards:
        print(f"The tour runs on a real GPU: {cards[0].name}.", flush=True)
    elif subprocess.run([ROOT / "scripts" / "needs", "cc"], check=False).returncode:
        sys.exit(1)
    else:
        simulator = str(ROOT / "tests" / "simgpu" / "simgpu")
        os.execv(simulator, [simulator, sys.executable, *sys.argv])


def as_text(output: nbformat.NotebookNode) -> str:
    if output.output_type == "error":
        return f"{output.ename}: {output.evalue}"
    if output.output_type == "stream":
        return str(output.text)
    return str(output.data["text/plain"])


def print_tour() -> None:
    notebook = nbformat.read(TOUR, as_version=4)
    nbclient.NotebookClient(notebook, extra_arguments=["--log-level=ERROR"]).execute()
    for cell in notebook.cells:
        if cell.cell_type == "code":
            print(f"\nIn [{cell.execution_count}]:", cell.source.replace("\n", "\n" + " " * 8))
            for output in cell.outputs:
                print(as_text(output))


if __name__ == "__main__":
    choose_machine()
    if "--headless" in sys.argv:
        print_tour()
    else:
        as_root = ["--allow-root"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
        os.execv(sys.executable, [sys.executable, "-m", "jupyterlab", *as_root, str(TOUR)])
