"""What the user reads while `fit_batch` runs, and when it or `micro_batches` refuses."""

from ..units import size

NO_GPU = "fit_batch needs a GPU, but PyTorch sees none. Run `gpumem doctor` to find out why."
CLEAN_FIRST = (
    "The last error's traceback may hold memory that the trials need. "
    "Run `jupyter_gpumem.clean()` first."
)
NOTHING_ALLOCATED = (
    "The step allocated nothing on a GPU. Check that it runs the model there, on a batch."
)
NO_GROWTH = (
    "The step's memory does not grow with the batch size. "
    "Check that `step(n)` makes a batch of n samples."
)
LAZY_LAYERS = (
    "The model has lazy layers, which the trials would initialise and train. "
    "Call the model once, and then run fit_batch again."
)
NOT_PUT_BACK = (
    "The step changed a tensor that was too large to copy, so that tensor keeps its new values."
)


def cannot_measure(reason: str) -> str:
    return f"fit_batch cannot measure GPU memory: {reason}."


def no_ram_for_copies(shortage: Exception) -> str:
    return f"fit_batch copies the weights and the optimizer's state to undo its trials. {shortage}"


def nothing_fits(has_a_traceback: bool) -> str:
    if has_a_traceback:
        return f"Not even a batch of 1 fits. {CLEAN_FIRST}"
    return "Not even a batch of 1 fits. Use smaller inputs, or a smaller model."


def trial(number: int, batch_size: int, peak: int | None) -> str:
    if peak is None:
        return f"Trial {number}: batch size {batch_size}, out of memory"
    return f"Trial {number}: batch size {batch_size}, peak {size(peak)}"


def answer(batch_size: int, wanted: int | None, steps: int | None, is_training: bool) -> str:
    headline = f"Batch size {batch_size} fits."
    if steps is None or steps == 1:
        return headline
    if is_training:
        return f"{headline} For a batch of {wanted}, accumulate gradients over {steps} steps."
    return f"{headline} At that size, {wanted} samples take {steps} batches."


def no_common_length(lengths: list[int]) -> str:
    rule = "A batch needs tensors that all have the same length in their first dimension."
    if not lengths:
        return f"{rule} This one has none."
    return f"{rule} This one has the lengths {lengths}."


def ambiguous_length(counts: list[int]) -> str:
    return (
        f"The batch could have {' or '.join(map(str, counts))} samples. Stack samples that have "
        "the same shape, and pass separate fields as a tuple or a dict."
    )


def ambiguous_axis(path: str, count: int) -> str:
    return (
        f"{path} has {count} items of {count} each, so either could be the samples. Stack the "
        "samples, or pass the fields as a dict."
    )


def cannot_split(path: str, class_name: str) -> str:
    return f"micro_batches cannot split {path}, which is in a {class_name}. Pass a dict instead."
