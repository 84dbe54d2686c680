"""Keep `torch.compile` from taking a tracer's code for a part of the function that it follows."""

import sys
from collections.abc import Callable


def call(function: Callable[..., None], *arguments: object) -> None:
    switch = getattr(sys.modules.get("torch._C._dynamo.eval_frame"), "set_eval_frame", None)
    if switch is None:
        return function(*arguments)
    compiler = switch(None)
    try:
        return function(*arguments)
    finally:
        switch(compiler)
