"""The layer types that the evaluator can compute."""

from __future__ import annotations

from typing import Any, Callable, TypeVar

import torch

from .. import _trt

F = TypeVar("F", bound=Callable[..., Any])


LAYERS: dict[str, Callable[..., Any]] = {}


def computes(layer_type: str) -> Callable[[F], F]:
    """Registers `function(layer, *inputs)`."""

    def register(function: F) -> F:
        LAYERS[layer_type] = function
        return function

    return register


def read_weights(weights: Any) -> torch.Tensor:
    if not weights.size:  # which may be of a type that NumPy lacks
        return torch.empty(0, dtype=torch.float32)
    tensor = torch.from_numpy(_trt.read_weights(weights))
    return tensor.float() if tensor.dtype == torch.float16 else tensor
