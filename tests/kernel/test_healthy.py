"""Ordinary workflows draw no warning. The simulator computes nothing, so `pace` stands in for
the time that a step would take."""

import pytest

pytestmark = pytest.mark.long

SET_UP = """
def pace(steps, seconds=3.0):
    for step in range(steps):
        yield step
        time.sleep(seconds / steps)
def mlp(width=2048): return nn.Sequential(*(nn.Linear(width, width) for _ in range(4))).cuda()
def train(model, batches, optimizer=None, **autocast):
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    for x in batches:
        optimizer.zero_grad()
        with torch.autocast("cuda", enabled=bool(autocast)):
            loss = model(x).square().mean()
        time.sleep(0.01)
        loss.backward(); optimizer.step()
        yield loss.item()
def batch(n, width=2048): return torch.randn(n, width, device="cuda")
"""
WORKFLOWS = {
    "adam": "log = list(train(mlp(), (batch(4096) for _ in pace(100))))",
    "varying-batches": """
        import random; random.seed(0)
        log = list(train(mlp(), (batch(random.randrange(64, scaled(30_000))) for _ in pace(100))))
    """,
    "warm-up-of-the-batch-size": """
        log = list(train(mlp(), (batch(min(16_000, 400 * (i + 1))) for i in pace(100)), on=True))
    """,
    "layer-by-layer": """
        model = nn.Sequential(*(nn.Linear(4096, scaled(4096), device="cuda").half() for _ in pace(120, 4)))
    """,
    "one-slow-forward-pass": """
        class Slow(nn.Tanh):
            def forward(self, x): time.sleep(0.03); return (x * 2 * 2 * 2 * 2 * 2 * 2).tanh()
        nn.Sequential(*[Slow()] * 120)(rows(scaled(25)).requires_grad_()).sum().backward()
    """,
    "one-slow-forward-pass-that-is-kept": """
        class Slow(nn.Tanh):
            def forward(self, x): time.sleep(0.03); return (x * 2 * 2 * 2 * 2 * 2 * 2).tanh()
        output = nn.Sequential(*[Slow()] * 120)(rows(scaled(30)).requires_grad_()); time.sleep(1)
    """,
    "weights-into-a-dict": "state = {i: mib(scaled(100)) for i in pace(40, 4)}",
    "embeddings-that-fit": """
        model = mlp().eval()
        with torch.no_grad():
            embeddings = torch.cat([model(batch(2048))[:32].clone() for _ in pace(150, 4)])
    """,
    "convolutions-with-a-loader": """
        model = nn.Sequential(nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.ReLU()).cuda()
        loader = torch.utils.data.DataLoader(torch.zeros(640, 3, 64, 64), 32, num_workers=1)
        log = [list(train(model, (x.cuda() for x in loader))) for epoch in pace(3, 1)]
    """,
    "sweep-that-tidies-up": """
        for width in (768, 1536, 2304, 3072):
            model = mlp(width)
            log = list(train(model, (batch(512, width) for _ in pace(10, 0.7))))
            del model; gc.collect(); torch.cuda.empty_cache()
    """,
}


@pytest.mark.parametrize("name", WORKFLOWS)
def test_no_warning(kernel, name):
    kernel.run(SET_UP)
    kernel.run(WORKFLOWS[name])
    cell = kernel.last_cell()
    assert cell["devices"][0]["peak"] > 2**24 and cell["warnings"] == []
