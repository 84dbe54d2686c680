import json
import re

import pytest
from support.machine import MIB


def test_the_report(kernel):
    kernel.run("before = mib(100)")
    body = "kept = mib(200)\nspike = mib(400); time.sleep(0.2)\ndel spike; torch.cuda.empty_cache()"
    report = json.loads(kernel.run(f"%%gpuwatch --json\n{body}").stdout)
    (device,) = report["devices"]
    assert [device[key] // MIB for key in ("before", "after", "peak")] == [100, 300, 700]
    assert max(level for _, level in device["timeline"]) == 700 * MIB
    assert report["empty_cache"] == {"calls": 1, "freed": 400 * MIB, "by_libraries": 0}
    assert [(h["path"], h["bytes"]) for h in report["left_behind"]] == [("kept", 200 * MIB)]
    text = kernel.run(f"%%gpuwatch\ndel kept\n{body}").text
    assert re.search(r"GPU 0 +300 MiB +300 MiB +\+0 B +700 MiB", text)
    assert "1 call to `empty_cache()`, which freed" in text and "kept: uint8 tensor" in text


@pytest.mark.parametrize(
    "body",
    [
        "1 + 1",
        "1 + 1;",
        "import asyncio\nawait asyncio.sleep(0)\n7",
        "def fail():\n    raise ValueError('here')\n\nfail()",
        "\n\nx = (",
        "    n = 2\n    n * 3",
        "%%capture\nprint('hidden')",
    ],
)
@pytest.mark.parametrize("flags", ["", " --lines --layers"])
def test_the_cell_behaves_as_without_it(kernel, body, flags):
    def behaviour(output):
        return (
            output.status,
            output.result,
            output.stdout,
            re.sub(r"In ?\[\d+\]|/\S+\.py", "", output.error),
        )

    plain = kernel.run(body, check=False)
    watched = kernel.run(f"%%gpuwatch{flags}\n{body}", check=False)
    assert behaviour(watched) == behaviour(plain)
    assert "took" in watched.text


@pytest.mark.parametrize("magics", ["%%time\n%%gpuwatch --lines", "%%gpuwatch --lines\n%%time"])
def test_with_time_in_either_order(kernel, magics):
    output = kernel.run(f"{magics}\nx = torch.empty(2**20, device='cuda')")
    assert "Wall time" in output.stdout and "x: float32 tensor" in output.text
    assert re.search(r"line 1 .* x = torch.empty", output.text)


def test_lines(kernel):
    kernel.run("def make():\n    return torch.empty(30 * 2**20, dtype=torch.uint8, device='cuda')")
    output = kernel.run("""
        %%gpuwatch --lines --json
        kept = []
        for _ in range(3):
            torch.empty(100 * 2**20, dtype=torch.uint8, device="cuda")
            kept.append(make())
    """)
    lines = json.loads(output.stdout)["lines"]
    figures = ("allocated", "net", "peak")
    assert [(n["function"], n["line"], n["hits"], *(n[key] // MIB for key in figures)) for n in lines] == [
        (None, 3, 3, 300, 0, 100),
        ("make", 2, 3, 90, 90, 30),
    ]  # fmt: skip
    assert lines[1]["source"].startswith("return torch.empty(30")
    assert kernel.value("sys.gettrace()") is None


def test_lines_are_ranked_by_their_own_peak(kernel):
    others = "\n".join(f"torch.empty({n}, device='cuda')" for n in range(1, 20))
    output = kernel.run(f"""%%gpuwatch --lines
for _ in range(50):
    often = torch.empty(2**23, device="cuda")
[torch.empty(2**22, device="cuda") for _ in range(9)]
{others};""")
    first, second = re.findall(r"line (\d) +\+([\d.]+) MiB +\d", output.text)[:2]
    assert (first, second) == (("3", "144"), ("2", "32.0"))
    assert "the total over all runs" in output.text and "to see 6 more lines" in output.text
