"""Makes an eager run take a path that its inputs would not, by giving it the answers that the trace was given."""

from __future__ import annotations

import contextlib
from collections import defaultdict, deque
from dataclasses import dataclass
from typing import Any, Callable, Collection, Iterator, Mapping, Sequence, TypeVar

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ..._base.errors import Location
from ..._base.trees import map_leaves
from ..._ir.graph import Node
from ..._ir.schemas import VALUE_READS
from ..distinct import SPELLINGS
from ..isolation.indices import check_indices
from ..isolation.scratch import files_spared
from ..numbers import listed

aten = torch.ops.aten
T = TypeVar("T")
_PUTS = (aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)


@dataclass
class Steering:
    truths: Sequence[tuple[Location, bool]]  # what Python reads of each bool tensor
    rows: Mapping[str, tuple[Location, int]]  # by its count, where each mask is first used, and how many rows it keeps
    number_lines: Collection[Location]  # where a number is read, which may be compared
    locate: Callable[[], Location]
    is_obeyed: bool = False  # by the latest call, as far as the truths go

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        answers = _Answers(self)
        with files_spared(), _Reads(self), answers:
            yield
        self.is_obeyed = not any(answers.truths.values())

    def before(self, node: Node, args: Any) -> Any:
        """For a replay, whose masks must be those of the eager run."""
        rows = self.rows.get(node.count_made or "")
        return (_first(args[0], rows[1]),) if rows else args


class _Reads(TorchFunctionMode):
    def __init__(self, steering: Steering) -> None:
        super().__init__()
        self._steering = steering

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in ("item", "tolist") and self._steering.locate() in self._steering.number_lines:
            return listed(args[0].reshape(()) if name == "item" else args[0])
        return function(args[0].bool()) if name == "__bool__" else function(*args, **(kwargs or {}))


class _Answers(TorchDispatchMode):
    def __init__(self, steering: Steering) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.truths, self._rows = _by_line(steering.truths), _by_line(list(steering.rows.values()))
        self._locate = steering.locate
        self._masks: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op in SPELLINGS:  # the trace has a mask in each, which is steered like the model's own
            with self:
                if (spelled := SPELLINGS[op](*args, **kwargs)) is not None:
                    return spelled
        if op is aten.nonzero.default:
            args = (self._next_mask(args[0]),)
        elif op is aten.masked_select.default:
            args = args[0], self._next_mask(torch.broadcast_tensors(*args)[1])
        elif op is aten.index.Tensor or (op in _PUTS and args[2].ndim):
            args = args[0], map_leaves(torch.Tensor, self._index, args[1]), *args[2:]
        check_indices(op, args, kwargs)
        result = op(*args, **kwargs)
        truths = self.truths[self._locate()] if op in VALUE_READS and isinstance(result, bool) else None
        return truths.popleft() if truths else result

    def _index(self, index: torch.Tensor) -> torch.Tensor:
        """A mask that is used again keeps the same rows."""
        if index.dtype not in (torch.bool, torch.uint8):
            return index
        key = id(index), 0 if index.is_inference() else index._version
        if key not in self._masks:
            self._masks[key] = index, self._next_mask(index)
        return self._masks[key][1]

    def _next_mask(self, mask: torch.Tensor) -> torch.Tensor:
        rows = self._rows[self._locate()] if mask.numel() else None
        return _first(mask, rows.popleft()) if rows else mask


def _first(mask: torch.Tensor, count: int) -> torch.Tensor:
    """It is computed from the mask, so that the search for state sees what that depends on."""
    first = torch.arange(mask.numel(), device=mask.device).view(mask.shape) < count
    return torch.where(mask.bool(), first, first)


def _by_line(items: Sequence[tuple[Location, T]]) -> dict[Location, deque[T]]:
    queues: dict[Location, deque[T]] = defaultdict(deque)
    for location, item in items:
        queues[location].append(item)
    return queues
