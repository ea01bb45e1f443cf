"""Results whose length depends on values. Each such length is a dynamic axis of its own, a count."""

from __future__ import annotations

import dis
import sys
from typing import Any, ContextManager, Sequence

import torch

from ..._ir.graph import Node, Value
from ..._ir.ops import NMS
from ..._ir.schemas import by_name
from ..patching import substituted
from .symbols import Symbols

aten = torch.ops.aten
_PUTS = (aten.index_put.default, aten.index_put_.default)
BOXES = "torchvision.ops.boxes"
BRANCHES = ("_batched_nms_vanilla", "_batched_nms_coordinate_trick")
FIXED_SHAPE_ADVICE = "Keep a fixed shape, with torch.where or topk, or move this out of the converted module."
ROWS_ADVICE = (
    "Work on all the rows at once, or return them and go through them outside the converted module.\n"
    "docs/guide/detection.md shows that for a detector that pastes each mask, or finds keypoints in each box."
)


def has_counted_result(op: Any) -> bool:
    return op is NMS or (torch.Tag.dynamic_output_shape in op.tags and op is not aten.index.Tensor)


class Masks:
    """Restates ops that take a mask, so that only `nonzero` and NMS make counts."""

    def __init__(self, recorder: Any, symbols: Symbols) -> None:
        self._recorder, self._symbols = recorder, symbols
        self._places: dict[Value, tuple[int, Sequence[torch.Tensor]]] = {}  # a mask used again has the same count

    def restated(self, op: Any, args: Any) -> tuple[Any, Any]:
        if op.name() == "torchvision::nms":
            if missing := _missing_branches():
                what = f"This torchvision has no {missing[0]}, so capture cannot follow its NMS."
                self._recorder.stop(what, "Convert with torchvision 0.16 to 0.28, or update torch2trt.")
            return NMS, (args[0], args[1], None, args[2])
        if op is aten.unbind.int and self._symbols.is_counted(self._symbols.size(args[0].shape[(*args, 0)[1]])):
            self._recorder.stop("Python loops here over rows whose number depends on a tensor's values.", ROWS_ADVICE)
        if op is aten.masked_select.default:
            with self._recorder:
                x, mask = map(torch.atleast_1d, torch.broadcast_tensors(*args))
            op, args = aten.index.Tensor, (x, [mask])
        if op is aten.index.Tensor or (op in _PUTS and self._needs_places(*args[1:3])):
            return op, (args[0], [part for index in args[1] for part in self._as_places(index)], *args[2:])
        return op, args

    def forget(self, written: torch.Tensor) -> None:
        storage = written.untyped_storage()._cdata
        self._places = {mask: entry for mask, entry in self._places.items() if entry[0] != storage}

    def _needs_places(self, indices: Sequence[torch.Tensor | None], values: torch.Tensor) -> bool:
        """A lone mask with fixed values is only a choice between two tensors."""
        is_counted = any(self._symbols.is_counted(self._symbols.size(length)) for length in values.shape)
        return is_counted or sum(index is not None for index in indices) > 1

    def _as_places(self, index: torch.Tensor | None) -> Sequence[torch.Tensor | None]:
        if index is None or index.dtype not in (torch.bool, torch.uint8) or not index.ndim:
            return [index]
        mask = self._recorder.value_of(index)
        if mask not in self._places:
            with self._recorder:
                self._places[mask] = index.untyped_storage()._cdata, index.nonzero().unbind(1)
        return self._places[mask][1]


def counted_result(symbols: Symbols, node: Node, args: Sequence[Any]) -> torch.Tensor | None:
    """A fake result for an op that makes a count or cuts one short. torch would ask for the values."""
    if node.op in (aten.nonzero.default, NMS):
        most = symbols.size(args[0].shape[0] if node.op is NMS else args[0].numel())
        shape: list[Any] = [symbols.new_count(most), *([] if node.op is NMS else [args[0].ndim])]
        if node.op is NMS:
            symbols.boxes[shape[0].args[0]] = most
        return symbols.empty(shape, torch.int64, args[0].device)
    if node.op is aten.slice.Tensor:
        given = by_name(node.op, args, {})
        x, dim, end = args[0], given.get("dim", 0), given.get("end")
        is_head = (
            isinstance(end, int) and 0 < end < sys.maxsize and not given.get("start") and given.get("step", 1) == 1
        )
        if is_head and symbols.is_counted(node.args[0].shape[dim]):
            shape = list(x.shape)
            shape[dim] = torch.sym_min(shape[dim], end)
            with symbols.questions_set_aside():
                return x.as_strided(shape, x.stride())  # type: ignore[no-any-return]
    return None


def _missing_branches() -> list[str]:
    return [name for name in BRANCHES if not hasattr(sys.modules[BOXES], name)] if BOXES in sys.modules else []


def whole_batched_nms(symbols: Symbols) -> ContextManager[None]:
    """torchvision's function branches on the number of boxes, and no mode sees it. Both its branches become one op."""
    module = sys.modules.get(BOXES)
    if module is None or _missing_branches():  # a model with no NMS still converts
        return substituted([])
    code = getattr(module.batched_nms, "__wrapped__", module.batched_nms).__code__
    lines = {(code.co_filename, line) for _, line in dis.findlinestarts(code)}
    symbols.unbranched = lines

    def branch(real: Any, boxes: torch.Tensor, scores: torch.Tensor, idxs: torch.Tensor, iou_threshold: float) -> Any:
        if symbols.is_inside_torch:  # the op is computed, for boxes that are constants
            return real(boxes, scores, idxs, iou_threshold)
        guards = symbols.guards.items()
        symbols.guards = {key: g for key, g in guards if (g.location.file, g.location.line) not in lines}
        return NMS(boxes, scores, idxs, iou_threshold)

    return substituted((module, name, branch) for name in BRANCHES)
