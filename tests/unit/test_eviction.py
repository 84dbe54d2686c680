"""The spiller's logic on CPU tensors, where results are real and can be compared bit for bit."""

import math
import random

import pytest
import torch
from support.budget import spilling
from support.machine import MIB
from torch import nn
from torch.utils.checkpoint import checkpoint

from jupyter_gpumem.spilling.operations import describe

aten = torch.ops.aten

OPTIMIZERS = [
    lambda weights: torch.optim.AdamW(weights, foreach=True),
    lambda weights: torch.optim.Adam(weights, fused=True),
    lambda weights: torch.optim.SGD(weights, lr=0.1, momentum=0.9),
    lambda weights: torch.optim.RMSprop(weights, foreach=False),
]


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return x + checkpoint(super().forward, x, use_reentrant=False)


class Noise(nn.Module):
    def forward(self, x):
        return x[:, torch.randperm(x.shape[1])] + torch.randn_like(x)


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0]


WIDTH = 128
LAYERS = [
    lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(inplace=True), nn.Dropout(0.2)),
    lambda: nn.Sequential(nn.Conv1d(16, 16, 3, padding=1), nn.BatchNorm1d(16), nn.GELU()),
    lambda: nn.TransformerEncoderLayer(WIDTH, 4, 256, batch_first=True),
    lambda: Checkpointed(nn.Linear(WIDTH, 256), nn.Dropout(), nn.Linear(256, WIDTH)),
    lambda: Recurrent(WIDTH, WIDTH, batch_first=True),
    Noise,
]


def train(seed):
    """Return every value that a random model's training leaves behind."""
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(500, WIDTH), *[choose(LAYERS)() for _ in range(6)])
    optimizer = choose(OPTIMIZERS)(model.parameters())
    values = []
    for _ in range(3):
        loss = model(torch.randint(500, (16, 16))).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        values.append(loss.detach())
    with torch.inference_mode():
        scores = model.eval()(torch.randint(500, (16, 16)))
        values.append(torch.multinomial(scores.reshape(-1, WIDTH).softmax(-1), 3))
    return [*values, *model.state_dict().values(), torch.get_rng_state()]


@pytest.mark.parametrize("seed", range(8))
def test_training_gives_the_same_bits(seed):
    expected = train(seed)
    with spilling(room=math.inf) as (unlimited, _):
        train(seed)
    room = unlimited.highest // 3
    with spilling(room, net=room // 4) as (budget, spiller):
        values = train(seed)
    assert budget.highest <= room and spiller.shelf.moved > room
    assert all(map(torch.equal, values, expected))


@pytest.mark.parametrize("own_generator", [False, True])
def test_a_random_operation_that_runs_again_draws_the_same_numbers(own_generator):
    def draw():
        torch.manual_seed(0)
        generator = torch.Generator().manual_seed(1) if own_generator else None
        return [torch.randn(MIB // 4, generator=generator) for _ in range(5)]

    with spilling(room=2 * MIB) as (budget, _):
        values = draw()
    assert any(torch.Tag.nondeterministic_seeded in operator.tags for operator in budget.failed)
    assert all(map(torch.equal, values, draw()))


def test_an_operation_that_has_written_is_not_run_again():
    with spilling(room=3 * MIB) as (budget, _):
        norm = nn.BatchNorm1d(256, momentum=0.5)
        x = torch.ones(2048, 256)
        # The stand-in's inputs are not on a GPU, so the spiller sets nothing aside for them.
        with pytest.raises(torch.OutOfMemoryError):
            norm(x)
    assert budget.failed == [aten.native_batch_norm.default]
    assert norm.running_mean.eq(0.5).all()


@pytest.mark.parametrize(
    "operator",
    [
        aten.index_put_.default,
        aten.scatter_reduce_.two,
        aten.add.out,
        aten.cudnn_batch_norm.default,
        aten._native_batch_norm_legit.default,
        aten.instance_norm.default,
        aten._cudnn_rnn.default,
        aten._foreach_add_.List,
        aten.rrelu_with_noise.default,
    ],
)
def test_what_writes_gets_one_try(operator):
    assert not describe(operator).can_run_twice


def test_a_result_larger_than_the_room_stays_in_ram():
    with spilling(room=MIB) as (budget, _):
        x = torch.arange(MIB, dtype=torch.int32) * 2
        assert budget.is_out(x.untyped_storage())
    assert x.equal(torch.arange(0, 2 * MIB, 2, dtype=torch.int32))


def test_a_loop_over_weights_moves_about_the_shortfall():
    """Evicting by age alone would move all of the weights in every round."""
    with spilling(room=16 * MIB, net=2 * MIB) as (_, spiller):
        weights = [torch.ones(512, 512) for _ in range(20)]
        for _ in range(4):
            before = spiller.shelf.moved
            x = torch.ones(1, 512)
            for weight in weights:
                x = x @ weight
    shortfall = 4 * MIB
    assert 2 * shortfall <= spiller.shelf.moved - before <= 4 * shortfall


def test_a_custom_operator_keeps_its_tensors_in_place():
    @torch.library.custom_op("eviction_test::remember", mutates_args=())
    def remember(x: torch.Tensor) -> None:
        addresses.append(x.data_ptr())

    addresses = []
    with spilling(room=3 * MIB, net=MIB) as (_, spiller):
        x = torch.ones(MIB // 4)
        remember(x)
        others = [torch.ones(MIB // 4) for _ in range(8)]
    assert others and spiller.shelf.moved and addresses == [x.data_ptr()]
