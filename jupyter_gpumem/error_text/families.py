"""The kinds of error that we know, each with its wordings, its meaning and its remedies."""

from .engines import ENGINES
from .family import family
from .general import GENERAL, GENERAL_RAM
from .reports import REPORTS

_WHO = "See who fills the card with $processes."
_DOCTOR = "$doctor checks the build, the driver and the visible cards."
_SMALLER = "Use a smaller batch or model."

_INVALID_DEVICE = (
    "The code asks for a card that this process does not see.",
    "Visible cards are numbered from 0: with `$visible=3`, that card is `cuda:0`.",
    "Under torchrun, `--nproc_per_node` must not exceed the number of visible cards.",
)
_HOST_OOM = (
    "The host's RAM has run out. This is not GPU memory.",
    "Load the data in parts or memory-map it, and use fewer DataLoader workers.",
    "Check the shape that was asked for; on Windows, check the size of the page file.",
)

# Any report of a full GPU outranks these.
AFTER_THE_GENERAL = (
    family("host_oom", r"std::bad_alloc|(?<!outof)(?<!except)memoryerror(?::|$)", *_HOST_OOM),
    GENERAL_RAM,
    *REPORTS,
)

# Where a log has several, the earliest here is taken for the cause of the others.
FAMILIES = (
    family("hip_oom", "hip out of memory", "The AMD GPU is out of memory."),
    family("xpu_oom", "xpu out of memory", "The Intel GPU is out of memory."),
    family(
        "mps_oom",
        "mps backend out of memory",
        "The Apple GPU has reached PyTorch's limit on the RAM that it shares with the system.",
        f"Close other applications, and call `torch.mps.empty_cache()`. {_SMALLER}",
        "`PYTORCH_MPS_HIGH_WATERMARK_RATIO=0.0` lifts the limit, but can freeze the machine.",
    ),
    family(
        "cuda_oom",
        r"cuda out of memory|outofmemoryerror:allocation on device"
        r"|allocation on device \d{1,3} would exceed"
        r"|(?<!you)tried to allocate (?=more than|[\d.,]{1,24}(?:[kmgt]ib|bytes\.?\(?gpu))"
        r"|gpu \d{1,3} has a total capaci?ty of|gpu \d{1,3}; [\d.,]{1,12} [kmgt]ib total capacity",
        "The GPU is out of memory.",
    ),
    family(
        "parked_tensor",
        "this tensor is parked: its data is off the gpu",
        "That tensor is parked. Its values are safe, off the card.",
        "Run $resume, and then the cell again.",
        "The code has run up to this error, so check any file that it was writing and any gradient "
        "that it was adding to.",
    ),
    family(
        "sticky_error",
        "device-side assert triggered|illegal memory access|unspecified launch failure"
        "|error: misaligned address|illegal instruction was encountered|uncorrectable ecc error"
        "|launch timed out and was terminated",
        "A GPU kernel has failed, and every $runtime call in this process will fail from now on.",
        "Only a new process mends that. $keep saves the variables that are on the host or parked, "
        "and ends this one; $restore brings them back.",
        "The usual cause is an index out of range, such as a label that is not below the number "
        "of classes, or a token beyond the embedding.",
        "To find the line, run it on the CPU, or set `$blocking` before $runtime starts.",
    ),
    family(
        "cupy_oom",
        r"cupy[\w.]{0,20}outofmemoryerror|out of memory allocating [\d,]{1,24} bytes \(allocated so"
        r"|out of memory to allocate \d{1,20} bytes \(total",
        "CuPy is out of GPU memory.",
        "CuPy and PyTorch each keep a cache that the other cannot use. Call "
        "`cupy.get_default_memory_pool().free_all_blocks()` and `torch.cuda.empty_cache()`.",
        "If the message names a limit, raise `CUPY_GPU_MEMORY_LIMIT`.",
    ),
    family(
        "tf_oom",
        r"oom when allocating tensor|allocator \(gpu_\d{1,3}_bfc\) ran out of memory",
        "TensorFlow is out of GPU memory.",
        "TensorFlow takes nearly the whole card and never gives it back. To share the card, set "
        "`TF_FORCE_GPU_ALLOW_GROWTH=true` and restart.",
        f"{_SMALLER} {_WHO}",
    ),
    family(
        "jax_oom",
        "resource_? exhausted: (?:out of memory|failed to allocate)"
        "|out of memory while trying to allocate",
        "JAX is out of GPU memory.",
        "JAX takes 75% of the card at its start. Raise `XLA_PYTHON_CLIENT_MEM_FRACTION`, or set "
        "`XLA_PYTHON_CLIENT_PREALLOCATE=false` to share the card, and restart.",
        _SMALLER,
    ),
    *ENGINES,
    family(
        "driver_oom",
        r"cuda (?:driver )?error: out of memory|cuda runtime error \(2\) ?: out of memory"
        "|cudaerrormemoryallocation|cuda_error_out_of_memory|cuda failure 2? 'out of memory'",
        "The driver found no memory outside PyTorch's allocator, most often for a new context on a "
        "card that others have filled. A smaller batch does not help with that.",
        _WHO,
        "Choose a freer card with $pick. GPU 0 gets a context by default, even if you "
        "work on another.",
        "With `pin_memory=True`, it can also mean that the host's pinned RAM has run out.",
    ),
    family(
        "cublas_init",
        "cublas_status_(?:not_initialized|alloc_failed)|cusolver_status_alloc_failed"
        "|when calling cu(?:solverdn|sparse)create|cublas runtime error : library not init",
        "cuBLAS could not start. That usually hides a full card: it needs memory of its own.",
        f"Run $clean to leave it some room. {_WHO}",
        "If the card has room, an earlier kernel has failed: run the code on the CPU to see how.",
    ),
    family(
        "cudnn_init",
        "unable to find a valid cudnn algorithm|unable to find an engine to execute"
        "|cudnn_status_(?:not_initialized|alloc_failed|internal_error)",
        "cuDNN could not start, or found no algorithm. That usually hides a full card.",
        f"Run $clean, or use a smaller batch, to leave room for its workspace. {_WHO}",
        "If the card has room, look for a second cuDNN on `LD_LIBRARY_PATH`.",
    ),
    family(
        "nvml_assert",
        r"nvml_success == .{0,80}?internal assert failed",
        "PyTorch's own NVML call failed. It makes that call to word an out-of-memory error, so the "
        "card, or its MIG slice, is probably full.",
        _SMALLER,
        "If `nvidia-smi` fails too, the driver was updated while running: reboot.",
    ),
    family(
        "deserialize_device",
        "attempting to deserialize object on (?:a )?cuda device",
        "The checkpoint was saved on a card that this process does not have.",
        'Load it with `torch.load(path, map_location="cpu")`, and then move the model.',
    ),
    family(
        "invalid_device",
        "invalid device ordinal|assertionerror: invalid device id|^invalid device id$"
        "|cudaerrorinvaliddevice(?!f|p)"
        "|device >= 0 && device < num_gpus|duplicate gpu detected",
        *_INVALID_DEVICE,
    ),
    family("invalid_device", "invalid device id", *_INVALID_DEVICE, near="cuda|gpu|torch|nvml"),
    family(
        "dataparallel_device",
        "module must have its parameters and buffers on device",
        "DataParallel needs the model on the first of its `device_ids`.",
        "Move it there, with `model.to(device_ids[0])`, or put the model's card first.",
    ),
    family(
        "dataparallel_attribute",
        r"""dataparallel' object has no attribute"""
        r"""|(?:unexpected|missing) key(?:\(s\) in state_dict:)? \\?["']module\.""",
        "DataParallel keeps the real model under `.module`, in attributes and in checkpoint keys.",
        "Use `model.module.name`, and save and load `model.module.state_dict()`.",
        'For a checkpoint that has the prefix: `{k.removeprefix("module."): v for k, v in '
        "state.items()}`.",
    ),
    family(
        "device_mismatch",
        "expected all tensors to be on the same device|arguments are located on different gpus"
        r"|input type \(torch\.cuda\.\w{1,16}\) and weight type \(torch\.(?!cuda)"
        r"|input type \(torch\.(?!cuda)\w{1,16}\) and weight type \(torch\.cuda"
        r"|input type \(cuda\w{1,16}\) and weight type \(cpu"
        r"|input type \(cpu\w{1,16}\) and weight type \(cuda"
        r"|expected object of (?:backend|device type) (?:cuda|cpu) but got"
        r"|indices should be either on cpu or on the same device"
        r"|can't convert cuda(?::\d{1,3} device type)? tensor to numpy"
        r"|to have the same device as tensor for argument"
        r"|expected device (?:cuda|cpu).{0,24}but got device"
        r"|but got \w{1,24} is on (?:cuda|cpu)"
        r"|tensors (?:of the same index )?(?:must|should) be on the same (?:gpu|device)"
        r"|tensors are not at the same device|is on cpu, but expected (?:it|them) to be on gpu",
        "One operation got tensors on different devices.",
        "Move each with `x = x.to(device)`: for a tensor, unlike a model, `.to` returns a copy.",
        "Layers and tensors in a plain list or attribute do not follow `model.to`: use "
        "`nn.ModuleList` and `register_buffer`. For NumPy, call `.cpu()` first.",
    ),
    family(
        "nonscalar_loss",
        "grad can be implicitly created only for scalar outputs",
        "The loss has more than one element. DataParallel returns one loss for each card.",
        "Call `loss.mean().backward()`.",
    ),
    family(
        "fork_reinit",
        "cannot re-initialize cuda in forked subprocess|cuda error: initialization error",
        "A forked process cannot use CUDA once its parent has.",
        "Keep datasets and `collate_fn` on the CPU, and move each batch in the training loop.",
        'Or start workers with "spawn", from a module: they cannot import a notebook\'s functions.',
    ),
    family(
        "driver_version",
        "driver on your system is too old|no kernel image is available"
        "|driver version is insufficient|driver/library version mismatch"
        "|is not compatible with the current pytorch install|forward compatibility was attempted"
        "|unsupported display driver / cuda driver comb|compiled with an unsupported toolchain",
        "This build of PyTorch, the driver and the card do not match.",
        "Install the PyTorch build for your card and the CUDA version that `nvidia-smi` shows, or "
        "update the driver and reboot.",
        _DOCTOR,
    ),
    family(
        "cpu_build",
        "torch not compiled with cuda enabled|pytorch is not linked with support for cuda",
        "This is a CPU build of PyTorch.",
        "Install a CUDA build into the kernel's own environment, and restart the kernel.",
    ),
    family(
        "device_busy",
        r"cuda-capable device(?:s|\(s\)) (?:is/)?are busy or unavailable",
        "The card refuses a new context: it is in exclusive mode and taken, or it is full.",
        _WHO,
        "Choose another card with $pick.",
    ),
    family(
        "no_device",
        "no cuda gpus are available|no cuda-capable device is detected|found no nvidia driver"
        "|cuda_error_no_device|no hip gpus are available",
        "$runtime sees no card.",
        "Check `$visible`, and that the container or job was given a GPU.",
        _DOCTOR,
    ),
    family(
        "shm_full",
        r"insufficient shared memory|out of shared memory|unable to write to file </torch_"
        r"|is killed by signal: bus error|unable to allocate shared memory",
        "DataLoader workers have filled the shared memory in /dev/shm. This is not GPU memory.",
        "Give the container more (`--shm-size=8g`), or use fewer workers, or none.",
    ),
    family(
        "host_oom",
        r"defaultcpuallocator: (?:not enough|can't allocate) memory"
        r"|out of memory: kill(?:ed)? process"
        r"|unable to allocate [\d.]{1,12} [kmgtpe]ib for an array|is killed by signal: killed"
        r"|paging file is too small|(?:\[?errno 12\]?|oserror:) cannot allocate memory"
        r"|oom[-_]kill event",
        *_HOST_OOM,
    ),
    GENERAL,
    *AFTER_THE_GENERAL,
)
