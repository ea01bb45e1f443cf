"""Records where an eager run turns floats into choices, and which results depend on those."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .._capture.locations import Locator
from .._errors import Location
from .._schemas import acceptable, by_name, written_tensors
from .._trees import leaves

_RANKINGS = ("argmax", "argmin", "max", "min", "topk", "sort", "argsort")
_JUMPS = (
    *("floor", "ceil", "round", "trunc", "sign", "sgn", "frac", "remainder", "fmod", "floor_divide"),
    *("heaviside", "threshold", "hardshrink", "histc", "gt", "ge", "lt", "le", "eq", "ne"),
)


def name_of(op: Any) -> str:
    """The same for an op's overloads and its in-place form."""
    return str(op.overloadpacket.__name__).strip("_")


def storage_of(x: torch.Tensor) -> int:
    return x.untyped_storage()._cdata if x.layout == torch.strided else 0


def made_by(op: Any, args: Any, kwargs: Any, result: Any) -> list[torch.Tensor]:
    """The results that have new values, which leaves out views."""
    given = set(map(storage_of, leaves(torch.Tensor, (args, kwargs))))
    if torch.Tag.inplace_view not in op.tags:
        given -= set(map(storage_of, written_tensors(op, args, kwargs)))
    return [y for y in leaves(torch.Tensor, result) if storage_of(y) not in given]


def may_reorder_ties(op: Any, given: dict[str, Any]) -> bool:
    return name_of(op) in ("topk", "sort", "argsort") and not given.get("stable")


def is_choice(op: Any, given: dict[str, Any], y: torch.Tensor) -> bool:
    """Whether the least change in a float, or another order of ties, can make this result jump."""
    if not any(x.is_floating_point() for x in leaves(torch.Tensor, given)):
        return may_reorder_ties(op, given)
    samples_nearest = name_of(op).startswith("grid_sampler") and given.get("interpolation_mode") == 1
    jumps = name_of(op) in _JUMPS or bool(given.get("rounding_mode")) or given.get("sorted") is False
    return not y.is_floating_point() or jumps or samples_nearest


@dataclass(frozen=True)
class Ranking:
    """An argmax, a topk or one of their kin."""

    step: int
    scores: torch.Tensor
    indices: torch.Tensor
    axis: int | None  # None for the flattened scores
    may_reorder_ties: bool
    follows_a_choice: bool


@dataclass(frozen=True)
class Origin:
    location: Location = Location()  # noqa: RUF009 (it is frozen)
    follows_a_choice: bool = False
    ranking: Ranking | None = None  # if these are its indices


class Decisions(TorchDispatchMode):
    def __init__(self, model: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ops: list[Any] = []
        self.choices: dict[tuple[int, int], torch.Tensor] = {}  # by step, and place among its results
        self.has_nan = False
        self._locator = Locator(model)
        self._origins: dict[int, Origin] = {}
        self._has_branched = False

    def origin_of(self, x: torch.Tensor) -> Origin:
        return self._origins.get(storage_of(x), Origin())

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, step = kwargs or {}, len(self.ops)
        self.ops.append(op)
        result = op(*acceptable(op, args), **kwargs)
        given = by_name(op, args, kwargs)
        follows = self._has_branched or any(self.origin_of(x).follows_a_choice for x in leaves(torch.Tensor, given))
        if name_of(op) == "local_scalar_dense":  # Python has the value now, and may do anything with it
            self._has_branched = follows
        for place, y in enumerate(made_by(op, args, kwargs, result)):
            ranking = self.origin_of(args[0]).ranking if name_of(op) in ("to_copy", "clone") else None
            if chooses := is_choice(op, given, y):
                self.choices[step, place] = y.clone()
                if name_of(op) in _RANKINGS and _is_index(y, result) and given.get("sorted", True):
                    axis = given.get("dim", None if name_of(op) in ("argmax", "argmin") else -1)
                    ties = may_reorder_ties(op, given)
                    ranking = Ranking(step, args[0].clone(), self.choices[step, place], axis, ties, follows)
            elif y.is_floating_point() and place == 0 and "empty" not in name_of(op):
                self.has_nan = self.has_nan or bool(y.isnan().any())
            self._origins[storage_of(y)] = Origin(self._locator.here(), follows or chooses, ranking)
        return result


def _is_index(y: torch.Tensor, result: Any) -> bool:
    return y is leaves(torch.Tensor, result)[-1] and y.dtype == torch.int64
