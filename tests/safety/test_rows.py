"""The proof that a batch's rows are independent, held against eager."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import Net, as_module, convert, floats, on_device, runner
from torch2trt._driver.opening import opened
from torch2trt._safety.rows import why_rows_may_mix
from torch2trt._tools.entrance import options_for
from torch2trt.trt_module import engine_of

WEIGHTS = torch.arange(16.0).reshape(4, 4).sin()


def obstacle(model, *inputs, **options):
    model, inputs = as_module(model), on_device(list(inputs))
    checked = options_for(model, inputs, options or {"max_batch_size": 4})
    with opened(model, inputs, checked, builds=False) as request:
        assert not request.captured.problems
        return why_rows_may_mix(request.captured, request.ports)


def is_independent(model, x):
    """In eager, at each batch."""
    model, x = as_module(model), on_device(x)
    alone = [model(row[None].clone()) for row in x]
    if any(y.shape[:1] != (1,) for y in alone):
        return False
    pairs = [(model(x[:count].clone()), torch.cat(alone[:count])) for count in range(2, len(x) + 1)]
    return all(a.shape == b.shape and torch.allclose(a.double(), b.double(), atol=1e-3, rtol=1e-2) for a, b in pairs)


def written(x):
    y = torch.zeros_like(x)
    y[:, 1] = x[:, 2]
    return y


INDEPENDENT = {
    "a convolutional network": lambda: nn.Sequential(
        *[nn.Conv1d(4, 4, 3, padding=1, padding_mode="reflect"), nn.BatchNorm1d(4), nn.GroupNorm(2, 4), nn.PReLU()],
        *[nn.InstanceNorm1d(4), nn.Upsample(scale_factor=2), nn.MaxPool1d(2), nn.Flatten(), nn.Linear(16, 3)],
    ),
    "a transformer": lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
    "a class token": lambda: Net(lambda x, w: torch.cat([w[:1].expand(x.shape[0], -1, -1), x], 1)[:, 0], w=WEIGHTS),
    "the batch merged behind another axis": lambda: Net(
        lambda x, w: (x.transpose(0, 1).reshape(-1, 4) @ w).view(4, -1, 4).transpose(0, 1), w=WEIGHTS
    ),
    "ranks": lambda: lambda x: x.gather(2, x.topk(2).indices).softmax(1).flatten(1).argmax(1),
    "a recurrent layer": lambda: Net(lambda x, gru: gru(x)[0], gru=nn.GRU(4, 3, batch_first=True)),
    "a write": lambda: written,
}
MIXING = {
    "a mean": lambda x: x - x.mean(0),
    "a maximum": lambda x: x / x.max(),
    "the batch's size": lambda x: x / x.shape[0],
    "a row's number": lambda x: x * torch.arange(x.shape[0], device=x.device)[:, None, None],
    "a shift": lambda x: F.pad(x, (0, 0, 0, 0, 1, -1)),
    "a flat roll": lambda x: x.roll(1),
    "the first row": lambda x: x + x[:1],
    "a scrambling view": lambda x: x.transpose(0, 1).flatten().view(x.shape),
    "pairs": lambda x: (x[:, 0] @ x[:, 1].T).sum(1),
    "the batch's statistics": lambda x: F.batch_norm(x, None, None, training=True),
    "attention over the batch": lambda x: F.scaled_dot_product_attention(*[x.transpose(0, 1)] * 3).transpose(0, 1),
    "the batch as a width": lambda x: F.avg_pool1d(x.transpose(0, 2), 3, 1, 1).transpose(0, 2),
    "the batch on another axis": lambda x: x.transpose(0, 1),
    "twice the rows": lambda x: x.repeat(2, 1, 1),
    "the batch as time": Net(lambda x, gru: gru(x)[0], gru=nn.GRU(4, 3)),
    "a count": lambda x: x[x > 0],
}


@pytest.mark.parametrize("make", INDEPENDENT.values(), ids=list(INDEPENDENT))
def test_independent_rows_are_proven(make):
    model = make()
    assert is_independent(model, floats(4, 4, 4))
    assert obstacle(model, floats(2, 4, 4)) == ""


@pytest.mark.parametrize("model", MIXING.values(), ids=list(MIXING))
def test_rows_that_mix_are_not(model):
    assert not is_independent(model, floats(4, 4, 4))
    assert obstacle(model, floats(2, 4, 4))


def test_the_line_that_mixes_is_named():
    assert "x - x.mean(0)" in obstacle(MIXING["a mean"], floats(2, 3))


def test_other_axes_may_be_dynamic_and_inputs_share_the_batch():
    shapes = {"min_shapes": [(1, 2, 4)] * 2, "max_shapes": [(4, 9, 4)] * 2}
    x = floats(2, 3, 4)
    assert obstacle(lambda a, b: (a + b).flatten(0, 1).softmax(1).view(a.shape).mean(1), x, x + 1, **shapes) == ""
    assert obstacle(lambda a, b: (a.flatten(0, 1) + b.transpose(0, 1).flatten(0, 1)).view(a.shape), x, x + 1, **shapes)


def test_a_batch_must_start_at_one():
    assert "max_batch_size" in obstacle(torch.neg, floats(2, 3), min_shapes=[(2, 3)], max_shapes=[(4, 3)])


STEPS = [
    lambda x, a, b: x.transpose(a, b),
    lambda x, a, b: x.transpose(a, b).flatten().view(x.shape),
    lambda x, a, b: x.flatten(0, 1).flip(a % 2).reshape(x.shape),
    lambda x, a, b: x.flatten().view(x.shape[1], x.shape[0], -1),
    lambda x, a, b: x.cumsum(a),
    lambda x, a, b: x.softmax(a),
    lambda x, a, b: x + x.amax(a, keepdim=True),
    lambda x, a, b: x.sort(a).values.roll(1, b),
    lambda x, a, b: torch.cat([x, -x], a),
    lambda x, a, b: x.repeat([1 + (axis == a) for axis in range(3)]),
    lambda x, a, b: x * x.roll(1, a),
]


def test_what_is_proven_of_random_programs_holds_in_eager():
    draw, proven = random.Random(0), 0
    for _ in range(30):
        steps = [(draw.choice(STEPS), draw.randrange(3), draw.randrange(3)) for _ in range(2)]

        def program(x, steps=steps):
            for step, a, b in steps:
                x = step(x, a, b)
            return x

        if not obstacle(program, floats(2, 4, 2)):
            proven += 1
            assert is_independent(program, floats(4, 4, 2)), steps
    assert proven >= 5


def test_a_row_of_the_engine_is_untouched_by_its_neighbours():
    converted = convert(INDEPENDENT["ranks"](), floats(2, 4, 4), max_batch_size=4)
    assert engine_of(converted).signature.mixes_rows == ""
    run, x = runner(converted), on_device(floats(4, 4, 4))
    assert torch.equal(run(x), torch.cat([run(row[None].clone()) for row in x]))
