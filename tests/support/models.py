"""Makes small models and their inputs, and converts them."""

import torch
from torch import nn

import torch2trt
from torch2trt._base.trees import map_leaves

from .machine import DEVICE

# Tests define their ops here, since it is never freed. TorchScript knows an op by its address, and keeps that after the
# op has gone. It then takes the next object there, such as a convolution's padding, for the op.
TEST_OPS = torch.library.Library("test_ops", "DEF")


class Net(nn.Module):
    """Calls `function(*inputs, **members)`. Members that are plain tensors become buffers."""

    def __init__(self, function, **members):
        super().__init__()
        self.function, self.member_names = function, list(members)
        for name, member in members.items():
            if isinstance(member, torch.Tensor) and not isinstance(member, nn.Parameter):
                self.register_buffer(name, member)
            else:
                setattr(self, name, member)

    def forward(self, *inputs):
        return self.function(*inputs, **{name: getattr(self, name) for name in self.member_names})


def floats(*shape):
    """Shuffled values in [-2, 2) with no ties."""
    count = torch.Size(shape).numel()
    return ((torch.randperm(count) + 0.5 * torch.rand(count)) * (4 / max(count, 1)) - 2).reshape(shape)


def on_device(tree):
    return map_leaves(torch.Tensor, lambda tensor: tensor.to(DEVICE), tree)


def as_module(model):
    return (model if isinstance(model, nn.Module) else Net(model)).to(DEVICE).eval()


def convert(model, *inputs, **options):
    """Without the plugins unless they are asked for, so that a test is the same whether or not they are built."""
    options.setdefault("plugins", options.get("resize") == "plugin")
    return torch2trt.torch2trt(as_module(model), on_device(list(inputs)), **options)
