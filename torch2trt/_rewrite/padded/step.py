"""What a rule works with: fake tensors at their padded shapes, whose ops are recorded as the new nodes."""

from __future__ import annotations

import contextlib
import operator
from typing import Any, Callable, Dict, Mapping, Tuple

import numpy as np
import torch

from ..._base.errors import Location, Refused
from ..._base.trees import leaves, map_leaves
from ..._capture.slack import TIED, Estimate, are_tied, cross_products, is_rounded, slack_of
from ..._capture.tracing import Recorder, Symbols, counterexamples
from ..._ir.graph import Node, Value, call_op
from ..._ir.schemas import by_name
from ..._ir.sizes import ROUNDINGS, Size, evaluate, is_float
from .ops import CHECKED

Counts = Dict[str, Tuple[Value, Any]]  # by name, the tensor that has the count, and the greatest that it can be

RULES: dict[str, Callable[..., Any]] = {}
CANNOT = "it cannot work along an axis whose length depends on a tensor's values"
_BOUNDS: dict[str, Any] = {
    "+": operator.add,
    "*": operator.mul,
    "//": operator.floordiv,
    "min": torch.sym_min,
    "max": torch.sym_max,
}
_OF_TENSORS: dict[str, Callable[..., Any]] = {
    **{"+": torch.add, "*": torch.mul, "//": torch.floor_divide, "%": torch.remainder, "/": torch.true_divide},
    **{"min": torch.minimum, "max": torch.maximum, "float": torch.Tensor.float},
    **{"==": torch.eq, "!=": torch.ne, "<": torch.lt, "<=": torch.le},
    **{"and": torch.logical_and, "or": torch.logical_or, "not": torch.logical_not},
}
_ON_FLOATS: dict[str, Callable[..., Any]] = {**_OF_TENSORS, "+": operator.add, "*": operator.mul}


def rule(names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


class Step:
    def __init__(self, symbols: Symbols, location: Location, twins: Mapping[Value, Value], counts: Counts) -> None:
        self.is_counted = symbols.is_counted
        self._symbols, self._twins, self._counts = symbols, twins, counts
        self._recorder = Recorder(symbols, lambda: location)

    @property
    def nodes(self) -> list[Node]:
        return self._recorder.graph.nodes

    def run(self, function: Callable[[Step], Any]) -> list[Value]:
        with self._symbols.questions_set_aside(), torch.no_grad(), self._recorder.recording():
            return [self._recorder.value_of(result) for result in leaves(torch.Tensor, function(self))]

    def tensor(self, value: Value) -> torch.Tensor:
        return self._recorder.stand_in(self._twins.get(value, value))

    def define_count(self, size: Any, count: torch.Tensor, most: Any) -> None:
        self._counts[size.args[0]] = self._recorder.value_of(count), most

    def most(self, size: Any) -> Any:
        """The padded length."""
        return self._bound(size, is_upper=True)

    def may_be_negative(self, size: Any) -> bool:
        return size is not None and self._symbols.ranges.extremes(size)[0] < 0

    def may_differ(self, a: Any, b: Any) -> bool:
        """Of two padded lengths."""
        sizes = self._symbols.size(a), self._symbols.size(b)
        test = Size("==", sizes)
        return sizes[0] != sizes[1] and (not test.axes or bool(counterexamples(test, self._symbols.ranges)[0]))

    def places(self, value: Value, axis: int) -> torch.Tensor:
        return torch.arange(self.most(value.shape[axis]), device=value.device)

    def fitted(self, x: torch.Tensor, value: Value) -> torch.Tensor:
        """With just the room that the value has. Parts may have more between them, as with n rows and 10 - n."""
        for axis, length in enumerate(value.shape):
            if self.may_differ(x.shape[axis], most := self.most(length)):
                is_cut = isinstance(most, int) and isinstance(x.shape[axis], int) and most < x.shape[axis]
                x = x.narrow(axis, 0, most) if is_cut else rows_at(x, axis, self.places(value, axis))
        return x

    def count(self, size: Any) -> torch.Tensor:
        """The true value, as a tensor with no axes."""
        if not isinstance(size, Size) or (size.op == "axis" and not self.is_counted(size)):
            device = next(iter(self._counts.values()))[0].device
            dtype = torch.float32 if isinstance(size, float) else torch.int64
            return torch.full((), self._symbols.number(size), dtype=dtype, device=device)
        if size.op == "axis":
            return self.tensor(self._counts[size.args[0]][0])
        size = self._in_integers(size)
        if not _is_arithmetic(size) and (found := self._looked_up(size)) is not None:
            return found
        if size.op not in _OF_TENSORS:
            raise Refused(f"an engine cannot compute {size}")
        if _compares_floats(size):
            return self._compared(size)
        return _OF_TENSORS[size.op](*map(self.count, size.args))  # type: ignore[no-any-return]

    def is_real(self, value: Value, axes: Any = None) -> torch.Tensor:
        """False in the padding of these axes, or of all. It broadcasts against the value."""
        result, rank = torch.ones((), dtype=torch.bool, device=value.device), len(value.shape)
        for axis, length in enumerate(value.shape):
            if self.is_counted(length) and (axes is None or axis in axes):
                is_inside = self.places(value, axis) < self.count(length)
                is_inside = is_inside.view(-1, *[1] * (rank - axis - 1))
                result = result & is_inside if result.ndim else is_inside
        return result

    def filled(self, value: Value, filler: Any, axes: Any = None) -> torch.Tensor:
        """The tensor, with `filler` in its padding."""
        x, is_real = self.tensor(value), self.is_real(value, axes)
        return torch.where(is_real, x, x.new_full((), filler)) if is_real.ndim else x

    def call(self, node: Node, replaced: dict[int, Any] | None = None) -> Any:
        """The op itself, at the padded lengths."""
        args, kwargs = map_leaves(Value, self.tensor, map_leaves(Size, self.most, (node.args, node.kwargs)))
        return call_op(node, tuple((replaced or {}).get(place, arg) for place, arg in enumerate(args)), kwargs)

    def counted_axes(self, value: Value) -> list[int]:
        return [axis for axis, length in enumerate(value.shape) if self.is_counted(length)]

    def axes_worked(self, node: Node, default: Any = None) -> list[int]:
        """The counted axes of its first operand along which the op works."""
        x, given = node.args[0], by_name(node.op, node.args, node.kwargs)
        dims = given.get("dim", given.get("dims", default))
        dims = [dims] if isinstance(dims, int) else dims or range(len(x.shape))
        return [axis for axis in self.counted_axes(x) if axis in dims or axis - len(x.shape) in dims]

    def require(self, test: Size, carrier: Value) -> Any:
        return CHECKED(self.tensor(carrier), ~self.count(test), f"The number of rows must be such that {test}")

    def _looked_up(self, size: Size) -> torch.Tensor | None:
        """A rounding or a root. Lowering computes those of the inputs' sizes, and those of a count are listed."""
        like = self.count(0.0 if is_float(size) else 0)
        if not self.is_counted(size):
            with contextlib.suppress(KeyError):
                return like.new_full((), self._symbols.number(size))
        elif size.op not in _OF_TENSORS and (values := self._listed(size)) is not None:
            table = torch.tensor(values.tolist(), dtype=like.dtype, device=like.device)
            return rows_at(table, 0, self.count(Size.axis(min(size.axes))).view(1)).view(())
        return None

    def _listed(self, size: Size) -> Any:
        """Its value for each number of rows, if it depends on one count alone. Where it has none, Python raises."""
        if len(size.axes) > 1:
            return None
        grid, is_exhaustive = self._symbols.ranges.grid(size)
        return np.nan_to_num(evaluate(size, grid), posinf=0, neginf=0) if is_exhaustive else None

    def _in_integers(self, test: Size) -> Size:
        """3 * 0.1 > 0.3 holds in Python and not in float32, so the counts at which such a test holds are listed."""
        if not _compares_floats(test) or len(test.axes) != 1:
            return test
        grid, is_exhaustive = self._symbols.ranges.grid(test)
        ((name, lengths),) = grid.items()
        if not is_exhaustive:
            return test
        turns = np.flatnonzero(np.diff(evaluate(test, grid), prepend=False, append=False)) + lengths[0]
        length, spans = Size.axis(name), turns.reshape(-1, 2).tolist() or [[0, 0]]
        within = (Size("and", (Size("<=", (first, length)), Size("<", (length, end)))) for first, end in spans)
        return Size.chain("or", within)  # type: ignore[no-any-return]

    def _compared(self, test: Size) -> torch.Tensor:
        """Floats that could not be listed. The call fails where their rounding would decide."""
        function: Callable[..., torch.Tensor] = _OF_TENSORS[test.op]
        for order in (1, -1):
            share, threshold = test.args[::order]
            if isinstance(share, Size) and share.op == "/":
                (x, of_x), (y, of_y) = map(self._estimate, share.args)
                if of_x is of_y is None and (products := cross_products(x.float(), y.float(), threshold)):
                    return function(*products[::order])
        a, b = map(self._estimate, test.args)
        truth, tied = function(a.value, b.value), are_tied(a, b)
        return truth if tied is None else CHECKED(truth, tied, TIED)

    def _estimate(self, size: Any) -> Estimate:
        if not isinstance(size, Size) or not is_float(size) or size.op not in _ON_FLOATS:
            return Estimate.rounded(self.count(size), is_float(size) if isinstance(size, Size) else is_rounded(size))
        function, operands = _ON_FLOATS[size.op], list(map(self._estimate, size.args))
        value = function(*(one.value for one in operands))
        return Estimate(value, operands[0].slack if size.op == "float" else slack_of(value, function, *operands))

    def _bound(self, size: Any, is_upper: bool) -> Any:
        """The greatest or the least that a size can be, whatever the counts are."""
        if not isinstance(size, Size) or size.op == "axis":
            if not self.is_counted(size):
                return self._symbols.number(size)
            return self._counts[size.args[0]][1] if is_upper else 0
        if size.op not in _BOUNDS and not self.is_counted(size):
            with contextlib.suppress(KeyError):  # torch has a number for each whole length, but not for each part
                return self._symbols.number(size)
        if size.op == "%" and isinstance(size.args[1], int) and size.args[1] > 0 and self.is_counted(size):
            return size.args[1] - 1 if is_upper else 0
        if size.op in ROUNDINGS and self.is_counted(size) and (values := self._listed(size)) is not None:
            return self._greatest(size, values) if is_upper else int(values.min())
        if size.op not in _BOUNDS or (size.op == "//" and self.is_counted(size.args[1])):
            raise Refused(f"the greatest value of {size} is not known")
        # A factor's bound turns round if the other factor is negative.
        turns = [size.op in ("*", "//") and _is_negated(other) for other in reversed(size.args)]
        return _BOUNDS[size.op](*(self._bound(arg, is_upper != turn) for arg, turn in zip(size.args, turns)))

    def _greatest(self, size: Size, values: Any) -> Any:
        """Of a count's rounding. It must follow a dynamic room, or `topk` would ask for more rows than there are."""
        room = self._symbols.size(self._counts[min(size.axes)][1])
        if not isinstance(room, Size) or (np.diff(values) < 0).any():
            return int(values.max())
        at_the_room = _with_count(size, room)
        return self._symbols.opaque(at_the_room, evaluate(at_the_room, self._symbols.traced_lengths(room)))


def _with_count(size: Any, count: Size) -> Any:
    if not isinstance(size, Size):
        return size
    return count if size.op == "axis" else Size(size.op, tuple(_with_count(arg, count) for arg in size.args))


def _compares_floats(size: Size) -> bool:
    return size.op in ("<", "<=", "==", "!=") and any(map(is_float, size.args))


def _is_arithmetic(size: Any) -> bool:
    if not isinstance(size, Size) or size.op == "axis":
        return True
    return size.op in _OF_TENSORS and all(map(_is_arithmetic, size.args))


def _is_negated(size: Any) -> bool:
    if not isinstance(size, Size):
        return bool(size < 0)
    return size.op in ("*", "//") and _is_negated(size.args[0]) != _is_negated(size.args[1])


def rows_at(x: torch.Tensor, axis: int, places: torch.Tensor) -> torch.Tensor:
    """Only padding has places that are out of range, and any row will do for it."""
    return x.index_select(axis, places.clamp(0, x.shape[axis] - 1))
