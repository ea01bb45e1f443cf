"""Records where an eager run turns floats into choices, and which results depend on those."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Callable

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .._base.errors import Location
from .._base.trees import leaves
from .._ir.schemas import acceptable, by_name, name_of, written_tensors
from .races import races

_RANKINGS = ("argmax", "argmin", "max", "min", "topk", "sort", "argsort")
ORDER_STATISTICS = ("median", "nanmedian", "kthvalue")
_MOVES = re.compile(r"to_copy|clone|flip|roll|repeat|upsample_nearest(_exact)?\dd|pixel_(un)?shuffle")
ROUNDINGS = ("floor", "ceil", "round", "trunc")
STEPPING = (*ROUNDINGS, "sign", "sgn", "frac", "remainder", "fmod", "floor_divide")
_JUMPS = (*STEPPING, "heaviside", "threshold", "hardshrink", "histc", "gt", "ge", "lt", "le", "eq", "ne")


def is_step(op: Any) -> bool:
    """torch adds a detach wherever something else still refers to a new tensor, so runs differ in those."""
    return op is not torch.ops.aten.detach.default


def is_inexact(x: torch.Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def storage_of(x: torch.Tensor) -> int:
    return x.untyped_storage()._cdata if x.layout == torch.strided else 0


def made_by(op: Any, args: Any, kwargs: Any, result: Any) -> list[torch.Tensor]:
    """The results that have new values, which leaves out views."""
    given = set(map(storage_of, leaves(torch.Tensor, (args, kwargs))))
    if torch.Tag.inplace_view not in op.tags:
        given -= set(map(storage_of, written_tensors(op, args, kwargs)))
    return [y for y in leaves(torch.Tensor, result) if storage_of(y) not in given]


def may_reorder_ties(op: Any, given: dict[str, Any]) -> bool:
    if name_of(op) in ORDER_STATISTICS:  # on CUDA, any of the equal values may give its index
        return len(op._schema.returns) > 1
    return name_of(op) in ("topk", "sort", "argsort", "nms") and not given.get("stable")


def is_choice(op: Any, given: dict[str, Any], y: torch.Tensor) -> bool:
    """Whether the least change in a float, or another order of ties, can make this result jump."""
    if not any(map(is_inexact, leaves(torch.Tensor, given))):
        return may_reorder_ties(op, given)
    samples_nearest = name_of(op).startswith("grid_sampler") and given.get("interpolation_mode") == 1
    jumps = name_of(op) in _JUMPS or bool(given.get("rounding_mode")) or given.get("sorted") is False
    jumps = jumps or "fake_quantize" in name_of(op) or "obs_fq" in name_of(op)
    return not is_inexact(y) or jumps or samples_nearest


@dataclass(frozen=True)
class Ranking:
    """An argmax, a topk or one of their kin."""

    step: int
    scores: torch.Tensor
    indices: torch.Tensor
    axis: int | None  # None for the flattened scores
    may_reorder_ties: bool
    follows_a_choice: bool

    def is_in_range(self, indices: torch.Tensor) -> bool:
        length = self.scores.shape[self.axis] if self.axis is not None and self.scores.ndim else self.scores.numel()
        return bool(((indices >= 0) & (indices < length)).all())


@dataclass(frozen=True)
class Lineage:
    """Where a tensor of an eager run comes from."""

    location: Location | None = None
    follows_a_choice: bool = False
    ranking: Ranking | None = None  # if these are its indices, perhaps moved or cast
    sources: Callable[[], torch.Tensor] | None = None  # then gives each value's place among them, flattened


class Decisions(TorchDispatchMode):
    def __init__(self, locate: Callable[[], Location | None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ops: list[Any] = []
        self.choices: dict[tuple[int, int], torch.Tensor] = {}  # by step, and place among its results
        self.has_nan = False
        self.has_half = False
        self._locate = locate
        self._lineages: dict[int, Lineage] = {}  # by storage, with `sources` in the order of memory
        self._has_branched = False

    def lineage_of(self, x: torch.Tensor) -> Lineage:
        lineage = self._lineages.get(storage_of(x), Lineage())
        if (in_memory := lineage.sources) is None:
            return lineage
        view = x.shape, x.stride(), x.storage_offset()
        return replace(lineage, sources=lambda: in_memory().as_strided(*view))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, step, name = kwargs or {}, len(self.ops), name_of(op)
        if not is_step(op):
            return op(*args, **kwargs)
        self.ops.append(op)
        result = op(*acceptable(op, args), **kwargs)
        given = by_name(op, args, kwargs)
        lineages = list(map(self.lineage_of, leaves(torch.Tensor, given)))
        follows = self._has_branched or races(op, args) or any(lineage.follows_a_choice for lineage in lineages)
        if name == "local_scalar_dense":  # Python has the value now, and may do anything with it
            self._has_branched = follows
        ranks = name in _RANKINGS and not op._schema.is_mutable and given.get("sorted", True)
        for place, y in enumerate(made_by(op, args, kwargs, result)):
            ranking, sources = None, None
            self.has_half = self.has_half or y.dtype in (torch.float16, torch.bfloat16)
            if chooses := is_choice(op, given, y):
                self.choices[step, place] = y.clone()
            elif y.is_floating_point() and place == 0 and "empty" not in name:
                self.has_nan = self.has_nan or bool(y.isnan().any())
            if chooses and ranks and y is leaves(torch.Tensor, result)[-1] and y.dtype == torch.int64:
                axis = given.get("dim", None if name in ("argmax", "argmin") else -1)
                ties = may_reorder_ties(op, given)
                ranking = Ranking(step, args[0].clone(), self.choices[step, place], axis, ties, follows)
                sources = _in_memory(y, partial(torch.arange, y.numel(), device="cpu"))
            elif _MOVES.fullmatch(name) and len(lineages) == 1 and lineages[0].sources:
                ranking = lineages[0].ranking
                sources = _in_memory(y, partial(_moved, op, lineages[0].sources, args[1:], kwargs))
            self._lineages[storage_of(y)] = Lineage(self._locate(), follows or chooses, ranking, sources)
        return result


def _moved(op: Any, sources: Callable[[], torch.Tensor], args: Any, kwargs: Any) -> torch.Tensor:
    return sources() if name_of(op) in ("to_copy", "clone") else op(sources().double(), *args, **kwargs).long()


def _in_memory(y: torch.Tensor, sources: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    """Laid out like `y`, so that a view of `y` can be taken of them too."""
    shape, strides = y.shape, y.stride()
    return lambda: torch.empty_strided(shape, strides, dtype=torch.int64, device="cpu").copy_(sources().reshape(shape))
