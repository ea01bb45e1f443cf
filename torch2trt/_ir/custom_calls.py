"""Calls to functions that have a `@tensorrt_converter`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Sequence

import torch

from .._base.trees import leaves, replace_leaves
from .graph import Value
from .user_converters import Registration


@dataclass
class SeenCall:
    """One call as eager made it."""

    registration: Registration
    arguments: Any
    result: Any
    written: dict[int, int]  # for each result that is an argument changed in place, that argument's position


@dataclass
class CustomCall:
    """One call in the graph. Its node holds the tensors and dynamic sizes; `arguments` shows where they go."""

    sample: SeenCall
    function: Callable[..., Any]
    arguments: Any
    results: list[Value]
    size_samples: list[int]

    def bind(self, tensors: Sequence[Any], sizes: Sequence[Any]) -> Any:
        return replace_leaves(torch.SymInt, sizes, replace_leaves(torch.Tensor, tensors, self.arguments))

    def run(self, tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> list[torch.Tensor]:
        # Clones, so that a write that torch cannot see has no more effect here than it will in the engine.
        args, kwargs = self.bind([tensor.clone() for tensor in tensors], sizes)
        return leaves(torch.Tensor, self.function(*args, **kwargs))
