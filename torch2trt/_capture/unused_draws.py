"""Keeps TorchScript's tracer, which runs under no dispatch mode, from advancing torch's generator."""

from __future__ import annotations

import contextlib
from typing import Any, ContextManager, Iterator

import torch
from torch.overrides import TorchFunctionMode

from . import Capture
from .isolation.tensors import writes_undone

_DRAWS = (
    *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like"),
    *("bernoulli", "multinomial", "normal", "poisson", "bernoulli_", "normal_", "random_", "uniform_", "exponential_"),
)


def unused_draws_untraced(captured: Capture) -> ContextManager[Any]:
    """They would be frozen, so none may reach the result."""
    has_drawn = any(name in _DRAWS for name, _ in captured.runs[0].steps)
    is_used = any(node.is_random for node in captured.graph.nodes)
    return _Untraced() if has_drawn and not is_used else contextlib.nullcontext()


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


class _Untraced(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") not in _DRAWS:
            return function(*args, **(kwargs or {}))
        with untraced(), writes_undone():
            return function(*args, **(kwargs or {}))
