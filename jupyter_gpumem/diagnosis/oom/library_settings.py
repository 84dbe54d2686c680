"""The libraries' own settings that save memory. Each is offered only if a running object has it."""

import ast
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from ...interpreter.objects import MISSING, class_attribute, descends_from, own_attributes
from ...interpreter.source import SourceLine
from ...machine import host_memory
from ..code import edits
from ..code.edits import Splice
from . import messages
from .evidence import Evidence
from .findings import Finding, Proposal

Saves = Literal[
    "weights",
    "resident weights",
    "all samples but one",
    "activations",
    "precision",
    "state",
    "temporaries",
    "predictions",
]


class _Setting(NamedTuple):
    saves: Saves
    owner: str  # This has the package and the name of a class.
    attribute: str  # The owner must have this attribute, and it must not be `True` yet.
    text: str
    statement: str = ""  # This turns the setting on, with `{}` for the owner.
    during: tuple[str, ...] = ()  # One of these functions must be running.


_PIPELINE = "diffusers DiffusionPipeline"
_VAE = "diffusers ModelMixin"
_TRAINER = "transformers Trainer"
_ENCODER = "sentence_transformers SentenceTransformer"
_OPTIMIZER = "torch Optimizer"
_TRAINING = ("training_step",)
_EVALUATION = ("evaluation_loop", "prediction_loop")
_IN_A_VAE = ("decode", "encode")
_SLICING = "Let the VAE take one image at a time, with `enable_slicing()`."
_TILING = "Let the VAE work in tiles, with `enable_tiling()`."
# fmt: off
_SETTINGS = (
    _Setting("resident weights", _PIPELINE, "enable_model_cpu_offload",
             'In place of `.to("cuda")`, call `.enable_model_cpu_offload()` on the pipeline.'),
    _Setting("resident weights", _PIPELINE, "enable_sequential_cpu_offload",
             "If that is not enough, call `.enable_sequential_cpu_offload()`, which is slow."),
    _Setting("weights", "transformers PreTrainedModel", "from_pretrained",
             'Load it with `device_map="auto"`, or with `BitsAndBytesConfig(load_in_4bit=True)`.'),
    _Setting("all samples but one", _PIPELINE, "vae.use_slicing", _SLICING,
             "{}.vae.enable_slicing()", _IN_A_VAE),
    _Setting("all samples but one", _VAE, "use_slicing", _SLICING,
             "{}.enable_slicing()", _IN_A_VAE),
    _Setting("activations", _PIPELINE, "vae.use_tiling", _TILING,
             "{}.vae.enable_tiling()", _IN_A_VAE),
    _Setting("activations", _VAE, "use_tiling", _TILING, "{}.enable_tiling()", _IN_A_VAE),
    _Setting("activations", _PIPELINE, "enable_model_cpu_offload",
             'In place of `.to("cuda")`, call `.enable_model_cpu_offload()` on the pipeline.'),
    _Setting("activations", "sentence_transformers SentenceTransformerTrainer",
             "loss.similarity_fct",
             "A smaller batch has fewer negatives. The `Cached` form of the loss keeps them all."),
    _Setting("activations", _TRAINER, "args.gradient_checkpointing",
             "Set `gradient_checkpointing=True`, which recomputes activations.", "", _TRAINING),
    _Setting("precision", _TRAINER, "args.bf16",
             "Set `bf16=True`, or `fp16=True` on a T4 or a V100.", "", _TRAINING),
    _Setting("activations", "transformers GenerationMixin", "generate",
             "Use shorter prompts, or lower `max_new_tokens` or `num_beams`.", "", ("generate",)),
    _Setting("activations", _ENCODER, "max_seq_length",
             "Cut long texts short, with a lower `max_seq_length`.", "", ("encode",)),
    _Setting("precision", "lightning Trainer", "precision",
             'Set `Trainer(precision="bf16-mixed")`, or `"16-mixed"` on a T4 or a V100.'),
    _Setting("precision", "fastai Learner", "to_fp16", "Train in mixed precision: `.to_fp16()`."),
    _Setting("precision", "torch Module", "forward",
             'Run the forward pass under `with torch.autocast("cuda"):`.'),
    _Setting("predictions", _TRAINER, "args.predict_with_generate",
             "Set `predict_with_generate=True`, which collects tokens and not logits."),
    _Setting("predictions", _TRAINER, "preprocess_logits_for_metrics",
             "Give the trainer `preprocess_logits_for_metrics`, to keep only the `argmax`."),
    _Setting("predictions", _TRAINER, "args.eval_accumulation_steps",
             "Set `eval_accumulation_steps=1`, which collects them in CPU RAM.",
             "{}.args.eval_accumulation_steps = 1"),
    _Setting("predictions", _ENCODER, "encode",
             "Leave out `convert_to_tensor=True`, so that `encode` collects in CPU RAM."),
    _Setting("temporaries", _TRAINER, "args.optim", 'Set `optim="adamw_torch_fused"`.'),
    _Setting("temporaries", _OPTIMIZER, "param_groups",
             "Step one weight at a time, as `foreach=False` does. The result is the same.",
             'for group in {}.param_groups: group["foreach"] = False'),
    _Setting("state", _TRAINER, "args.optim",
             'Set `optim="adafactor"`, which keeps little state.'),
    _Setting("state", _OPTIMIZER, "param_groups",
             "Use `torch.optim.Adafactor`, which keeps less."),
)
# fmt: on
_ACCUMULATION = {
    _TRAINER: "gradient_accumulation_steps",
    "lightning Trainer": "accumulate_grad_batches",
}


def that_save(evidence: Evidence, saves: Saves, amount: int) -> list[Proposal]:
    by_text: dict[str, Proposal] = {}
    for setting in _SETTINGS:
        if setting.saves != saves or setting.text in by_text:
            continue
        if setting.during and not evidence.stack.has(*setting.during):
            continue
        owner = _running_instance(evidence, setting.owner)
        if owner is not None and _is_off(owner, setting.attribute):
            splices = _turning_on(evidence, setting, owner)
            by_text[setting.text] = Proposal(amount, setting.text, splices)
    return list(by_text.values())


def accumulation(evidence: Evidence) -> str | None:
    """Name the setting with which the running library accumulates gradients."""
    for owner, setting in _ACCUMULATION.items():
        if _running_instance(evidence, owner) is not None:
            return setting
    return None


def predictions_of_a_trainer(evidence: Evidence) -> Iterator[Finding]:
    """`Trainer` joins each batch's logits to those so far, so no list of them is seen to grow."""
    for call in evidence.stack.calls_of(*_EVALUATION):
        blocks = evidence.blocks_under([call.locals.get("all_preds")])
        amount = evidence.size(blocks)
        if amount < evidence.capacity / 5:
            return
        evidence.claim(blocks)
        final_amount = amount * evidence.longest_loader / max(1, call.locals.get("step", 1))
        notes = []
        if math.isfinite(final_amount):
            notes.append(messages.all_would_take(final_amount))
        proposals = []
        for proposal in that_save(evidence, "predictions", amount):
            if "eval_accumulation_steps" not in proposal.text:
                proposals.append(proposal)
            elif final_amount < host_memory.available().bytes / 2:
                proposals.insert(0, proposal)
        headline = messages.trainer_keeps_logits(amount)
        label = messages.PREDICTIONS_LABEL
        finding = Finding(headline, proposals, amount, label, recurs=True, notes=notes)
        # Each join holds the old logits beside the new.
        yield replace(finding, final_bytes=2 * final_amount)


def _running_instance(evidence: Evidence, owner: str) -> Any:
    package, name = owner.split()
    candidates = evidence.stack.owners() + evidence.step.optimizers
    if evidence.step.loads_weights:
        candidates += evidence.step.models
    for candidate in candidates:
        if descends_from(candidate, package, name):
            return candidate
        if package == "lightning" and descends_from(candidate, "pytorch_lightning", name):
            return candidate
    return None


def _is_off(owner: Any, path: str) -> bool:
    value = owner
    for name in path.split("."):
        attributes = own_attributes(value)
        layers = attributes.get("_modules", {})
        if name in attributes:
            value = attributes[name]
        elif name in layers:
            value = layers[name]
        else:
            value = class_attribute(type(value), name)
    return value is not MISSING and value is not True


def _turning_on(evidence: Evidence, setting: _Setting, owner: Any) -> list[Splice]:
    """Add the setting's statement before the user's innermost statement that names the owner."""
    if not setting.statement:
        return []
    for place in reversed(evidence.stack.places):
        for statement in reversed(place.statements_in_scope):
            for code, value in evidence.stack.values_in(place.source, statement):
                if value is owner:
                    position = _where_to_add(evidence, place, statement, code)
                    return edits.add_before(place.source, position, setting.statement.format(code))
    return []


def _where_to_add(
    evidence: Evidence, place: SourceLine, statement: ast.stmt, owner: str
) -> ast.stmt:
    """Choose the line's first statement, unless that line is the one that makes the owner."""
    if evidence.stack.on_a_rerun.replaced.get(owner) == statement.lineno:
        return statement
    return next(other for other in place.statements_in_scope if other.lineno == statement.lineno)
