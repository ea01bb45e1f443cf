"""Spreads a deep convolution of few pixels over a large GPU.

TensorRT 8 gives each tile of the result to one multiprocessor, which walks all the input channels while the others
idle. As a grouped convolution, each share of the channels has tiles of its own, and their results are added.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Sequence

import torch

from torch2trt import _tensorrt
from torch2trt._graph import Graph, Node, Value
from torch2trt._lower.context import Conversion

from ._patterns import is_plain_convolution
from ._vocabulary import aten, with_item

_TILE_PIXELS, _TILE_CHANNELS = 64, 32
_CHANNELS_PER_STEP = 64
_LEAST_DEPTH = 2304  # products for each result
_LEAST_DEPTH_OF_A_SHARE = 576
_SHARE_COUNTS = (8, 4)


def split_deep_convolutions(graph: Graph, conversion: Conversion) -> Graph:
    if _tensorrt.has_enough_half_kernels():
        return graph
    processors = _multiprocessors()

    def rewrite(node: Node) -> tuple[Sequence[Node], Sequence[Value]]:
        is_half = conversion.arguments["fp16_mode"] or node.outputs[0].dtype == torch.float16
        count = _share_count(node, processors) if is_half and is_plain_convolution(node) else 1
        return (_in_shares(node, count) if count > 1 else [node]), node.outputs

    return graph.replaced(rewrite)


def _multiprocessors() -> int:
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count)


def _share_count(convolution: Node, processors: int) -> int:
    (x, weight, *_), (batch, _, *size) = convolution.args, convolution.outputs[0].shape
    channels, pixels, depth = weight.shape[0], math.prod([batch, *size]), math.prod(weight.shape[1:])
    if len(size) != 2 or not isinstance(pixels, int) or pixels < 2 or depth < _LEAST_DEPTH:
        return 1
    tiles = math.ceil(pixels / _TILE_PIXELS) * math.ceil(channels / _TILE_CHANNELS)
    most = min(processors // tiles, depth // _LEAST_DEPTH_OF_A_SHARE) if channels % _TILE_CHANNELS == 0 else 1
    return next((n for n in _SHARE_COUNTS if n <= most and x.shape[1] % (n * _CHANNELS_PER_STEP) == 0), 1)


def _in_shares(convolution: Node, count: int) -> list[Node]:
    (x, weight, bias, *geometry, _), (y,), location = convolution.args, convolution.outputs, convolution.location
    channels = weight.shape[0]
    kernel = Value.of(torch.cat(weight.constant.detach().chunk(count, 1)), weight.is_learned)
    bias = bias and Value.of(aten.constant_pad_nd(bias.constant.detach(), [0, channels * (count - 1)]), bias.is_learned)
    stacked, shares = (
        replace(y, shape=tuple(with_item(y.shape, 1, channels * count))),
        [replace(y) for _ in range(count)],
    )
    nodes = [
        Node(convolution.op, (x, kernel, bias, *geometry, count), {}, [stacked], location),
        Node(aten.split.Tensor, (stacked, channels, 1), {}, list(shares), location),
    ]
    while len(shares) > 1:
        total = y if len(shares) == 2 else replace(y)
        nodes.append(Node(aten.add.Tensor, tuple(shares[:2]), {}, [total], location))
        shares = [*shares[2:], total]
    return nodes
