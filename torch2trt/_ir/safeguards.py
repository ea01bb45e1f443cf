"""What an engine needs beyond its plain layers. Nodes are known by their origins."""

from __future__ import annotations

from dataclasses import dataclass, field

from .._base.trees import leaves
from .._ir.ops import CUSTOM
from .graph import Node, Value
from .limits import Limit
from .schemas import by_name
from .user_converters import ATEN_CONVERTERS


@dataclass(frozen=True)
class Safeguards:
    limits: dict[int, Limit] = field(default_factory=dict)  # by the input's number, should the engine need them
    non_finite: dict[int, str] = field(default_factory=dict)  # nodes that need exact forms, and where theirs come from
    infinite: frozenset[int] = frozenset()  # those of them that may meet more than NaN
    checked: dict[int, float] = field(default_factory=dict)  # products that fail for an operand beyond this magnitude
    checked_masks: frozenset[int] = frozenset()  # attentions that fail for a row with nothing to attend to
    beyond_half: frozenset[int] = frozenset()  # nodes that compute in float32, for their range or a long memory
    near_poles: frozenset[int] = frozenset()  # nodes whose smallest results a logarithm or a division magnifies
    scales: dict[int, float] = field(default_factory=dict)  # powers of two that keep products' results within half

    @property
    def changes_layers(self) -> bool:
        return bool(self.non_finite or self.checked or self.checked_masks or self.beyond_half or self.near_poles)


def is_users(node: Node) -> bool:
    """Nothing is known of what a user's layers do with NaN, so they are guarded as products are."""
    return node.op is CUSTOM or node.op in ATEN_CONVERTERS


def factors_of(product: Node) -> list[Value]:
    """The computed floats that it multiplies. A bias or a mask is only added, which loses nothing."""
    given = by_name(product.op, product.args, product.kwargs)
    added = ("bias", "mask", "self" if "add" in product.op.name() else "")
    factors = leaves(Value, [value for name, value in given.items() if name not in added])
    return [x for x in factors if x.constant is None and x.dtype.is_floating_point]
