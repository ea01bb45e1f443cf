"""Checks what `torch2trt()` was given, and says what to do about mistakes."""

from __future__ import annotations

import difflib
import re
import reprlib
from typing import Any, Iterable, Mapping, Sequence

import torch

from .. import _trt
from .._base.capacity import MOST_INPUTS, OverCapacity
from .._base.errors import ConversionError
from .._build.interface import tensor_names
from .._capture.locations import submodule_names
from .._ir.options import Options
from .._ir.ports import Input
from .._ir.structure import NotRepresentable, Structure
from .._trt.plugins import library


def read_samples(inputs: Any) -> tuple[Structure, list[torch.Tensor]]:
    if isinstance(inputs, Mapping) and all(isinstance(name, str) for name in inputs):
        inputs = dict(inputs)
    elif not isinstance(inputs, (list, tuple)):
        raise TypeError(
            f"inputs must be a list of the model's arguments, or a dict of them, not a {type(inputs).__name__}. "
            "Write torch2trt(model, [x]), also for a single input."
        )
    try:
        structure, samples = Structure.of(inputs, "inputs")
    except NotRepresentable as error:
        raise TypeError(
            f"{error.path} is a {type(error.value).__name__}. Inputs must be tensors, numbers, strings or None, "
            "in lists, tuples, dicts or dataclasses."
        ) from error
    if not samples:
        raise ValueError("inputs holds no tensor. Pass a sample of each argument, as in torch2trt(model, [x]).")
    check_input_count(len(samples))
    return structure, samples


def check_input_count(count: int) -> None:
    if count > MOST_INPUTS:
        raise OverCapacity(f"There are {count:,} input tensors, and the limit is {MOST_INPUTS:,}. Stack some of them.")


def input_names(given: Any, structure: Structure, count: int) -> list[str]:
    """A tensor that is passed by keyword has that as its default."""
    names = tensor_names(given, count, "input")
    if given is None and structure.tree[0] == "dict":
        for item, keyword in zip(*structure.tree[1:]):
            if item[0] == "tensor" and not re.fullmatch(r"(in|out)put_\d+", keyword):
                names[item[1]] = keyword
    return tensor_names(names, count, "input")


def check_routes(options: Options) -> None:
    resize, plugins = options.resize, options.plugins
    if resize == "plugin" and plugins is False:
        raise ValueError('resize="plugin" and plugins=False contradict each other. Leave one of them out.')
    if plugins or resize == "plugin":
        try:
            library.check_obtainable()  # it is built only if some op takes a plugin
        except library.Unavailable as reason:
            argument = "plugins=True" if plugins else 'resize="plugin"'
            raise ConversionError(f"{argument} was passed, but {reason}.") from reason


def kept_submodules(model: Any, given: Any, use_onnx: bool) -> frozenset[str]:
    """The names that locations have for the submodules in `keep_float32` and their children. "" is the model."""
    is_one = isinstance(given, (str, torch.nn.Module)) or not isinstance(given, Iterable)
    items = [] if given is None else [given] if is_one else list(given)
    if items and use_onnx:
        raise ConversionError("An ONNX model has no submodules for keep_float32. Convert without use_onnx.")
    root = model if isinstance(model, torch.nn.Module) else torch.nn.Module()
    by_name, names = dict(root.named_modules(remove_duplicate=False)), submodule_names(root)
    kept: set[str] = set()
    for item in items:
        if not isinstance(item, (str, torch.nn.Module)):
            raise TypeError(f"keep_float32 takes a list of submodules or of their names, not {reprlib.repr(item)}.")
        module = by_name.get(item) if isinstance(item, str) else item
        if module is None or id(module) not in names:
            nearest = difflib.get_close_matches(item, filter(None, by_name), 1, 0) if isinstance(item, str) else []
            shown = repr(item) if isinstance(item, str) else f"a {type(item).__name__}"
            advice = f" Did you mean {nearest[0]!r}?" if nearest else "" if root is model else " A function has none."
            raise ValueError(f"keep_float32 has {shown}, which is not a submodule of the model.{advice}")
        kept.update(names[id(child)] for child in module.modules())
    return frozenset(kept)


def check_devices(model: Any, inputs: Sequence[Input], samples: Sequence[torch.Tensor], target: str | None) -> None:
    tensors = [(port.name, sample) for port, sample in zip(inputs, samples)]
    if isinstance(model, torch.nn.Module):
        tensors += [(f"the parameter {name}", tensor) for name, tensor in model.named_parameters()]
    wanted = next((tensor.device for _, tensor in tensors if tensor.is_cuda), torch.device("cpu"))
    for name, tensor in tensors:
        if tensor.device != wanted or (target is None and not tensor.is_cuda):
            advice = "torch2trt(model.cuda(), [x.cuda()])" if _trt.has_gpu() else "torch2trt(model.cpu(), [x.cpu()])"
            raise ConversionError(
                f"The model and its inputs must be on the device that builds the engine, but {name} is on "
                f"{tensor.device}. Write {advice}."
            )
