"""Random tensors, views, modules and graphs, and all that must stay true of them. Runs in a kernel."""

import contextlib
import gc
import random
import signal
import sys

import torch

import jupyter_gpumem
from jupyter_gpumem import api

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.complex64, torch.int64)
PACKAGE = jupyter_gpumem.__path__[0]


def fresh(rng, dtype=torch.float32, shape=None):
    """The simulator computes nothing, so values are made on the CPU."""
    values = torch.randn(shape or (rng.randint(4, 9), 2 * rng.randint(3, 8))).mul(99).to(dtype)
    if shape or rng.random() < 0.85:
        return values.cuda()
    return values


def view_of(rng, x):
    views = [x.detach, lambda: x[1:], lambda: x[..., ::2], x.conj, lambda: x.expand(2, *x.shape)]
    views += [lambda: x.transpose(0, -1), lambda: x[:0]]
    if x.is_contiguous() and not x.is_conj():
        views.append(lambda: x.detach().view(torch.uint8))
    return rng.choice(views)()


def model(rng):
    made = torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.Linear(6, 6)).cuda()
    made.register_buffer("scale", fresh(rng))
    if rng.random() < 0.5:
        made[1].weight = made[0].weight
    optimizer = torch.optim.Adam(made.parameters())
    for weight in made.parameters():
        weight.grad = fresh(rng, shape=weight.shape)
    optimizer.step()
    return [made, optimizer, made(fresh(rng, shape=(3, 6)).requires_grad_())]


def build(namespace, seed):
    """Add random variables to the namespace, and return their names."""
    rng, found = random.Random(seed), []
    torch.manual_seed(seed)
    for _ in range(rng.randint(6, 14)):
        loose = [value for value in found if isinstance(value, torch.Tensor)]
        kind = rng.choice(["new", "view", "view", "alias", "model", "box", "inference", "sparse"])
        if kind == "new" or not loose:
            found.append(fresh(rng, rng.choice(DTYPES)))
        elif kind == "view":
            found.append(view_of(rng, rng.choice(loose)))
        elif kind == "alias":
            found.append(rng.choice(found))
        elif kind == "model":
            found += model(rng)
        elif kind == "box":
            found.append({"some": rng.choices(found, k=2)})
            found[-1]["itself"] = found[-1]
        elif kind == "sparse":
            found.append([torch.randn(5, 5).to_sparse().cuda()])
        else:
            with torch.inference_mode():
                found.append([fresh(rng)])
    names = [f"v{number}" for number in range(len(found))]
    namespace.update(zip(names, found, strict=True))
    return names


def facts(namespace, names, with_graphs):
    """Objects and storages are numbered as they are met, which shows every sharing."""
    objects, storages, found = {}, {}, []
    pending = [namespace[name] for name in names]
    while pending:
        value = pending.pop()
        is_new = id(value) not in objects
        found.append(objects.setdefault(id(value), (len(objects), value))[0])
        if not is_new:
            continue
        found.append(type(value).__name__)
        if isinstance(value, torch.nn.Module):
            pending += [*value._parameters.values(), *value._buffers.values(), *value.children()]
        elif isinstance(value, torch.optim.Optimizer):
            for weight, state in value.state.items():
                pending += [weight, *state.values()]
        elif isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, list):
            pending += value
        elif isinstance(value, torch.autograd.graph.Node):
            pending += [node for node, _ in value.next_functions if node]
            saved = (getattr(value, name) for name in dir(value) if name.startswith("_saved_"))
            found += [describe(item, storages) for item in saved if torch.is_tensor(item)]
        elif value.is_sparse:
            found += [describe(value._indices(), storages), describe(value._values(), storages)]
        else:
            found += [describe(value, storages), value.is_leaf and value.requires_grad]
            if value.is_leaf and value.grad is not None:
                pending.append(value.grad)
            if with_graphs and value.grad_fn:
                pending.append(value.grad_fn)
    return found


def describe(x, storages):
    storage = x.untyped_storage()
    number = storages.setdefault(storage._cdata, (len(storages), storage))[0]
    layout = x.dtype, x.device, x.shape, x.stride(), x.storage_offset()
    return number, layout, x.is_conj(), x.is_inference(), storage.cpu().tolist()


@contextlib.contextmanager
def counting_calls(interrupt_at=None):
    """Counts the package's calls, and sends a real signal at one of them."""
    calls = []

    def count(frame, event, _):
        name = frame.f_code.co_filename
        if event in ("call", "c_return") and name.startswith(PACKAGE) and "heap" not in name:
            calls.append(1)
            if len(calls) == interrupt_at:
                signal.raise_signal(signal.SIGINT)

    gc.collect()  # Garbage would widen the search, which is slow under a profiler.
    sys.setprofile(count)
    try:
        yield calls
    finally:
        sys.setprofile(None)


def interrupted(action, rng, calls):
    with contextlib.suppress(KeyboardInterrupt), counting_calls(rng.randint(1, calls)):
        action()


def calls_of(action):
    with counting_calls() as calls:
        action()
    return len(calls)


def check_parking(namespace, seed):
    rng, names = random.Random(seed), build(namespace, seed)
    before = facts(namespace, names, with_graphs=True)
    to_park, to_resume = calls_of(api.park), calls_of(api.resume)
    assert facts(namespace, names, with_graphs=True) == before
    for _ in range(4):
        interrupted(api.park, rng, to_park)
        parked = api.account().devices[0].parked
        # Parking is all or nothing. Without the guard, sparse tensors stay.
        assert not parked or api.park(dry_run=True).bytes == 0
        if not parked:
            assert facts(namespace, names, with_graphs=True) == before
            parked = api.park().bytes
        interrupted(api.resume, rng, to_resume)
        assert api.account().devices[0].parked in (0, parked)
        api.resume()
        assert facts(namespace, names, with_graphs=True) == before
    for name in names:
        del namespace[name]


def check_keeping(namespace, seed):
    rng, names = random.Random(seed), build(namespace, seed)
    before = facts(namespace, names, with_graphs=False)

    def keep():
        return api.prepare_release(dry_run=False, keep=True)

    def forget():
        for name in names:
            namespace.pop(name, None)

    to_keep = calls_of(keep)
    for _ in range(3):
        interrupted(keep, rng, to_keep)
    assert facts(namespace, names, with_graphs=False) == before
    if seed % 2:
        api.park()
    assert not keep().lost
    forget()
    to_restore = calls_of(api.restore)
    for _ in range(3):
        forget()
        interrupted(api.restore, rng, to_restore)
        assert sum(name in namespace for name in names) in (0, len(names))
        api.restore()
        assert facts(namespace, names, with_graphs=False) == before
    forget()
