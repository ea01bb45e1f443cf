"""Takes the dilation out of large depthwise convolutions in half precision, for `quirks.DILATES_SLOWLY`.

With a dilation of 2, the pixels in even rows and even columns meet only each other, and so do the other three kinds.
So each image is split into four subimages, which join the batch. They stay apart through the pixelwise layers around
the convolution, so that the pixels are moved where the channels are few, and once for a run of blocks.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, Sequence, Tuple

import torch

from torch2trt._base.errors import Location
from torch2trt._base.trees import map_leaves
from torch2trt._ir.environment import Environment
from torch2trt._ir.graph import Graph, Node, Value
from torch2trt._ir.ops import ADAPTIVE_AVG_POOL, SCALED_CURVE
from torch2trt._ir.registry import rewrite
from torch2trt._trt import quirks
from torch2trt._trt.plugins.settings import Depthwise

from .._vocabulary import Dim, aten
from ..own_layers import choice
from .patterns import ARITHMETIC, is_pointwise_convolution

Steps = Tuple[int, int]

_ACTIVATIONS = (aten.relu, aten.leaky_relu, aten.hardtanh, aten.hardsigmoid, aten.hardswish, aten.sigmoid, aten.silu)
_ELEMENTWISE = (*ARITHMETIC, SCALED_CURVE, *(op.default for op in _ACTIVATIONS))


@rewrite
def undilate_depthwise_convolutions(graph: Graph, env: Environment) -> Graph:
    if not quirks.DILATES_SLOWLY:
        return graph
    return graph.replaced(_Splitter(Counter(graph.used_values()), env).replacement)


@dataclass
class _Splitter:
    """Every value keeps its usual form beside its split one. Whichever is not read is pruned."""

    uses: Counter[Value]
    env: Environment
    _makers: dict[Value, Node] = field(default_factory=dict)
    _splits: dict[tuple[Value, Steps], Value] = field(default_factory=dict)
    _split_by: dict[Value, Steps] = field(default_factory=dict)
    _nodes: list[Node] = field(default_factory=list)
    _location: Location = field(default_factory=Location)

    def replacement(self, node: Node) -> tuple[Sequence[Node], Sequence[Value]]:
        self._nodes, self._location = [], node.location
        carried = next((self._split_by[x] for x in node.inputs if x in self._split_by), None)
        if steps := self._dilation(node):
            x, weight, bias, stride, padding, _, *rest = node.args
            padding = [amount // step for amount, step in zip(padding, steps)]
            self._add_split(node, (self._split(x, steps), weight, bias, stride, padding, [1, 1], *rest), steps)
            self._join(node.outputs[0], steps)
        elif carried and _is_pixelwise(node):
            self._redo(node, carried)
            self._join(node.outputs[0], carried)
        elif carried and _is_global_average(node):
            self._average(node, carried)
        else:
            self._makers.update(dict.fromkeys(node.outputs, node))
        return self._nodes or [node], node.outputs

    def _dilation(self, node: Node) -> Steps | None:
        if node.op is not aten.convolution.default or len(node.args[0].shape) != 4:
            return None
        x, weight, _, stride, padding, dilation, is_transposed, _, groups = node.args
        if weight.constant is None:
            return None
        is_depthwise = weight.shape[:2] == (groups, 1) and not is_transposed and set(stride) == {1}
        is_half = self.env.options.fp16_mode or x.dtype == torch.float16
        is_slow = is_half and max(weight.shape[2:]) > 3 and max(dilation) > 1
        if not (is_depthwise and is_slow and len(padding) == len(dilation) == 2):
            return None
        has_a_kernel = weight.shape[3] in (3, 5, 7) and groups % 8 == 0 and choice.are_possible(self.env)
        if has_a_kernel and choice.takes(self.env, Depthwise, x.shape):
            return None
        lengths = zip((*x.shape[2:], *padding), (*dilation, *dilation))
        is_whole = all(isinstance(length, int) and length % step == 0 for length, step in lengths)
        return (dilation[0], dilation[1]) if is_whole and 0 not in x.shape else None

    def _split(self, x: Value, steps: Steps) -> Value:
        if (x, steps) not in self._splits:
            if self._comes_from_fewer(x, x.shape[1]):
                self._redo(self._makers[x], steps)
            else:
                batch, channels, height, width = x.shape
                tiles = self._view(x, batch, channels, height // steps[0], steps[0], width // steps[1], steps[1])
                self._splits[x, steps] = self._view(self._permute(tiles, 0, 3, 5, 1, 2, 4), *_split_shape(x, steps))
        return self._splits[x, steps]

    def _comes_from_fewer(self, x: Value, channels: Dim) -> bool:
        """Whether pixelwise layers that serve nothing else lead to `x` from fewer channels."""
        maker = self._makers.get(x)
        if maker is None or self.uses[x] > 1 or not _is_pixelwise(maker):
            return False
        sources = [value for value in maker.inputs if value.constant is None]
        if len(sources) != 1 or not _has_pixels_of(sources[0], x):
            return False
        counts = sources[0].shape[1], channels
        is_fewer = isinstance(counts[0], int) and isinstance(counts[1], int) and counts[0] < counts[1]
        return is_fewer or self._comes_from_fewer(sources[0], channels)

    def _redo(self, node: Node, steps: Steps) -> None:
        def operand(x: Value) -> Value:
            if _has_pixels_of(x, node.outputs[0]):
                return self._split(x, steps)
            if len(x.shape) < 4 or x.shape[0] == 1:
                return x
            batch, channels, count = *x.shape[:2], math.prod(steps)
            shape = batch, count, channels
            repeated = self._add(aten.expand.default, (self._view(x, batch, 1, channels), list(shape)), shape)
            return self._view(repeated, batch * count, channels, 1, 1)

        if node.op is aten.convolution.default:
            self._add_split(node, (operand(node.args[0]), *node.args[1:]), steps)
        else:
            self._add_split(node, map_leaves(Value, operand, node.args), steps)

    def _average(self, node: Node, steps: Steps) -> None:
        """The subimages are equally large, so the average is that of their averages."""
        x, count = self._splits[node.args[0], steps], math.prod(steps)
        each = self._add(ADAPTIVE_AVG_POOL, (x, [1, 1]), (*x.shape[:2], 1, 1))
        gathered = self._permute(self._view(each, node.args[0].shape[0], count, x.shape[1], 1), 0, 2, 1, 3)
        self._nodes.append(replace(node, args=(gathered, *node.args[1:])))

    def _add_split(self, node: Node, args: tuple[Any, ...], steps: Steps) -> None:
        y = node.outputs[0]
        self._splits[y, steps] = replace(y, shape=_split_shape(y, steps))
        self._nodes.append(replace(node, args=args, outputs=[self._splits[y, steps]]))

    def _join(self, y: Value, steps: Steps) -> None:
        split = self._splits[y, steps]
        tiles = self._permute(self._view(split, y.shape[0], *steps, *split.shape[1:]), 0, 3, 4, 1, 5, 2)
        self._nodes.append(Node(aten.view.default, (tiles, list(y.shape)), {}, [y], self._location))
        self._split_by[y] = steps

    def _view(self, x: Value, *shape: Dim) -> Value:
        return self._add(aten.view.default, (x, list(shape)), shape)

    def _permute(self, x: Value, *order: int) -> Value:
        return self._add(aten.permute.default, (x, list(order)), [x.shape[axis] for axis in order])

    def _add(self, op: Any, args: tuple[Any, ...], shape: Sequence[Dim]) -> Value:
        y = Value(tuple(shape), args[0].dtype, args[0].device)
        self._nodes.append(Node(op, args, {}, [y], self._location))
        return y


def _split_shape(x: Value, steps: Steps) -> tuple[Dim, ...]:
    return x.shape[0] * math.prod(steps), x.shape[1], x.shape[2] // steps[0], x.shape[3] // steps[1]


def _has_pixels_of(x: Value, y: Value) -> bool:
    return len(x.shape) == 4 and x.shape[0] == y.shape[0] and x.shape[2:] == y.shape[2:]


def _is_pixelwise(node: Node) -> bool:
    """Each pixel of the result depends on that pixel alone, and on numbers that its whole image shares."""
    y = node.outputs[0]
    if node.op not in _ELEMENTWISE or len(y.shape) != 4:
        return is_pointwise_convolution(node)
    return all(_has_pixels_of(x, y) or all(length == 1 for length in x.shape[-2:]) for x in node.inputs)


def _is_global_average(node: Node) -> bool:
    if node.op is aten.mean.dim:
        return sorted(axis % 4 for axis in node.args[1] or ()) == [2, 3] and not node.kwargs.get("dtype")
    return node.op is ADAPTIVE_AVG_POOL and list(node.args[1]) == [1, 1]
