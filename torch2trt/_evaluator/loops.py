"""Loops, which run for a count of trips or while a condition holds, and conditionals."""

from __future__ import annotations

import itertools
from typing import Any, Callable, Sequence

import torch

from .. import _trt


class Loop:
    """Stands for all of a loop's layers, as one that reads what they read from outside."""

    def __init__(self, boundaries: Sequence[Any], layers: Sequence[Any]) -> None:
        self._recurrences, self._iterators, limits, self._outputs = (
            [layer for layer in boundaries if _trt.layer_type(layer) == kind] for kind in _trt.LOOP_BOUNDARIES
        )
        self._limits = {layer.kind.name: layer.get_input(0).name for layer in limits}
        is_reversed = any(x.reverse for x in self._iterators) or any(y.kind.name == "REVERSE" for y in self._outputs)
        if len(limits) != 1 or is_reversed:
            raise NotImplementedError("The reference evaluator has only loops that go forwards, with one limit.")
        varying = {layer.get_output(0).name for layer in (*self._recurrences, *self._iterators)}
        self.body = []
        for layer in layers:
            if _trt.layer_type(layer) not in _trt.LOOP_BOUNDARIES and varying.intersection(input_names(layer)):
                self.body.append(layer)
                varying.update(output_names(layer))
        read = [name for layer in (*self.body, *boundaries) for name in input_names(layer)]
        self.reads = [name for name in dict.fromkeys(read) if name not in varying]
        self.makes = [layer.get_output(0).name for layer in self._outputs]

    def run(self, tensors: dict[str, torch.Tensor], compute: Callable[[Any, Any], Any]) -> dict[str, torch.Tensor]:
        tensors = dict(tensors)
        histories: dict[Any, list[torch.Tensor]] = {y: [] for y in self._outputs if y.kind.name == "CONCATENATE"}
        for trip in itertools.count():
            source = min(trip, 1)
            tensors.update({r.get_output(0).name: tensors[r.get_input(source).name] for r in self._recurrences})
            if "COUNT" in self._limits and trip >= tensors[self._limits["COUNT"]]:
                break
            tensors.update({x.get_output(0).name: _operand(x, tensors).select(x.axis, trip) for x in self._iterators})
            for layer in self.body:
                tensors.update(compute(layer, tensors))
            if "WHILE" in self._limits and not tensors[self._limits["WHILE"]]:
                break
            for y, history in histories.items():
                history.append(_operand(y, tensors))
            if "COUNT" in self._limits and not (histories or self._iterators) and self._has_settled(tensors):
                break
        if any(len(history) != tensors[y.get_input(1).name] for y, history in histories.items()):
            raise NotImplementedError("The reference evaluator cannot pad the output of a loop.")
        return {
            y.get_output(0).name: torch.stack(histories[y], y.axis) if y in histories else _operand(y, tensors)
            for y in self._outputs
        }

    def _has_settled(self, tensors: dict[str, torch.Tensor]) -> bool:
        """Further trips would change nothing."""
        pairs = ((tensors[r.get_output(0).name], tensors[r.get_input(1).name]) for r in self._recurrences)
        return all(torch.equal(before, after) for before, after in pairs)


class Choice:
    """Stands for a conditional's result. Both sides are computed."""

    def __init__(self, condition: Any, result: Any) -> None:
        self.reads, self.makes = [*input_names(condition), *input_names(result)], output_names(result)

    def run(self, tensors: dict[str, torch.Tensor], compute: object) -> dict[str, torch.Tensor]:
        condition, if_true, if_false = map(tensors.__getitem__, self.reads)
        return {self.makes[0]: if_true if condition else if_false}


def _operand(layer: Any, tensors: dict[str, torch.Tensor]) -> torch.Tensor:
    return tensors[layer.get_input(0).name]


def with_choices(layers: Sequence[Any]) -> list[Any]:
    conditions = {_trt.owner_of(layer): layer for layer in layers if _trt.layer_type(layer) == "CONDITION"}
    results = [layer for layer in layers if _trt.layer_type(layer) == "CONDITIONAL_OUTPUT"]
    others = [layer for layer in layers if _trt.layer_type(layer) not in ("CONDITION", "CONDITIONAL_OUTPUT")]
    return [*with_loops_whole(others), *(Choice(conditions[_trt.owner_of(layer)], layer) for layer in results)]


def with_loops_whole(layers: Sequence[Any]) -> list[Any]:
    boundaries: dict[str, list[Any]] = {}
    for layer in layers:
        if _trt.layer_type(layer) in _trt.LOOP_BOUNDARIES:
            boundaries.setdefault(_trt.owner_of(layer), []).append(layer)
    loops = [Loop(own, layers) for own in boundaries.values()]
    inside = {id(layer) for part in (*boundaries.values(), *(loop.body for loop in loops)) for layer in part}
    return [*(layer for layer in layers if id(layer) not in inside), *loops]


def input_names(layer: Any) -> list[str]:
    if isinstance(layer, (Loop, Choice)):
        return layer.reads
    tensors = [layer.get_input(index) for index in range(layer.num_inputs)]
    return ["" if tensor is None else tensor.name for tensor in tensors]


def output_names(layer: Any) -> list[str]:
    if isinstance(layer, (Loop, Choice)):
        return layer.makes
    return [y.name for y in _trt.results_of(layer)]
