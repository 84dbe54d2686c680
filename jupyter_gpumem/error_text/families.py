"""The table of the errors that we know: how each is worded, what it means, and what to do.

The patterns search squeezed text (see `log_text`). In the sentences, `messages.fill_in` replaces
each `$name` with one of our commands, or with a setting for the make of GPU.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from . import details
from .details import MAKE_ROOM_FOR_ANOTHER_LIBRARY, Details
from .log_text import any_of


class Family(NamedTuple):
    """One kind of error. Several entries may share a name."""

    name: str
    pattern: re.Pattern[str]
    meaning: str
    advice: tuple[str, ...] = ()
    # Where the pattern's words could mean other things, this must match close to them.
    near: re.Pattern[str] | None = None
    read_details: Callable[[str, str], Details | None] | None = None


_SEE_PROCESSES = "Run $processes to see who is using the GPU."
_SEE_DOCTOR = "Run $doctor to check the PyTorch build, the driver and the visible GPUs."
_USE_LESS = "Use a smaller batch or a smaller model."

_INVALID_DEVICE = Family(
    "invalid_device",
    any_of(
        "invalid device ordinal",
        "assertionerror: invalid device id",
        "^invalid device id$",
        "cudaerrorinvaliddevice(?!f|p)",  # This excludes InvalidDeviceFunction and ...Pointer.
        "device >= 0 && device < num_gpus",
        "duplicate gpu detected",
    ),
    "The code asks for a GPU that this process cannot see.",
    (
        "The visible GPUs are numbered from 0. With `$visible=3`, that GPU is `cuda:0`.",
        "Under torchrun, `--nproc_per_node` must not exceed the number of visible GPUs.",
    ),
)

_HOST_OOM = Family(
    "host_oom",
    any_of(
        "defaultcpuallocator: (?:not enough|can't allocate) memory",
        "out of memory: kill(?:ed)? process",
        r"unable to allocate [\d.]{1,12} [kmgtpe]ib for an array",
        "is killed by signal: killed",
        "out of cpu ram: spilling",
        "paging file is too small",
        r"(?:\[?errno 12\]?|oserror:) cannot allocate memory",
        "oom[-_]kill event",
    ),
    "The machine is out of CPU RAM. This is not about GPU memory.",
    (
        "Load the data in parts or memory-map it, and use fewer DataLoader workers.",
        "Check that the shape of the array is what you meant.",
        "On Windows, check the size of the page file.",
    ),
)

_FRAMEWORK_ERRORS = (
    Family("hip_oom", any_of("hip out of memory"), "The AMD GPU is out of memory."),
    Family("xpu_oom", any_of("xpu out of memory"), "The Intel GPU is out of memory."),
    Family(
        "mps_oom",
        any_of("mps backend out of memory"),
        "The Apple GPU has reached PyTorch's limit on the RAM that it shares with the system.",
        (
            f"Close other applications, and call `torch.mps.empty_cache()`. {_USE_LESS}",
            "`PYTORCH_MPS_HIGH_WATERMARK_RATIO=0.0` lifts the limit, but can freeze the machine.",
        ),
    ),
    Family(
        "cuda_oom",
        any_of(
            "cuda out of memory",
            # These two are from the cudaMallocAsync backend.
            "outofmemoryerror: allocation on device",
            r"allocation on device \d{1,3} would exceed",
            # The rest find a message whose start was not pasted. "You tried" is about CPU RAM.
            r"(?<!you) tried to allocate (?=more than|[\d.,]{1,24} (?:[kmgt]ib|bytes\.? \(?gpu))",
            r"gpu \d{1,3} has a total capaci?ty of",
            r"gpu \d{1,3}; [\d.,]{1,12} [kmgt]ib total capacity",
        ),
        "The GPU is out of memory.",
    ),
    Family(
        "parked_tensor",
        any_of("this tensor is parked: its data is off the gpu"),
        "That tensor is parked. Its values are safe, but they are not on the GPU.",
        (
            "Run $resume, and then run the cell again.",
            "The code ran as far as this error. Check any file that it was writing, and any "
            "gradient that it was accumulating.",
        ),
    ),
    Family(
        "sticky_error",
        any_of(
            "device-side assert triggered",
            "illegal memory access",
            "unspecified launch failure",
            "error: misaligned address",
            "illegal instruction was encountered",
            "uncorrectable ecc error",
            "launch timed out and was terminated",
        ),
        "A GPU operation has crashed. Every later $runtime call in this process will fail too.",
        (
            "You need a new process. $keep saves the variables that are in CPU RAM or parked, and "
            "ends this process. $restore then brings them back.",
            "The usual cause is an index out of range, such as a label that is too large for the "
            "number of classes, or a token id that is too large for the embedding.",
            "To find the line, run the code on the CPU, or set `$blocking` before $runtime starts.",
        ),
    ),
    Family(
        "cupy_oom",
        any_of(
            r"cupy[\w.]{0,20}outofmemoryerror",
            r"out of memory allocating [\d,]{1,24} bytes \(allocated so",
            r"out of memory to allocate \d{1,20} bytes \(total",
        ),
        "CuPy is out of GPU memory.",
        (
            "CuPy and PyTorch each keep a cache that the other cannot use. Call "
            "`cupy.get_default_memory_pool().free_all_blocks()` and `torch.cuda.empty_cache()`.",
            "If the message mentions a limit, raise `CUPY_GPU_MEMORY_LIMIT`.",
        ),
    ),
    Family(
        "tf_oom",
        any_of("oom when allocating tensor", r"allocator \(gpu_\d{1,3}_bfc\) ran out of memory"),
        "TensorFlow is out of GPU memory.",
        (
            "TensorFlow takes nearly all of the GPU's memory and never gives it back. To share the "
            "GPU, set `TF_FORCE_GPU_ALLOW_GROWTH=true` and restart.",
            f"{_USE_LESS} {_SEE_PROCESSES}",
        ),
    ),
    Family(
        "jax_oom",
        any_of(
            "resource_? exhausted: (?:out of memory|failed to allocate)",
            "out of memory while trying to allocate",
        ),
        "JAX is out of GPU memory.",
        (
            "JAX takes 75% of the GPU's memory when it starts. To give it more, raise "
            "`XLA_PYTHON_CLIENT_MEM_FRACTION`. To share the GPU, set "
            "`XLA_PYTHON_CLIENT_PREALLOCATE=false`. Either needs a restart.",
            _USE_LESS,
        ),
    ),
)

# The messages of these programs also contain the words of the driver's and CPU RAM's errors.
ENGINE_ERRORS = (
    Family(
        "vllm_oom",
        any_of("free memory on device .{0,60}? on startup is less than desired"),
        "vLLM cannot start, because the GPU has less free memory than it asks for.",
        ("End what else is on the GPU (see $processes), or lower `gpu_memory_utilization`.",),
        read_details=details.vllm_startup,
    ),
    Family(
        "vllm_oom",
        any_of(
            "tokens that can be stored in kv cache",
            "larger than the available kv cache memory",
            "no available memory for the cache blocks",
        ),
        "After loading the weights, vLLM has too little GPU memory left for its KV cache.",
        ("Raise `gpu_memory_utilization`, lower `max_model_len`, or use a quantised model.",),
        read_details=details.vllm_kv_cache,
    ),
    Family(
        "llama_cpp_oom",
        any_of(
            "cudamalloc failed: out of memory",
            r"unable to allocate cuda\d{1,3} buffer",
            "(?<!error:) cuda error: out of memory",  # After "RuntimeError:", it is PyTorch's.
        ),
        "llama.cpp is out of GPU memory.",
        ("Lower `n_gpu_layers` or `n_ctx`.", MAKE_ROOM_FOR_ANOTHER_LIBRARY),
        near=any_of("ggml", "llama_(?:model_load|kv_cache|init_from|new_context)"),
        read_details=details.llama_cpp,
    ),
    Family(
        "onnx_oom",
        any_of(
            "failed to allocate memory for requested buffer",
            "is smaller than requested bytes of",
            "cuda failure 2: out of memory",
        ),
        "ONNX Runtime is out of memory. If it uses its CUDA provider, that is GPU memory.",
        (
            "Use a smaller batch.",
            "Its arena doubles each time that it grows. To stop that, set the provider's "
            '`arena_extend_strategy` to `"kSameAsRequested"`. `gpu_mem_limit` caps the arena.',
            MAKE_ROOM_FOR_ANOTHER_LIBRARY,
        ),
        near=any_of("onnxruntime", "bfc_?arena"),
        read_details=details.onnx,
    ),
    Family(
        "rapids_oom",
        any_of("cudaerrormemoryallocation", "out_of_memory", "maximum pool size exceeded"),
        "RAPIDS is out of GPU memory.",
        (
            MAKE_ROOM_FOR_ANOTHER_LIBRARY,
            "Read the data in chunks, as `dask_cudf` does, or let cuDF spill to CPU RAM: "
            '`cudf.set_option("spill", True)`.',
        ),
        near=any_of("rmm[/:]", "rmm failure", "cudf", "cuml"),
    ),
    Family(
        "driver_oom",
        any_of("nccl warn cuda failure 2? 'out of memory'", "nccl warn failed to cuda calloc"),
        "The GPU was full when NCCL allocated its buffers. NCCL cannot use PyTorch's cache.",
        (
            "Leave some headroom, or call `torch.cuda.empty_cache()` before the first collective.",
            "Call `torch.cuda.set_device(rank)` first, or every rank will take memory on GPU 0.",
            _SEE_PROCESSES,
        ),
    ),
    Family(
        "device_map_oom",
        any_of(
            "some modules are dispatched on the cpu or the disk",
            "trying to offload the whole model to the disk",
        ),
        "Out of GPU memory while loading: `device_map` found too little free memory for the model.",
        (
            "Free what is on the GPU, which is often an earlier copy of the model. $why shows this "
            "notebook's memory, and $processes shows everyone else's.",
            "Or use a smaller model.",
        ),
    ),
    Family(
        "kernel_resources",
        any_of("out of resource: (?:shared memory|registers|threads|tensor memory)"),
        "A Triton kernel needs more on-chip resources than this GPU has. "
        "Freeing memory will not help.",
        (
            "Reduce the head dimension, the block size or `num_stages`, or use the library's "
            "implementation without Triton.",
        ),
        read_details=details.triton,
    ),
    Family(
        "gpu_oom",
        any_of("no executable batch size found, reached zero"),
        "Even a batch of one runs out of GPU memory.",
        (
            "Run $why to see what else is on the GPU.",
            "Then try shorter inputs, `gradient_checkpointing=True`, or adapters (`peft`).",
        ),
    ),
)

_SIGNS_OF_A_FULL_GPU = (
    Family(
        "driver_oom",
        any_of(
            "cuda (?:driver)? error: out of memory",
            r"cuda runtime error \(2\)?: out of memory",
            "cudaerrormemoryallocation",
            "cuda_error_out_of_memory",
            "cuda failure 2? 'out of memory'",
        ),
        "The CUDA driver is out of GPU memory. Most often, other processes had filled the GPU "
        "before CUDA could start on it, and then a smaller batch will not help.",
        (
            _SEE_PROCESSES,
            "Choose a GPU with more free memory, with $pick. "
            "By default CUDA also starts on GPU 0, even if you work on another GPU.",
            "With `pin_memory=True`, this error can also mean that pinned CPU RAM has run out.",
        ),
    ),
    Family(
        "cublas_init",
        any_of(
            "cublas_status_(?:not_initialized|alloc_failed)",
            "cusolver_status_alloc_failed",
            "when calling cu(?:solverdn|sparse)create",
            "cublas runtime error : library not init",
        ),
        "cuBLAS could not start. It needs memory of its own, so the GPU is probably full.",
        (
            f"Run $clean to make room for it. {_SEE_PROCESSES}",
            "If the GPU has room, an earlier operation has crashed. "
            "Run the code on the CPU to see the real error.",
        ),
    ),
    Family(
        "cudnn_init",
        any_of(
            "unable to find a valid cudnn algorithm",
            "unable to find an engine to execute",
            "cudnn_status_(?:not_initialized|alloc_failed|internal_error)",
        ),
        "cuDNN could not start, or found no algorithm. The GPU is probably full.",
        (
            f"Run $clean, or use a smaller batch, to make room for its workspace. {_SEE_PROCESSES}",
            "If the GPU has room, look for a second copy of cuDNN on `LD_LIBRARY_PATH`.",
        ),
    ),
    Family(
        "nvml_assert",
        any_of("nvml_success == .{0,80}? internal assert failed"),
        "The GPU, or its MIG slice, is probably full. PyTorch calls NVML to write an out-of-memory "
        "message, and that call has failed.",
        (
            _USE_LESS,
            "If `nvidia-smi` fails too, the driver was updated while it was in use. Reboot.",
        ),
    ),
)

_DEVICE_MISTAKES = (
    Family(
        "deserialize_device",
        any_of("attempting to deserialize object on (?:a)? cuda device"),
        "The checkpoint was saved from a GPU that this process does not have.",
        ('Load it with `torch.load(path, map_location="cpu")`, and then move the model.',),
    ),
    _INVALID_DEVICE,
    _INVALID_DEVICE._replace(
        pattern=any_of("invalid device id"), near=any_of("cuda", "gpu", "torch", "nvml")
    ),
    Family(
        "dataparallel_device",
        any_of("module must have its parameters and buffers on device"),
        "DataParallel needs the model to be on the first of its `device_ids`.",
        ("Call `model.to(device_ids[0])`, or put the model's GPU first in `device_ids`.",),
    ),
    Family(
        "dataparallel_attribute",
        any_of(
            "dataparallel' object has no attribute",
            r"""(?:unexpected|missing) key (?:\(s\) in state_dict:)? \\?["']module\.""",
        ),
        "DataParallel keeps your model under `.module`, both in attributes and in checkpoint keys.",
        (
            "Write `model.module.name`, and save and load `model.module.state_dict()`.",
            'To load a checkpoint whose keys have that prefix, use `{k.removeprefix("module."): v '
            "for k, v in state.items()}`.",
        ),
    ),
    Family(
        "device_mismatch",
        any_of(
            "expected all tensors to be on the same device",
            "arguments are located on different gpus",
            # Two types that are both on the GPU differ only in dtype, which is another error.
            r"input type \(torch\.cuda\.\w{1,16}\) and weight type \(torch\.(?!cuda)",
            r"input type \(torch\.(?!cuda)\w{1,16}\) and weight type \(torch\.cuda",
            r"input type \(cuda\w{1,16}\) and weight type \(cpu",
            r"input type \(cpu\w{1,16}\) and weight type \(cuda",
            "expected object of (?:backend|device type) (?:cuda|cpu) but got",
            "indices should be either on cpu or on the same device",
            r"can't convert cuda(?::\d{1,3} device type)? tensor to numpy",
            "to have the same device as tensor for argument",
            "expected device (?:cuda|cpu) .{0,24} but got device",
            r"but got \w{1,24} is on (?:cuda|cpu)",
            "tensors (?:of the same index)? (?:must|should) be on the same (?:gpu|device)",
            "tensors are not at the same device",
            "is on cpu, but expected (?:it|them) to be on gpu",
        ),
        "An operation was given tensors that are on different devices.",
        (
            "Move each tensor with `x = x.to(device)`. For a tensor, `.to` returns a copy, so you "
            "must assign it.",
            "`model.to` does not move layers in a plain list, or tensors in a plain attribute. "
            "Use `nn.ModuleList` and `register_buffer`.",
            "Before you convert a tensor to NumPy, call `.cpu()`.",
        ),
    ),
    Family(
        "nonscalar_loss",
        any_of("grad can be implicitly created only for scalar outputs"),
        "The loss has more than one element. DataParallel returns one loss for each GPU.",
        ("Call `loss.mean().backward()`.",),
    ),
    Family(
        "fork_reinit",
        any_of(
            "cannot re-initialize cuda in forked subprocess", "cuda error: initialization error"
        ),
        "A forked process cannot use CUDA after its parent has used it.",
        (
            "Keep datasets and `collate_fn` on the CPU, and move each batch in the training loop.",
            'Or start the workers with "spawn". Their code must then be in a module, because they '
            "cannot import a notebook's functions.",
        ),
    ),
)

_SET_UP_ERRORS = (
    Family(
        "driver_version",
        any_of(
            "driver on your system is too old",
            "no kernel image is available",
            "driver version is insufficient",
            "driver/library version mismatch",
            "is not compatible with the current pytorch install",
            "forward compatibility was attempted",
            "unsupported display driver / cuda driver comb",
            "compiled with an unsupported toolchain",
        ),
        "This build of PyTorch does not match the driver or the GPU.",
        (
            "Install a build for your GPU and for the CUDA version that `nvidia-smi` shows. "
            "Or update the driver, and reboot.",
            _SEE_DOCTOR,
        ),
    ),
    Family(
        "cpu_build",
        any_of(
            "torch not compiled with cuda enabled", "pytorch is not linked with support for cuda"
        ),
        "This is a CPU build of PyTorch.",
        ("Install a CUDA build into the kernel's own environment, and restart the kernel.",),
    ),
    Family(
        "device_busy",
        any_of(r"cuda-capable device(?:s|\(s\)) (?:is/)?are busy or unavailable"),
        "The GPU refuses another process. It is full, or it is in exclusive mode and taken.",
        (_SEE_PROCESSES, "Choose another GPU with $pick."),
    ),
    Family(
        "no_device",
        any_of(
            "no cuda gpus are available",
            "no cuda-capable device is detected",
            "found no nvidia driver",
            "cuda_error_no_device",
            "no hip gpus are available",
        ),
        "$runtime cannot see any GPU.",
        ("Check `$visible`, and check that the container or job was given a GPU.", _SEE_DOCTOR),
    ),
    Family(
        "shm_full",
        any_of(
            "insufficient shared memory",
            "out of shared memory",
            "unable to write to file </torch_",
            "is killed by signal: bus error",
            "unable to allocate shared memory",
        ),
        "DataLoader workers have filled the shared memory in /dev/shm. This is not GPU memory.",
        ("Give the container more of it (`--shm-size=8g`), or lower `num_workers`.",),
    ),
)

# Where no other entry fits, `search.py` also assigns these two to any line about full memory.
ANY_FULL_GPU = Family(
    "gpu_oom",
    any_of(
        "(?:gpu|vram) (?:is|ran)? out of memory",
        "out_?of_?(?:device|gpu|video)_?memory",
        "hip error: out of memory",
        "cl_mem_object_allocation_failure",
    ),
    "A GPU is out of memory.",
    (
        _SEE_PROCESSES,
        "In a notebook, $why shows what holds PyTorch's memory, and $clean releases its cache.",
        "If that is not enough, use a smaller batch, smaller inputs, or a smaller model.",
    ),
)
ANY_FULL_MEMORY = Family(
    "host_oom",
    any_of("(?!)"),  # This never matches.
    "A library ran out of memory. Its message names no GPU, so it probably means CPU RAM.",
    (
        "Work on the data in parts, or raise the library's own memory limit if it has one.",
        "If the library was running on a GPU, run $processes to see who is using that.",
    ),
)

# People paste these in place of an error.
TABLES = (
    Family(
        "memory_summary",
        any_of("pytorch (?:cuda|xpu) memory summary"),
        "This is the start of a `memory_summary()`, without its figures.",
        ("Paste the whole table, or run $why in the notebook.",),
        read_details=details.memory_summary,
    ),
    Family("nvidia_smi", details.SMI_GPU_ROW, "", read_details=details.nvidia_smi),
)

# Any report of a full GPU outranks these.
WEAK_EVIDENCE = (
    _HOST_OOM._replace(
        # This excludes `OutOfMemoryError`, and the code `except MemoryError:`.
        pattern=any_of("std::bad_alloc", "(?<!out of) (?<!except) memoryerror (?::|$)")
    ),
    ANY_FULL_MEMORY,
    *TABLES,
)

# Where a log has several errors, the one that is earliest here is taken to have caused the others.
FAMILIES = (
    *_FRAMEWORK_ERRORS,
    *ENGINE_ERRORS,
    *_SIGNS_OF_A_FULL_GPU,
    *_DEVICE_MISTAKES,
    *_SET_UP_ERRORS,
    _HOST_OOM,
    ANY_FULL_GPU,
    *WEAK_EVIDENCE,
)
