"""Looks into the ops that have a user's converter, for a way to make NaN or infinities of finite values."""

from __future__ import annotations

import re
from typing import Any, Sequence

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .._base.trees import leaves
from .._ir.custom_calls import CustomCall
from .._ir.graph import Node
from .._ir.ops import CUSTOM
from .._ir.safeguards import is_users
from .._ir.schemas import acceptable, name_of
from .ops import WITH_A_POLE

# The last four make a tensor that an extension's kernel, or NumPy, fills unseen.
_DOUBTFUL = re.compile(r"exp(2|m1)?$|sinh|cosh|logit|erfinv|gamma|xlog|fmod|remainder|linalg|empty|zeros|clone|lift")


def may_make_non_finite(node: Node, calls: Sequence[CustomCall]) -> bool:
    """One of torch's own ops is left to the rules for it. A function is watched on its sample."""
    if node.op is not CUSTOM:
        return is_users(node) and node.op.namespace not in ("aten", "torch2trt")
    call = calls[node.args[2]]
    args, kwargs = call.bind([x.clone() for x in leaves(torch.Tensor, call.sample.arguments)], call.size_samples)
    with torch.no_grad(), _Watcher() as watcher:
        call.function(*args, **kwargs)
    return not watcher.doubts or any(watcher.doubts)  # with no op at all, a kernel may have written in place


class _Watcher(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.doubts: list[bool] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(op)
        is_by_a_number = name in ("div", "pow") and isinstance(args[1], (int, float)) and args[1] >= (name == "pow")
        has_a_pole = name in WITH_A_POLE and not is_by_a_number
        self.doubts.append(op.namespace != "aten" or has_a_pole or bool(_DOUBTFUL.search(name)))
        return op(*acceptable(op, args), **(kwargs or {}))
