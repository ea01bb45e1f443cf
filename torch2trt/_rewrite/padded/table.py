"""The table of rules, and what they share."""

from __future__ import annotations

from typing import Any, Callable

from ..._base.trees import map_leaves
from ..._ir.graph import Node, Value, call_op
from ..._ir.schemas import by_name
from ..._ir.sizes import Size
from .step import Step

RULES: dict[str, Callable[..., Any]] = {}
CANNOT = "it cannot work along an axis whose length depends on a tensor's values"


def rule(names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def name_of(node: Node) -> str:
    return str(node.op.overloadpacket.__name__)


def padded_call(step: Step, node: Node, replaced: dict[int, Any] | None = None) -> Any:
    """The op itself, at the padded lengths."""
    args, kwargs = map_leaves(
        (Value, Size), lambda x: step.tensor(x) if isinstance(x, Value) else step.most(x), (node.args, node.kwargs)
    )
    return call_op(node, tuple((replaced or {}).get(place, arg) for place, arg in enumerate(args)), kwargs)


def counted_axes(step: Step, value: Value) -> list[int]:
    return [axis for axis, length in enumerate(value.shape) if step.is_counted(length)]


def axes_worked(step: Step, node: Node, x: Value, default: Any = None) -> list[int]:
    """Those of the op's own axes that are counted."""
    given = by_name(node.op, node.args, node.kwargs)
    dims = given.get("dim", given.get("dims", default))
    dims = [dims] if isinstance(dims, int) else dims or range(len(x.shape))
    return [axis for axis in counted_axes(step, x) if axis in dims or axis - len(x.shape) in dims]
