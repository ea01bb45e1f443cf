"""What a converted module tells of the ops that can be built in more than one way."""

from __future__ import annotations

from typing import NamedTuple


class Route(NamedTuple):
    op: str
    where: str
    route: str  # "layer" for TensorRT's own, "plugin", "exact-layers", or "copy"
    reason: str

    def __str__(self) -> str:
        return f"{self.op} in {self.where}: {self.route}, because {self.reason}"
