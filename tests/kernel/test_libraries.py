"""Real libraries: healthy use draws no warning, and their leftovers are named and freed."""

import json
import os
import re

import pytest
from support.machine import MIB, Machine

pytestmark = [pytest.mark.cuda, pytest.mark.libraries, pytest.mark.long]

ONE_CARD = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]


@pytest.fixture(scope="module")
def notebook(tmp_path_factory, _shared_kernel):
    _shared_kernel.close()  # a real card needs the room
    machine = Machine(
        tmp_path_factory.mktemp("libraries"),
        CUDA_VISIBLE_DEVICES=ONE_CARD,
        HF_HUB_DISABLE_PROGRESS_BARS=1,
        USE_HUB_KERNELS=0,
    )
    yield machine.kernel()
    machine.close()


def run_healthy(kernel, cell):
    kernel.run(cell)
    record = kernel.last_cell()
    assert record["devices"] and record["warnings"] == []


def recover(kernel, named, at_least):
    """Delete `model` in vain, then follow the fixes until the card is clear."""
    output = kernel.run(
        "del model; gc.collect(); torch.cuda.empty_cache(); torch.cuda.empty_cache()"
    )
    answer = kernel.json("why")
    assert answer["holders"][0]["path"].startswith(named), output.text
    assert answer["holders"][0]["bytes"] > at_least * MIB and answer["unexplained"] < 70 * MIB
    for _ in range(4):
        holders = [h for h in kernel.json("why")["holders"] if h["bytes"] > MIB]
        if not holders:
            return
        before = kernel.allocated()
        kernel.run(holders[0]["fix"])
        assert before - kernel.allocated() == pytest.approx(holders[0]["frees"], abs=2 * MIB)
    raise AssertionError(f"still held: {holders}")


def test_a_pipeline_and_text_generation(notebook):
    run_healthy(notebook, """
        import transformers
        name = "distilbert/distilgpt2"
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name).cuda()
        pipe = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, device=0)
        features = transformers.pipeline("feature-extraction", model=model, tokenizer=tokenizer, device=0)
        vectors = features("The card is full"); del features
    """)  # fmt: skip
    # `generate` branches on computed values, which the simulator does not have.
    run_healthy(notebook, """
        tokens, cache = tokenizer("The card is", return_tensors="pt").input_ids.cuda(), None
        with torch.no_grad():
            for _ in range(300):
                step = model(tokens, past_key_values=cache, use_cache=True)
                tokens, cache = step.logits[:, -1:].argmax(-1), step.past_key_values
        del step, cache
    """)  # fmt: skip
    recover(notebook, "pipe", 300)


@pytest.mark.needs(mib=2600)
def test_trainer(notebook):
    run_healthy(notebook, """
        import transformers
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        data = [{"input_ids": torch.arange(64), "labels": torch.arange(64)}] * 80
        arguments = transformers.TrainingArguments("out", report_to=[], save_strategy="no", disable_tqdm=True)
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        trainer.train();
    """)  # fmt: skip
    recover(notebook, "trainer", 900)


@pytest.mark.needs(mib=3600)
def test_the_loss_makes_a_trainers_peak(notebook):
    """The model's own forward() has the log-probabilities, and the backward pass two gradients."""
    notebook.run("""
        import transformers
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=2))
        data = [{"input_ids": torch.arange(256), "labels": torch.arange(256)}] * 16
        arguments = transformers.TrainingArguments("out", report_to=[], save_strategy="no", disable_tqdm=True)
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
    """)
    text = notebook.run("%%gpuwatch --layers\ntrainer.train();").text
    layers = text.split("Weights, gradients, state\n")[1]
    assert re.match(r" +44\d MiB +\d+% +transformer.wte +Embedding → \[8, 256, 768\]", layers), text
    assert re.search(r"39\d MiB +\d+% +GPT2LMHeadModel +The model: tensors made in its", layers), (
        text
    )
    assert re.search(r"[78]\d\d MiB +\d+% +In no layer", layers), text
    assert "transformer.h.*.mlp.c_fc" in layers
    notebook.run("del trainer, model; gc.collect(); torch.cuda.empty_cache()")


@pytest.mark.simulated
def test_trainer_on_two_cards(machine):
    kernel = machine.kernel(SIMGPU_MIB="8192,8192", USE_HUB_KERNELS=0)
    kernel.run("""
        import transformers
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1))
        def make(n):
            data = [{"input_ids": torch.arange(512), "labels": torch.arange(512)}] * 4 * n
            arguments = transformers.TrainingArguments("out", per_device_train_batch_size=n, report_to=[], save_strategy="no", num_train_epochs=1)
            return transformers.Trainer(model, arguments, train_dataset=data)
        trainer = make(1)
    """)  # fmt: skip
    warning = kernel.run("trainer.train();").text
    assert "Trainer uses DataParallel whenever" in warning and "Balanced" not in warning
    kernel.run("%gpumem offload trainer model")
    assert "%gpumem resume" in kernel.run("trainer.train()", check=False).text
    kernel.run("%gpumem resume")
    assert "the batch of 64 (`n`" in kernel.run("make(64).train()", check=False).text


def test_lightning(notebook):
    run_healthy(notebook, """
        import lightning
        class Net(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer, self.outputs = nn.Linear(4096, 4096), []
            def training_step(self, x, index):
                y = self.layer(x)
                self.outputs.append(y.detach())
                return y.sum()
            def configure_optimizers(self): return torch.optim.Adam(self.parameters())
        model = Net()
        fitter = lightning.Trainer(max_epochs=1, accelerator="gpu", devices=1, logger=False,
                                   enable_checkpointing=False, enable_progress_bar=False)
        fitter.fit(model, torch.utils.data.DataLoader(torch.zeros(8192, 4096), 512))
    """)  # fmt: skip
    recover(notebook, "fitter", 120)


def watch_the_peak(kernel, body, flags=""):
    output = kernel.run(f"%%gpuwatch --json {flags}\n{body}")
    report = json.loads(output.stdout[output.stdout.index("{") :])
    return report["devices"][0]["at_peak"]


def weights_by_layer(at_peak):
    return {layer["name"]: round(layer["weights"] / MIB) for layer in at_peak["layers"]}


def test_layers_have_their_weights_although_lightning_moves_them_to_the_cpu(notebook):
    notebook.run("""
        import lightning
        class Net(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.encoder, self.head = nn.Linear(1024, 4096), nn.Linear(4096, 2048)
            def training_step(self, x, index): return self.head(self.encoder(x)).sum()
            def configure_optimizers(self): return torch.optim.Adam(self.parameters())
        def fit(model):
            fitter = lightning.Trainer(max_epochs=1, accelerator="gpu", devices=1, logger=False,
                                       enable_checkpointing=False, enable_progress_bar=False,
                                       enable_model_summary=False)
            fitter.fit(model, torch.utils.data.DataLoader(torch.zeros(32, 1024), 8))
        model = Net()
    """)
    for body in ("fit(model)", "fit(Net())"):
        weights = weights_by_layer(watch_the_peak(notebook, body, "--layers"))
        # Each weight has a gradient and two tensors of Adam's state.
        assert weights == {"encoder": 4 * 16, "head": 4 * 32}, body
    notebook.run("del model; gc.collect(); torch.cuda.empty_cache()")


@pytest.mark.slow
def test_fastais_optimizer_state(machine):
    kernel = machine.kernel(CUDA_VISIBLE_DEVICES=ONE_CARD)
    kernel.run("""
        from fastai.basics import DataLoaders, Learner, MSELossFlat
        data = [(torch.zeros(1024), torch.zeros(2048))] * 32
        loaders = DataLoaders.from_dsets(data, data, bs=8, num_workers=0, device=torch.device("cuda"))
        model = nn.Sequential(nn.Linear(1024, 4096), nn.Linear(4096, 2048)).cuda()
        learn = Learner(loaders, model, loss_func=MSELossFlat())
        def fit():
            with learn.no_logging(): learn.fit(1)
    """)
    # The state is gone by the end, then it is new, and then it is from an earlier cell.
    for body in ("fit(); learn.opt.clear_state()", "fit()", "fit()"):
        at_peak = watch_the_peak(kernel, body, "--layers")
        assert round(at_peak["roles"]["optimizer_state"] / MIB) == 2 * (16 + 32), body
        assert weights_by_layer(at_peak) == {"0": 4 * 16, "1": 4 * 32}, body


def test_torch_compile(notebook):
    run_healthy(notebook, """
        model = nn.Sequential(nn.Linear(4096, 4096), nn.GELU(), nn.Linear(4096, 4096)).cuda()
        fast = torch.compile(model, backend="aot_eager")
        for _ in range(20):
            fast(torch.ones(256, 4096, device="cuda")).sum().backward()
    """)  # fmt: skip
    graphs = "torch._dynamo.utils.counters['stats']['unique_graphs']"
    before = notebook.value(graphs)
    cell = "%%gpuwatch --lines --layers\nout = fast(torch.ones(256, 4096, device='cuda')).sum()"
    assert "activations" in notebook.run(cell).text and notebook.value(graphs) == before
    recover(notebook, "fast", 250)


@pytest.mark.needs(mib=2600)
def test_fine_tuning_goes_on_after_a_release(machine):
    old = machine.kernel(CUDA_VISIBLE_DEVICES=ONE_CARD)
    old.run("""
        import transformers
        tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=48))
        data = [{"input_ids": torch.arange(16), "labels": torch.arange(16)}] * 16
        arguments = transformers.TrainingArguments("out", report_to=[], save_strategy="no", fp16=True)
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        trainer.train(); before = model.lm_head.weight.detach().cpu().view(torch.int32)
        %gpumem park
    """)
    assert old.allocated() == 0 and old.json("release --keep --dry-run")["lost"] == []
    old.run("%gpumem release --keep", check=False)
    new = machine.kernel(torch=False, CUDA_VISIBLE_DEVICES=ONE_CARD)
    assert new.json("restore")["skipped"] == []
    assert new.value("torch.equal(model.lm_head.weight.detach().cpu().view(torch.int32), before)")
    assert new.value("trainer.model is model and model.lm_head.weight is model.transformer.wte.weight")  # fmt: skip
    new.run("assert tokenizer('card').input_ids and trainer.train().global_step == 6")


def test_accelerate_still_accumulates_after_a_release(machine):
    old = machine.kernel(CUDA_VISIBLE_DEVICES=ONE_CARD)
    old.run("""
        import accelerate
        accelerator, net, steps = accelerate.Accelerator(gradient_accumulation_steps=4), nn.Linear(8, 8), []
        optimizer = torch.optim.SGD(net.parameters())
        optimizer.register_step_post_hook(lambda *_: steps.append(1))
        net, optimizer = accelerator.prepare(net, optimizer)
        def epoch():
            for x in torch.ones(16, 8).cuda():
                with accelerator.accumulate(net): accelerator.backward(net(x).sum()); optimizer.step()
        epoch()
    """)
    old.run("%gpumem release --keep", check=False)
    new = machine.kernel(torch=False, CUDA_VISIBLE_DEVICES=ONE_CARD)
    new.run("%gpumem restore\nepoch()")
    assert new.value("len(steps)") == 8
