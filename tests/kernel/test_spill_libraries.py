"""Real libraries run unchanged under `%%gpuspill`, and a diagnosis offers it where it helps."""

import pytest
from support.machine import Machine
from support.remedies import LIBRARY_SETTINGS, follow
from support.spilling import spill

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.simulated,
    pytest.mark.long,
    pytest.mark.libraries,
    pytest.mark.since_torch(2, 10),
]

# These weights are never written, so the simulator has nothing to copy.
GPT = """
import transformers
with torch.device("meta"):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=4, vocab_size=8000))
model.to_empty(device="cuda").tie_weights()
tokens = torch.ones(16, 256, dtype=torch.long)
"""
CELLS = {
    "Trainer": GPT
    + """
arguments = transformers.TrainingArguments("out", report_to=[], per_device_train_batch_size=8, save_strategy="no")
transformers.Trainer(model, arguments, train_dataset=[{"input_ids": t, "labels": t} for t in tokens]).train()
""",
    "Lightning": GPT
    + """
import lightning
class Tuner(lightning.LightningModule):
    def __init__(self): super().__init__(); self.model = model
    def training_step(self, tokens, _): return self.model(tokens, labels=tokens).loss
    def configure_optimizers(self): return torch.optim.AdamW(self.parameters())
fitter = lightning.Trainer(max_epochs=1, devices=1, logger=False, enable_checkpointing=False, precision="16-mixed")
fitter.fit(Tuner(), torch.utils.data.DataLoader(tokens, 8, num_workers=1))
""",
    "from_pretrained": """
import transformers
earlier = mib(800); earlier.data_ptr()
model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", device_map="cuda")
model(torch.ones(1, 16, dtype=torch.long, device="cuda"));
""",
    "diffusers": """
import diffusers
with torch.device("meta"):
    unet = diffusers.UNet2DModel(sample_size=64)
diffusers.DDIMPipeline(unet.to_empty(device="cuda"), diffusers.DDIMScheduler())(batch_size=4, num_inference_steps=2, output_type="np")
""",
    "fastai": """
from fastai.vision.all import DataLoaders, Learner, MSELossFlat, xresnet18
data = [(torch.zeros(3, 160, 160), torch.zeros(1))] * 256
Learner(DataLoaders.from_dsets(data, data[:8], bs=128, num_workers=0, device="cuda"), xresnet18(n_out=1), MSELossFlat()).fit(1)
""",
}


@pytest.fixture(scope="module")
def _kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spill")
    machine = Machine(folder, SIMGPU_STALE_ADDRESSES=1, SIMGPU_MIB=1500, **LIBRARY_SETTINGS)
    yield machine.kernel()
    machine.close()


@pytest.fixture
def tight(_kernel):
    yield _kernel
    _kernel.run("torch.cuda.synchronize()")
    _kernel.reset()


WIDE = "nn.Sequential(*[nn.Linear(4096, 4096, device='cuda') for _ in range({})])"


@pytest.mark.parametrize(
    "cells",
    [
        [f"model = {WIDE.format(16)}\nout = model(torch.empty(1, 4096, device='cuda'))"],
        [
            f"model = {WIDE.format(5)}; optimizer = torch.optim.AdamW(model.parameters())",
            "%%time\nfor _ in range(2):\n    model(torch.empty(1, 4096, device='cuda')).sum().backward()\n    optimizer.step()",
        ],
        ["points = torch.empty(17000, 8, device='cuda')", "out = torch.cdist(points, points)"],
    ],
    ids=["weights", "optimizer", "all pairs"],
)
def test_fix_spills_when_it_knows_nothing_better(tight, cells):
    for cell in cells:
        failed = tight.run(cell, check=False)
    assert "+ %%gpuspill" in failed.text.partition("Or:")[0]
    fixed, output = follow(tight)
    assert [cell["source"] for cell in fixed["cells"]] == [f"%%gpuspill\n{cells[-1]}"]
    assert output.status == "ok" and "Spilled into CPU RAM" in output.text


def test_a_rerun_collects_nothing_twice_and_adds_no_gradient_twice(tight):
    tight.run("layer, seen = nn.ReLU(), {'a': []}")
    tight.run("layer.register_forward_hook(lambda _, __, out: seen['a'].append(out));")
    tight.run(
        "for _ in range(8): layer(rows(150))\ntorch.cat(seen['a'][:1]) + rows(150);", check=False
    )
    assert follow(tight, offers(tight).index(True) + 1)[1].status == "ok"
    assert tight.value("len(seen['a'])") == 8
    tight.run("%gpumem free seen")

    tight.run(f"model = {WIDE.format(5)}; optimizer = torch.optim.Adam(model.parameters())")
    step = "model(rows(1).view(-1, 4096)).sum().backward(); optimizer.step(); optimizer.zero_grad()"
    tight.run(step, check=False)
    tight.run("%gpumem fix")
    assert tight.value("all(weight.grad is None for weight in model.parameters())")


def offers(kernel):
    remedies = kernel.json("explain")["remedies"]
    return ["%%gpuspill" in str(remedy["edits"]) for remedy in remedies]


def test_it_comes_after_a_remedy_that_fix_can_carry_out(tight):
    tight.run(f"model = {WIDE.format(2)}")
    tight.run("data = torch.empty(32768, 4096)")
    tight.run("for x in data.split(16384): model(x.cuda()).sum().backward()", check=False)
    assert not offers(tight)[0] and offers(tight)[-1]


@pytest.mark.parametrize(
    "cell",
    [
        "guess, truth = torch.empty(17000, 1, device='cuda'), torch.empty(17000, device='cuda')\nerrors = guess - truth",
        "mib(2**24)",
        "outs = []\nfor step in range(100_000): outs.append(mib(16))",
    ],
    ids=["broadcast", "one request", "growth"],
)
def test_it_is_not_offered_for_a_mistake_or_beyond_the_ram(tight, cell):
    tight.run(cell, check=False)
    assert offers(tight) and not any(offers(tight))


@pytest.mark.parametrize(
    "library", [*list(CELLS)[:-1], pytest.param("fastai", marks=pytest.mark.slow)]
)
def test_a_library_runs_unchanged(tight, library):
    report = spill(tight, CELLS[library])
    assert report["need"] > report["room"] and report["moved"]
