"""The reference pages say what the code does."""

import dataclasses
import inspect
import json
import re

import pytest
from support.machine import ROOT
from support.released import result_classes

import jupyter_gpumem
from jupyter_gpumem.error_text.families import FAMILIES
from jupyter_gpumem.frontends import parsing
from jupyter_gpumem.frontends.ipython.magics import GpuMemMagics
from jupyter_gpumem.frontends.ipython.settings import GpuMem
from jupyter_gpumem.session import commands

COMMANDS = (ROOT / "docs/commands.md").read_text("utf-8").replace("\\|", "|")
API = (ROOT / "docs/api.md").read_text("utf-8")


@pytest.mark.parametrize("program", ["%gpumem", "gpumem"])
def test_commands_and_flags(program):
    in_code = {line.split("  ")[0] for line in parsing.overview(program).splitlines()[:-2]}
    assert set(re.findall(rf"^\| `({program}(?: [^`]*)?)`", COMMANDS, re.MULTILINE)) == in_code


def test_the_help_page_has_every_command():
    for command in (each for each in commands.SUBCOMMANDS if "%gpumem" in each.programs):
        assert re.search(
            rf"%gpumem {command.name}.* {re.escape(command.summary)}", GpuMemMagics.gpumem.__doc__
        )


def test_settings_and_sidebar_commands():
    schema = json.loads((ROOT / "labextension/schema/plugin.json").read_text())["properties"]
    rows = [
        f"| `GpuMem.{n}` | `{t.default_value}` |"
        for n, t in GpuMem.class_traits(config=True).items()
    ]
    rows += [f"| `{name}` | `{json.dumps(each['default'])}` |" for name, each in schema.items()]
    source = (ROOT / "labextension/src/components/common.tsx").read_text()
    rows += [f"| `{name}` |" for name in re.findall(r"'(gpumem:[\w-]+)'", source)]
    assert [row for row in rows if row not in COMMANDS] == [] and len(rows) == 14


def test_json_keys():
    classes = result_classes()
    rows = re.findall(r"^\| ([A-Z]\w+) \| .* \| (`.*) \|$", API, re.MULTILINE)
    assert len(rows) > 20
    for name, keys in rows:
        fields = [each.name for each in dataclasses.fields(classes[name]) if each.name[0] != "_"]
        assert re.findall(r"`(\w+)`", keys) == fields


def test_families():
    assert [each.name for each in FAMILIES if f"`{each.name}`" not in API] == []


@pytest.mark.parametrize(
    "name", sorted(set(jupyter_gpumem.__all__) - {"BalancedDataParallel", "GpumemError"})
)
def test_signatures(name):
    signature = inspect.signature(getattr(jupyter_gpumem, name))
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    assert f"{name}{inspect.Signature(bare)}" in API


def test_ci_runs_the_commands_of_the_first_screen():
    first_screen = (ROOT / "README.md").read_text("utf-8").split("```")[1]
    commands = [line.partition("#")[0].strip() for line in first_screen.splitlines()[1:]]
    in_ci = {"pip install .": "scripts/try-install", "make demo": "make demo HEADLESS=1"}
    script = (ROOT / ".ci/run").read_text().splitlines()
    assert commands and all(in_ci.get(command, command) in script for command in commands)
