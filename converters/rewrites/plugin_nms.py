"""Gives NMS to the plugin, which sorts, suppresses and counts in one layer.

It needs no loop, so the engine can use half precision on TensorRT 8 and be replayed as a CUDA graph. The choice comes
before counts are padded, since the layers take fewer boxes. What stays with the layers learns where torchvision
changes its method.
"""

from __future__ import annotations

import math
import sys
from dataclasses import replace

import torch

from torch2trt._capture.patching import substituted
from torch2trt._capture.tracing.counts import BOXES, BRANCHES
from torch2trt._ir.dtypes import INT32
from torch2trt._ir.environment import Environment
from torch2trt._ir.graph import Graph, Node
from torch2trt._ir.ops import NMS
from torch2trt._ir.registry import rewrite
from torch2trt._ir.sizes import evaluate
from torch2trt._lower.layers import storage_dtype
from torch2trt._rewrite.padded.ops import LONG_NMS, MOST_BOXES, PLUGIN_NMS, SUPPRESS
from torch2trt._trt.plugins.settings import FLOAT_LABELS, INTEGER_LABELS, NO_LABELS, Nms

from .. import plugin_routes
from .._vocabulary import Net, Precision, Tensor, converter


@rewrite
def give_nms_to_the_plugin(graph: Graph, env: Environment) -> Graph:
    def chosen(node: Node) -> Node:
        if node.op is not NMS:
            return node
        if _suits_the_plugin(node) and not plugin_routes.obstacle(env, Nms, work=None):
            return replace(node, op=PLUGIN_NMS)
        room = min(evaluate(node.args[0].shape[0], env.greatest_lengths), MOST_BOXES)
        is_long = node.args[2] and room > (most := _most_shifted())
        return replace(node, op=LONG_NMS, args=(*node.args, most)) if is_long else node

    return graph if env.options.has_first_layers else replace(graph, nodes=list(map(chosen, graph.nodes)))


def _suits_the_plugin(node: Node) -> bool:
    """torchvision also ranks integer scores, and spreads one label over all the boxes."""
    lengths = {x.shape[0] for x in node.inputs}
    is_plain = all(x.dtype in (torch.float32, torch.float16) for x in node.args[:2]) and 0 not in lengths
    return is_plain and (1 not in lengths or len(lengths) == 1) and any(x.constant is None for x in node.inputs)


@converter(SUPPRESS, precision=Precision.EAGER)
def suppress(
    net: Net, boxes: Tensor, scores: Tensor, labels: Tensor | None, count: Tensor | None, iou_threshold: float
) -> list[Tensor]:
    length, kind = boxes.shape[0], FLOAT_LABELS if labels and labels.dtype.is_floating_point else INTEGER_LABELS
    operands = [boxes, scores, *([labels] if labels and kind == FLOAT_LABELS else [])]
    is_half = all(x.dtype == torch.float16 for x in operands)
    operands = [net.cast(x, torch.float16 if is_half else torch.float32) for x in operands]
    if labels and kind == INTEGER_LABELS:
        operands.append(net.cast(labels, torch.int32))
        if storage_dtype(labels.dtype) == torch.int64 and labels.limit > INT32.max:
            net.fail_where(net.ne(labels, operands[-1]), "NMS was given a label beyond int32")
    if count:
        operands.append(net.reshape(net.cast(count, torch.int32), [1]))
    settings = Nms(
        is_half,
        threshold=math.inf if math.isnan(iou_threshold) else iou_threshold,  # no overlap is above either
        rounds=net.node.args[0].dtype == torch.float16,
        labels=kind if labels else NO_LABELS,
        most_shifted=_most_shifted() if labels else 0,
        is_counted=count is not None,
    )
    plugin_routes.note(net, "it needs no loop")
    indices, survivors = net.plugin(settings, operands[0], others=operands[1:])
    indices, survivors = net.with_shape(indices, [length]), net.reshape(survivors, [])
    return [net.cast(net.as_indices(y, end), torch.int64) for y, end in [(indices, length), (survivors, length + 1)]]


def _most_shifted() -> int:
    """The most boxes whose classes `batched_nms` shifts apart, away from the CPU. Versions differ, so it is asked."""
    module, most = sys.modules[BOXES], 0
    with substituted([(module, BRANCHES[0], lambda *_: False), (module, BRANCHES[1], lambda *_: True)]):
        for bit in reversed(range(31)):
            if module.batched_nms(torch.empty(most + (1 << bit), 4, device="meta"), None, None, 0.5):
                most += 1 << bit
    return most
