"""Pasted errors. The messages follow PyTorch's and others' wordings, with numbers of our own."""

import io
import json
import textwrap
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.machine import GIB

from jupyter_gpumem import GpumemError, explain
from jupyter_gpumem.diagnosis.errors import log_text
from jupyter_gpumem.diagnosis.errors.families import FAMILIES


def oldest(asked, total, allocated, free, reserved):
    return (
        f"RuntimeError: CUDA out of memory. Tried to allocate {asked:.2f} GiB (GPU 1; {total:.2f} GiB "
        f"total capacity; {allocated:.2f} GiB already allocated; {free:.2f} GiB free; "
        f"{reserved - allocated:.2f} GiB cached)"
    )


def older(asked, total, allocated, free, reserved):
    start = oldest(asked, total, allocated, free, reserved).rpartition(";")[0]
    return f"{start}; {reserved:.2f} GiB reserved in total by PyTorch)"


def newer(asked, total, allocated, free, reserved, middle=""):
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {asked:.2f} GiB. GPU 1 has a "
        f"total capacity of {total:.2f} GiB of which {free:.2f} GiB is free. {middle}Of the allocated "
        f"memory {allocated:.2f} GiB is allocated by PyTorch, and {reserved - allocated:.2f} GiB is "
        "reserved by PyTorch but unallocated. If reserved but unallocated memory is large try this."
    )


MESSAGE = newer(2, 24, 12.25, 0.5, 23)
FACTS = ("requested", "total", "allocated", "free", "reserved")


@pytest.mark.parametrize("wording", [oldest, older, newer])
@pytest.mark.parametrize(
    ("numbers", "cause"),
    [
        ((30, 24, 1, 22, 1.5), "request_exceeds_card"),
        ((1, 24, 22.5, 0.25, 23), "tensors"),
        ((0.25, 80, 75, 0, 78.5), "tensors"),
        ((20, 24, 6, 10, 13), "tensors"),
        ((2, 24, 12.25, 0.5, 23), "fragmentation"),
        ((1, 24, 3, 0.5, 4), "outside_pytorch"),
        ((0.5, 24, 3, 19, 4), "card_had_room"),
    ],
)
def test_facts_and_cause(wording, numbers, cause):
    found = explain(wording(*numbers))
    assert found.facts == {"device": 1, **{k: n * GIB for k, n in zip(FACTS, numbers, strict=True)}}
    assert (found.family, found.cause) == ("cuda_oom", cause)
    assert ("expandable_segments" in " ".join(found.advice)) == (cause == "fragmentation")


def test_the_message_that_is_commonly_taken_for_fragmentation():
    found = explain(older(5.96, 9.78, 1.07, 5.81, 1.08))
    assert found.cause == "outside_pytorch" and found.summary.startswith("2.89 GiB is held outside")


def test_a_limit_other_processes_and_unknown_sizes():
    assert explain(newer(2, 24, 7, 15, 7.5, "8.00 GiB allowed; ")).cause == "limit"
    others = (
        "Process 41 has 18.00 GiB memory in use. Process 42 has 17179869184.00 GiB memory in use. "
    )
    assert "41 (18.0 GiB)." in explain(newer(1, 24, 3, 0.5, 4, others)).advice[0]


@pytest.mark.parametrize(
    ("frames", "loading"),
    [
        ('File "x.py", line 3, in <module>\n  model.to(device)\n', True),
        (
            'File "module.py", line 9, in _apply\n  fn(param)\nFile "module.py", in convert\n t.to(\n',
            True,
        ),
        ("      2 model.to(device)\n----> 3 y = model(x)\n", False),
        ('File "x.py", line 3, in <module>\n  x = batch.to(device)\n', False),
    ],
)
def test_a_failure_while_moving_the_model(frames, loading):
    found = explain(f"Traceback (most recent call last):\n{frames}{newer(1, 24, 22.5, 0.25, 23)}")
    assert ("no batch size will help" in found.advice[0]) is loading
    assert any("smaller batch" in line for line in found.advice) is not loading


OTHERS = {
    "hip_oom": MESSAGE.replace("CUDA", "HIP"),
    "xpu_oom": older(2, 16, 13, 0.5, 14).replace("CUDA", "XPU"),
    "mps_oom": "MPS backend out of memory (MPS allocated: 3 GB). Tried to allocate 64.00 MB on private pool",
    "sticky_error": "torch.AcceleratorError: CUDA error: unspecified launch failure",
    "cupy_oom": "OutOfMemoryError: Out of memory allocating 4,096 bytes (allocated so far: 512 bytes).",
    "tf_oom": "ResourceExhaustedError: OOM when allocating tensor with shape[8,8]",
    "jax_oom": "XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 77 bytes.",
    "driver_oom": "torch.AcceleratorError: CUDA error: out of memory",
    "cublas_init": "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    "cudnn_init": "RuntimeError: cuDNN error: CUDNN_STATUS_NOT_INITIALIZED",
    "nvml_assert": 'RuntimeError: NVML_SUCCESS == r INTERNAL ASSERT FAILED at "a.cpp":1',
    "deserialize_device": "Attempting to deserialize object on a CUDA device but it is not available",
    "invalid_device": "torch.AcceleratorError: CUDA error: invalid device ordinal",
    "dataparallel_device": "module must have its parameters and buffers on device cuda:2",
    "dataparallel_attribute": "AttributeError: 'DataParallel' object has no attribute 'head'",
    "device_mismatch": "Input type (torch.HalfTensor) and weight type (torch.cuda.HalfTensor) should be",
    "nonscalar_loss": "RuntimeError: grad can be implicitly created only for scalar outputs",
    "fork_reinit": "RuntimeError: Cannot re-initialize CUDA in forked subprocess.",
    "driver_version": "CUDA driver version is insufficient for CUDA runtime version",
    "cpu_build": "AssertionError: Torch not compiled with CUDA enabled",
    "device_busy": "CUDA error: CUDA-capable device(s) is/are busy or unavailable",
    "no_device": "RuntimeError: Found no NVIDIA driver on your system.",
    "shm_full": "DataLoader worker (pid 7) is killed by signal: Bus error.",
    "host_oom": "DefaultCPUAllocator: can't allocate memory: you tried to allocate 640 bytes.",
}


@pytest.mark.parametrize("family", [each.name for each in FAMILIES if each.name != "cuda_oom"])
def test_every_other_family(family):
    found = explain(OTHERS[family])
    assert found.family == family and found.advice
    assert explain(textwrap.fill(OTHERS[family], 17)).family == family


@pytest.mark.parametrize(
    "text",
    [
        "RuntimeError: mat1 and mat2 shapes cannot be multiplied (2x3 and 4x5)",
        "Input type (torch.cuda.HalfTensor) and weight type (torch.cuda.FloatTensor) should be",
        "KeyError: 'cuda'",
        "try:\n  f()\nexcept MemoryError:\n  pass\nNameError: name 'f' is not defined",
        "sqlite3.OperationalError: out of memory",
    ],
)
def test_an_unrelated_error(text):
    assert explain(text).family is None


PREFIXES = ["", "[rank3]: ", "# ", "> > ", "E   ", "12: ", "(Worker pid=77) ", "web-1  | ",
            "2031-04-05 06:07:08,910 ERROR ", "\x1b[31m[default0]:\x1b[0m"]  # fmt: skip
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "gbk"]


@given(
    wording=st.sampled_from([oldest, older, newer]),
    width=st.integers(20, 200),
    prefix=st.sampled_from(PREFIXES),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(ENCODINGS),
    full_width=st.booleans(),
)
def test_however_it_is_pasted_it_reads_the_same(
    wording, width, prefix, newline, encoding, full_width
):
    clean = wording(2, 24, 12.25, 0.5, 23)
    text = (
        clean.translate(str.maketrans("();,", "\uff08\uff09\uff1b\uff0c")) if full_width else clean
    )
    lines = ["训练开始 epoch 1", *(text[at : at + width] for at in range(0, len(text), width))]
    data = newline.join(prefix + line for line in lines).encode(encoding)
    if "\x1b" in prefix and encoding in ("utf-16-le", "utf-16-be"):  # no byte order mark
        with pytest.raises(GpumemError, match="known encoding"):
            log_text.read(io.BytesIO(data))
    else:
        assert explain(log_text.read(io.BytesIO(data))) == explain(clean)


def test_ranks_that_interleave_keep_their_own_numbers():
    a, b = (textwrap.wrap(m, 60) for m in (newer(1, 24, 3, 0.5, 4), MESSAGE))
    log = "".join(f"[rank0]: {x}\n[rank1]: {y}\n" for x, y in zip(a, b, strict=False))
    assert explain(log).facts == explain(MESSAGE).facts


@given(st.integers(44, len(MESSAGE)))
def test_cut_short_it_is_right_or_says_what_is_missing(length):
    whole, found = explain(MESSAGE), explain(MESSAGE[:length])
    assert found.facts.items() <= whole.facts.items()
    assert found.cause == whole.cause or (found.cause is None and found.missing[0] in found.summary)


WORDS = st.sampled_from(
    [*MESSAGE.split(), "0", "0 bytes", "9" * 30, "1e9", ",", "\x1b[", "allowed;"]
)


@given(st.lists(WORDS | st.text(max_size=4), min_size=1).map(" ".join) | st.binary())
def test_fuzz(junk):
    data = (
        junk if isinstance(junk, bytes) else f"CUDA out of memory. {junk}".encode(errors="replace")
    )
    try:
        found = explain(log_text.read(io.BytesIO(data)))
    except GpumemError as error:
        assert "no text" in str(error) or "not text" in str(error)
    else:
        assert found.summary and all(n >= 0 for n in found.facts.values())


@pytest.mark.parametrize("filler", ["step 1 loss 0.25 lr 3e-4\n", "9"])
def test_a_long_log_is_not_copied_again(filler):
    half = filler * (2_000_000 // len(filler))
    log = f"{half}{half}\n{MESSAGE}\n{half}{half}"
    tracemalloc.start()
    found = explain(log)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert found.facts == explain(MESSAGE).facts and peak < 6_000_000


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with open(tmp_path / "log", "wb+") as stream:
        stream.truncate(2**40)
        stream.read = None
        with pytest.raises(GpumemError, match="over 512 MiB"):
            log_text.read(stream)


def test_from_a_file_and_from_standard_input(machine):
    (machine.folder / "log").write_text(MESSAGE, encoding="utf-16")
    from_file = json.loads(machine.gpumem("explain", "log", "--json").stdout)
    assert from_file["cause"] == "fragmentation"
    assert json.loads(machine.gpumem("explain", "--json", input=MESSAGE).stdout) == from_file
