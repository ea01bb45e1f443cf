"""Finds the values that may be NaN or infinite although the inputs are as finite as the sample.

Each value has an extent. Pointwise ops need no rule for it: they are run on rows of telling numbers from their
operands' extents. The rows stay aligned along a chain, so `x * x` is never negative, and `where(x > 0, x.log(), 0)` is
finite.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, Collection, Iterator, Mapping, Sequence

import torch

from .._base.trees import map_leaves
from .._ir.graph import Graph, Node, Value
from .._ir.limits import NON_FINITE
from .._ir.ops import ATTENTION, zeroes_masked_rows
from .._ir.safeguards import factors_of, is_users
from .._ir.schemas import by_name, scalar_operands
from .._ir.sizes import Lengths, Size, evaluate
from .._numerics import is_product
from . import ops, roles
from .extents import Extent

# How large values get is for the trials to find. These bounds let an exponential overflow, and no polynomial.
_ANY, _CEILING = Extent(-1e4, 1e4), 1e12
_TELLING = [sign * size for size in (0, 1e-3, 0.5, 1, math.pi / 2, 2, math.pi, 100) for sign in (1, -1)]
_ROW = 4096  # enough for every pair of them to meet
_HALF_UNDERFLOW = 2.0**-25
_NEAR_ZERO, _STEEP = 5e-4, 500
# No trial lands near a singular matrix, or on the greatest determinant.
_OF_A_MATRIX = ("linalg_inv_ex", "_linalg_solve_ex", "_linalg_det", "_linalg_slogdet")


@dataclass
class Exposure:
    graph: Graph
    on_sample: Mapping[Value, Extent]
    seen: Mapping[Value, Extent]  # on the sample and at other shapes
    taken: Mapping[Value, frozenset[str]]  # the kinds of non-finite value that each input may hold
    smallest: Lengths
    doubted: Collection[Node]  # users' ops that may give any value
    has_half: bool
    overflowing: frozenset[Value] = frozenset()  # in the trials

    def __post_init__(self) -> None:
        self.sources: dict[Value, str] = {}  # of the values that may be NaN or infinite
        self.checked: dict[Node, bool] = {}  # products, and whether their operands have no bound
        self.checked_masks: list[Node] = []
        self._generator = torch.Generator().manual_seed(0)
        self._extents: dict[Value, Extent] = {}
        self._rows: dict[Value, torch.Tensor] = {}
        self._varying = roles.varying(self.graph)
        self._statistics: set[Value] = set()  # made of reductions alone
        self._placed: set[Value] = set()  # not finite in places that no input's values decide
        self._overflows: set[Value] = set()  # these count as NaN, since the inputs' limits bound their finite values
        for x in self.graph.inputs:
            self._extents[x] = _any(x).plus(*self.taken[x])
            if self.taken[x]:
                self.sources[x] = "the sample" if self.seen[x].non_finite else "a mask among the inputs"
        last_readers = {x: node for node in self.graph.nodes for x in node.inputs}
        for node in self.graph.nodes:
            self._visit(node)
            for x in node.inputs:
                if last_readers[x] is node:
                    self._rows.pop(x, None)

    def source_for(self, node: Node) -> str | None:
        """Where NaN or infinities among the node's operands may come from."""
        if node in self.checked:
            return None
        return self._first_source(factors_of(node) if is_product(node) else node.inputs)

    def kinds_in(self, x: Value) -> frozenset[str]:
        return self._extents[x].non_finite if x in self.sources else frozenset()

    def meets_infinities(self, node: Node) -> bool:
        return any(self._extents[x].has_infinities or x in self._overflows for x in node.inputs if x in self.sources)

    def lost_by_plain_layers(self) -> Iterator[tuple[Node, str]]:
        """The first nodes that would lose them, with their sources. Rows with nothing to attend to are left out."""
        ignored: set[Value] = set()
        for node in self.graph.nodes:
            operands = factors_of(node) if is_product(node) else node.inputs
            exposed = [x for x in operands if x in self.sources and x not in ignored]
            kinds = {kind for x in exposed for kind in self.kinds_in(x)}
            if is_lost := bool(exposed) and ops.would_lose(node, kinds):
                yield node, self.sources[exposed[0]]
            is_masked = node.op is ATTENTION or (node.op_name == "_softmax" and kinds <= {"-inf"})
            if is_lost or is_masked or (not exposed and not ignored.isdisjoint(node.inputs)):
                ignored.update(node.outputs)

    def _first_source(self, values: Sequence[Value]) -> str | None:
        return next((self.sources[x] for x in values if x in self.sources), None)

    def _visit(self, node: Node) -> None:
        exposed = [x for x in factors_of(node) if x in self.sources] if is_product(node) or is_users(node) else []
        # An exact product costs several, and so would every later one. That is for those that the sample needs it in.
        if exposed and not any(self.on_sample[x].non_finite for x in exposed):
            self.checked[node] = not is_users(node) and any(self._extents[x].has_infinities for x in exposed)
        varies = not self._varying.isdisjoint(node.outputs)
        if self._is_a_statistic(node):
            self._statistics.update(node.outputs)
        for y in filter(self.seen.__contains__, node.outputs):
            extent = self._of_result(node, y) if varies else self.seen[y]
            is_placed = not varies or (bool(extent.non_finite) and self._is_placed(node, extent))
            if is_placed:
                extent = replace(extent, non_finite=self.seen[y].non_finite)
                self._placed.add(y)
            extent = extent.plus(*self.seen[y].non_finite, *["nan"] * (y in self.overflowing))
            if self._extents.setdefault(y, extent) != extent:
                self._extents[y] = extent
                self._rows.pop(y, None)
            if y in self.overflowing or (extent.non_finite and not self._overflows.isdisjoint(node.inputs)):
                self._overflows.add(y)
            if extent.non_finite:
                self.sources[y] = self._first_source(node.inputs) or f"{node.op_name} in {node.location}"

    def _is_a_statistic(self, node: Node) -> bool:
        name = node.op_name
        if name in ops.SQUARES | ops.SUMS or name in ("mean", "amax", "amin", "max", "min"):
            return True
        return ops.passes_on(node) and self._statistics.issuperset(self._varying.intersection(node.inputs))

    def _is_placed(self, node: Node, extent: Extent) -> bool:
        """As with a causal mask, or padding with -inf. The sample then shows all that there will ever be."""
        for x in self._varying.intersection(node.inputs):
            decides = x in ops.steering(node) or not x.dtype.is_floating_point
            if decides or (x in self.sources and x not in self._placed):
                return False
        if node.op is ATTENTION or ops.pole_operand(node):
            return node.op is ATTENTION
        return self._reads_non_finite(node) and ("nan" not in extent.non_finite or "softmax" in node.op_name)

    def _reads_non_finite(self, node: Node) -> bool:
        return any(part.non_finite for part in (*map(self._extent, node.inputs), *_of_scalars(node)))

    def _extent(self, x: Value) -> Extent:
        if x not in self._extents:
            self._extents[x] = _any(x) if x.constant is None else Extent.of(x.constant)
        return self._extents[x]

    def _of_result(self, node: Node, y: Value) -> Extent:
        name = node.op_name
        if (node in self.doubted or name in _OF_A_MATRIX) and y.dtype.is_floating_point:
            return _ANY.plus(*NON_FINITE)
        if (ops.is_pointwise(node) or name in ops.COPIES) and (row := self._on_rows(node, y)) is not None:
            self._rows[y], self._extents[y] = row, Extent.of(row)
            return self._extents[y]
        if node.op is ATTENTION and not self.source_for(node) and self._mask_may_give_nan(node):
            return _ANY.plus("nan")
        if node in self.checked and is_users(node):
            return _any(y)
        if is_product(node) and not self.source_for(node):
            added = set(ops.computed_floats(node)).difference(factors_of(node))
            return _ANY.plus(*(kind for x in added for kind in self._extent(x).non_finite))
        if y is not node.outputs[0] and not y.dtype.is_floating_point:
            return _any(y)
        operands = ops.data_of(node) if name in ops.PICKS or not y.dtype.is_floating_point else node.inputs
        given = Extent.around([*map(self._extent, operands), *_of_scalars(node)] or [_ANY])
        if name in ops.PICKS and y.dtype == operands[0].dtype:
            return Extent.around([given, Extent(0, 0)]) if name == "constant_pad_nd" else given
        if not y.dtype.is_floating_point:
            return replace(_summed(given), non_finite=frozenset()) if name in ops.SUMS else _any(y)
        mixed = given.plus("nan") if given.has_infinities or self._may_be_of_nothing(node) else given
        if name in ops.AVERAGES and "bicubic" not in node.args:
            return Extent.around([mixed, Extent(0, 0)]) if name.startswith("avg_pool") else mixed
        if name in ops.SUMS:
            return _summed(mixed)
        if name == "_softmax":
            return Extent(0, 1, mixed.non_finite & {"nan"})
        is_a_spread = name in ops.SPREADS or (name == "var_mean" and y is node.outputs[0])
        finite = Extent(0, _ANY.high) if is_a_spread else _ANY
        mixed = mixed.plus("nan") if by_name(node.op, node.args, node.kwargs).get("eps") == 0 else mixed
        return finite.plus(*mixed.non_finite, *["inf", "-inf"] * mixed.has_infinities)

    def _mask_may_give_nan(self, node: Node) -> bool:
        """A row with nothing to attend to does in older torch. One check of the mask spares every later product."""
        if (mask := node.args[3]) is None:
            return False
        kinds = self._extent(mask).non_finite
        if kinds - {"-inf"} or zeroes_masked_rows() or not (kinds or mask.dtype == torch.bool):
            return bool(kinds - {"-inf"})
        is_decided_by_inputs = mask in self._varying and mask not in self._placed
        if is_decided_by_inputs and node in self._before_products and not self.on_sample[node.outputs[0]].non_finite:
            self.checked_masks.append(node)
            return False
        return True

    @functools.cached_property
    def _before_products(self) -> set[Node]:
        return set(roles.before_products(self.graph).nodes)

    def _may_be_of_nothing(self, node: Node) -> bool:
        """The mean of the rows that a mask keeps, or of as many samples as a box has pixels."""
        if node.op_name == "ps_roi_align":
            return bool(node.args[5] <= 0)
        lengths = [n for x in node.inputs for n in x.shape if isinstance(n, Size)]
        return node.op_name in ("mean", "var", "var_mean") and any(n.axes - set(self.smallest) for n in lengths)

    def _on_rows(self, node: Node, y: Value) -> torch.Tensor | None:
        def argument(leaf: Value | Size) -> Any:
            if isinstance(leaf, Value):
                return self._row(leaf)
            return evaluate(leaf, {axis: self.smallest.get(axis, 0) for axis in leaf.axes})

        name = node.op_name
        try:
            if name in ops.COPIES:
                row = self._row(node.args[0])
                row = row.nan_to_num(0, _CEILING, -_CEILING) if name == "finite_part" else row
            else:
                args, kwargs = map_leaves((Value, Size), argument, (node.args, node.kwargs))
                row = torch.where(args[1], args[2], args[0]) if name == "masked_fill" else node.op(*args, **kwargs)
        except (RuntimeError, ArithmeticError):  # such as an integer divided by 0
            return None
        row = (row[node.outputs.index(y)] if isinstance(row, tuple) else row).to(_row_dtype(y), copy=True)
        if name in ops.COMPARISONS and bool(row.all() or not row.any()):
            # No telling number was the one that it looks for, such as a sensor's code for a hole.
            is_for_non_finite = node.args[0] is node.args[1] or any(part.non_finite for part in _of_scalars(node))
            return row if is_for_non_finite else torch.rand(_ROW, generator=self._generator, device="cpu") < 0.5
        if not row.is_floating_point():
            return row
        if self.has_half and (divisor := ops.pole_operand(node)) and divisor not in self._statistics:
            # No trial lands on 1 / eps, so that counts as infinite. A norm shrinks with what it divides.
            is_near_the_pole = (self._row(divisor).abs() < _NEAR_ZERO) | (name == "tan")
            row[is_near_the_pole & (row.abs() > _STEEP)] *= math.inf
        if name in ("add", "sub", "rsub") and (row < 0).any() and (row > 0).any():  # so it may be 0 too
            row[row.abs().topk(_ROW // 16, largest=False).indices] = 0
        if y.dtype == torch.float16:
            row[row.abs() < _HALF_UNDERFLOW] = 0
        return torch.where(row.isinf(), row, row.clamp(-_CEILING, _CEILING))

    def _row(self, x: Value) -> torch.Tensor:
        if x not in self._rows:
            extent = self._extent(x)
            numbers = [n for n in _TELLING if extent.low < n < extent.high]
            numbers += [min(max(end, -_CEILING), _CEILING) for end in (extent.low, extent.high)]
            pool = torch.tensor([*numbers, *map(float, sorted(extent.non_finite))], dtype=torch.float64, device="cpu")
            pool = pool.to(_row_dtype(x)).unique() if not x.dtype.is_floating_point else pool
            self._rows[x] = pool[torch.randint(len(pool), (_ROW,), generator=self._generator, device="cpu")]
        return self._rows[x]


def _any(x: Value) -> Extent:
    return {torch.bool: Extent(0, 1), torch.uint8: Extent(0, 255)}.get(x.dtype, _ANY)


def _summed(terms: Extent) -> Extent:
    low, high = terms.low if terms.low >= 0 else _ANY.low, terms.high if terms.high <= 0 else _ANY.high
    return Extent(min(low, terms.low), max(high, terms.high), terms.non_finite)


def _of_scalars(node: Node) -> list[Extent]:
    numbers = [n for n in scalar_operands(node.op, node.args, node.kwargs) if not isinstance(n, Size)]
    return [Extent(n, n) if math.isfinite(n) else Extent(0, 0, frozenset([str(n)])) for n in numbers]


def _row_dtype(x: Value) -> torch.dtype:
    return torch.float64 if x.dtype.is_floating_point else torch.bool if x.dtype == torch.bool else torch.int64
