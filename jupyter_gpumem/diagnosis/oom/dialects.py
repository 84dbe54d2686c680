"""Each remedy in the words of the framework that ran the step.

An argument is named only if the installed version has it: its objects are read, not assumed.
"""

import sys
from dataclasses import dataclass, replace
from typing import Any

from ...interpreter.objects import (
    class_name,
    descends_from,
    is_a,
    module_name,
    own_attributes,
    package_of,
)
from .growing import Growing
from .stack import Call, Stack
from .step import Step

_LIGHTNINGS = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
_AS_BEFORE = " Raise `{}` by the same factor, to train as before."


@dataclass(frozen=True)
class Dialect:
    """A remedy that is empty cannot apply, or is in use already."""

    batch_size: int | None = None
    smaller_batch: str = ""
    shorter_inputs: str = ""
    autocast: str = ""
    checkpointing: str = ""
    half_weights: str = ""  # the argument that loads them so, where `model.half()` would not do
    leaner_optimizer: str = ""
    one_weight_at_a_time: str = ""
    fewer_weights: str = ""
    runs_the_loop: bool = False  # and so sees to `no_grad` itself
    growing: Growing | None = None


def read(stack: Stack, step: Step) -> Dialect:
    dialect = _pytorch(stack, step)
    for call in reversed(stack.calls):  # an outer framework overrides what an inner one says
        owner = call.locals.get("self")
        if descends_from(owner, "transformers", "Trainer"):
            return _trainer(dialect, owner, stack)
        for package in _LIGHTNINGS:
            if descends_from(owner, package, "Trainer"):
                return _lightning(dialect, package, owner, stack, step)
        if call.package == "sentence_transformers":
            dialect = _sentence_transformers(dialect, call)
        elif call.package == "transformers":
            dialect = _transformers(dialect, call)
        elif call.package == "diffusers":  # its pipelines have no `half()`
            dialect = replace(dialect, half_weights="torch_dtype=torch.float16")
    return dialect


def _halve(argument: str, size: object) -> str:
    now = f", now {size:,}," if type(size) is int else ""
    return f"Halve {argument}{now} until it runs."


def _pytorch(stack: Stack, step: Step) -> Dialect:
    if step.sized_call:
        measure = "`jupyter_gpumem.fit_batch({}, wanted={})`".format(*step.sized_call)
    else:
        wanted = step.batch_size or "YOUR_BATCH_SIZE"
        measure = f"`jupyter_gpumem.fit_batch(step, wanted={wanted})`"
        measure += ", where `step(n)` does it all for n samples"
    if "jupyter_gpumem" not in stack.namespace:
        measure = f"`import jupyter_gpumem`, then {measure}"
    then = "Then run the model on parts of that size, and collect the results on the CPU."
    if step.trains:
        then = "`jupyter_gpumem.micro_batches` then splits your batch, for gradient accumulation."
    smaller = f"Measure the largest batch that fits: {measure}. {then}"
    if "micro_batches" in stack.words:
        smaller = (
            "Give `micro_batches` a smaller size. If `fit_batch` chose it, this loop keeps more "
            "than its `step` did, such as an output in a variable. Fit again with "
            "`wanted=…, headroom=0.25`."
        )
    checkpointing = "Recompute activations in the backward pass, with `torch.utils.checkpoint`."
    fewer = "Freeze most layers, with `layer.requires_grad_(False)`, or use a smaller model."
    if step.is_transformers_model:
        checkpointing = "Recompute activations: `model.gradient_checkpointing_enable()`."
        fewer = "Train adapters only: `peft.get_peft_model(model, peft.LoraConfig(…))`."
    if step.adapters:
        fewer = "Use adapters of a lower rank, or on fewer layers."
    return Dialect(
        batch_size=step.batch_size,
        smaller_batch=smaller,
        shorter_inputs="Use shorter or smaller inputs.",
        autocast='Run the forward pass under `with torch.autocast("cuda"):`.',
        checkpointing=checkpointing,
        leaner_optimizer="Use an optimizer with next to no state: `torch.optim.Adafactor`.",
        one_weight_at_a_time="Give the optimizer `foreach=False`.",
        fewer_weights=fewer,
    )


def _transformers(dialect: Dialect, call: Call) -> Dialect:
    variables = call.locals
    if call.name == "from_pretrained" and "torch_dtype" in call.frame.f_code.co_varnames:
        name = "dtype" if "dtype" in call.frame.f_code.co_varnames else "torch_dtype"
        return replace(dialect, half_weights=f"{name}=torch.float16")
    if call.name == "generate":
        beams = own_attributes(variables.get("generation_config")).get("num_beams")
        also = f", and lower `num_beams` from {beams}" if type(beams) is int and beams > 1 else ""
        return replace(
            dialect,
            smaller_batch=f"Give `generate` fewer prompts at once{also}.",
            shorter_inputs="Use shorter prompts, or a lower `max_new_tokens`.",
            runs_the_loop=True,
        )
    size = variables.get("batch_size")
    if descends_from(variables.get("self"), "transformers", "Pipeline") and type(size) is int:
        smaller = _halve("the pipeline's `batch_size`", size)
        return replace(
            dialect, batch_size=size, smaller_batch=smaller, autocast="", runs_the_loop=True
        )
    return dialect


def _sentence_transformers(dialect: Dialect, call: Call) -> Dialect:
    variables = call.locals
    size = variables.get("batch_size")
    if call.name == "__init__" and "model_kwargs" in variables:
        return replace(dialect, half_weights='model_kwargs={"torch_dtype": "float16"}')
    if "all_embeddings" in variables and not dialect.growing:
        label = "the embeddings that `encode` had collected"
        change = "Leave out `convert_to_tensor=True`, so that `encode` collects on the CPU"
        dialect = replace(
            dialect, growing=Growing(id(variables["all_embeddings"]), None, label, change)
        )
    if call.name not in ("encode", "predict") or type(size) is not int:
        return dialect
    return replace(
        dialect,
        batch_size=size,
        smaller_batch=_halve(f"`batch_size` in `{call.name}`", size),
        shorter_inputs="Cut long texts short, with a lower `model.max_seq_length`.",
        autocast="Run the model in half precision: `model.half()`.",
        runs_the_loop=True,
    )


def _trainer(dialect: Dialect, trainer: Any, stack: Stack) -> Dialect:
    arguments = own_attributes(trainer).get("args")
    settings, where = own_attributes(arguments), f"in `{class_name(type(arguments))}`"

    def setting(name: str, value: object, why: str = "") -> str:
        is_usable = name in settings and settings[name] != value
        return f"Set `{name}={value!r}` {where}{why}." if is_usable else ""

    is_mixed = settings.get("bf16") or settings.get("fp16")
    dialect = replace(
        dialect,
        shorter_inputs="Truncate the inputs, with a lower `max_length` in the tokenizer.",
        autocast="" if is_mixed else setting("bf16", True, " (`fp16=True` on a T4 or V100)"),
        checkpointing=setting("gradient_checkpointing", True),
        leaner_optimizer=setting("optim", "adafactor", ", which keeps next to no state"),
        one_weight_at_a_time=setting("optim", "adamw_torch_fused"),
        half_weights="dtype=torch.bfloat16",
        runs_the_loop=True,
    )
    if stack.has("evaluation_loop", "prediction_loop"):
        size = settings.get("per_device_eval_batch_size")
        change = setting("eval_accumulation_steps", 1, ", so that they collect on the CPU")
        return replace(
            dialect,
            batch_size=size,
            smaller_batch=_halve("`per_device_eval_batch_size`", size),
            checkpointing="",
            growing=_predictions(stack, change.rstrip(".")),
        )
    size = settings.get("per_device_train_batch_size")
    measured = f", which lowers `per_device_train_batch_size` from {size} until a step fits"
    smaller = setting("auto_find_batch_size", True, measured)
    smaller = smaller or _halve("`per_device_train_batch_size`", size)
    smaller += _AS_BEFORE.format("gradient_accumulation_steps")
    return replace(dialect, batch_size=size, smaller_batch=_contrastive(trainer) or smaller)


def _predictions(stack: Stack, change: str) -> Growing | None:
    for call in stack.calls:
        if change and (kept := call.locals.get("all_preds")) is not None:
            return Growing(id(kept), None, "the predictions that `Trainer` had collected", change)
    return None


def _contrastive(trainer: Any) -> str:
    """With in-batch negatives, a smaller batch learns less, and accumulation does not mend that."""
    loss = own_attributes(trainer).get("loss")
    if package_of(type(loss)) != "sentence_transformers":
        return ""
    if size := own_attributes(loss).get("mini_batch_size"):
        return _halve("the loss's `mini_batch_size`", size)
    cached = f"Cached{class_name(type(loss))}"
    package = str(module_name(type(loss))).rpartition(".")[0]
    if cached not in own_attributes(sys.modules.get(package)):
        return ""
    return (
        f"Use `{cached}(model, mini_batch_size=8)` for the loss. It learns from the same "
        "negatives, which a lower `per_device_train_batch_size` would not."
    )


def _lightning(dialect: Dialect, package: str, trainer: Any, stack: Stack, step: Step) -> Dialect:
    owners = stack.owners(object)
    stages = [each for each in ("validation", "test", "predict") if stack.has(f"{each}_step")]
    smaller = _halve(" ".join(["the", *stages, "DataLoader's `batch_size`"]), step.batch_size)
    models = [each for each in owners if descends_from(each, package, "LightningModule")]
    datamodule = own_attributes(trainer).get("datamodule")
    if step.trains and any(map(_has_a_batch_size, [*models, datamodule])):
        smaller = (
            "Measure the largest `batch_size` that fits: `Tuner(trainer).scale_batch_size(model)`, "
            f"with `Tuner` from `{_LIGHTNINGS[package]}.tuner` and the data that `fit` gets."
        )
    if step.trains and "accumulate_grad_batches" in own_attributes(trainer):
        smaller += _AS_BEFORE.format("Trainer(accumulate_grad_batches=…)")
    autocast = 'Set `Trainer(precision="bf16-mixed")` (`"16-mixed"` on a T4 or V100).'
    plugins = [own_attributes(each).get("_precision_plugin") for each in owners]
    is_mixed = any("16" in own_attributes(each).get("precision", "") for each in plugins)
    return replace(
        dialect,
        smaller_batch=smaller,
        autocast="" if is_mixed else autocast,
        half_weights='Trainer(precision="bf16-true")',
        runs_the_loop=True,
    )


def _has_a_batch_size(owner: object) -> bool:
    """The tuner sets an attribute or a hyperparameter of that name."""
    own = own_attributes(owner)
    hyperparameters = own["_hparams"] if is_a(own.get("_hparams"), dict) else {}
    return "batch_size" in own or "batch_size" in hyperparameters
