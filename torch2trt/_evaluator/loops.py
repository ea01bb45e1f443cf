"""While loops whose outputs are the last values of their recurrences."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch

from .. import _trt

BOUNDARIES = ("RECURRENCE", "TRIP_LIMIT", "LOOP_OUTPUT")


class Loop:
    """Stands for all of a loop's layers, as one that reads what they read from outside."""

    def __init__(self, boundaries: Sequence[Any], layers: Sequence[Any]) -> None:
        self._recurrences, limits, self._outputs = (
            [layer for layer in boundaries if _trt.layer_type(layer) == kind] for kind in BOUNDARIES
        )
        if [layer.kind.name for layer in (*limits, *self._outputs)] != ["WHILE", *["LAST_VALUE"] * len(self._outputs)]:
            raise NotImplementedError("The reference evaluator has only while loops that give their last values.")
        self._condition = limits[0].get_input(0).name
        varying = {layer.get_output(0).name for layer in self._recurrences}
        self.body = []
        for layer in layers:
            if _trt.layer_type(layer) not in BOUNDARIES and varying.intersection(input_names(layer)):
                self.body.append(layer)
                varying.update(output_names(layer))
        read = [name for layer in (*self.body, *boundaries) for name in input_names(layer)]
        self.reads = [name for name in dict.fromkeys(read) if name not in varying]
        self.makes = [layer.get_output(0).name for layer in self._outputs]

    def run(self, tensors: dict[str, torch.Tensor], compute: Callable[[Any, Any], Any]) -> dict[str, torch.Tensor]:
        tensors, source = dict(tensors), 0
        while True:
            tensors.update({r.get_output(0).name: tensors[r.get_input(source).name] for r in self._recurrences})
            for layer in self.body:
                tensors.update(compute(layer, tensors))
            if not tensors[self._condition]:
                return {layer.get_output(0).name: tensors[layer.get_input(0).name] for layer in self._outputs}
            source = 1


def with_loops_whole(layers: Sequence[Any]) -> list[Any]:
    boundaries: dict[str, list[Any]] = {}
    for layer in layers:
        if _trt.layer_type(layer) in BOUNDARIES:
            boundaries.setdefault(_trt.downcast(layer).loop.name, []).append(layer)
    loops = [Loop(own, layers) for own in boundaries.values()]
    inside = {id(layer) for part in (*boundaries.values(), *(loop.body for loop in loops)) for layer in part}
    return [*(layer for layer in layers if id(layer) not in inside), *loops]


def input_names(layer: Any) -> list[str]:
    if isinstance(layer, Loop):
        return layer.reads
    tensors = [layer.get_input(index) for index in range(layer.num_inputs)]
    return ["" if tensor is None else tensor.name for tensor in tensors]


def output_names(layer: Any) -> list[str]:
    return layer.makes if isinstance(layer, Loop) else [layer.get_output(n).name for n in range(layer.num_outputs)]
