"""A program that caps its own memory, makes calls past each stated limit, and prints how each one ends."""

import json
import resource
from pathlib import Path

import torch

import torch2trt

SPARE_BYTES = 1 << 30
X = torch.ones(2, 3)


def nested(value, levels=5000, width=1, kind=list):
    for _ in range(levels):
        value = {"key": value} if kind is dict else kind([value] * width)
    return value


def deep_module(levels):
    module = torch.nn.ReLU()
    for _ in range(levels):
        module = torch.nn.Sequential(module)
    return module


def cyclic(value):
    items = [value]
    items.append(items)
    return items


def checked(model=torch.relu, inputs=(X,), **options):
    return lambda: torch2trt.check(model, inputs, **options)


def converted(model=torch.relu, inputs=(X,), **options):
    return lambda: torch2trt.torch2trt(model, inputs, **options)


SHAPE, NESTING, ITEMS = "limit of 2,147,483,647 elements", "more than 32 levels deep", "more than 100,000 items"
NO_SHAPE = "max_shapes must have a shape"
CALLS = {
    "a range": (converted(max_shapes=[(10**6, 10**6)]), SHAPE),
    "a range, checked": (checked(max_shapes=[(10**6, 10**6)]), SHAPE),
    "one axis": (converted(max_shapes=[(10**30, 3)]), SHAPE),
    "a batch": (converted(max_batch_size=10**9), SHAPE),
    "a sample": (converted(inputs=[X[:1, :1].expand(10**6, 10**6)]), SHAPE),
    "an empty sample": (converted(inputs=[torch.ones(0, 10**12)]), SHAPE),
    "many axes": (converted(max_shapes=[range(10**12)]), NO_SHAPE),
    "many inputs": (converted(inputs=[X] * 2049), "the limit is 2,048"),
    "many constants": (converted(inputs=[X, [0] * 10**6]), ITEMS),
    "deep lists": (converted(inputs=nested(X)), NESTING),
    "deep tuples": (checked(inputs=nested(X, kind=tuple)), NESTING),
    "deep dicts": (converted(inputs=nested(X, kind=dict)), NESTING),
    "cyclic inputs": (converted(inputs=cyclic(X)), NESTING),
    "inputs that double at each level": (converted(inputs=nested(0, 30, 2)), ITEMS),
    "a deep dataset": (converted(inputs=torch2trt.ListDataset([nested(X)])), NESTING),
    "a deep dataset's shapes": (lambda: torch2trt.ListDataset([nested(X)]).max_shapes(), NESTING),
    "deep shapes": (converted(max_shapes=nested((4, 3))), NO_SHAPE),
    "cyclic shapes": (converted(max_shapes=cyclic((4, 3))), NO_SHAPE),
    "deep names": (converted(input_names=nested("x")), "input_names must be"),
    "deep submodules": (converted(deep_module(5000)), "nested more than 200 deep"),
    "a range that this machine cannot hold": (checked(max_shapes=[(40_000, 40_000)]), "not enough memory to convert"),
    "a deep list of submodules": (converted(keep_float32=nested("x")), "keep_float32 takes"),
    "a deep flag": (converted(fp16_mode=nested(True)), "fp16_mode must be"),
    "a deep result": (checked(lambda x: nested(x + 1)), NESTING),
    "a cyclic result": (checked(lambda x: cyclic(x + 1)), NESTING),
    "a result that doubles at each level": (checked(lambda x: nested(x + 1, 30, 2)), ITEMS),
}


def ending_of(call):
    try:
        return str(call())
    except (torch2trt.ConversionError, TypeError, ValueError) as error:
        return str(error)


if __name__ == "__main__":
    torch2trt.check(torch.relu, [X])  # loads the libraries, which take much address space
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + SPARE_BYTES,) * 2)
    print(json.dumps({name: ending_of(call) for name, (call, _) in CALLS.items()}))
