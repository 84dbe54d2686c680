"""Keep and restore random number generators, PyTorch's global settings, and loggers.

All are stored as plain data, which any version can read. Each key is a part of the format.
"""

import contextlib
import logging
import operator
import random
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ...interpreter.libraries import is_users_module
from ...interpreter.objects import MISSING
from ...pytorch import allocator, runtime
from ..pickling.values import Place

_THREADS = "number of threads"
_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn")
# The older switches come first, because setting them also sets the newer ones.
_TORCH_ATTRIBUTES = (
    "backends.cudnn.enabled",
    "backends.cudnn.benchmark",
    "backends.cudnn.deterministic",
    "backends.cudnn.allow_tf32",
    "backends.cuda.matmul.allow_tf32",
    "backends.mkldnn.enabled",
    "backends.cuda.matmul.allow_fp16_reduced_precision_reduction",
    "backends.cuda.matmul.allow_bf16_reduced_precision_reduction",
    "backends.cuda.matmul.allow_fp16_accumulation",
    "backends.fp32_precision",
    "backends.cuda.matmul.fp32_precision",
    "backends.cudnn.fp32_precision",
    "backends.cudnn.conv.fp32_precision",
    "backends.cudnn.rnn.fp32_precision",
)
_UNTOUCHED_LOGGER = {"level": logging.NOTSET, "propagate": True, "handlers": []}
_LOG_STYLES = {
    logging.PercentStyle: "%",
    logging.StrFormatStyle: "{",
    logging.StringTemplateStyle: "$",
}
# A model's `__init__` enters its class here, and its `forward` looks here for hidden states.
_TRANSFORMERS_REGISTRY = Place("transformers.modeling_utils", "_CAN_RECORD_REGISTRY")

_restored_torch_settings: set[str] = set()


class Fresh(NamedTuple):
    """The settings of a process that has only imported the user's libraries."""

    torch: dict[str, Any]
    loggers: dict[str, Any]


def read_fresh() -> Fresh:
    return Fresh(_read_torch_settings(), _read_loggers())


def changed_from(fresh: Fresh, cells: Sequence[str]) -> dict[str, Any]:
    return {
        "torch_settings": _changed_torch_settings(fresh.torch, cells),
        "logging": _changed_loggers(fresh.loggers),
    }


def restore(state: dict[str, Any], new_gpu_numbers: dict[int, int]) -> list[str]:
    """Apply a kept state to the imported libraries. Return the PyTorch settings that changed."""
    random.setstate(state["random"])
    _restore_loggers(state.get("logging", {}))
    if "numpy" in state and "numpy" in sys.modules:
        sys.modules["numpy"].random.set_state(state["numpy"])
    if "torch" in state and runtime.loaded():
        _restore_torch_generators(state, new_gpu_numbers)
        _restore_hook_counter_and_gpu(state, new_gpu_numbers)
    return _restore_torch_settings(state.get("torch_settings", {}))


def register_transformers_models() -> None:
    """Do the registering that a model's `__init__` would, since unpickling skips that."""
    registry = _TRANSFORMERS_REGISTRY.value()
    if not isinstance(registry, dict):
        return
    pending = [sys.modules[_TRANSFORMERS_REGISTRY.module].PreTrainedModel]
    while pending:
        cls = pending.pop(0)
        pending += type.__subclasses__(cls)
        if isinstance(cls._can_record_outputs, dict | None):
            dict.setdefault(registry, str(cls), cls._can_record_outputs)


# Random number generators, with PyTorch's hook counter and its current GPU


def read_generators(has_dead_context: bool) -> dict[str, Any]:
    state: dict[str, Any] = {"random": random.getstate()}
    if "numpy.random" in sys.modules:
        numpy_state = sys.modules["numpy.random"].get_state(legacy=False)
        if numpy_state["bit_generator"] == "MT19937":
            numpy_state["state"]["key"] = numpy_state["state"]["key"].tolist()
            state["numpy"] = numpy_state
    torch = runtime.loaded()
    if torch:
        state["torch"] = torch.get_rng_state().tolist()
        state["next_hook"] = torch.utils.hooks.RemovableHandle.next_id
        state["cuda_seed"] = torch.initial_seed()  # CUDA's generators start from this seed.
    if runtime.started():
        current_gpu = torch.cuda.current_device()
        if current_gpu in allocator.cards_in_use():
            state["card"] = current_gpu
        generators = torch.cuda.default_generators[: len(allocator.devices())]
        if has_dead_context:
            # Only a generator's seed can still be read, and in PyTorch 2.7 not even that.
            with contextlib.suppress(RuntimeError):
                state["cuda_seed"] = generators[current_gpu].initial_seed()
        else:
            state["cuda"] = [generator.get_state().tolist() for generator in generators]
    return state


def _restore_torch_generators(state: dict[str, Any], new_gpu_numbers: dict[int, int]) -> None:
    torch = runtime.loaded()
    torch.set_rng_state(_as_byte_tensor(state["torch"]))
    if "cuda" not in state:
        torch.cuda.manual_seed_all(state["cuda_seed"])
        return
    for old_number, generator_state in enumerate(state["cuda"]):
        gpu = new_gpu_numbers.get(old_number, old_number)
        if gpu < torch.cuda.device_count():
            torch.cuda.set_rng_state(_as_byte_tensor(generator_state), gpu)


def _restore_hook_counter_and_gpu(state: dict[str, Any], new_gpu_numbers: dict[int, int]) -> None:
    torch = runtime.loaded()
    # A new hook would otherwise get the key of a restored hook, and replace it.
    handles = torch.utils.hooks.RemovableHandle
    handles.next_id = max(handles.next_id, state["next_hook"])
    if "card" in state:
        current_gpu = new_gpu_numbers.get(state["card"], state["card"])
        if 0 < current_gpu < torch.cuda.device_count():  # GPU 0 is current by default.
            torch.cuda.set_device(current_gpu)


def _as_byte_tensor(numbers: list[int]) -> Any:
    torch = runtime.loaded()
    return torch.tensor(numbers, dtype=torch.uint8, device="cpu")


# PyTorch's global settings


class _Setting(NamedTuple):
    """How to read and to set one setting. Each function takes the `torch` module first."""

    get: Callable[[Any], Any]
    put: Callable[[Any, Any], object]


def _by_attribute(path: str) -> _Setting:
    owner, _, name = path.rpartition(".")

    def put(torch: Any, value: Any) -> None:
        setattr(operator.attrgetter(owner)(torch), name, value)

    return _Setting(operator.attrgetter(path), put)


def _by_functions(getter: str, setter: str) -> _Setting:
    return _Setting(
        lambda torch: operator.attrgetter(getter)(torch)(),
        lambda torch, value: operator.attrgetter(setter)(torch)(value),
    )


def _default_device(torch: Any) -> str | None:
    # `torch.get_default_device` would start CUDA, to learn the number of the current GPU.
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return str(context.device) if context else None


def _table_of_torch_settings() -> dict[str, _Setting]:
    table = {
        "default dtype": _Setting(
            lambda torch: str(torch.get_default_dtype()).removeprefix("torch."),
            lambda torch, name: torch.set_default_dtype(getattr(torch, name)),
        ),
        "default device": _Setting(
            _default_device, lambda torch, name: torch.set_default_device(name)
        ),
        "grad mode": _by_functions("is_grad_enabled", "set_grad_enabled"),
        "deterministic algorithms": _by_functions(
            "get_deterministic_debug_mode", "set_deterministic_debug_mode"
        ),
        "anomaly detection": _by_functions("is_anomaly_enabled", "set_anomaly_enabled"),
        "matmul precision": _by_functions(
            "get_float32_matmul_precision", "set_float32_matmul_precision"
        ),
        _THREADS: _by_functions("get_num_threads", "set_num_threads"),
        "print options": _Setting(
            lambda torch: dict(vars(torch._tensor_str.PRINT_OPTS)),
            lambda torch, options: vars(torch._tensor_str.PRINT_OPTS).update(options),
        ),
    }
    for kernel in _ATTENTION_KERNELS:
        table[f"{kernel} attention"] = _by_functions(
            f"backends.cuda.{kernel}_sdp_enabled", f"backends.cuda.enable_{kernel}_sdp"
        )
    for path in _TORCH_ATTRIBUTES:
        table[path] = _by_attribute(path)
    return table


_TORCH_SETTINGS = _table_of_torch_settings()


def _read_torch_settings() -> dict[str, Any]:
    torch = runtime.loaded()
    if not torch:
        return {}
    settings = {}
    for name, setting in _TORCH_SETTINGS.items():
        with _unless_pytorch_refuses():
            settings[name] = setting.get(torch)
    return settings


def _changed_torch_settings(fresh: dict[str, Any], cells: Sequence[str]) -> dict[str, Any]:
    changed = {}
    for name, value in _read_torch_settings().items():
        if value != fresh.get(name, MISSING):
            changed[name] = value
    # A DataLoader's thread for pinned memory also sets the number of threads, to 1.
    was_set_by_a_cell = any("set_num_threads" in cell for cell in cells)
    if not was_set_by_a_cell and _THREADS not in _restored_torch_settings:
        changed.pop(_THREADS, None)
    return changed


def _restore_torch_settings(kept: dict[str, Any]) -> list[str]:
    _restored_torch_settings.update(kept)
    changed = []
    for name, value in kept.items():
        # One setting can change another, so they are read anew each time.
        if name in _TORCH_SETTINGS and _read_torch_settings().get(name, MISSING) != value:
            with _unless_pytorch_refuses():
                _TORCH_SETTINGS[name].put(runtime.loaded(), value)
                changed.append(name)
    return changed


@contextlib.contextmanager
def _unless_pytorch_refuses() -> Iterator[None]:
    """Skip a setting that this PyTorch lacks, or an old switch that a newer one has overruled."""
    with contextlib.suppress(AttributeError, RuntimeError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


# Loggers, of which pickle keeps only the names


def can_keep_handlers(logger: logging.Logger) -> bool:
    return all(_describe_handler(handler) for handler in logger.handlers)


@contextlib.contextmanager
def appending_to_logs() -> Iterator[None]:
    """Keep a module that we import from emptying its log, as `FileHandler(path, "w")` would."""
    plain_open = logging.FileHandler._open

    def open_to_append(handler: logging.FileHandler) -> Any:
        handler.mode = handler.mode.replace("w", "a")
        return plain_open(handler)

    logging.FileHandler._open = open_to_append  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        logging.FileHandler._open = plain_open  # type: ignore[method-assign]


def _read_loggers() -> dict[str, dict[str, Any]]:
    loggers = {}
    for logger in [logging.root, *logging.root.manager.loggerDict.values()]:
        if isinstance(logger, logging.Logger):
            loggers[logger.name] = {
                "level": logger.level,
                "propagate": logger.propagate,
                "handlers": _describe_handlers(logger),
            }
    return loggers


def _changed_loggers(fresh: dict[str, Any]) -> dict[str, dict[str, Any]]:
    changed = {}
    for name, settings in _read_loggers().items():
        if name not in fresh and _belongs_to_a_library(name):
            continue  # The library imports this logger's module on demand, and sets it up then.
        if settings != fresh.get(name, _UNTOUCHED_LOGGER):
            changed[name] = settings
    return changed


def _restore_loggers(kept: dict[str, dict[str, Any]]) -> None:
    for name, settings in kept.items():
        logger = logging.getLogger(name)
        logger.setLevel(settings["level"])
        logger.propagate = settings["propagate"]
        if logger.handlers:  # More handlers would write each line twice.
            continue
        for description in settings["handlers"]:
            with contextlib.suppress(OSError):  # The log's folder may have gone.
                logger.addHandler(_make_handler(description))


def _describe_handlers(logger: logging.Logger) -> list[dict[str, Any]]:
    if _belongs_to_a_library(logger.name):  # A library adds its own handlers as it is imported.
        return []
    descriptions = []
    for handler in logger.handlers:
        description = _describe_handler(handler)
        if description:
            descriptions.append(description)
    return descriptions


def _describe_handler(handler: Any) -> dict[str, Any] | None:
    """Return None unless the handler writes plain lines to a file or to a standard stream."""
    formatter = handler.formatter or logging.Formatter()
    if type(formatter) is not logging.Formatter or handler.filters:
        return None
    style = _LOG_STYLES[type(formatter._style)]
    common = {"level": handler.level, "format": (formatter._fmt, formatter.datefmt, style)}
    if type(handler) is logging.FileHandler:
        return common | {"file": handler.baseFilename, "encoding": handler.encoding}
    for stream in ("stdout", "stderr"):
        if type(handler) is logging.StreamHandler and handler.stream is getattr(sys, stream):
            return common | {"stream": stream}
    return None


def _make_handler(description: dict[str, Any]) -> logging.Handler:
    handler: logging.Handler
    if "file" in description:
        handler = logging.FileHandler(description["file"], encoding=description["encoding"])
    else:
        handler = logging.StreamHandler(getattr(sys, description["stream"]))
    handler.setLevel(description["level"])
    handler.setFormatter(logging.Formatter(*description["format"]))
    return handler


def _belongs_to_a_library(logger_name: str) -> bool:
    package = logger_name.partition(".")[0]
    return package in sys.modules and not is_users_module(package)
