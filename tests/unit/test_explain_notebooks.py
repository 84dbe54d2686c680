"""Saved notebooks, libraries' own errors, and the message of the cudaMallocAsync backend."""

import json

import pytest

from jupyter_gpumem import GpumemError, explain
from jupyter_gpumem.frontends.cli import main

FULL = (
    "CUDA out of memory. Tried to allocate {}.00 MiB. GPU 0 has a total capacity of 8.00 GiB of which "
    "10.00 MiB is free. Of the allocated memory 7.50 GiB is allocated by PyTorch, and 20.00 MiB is "
    "reserved by PyTorch but unallocated."
)
PROSE = {"cell_type": "markdown", "source": ["Beware: ", FULL.format(1)]}
TABLE = "| N/A 40C P0 | 7900MiB / 8192MiB | 0% Default |\nno errors\n"


def cell(count, *outputs):
    source = "try: step()\nexcept RuntimeError: print('CUDA out of memory')"
    return {"cell_type": "code", "execution_count": count, "source": source, "outputs": outputs}


def raised(message, name="OutOfMemoryError", shown=True):
    traceback = ["\x1b[31m-----", f"\x1b[31m{name}\x1b[0m: {message}"] if shown else []
    return {"output_type": "error", "ename": name, "evalue": message, "traceback": traceback}


def printed(text):
    return {"output_type": "stream", "name": "stdout", "text": text.splitlines(keepends=True)}


def notebook(*cells):
    return json.dumps({"cells": cells, "metadata": {}, "nbformat": 4}, indent=1)


def test_prose_code_and_tables_are_no_errors():
    found = explain(notebook(PROSE, cell(1, printed(TABLE)), cell(2, raised("x", "KeyError"))))
    assert (found.family, found.cell) == (None, None) and "No output" in found.summary


@pytest.mark.parametrize(
    "outputs",
    [
        [raised(FULL.format(64))],
        [raised(FULL.format(64), shown=False)],
        [printed("epoch 1\ntorch.OutOfMemoryError: " + FULL.format(64)[:40]), printed(FULL.format(64)[40:])],
    ],
)  # fmt: skip
def test_the_last_run_of_the_likeliest_cause_is_named(outputs):
    later = cell(9, raised("CUBLAS_STATUS_NOT_INITIALIZED", "RuntimeError"))
    found = explain(notebook(PROSE, cell(7, *outputs), cell(3, raised(FULL.format(32))), later))
    assert (found.cause, found.cell, found.facts["requested"]) == ("tensors", 7, 64 * 2**20)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("count", "words"), [(7, "notebook, In[7]."), (None, "notebook.")])
def test_a_file(tmp_path, capsys, encoding, count, words):
    file = tmp_path / "my run.ipynb"
    file.write_text(notebook(PROSE, cell(count, raised(FULL.format(64)))), encoding)
    assert main(["explain", str(file)]) == 0
    assert f"The error is in cell 2 of the {words}" in capsys.readouterr().out
    assert explain(file=file).cell == count


def test_bad_input(tmp_path):
    with pytest.raises(GpumemError, match="No such file"):
        explain(file=tmp_path / "missing.log")
    with pytest.raises(GpumemError, match="not both"):
        explain("text", file=tmp_path)
    with pytest.raises(GpumemError, match="damaged or cut short"):
        explain(notebook(PROSE)[:-20])
    assert explain(json.dumps({"message": FULL.format(64)})).family == "cuda_oom"


@pytest.mark.parametrize(
    ("message", "family"),
    [
        ("(NGpuPool::TOutOfMemoryError) pool.h:30: Error: Out of memory. Requested 512 MB", "gpu_oom"),
        ("treelib.core.TreeError: src/cuda/alloc.cu:9: out of memory, requested: 512 MB", "gpu_oom"),
        ("tables.OutOfMemoryException: could not get a block, requested 512 MB", "host_oom"),
        ("  solver.SolverError: insufficient memory: unable to allocate 512 MB", "host_oom"),
    ],
)  # fmt: skip
def test_a_librarys_own_exception(message, family):
    found = explain(f"Traceback (most recent call last):\n  fit(data)\r{message}\n")
    assert (found.family, found.facts) == (family, {"requested": 512 * 2**20})


@pytest.mark.parametrize(("allocated", "cause"), [("7.10", "tensors"), ("1.00", "outside_pytorch")])
def test_the_async_backends_message_is_whole(allocated, cause):
    found = explain(
        "torch.OutOfMemoryError: Allocation on device 0 would exceed allowed memory. (out of memory)\n"
        f"Currently allocated     : {allocated} GiB\nRequested               : 2.00 MiB\n"
        "Device limit            : 8.00 GiB\nFree (according to CUDA): 0 bytes"
    )
    assert (found.cause, found.missing) == (cause, ()) and "reserved" not in found.facts
