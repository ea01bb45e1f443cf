"""Fits a calibrator's table to a network of the same model that has other safeguards or plugins."""

from __future__ import annotations

from typing import Any, Iterator, Mapping, Sequence

from ... import _trt
from ..._lower import Step


def counterparts(
    network: Any, steps: Sequence[Step], plain_network: Any, plain_steps: Sequence[Step]
) -> dict[str, str]:
    """The plain network's name for each tensor of a call that became the same layers in both."""
    plain = dict(_tensor_names(plain_network, plain_steps))
    return {
        ours: theirs
        for call, names in _tensor_names(network, steps)
        for ours, theirs in zip(names, plain.get(call, ()))
    }


def renamed(table: str, names: Mapping[str, str]) -> str:
    """A table is a heading, and then "<tensor>: <scale>" on each line. TensorRT leaves a tensor with none in floats."""
    heading, *lines = table.splitlines()
    scales = {name: scale for name, _, scale in (line.rpartition(": ") for line in lines)}
    return "\n".join([heading, *(f"{new}: {scales[old]}" for new, old in names.items() if old in scales), ""])


def _tensor_names(network: Any, steps: Sequence[Step]) -> Iterator[tuple[object, list[str]]]:
    for step in steps:
        layers = [layer for layer in map(network.get_layer, step.layers) if _trt.layer_type(layer) != "CONSTANT"]
        inputs = [layer.get_input(number) for layer in layers for number in range(layer.num_inputs)]
        outputs = [layer.get_output(number) for layer in layers for number in range(layer.num_outputs)]
        shapes = [
            tuple(n if isinstance(n, int) else None for n in y.shape) for y in step.outputs
        ]  # formulas may differ
        call = step.origin, step.op, *shapes, *map(_trt.layer_type, layers), len(inputs)
        yield call, [x.name for x in (*inputs, *outputs) if x is not None]
