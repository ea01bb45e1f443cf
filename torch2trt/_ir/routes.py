"""What a converted module tells of the ops that can be built in more than one way."""

from __future__ import annotations

from typing import NamedTuple


class Route(NamedTuple):
    """How one resize, topk or sort was built, or another operation that went through a plugin.

    Attributes:
        op: The call, with its inputs' dtypes and shapes.
        where: Its submodule, file and line.
        route: `"layer"` for TensorRT's own, `"plugin"`, `"exact-layers"` or `"copy"`.
        reason: Why that route was taken.
    """

    op: str
    where: str
    route: str
    reason: str

    def __str__(self) -> str:
        return f"{self.op} in {self.where}: {self.route}, because {self.reason}"
