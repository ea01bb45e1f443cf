"""Proves that each row of a batch gets what it would get alone, so that a server may join unrelated requests.

Each value either knows nothing of the batch, or has one axis that is shared out among the rows. An op keeps that true
if it works along other axes only. One that has no rule here ends the proof: a trial on samples could miss a leak.
"""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, Iterable, NamedTuple, Sequence

import numpy as np
import torch

from .._base.trees import leaves
from .._capture import Capture
from .._ir.graph import Node, Value
from .._ir.ports import Input
from .._ir.sizes import AxisRanges, Dim, Size, all_hold, evaluate
from .._rewrite.decompose import decomposed

_VIEWS = frozenset(["view", "_unsafe_view", "squeeze", "unsqueeze"])
_SHAPE_ARGUMENTS = ("size", "repeats", "N")


class Rows(NamedTuple):
    """Place `i` along `axis` belongs to the row `i // run % batch`, as when the batch is merged with heads."""

    axis: int
    run: Any  # a number, or one for each shape in the range


class _Mixes(Exception):
    pass


def why_rows_may_mix(captured: Capture, ports: Sequence[Input]) -> str:
    """Empty if axis 0 of every input and output is a batch of independent rows."""
    if captured.state:
        return "The model has state, which belongs to one client."
    if fixed := [port.name for port in ports if 0 not in port.dynamic_axes or port.min_shape[0] != 1]:
        return f"Axis 0 of {fixed[0]} does not range from 1 upwards. Convert with max_batch_size."
    if captured.symbols.counts:
        return "The model has a length that depends on values, and is counted over the whole batch."
    try:
        proof = _Proof(ports, captured)
        graph = decomposed(captured.graph, captured.symbols)
        proof.rows.update(dict.fromkeys(graph.inputs, Rows(0, 1)))
        used = set(graph.used_values())
        for node in graph.nodes:
            if not proof.passes(node, [y for y in node.outputs if y in used]):
                return f"{node} may mix rows, or depend on their number, {node.location.with_source()}"
    except _Mixes as reason:
        return str(reason)
    for number, y in enumerate(graph.outputs):
        if y not in proof.rows or not _same(proof.at(y.shape[0]), proof.batch):
            return f"Axis 0 of output {number}, {y}, is not the batch."
    return ""


class _Proof:
    """Lengths are compared by their values over the range of shapes, where all inputs have the same batch."""

    def __init__(self, ports: Sequence[Input], captured: Capture) -> None:
        batches = [port.dynamic_axes[0] for port in ports]
        bounds = {name: (x.min_shape[n], x.max_shape[n]) for x in ports for n, name in x.dynamic_axes.items() if n}
        bounds[batches[0]] = 1, min(port.max_shape[0] for port in ports)
        points = AxisRanges(bounds).grid(Size.chain("+", map(Size.axis, bounds)))[0]
        points.update(dict.fromkeys(batches, points[batches[0]]))
        alone, count = {**points, **dict.fromkeys(batches, 1)}, len(points[batches[0]])
        if any(each.test.axes - points.keys() for each in captured.conditions):
            raise _Mixes("The model has a length that a custom converter makes.")
        for each in captured.conditions:
            if not _same(all_hold([each.test], points, count), all_hold([each.test], alone, count)):
                raise _Mixes(f"The model takes only some batches. It relies on {each.test} {each.where}")
        is_valid = all_hold([each.test for each in captured.conditions], points, count)
        self._points = {name: lengths[is_valid] for name, lengths in points.items()}
        self._alone = {**self._points, **dict.fromkeys(batches, 1)}
        self.batch = self._points[batches[0]]
        if not (self.batch > 1).any():
            raise _Mixes("No shape was found at which the model takes several rows.")
        self.at: Callable[[Dim], Any] = functools.lru_cache(None)(lambda size: evaluate(size, self._points))
        self.alone: Callable[[Dim], Any] = functools.lru_cache(None)(lambda size: evaluate(size, self._alone))
        self.rows: dict[Value, Rows] = {}

    def follows_batch(self, size: Dim) -> bool:
        if not isinstance(size, Size):
            return False
        return bool(size.axes - self._points.keys()) or not _same(self.at(size), self.alone(size))

    def passes(self, node: Node, outputs: Sequence[Value]) -> bool:
        """Notes the rows of each output, if the node keeps them apart."""
        operands = [] if node.op_name.startswith("new_") else [x for x in node.inputs if x in self.rows]
        if not operands and not any(map(self.follows_batch, node.sizes)):
            return True
        named = _arguments(node)
        if node.op_name in ("slice", "slice_scatter") and self._is_whole(node, named):
            operands, worked = operands[-1:], []
        else:
            numbers = leaves(Size, [value for name, value in named.items() if name not in _SHAPE_ARGUMENTS])
            rule = _rule_for(node)
            if rule is None or any(map(self.follows_batch, numbers)):
                return False
            worked = list(rule(named, self.rows))
        if any(x in self.rows and self.rows[x].axis in [n % len(x.shape) for n in axes] for x, axes in worked):
            return False
        for y in outputs:
            if (rows := self._rows_of(y, node, operands)) is None:
                return False
            self.rows[y] = rows
        return True

    def _is_whole(self, node: Node, named: dict[str, Any]) -> bool:
        """As the first axis of `x[:, 1]` is."""
        whole, part = named["self"].shape, named.get("src", node.outputs[0]).shape
        return _same(self.at(whole[named["dim"]]), self.at(part[named["dim"]]))

    def _rows_of(self, y: Value, node: Node, operands: Sequence[Value]) -> Rows | None:
        axes = [axis for axis, length in enumerate(y.shape) if self.follows_batch(length)]
        if len(axes) != 1:
            return None
        length, share = self.at(y.shape[axes[0]]), self.alone(y.shape[axes[0]])
        if not _same(length, share * self.batch):
            return None
        if not operands:  # each row gets a copy of the same
            return Rows(axes[0], share)
        x, run = operands[0], self.rows[operands[0]].run
        if node.op_name in _VIEWS:
            before, after = (self._stride(*side) for side in ((x, self.rows[x].axis), (y, axes[0])))
            run, rest = np.divmod(run * before, after)
            if np.any(rest) or np.any(share % run):
                return None
            return Rows(axes[0], np.max(run) if _same(run, np.max(run)) else run)
        for other in operands:
            is_as_long = node.op_name == "repeat" or _same(self.at(other.shape[self.rows[other].axis]), length)
            if not (is_as_long and _same(self.rows[other].run, run)):
                return None
        return Rows(axes[0], run)

    def _stride(self, x: Value, axis: int) -> Any:
        return math.prod(np.maximum(self.at(length), 1) for length in x.shape[axis + 1 :])


def _same(a: Any, b: Any) -> bool:
    return bool(np.all(a == b))


def _arguments(node: Node) -> dict[str, Any]:
    schema = node.op._schema.arguments
    return {
        **{x.name: x.default_value for x in schema},
        **dict(zip((x.name for x in schema), node.args)),
        **node.kwargs,
    }


# A rule takes an op's arguments by name, and gives operands with the axes along which the op joins or moves elements.
Worked = Iterable["tuple[Value, Iterable[int]]"]
Rule = Callable[["dict[str, Any]", "dict[Value, Rows]"], Worked]
_RULES: dict[str, Rule] = {}


def _rule_for(node: Node) -> Rule | None:
    if node.op.namespace not in ("aten", "torch2trt"):
        return None
    is_by_element = torch.Tag.pointwise in node.op.tags or node.op_name in (*_VIEWS, "finite_part")
    return _by_element if is_by_element else _RULES.get(node.op_name)


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _all_axes(values: Iterable[Value]) -> Worked:
    return [(x, range(len(x.shape))) for x in values]


@_rule("""_to_copy clone alias detach copy where masked_fill floor_divide rsub _prelu_kernel one_hot
    hardtanh hardsigmoid hardswish leaky_relu silu gelu elu mish permute transpose t stack expand repeat
    fill zero full zeros ones empty full_like zeros_like ones_like empty_like new_full new_zeros new_ones new_empty""")
def _by_element(named: dict[str, Any], rows: dict[Value, Rows]) -> Worked:
    return []


@_rule("""sum mean prod amax amin max min argmax argmin any all var var_mean linalg_vector_norm _softmax _log_softmax
    cumsum cumprod sort argsort topk flip roll cat split split_with_sizes unbind select slice select_scatter
    slice_scatter unfold diagonal""")
def _along_named_axes(named: dict[str, Any], rows: dict[Value, Rows]) -> Worked:
    axes = leaves(int, [named.get(name) for name in ("dim", "dims", "dimension", "dim1", "dim2")])
    x = leaves(Value, named.get("self") or named["tensors"])
    return [(each, axes) for each in x] if axes else _all_axes(x)


@_rule("gather scatter scatter_add scatter_reduce")
def _by_index(named: dict[str, Any], rows: dict[Value, Rows]) -> Worked:
    """Along the other axes, each element is paired with the one at its own place."""
    tensors = leaves(Value, list(named.values()))
    is_paired = all(x in rows for x in tensors) and len({rows[x].axis for x in tensors}) == 1
    return [(x, [named["dim"]]) for x in tensors] if is_paired else _all_axes(tensors)


@_rule("embedding index index_select")
def _look_up(named: dict[str, Any], rows: dict[Value, Rows]) -> Worked:
    """The rows may look into a table that all share, or all take the same places of their own."""
    table, indices = next(iter(named.values())), named.get("indices") or named["index"]
    if any(x in rows for x in leaves(Value, indices)):
        return _all_axes([table])
    if isinstance(indices, Value):
        return [(table, [named.get("dim", 0)])]
    return [(table, [axis for axis, index in enumerate(indices) if index is not None])]


@_rule("""convolution batch_norm channel_norm native_group_norm interpolate grid_sample affine_grid im2col col2im
    max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d adaptive_avg_pool adaptive_max_pool
    _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d pixel_shuffle pixel_unshuffle
    upsample_nearest2d upsample_bilinear2d upsample_bicubic2d""")
def _by_image(named: dict[str, Any], rows: dict[Value, Rows]) -> Worked:
    tensors = leaves(Value, list(named.values()))
    images = 0 if named.get("spans_batch") else 2 if "grid" in named else 1
    return [*((x, range(1, len(x.shape))) for x in tensors[:images]), *_all_axes(tensors[images:])]


@_rule("recurrence")
def _recurrence(named: dict[str, Any], rows: dict[Value, Rows]) -> Worked:
    steps, weights = named["terms"], leaves(Value, [named["bias"], named["projection"], named["weight"]])
    return [(steps, [0, -1]), *((x, [-1]) for x in named["states"]), *_all_axes(weights)]


@_rule("native_layer_norm")
def _layer_norm(named: dict[str, Any], rows: dict[Value, Rows]) -> Worked:
    return [(named["input"], range(-len(named["normalized_shape"]), 0))]


@_rule("""constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d""")
def _pad(named: dict[str, Any], rows: dict[Value, Rows]) -> Worked:
    amounts = named.get("pad") or named.get("padding", ())
    return [(named["self"], [-1 - place // 2 for place, amount in enumerate(amounts) if amount != 0])]


@_rule("mm bmm addmm baddbmm")
def _product(named: dict[str, Any], rows: dict[Value, Rows]) -> Worked:
    *_, left, right = leaves(Value, list(named.values()))
    return [(left, [-1]), (right, [-2])]


@_rule("attention")
def _attention(named: dict[str, Any], rows: dict[Value, Rows]) -> Worked:
    return [(x, [-1, -2]) for x in leaves(Value, list(named.values()))]
