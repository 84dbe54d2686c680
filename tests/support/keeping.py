"""Steps that the tests of `release --keep` share."""

import json

from .machine import eventually, is_alive

_PREPARE = "__import__('importlib').import_module('jupyter_gpumem.api').prepare_release(False, True, force=True)"
KEEP = f"{_PREPARE}.kept"  # This expression writes the file, and does not end the kernel.


def reasons(variables):
    return {variable["name"]: variable["reason"] for variable in variables}


def keep(kernel):
    """Return the JSON of a forced keep that does not end the kernel."""
    return kernel.value(f"__import__('jupyter_gpumem').results.as_json({_PREPARE})")


def release(kernel, flags=""):
    output = kernel.run(f"%gpumem release --keep --json {flags}", check=False)
    assert output.stdout, output.stderr or output.error
    eventually(lambda: not is_alive(kernel.pid))
    return json.loads(output.stdout)


def restart(machine, kernel, **settings):
    """Release and restore. Return the new kernel, or the old one after a refusal, and the output."""
    output = kernel.run("%gpumem release --keep", check=False)
    if output.stderr.startswith("UsageError"):
        return kernel, output.stderr
    eventually(lambda: not is_alive(kernel.pid))
    new = machine.kernel(torch=False, **settings)
    return new, output.text + "\n" + new.run("%gpumem restore").text
