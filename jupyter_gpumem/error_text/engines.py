"""The errors of other programs that run on the GPU in the same notebooks."""

import math

from ..units import GIB, size
from .facts import AMOUNT, amount_of
from .family import Details, family, squeeze

_NOT_PYTORCHS = "PyTorch's batch size and cache have no part in it."
_WHO = "See what else is on the card with $processes; $clean gives back what PyTorch has cached."

_NUMBER = r"(\d{1,6}(?:\.\d{1,6})?)"
_VLLM_FREE = squeeze(rf"\({_NUMBER}/{_NUMBER} gib\) on startup.{{0,60}}?\({_NUMBER},")
_VLLM_LENGTH = squeeze(
    r"stored in kv cache \((\d{1,9})\)|estimated maximum model length is (\d{1,9})"
)
_LLAMA_REQUEST = squeeze(rf"allocating {AMOUNT} on device (\d{{1,3}})")
_LLAMA_BUFFER = squeeze(r"(kv[_ ]?cache)|(compute|gallocr)")
_SHARED_MEMORY = squeeze(r"required: (\d{1,12}), hardware limit: (\d{1,12})")
_ONNX_REQUEST = squeeze(r"(?:buffer of size|requested bytes of|size=) (\d{1,15})")


def _vllm_startup(_: str, message: str) -> Details | None:
    found = _VLLM_FREE.search(message)
    if not found or not float(found[1]) < float(found[2]):
        return None
    free, total = float(found[1]) * GIB, float(found[2]) * GIB
    return Details(
        {"free": round(free), "total": round(total)},
        f"vLLM wants {found[3]} of the whole card, and {size(total - free)} of its {size(total)} "
        "is taken by other processes: often this notebook, or an earlier engine.",
        (
            "End them: $processes lists them, and $release ends this kernel with its engines.",
            f"Or set `gpu_memory_utilization` under {math.floor(100 * free / total) / 100}.",
        ),
    )


def _vllm_kv_cache(_: str, message: str) -> Details | None:
    if not (found := _VLLM_LENGTH.search(message)):
        return None
    length = found[1] or found[2]
    return Details(
        {},
        f"The weights leave vLLM's KV cache room for only {length} tokens.",
        (f"Set `max_model_len` to {length} or less, or raise `gpu_memory_utilization`.",),
    )


def _llama_cpp(before: str, message: str) -> Details | None:
    request = _LLAMA_REQUEST.search(before[-200:] + message[:200])
    requested = request and amount_of(request[1], request[2])
    if not request or not requested:
        return None
    what, change = "buffer for the weights", "`n_gpu_layers`, or take a smaller quantisation"
    if buffer := _LLAMA_BUFFER.search(message, 0, 300):
        what, change = "KV cache", "`n_ctx` (0 means the model's longest), or else `n_gpu_layers`"
        if buffer[2]:
            what, change = "buffer to compute in", "`n_batch` and `n_ubatch`, or `n_ctx`"
    return Details(
        {"requested": requested, "device": int(request[3])},
        f"llama.cpp asked GPU {request[3]} for one {size(requested)} {what}. {_NOT_PYTORCHS}",
        (f"Lower {change}.", _WHO),
    )


def _triton(_: str, message: str) -> Details | None:
    found = _SHARED_MEMORY.search(message, 0, 200)
    if not found or "sharedmemory" not in message[:60]:
        return None
    meaning = (
        f"One kernel wants {size(int(found[1]))} of on-chip shared memory, and this card has "
        f"{size(int(found[2]))}. That is neither GPU memory nor RAM: "
        "freeing memory does nothing."
    )
    return Details({}, meaning, ())


def _onnx(_: str, message: str) -> Details | None:
    found = _ONNX_REQUEST.search(message, 0, 300)
    return Details({"requested": int(found[1])}, "", ()) if found else None


# These come before the general ones, whose words their messages also have.
ENGINES = (
    family(
        "vllm_oom",
        r"free memory on device.{0,60}?on startup is less than desired",
        "Less of the card is free than vLLM wants at its start.",
        "End what else is on it ($processes), or lower `gpu_memory_utilization`.",
        read=_vllm_startup,
    ),
    family(
        "vllm_oom",
        "tokens that can be stored in kv cache|larger than the available kv cache memory"
        "|no available memory for the cache blocks",
        "The weights leave too little of vLLM's share of the card for its KV cache.",
        "Raise `gpu_memory_utilization`, lower `max_model_len`, or take a quantised model.",
        read=_vllm_kv_cache,
    ),
    family(
        "llama_cpp_oom",
        r"cudamalloc failed: out of memory|unable to allocate cuda\d{1,3} buffer"
        r"|(?<!error:)cuda error: out of memory",
        f"llama.cpp is out of GPU memory. {_NOT_PYTORCHS}",
        "Lower `n_gpu_layers` or `n_ctx`.",
        _WHO,
        near="ggml|llama_(?:model_load|kv_cache|init_from|new_context)",
        read=_llama_cpp,
    ),
    family(
        "onnx_oom",
        r"failed to allocate memory for requested buffer|is smaller than requested bytes of"
        r"|cuda failure 2: out of memory",
        "ONNX Runtime could not allocate. With its CUDA provider, that is GPU memory.",
        "Use a smaller batch. Its arena doubles as it grows, unless the provider's "
        '`arena_extend_strategy` is `"kSameAsRequested"`; `gpu_mem_limit` caps it.',
        _WHO,
        near="onnxruntime|bfc_?arena",
        read=_onnx,
    ),
    family(
        "rapids_oom",
        r"cudaerrormemoryallocation|out_of_memory|maximum pool size exceeded",
        "RAPIDS could not allocate on the GPU.",
        _WHO,
        "Read the data in chunks, as with `dask_cudf`, or let cuDF spill to the host: "
        '`cudf.set_option("spill", True)`.',
        near=r"rmm[/:]|rmm failure|cudf|cuml",
    ),
    family(
        "driver_oom",
        r"nccl warn cuda failure 2? 'out of memory'|nccl warn failed to cuda calloc",
        "The card was full when NCCL asked for its buffers, which are outside PyTorch's allocator.",
        "Leave headroom, or call `torch.cuda.empty_cache()` before the first collective.",
        "See who else is on the card with $processes. Call `torch.cuda.set_device(rank)` first, or "
        "every rank opens a context on GPU 0.",
    ),
    family(
        "device_map_oom",
        "some modules are dispatched on the cpu or the disk"
        "|trying to offload the whole model to the disk",
        "Out of GPU memory while loading: `device_map` found too little free for the model.",
        "Free what is on the card, which is often an earlier copy: $why, $processes.",
        "Or take a smaller model.",
    ),
    family(
        "kernel_resources",
        "out of resource: (?:shared memory|registers|threads|tensor memory)",
        "One kernel wants more of the chip than this card has. Freeing memory does nothing.",
        "Reduce the head dimension, the block size or `num_stages`, or use the library's "
        "implementation without Triton.",
        read=_triton,
    ),
    family(
        "gpu_oom",
        "no executable batch size found, reached zero",
        "Even a batch of one runs out of GPU memory.",
        "See what else is on the card with $why. Then try shorter inputs, "
        "`gradient_checkpointing=True`, or adapters (`peft`).",
    ),
)
