"""An error lists each cause once, with a count, and still names every line."""

import torch
from torch import nn

from support import assert_points_at, floats, refusal


class Digamma(nn.Module):
    def forward(self, x):
        return torch.digamma(x)


def stack(activation):
    return nn.Sequential(*(part for width in range(3, 9) for part in (nn.Linear(width, width + 1), activation())))


def test_one_line_at_many_shapes():
    message = refusal(stack(Digamma), floats(2, 3))
    assert message.startswith("1 operation")
    assert message.count("has no converter") == message.count("torch.digamma(x)") == message.count("(6 times)") == 1


def test_one_refusal_at_many_shapes():
    message = refusal(lambda x: [x[:end] ** x[:end] for end in range(2, 7)], torch.arange(7))
    assert message.count("exponent must be") == message.count("(5 times)") == 1


def test_one_dtype_through_a_whole_model():
    message = refusal(lambda x: x.to(torch.float8_e5m2)[1:].t().float(), floats(2, 3))
    assert message.startswith("1 operation")
    assert message.count("computes with float8_e5m2") == 1
    assert_points_at(message, "x.to(torch.float8_e5m2)")


def test_one_op_at_many_lines_names_them_all_and_hides_no_other():
    def forward(x):
        x = x.digamma() + 1
        x = x.digamma() + 2
        x = x.digamma() + 3
        x = x.digamma() + 4
        return x.digamma().lgamma()

    message, first = refusal(forward, floats(3)), forward.__code__.co_firstlineno
    assert message.startswith("2 operations")
    assert message.count("aten.digamma") == message.count("aten.lgamma") == message.count("(5 times)") == 1
    assert_points_at(message, "+ 3")
    assert f"and in {__file__} line {first + 4}, {first + 5}\n" in message
