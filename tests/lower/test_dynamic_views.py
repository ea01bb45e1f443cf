"""Seeded programs that move data about with dynamic shapes, in and out of TensorRT's graph compiler."""

import random

import pytest
import torch
import torch.nn.functional as F

from support import assert_matches_eager, floats

SHAPE, STEPS = (3, 4, 5, 6), 5


def compiled(x, axis=None):
    """A selection draws the layers around it into the compiler."""
    return torch.where(x > 0.5, -x, x)


def pooled(x, axis=None):
    """Pooling ends a compiled region."""
    return F.max_pool2d(x, 3, 1, 1)


def along(axis, index):
    return (*[slice(None)] * axis, index)


def assigned(x, axis):
    y = x.clone()
    y[along(axis, 0)] = compiled(x)[along(axis, -1)]
    return y


MOVES = {
    "compiled": compiled,
    "pooled": pooled,
    "joined": lambda x, axis: torch.cat([x, compiled(x)], axis),
    "joined to a part": lambda x, axis: torch.cat([compiled(x)[along(axis, slice(1))], x], axis),
    "joined as bools": lambda x, axis: torch.where(torch.cat([x > 0, x < 1], axis), 1.0, -1.0),
    "stacked": lambda x, axis: torch.stack([x, compiled(x)], axis + 1).flatten(axis, axis + 1),
    "padded": lambda x, axis: F.pad(x, (0, 0) * (3 - axis) + (1, 2), value=1),
    "stepped": lambda x, axis: x[along(axis, slice(None, None, 2))],
    "last": lambda x, axis: x[along(axis, slice(-1, None))],
    "first repeated": lambda x, axis: x[along(axis, slice(1))].expand_as(x),
    "assigned": assigned,
    "flipped": lambda x, axis: x.flip(axis),
    "rolled": lambda x, axis: x.roll(1, axis),
    "transposed": lambda x, axis: x.transpose(2, 3),
    "largest": lambda x, axis: x.amax(axis, keepdim=True),
}


def with_dynamic(axes, *fixed):
    low, high = ([n + change * (axis in axes) for axis, n in enumerate(SHAPE)] for change in (-2, 3))
    shapes, also = [x.shape for x in fixed], [[floats(*shape), *fixed] for shape in (low, high)]
    return {"min_shapes": [low, *shapes], "max_shapes": [high, *shapes], "also": also}


@pytest.mark.parametrize("seed", range(30))
def test_a_random_program(seed):
    rng = random.Random(seed)
    steps = [(rng.choice(list(MOVES)), rng.randrange(4)) for _ in range(STEPS)]
    shown, axes = rng.randrange(STEPS), rng.choice([[0], [2], [3], [0, 3], [0, 2, 3]])
    print(steps, "also returning step", shown, "with the dynamic axes", axes)

    def forward(x):
        values = [compiled(x)]
        for name, axis in steps:
            values.append(MOVES[name](values[-1], axis))
        return values[shown], values[-1]

    assert_matches_eager(forward, floats(*SHAPE), tolerance=0, **with_dynamic(axes))


ENDINGS = {
    "joined": lambda x, table: [torch.cat([compiled(x), compiled(-x)], axis) for axis in range(4)],
    "joined and pooled": lambda x, table: pooled(torch.cat([compiled(x), compiled(-x)], 1)),
    "padded and pooled": lambda x, table: pooled(F.pad(compiled(x), (1, 2))),
    "padded bools": lambda x, table: F.pad(x > 0, (1, 1)),
    "a fixed tensor cut to a length": lambda x, table: compiled(table).sum(1)[: x.shape[0]],
    "the same with more axes": lambda x, table: compiled(table).sum(1).view(1, 9, 1)[:, 1 : x.shape[0] + 1 : 2],
    "the same for bools": lambda x, table: (table > 0)[x.shape[0] :],
    "a fixed tensor repeated": lambda x, table: compiled(table).expand(x.shape[0], 9, 4),
    "the same along a later axis": lambda x, table: compiled(table).sum(1).view(1, 9, 1).expand(2, 9, x.shape[3]),
    "the same pooled": lambda x, table: pooled(compiled(table).expand(x.shape[0], 2, 9, 4)),
    "constants repeated": lambda x, table: (x.new_ones(x.shape, dtype=torch.bool), x.new_ones(x.shape), compiled(x)),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_a_view_at_the_end_of_a_compiled_region(name):
    table = floats(9, 4)
    assert_matches_eager(ENDINGS[name], floats(*SHAPE), table, **with_dynamic([0, 3], table))
