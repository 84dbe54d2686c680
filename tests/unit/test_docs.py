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

COMMANDS = (ROOT / "docs/reference/commands.md").read_text("utf-8").replace("\\|", "|")
JSON = (ROOT / "docs/reference/json.md").read_text("utf-8")
PYTHON = (ROOT / "docs/reference/python.md").read_text("utf-8")
MARKDOWN = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("tests/*/*.md")])


@pytest.mark.parametrize("program", ["%gpumem", "gpumem"])
def test_commands_and_flags(program):
    in_code = {line.split("  ")[0] for line in parsing.overview(program).splitlines()[:-2]}
    assert set(re.findall(rf"^\| `({program}(?: [^`]*)?)`", COMMANDS, re.MULTILINE)) == in_code


def test_the_help_page_has_every_command():
    for command in (each for each in commands.SUBCOMMANDS if "%gpumem" in each.programs):
        assert re.search(
            rf"%gpumem {command.name}.* {re.escape(command.summary)}", GpuMemMagics.gpumem.__doc__
        )


def test_settings():
    schema = json.loads((ROOT / "labextension/schema/plugin.json").read_text())["properties"]
    rows = [
        f"| `GpuMem.{n}` | `{t.default_value}` |"
        for n, t in GpuMem.class_traits(config=True).items()
    ]
    rows += [f"| `{name}` | `{json.dumps(each['default'])}` |" for name, each in schema.items()]
    assert [row for row in rows if row not in COMMANDS] == []


def test_sidebar_commands():
    page = (ROOT / "docs/guides/sidebar.md").read_text("utf-8")
    source = (ROOT / "labextension/src/components/common.tsx").read_text()
    names = re.findall(r"'(gpumem:[\w-]+)'", source)
    assert names and [name for name in names if f"| `{name}` |" not in page] == []


def test_json_keys():
    classes = result_classes()
    rows = re.findall(r"^\| ([A-Z]\w+) \| .* \| (`.*) \|$", JSON, re.MULTILINE)
    assert len(rows) > 20
    for name, keys in rows:
        fields = [each.name for each in dataclasses.fields(classes[name]) if each.name[0] != "_"]
        assert re.findall(r"`(\w+)`", keys) == fields


def test_families():
    assert [each.name for each in FAMILIES if f"`{each.name}`" not in JSON] == []


@pytest.mark.parametrize(
    "name", sorted(set(jupyter_gpumem.__all__) - {"BalancedDataParallel", "GpumemError"})
)
def test_signatures(name):
    signature = inspect.signature(getattr(jupyter_gpumem, name))
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    assert f"{name}{inspect.Signature(bare)}" in PYTHON


def test_ci_runs_the_commands_of_the_first_screen():
    first_screen = (ROOT / "README.md").read_text("utf-8").split("```")[1]
    commands = [line.partition("#")[0].strip() for line in first_screen.splitlines()[1:]]
    in_ci = {"pip install .": "scripts/try-install", "make demo": "make demo HEADLESS=1"}
    script = (ROOT / ".ci/run").read_text().splitlines()
    assert commands and all(in_ci.get(command, command) in script for command in commands)


def prose_of(page):
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text("utf-8"))


def links_in(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose_of(page)))
    return [target for target in targets if "://" not in target]


def anchors_in(page):
    """GitHub drops a heading's punctuation, and puts hyphens for its spaces."""
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_in(target))


@pytest.mark.parametrize("page", MARKDOWN, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    assert [link for link in links_in(page) if not resolves(page, link)] == []


@pytest.mark.parametrize("readme", ["README.md", "README.zh.md"])
def test_the_readme_lists_every_page(readme):
    pages = {page.relative_to(ROOT).as_posix() for page in ROOT.glob("docs/**/*.md")}
    assert pages - set(links_in(ROOT / readme)) == set()
