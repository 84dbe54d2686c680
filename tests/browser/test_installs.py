"""Install from a wheel, a source archive and a git URL, into a clean environment with no Node."""

import os
import shutil
import subprocess
import sys
import venv

import pytest
from playwright.sync_api import expect, sync_playwright
from support.lab import Lab
from support.machine import ROOT
from support.page import Page, launch

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


@pytest.fixture(scope="module")
def without_node(tmp_path_factory):
    """Make an environment whose PATH has all of the system's programs except Node's."""
    programs = tmp_path_factory.mktemp("bin")
    for name in os.listdir("/usr/bin"):
        if name not in ("node", "nodejs", "npm", "npx", "yarn", "corepack"):
            (programs / name).symlink_to(f"/usr/bin/{name}")
    assert not shutil.which("node", path=programs)
    return {**os.environ, "PATH": str(programs)}


@pytest.fixture(scope="module")
def sources(tmp_path_factory, without_node):
    """Build what is committed, in the form that each way of installing needs."""
    folder = tmp_path_factory.mktemp("sources")
    subprocess.run(["git", "clone", "-q", ROOT, folder / "clone"], check=True)
    build = [sys.executable, "-m", "build", "-o", folder, folder / "clone"]
    subprocess.run(build, check=True, env=without_node)
    (wheel,) = folder.glob("*.whl")
    (archive,) = folder.glob("*.tar.gz")
    return {"wheel": wheel, "archive": archive, "git": f"git+{(folder / 'clone').as_uri()}"}


@pytest.mark.parametrize("source", ["wheel", "archive", "git"])
def test_install(machine, sources, without_node, source):
    home = machine.folder / "env"
    venv.create(home, with_pip=True)
    python = home / "bin" / "python"
    subprocess.run(
        [python, "-m", "pip", "install", "-q", sources[source], "jupyterlab"],
        check=True,
        env=without_node,
    )
    assert not list(home.glob("lib/*/site-packages/torch*"))

    machine.env["PATH"] = f"{home / 'bin'}{os.pathsep}{without_node['PATH']}"
    assert "CPU RAM" in machine.run("gpumem").stdout
    assert "CPU RAM" in machine.run("ipython", "--ext=jupyter_gpumem", "-c", "%gpumem").stdout
    lab = Lab(machine, python=python)
    assert lab.state()["cards"]

    with sync_playwright() as playwright:
        page = Page(launch(playwright), lab)
        page.command("gpumem:open")
        page.press("Load the extension")
        expect(page.panel).to_contain_text("PyTorch is not installed here")
