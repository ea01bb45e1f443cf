"""What converters know of the conversion that they are part of."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Sequence

from .._capture.custom_calls import CustomCall
from .._ir.graph import Node
from .._ir.options import Options
from .._ir.routes import Route
from .._ir.safeguards import Safeguards


@dataclass(frozen=True)
class Conversion:
    """What stays the same for all the converters in one conversion."""

    calls: Sequence[CustomCall]
    options: Options
    builder_config: Any
    is_for_this_gpu: bool
    routes: list[Route] = field(default_factory=list)
    safeguards: Safeguards = field(default_factory=Safeguards)
    trusting: set[int] = field(default_factory=set)  # the origins that `assume_finite` was told of

    def non_finite_source(self, node: Node) -> str | None:
        """Where NaN or infinities among the node's operands may come from."""
        return self.safeguards.non_finite.get(node.origin)

    def assume_finite(self, node: Node) -> None:
        """Says that the node's layers are right only for finite values. The inputs that lead to it are then checked."""
        self.trusting.add(node.origin)
