"""Each input's dtype and range of shapes, from its sample and the arguments that give shapes."""

from __future__ import annotations

import math
import operator
import reprlib
from dataclasses import replace
from typing import Any, Mapping, Sequence

import torch

from .._base.capacity import MOST_ELEMENTS, OverCapacity
from .._base.errors import ConversionError, dtype_name
from .._ir.dtypes import DTYPES
from .._ir.options import Options
from .._ir.ports import MOST_AXES, Input
from .._ir.structure import Structure

_RANGE = ("min_shapes", "opt_shapes", "max_shapes")


class UnsupportedInput(ConversionError, TypeError):
    """A sample that the model takes and no engine can. `check` gives it as a verdict."""


def check_size(name: str, greatest: Sequence[int]) -> None:
    if math.prod(max(length, 1) for length in greatest) > MOST_ELEMENTS:
        raise OverCapacity(
            f"The greatest shape of {name}, {reprlib.repr(tuple(greatest))}, is past the limit of {MOST_ELEMENTS:,} "
            "elements. Give a smaller sample or range."
        )


def describe_inputs(
    structure: Structure, samples: Sequence[torch.Tensor], names: Sequence[str], options: Options, dataset: Any
) -> list[Input]:
    """A `dataset` gives the shapes that the options do not."""
    if options.shape_profiles is not None:
        return _in_profiles(structure, samples, names, options)
    return _in_one_range(structure, samples, names, options, dataset)


def _in_profiles(
    structure: Structure, samples: Sequence[torch.Tensor], names: Sequence[str], options: Options
) -> list[Input]:
    """Each input ranges over all its profiles, since one network serves them all."""
    if others := [name for name in (*_RANGE, "max_batch_size") if getattr(options, name) is not None]:
        raise ValueError(f"shape_profiles gives all the shapes, so leave {others[0]} out.")
    if not isinstance(options.shape_profiles, (list, tuple)) or not options.shape_profiles:
        raise ValueError(f"shape_profiles must be a list of profiles, not {reprlib.repr(options.shape_profiles)}.")
    for name, sample in zip(names, samples):
        _check_sample(name, sample)
    profiles = [
        _profile(structure, samples, names, given, f"shape_profiles[{number}]")
        for number, given in enumerate(options.shape_profiles)
    ]
    if not any(all(port.accepts(x.shape) for port, x in zip(ports, samples)) for ports in profiles):
        raise ValueError(f"The sample's shapes, {[tuple(x.shape) for x in samples]}, are in none of shape_profiles.")
    inputs = []
    for sample, *ports in zip(samples, *profiles):
        low = tuple(map(min, zip(*(port.min_shape for port in ports))))
        high = tuple(map(max, zip(*(port.max_shape for port in ports))))
        ranges = tuple((port.min_shape, port.opt_shape, port.max_shape) for port in ports)
        whole = replace(ports[0], min_shape=low, max_shape=high)
        tuned = {f"shape_profiles[{number}]": port.opt_shape for number, port in enumerate(ports)}
        _check_range(whole, {"the sample": tuple(sample.shape), **tuned})
        inputs.append(replace(whole, profiles=ranges) if len(ports) > 1 and low != high else whole)
    return inputs


def _profile(
    structure: Structure, samples: Sequence[torch.Tensor], names: Sequence[str], given: Any, argument: str
) -> list[Input]:
    if not (isinstance(given, Mapping) and given.keys() & set(_RANGE)):
        ends = [_flat_shapes(structure, samples, given or (), argument)] * 3
    elif {"min_shapes", "max_shapes"} <= given.keys() <= set(_RANGE):
        given = {"opt_shapes": given["max_shapes"], **given}
        ends = [_flat_shapes(structure, samples, given[end] or (), f"{end} of {argument}") for end in _RANGE]
    else:
        raise ValueError(f"{argument} must have min_shapes and max_shapes, and may have opt_shapes, not {list(given)}.")
    ports = [Input(name, x.dtype, *shapes) for name, x, *shapes in zip(names, samples, *ends)]
    for port in ports:
        if not port.accepts(port.opt_shape):
            raise ValueError(
                f"For {port.name}, {argument} is tuned for {port.opt_shape}, which is not between {port.min_shape} and "
                f"{port.max_shape}."
            )
    return ports


def _in_one_range(
    structure: Structure, samples: Sequence[torch.Tensor], names: Sequence[str], options: Options, dataset: Any
) -> list[Input]:
    shapes = {"min_shapes": options.min_shapes, "opt_shapes": options.opt_shapes, "max_shapes": options.max_shapes}
    if dataset is not None:
        defaults = dataset.min_shapes, dataset.median_numel_shapes, dataset.max_shapes
        shapes = {name: own or default() for (name, own), default in zip(shapes.items(), defaults)}
    _check_batch_range(structure, samples, options)
    for name, sample in zip(names, samples):
        _check_sample(name, sample)
    columns = [_flat_shapes(structure, samples, given, argument) for argument, given in shapes.items()]
    inputs = []
    for name, sample, low, usual, high in zip(names, samples, *columns):
        if options.max_batch_size and sample.ndim:
            low, high = (1, *low[1:]), (options.max_batch_size, *high[1:])
        port = Input(name, sample.dtype, low, usual, high)
        _check_range(port, {"the sample": tuple(sample.shape), "opt_shapes": usual})
        inputs.append(port)
    return inputs


def _check_range(port: Input, within: Mapping[str, tuple[int, ...]]) -> None:
    name, low, high = port.name, port.min_shape, port.max_shape
    check_size(name, high)
    for what, shape in within.items():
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


def _check_batch_range(structure: Structure, samples: Sequence[torch.Tensor], options: Options) -> None:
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
    if sample.dtype not in DTYPES or not is_dense or sample.ndim + sample.is_complex() > MOST_AXES:
        is_other_float = sample.is_floating_point() and sample.dtype not in DTYPES
        raise UnsupportedInput(
            f"{name} is {dtype_name(sample.dtype)} with {sample.ndim} axes{'' if is_dense else ', and not dense'}. "
            f"An engine takes dense tensors of up to {MOST_AXES} axes, or one fewer if complex, "
            f"of {', '.join(map(dtype_name, DTYPES))}."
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
        profiles = tuple((tuple(map(max, low, least)), usual, high) for low, usual, high in port.profiles)
        raised.append(replace(port, min_shape=least, profiles=profiles))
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
