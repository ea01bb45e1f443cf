"""What converters and passes may know beyond the graph."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Sequence

from .custom_calls import CustomCall
from .graph import Node
from .options import Options
from .safeguards import Safeguards
from .sizes import Lengths


@dataclass(frozen=True)
class Environment:
    """One serves all the passes and converters that make a network. Converters find it as `net.env`."""

    options: Options = field(default_factory=Options)
    is_for_this_gpu: bool = False  # otherwise there are no plugins, and probes run on the evaluator
    safeguards: Safeguards = field(default_factory=Safeguards)
    custom_calls: Sequence[CustomCall] = ()
    builder_config: Any = None  # only for users' converters
    usual_lengths: Lengths = field(default_factory=dict)  # from `opt_shapes`
    greatest_lengths: Lengths = field(default_factory=dict)  # from `max_shapes`, and of a mask's rows
    assumed_finite: set[int] = field(default_factory=set)  # the origins that `assume_finite` was told of

    def non_finite_source(self, node: Node) -> str | None:
        """Where NaN or infinities among the node's operands may come from."""
        return self.safeguards.non_finite.get(node.origin)

    def assume_finite(self, node: Node) -> None:
        """Says that the node's layers are right only for finite values. The inputs that lead to it are then checked."""
        self.assumed_finite.add(node.origin)
