"""`why` in notebooks with real libraries and models."""

from statistics import median

from support.machine import MIB, Machine
from support.remedies import LIBRARY_SETTINGS

from .tools import Rows, inside_ms

GPT = """
import transformers
model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").cuda()
tokens = torch.ones(4, 128, dtype=torch.long, device="cuda")
"""
TRAIN = """
data = [{"input_ids": torch.arange(64), "labels": torch.arange(64)}] * 32
arguments = transformers.TrainingArguments("out", report_to=[], save_strategy="no")
trainer = transformers.Trainer(model, arguments, train_dataset=data)
trainer.train(); del model
"""
LORA = """
import peft
model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
"""
ENCODER = """
import sentence_transformers
encoder = sentence_transformers.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
vectors = encoder.encode(["The card is full"] * 256, convert_to_tensor=True)
"""
LIGHTNING = """
import lightning
class Tuner(lightning.LightningModule):
    def __init__(self, model):
        super().__init__(); self.model, self.logits = model, []
    def training_step(self, tokens, _):
        output = self.model(tokens, labels=tokens); self.logits.append(output.logits.detach())
        return output.loss
    def configure_optimizers(self): return torch.optim.AdamW(self.parameters())
fitter = lightning.Trainer(max_epochs=1, devices=1, logger=False, enable_checkpointing=False)
fitter.fit(Tuner(model), torch.utils.data.DataLoader(torch.ones(32, 64, dtype=torch.long), 4))
del model
"""
NOTEBOOKS = {
    "distilgpt2, after `Trainer.train()`": GPT + TRAIN,
    "The same, with LoRA": GPT + LORA + TRAIN,
    "distilgpt2, 8 losses with their graphs": GPT
    + "losses = [model(tokens, labels=tokens).loss for _ in range(8)]",
    "distilgpt2 under Lightning, keeping its logits": GPT + LIGHTNING,
    "all-MiniLM-L6-v2, after `encode`": ENCODER,
}


def run(machine: Machine) -> Rows:
    yield ["Notebook", "Allocated", "Explained", "First holder", "`why`", "Against `gc.collect()`"]
    for label, cell in NOTEBOOKS.items():
        kernel = machine.kernel(**LIBRARY_SETTINGS)
        kernel.run(cell)
        found, allocated = kernel.json("why"), kernel.allocated()
        unknown = sum(p["bytes"] for p in found["unexplained_parts"] if p["reason"] != "cublas")
        times = [
            (inside_ms(kernel, "%gpumem why"), inside_ms(kernel, "gc.collect()")) for _ in range(3)
        ]
        yield [
            label,
            f"{allocated / MIB:.0f} MiB",
            f"{1 - unknown / allocated:.1%}",
            f"`{found['holders'][0]['path']}`",
            f"{median(ms for ms, _ in times):.0f} ms",
            f"{median(ms / full for ms, full in times):.2f}×",
        ]
        machine.close()
