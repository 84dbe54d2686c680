"""Every public name of every release is still there. `released/` has a record of each."""

import dataclasses
import inspect
import json
import re
import typing

import msgspec
import pytest
from support.machine import ROOT
from support.released import RECORDS, result_classes

import jupyter_gpumem
from jupyter_gpumem.error_text import oom_cause
from jupyter_gpumem.error_text.families import FAMILIES
from jupyter_gpumem.frontends import parsing, state_file
from jupyter_gpumem.frontends.ipython.settings import GpuMem
from jupyter_gpumem.frontends.ipython.watch import read_options
from jupyter_gpumem.recipes.fitting import BatchFit

pytestmark = pytest.mark.parametrize("path", RECORDS, ids=lambda path: path.stem)


@pytest.fixture
def record(path):
    return json.loads(path.read_text())


def keys(cls):
    return {field.name for field in dataclasses.fields(cls)}


def without_new_flags(synopsis, recorded):
    """A new optional last argument breaks no program either."""
    optional = r" \[--[\w-]+\]| \[[A-Z]+\]$"
    return re.sub(optional, lambda flag: flag[0] if flag[0] in recorded else "", synopsis)


def is_new_option(parameter, recorded):
    is_optional = (
        parameter.kind is parameter.KEYWORD_ONLY and parameter.default is not parameter.empty
    )
    return is_optional and not re.search(rf"\b{parameter.name}\b", recorded)


def test_commands_and_flags(record):
    for program, synopses in record["commands"].items():
        now = [line.split("  ")[0] for line in parsing.overview(program).splitlines()]
        for synopsis in synopses:
            assert any(without_new_flags(each, synopsis) == synopsis for each in now), synopsis
    assert all(getattr(read_options(flag), flag[2:]) for flag in record["gpuwatch_flags"])


def test_functions(record):
    assert set(record["names"]) <= set(jupyter_gpumem.__all__)
    for name, recorded in record["signatures"].items():
        parameters = inspect.signature(getattr(jupyter_gpumem, name)).parameters.values()
        parameters = [each for each in parameters if not is_new_option(each, recorded)]
        assert (
            str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters])) == recorded
        )
    assert jupyter_gpumem.BalancedDataParallel.__module__ == "jupyter_gpumem.recipes.balanced"


def test_results(record):
    for name, recorded in record["results"].items():
        assert set(recorded) <= keys(result_classes()[name])
    assert set(record["batch_fit"]) <= keys(BatchFit)
    assert set(record["families"]) <= {family.name for family in FAMILIES}
    assert set(record["causes"]) <= set(typing.get_args(oom_cause.Cause))


def test_settings_and_the_sidebar(record):
    defaults = {name: each.default_value for name, each in GpuMem.class_traits(config=True).items()}
    assert record["settings"].items() <= defaults.items()
    schema = json.loads((ROOT / "labextension/schema/plugin.json").read_text())["properties"]
    assert set(record["sidebar_settings"]) <= schema.keys()
    source = (ROOT / "labextension/src/components/common.tsx").read_text()
    assert all(f"'{name}'" in source for name in record["sidebar_commands"])


def test_its_state_file_gives_its_version_and_its_memory(path):
    written = json.loads(path.with_suffix(".gpumem").read_text())
    state = state_file.read(path.with_suffix(".gpumem"))
    assert (state.version, state.pid) == (written["version"], written["pid"])
    assert msgspec.to_builtins(state.uses) == written["uses"]
    assert msgspec.to_builtins(state.warning) == written["warning"]
    assert state.cells[0].title == written["cells"][0]["title"]
