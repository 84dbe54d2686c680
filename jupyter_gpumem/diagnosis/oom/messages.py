"""The sentences of an out-of-memory diagnosis.

A headline follows "Out of GPU memory: ", so it starts in lower case. A label names a row of the
table of what was on the GPU. The libraries' settings have their sentences in `library_settings`.
"""

from collections.abc import Sequence

from ...interpreter.source import SourceLine
from ...results.fixes import Fix, Wording
from ...units import counted, listed, size

Shape = Sequence[int]


def quoted(names: Sequence[object]) -> str:
    return listed([f"`{name}`" for name in names], 6)


# The verdict

WEIGHTS_LABEL = "weights"
GRADIENTS_LABEL = "gradients"
STATE_LABEL = "optimizer state"
INPUTS_LABEL = "tensors from earlier cells"
ACTIVATIONS_LABEL = "this step's activations and temporaries"
NATIVE_LABEL = "from earlier cells, and held by no Python object"
UNTRACED_LABEL = "not traced in the time allowed"
UNDECIDED = "the measurements do not point to one cause."
CHECK_THE_SHAPES = "Check the shapes on that line for a broadcast, or do the work in parts."


def summary(headline: str) -> str:
    return f"Out of GPU memory: {headline}"


def request_label(place: SourceLine | None, free: int | None) -> str:
    if place is None:
        return f"requested, with {size(free)} free"
    return f"requested by {place}, with {size(free)} free"


def was_free(amount: int) -> str:
    return f"{size(amount)} was free."


def more_than_the_gpu(amount: int) -> str:
    return f"one request, of {size(amount)}, is more than the GPU has."


def native_code_holds(amount: int) -> str:
    return f"earlier cells left {size(amount)} that no Python object holds."


def see_why(wording: Wording) -> str:
    return f"See what holds the memory, with {wording.mention('why')}."


def for_more(amount: int, remedy: str) -> str:
    return f"{remedy} That frees {size(amount)}."


# Memory that the step did not need

OLD_TRACEBACK = "the traceback of the previous error"
GARBAGE = "garbage that Python has not collected"
MAKE_ROOM = "Make room, and run the cell again."
LEAVE_EXCEPT = "Leave the `except` block before you try again."
FREE_THE_FIRST_ATTEMPT = "Free what the first attempt holds, before the retry."
HANDLED_ERROR_LABEL = "held by the error that `except` is handling"
FREE_OLD_VALUES = "Free the old values first."
COLLECT_IN_THE_LOOP = "Run `gc.collect()` each time round the loop."
LOOP_GARBAGE_LABEL = "garbage that the loop has left"


def displayed_result(root: str) -> str:
    return f"the displayed result `{root}`"


def variable(code: str, is_replaced: bool, origin: int | None) -> str:
    name = f"`{code}`"
    if is_replaced:
        name = f"the earlier {name}"
    if origin is not None:
        name += f" from In[{origin}]"
    return name


def gradients_of(model: str) -> str:
    return f"the gradients of `{model}`"


def not_needed(names: str, is_plural: bool, amount: int, wording: Wording) -> str:
    verb = _holds(is_plural)
    return f"{names} still {verb} {size(amount)}, which this {wording.unit} does not need."


def see_why_for(path: str, wording: Wording) -> str:
    return f"See {wording.mention('why')} for what can be done about `{path}`."


def if_done_with(path: str, fix: Fix, wording: Wording) -> str:
    return f"If you are done with `{path}`, run {wording.in_a_sentence(fix)}."


def retry_in_except(amount: int) -> str:
    return f"the retry runs inside `except`, where the first attempt's error holds {size(amount)}."


def run_before(code: str, place: SourceLine) -> str:
    return f"Run `{code}` before {place}."


def old_value_label(names: Sequence[str]) -> str:
    return f"the old value of {quoted(names)}"


def old_value(names: Sequence[str], amount: int) -> str:
    return f"{old_value_label(names)} still holds {size(amount)} while the new one is made."


def unused(names: Sequence[str], amount: int, wording: Wording) -> str:
    return f"{size(amount)} is in {quoted(names)}, which the rest of the {wording.unit} never uses."


def unused_label(names: Sequence[str]) -> str:
    return f"{quoted(names)}, no longer used"


def move_or_delete(names: Sequence[str]) -> str:
    return f"Move {quoted(names)} to CPU RAM, or delete what you do not need."


def loop_garbage(amount: int) -> str:
    return f"the loop has left {size(amount)} of {GARBAGE}."


# Memory that grew while the cell ran

KEEPS_GRAPHS = "{} keeps the autograd graph of every step"
KEEPS_MODELS = "{} keeps every model that the loop has made"
KEEPS_SLICES = "{} keeps small slices, and each holds its whole tensor"
FILLED_BY_A_HOOK = "a forward hook adds to {} at every call of the model"
RESULTS_LABEL = "results so far"
PREDICTIONS_LABEL = "predictions that `Trainer` collected"
BACKWARD_IN_THE_LOOP = (
    "Call `backward()` on each step's loss, inside the loop. The gradients add up the same."
)
STORE_DETACHED = "Store the values with `.detach()`, which leaves their graphs behind."
SPILL = "Run the cell as it is, but more slowly, by letting its tensors spill into CPU RAM."
RUN_WITH_SPILL = "Run the script with `gpumem run --spill`, which is slower but uses CPU RAM too."
TRAINING_STARTS_AGAIN = (
    "The training loop starts again, on top of any steps that the model has taken."
)
HALF_MADE_STATE = (
    "The optimizer failed half way through one weight's state. Any rerun needs that removed first."
)
STORE_ON_THE_CPU = "Collect the results in CPU RAM."
STORE_BY_HAND = (
    "Store each tensor with `.detach().cpu()`, and move it back with `.cuda()` where it is used."
)
STORE_LESS = "Store less, or write it to disk. All of it would not fit in CPU RAM either."
STORE_CLONES = "Store a `.clone()` of each slice."
MOVE_FINISHED_MODELS = (
    "When you are done with a model, call `.cpu()` on it, and drop its optimizer."
)
OFFLOAD_IN_THE_LOOP = "Move what it has collected to CPU RAM, each time round the loop."
REMOVE_HOOKS = "Remove the hooks, if you are done with them."
REMOVE_HOOKS_BY_HAND = f"{REMOVE_HOOKS} `register_forward_hook` returns a handle for that."


def so_far(sentence: str, name: str, count: int, amount: int) -> str:
    return f"{sentence.format(name)} ({count:,} so far, {size(amount)})."


def has_grown(name: str, count: int, amount: int) -> str:
    return f"{name} has grown to {size(amount)} on the GPU ({counted(count, 'item')})."


def long_graph(name: str, amount: int) -> str:
    return f"{KEEPS_GRAPHS.format(name)} ({size(amount)} so far)."


def kept_by(name: str, is_a_graph: bool) -> str:
    if is_a_graph:
        return f"graphs kept by {name}"
    return f"kept by {name}"


def comprehension(place: SourceLine, has_graphs: bool, amount: int) -> str:
    what = "every result"
    if has_graphs:
        what += " with its autograd graph"
    return f"the comprehension on {place} keeps {what} ({size(amount)})."


def lower_maxlen(maxlen: int, fitting: int) -> str:
    return f"Lower the deque's `maxlen` from {maxlen:,}. About {fitting:,} items fit."


def compute_on_cpu(metric: str) -> str:
    return f"Make {metric} with `compute_on_cpu=True`."


def detach(name: str) -> str:
    return f"Detach {name}, so that it does not keep the graphs of earlier steps."


def drop_retain_graph(name: str) -> str:
    return f"Detach {name} at the start of each step, and drop `retain_graph`."


def trainer_keeps_logits(amount: int) -> str:
    return f"`Trainer` keeps the logits of every batch that it evaluates ({size(amount)})."


def all_would_take(amount: float) -> str:
    return f"All of them would take {size(amount)}."


# A graph that nothing needs

USE_NO_GRAD = "Run it under `torch.no_grad()`."
EVAL_IS_NOT_ENOUGH = "It is in eval mode, but only `torch.no_grad()` stops the graph."
FREEZE_BY_HAND = "Their `requires_grad` is still `True`. Freeze them, with `requires_grad_(False)`."


def needless_graph(name: str, amount: int) -> str:
    return f"{name} builds an autograd graph that nothing needs ({size(amount)})."


def untrained_layers(amount: int) -> str:
    return f"layers that no optimizer trains build a graph ({size(amount)})."


def graph_label(name: str) -> str:
    return f"the graph of {name}"


def freeze(model: str) -> str:
    return f"Freeze `{model}`, which is in no optimizer."


# Memory that PyTorch could not have

PROCESSES_LABEL = "other processes"
LIBRARIES_LABEL = "other libraries in this process"
UNKNOWN_LABEL = "other processes or libraries"
LIFT_THE_LIMIT = "Lift the limit. Ask first, if you did not set it."
WOULD_FIT_IN_ONE_PIECE = (
    "Fragmentation is the cause: the step would fit if that memory were in one piece."
)
COMPACT = "Move the tensors that split the unused memory into pieces."
PAD_BATCHES = "Pad batches to a few fixed sizes, or run the largest first."


def process(pid: int, name: str | None, is_an_orphan: bool) -> str:
    if is_an_orphan:
        return f"a dead process's workers (pid {pid})"
    return f"`{name or 'a process'}` (pid {pid})"


def processes_hold(names: list[str], amount: int) -> str:
    return f"{listed(names)} {_holds(len(names) != 1)} {size(amount)}."


def libraries_hold(names: Sequence[str], amount: int) -> str:
    suspect = listed(names) or "another library"
    return f"{suspect} in this process holds {size(amount)} beside PyTorch."


def something_holds(amount: int) -> str:
    return f"something other than PyTorch's tensors holds over {size(amount)}."


def see_processes(wording: Wording) -> str:
    return f"See who has it with {wording.mention('processes')}."


def park(name: str) -> str:
    return (
        f"Park {name}: run `%gpumem park` there, or press Park beside it in the sidebar. "
        "It keeps its variables."
    )


def end(name: str) -> str:
    return f"End {name}."


def wait(wording: Wording) -> str:
    return f"Wait until they end. {wording.mention('processes')} lists them."


def limited(amount: int) -> str:
    return f"this process is limited to {size(amount)}."


def in_pieces(unused: int, requested: int) -> str:
    return f"{size(unused)} is unused, but in pieces, none of which fits {size(requested)}."


def expand_segments(setting: str) -> str:
    return f"Turn on expandable segments, as {setting} does from the start."


def restart_with(setting: str) -> str:
    return f"Restart with {setting}."


def use_another_gpu(label: str, index: int | None, free: int, wording: Wording) -> str:
    if index is None:
        return f"{label} has {size(free)} free. Restart, and run {wording.mention('pick')} first."
    return f"{label} has {size(free)} free. Use `cuda:{index}`."


# One very large request

UNNAMED_TENSOR = "a tensor"
MATCH_THE_SHAPES = (
    "If the broadcast is a mistake, give both the same shape, as with `.squeeze(-1)`."
)
JOIN_AFTER_THE_LOOP = (
    "Append each part's `.detach().cpu()` to a list, and join them after the loop."
)
COPY_ONE_BATCH = "Take one batch of it at a time. To shuffle, index it with parts of a permutation."
MOVE_ONE_BATCH = "Leave it in CPU RAM, and move one batch at a time."


def broadcast(first: object, second: object, shape: Shape, amount: int) -> str:
    return f"{first} and {second} broadcast to {list(shape)} ({size(amount)})."


def all_pairs_broadcast(first: object, second: object, shape: Shape, amount: int) -> str:
    return f"all pairs of rows of {broadcast(first, second, shape, amount)}"


def all_pairs(first: object, second: object, shape: Shape, amount: int) -> str:
    tensor = f"{list(shape)} ({size(amount)})"
    return f"all pairs of rows of {first} and {second} make one tensor of {tensor}."


def loop_over_parts(name: str) -> str:
    return (
        f"Loop over parts of {name}, from `.split(n)`, and keep only what you need of each result."
    )


def joins_to_itself(tensor: object) -> str:
    return f"{tensor} grows in the loop, and joining needs a second copy of it."


def second_copy(tensor: object, amount: int) -> str:
    return f"one line makes a second copy of {tensor} ({size(amount)})."


def moved_at_once(tensor: object, amount: int) -> str:
    return f"all of {tensor} goes to the GPU at once ({size(amount)})."


def for_logits(shape: Shape) -> str:
    return f"The request was for the logits or another wide output, {list(shape)}."


def for_attention(shape: Shape) -> str:
    return (
        f"The request was for attention scores, {list(shape)}. They grow with the square of the "
        "inputs' length."
    )


# The batch

SMALLER_BATCH = "Use a smaller batch."
SMALLER_BATCH_OR_INPUTS = "Use a smaller batch, or smaller inputs."
SMALLER_INPUTS = "Use smaller inputs: cut them short, scale them down, or work in tiles."
TRAIN_ON_PARTS = "Train on parts of it, from a `DataLoader` or `jupyter_gpumem.micro_batches`."
RUN_ON_PARTS = "Run the model on parts, as in `torch.cat([model(part) for part in x.split(n)])`."
CHECKPOINT = "Recompute activations in the backward pass, with `torch.utils.checkpoint`."


def smaller_batch_with(accumulation: str) -> str:
    return f"{SMALLER_BATCH} `{accumulation}` can make up for it."


def typed_batch(value: int, label: str, place: SourceLine) -> str:
    if label.isidentifier():
        return f"{value:,} (`{label}`, {place})"
    return f"{value:,} ({place})"


def whole_variable(length: int, code: str) -> str:
    return f"{length:,} (all of `{code}` at once)"


def batch_too_large(batch: str, sample_shape: Shape) -> str:
    if sample_shape:
        return f"the batch of {batch} is too large. Each sample has the shape {list(sample_shape)}."
    return f"the batch of {batch} is too large."


def longer_batch(shape: Shape) -> str:
    return f"this batch, {list(shape)}, is far longer than the last one, which ran."


def activation_shapes(now: Shape, before: Shape) -> str:
    return f"Its activations are {list(now)}. The last batch's were {list(before)}."


def activations_do_not_fit(input_shape: Shape, amount: int) -> str:
    what = "one step"
    if input_shape:
        what = f"one input of {list(input_shape)}"
    return f"the activations of {what} do not fit (over {size(amount)})."


# The weights

FILE_GOES_TO_THE_GPU = "the file's tensors are read straight onto the GPU, beside the model."
MAP_LOCATION = 'Read it with `map_location="cpu"`. `load_state_dict` copies from CPU RAM.'
_IN_HALF_PRECISION = "In half precision, the weights take half as much."
CALL_HALF = f"Call `.half()` before you move the model. {_IN_HALF_PRECISION}"
LOAD_IN_HALF = f"Give `from_pretrained` `dtype=torch.float16`. {_IN_HALF_PRECISION}"
SMALLER_MODEL = "Use a smaller or a quantised model, or spread it over several GPUs."
TRAIN_FEWER = (
    "Train fewer weights: freeze layers with `requires_grad_(False)`, or use LoRA adapters."
)


def data_takes(name: str, amount: int, left: int) -> str:
    return f"{name} takes {size(amount)}, and leaves only {size(left)} for the rest."


def keep_data_in_ram(name: str) -> str:
    return f"Keep {name} in CPU RAM, and move one batch at a time to the GPU."


def weights_do_not_fit(amount: int, may_be_more: bool) -> str:
    need = size(amount)
    if may_be_more:
        need = f"over {need}"
    return f"the weights do not fit ({need}), so no batch size will help."


def training_does_not_fit(optimizer: str, has_state: bool, amount: int) -> str:
    what = "the weights and their gradients"
    if has_state:
        what = f"the weights, their gradients and {optimizer}'s state"
    return f"{what} do not fit ({size(amount)}), so no batch size will help."


def one_layer(name: str, share: float) -> str:
    percent = f"{share:.0%}"
    if share > 0.99:
        percent = "over 99%"
    return f"one layer, `{name}`, has {percent} of the weights."


def shrink_layer(name: str) -> str:
    return f"Make `{name}` smaller. If it follows a flatten, pool before that."


def share_the_gpu(amount: int) -> str:
    return f"They share the GPU with {size(amount)} of other tensors that this cell uses."


# What `fix` will do. These phrases follow the command's name.

EFFECTS = {
    "free": "deletes {} (which the rerun makes again)",
    "offload": "moves {} to CPU RAM",
    "detach": "drops the graphs of {}",
    "compact": "copies {} to new blocks",
    "kill": "ends process {}",
}
RUNS_THIS = "runs this."
FREES_THE_ERROR = "frees what the error still holds"
FREES_THE_MEMORY = "frees the memory"
MEASURES_THE_BATCH = "measures the largest batch that fits"
GIVES_THE_CELL = "gives you the corrected cell"


def runs_this(effects: list[str]) -> str:
    if not effects:
        return RUNS_THIS
    return f"{RUNS_THIS} It {listed(effects, 9)}."


def runs(statements: Sequence[str]) -> str:
    return f"runs {quoted(statements)}"


def change_it_yourself(cell: str) -> str:
    return f"Make the change in {cell}, and run your cells from there."


def restore_first(names: Sequence[str]) -> str:
    return f"The failed run has changed {quoted(names)}, so put that back first."


def logs_stay(logs: Sequence[str]) -> str:
    return f"What the failed run has added to {quoted(logs)} stays."


def change_the_file(name: str) -> str:
    return (
        f"Change {name} yourself. Then import it and pass it to `importlib.reload`, and repeat any "
        "`from … import` of it."
    )


def makes_new_models(cell: str, models: Sequence[str]) -> str:
    return f"{cell} must run again, and that makes a new {quoted(models)}."


def leaves_out(last_line: int | None) -> str:
    return f"The rerun leaves out the finished work, which ends with line {last_line}."


def _holds(is_plural: bool) -> str:
    return "hold" if is_plural else "holds"
