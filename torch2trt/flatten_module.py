"""Wrappers between a module with nested arguments and one that takes and returns a row of tensors."""

from __future__ import annotations

from typing import Any, Callable

import torch

from .flattener import Flattener


class _Wrapper(torch.nn.Module):
    def __init__(
        self,
        module: Callable[..., Any],
        input_flattener: Flattener | None = None,
        output_flattener: Flattener | None = None,
    ) -> None:
        super().__init__()
        self.module, self.input_flattener, self.output_flattener = module, input_flattener, output_flattener


class Flatten(_Wrapper):
    """Takes the tensors of a nested `module`, one by one or in one list, and returns a list."""

    def forward(self, *tensors: Any) -> Any:
        if self.input_flattener is not None:
            tensors = self.input_flattener.unflatten(_as_row(tensors[0]) if len(tensors) == 1 else tensors)
        result = self.module(*tensors)
        return result if self.output_flattener is None else self.output_flattener.flatten(result)


class Unflatten(_Wrapper):
    """Takes and returns nested values, for a `module` that works on their tensors."""

    def forward(self, *nested: Any) -> Any:
        result = self.module(*(nested if self.input_flattener is None else self.input_flattener.flatten(nested)))
        return result if self.output_flattener is None else self.output_flattener.unflatten(_as_row(result))


def _as_row(value: Any) -> Any:
    return value if isinstance(value, (list, tuple)) else [value]
