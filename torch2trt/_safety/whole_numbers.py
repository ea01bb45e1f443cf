"""Finds float64 arithmetic on whole numbers whose rounding decides a result, as in `(n.double() * 0.7).long()`.

For other values a near-tie is an accident. Whole numbers land right on such a step, time and again: 90 * 0.7 is just
below 63 in float64, and 63 in float32. A sample of a few values seldom shows it. So each tensor that comes of whole
numbers alone gets a pool of the values that it may hold, and the ops run on those in both precisions.
"""

from __future__ import annotations

import math
from typing import Any, Mapping, NamedTuple, Sequence

import torch

from .._base.trees import leaves, map_leaves
from .._ir.graph import Graph, Node, Value
from .._ir.sizes import AxisRanges, Lengths, Size, evaluate
from .._numerics.decisions import ROUNDINGS, STEPPING
from .._numerics.eager import unless_eager_rejects
from . import ops

DRAWS = 1 << 18  # a pool has a row of these, and a row of small numbers, which meet in most pairs
_SMALL = 255
_LARGEST_STEPPED = 1 << 16  # beyond it, float32's near-ties are common for any values
_LEAST_STEP = 0.05
_NUDGE = 2.0**-40  # more than float64's rounding, and far less than float32's
_FILLS = ("full", "full_like", "new_full", "scalar_tensor")
_PRODUCTS = ("mm", "bmm", "mv", "dot")


class Tie(NamedTuple):
    node: Node
    in_float32: Any
    in_eager: Any


class _Pool(NamedTuple):
    wide: torch.Tensor  # as eager computes them
    narrow: torch.Tensor


def first_tie(
    graph: Graph, ranges: AxisRanges, lengths: Lengths, most_values: int, whole: Mapping[Value, float]
) -> Tie | None:
    """In a result of `most_values` values or more, one in that many may be tied.

    The floats in `whole` count as integers, up to those magnitudes.
    """

    def is_small(y: Value) -> bool:
        shape = (evaluate(n, {**dict.fromkeys(ranges.bounds, 1), **lengths}) for n in y.shape)
        return bool(math.prod(shape) < most_values)

    steps = [node.outputs[0] for node in graph.nodes if _is_a_step(node)]
    nodes, trial = graph.pruned(steps).nodes, _Trial(ranges, whole)
    last_readers = {x: node for node in nodes for x in node.inputs}
    for node in nodes:
        with unless_eager_rejects(ArithmeticError):  # such as an integer divided by 0
            trial.visit(node)
        if _is_a_step(node) and (tie := trial.settled(node, 0 if is_small(node.outputs[0]) else DRAWS // most_values)):
            return tie
        trial.forget([x for x in node.inputs if last_readers[x] is node])
    return None


def _is_a_step(node: Node) -> bool:
    is_cast = node.op_name == "_to_copy" or ops.is_pointwise(node)
    jumps = node.op_name in STEPPING or node.kwargs.get("rounding_mode")
    is_wide = any(x.dtype == torch.float64 for x in (*node.inputs, *node.outputs))
    return is_wide and bool(jumps or (is_cast and not node.outputs[0].dtype.is_floating_point))


class _Trial:
    def __init__(self, ranges: AxisRanges, whole: Mapping[Value, float]) -> None:
        self._ranges, self._whole = ranges, whole
        self._pools: dict[Value, _Pool] = {}
        self._lengths: dict[str, Any] = {}
        self._generator = torch.Generator().manual_seed(0)

    def visit(self, node: Node) -> None:
        name, y, data = node.op_name, node.outputs[0], list(map(self._pool, ops.data_of(node)))
        known = [pool for pool in data if pool]
        if name in ("argmax", "argmin"):
            self._set(y, self._drawn(self._terms(node) - 1))
        elif name in _FILLS:
            self._set(y, self._operand(node.args[-1]))
        elif name == "arange":
            start = self._operand(node.args[0] if node.args[1:] else 0)
            step = self._operand(node.args[2] if node.args[2:] else 1)
            self._set(y, _Pool(*map(torch.addcmul, start, step, self._drawn(self._most(y) - 1))))
        elif name in ROUNDINGS and not known:
            self._set(y, self._drawn(DRAWS))
        elif not data or len(known) < len(data):
            return
        elif name in ops.COPIES:
            self._set(y, known[0])
        elif name in ops.PICKS:
            for part in node.outputs:
                if part.dtype == y.dtype:
                    self._set(part, self._mixed(known))
        elif name in ("mean", *ops.SUMS):
            total = self._summed(known[0], terms := self._terms(node))
            self._set(y, _Pool(*(values / terms for values in total)) if name == "mean" else total)
        elif name in _PRODUCTS:
            self._set(y, self._summed(_Pool(*map(torch.mul, *known)), self._most(node.inputs[0], -1)))
        elif ops.is_pointwise(node) or name in STEPPING:
            self._set(y, _Pool(*(self._call(node, precision) for precision in range(2))))

    def settled(self, node: Node, most_ties: int) -> Tie | None:
        """Afterwards both precisions have eager's results, so that a tie counts only where it falls."""
        y = node.outputs[0]
        if y not in self._pools:
            return None
        want, got = self._pools[y]
        is_tie = _are_apart(got, want)
        if is_tie.any():
            is_tie &= _are_apart(self._nudged(node, -_NUDGE), want) | _are_apart(self._nudged(node, _NUDGE), want)
        self._set(y, _Pool(want, want))
        for pool in filter(None, map(self._pool, node.inputs)):
            is_tie &= pool.wide.double().abs() < _LARGEST_STEPPED
        if is_tie.sum(1).max() <= most_ties:
            return None
        least = want[is_tie].double().abs().argmin()
        return Tie(node, got[is_tie][least].item(), want[is_tie][least].item())

    def forget(self, values: Sequence[Value]) -> None:
        for x in values:
            self._pools.pop(x, None)

    def _nudged(self, node: Node, by: float) -> torch.Tensor:
        """Its results change only where an operand lies right on a step, and is not near one by accident."""
        x = max(node.inputs, key=lambda x: x.dtype == torch.float64)
        pool = self._pools[x]
        self._pools[x] = pool._replace(wide=pool.wide + (pool.wide.abs() + 1) * by)
        self.visit(node)
        self._pools[x] = pool
        return self._pools[node.outputs[0]].wide

    def _call(self, node: Node, precision: int) -> Any:
        """A float64 with no axes gives way to a narrower float that has some."""
        is_narrowed = any(x.shape and x.dtype.is_floating_point and x.dtype != torch.float64 for x in node.inputs)

        def argument(leaf: Value | Size) -> Any:
            gives_way = is_narrowed and (isinstance(leaf, Size) or not leaf.shape)
            return self._operand(leaf)[1 if gives_way else precision]

        args, kwargs = map_leaves((Value, Size), argument, (node.args, node.kwargs))
        if node.op_name == "masked_fill":
            return torch.where(args[1], args[2], args[0])
        return leaves(torch.Tensor, (node.op.overloadpacket if node.sizes else node.op)(*args, **kwargs))[0]

    def _operand(self, operand: Any) -> Any:
        if isinstance(operand, Value):
            return self._pool(operand)
        for axis in sorted(operand.axes - set(self._lengths)) if isinstance(operand, Size) else ():
            low, high = self._ranges.bounds[axis]
            self._lengths[axis] = low + self._drawn(high - low).wide.long().numpy()
        value = evaluate(operand, self._lengths)
        return _of(torch.as_tensor(value, dtype=torch.float64, device="cpu").expand(2, DRAWS))

    def _pool(self, x: Value) -> _Pool | None:
        if x in self._pools or x.dtype.is_complex:
            return self._pools.get(x)
        if x.constant is not None and x.constant.numel():
            places = torch.randint(x.constant.numel(), (2, DRAWS), generator=self._generator, device="cpu")
            self._set(x, _of(x.constant.detach().cpu().flatten()[places]))
        elif x in self._whole:
            self._set(x, self._drawn(self._whole[x]))
        elif not x.dtype.is_floating_point:
            self._set(x, self._drawn(1 if x.dtype == torch.bool else torch.iinfo(x.dtype).max))
        return self._pools.get(x)

    def _set(self, y: Value, pool: _Pool) -> None:
        narrow = torch.float32 if y.dtype == torch.float64 else y.dtype
        self._pools[y] = _Pool(pool.wide.to(y.dtype), pool.narrow.to(narrow))

    def _drawn(self, most: float) -> _Pool:
        """Whole numbers from 0 up."""
        counts = (int(min(max(most, 0) + 1, cap)) for cap in (DRAWS, _SMALL + 1))
        return _of(torch.stack([self._shuffled() % count for count in counts]).double())

    def _mixed(self, pools: Sequence[_Pool]) -> _Pool:
        """In a new order, since two parts of one tensor need not be equal."""
        order, chosen = self._shuffled(), torch.arange(DRAWS, device="cpu") % len(pools)
        parts = [[values[:, order[chosen == n]] for values in pool] for n, pool in enumerate(pools)]
        return _Pool(*(torch.cat(values, 1) for values in zip(*parts)))

    def _summed(self, pool: _Pool, terms: int) -> _Pool:
        """Of fractions, a few terms are enough to meet on a step."""
        values = pool.wide.double()
        if torch.equal(values, values.round()):
            return self._drawn(float(values.abs().max()) * terms)
        addends = [self._mixed([pool]) for _ in range(min(terms, 3))]
        return _Pool(*(torch.stack(values).sum(0) for values in zip(*addends)))

    def _terms(self, node: Node) -> int:
        """The most values of its operand that go into one of a result."""
        x, y = node.inputs[0], node.outputs[0]
        return max(
            self._most(x, node.args[1]) if node.op_name == "cumsum" else self._most(x) // (self._most(y) or 1), 1
        )

    def _most(self, x: Value, axis: int | None = None) -> int:
        lengths = [self._ranges.extremes(length)[1] for length in x.shape]
        return math.prod(lengths) if axis is None or not lengths else lengths[axis]

    def _shuffled(self) -> torch.Tensor:
        return torch.randperm(DRAWS, generator=self._generator, device="cpu")


def _are_apart(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a.double() - b.double()).abs() > _LEAST_STEP


def _of(values: torch.Tensor) -> _Pool:
    return _Pool(values, values.float() if values.dtype == torch.float64 else values)
