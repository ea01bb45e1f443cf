"""A call in eager that an oracle can repeat, and that leaves the model, its inputs and torch as they were."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any, Callable, ContextManager, Iterator, Sequence

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .._base.capacity import is_out_of_memory
from .._base.errors import Location
from .._base.trees import leaves, map_leaves
from .._capture import Capture, Run, run_graph
from .._ir.graph import Node
from .._ir.schemas import acceptable, by_name
from .full_float32 import full_float32

_INDEX_PARAMETERS = ("index", "indices", "offsets", "repeats", "target")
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


class IndexGuard(TorchDispatchMode):
    """Raises for an index that is out of range. In a CUDA kernel it would end the process's use of the GPU."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = by_name(op, args, kwargs)
        if isinstance(regions := given.get("rois"), torch.Tensor):  # torchvision checks these on no device
            if not ((regions[:, 0] > -1) & (regions[:, 0] < len(args[0]))).all():
                raise IndexError("A region names an image that is not in the batch.")
        elif _takes_indices(given) and any(map(_is_unchecked, leaves(torch.Tensor, given))):
            on_cpu, named = map_leaves(torch.Tensor, _stand_in, (args, kwargs))
            with contextlib.suppress(NotImplementedError):  # an extension's op may have no CPU kernel
                op(*on_cpu, **named)
        return op(*acceptable(op, args), **kwargs)


def _takes_indices(given: dict[str, Any]) -> bool:
    indices = leaves(torch.Tensor, [given.get(name) for name in _INDEX_PARAMETERS])
    return any(x.dtype in (torch.int32, torch.int64) for x in indices)


def _is_unchecked(x: torch.Tensor) -> bool:
    return x.device.type != "cpu"


def _stand_in(x: torch.Tensor) -> torch.Tensor:
    return torch.empty(x.shape, dtype=torch.float32, device="cpu") if x.is_floating_point() else x.to("cpu", copy=True)
