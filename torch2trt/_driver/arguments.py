"""Checks what `torch2trt()` was given, and says what to do about mistakes."""

from __future__ import annotations

import difflib
import inspect
import math
import operator
import re
import reprlib
from dataclasses import replace
from itertools import takewhile
from typing import Any, Iterable, Mapping, Sequence

import torch

from .. import _trt
from .._base.capacity import MOST_ELEMENTS, MOST_INPUTS, MOST_NAME_BYTES, OverCapacity
from .._base.errors import ConversionError, dtype_name
from .._capture.locations import submodule_names
from .._ir.options import Options
from .._ir.signature import DTYPES, INDEX_OUTPUT, MOST_AXES, OVERFLOW_OUTPUT, Input
from .._ir.structure import NotRepresentable, Structure
from .._trt.plugins import library


class UnsupportedInput(ConversionError, TypeError):
    """A sample that the model takes and no engine can. `check` gives it as a verdict."""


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


def check_size(name: str, greatest: Sequence[int]) -> None:
    if math.prod(max(length, 1) for length in greatest) > MOST_ELEMENTS:
        raise OverCapacity(
            f"The greatest shape of {name}, {reprlib.repr(tuple(greatest))}, is past the limit of {MOST_ELEMENTS:,} "
            "elements. Give a smaller sample or range."
        )


def as_arguments(model: Any, structure: Structure) -> tuple[Structure, list[str], int]:
    """The samples as a list, the names of the first of them, and how many of the last need their names."""
    kind, items, *keys = structure.tree
    try:
        parameters = inspect.signature(
            model.forward if isinstance(model, torch.nn.Module) else model
        ).parameters.values()
        names = [p.name for p in takewhile(lambda p: p.kind is p.POSITIONAL_OR_KEYWORD, parameters)]
    except (TypeError, ValueError):  # a built-in function may have no signature
        names = []
    if kind != "dict":
        return structure, names[: len(items)], 0
    by_name = dict(zip(keys[0], items))
    leading = list(takewhile(by_name.__contains__, names))
    names = [*leading, *(name for name in by_name if name not in leading)]
    return Structure(["list", [by_name[name] for name in names]]), names, len(names) - len(leading)


def input_names(given: Any, structure: Structure, count: int) -> list[str]:
    """A tensor that is passed by keyword has that as its default."""
    names = tensor_names(given, count, "input")
    if given is None and structure.tree[0] == "dict":
        for item, keyword in zip(*structure.tree[1:]):
            if item[0] == "tensor" and not re.fullmatch(r"(in|out)put_\d+", keyword):
                names[item[1]] = keyword
    return tensor_names(names, count, "input")


def check_routes(resize: Any, plugins: Any) -> None:
    if resize == "plugin" and plugins is False:
        raise ValueError('resize="plugin" and plugins=False contradict each other. Leave one of them out.')
    if plugins or resize == "plugin":
        try:
            library.load()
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


def tensor_names(given: Any, count: int, kind: str, taken: Sequence[str] = ()) -> list[str]:
    names = [f"{kind}_{index}" for index in range(count)] if given is None else given
    if not isinstance(names, (list, tuple)) or not all(isinstance(name, str) and name for name in names):
        raise TypeError(f"{kind}_names must be a list of non-empty strings, not {reprlib.repr(given)}.")
    if len(names) != count:
        raise ValueError(f"{kind}_names has {len(names)} name(s), but the model has {count} {kind} tensor(s).")
    used = {*taken, OVERFLOW_OUTPUT, INDEX_OUTPUT}
    for name in names:
        shown = f"The name {reprlib.repr(name)} in {kind}_names"
        if name in used:
            raise ValueError(f"{shown} is already in use. Give each tensor its own.")
        if re.search("[\0\ud800-\udfff]", name):  # TensorRT would cut it short, or could not encode it
            raise ValueError(f"{shown} has a NUL, or is not valid Unicode.")
        if len(name.encode()) > MOST_NAME_BYTES:
            raise OverCapacity(f"{shown} is past the limit of {MOST_NAME_BYTES:,} bytes.")
        used.add(name)
    return list(names)


def describe_inputs(
    structure: Structure,
    samples: Sequence[torch.Tensor],
    names: Sequence[str],
    shapes: dict[str, Any],
    max_batch_size: int | None,
) -> list[Input]:
    """`shapes` has min_shapes, opt_shapes and max_shapes, in that order."""
    for name, sample in zip(names, samples):
        _check_sample(name, sample)
    columns = [_flat_shapes(structure, samples, given, argument) for argument, given in shapes.items()]
    inputs = []
    for name, sample, low, usual, high in zip(names, samples, *columns):
        if max_batch_size and sample.ndim:
            low, high = (1, *low[1:]), (max_batch_size, *high[1:])
        check_size(name, high)
        port = Input(name, sample.dtype, low, usual, high)
        for what, shape in (("the sample", tuple(sample.shape)), ("opt_shapes", usual)):
            if not port.accepts(shape):
                raise ValueError(
                    f"For {name}, {what} has the shape {shape}, which is not between {low} and {high}. "
                    "Check min_shapes, max_shapes and max_batch_size."
                )
            if any(shape[axis] == 0 for axis in port.dynamic_axes):
                raise ValueError(f"For {name}, {what} has the shape {shape}, but needs at least 1 on a dynamic axis.")
        if any(low[axis] < 0 or high[axis] < 2 for axis in port.dynamic_axes):
            raise ValueError(
                f"For {name}, the shapes go from {low} to {high}, but a dynamic axis must start at 0 or more, and end "
                "at 2 or more."
            )
        inputs.append(port)
    return inputs


def check_batch_range(structure: Structure, samples: Sequence[torch.Tensor], options: Options) -> None:
    """Shapes that vary only on other axes leave axis 0 to max_batch_size. Otherwise the two must say the same."""
    if not (greatest := options.max_batch_size):
        return
    ends = {"min_shapes": 1, "max_shapes": greatest}
    lows, highs = (_flat_shapes(structure, samples, getattr(options, name), name) for name in ends)
    if lows != highs and all(low[:1] == high[:1] for low, high in zip(lows, highs)):
        return
    for (name, end), shapes in zip(ends.items(), (lows, highs)):
        for shape in shapes if getattr(options, name) is not None else ():
            if shape and shape[0] != end:
                raise ValueError(
                    f"max_batch_size={greatest} lets axis 0 range from 1 to {greatest}, but {name} has {shape}. "
                    "Leave max_batch_size out, and give the whole range in min_shapes and max_shapes."
                )


def _check_sample(name: str, sample: torch.Tensor) -> None:
    if sample.is_meta:
        raise ValueError(f"{name} is on the meta device, so it has no values. Pass a real sample.")
    is_dense = sample.layout == torch.strided and not sample.is_nested
    if sample.dtype not in DTYPES or not is_dense or sample.ndim > MOST_AXES:
        is_other_float = sample.is_floating_point() and sample.dtype not in DTYPES
        raise UnsupportedInput(
            f"{name} is {dtype_name(sample.dtype)} with {sample.ndim} axes{'' if is_dense else ', and not dense'}. "
            f"An engine takes dense tensors of up to {MOST_AXES} axes, of {', '.join(map(dtype_name, DTYPES))}."
            + " Call .float() on the model and its inputs, and pass fp16_mode=True for speed."
            * is_other_float
        )


def starting_at_one(inputs: Sequence[Input]) -> tuple[list[Input], list[str]]:
    """The inputs as the engine is built for them, and the names of the dynamic axes that started at 0."""
    raised: list[Input] = []
    names: list[str] = []
    for port in inputs:
        zeros = {axis: name for axis, name in port.dynamic_axes.items() if port.min_shape[axis] == 0}
        least = tuple(1 if axis in zeros else length for axis, length in enumerate(port.min_shape))
        raised.append(replace(port, min_shape=least))
        names += zeros.values()
    return raised, names


def _flat_shapes(
    structure: Structure, samples: Sequence[torch.Tensor], given: Any, argument: str
) -> list[tuple[int, ...]]:
    if given is None:
        return [tuple(sample.shape) for sample in samples]
    example = structure.unflatten([tuple(sample.shape) for sample in samples])
    try:
        shapes = [_shape(shape) for shape in structure.flatten(given, argument, False)]
    except (TypeError, ValueError) as error:
        raise ValueError(f"{argument} must have a shape in the place of each input, like {example}.") from error
    for shape, sample in zip(shapes, samples):
        if len(shape) != sample.ndim:
            raise ValueError(f"{argument} has {shape} for an input with {sample.ndim} axes. It must be like {example}.")
    return shapes


def _shape(given: Any) -> tuple[int, ...]:
    """A set has no order, and an iterator may have no end."""
    if isinstance(given, (str, bytes, Mapping)) or not hasattr(given, "__getitem__"):
        raise TypeError(f"A {type(given).__name__} is not a shape.")
    if len(given) > 2 * MOST_AXES or any(isinstance(length, bool) for length in given):
        raise ValueError("A shape is a few whole numbers.")
    return tuple(map(operator.index, given))
