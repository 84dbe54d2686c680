"""A subshell runs its cells on another thread, while the main shell's cell goes on."""

import pytest
from support.machine import MIB, eventually

pytestmark = pytest.mark.cuda


def test_a_subshells_cell_leaves_the_running_cells_record_footer_and_diagnosis(machine):
    kernel = machine.kernel()
    subshell = kernel.create_subshell()
    if subshell is None:
        pytest.skip("subshells need ipykernel 7")
    main = kernel.send("""
        x = mib(100); mib(700); open("waiting", "w").close()
        while not os.path.exists("go"): time.sleep(0.02)
        mib(10**6)
    """)
    eventually((machine.folder / "waiting").exists)
    aside = kernel.run("y = mib(10)", subshell=subshell)
    assert "+10.0 MiB → 110 MiB in tensors · peak 110 MiB" in aside.text
    assert "`x`: uint8" in kernel.run("%gpumem why", subshell=subshell).text
    (machine.folder / "go").touch()
    output = kernel.collect(main)
    assert "more than the GPU has" in output.text and "peak 800 MiB" in output.text
    record = kernel.last_cell()
    assert (record["count"], record["ok"]) == (aside.count - 1, False)
    assert record["devices"][0]["peak"] == 800 * MIB
    origins = {each["path"]: each["origin"] for each in kernel.json("why")["holders"]}
    assert origins == {"x": aside.count - 1, "y": aside.count}


def test_a_subshells_cell_does_not_break_a_capture(machine):
    kernel = machine.kernel(PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
    subshell = kernel.create_subshell()
    if subshell is None:
        pytest.skip("subshells need ipykernel 7")
    main = kernel.send("""
        x = mib(1)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            x.add_(1); open("waiting", "w").close()
            while not os.path.exists("go"): time.sleep(0.02)
    """)
    eventually((machine.folder / "waiting").exists)
    kernel.run("1 + 1", subshell=subshell)
    for command in ("", "doctor", "processes", "release --dry-run"):
        kernel.run(f"%gpumem {command}", subshell=subshell)
    assert "being captured" in kernel.run("%gpumem clean", check=False, subshell=subshell).stderr
    (machine.folder / "go").touch()
    assert kernel.collect(main).status == "ok"
