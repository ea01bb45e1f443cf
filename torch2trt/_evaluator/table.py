"""The layer types that the evaluator can compute."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, TypeVar

import torch

from .. import _trt

F = TypeVar("F", bound=Callable[..., Any])


class Entry(NamedTuple):
    class_name: str
    compute: Callable[..., Any]


LAYERS: dict[str, Entry] = {}


def computes(layer_type: str, class_name: str) -> Callable[[F], F]:
    """Registers `function(layer, *inputs)`."""

    def register(function: F) -> F:
        LAYERS[layer_type] = Entry(class_name, function)
        return function

    return register


def read_weights(weights: Any) -> torch.Tensor:
    tensor = torch.from_numpy(_trt.read_weights(weights))
    return tensor.float() if tensor.dtype == torch.float16 else tensor


def axes_in(mask: int) -> list[int]:
    return [axis for axis in range(mask.bit_length()) if mask >> axis & 1]
