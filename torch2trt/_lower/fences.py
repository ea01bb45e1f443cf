"""Keeps each of TensorRT 8's compiled regions small, for `quirks.OFFERS_LARGE_REGIONS_ONLY_IN_HALF`.

Its builder joins all the layers that it can, even unconnected ones, each in the last region that it can. Only a path
through a layer that it does not compile keeps two apart. So the layers are put in stages, and each stage reads a
number that has come from the one before through a pooling layer. That number changes no value.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any, Collection, Iterable, Iterator, Mapping, Sequence, Tuple

import torch

from .. import _trt
from .._trt import weak_typing
from .layers import Tensor
from .net import Net
from .shaping import is_fixed

Detour = Tuple[Any, int, Any]  # a layer, the place of an operand, and what it is to read there

# For a stage, in a first try and a second. Of the builder's 16, two are for the fences and the rest for the unforeseen.
MOST_EDGES = 12, 6
_MOST_INSIDE = 48  # past so many edges, a later end with few is unlikely
_LONG_ROW = 1000  # the builder compiles a topk along one, but not along a row of 512
_DATA_OPERANDS = {"FILL": 0, "SHAPE": 0, "ASSERTION": 0, "TRIP_LIMIT": 0}  # the others are shapes
_DATA_OPERANDS.update(dict.fromkeys(("SHUFFLE", "SLICE", "RESIZE", "TOPK", "LOOP_OUTPUT"), 1))


@dataclass
class Unit:
    """Layers that no fence may part: usually one, or else a whole loop or conditional. Tensors go by their names."""

    layers: list[Any]
    is_compiled: bool
    reads: dict[str, Any]
    makes: dict[str, Any]


def add_fences(net: Net, most_edges: int) -> None:
    layers = _trt.layers_of(net.network)
    constants = {layer.get_output(0).name for layer in layers if _trt.layer_type(layer) == "CONSTANT"}
    units = list(_units(layers))
    readers = Counter(name for unit in units for name in unit.reads)
    readers.update(name for unit in units for name, y in unit.makes.items() if y.is_network_output)
    stages = []
    while length := _stage_length(units, readers, constants, most_edges):
        stages.append([unit for unit in units[:length] if unit.is_compiled])
        del units[:length]
    net.label = "fence"
    signal = net.cast(True, torch.bool)
    detours: list[Detour] = []
    for before, stage in zip(stages, stages[1:]):
        signal = _signal_after(net, signal, _last_results(net, before, readers))
        detours += _detours(net, signal, stage, constants)
    # Only now, since after each such change TensorRT works out every shape again.
    for layer, place, tensor in detours:
        layer.set_input(place, tensor)


def is_last_try(most_edges: int | None) -> bool:
    return most_edges == MOST_EDGES[-1]


def _stage_length(units: Sequence[Unit], readers: Mapping[str, int], constants: Collection[str], most: int) -> int:
    """How many of the first units may become one region. It has to end before a layer that reads it from outside.

    A longer stage can have fewer edges, so the first try looks past places with too many. The last try does not, in
    case the builder cuts a stage at such a place.
    """
    inputs: dict[str, int] = {}
    readers_left: dict[str, int] = {}  # of its results, and of constants: one that no other reads is compiled into it
    length, most_inside = 0, most if is_last_try(most) else _MOST_INSIDE
    for count, unit in enumerate(units, 1):
        if not unit.is_compiled:
            if any(name in readers_left and name not in constants for name in unit.reads):
                break
            continue
        for name, x in unit.reads.items():
            if name not in readers_left and name not in constants:
                inputs[name] = 2 if x.dtype.name == "UINT8" else 1  # no fence holds its cast, which may move
            elif left := readers_left.pop(name, readers[name]) - 1:
                readers_left[name] = left
        readers_left.update((name, readers[name]) for name in unit.makes if readers[name])
        edges = sum(inputs.values()) + len(readers_left)
        if edges <= most or not length:
            length = count
        elif edges > most_inside or sum(inputs.values()) > most:
            break
    return length


def _last_results(net: Net, stage: Sequence[Unit], readers: Mapping[str, int]) -> Iterator[Tensor]:
    """Enough tensors that each unit leads to one."""
    needed: set[str] = set()
    for unit in reversed(stage):
        if needed.isdisjoint(unit.makes):
            if (y := next(_usable(net, [y for name, y in unit.makes.items() if readers[name]]), None)) is None:
                continue
            yield y
        needed.update(unit.reads)


def _signal_after(net: Net, signal: Tensor, results: Iterable[Tensor]) -> Tensor:
    """A bool that is always true, but cannot be had until the last such signal and all the results are."""
    total = functools.reduce(net.add, (_one_number(net, x) for x in (signal, *results)))
    zero_or_one = net.reshape(net.cast(net.gt(total, 0), torch.float32), [1, 1, 1, 1])
    return net.gt(Tensor(torch.float32, (), net.through_pooling(zero_or_one, ())), -1)


def _one_number(net: Net, x: Tensor) -> Tensor:
    """A sum is a kernel of its own, but an empty tensor has no first value."""
    if is_fixed(x.shape) and 0 not in x.shape:
        return net.cast(net.narrow(net.reshape(net.as_number(x), [math.prod(x.shape)]), 0, 0, 1), torch.float32)
    return net.reduce_layer("SUM", net.cast(x, torch.float32), range(x.ndim), False)


def _detours(net: Net, signal: Tensor, stage: Sequence[Unit], constants: Collection[str]) -> Iterator[Detour]:
    """A unit that reads nothing of its stage gets one operand by way of the signal."""
    behind: set[str] = set()
    passed: dict[str, Tensor] = {}
    for unit in stage:
        if behind.isdisjoint(unit.reads):
            names = sorted(unit.reads, key=lambda name: (name not in passed, name in constants))
            x = next(_usable(net, [unit.reads[name] for name in names]), None)
            if x is None:
                continue
            if (name := x.handle.name) not in passed:
                passed[name] = net.logical("AND", signal, x) if x.dtype == torch.bool else net.where(signal, x, 0)
            for layer in unit.layers:
                yield from ((layer, n, passed[name].handle) for n, each in _data_operands(layer) if each.name == name)
        behind.update(unit.makes)


def _usable(net: Net, handles: Sequence[Any]) -> Iterator[Tensor]:
    """TensorRT computes nothing from bytes."""
    return (net.wrap(x, _trt.from_trt_dtype(x.dtype)) for x in handles if x.dtype.name not in ("UINT8", "INT8"))


def _units(layers: Sequence[Any]) -> Iterator[Unit]:
    compiled = {index for group in weak_typing.compiled_groups(layers) for index in group} - _computing_shapes(layers)
    kinds, first = list(map(_trt.layer_type, layers)), 0
    owners = {index: name for index, layer in enumerate(layers) if (name := _trt.owner_of(layer))}
    ends = {name: index for index, name in owners.items()}
    while first < len(layers):
        last = ends[owners[first]] if first in owners else first
        if kinds[last : last + 2] == ["CONCATENATION", "IDENTITY"] and last + 1 in compiled:
            last += 1  # quirks.MISLAYS_DYNAMIC_VIEWS
        own = list(layers[first : last + 1])
        makes = {y.name: y for layer in own for y in _trt.results_of(layer)}
        reads = {x.name: x for layer in own for _, x in _data_operands(layer) if x.name not in makes}
        if kinds[first] != "CONSTANT":
            yield Unit(own, first in owners or (last in compiled and _is_in_a_stage(layers[last])), reads, makes)
        first = last + 1


def _is_in_a_stage(layer: Any) -> bool:
    """The builder compiles no deconvolution, and no fence can hold a fill. A dynamic row may be short."""
    if (kind := _trt.layer_type(layer)) == "TOPK":
        (axis,) = _trt.axes_in(_trt.downcast(layer).axes)
        return bool(layer.get_input(0).shape[axis] >= _LONG_ROW)
    return kind not in ("DECONVOLUTION", "FILL")


def _computing_shapes(layers: Sequence[Any]) -> set[int]:
    """These run on the host, where no fence can reach."""
    makers = {y.name: index for index, layer in enumerate(layers) for y in _trt.results_of(layer)}
    found, wanted = set(), [x for layer in layers for x in _shape_operands(layer)]
    while wanted:
        if (index := makers.pop(wanted.pop().name, None)) is not None:
            found.add(index)
            wanted += [x for _, x in _data_operands(layers[index])]
    return found


def _operands(layer: Any) -> list[tuple[int, Any]]:
    return [(place, x) for place, x in enumerate(map(layer.get_input, range(layer.num_inputs))) if x is not None]


def _data_operands(layer: Any) -> list[tuple[int, Any]]:
    count = _DATA_OPERANDS.get(_trt.layer_type(layer), layer.num_inputs)
    return [(place, x) for place, x in _operands(layer) if place < count]


def _shape_operands(layer: Any) -> list[Any]:
    kind = _trt.layer_type(layer)
    if kind == "SHAPE" or (kind == "TRIP_LIMIT" and _trt.downcast(layer).kind.name == "WHILE"):
        return []
    return [x for place, x in _operands(layer) if place >= _DATA_OPERANDS.get(kind, layer.num_inputs)]
