"""Boxes on which NMS can go wrong."""

from math import inf, nan

import torch

SPECIAL = torch.tensor([nan, inf, -inf, 0.0, -0.0, 6e-8, 65504.0, 1e30])


def scattered(count, extent=600):
    corners = torch.rand(count, 2) * extent
    return torch.cat([corners, corners + 5 + torch.rand(count, 2) * 90], 1)


def clustered(count):
    """As a detector gives them: many for each object."""
    return scattered(30)[torch.randint(30, (count,))] + torch.randn(count, 4) * 4


def chained(count):
    """In the order of falling scores, whether each survives depends on all before it."""
    return torch.arange(count)[:, None] * torch.tensor([1.0, 0, 1, 0]) + torch.tensor([0, 0, 4.0, 4])


def at_one_half(count):
    """Pairs whose overlap is one half but for rounding, which then decides. Each pair has a strip of its own."""
    boxes = torch.rand((count + 1) // 2, 1, 4).repeat(1, 2, 1) * torch.tensor([0.01, 0.4, 900, 0.4])
    boxes[..., 1::2] += torch.arange(len(boxes))[:, None, None] + torch.tensor([0, 0.5])
    boxes[:, 1, 2] = (boxes[:, 1, 0] + boxes[:, 1, 2]) / 2
    return boxes.flatten(0, 1)[:count]


def spoiled(x, share=0.03):
    return torch.where(torch.rand(x.shape) < share, SPECIAL[torch.randint(len(SPECIAL), x.shape)], x)


def hard_cases(count):
    """Pairs of boxes and scores."""
    yield scattered(count), torch.randn(count)
    yield clustered(count), spoiled(torch.randn(count).mul(3).round())
    yield chained(count), -torch.arange(count).float()
    yield at_one_half(count), torch.rand(count)
    yield torch.randint(-9, 6, (count, 4)).float(), torch.zeros(count)  # empty, inverted, and meeting other classes
    yield spoiled(scattered(count, 100)), torch.rand(count)
