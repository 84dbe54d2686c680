"""PyTorch's global settings, as plain data. Their names are a part of the format."""

import contextlib
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ..pytorch import runtime

_THREADS = "number of threads"

_applied: set[str] = set()  # by a restore in this process


class _Setting(NamedTuple):
    get: Callable[[Any], Any]
    put: Callable[[Any, Any], object]


def _attribute(path: str) -> _Setting:
    owner, _, name = path.rpartition(".")
    find_owner = operator.attrgetter(owner)
    return _Setting(
        operator.attrgetter(path), lambda torch, value: setattr(find_owner(torch), name, value)
    )


def _functions(getter: str, setter: str) -> _Setting:
    return _Setting(
        lambda torch: operator.attrgetter(getter)(torch)(),
        lambda torch, value: operator.attrgetter(setter)(torch)(value),
    )


def _default_device(torch: Any) -> str | None:
    """`get_default_device` would start CUDA, to learn the number of the current GPU."""
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return str(context.device) if context else None


_ATTRIBUTES = (
    *("backends.cudnn.enabled", "backends.cudnn.benchmark", "backends.cudnn.deterministic"),
    *("backends.cudnn.allow_tf32", "backends.cuda.matmul.allow_tf32", "backends.mkldnn.enabled"),
    "backends.cuda.matmul.allow_fp16_reduced_precision_reduction",
    "backends.cuda.matmul.allow_bf16_reduced_precision_reduction",
    "backends.cuda.matmul.allow_fp16_accumulation",
    *("backends.fp32_precision", "backends.cuda.matmul.fp32_precision"),
    *("backends.cudnn.fp32_precision", "backends.cudnn.conv.fp32_precision"),
    "backends.cudnn.rnn.fp32_precision",
)
# The older switches come first, since they also set the newer ones.
_SETTINGS = {
    "default dtype": _Setting(
        lambda torch: str(torch.get_default_dtype()).removeprefix("torch."),
        lambda torch, name: torch.set_default_dtype(getattr(torch, name)),
    ),
    "default device": _Setting(_default_device, lambda torch, name: torch.set_default_device(name)),
    "grad mode": _functions("is_grad_enabled", "set_grad_enabled"),
    "deterministic algorithms": _functions(
        "get_deterministic_debug_mode", "set_deterministic_debug_mode"
    ),
    "anomaly detection": _functions("is_anomaly_enabled", "set_anomaly_enabled"),
    "matmul precision": _functions("get_float32_matmul_precision", "set_float32_matmul_precision"),
    _THREADS: _functions("get_num_threads", "set_num_threads"),
    "print options": _Setting(
        lambda torch: dict(vars(torch._tensor_str.PRINT_OPTS)),
        lambda torch, options: vars(torch._tensor_str.PRINT_OPTS).update(options),
    ),
    **{
        f"{kernel} attention": _functions(
            f"backends.cuda.{kernel}_sdp_enabled", f"backends.cuda.enable_{kernel}_sdp"
        )
        for kernel in ("flash", "mem_efficient", "math", "cudnn")
    },
    **{path: _attribute(path) for path in _ATTRIBUTES},
}


def read() -> dict[str, Any]:
    torch = runtime.loaded()
    found = {}
    for name, setting in _SETTINGS.items() if torch else ():
        with _unless_this_pytorch_lacks_it():
            found[name] = setting.get(torch)
    return found


def changed_from(fresh: dict[str, Any], cells: Sequence[str]) -> dict[str, Any]:
    changed = {name: value for name, value in read().items() if value != fresh.get(name, ...)}
    # A DataLoader's pinning thread also sets it, to 1.
    if _THREADS not in _applied and not any("set_num_threads" in cell for cell in cells):
        changed.pop(_THREADS, None)
    return changed


def apply(settings: dict[str, Any]) -> list[str]:
    """Returns the names of those that it had to change."""
    _applied.update(settings)
    changed = []
    for name, value in settings.items():
        if name in _SETTINGS and read().get(name, ...) != value:
            with _unless_this_pytorch_lacks_it():
                _SETTINGS[name].put(runtime.loaded(), value)
                changed.append(name)
    return changed


@contextlib.contextmanager
def _unless_this_pytorch_lacks_it() -> Iterator[None]:
    """It also refuses to read an older switch once a newer one has been set."""
    with contextlib.suppress(AttributeError, RuntimeError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
