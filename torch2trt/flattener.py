"""How tensors are nested, in the form that NVIDIA's torch2trt saves."""

from __future__ import annotations

from typing import Any, Dict, Mapping, Sequence

from ._structure import Structure

_Saved = Dict[str, Any]


class Flattener:
    """`schema` is nested like the value, with each tensor's index in its place and None for everything else."""

    def __init__(self, schema: Any, size: int) -> None:
        self.schema = schema
        self.size = size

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
