"""Pasted errors. The messages follow PyTorch's and others' wordings, with numbers of our own."""

import io
import json
import textwrap
import tracemalloc
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import snapshots
from support.machine import GIB

from jupyter_gpumem import GpumemError, explain
from jupyter_gpumem.error_text import log_text
from jupyter_gpumem.error_text.families import FAMILIES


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
    assert found.cause == "outside_pytorch" and "2.89 GiB is held outside" in found.summary


def test_a_limit_other_processes_and_unknown_sizes():
    assert explain(newer(2, 24, 7, 15, 7.5, "8.00 GiB allowed; ")).cause == "limit"
    assert explain(newer(2, 24, 0, 23, 0, "0 bytes allowed; ")).cause == "limit"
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


SUMMARY = """
|                  PyTorch CUDA memory summary, device ID 0                 |
|            CUDA OOMs: 2            |        cudaMalloc retries: 3         |
| Allocated memory      |   6144 MiB |   7000 MiB |  90000 MiB |  83856 MiB |
|       from large pool |   6000 MiB |   6900 MiB |  80000 MiB |  74000 MiB |
| GPU reserved memory   |  10240 MiB |  10240 MiB |  12000 MiB |   1760 MiB |
| Non-releasable memory |   3072 MiB |   3100 MiB |  50000 MiB |  46928 MiB |
"""
SMI = """
| NVIDIA-SMI 570.86.10              Driver Version: 570.86.10      CUDA Version: 12.8     |
|   0  NVIDIA A10                     Off |   00000000:01:00.0 Off |                    0 |
|  0%   31C    P8              9W /  150W |       4MiB /  23028MiB |      0%      Default |
|   1  NVIDIA A10                     Off |   00000000:02:00.0 Off |                    0 |
|  0%   55C    P0             61W /  150W |   20480MiB /  23028MiB |      0%      Default |
| Processes:                                                                              |
|  GPU   GI   CI              PID   Type   Process name                        GPU Memory |
|    0   N/A  N/A             990      G   /usr/lib/xorg/Xorg                        4MiB |
|    1   N/A  N/A           41002      C   /opt/env/bin/python3.11               12288MiB |
|    1   N/A  N/A           41777      C   python                                 2048MiB |
"""
OTHERS = {
    "parked_tensor": "RuntimeError: This tensor is parked: its data is off the GPU until `%gpumem resume` brings it back.",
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
    "vllm_oom": "ValueError: No available memory for the cache blocks. Try increasing it.",
    "llama_cpp_oom": "llama_model_load: error loading model: unable to allocate CUDA0 buffer",
    "onnx_oom": "[ONNXRuntimeError] : 6 : bfc_arena.cc:376 Failed to allocate memory for requested buffer of size 4096",
    "rapids_oom": "MemoryError: std::bad_alloc: out_of_memory: RMM failure at: pool.hpp:1: Maximum pool size exceeded",
    "device_map_oom": "ValueError: You are trying to offload the whole model to the disk.",
    "kernel_resources": "OutOfResources: out of resource: shared memory, Required: 204800, Hardware limit: 102400.",
    "gpu_oom": "vk::Device::allocateMemory: ErrorOutOfDeviceMemory",
    "memory_summary": SUMMARY,
    "nvidia_smi": "| N/A   40C    P0    28W /  70W |  9000MiB / 15360MiB |      0%      Default |",
    "host_oom": "DefaultCPUAllocator: can't allocate memory: you tried to allocate 640 bytes.",
}


@pytest.mark.parametrize("family", sorted({each.name for each in FAMILIES} - {"cuda_oom"}))
def test_every_other_family(family):
    found = explain(OTHERS[family])
    assert found.family == family and found.advice
    if "|" not in OTHERS[family]:
        assert explain(textwrap.fill(OTHERS[family], 17)).family == family


def test_the_wording_of_every_cause_and_family():
    texts = [
        newer(30, 24, 1, 22, 1.5),
        newer(1, 24, 22.5, 0.25, 23),
        "model.to(device)\n" + newer(1, 24, 22.5, 0.25, 23),
        MESSAGE,
        newer(1, 24, 3, 0.5, 4, "Process 41 has 18.00 GiB memory in use. "),
        newer(2, 24, 7, 15, 7.5, "8.00 GiB allowed; "),
        newer(0.5, 24, 3, 19, 4),
        MESSAGE[:80],
        SMI,
        *OTHERS.values(),
    ]
    reports = ["\n  ".join([found.summary, *found.advice]) for found in map(explain, texts)]
    snapshots.check("pasted_errors", "\n\n".join(reports))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (SUMMARY, ["6.00 GiB of the 10.0 GiB", "3.00 GiB is fragmented", "2 out-of-memory errors", "give back 1.00 GiB"]),
        (SMI, ["GPU 1", "pid 41002 (12.0 GiB) and pid 41777 (2.00 GiB)", "6.00 GiB belongs to no listed"]),
        (SMI.replace("20480", " 1000") + SMI, ["GPU 1, the fullest, has 20.0 GiB"]),
        ("Free memory on device cuda:0 (6.0/24.0 GiB) on startup is less than desired GPU memory utilization (0.85, 20.4 GiB).",
         ["18.0 GiB of its 24.0 GiB", "under 0.25"]),
        ("(3.5 GiB KV cache is needed, which is larger than the available KV cache memory (1.0 GiB). Based on "
         "the available memory, the estimated maximum model length is 9360. Try", ["`max_model_len` to 9360"]),
        ("ggml_backend_cuda_buffer_type_alloc_buffer: allocating 2048.00 MiB on device 1: cudaMalloc failed: "
         "out of memory\nggml_gallocr_reserve_n: failed to allocate CUDA1 buffer", ["GPU 1", "2.00 GiB", "n_ubatch"]),
        ("ggml_backend_cuda_buffer_type_alloc_buffer: allocating 9216.00 MiB on device 0: cudaMalloc failed: "
         "out of memory\nllama_model_load: error", ["for the weights", "n_gpu_layers"]),
        (SMI.replace("12288MiB", "N/A").replace(" 2048MiB", "N/A"), ["without their sizes"]),
        ('File "llama_model.py"\nRuntimeError: CUDA error: out of memory', ["The CUDA driver is out"]),
        ("NCCL WARN Cuda failure 2 'out of memory'", ["NCCL", "headroom"]),
        (OTHERS["kernel_resources"], ["200 KiB", "freeing memory will not help", "num_stages"]),
    ],
)  # fmt: skip
def test_what_other_programs_print_is_read(text, words):
    found = explain(text)
    said = " ".join([found.summary, *found.advice])
    assert [word for word in words if word not in said] == [], said
    assert found.other_families == ()


@pytest.mark.parametrize(
    "text",
    [
        "[TRT] [E] 1: [defaultAllocator.cpp::allocate::20] Error Code 1: Cuda Runtime (out of memory)",
        "paddle: Out of memory error on GPU 0. Cannot allocate 1.2GB memory on GPU 0",
        "XGBoostError: Memory allocation error on worker 0: CUDA malloc failure",
        "RuntimeError: HIP error: out of memory",
        "Blender: System is out of GPU memory",
        "clEnqueueNDRangeKernel failed: CL_MEM_OBJECT_ALLOCATION_FAILURE (OpenCL)",
        "OOM on GPU 0",
        "The GPU memory is full",
        "Error: not enough VRAM to load this model",
        "torch.cuda.OutOfMemoryError",
    ],
)
def test_any_plain_report_of_a_full_gpu_gets_an_answer(text):
    assert explain(text).family == "gpu_oom"


@pytest.mark.parametrize(
    ("make", "setting", "tool"),
    [("HIP", "PYTORCH_HIP_ALLOC_CONF", "rocm-smi"), ("XPU", "PYTORCH_ALLOC_CONF", "xpu-smi")],
)
def test_other_makes_get_their_own_settings(make, setting, tool):
    messages = [MESSAGE, newer(1, 24, 3, 0.5, 4), newer(2, 24, 7, 15, 7.5, "8.00 GiB allowed; ")]
    advice = " ".join(
        line for each in messages for line in explain(each.replace("CUDA", make)).advice
    )
    assert setting in advice and tool in advice and "CUDA" not in advice
    assert ("torch.xpu.set_per" in advice) == (make == "XPU")


@pytest.mark.parametrize(
    ("numbers", "cause", "also"),
    [
        ((0.5, 12, 10, 0.25, 11), "fragmentation", ("tensors",)),
        ((1.5, 12, 10, 0.25, 11), "tensors", ("fragmentation",)),
        ((1, 24, 10, 0.5, 13), "outside_pytorch", ("fragmentation", "tensors")),
        ((1, 24, 10, 0.5, 19), "fragmentation", ("outside_pytorch", "tensors")),
        ((12, 24, 16, 2, 18), "tensors", ("outside_pytorch", "fragmentation")),
    ],
)
def test_the_cause_is_what_would_leave_most_room(numbers, cause, also):
    found = explain(older(*numbers))
    assert (found.cause, found.also) == (cause, also)


@given(st.integers(1, 2000), st.integers(0, 4000), st.integers(0, 4000), st.integers(1, 600))
def test_no_cause_drops_out_of_sight_at_a_threshold(asked, unused, outside, more):
    """If more goes to the cache, fragmentation stays the cause; and what would suffice is named."""

    def judged(unused):
        reserved = 12_000 - 300 - outside
        found = explain(
            older(*(n / 1024 for n in (asked + 30, 12_000, reserved - unused, 0, reserved)))
        )
        return found.cause, found.also

    cause, also = judged(unused)
    assert cause != "fragmentation" or judged(unused + more)[0] == "fragmentation"
    assert unused < max(260, asked + 50) or "fragmentation" in (cause, *also)


@pytest.mark.parametrize(
    "text",
    [
        "RuntimeError: mat1 and mat2 shapes cannot be multiplied (2x3 and 4x5)",
        "Input type (torch.cuda.HalfTensor) and weight type (torch.cuda.FloatTensor) should be",
        "KeyError: 'cuda'",
        "try:\n  f()\nexcept MemoryError:\n  pass\nNameError: name 'f' is not defined",
        "ValueError: invalid device id for the door sensor",
        "try:\n  f()\nexcept torch.cuda.OutOfMemoryError as error:\n  pass\nNameError: name 'f'",
        "Using cuda device\njava.lang.OutOfMemoryError: Java heap space",
        "try:\n  f()\nexcept torch.cuda.OutOfMemoryError:\n  pass\nNameError: name 'f'",
        "ggml_cuda_init: found 1 CUDA devices\nfailed to allocate CPU buffer",
        "ValueError: no gpu memory info available",
        "RuntimeError: cannot allocate 3 workers to 2 GPUs",
        "srun: error: gpu-node03: task 0: Out Of Memory",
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


@pytest.mark.parametrize(
    "filler", ["step 1 " + "loss=0.25;" * 20 + "\n", "9"], ids=["lines", "digits"]
)
@pytest.mark.long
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


def test_text_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(log_text, "_LARGEST", len(MESSAGE) - 1)
    with pytest.raises(GpumemError, match="Pass only its end"):
        explain(MESSAGE)


def test_a_run_of_combining_marks_is_never_normalised_whole(monkeypatch):
    """That sorts them, in quadratic time."""
    lengths, normalize = set(), unicodedata.normalize
    monkeypatch.setattr(
        unicodedata, "normalize", lambda f, s: lengths.add(len(s)) or normalize(f, s)
    )
    assert explain("a" + "\u0301\u0316" * 5000 + MESSAGE).cause == "fragmentation"
    assert lengths == {1}


def test_from_a_file_and_from_standard_input(machine):
    (machine.folder / "log").write_text(MESSAGE, encoding="utf-16")
    from_file = json.loads(machine.gpumem("explain", "log", "--json").stdout)
    assert from_file["cause"] == "fragmentation"
    assert json.loads(machine.gpumem("explain", "--json", input=MESSAGE).stdout) == from_file


@pytest.mark.parametrize(
    "text",
    [
        'File "/gpu/read.py"\nParserError: Error tokenizing data. C error: out of memory',
        "sqlite3.OperationalError: out of memory",
    ],
)
def test_a_librarys_error_that_names_no_gpu_is_about_ram(text):
    assert explain(text).family == "host_oom"
