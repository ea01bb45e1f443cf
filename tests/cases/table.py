"""How a case is declared, and the data that cases share."""

from dataclasses import dataclass, field
from math import inf, nan

import torch
from torch import nn

from support import floats

torch.manual_seed(0)
CASES = {}
HALF_TOLERANCE = 4e-3  # four roundings at half precision's 2**-10


@dataclass
class Case:
    model: object
    inputs: tuple
    options: dict = field(default_factory=dict)


def case(*inputs, **options):
    def add(function):
        module_case(function.__name__, function, *inputs, **options)
        return function

    return add


def module_case(name, module, *inputs, **options):
    assert name not in CASES
    CASES[name] = Case(module, inputs, options)


def between(smallest, largest, *others):
    """Options for one float input with dynamic axes, checked at both ends of its range too."""
    also = [[floats(*shape)] for shape in (smallest, largest, *others)]
    return {"min_shapes": [smallest], "max_shapes": [largest], "also": also}


def settled(norm):
    for tensor in (*norm.parameters(), *norm.buffers()):
        if tensor.is_floating_point():
            nn.init.uniform_(tensor, 0.5, 1.5)
    return norm


def integers(*shape, low=-50, high=50, dtype=torch.int64):
    return torch.randint(low, high, shape, dtype=dtype)


BYTES = integers(3, 40, low=0, high=256, dtype=torch.uint8)
LARGE = integers(3, 8, low=-(2**29), high=2**29, dtype=torch.int32) | 1
FLOAT_MAX = torch.finfo(torch.float32).max
AWKWARD_ROWS = torch.tensor(
    [
        [1.0, 7.0, 7.0, 0.0, 0.0],
        [-inf, -inf, -inf, -inf, -inf],
        [inf, inf, inf, inf, inf],
        [nan, nan, nan, nan, nan],
        [inf, nan, 3.0, nan, -inf],
        [1.0, nan, 3.0, 2.0, 0.0],
        [-0.0, 0.0, -1.0, 0.0, -0.0],
        [-inf, -FLOAT_MAX, -inf, -FLOAT_MAX, -inf],
        [FLOAT_MAX, inf, 2.0**100, 2.0**101, -(2.0**100)],
    ]
)
