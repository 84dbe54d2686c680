"""Cells that need more than the GPU has, and a way to leave them only so much room."""

import json
import textwrap

# This takes memory from the driver, as another process would, until only so much is left.
LEAVE_ROOM = """
import ctypes
cudart = ctypes.CDLL(None)
def leave_room(mib=None, ballast=ctypes.c_void_p()):
    if ballast.value:
        cudart.cudaFree(ballast)
        ballast.value = None
    gc.collect(); torch.cuda.empty_cache()
    if mib is not None:
        extra = torch.cuda.mem_get_info()[0] + reserved_on_the_gpu() - int(mib * 2**20)
        assert cudart.cudaMalloc(ctypes.byref(ballast), ctypes.c_size_t(extra)) == 0
def reserved_on_the_gpu():
    gpu = __import__("jupyter_gpumem").account().devices[torch.cuda.current_device()]
    return gpu.allocated + gpu.cached
"""


def spill(kernel, cell):
    """Run the cell under `%%gpuspill`, and return the report."""
    lines = textwrap.dedent(cell).strip("\n")
    return json.loads(kernel.run(f"%%gpuspill --json\n{lines}").stdout.splitlines()[-1])


# `fill` makes 640 MiB that the GPU has no room for. Copies are real on the simulator, so it marks
# the start of each tensor from the CPU.
HELPERS = """
def marked(number):
    tensor = torch.empty(2**22, dtype=torch.int32, device="cuda")
    tensor[:4096].copy_(torch.arange(4096, dtype=torch.int32) + number)
    return tensor
def fill(count=40): return [marked(number) for number in range(count)]
def intact(tensors):
    starts = [tensor[:4096].cpu() for tensor in tensors]
    return all(start.equal(torch.arange(4096, dtype=torch.int32) + n) for n, start in enumerate(starts))
def address(tensor): return torch._C.TensorBase.data_ptr(tensor)
def train(batch, steps=2):
    model = nn.Sequential(*[nn.Sequential(nn.Linear(1024, 1024, device="cuda"), nn.LayerNorm(1024, device="cuda"), nn.Dropout()) for _ in range(8)])
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        model(torch.empty(batch, 1024, device="cuda")).sum().backward()
        optimizer.step(); optimizer.zero_grad()
"""
ROOM = 400


def make_tight(kernel, room=ROOM):
    kernel.run(f"{LEAVE_ROOM}{HELPERS}leave_room({room})")
    return kernel
