"""Keeps each of TensorRT 8's compiled regions small, for `quirks.OFFERS_LARGE_REGIONS_ONLY_IN_HALF`.

Its builder joins all the layers that it can, even unconnected ones. Only a path through a layer that it does not
compile keeps two apart. So the layers are put in stages, and each stage reads a number that has come from the one
before through a pooling layer. That number changes no value.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Collection, Iterator, Sequence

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
_UNSELECTABLE = ("UINT8", "INT8")


@dataclass(eq=False)
class Unit:
    """Layers that no fence may part: usually one, or else a whole loop or conditional. Tensors go by their names."""

    layers: list[Any]
    is_compiled: bool
    reads: dict[str, Any]
    makes: dict[str, Any]


class Plan:
    """The stages of a network as it stands."""

    def __init__(self, network: Any) -> None:
        layers = _trt.layers_of(network)
        compiled = {index for group in weak_typing.compiled_groups(layers) for index in group}
        self._units = list(_units(layers, compiled - _computing_shapes(layers)))
        self._readers: dict[str, list[Unit]] = defaultdict(list)
        for unit in self._units:
            for name in unit.reads:
                self._readers[name].append(unit)
        self.constants = {layer.get_output(0).name for layer in layers if _trt.layer_type(layer) == "CONSTANT"}

    def stages(self, most_edges: int) -> list[list[Unit]]:
        stages: list[list[Unit]] = [[]]
        for unit in self._units:
            stage = stages[-1]
            if not unit.is_compiled:
                stages += [[]] * any(name in each.makes for each in stage for name in unit.reads)
            elif stage and len(self.inputs([*stage, unit])) + len(self.outputs([*stage, unit])) > most_edges:
                stages.append([unit])
            else:
                stage.append(unit)
        return [stage for stage in stages if stage]

    def inputs(self, stage: Sequence[Unit]) -> set[str]:
        """A constant that nothing else reads is compiled into the region."""
        read = {name for unit in stage for name in unit.reads}.difference(*(unit.makes for unit in stage))
        return {name for name in read if name not in self.constants or self._leaves(name, set(stage))}

    def outputs(self, stage: Sequence[Unit]) -> list[Any]:
        own = set(stage)
        return [y for unit in stage for name, y in unit.makes.items() if y.is_network_output or self._leaves(name, own)]

    def _leaves(self, name: str, stage: set[Unit]) -> bool:
        return not stage.issuperset(self._readers[name])


def add_fences(net: Net, most_edges: int) -> None:
    plan = Plan(net.network)
    stages = plan.stages(most_edges)
    for before, stage in zip(stages, stages[1:]):
        net.label = "fence"
        _put_behind(net, _signal_after(net, plan.outputs(before)), stage, plan.constants)


def _signal_after(net: Net, results: Sequence[Any]) -> Tensor:
    """A bool that is always true, but cannot be had until all the results are."""
    numbers = [_one_number(net, x) for x in _usable(net, results) if 0 not in x.shape]
    total = functools.reduce(net.add, numbers, net.cast(0, torch.float32))
    zero_or_one = net.reshape(net.cast(net.gt(total, 0), torch.float32), [1, 1, 1, 1])
    return net.gt(Tensor(torch.float32, (), net.through_pooling(zero_or_one, ())), -1)


def _one_number(net: Net, x: Tensor) -> Tensor:
    if is_fixed(x.shape):  # a dynamic one may have no first value
        x = net.narrow(net.reshape(net.as_number(x), [math.prod(x.shape)]), 0, 0, 1)
    return net.reduce_layer("MAX", net.cast(x, torch.float32), range(x.ndim), False)


def _put_behind(net: Net, signal: Tensor, stage: Sequence[Unit], constants: Collection[str]) -> None:
    """Each unit that reads nothing of its stage gets one of its operands through a selection by the signal."""
    behind: set[str] = set()
    selected: dict[str, Any] = {}
    for unit in stage:
        if behind.isdisjoint(unit.reads):
            names = sorted(unit.reads, key=lambda name: (name not in selected, name in constants))
            x = next(_usable(net, [unit.reads[name] for name in names]), None)
            if x is None:
                continue
            if x.handle.name not in selected:
                passed = net.logical("AND", signal, x) if x.dtype == torch.bool else net.where(signal, x, 0)
                selected[x.handle.name] = passed.handle
            for layer in unit.layers:
                for place, operand in _data_operands(layer):
                    if operand.name == x.handle.name:
                        layer.set_input(place, selected[operand.name])
        behind.update(unit.makes)


def _usable(net: Net, handles: Sequence[Any]) -> Iterator[Tensor]:
    return (net.wrap(x, _trt.from_trt_dtype(x.dtype)) for x in handles if x.dtype.name not in _UNSELECTABLE)


def _units(layers: Sequence[Any], compiled: Collection[int]) -> Iterator[Unit]:
    kinds, first = list(map(_trt.layer_type, layers)), 0
    owners = {index: name for index, layer in enumerate(layers) if (name := _trt.owner_of(layer))}
    ends = {name: index for index, name in owners.items()}
    while first < len(layers):
        last = ends[owners[first]] if first in owners else first
        if kinds[last : last + 2] == ["CONCATENATION", "IDENTITY"] and last + 1 in compiled:
            last += 1  # quirks.MISLAYS_DYNAMIC_VIEWS
        own = list(layers[first : last + 1])
        makes = {y.name: y for layer in own for y in map(layer.get_output, range(layer.num_outputs))}
        reads = {x.name: x for layer in own for _, x in _data_operands(layer) if x.name not in makes}
        if kinds[first] != "CONSTANT":
            yield Unit(own, first in owners or (last in compiled and kinds[last] not in _IN_NO_STAGE), reads, makes)
        first = last + 1


def _computing_shapes(layers: Sequence[Any]) -> set[int]:
    """These run on the host, where no fence can reach."""
    wanted: set[str] = set()
    found = set()
    for index, layer in reversed(list(enumerate(layers))):
        kind, operands = _trt.layer_type(layer), _operands(layer)
        if any(layer.get_output(number).name in wanted for number in range(layer.num_outputs)):
            found.add(index)
        elif kind != "TRIP_LIMIT" or _trt.downcast(layer).kind.name == "COUNT":
            operands = operands[len(_data_operands(layer)) :]
        else:
            continue
        wanted.update(x.name for _, x in operands if kind != "SHAPE")
    return found


def _operands(layer: Any) -> list[tuple[int, Any]]:
    return [(place, x) for place, x in enumerate(map(layer.get_input, range(layer.num_inputs))) if x is not None]


def _data_operands(layer: Any) -> list[tuple[int, Any]]:
    count = _DATA_OPERANDS.get(_trt.layer_type(layer), layer.num_inputs)
    return [(place, x) for place, x in _operands(layer) if place < count]
