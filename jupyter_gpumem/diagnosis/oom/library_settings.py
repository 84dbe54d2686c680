"""The libraries' own switches. Each is offered only if an object that was running has it."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from ...interpreter.objects import MISSING, class_attribute, descends_from, own_attributes
from ...units import size
from ..code import edits
from ..code.edits import Splice
from .findings import Finding, Proposal
from .evidence import Scene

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


class Switch(NamedTuple):
    """One row of the table."""

    saves: Saves
    owner: str  # It is the package and the name of a class.
    attribute: str  # The owner must have this path, and a setting there must not be on yet.
    text: str
    statement: str = ""  # It turns the switch on, with `{}` for the owner.
    during: tuple[str, ...] = ()  # One of these functions must be running.


_PIPELINE, _TRAINER = "diffusers DiffusionPipeline", "transformers Trainer"
_ADAM, _ENCODER = "torch Optimizer", "sentence_transformers SentenceTransformer"
_TRAINING, _EVALUATION = ("training_step",), ("evaluation_loop", "prediction_loop")
_VAE, _IN_A_VAE = "diffusers ModelMixin", ("decode", "encode")
_SLICING = "Let the VAE take one image at a time, with `enable_slicing()`."
_TILING = "Let the VAE work in tiles, with `enable_tiling()`."
# fmt: off
SWITCHES = (
    Switch("resident weights", _PIPELINE, "enable_model_cpu_offload",
           'In place of `.to("cuda")`, call `.enable_model_cpu_offload()` on the pipeline.'),
    Switch("resident weights", _PIPELINE, "enable_sequential_cpu_offload",
           "If that is not enough, call `.enable_sequential_cpu_offload()`, which is slow."),
    Switch("weights", "transformers PreTrainedModel", "from_pretrained",
           'Load it with `device_map="auto"`, or with `BitsAndBytesConfig(load_in_4bit=True)`.'),
    Switch("all samples but one", _PIPELINE, "vae.use_slicing", _SLICING,
           "{}.vae.enable_slicing()", _IN_A_VAE),
    Switch("all samples but one", _VAE, "use_slicing", _SLICING, "{}.enable_slicing()", _IN_A_VAE),
    Switch("activations", _PIPELINE, "vae.use_tiling", _TILING,
           "{}.vae.enable_tiling()", _IN_A_VAE),
    Switch("activations", _VAE, "use_tiling", _TILING, "{}.enable_tiling()", _IN_A_VAE),
    Switch("activations", _PIPELINE, "enable_model_cpu_offload",
           'In place of `.to("cuda")`, call `.enable_model_cpu_offload()` on the pipeline.'),
    Switch("activations", "sentence_transformers SentenceTransformerTrainer", "loss.similarity_fct",
           "A smaller batch has fewer negatives. The `Cached` form of the loss keeps them all."),
    Switch("activations", _TRAINER, "args.gradient_checkpointing",
           "Set `gradient_checkpointing=True`, which recomputes activations.", "", _TRAINING),
    Switch("precision", _TRAINER, "args.bf16",
           "Set `bf16=True`, or `fp16=True` on a T4 or a V100.", "", _TRAINING),
    Switch("activations", "transformers GenerationMixin", "generate",
           "Use shorter prompts, or lower `max_new_tokens` or `num_beams`.", "", ("generate",)),
    Switch("activations", _ENCODER, "max_seq_length",
           "Cut long texts short, with a lower `max_seq_length`.", "", ("encode",)),
    Switch("precision", "lightning Trainer", "precision",
           'Set `Trainer(precision="bf16-mixed")`, or `"16-mixed"` on a T4 or a V100.'),
    Switch("precision", "fastai Learner", "to_fp16", "Train in mixed precision: `.to_fp16()`."),
    Switch("precision", "torch Module", "forward",
           'Run the forward pass under `with torch.autocast("cuda"):`.'),
    Switch("predictions", _TRAINER, "args.predict_with_generate",
           "Set `predict_with_generate=True`, which collects tokens and not logits."),
    Switch("predictions", _TRAINER, "preprocess_logits_for_metrics",
           "Give the trainer `preprocess_logits_for_metrics`, to keep only the `argmax`."),
    Switch("predictions", _TRAINER, "args.eval_accumulation_steps",
           "Set `eval_accumulation_steps=1`, which collects them in CPU RAM.",
           "{}.args.eval_accumulation_steps = 1"),
    Switch("predictions", _ENCODER, "encode",
           "Leave out `convert_to_tensor=True`, so that `encode` collects in CPU RAM."),
    Switch("temporaries", _TRAINER, "args.optim", 'Set `optim="adamw_torch_fused"`.'),
    Switch("temporaries", _ADAM, "param_groups",
           "Step one weight at a time, as `foreach=False` does. The result is the same.",
           'for group in {}.param_groups: group["foreach"] = False'),
    Switch("state", _TRAINER, "args.optim", 'Set `optim="adafactor"`, which keeps little state.'),
    Switch("state", _ADAM, "param_groups", "Use `torch.optim.Adafactor`, which keeps less."),
)
# fmt: on
_ACCUMULATION = {
    _TRAINER: "gradient_accumulation_steps",
    "lightning Trainer": "accumulate_grad_batches",
}


def that_apply(scene: Scene, saves: Saves, amount: int) -> Iterator[Proposal]:
    offered = set()
    for switch in SWITCHES:
        is_the_time = not switch.during or scene.stack.has(*switch.during)
        owner = _running(scene, switch.owner) if switch.saves == saves and is_the_time else None
        if owner is not None and _is_off(owner, switch.attribute) and switch.text not in offered:
            offered.add(switch.text)
            yield Proposal(amount, switch.text, _turning_on(scene, switch, owner))


def accumulation(scene: Scene) -> str | None:
    """The setting with which the running library accumulates gradients."""
    found = (words for owner, words in _ACCUMULATION.items() if _running(scene, owner) is not None)
    return next(found, None)


def predictions_of_a_trainer(scene: Scene, ram: float) -> Iterator[Finding]:
    """`Trainer` joins each batch's logits to those so far, so they are no list that has grown."""
    for call in (call for call in scene.stack.calls if call.name in _EVALUATION):
        variables = call.locals
        amount = scene.size(scene.under([variables.get("all_preds")]))
        if amount < scene.room / 5:
            return
        scene.claim(scene.under([variables.get("all_preds")]))
        batches = scene.longest_loader
        in_all = amount * batches / max(1, variables.get("step", 1))
        proposals = list(that_apply(scene, "predictions", amount))
        notes = [f"All of them would take {size(in_all)}."] if in_all < float("inf") else []
        if in_all < ram:
            proposals.sort(key=lambda proposal: "eval_accumulation_steps" not in proposal.text)
        else:
            proposals = [each for each in proposals if "eval_accumulation_steps" not in each.text]
        headline = f"`Trainer` keeps the logits of every batch that it evaluates ({size(amount)})."
        yield Finding(
            headline, proposals, amount, "predictions that `Trainer` collected", True, notes
        )


def _running(scene: Scene, owner: str) -> Any:
    package, name = owner.split()
    packages = (package, "pytorch_lightning") if package == "lightning" else (package,)
    candidates = [call.owner for call in scene.stack.calls] + scene.step.optimizers
    candidates += scene.step.models if scene.step.phase == "loading" else []
    found = (value for value in candidates if any(descends_from(value, p, name) for p in packages))
    return next(found, None)


def _is_off(owner: Any, path: str) -> bool:
    for name in path.split("."):
        own = own_attributes(owner)
        inside = own if name in own else own.get("_modules", {})
        owner = inside[name] if name in inside else class_attribute(type(owner), name)
    return owner is not MISSING and owner is not True


def _turning_on(scene: Scene, switch: Switch, owner: Any) -> list[Splice]:
    """Before the user's innermost statement that names the owner."""
    for _, place in reversed(scene.stack.users if switch.statement else []):
        for statement in reversed(place.statements_in_scope):
            values = scene.stack.values_in(place.source, statement)
            for code in [code for code, value in values if value is owner][:1]:
                first = next(s for s in place.statements_in_scope if s.lineno == statement.lineno)
                is_made_there = scene.stack.on_a_rerun.replaced.get(code) == statement.lineno
                before = statement if is_made_there else first
                return edits.add_before(place.source, before, switch.statement.format(code)) or []
    return []
