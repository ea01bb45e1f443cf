"""Keeps each of TensorRT 8's compiled regions small, for `quirks.OFFERS_LARGE_REGIONS_ONLY_IN_HALF`.

Its builder joins all the layers that it can, even unconnected ones, each in the last region that it can. Only a path
through a layer that it does not compile keeps two apart. So the layers are put in stages, and each stage reads a
number that has come from the one before through a pooling layer. That number changes no value.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Collection, Iterator, Mapping, Sequence

import torch

from .. import _trt
from .._trt import weak_typing
from .layers import Tensor
from .net import Net
from .shaping import is_fixed

# For a stage, in a first try and a second. Of the builder's 16, two are for the fences and the rest for the unforeseen.
MOST_EDGES = 12, 6
_IN_NO_STAGE = ("TOPK", "SCATTER", "DECONVOLUTION", "FILL")  # the builder leaves them out, or no fence can hold them
_DATA_OPERANDS = {"FILL": 0, "SHAPE": 0, "ASSERTION": 0, "TRIP_LIMIT": 0}  # the others are shapes
_DATA_OPERANDS.update(dict.fromkeys(("SHUFFLE", "SLICE", "RESIZE", "TOPK", "LOOP_OUTPUT"), 1))


@dataclass
class Unit:
    """Layers that no fence may part: usually one, or else a whole loop or conditional. Tensors go by their names."""

    layers: list[Any]
    is_compiled: bool
    reads: dict[str, Any]
    makes: dict[str, Any]


@dataclass
class Stage:
    """Units that may become one region. A constant that nothing else reads is compiled into it."""

    units: list[Unit] = field(default_factory=list)
    inputs: set[str] = field(default_factory=set)
    readers_left: dict[str, int] = field(default_factory=dict)  # of its results and constants, where there are any

    def takes(self, unit: Unit, readers: Mapping[str, int], constants: Collection[str], most_edges: int) -> bool:
        """Adds the unit, unless that makes too many edges."""
        left = {**{name: readers[name] for name in unit.reads if name in constants}, **self.readers_left}
        inputs = self.inputs | (unit.reads.keys() - left.keys())
        left = {name: count - (name in unit.reads) for name, count in left.items()}
        left = {name: count for name, count in (*left.items(), *((y, readers[y]) for y in unit.makes)) if count}
        if self.units and len(inputs) + len(left) > most_edges:
            return False
        self.units.append(unit)
        self.inputs, self.readers_left = inputs, left
        return True

    @property
    def results(self) -> list[Any]:
        return [y for unit in self.units for name, y in unit.makes.items() if name in self.readers_left]


def add_fences(net: Net, most_edges: int) -> None:
    layers = _trt.layers_of(net.network)
    constants = {layer.get_output(0).name for layer in layers if _trt.layer_type(layer) == "CONSTANT"}
    stages = _stages(list(_units(layers)), constants, most_edges)
    net.label = "fence"
    signal = net.cast(True, torch.bool)
    detours: list[tuple[Any, int, Any]] = []
    for before, stage in zip(stages, stages[1:]):
        signal = _signal_after(net, signal, before.results)
        detours += _detours(net, signal, stage, constants)
    # Only now, since after each such change TensorRT works out every shape again.
    for layer, place, tensor in detours:
        layer.set_input(place, tensor)


def _stages(units: Sequence[Unit], constants: Collection[str], most_edges: int) -> list[Stage]:
    readers = Counter(name for unit in units for name in unit.reads)
    readers.update(name for unit in units for name, y in unit.makes.items() if y.is_network_output)
    stages = [Stage()]
    for unit in units:
        if unit.is_compiled:
            while not stages[-1].takes(unit, readers, constants, most_edges):
                stages.append(Stage())
        elif any(name in stages[-1].readers_left and name not in constants for name in unit.reads):
            stages.append(Stage())
    return [stage for stage in stages if stage.units]


def _signal_after(net: Net, signal: Tensor, results: Sequence[Any]) -> Tensor:
    """A bool that is always true, but cannot be had until the last such signal and all the results are."""
    readable = [net.convert(y, torch.float32) if y.dtype.name == "UINT8" else y for y in results]
    total = functools.reduce(net.add, (_one_number(net, x) for x in (signal, *_usable(net, readable))))
    zero_or_one = net.reshape(net.cast(net.gt(total, 0), torch.float32), [1, 1, 1, 1])
    return net.gt(Tensor(torch.float32, (), net.through_pooling(zero_or_one, ())), -1)


def _one_number(net: Net, x: Tensor) -> Tensor:
    if is_fixed(x.shape) and x.ndim:  # a dynamic one may have no first value
        x = net.narrow(net.reshape(net.as_number(x), [math.prod(x.shape)]), 0, 0, 1)
    return net.reduce_layer("SUM", net.cast(x, torch.float32), range(x.ndim), False)


def _detours(net: Net, signal: Tensor, stage: Stage, constants: Collection[str]) -> Iterator[tuple[Any, int, Any]]:
    """A unit that reads nothing of its stage gets one operand by way of the signal: a layer, a place and a tensor."""
    behind: set[str] = set()
    passed: dict[str, Tensor] = {}
    for unit in stage.units:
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
    tensors = (net.wrap(x, _trt.from_trt_dtype(x.dtype)) for x in handles if x.dtype.name not in ("UINT8", "INT8"))
    return (x for x in tensors if 0 not in x.shape)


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
            yield Unit(own, first in owners or (last in compiled and kinds[last] not in _IN_NO_STAGE), reads, makes)
        first = last + 1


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
