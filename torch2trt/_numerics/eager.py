"""A call in eager that an oracle can repeat, and that leaves the model, its inputs and torch as they were."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any, Callable, ContextManager, Iterator, Sequence

import torch

from .._base.capacity import is_out_of_memory
from .._base.errors import Location
from .._capture import Capture, Run, run_graph
from .._capture.isolation.indices import IndexGuard
from .._ir.graph import Node
from .full_float32 import full_float32

Given = Callable[[torch.Tensor], torch.Tensor]  # may change each input first


class Misnested(ValueError):
    """The model gives something else than the engine does."""


@dataclass(frozen=True)
class Eager:
    """One call, to be made any number of times."""

    # Gives the results under a dispatch mode, in the engine's order. The call's writes last until the block ends.
    running: Callable[[Any, Given], ContextManager[list[torch.Tensor]]]
    locate: Callable[[], Location | None] = lambda: None
    learned: Sequence[torch.Tensor] = ()  # those that are no longer of the class Parameter


def of_graph(captured: Capture, run: Run) -> Eager:
    """It calls none of the model's own code, such as its hooks."""

    @contextlib.contextmanager
    def running(mode: Any, given: Given) -> Iterator[list[torch.Tensor]]:
        with full_float32():
            inputs = list(map(given, run.inputs))
            with IndexGuard(), mode:  # type: ignore[no-untyped-call]
                results = run_graph(captured.graph, inputs, run.lengths, captured.custom_calls, as_in_an_engine)
        yield results

    constants = captured.graph.constants()
    return Eager(running, learned=[x.constant for x in constants if x.is_learned and x.constant is not None])


@contextlib.contextmanager
def unless_eager_rejects(*others: type[Exception]) -> Iterator[None]:
    """Leaves the block where an op raises for made-up values. A lack of memory says nothing of those, and is raised."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error) or not isinstance(error, (RuntimeError, IndexError, *others)):
            raise


def is_uninitialised(node: Node) -> bool:
    return "empty" in node.op.name()


def as_in_an_engine(node: Node, args: Any, results: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    return [torch.zeros_like(y) for y in results] if is_uninitialised(node) else results
