"""Fuses a resize with the argmax over its channels, so that the resized scores are never stored.

Between the two there may be a softmax over the channels, a widening to float32, and ops that only pick or reorder
pixels. Those last are then done to the labels.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, Sequence

import torch

from torch2trt._ir.dtypes import PLAIN_DTYPES
from torch2trt._ir.environment import Environment
from torch2trt._ir.graph import Graph, Node, Value
from torch2trt._ir.ops import define
from torch2trt._ir.registry import rewrite
from torch2trt._trt.plugins.settings import LOG_SOFTMAX, NO_SOFTMAX, SOFTMAX, ResizeArgmax

from .. import plugin_routes
from .._vocabulary import COPIES, Dim, Net, Tensor, aten, converter, with_item
from ..resize.forms import Form, form_of

INTERPOLATE_ARGMAX = define("interpolate_argmax(Tensor x, SymInt[] size, Any settings) -> Tensor", None, None)

_FINDS_LARGEST = {aten.argmax.default: True, aten.argmin.default: False, aten.max.dim: True, aten.min.dim: False}
_SOFTMAXES = {aten._softmax.default: SOFTMAX, aten._log_softmax.default: LOG_SOFTMAX}
_BIT_EXACT_KINDS = ("nearest", "nearest-exact", "linear", "cubic")


@dataclass
class _Head:
    """A resize, and what has been done to its result so far."""

    x: Value
    form: Form
    resized: Value
    softmax: int = NO_SOFTMAX
    rounds_softmax: bool = False
    moves: tuple[tuple[Node, int], ...] = ()  # each with the axis that has the classes after it

    @property
    def class_axis(self) -> int:
        return self.moves[-1][1] if self.moves else 1


@rewrite
def fuse_resize_with_argmax(graph: Graph, env: Environment) -> Graph:
    if env.options.resize == "exact-layers":
        return graph
    uses = Counter(graph.used_values())
    heads: dict[Value, _Head] = {}

    def fuse(node: Node) -> tuple[Sequence[Node], Sequence[Value]]:
        first = node.args[0] if node.args and isinstance(node.args[0], Value) else None
        head = heads.get(first) if first else None
        is_search = head and _is_label_search(node, head, uses)
        if head and is_search and not plugin_routes.obstacle(env, ResizeArgmax, head.resized.shape):
            return _fused(node, head), node.outputs
        head = (head and _continued(node, head)) or _started(node)
        if head and uses[node.outputs[0]] == 1:
            heads[node.outputs[0]] = head
        return [node], node.outputs

    return graph.replaced(fuse)


def _started(node: Node) -> _Head | None:
    form = form_of(node)
    if form is None or form.is_copy or str(form.kind) not in _BIT_EXACT_KINDS or node.args[0].dtype not in PLAIN_DTYPES:
        return None
    return _Head(node.args[0], form, node.outputs[0])


def _continued(node: Node, head: _Head) -> _Head | None:
    """The head after `node`, or None where the kernel cannot stand for that."""
    x, *options = node.args
    rank, axis = len(x.shape), head.class_axis
    # Older torch makes a slice of each `:`.
    if node.op in COPIES or (node.op is aten.slice.Tensor and node.outputs[0].shape == x.shape):
        return head
    if node.op is aten._to_copy.default:
        y = node.outputs[0]
        return head if y.dtype in (x.dtype, torch.float32) and y.device == x.device else None
    if node.op in _SOFTMAXES:
        # Along the last axis eager adds the terms in another order.
        if options[0] % rank != axis or axis == rank - 1 or head.softmax != NO_SOFTMAX:
            return None
        return replace(head, softmax=_SOFTMAXES[node.op], rounds_softmax=node.outputs[0].dtype == torch.float16)
    moved = _class_axis_after(node.op, options, rank, axis, len(node.outputs[0].shape)) if node.outputs else None
    return None if moved is None else replace(head, moves=(*head.moves, (node, moved)))


def _class_axis_after(op: Any, options: Sequence[Any], rank: int, axis: int, new_rank: int) -> int | None:
    if op is aten.permute.default:
        return int([dim % rank for dim in options[0]].index(axis))
    if op is aten.transpose.int:
        first, second = (dim % rank for dim in options)
        return int({first: second, second: first}.get(axis, axis))
    if op in (aten.slice.Tensor, aten.select.int, aten.squeeze.dim):
        dim = options[0] % rank if options else 0
        return None if dim == axis else axis - (dim < axis) * (rank - new_rank)
    return None


def _is_label_search(node: Node, head: _Head, uses: Counter[Value]) -> bool:
    if node.op not in _FINDS_LARGEST or any(uses[values] for values in node.outputs[:-1]):
        return False
    dim = node.args[1] if len(node.args) > 1 else None
    is_over_classes = dim is not None and dim % len(node.args[0].shape) == head.class_axis
    return is_over_classes and (_FINDS_LARGEST[node.op] or head.softmax == NO_SOFTMAX)


def _fused(search: Node, head: _Head) -> list[Node]:
    labels, is_half = search.outputs[-1], head.x.dtype == torch.float16
    settings = ResizeArgmax(
        **vars(head.form.plugin_settings(is_half)),
        largest=_FINDS_LARGEST[search.op],
        rounds_scores=is_half,
        softmax=head.softmax,
        rounds_softmax=head.rounds_softmax,
        keeps_axis=bool(head.moves) or len(labels.shape) == len(head.x.shape),
    )

    def labels_of(scores: Value, axis: int) -> list[Value]:
        return [replace(labels, shape=tuple(with_item(scores.shape, axis, 1)))]

    made = labels_of(head.resized, 1) if head.moves else [labels]
    nodes = [Node(INTERPOLATE_ARGMAX, (head.x, head.form.size, settings), {}, made, search.location)]
    if not head.moves:
        return nodes
    for move, axis in head.moves:
        nodes.append(replace(move, args=(*nodes[-1].outputs, *move.args[1:]), outputs=labels_of(move.outputs[0], axis)))
    return [*nodes, Node(aten.view.default, (*nodes[-1].outputs, list(labels.shape)), {}, [labels], search.location)]


@converter(INTERPOLATE_ARGMAX)
def interpolate_argmax(net: Net, x: Tensor, size: Sequence[Dim], settings: ResizeArgmax) -> Tensor:
    """Under `fp16_mode` a float32 model's scores arrive in half, and their blends are compared in float32."""
    plugin_routes.note(net, "only the labels of the resized scores are used")
    (labels,) = net.plugin(replace(settings, is_half=x.dtype == torch.float16), x, size)
    return net.cast(net.as_indices(net.with_shape(labels, net.result_shape), x.shape[1]), torch.int64)
