"""How tensors are nested, in the form that NVIDIA's torch2trt saves."""

from __future__ import annotations

import itertools
from typing import Any, Callable, Dict, Mapping, Sequence

import torch

from ._ir.structure import Structure, check_extent

_Saved = Dict[str, Any]


class Flattener:
    """Takes the tensors out of nested lists, tuples and dicts, and puts them back.

    `schema` is nested like the value, with each tensor's index in its place and None for everything else.
    """

    def __init__(self, schema: Any, size: int) -> None:
        self.schema = schema
        self.size = size

    @staticmethod
    def from_value(value: Any, condition: Callable[[Any], bool] = torch.is_tensor) -> Flattener:
        """Numbers what meets `condition`, depth first and with dict keys sorted. By default that is every tensor."""
        numbers, count = itertools.count(), itertools.count(1)

        def walk(item: Any, level: int) -> Any:
            check_extent("the value", level, next(count))
            if condition(item):
                return next(numbers)
            if isinstance(item, dict):
                numbered = {key: walk(item[key], level + 1) for key in sorted(item)}
                return {key: numbered[key] for key in item}
            if isinstance(item, (list, tuple)):
                return (list if isinstance(item, list) else tuple)(walk(part, level + 1) for part in item)
            return None

        return Flattener(walk(value, 0), next(numbers))

    @staticmethod
    def from_dict(x: Mapping[str, Any]) -> Flattener:
        return Flattener(x["schema"], x["size"])

    def dict(self) -> _Saved:
        return {"schema": self.schema, "size": self.size}

    def flatten(self, value: Any) -> list[Any]:
        return Structure.from_schema(self.schema).flatten(value, "value")

    def unflatten(self, flattened: Sequence[Any]) -> Any:
        return Structure.from_schema(self.schema).unflatten(flattened)

    def __len__(self) -> int:
        return self.size
