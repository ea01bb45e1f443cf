"""Moves an activation, a bias, a shortcut or a change of layout into the kernel that makes its operand."""

from __future__ import annotations

from collections import ChainMap
from dataclasses import replace
from typing import Any, Mapping

import torch

from torch2trt._ir.graph import Node, Value
from torch2trt._trt.plugins.settings import Convolving, Layer, Product

from .._vocabulary import aten
from .forms import activation_of
from .operands import Draft
from .ops import OWN_LAYER
from .trail import Channels, is_move, trail


def sole_way_to(draft: Draft, x: Value) -> list[Node]:
    """One of our layers and the moves that lead from it to `x`, if nothing reads any of them but the next."""
    nodes: list[Node] = []
    while (maker := draft.makers.get(x)) and draft.uses[x] <= 1:
        nodes.insert(0, maker)
        if maker.op is OWN_LAYER:
            return nodes
        if not is_move(maker):
            break
        x = maker.args[0]
    return []


def call_at_start_of(way: list[Node]) -> tuple[list[Value], Layer | None]:
    """The layer's operands and settings, if there is a way."""
    return (way[0].args[0], way[0].args[1]) if way else ([], None)


def absorbs(draft: Draft, node: Node) -> bool:
    if is_move(node):
        return _gives_an_image(draft, node)
    if activation := activation_of(node):
        way = sole_way_to(draft, node.args[0])
        operands, settings = call_at_start_of(way)
        if isinstance(settings, Convolving) and settings.gives_half and not settings.activation:
            _end_with(draft, way, node, operands, replace(settings, **activation))
            return True
    is_sum = node.op is aten.add.Tensor and node.kwargs.get("alpha", 1) == 1 and len(node.inputs) == 2
    if not is_sum or node.is_exact or any(x.dtype != node.outputs[0].dtype for x in node.inputs):
        return False
    return _adds(draft, node, *node.inputs) or _adds(draft, node, *node.inputs[::-1])


def _gives_an_image(draft: Draft, move: Node) -> bool:
    """Where a linear layer's tokens become pixels, TensorRT would transpose them and then transpose them back."""
    way, y = sole_way_to(draft, move.args[0]), move.outputs[0]
    operands, settings = call_at_start_of(way)
    if not isinstance(settings, Product) or settings.gives_image or settings.gives_float or len(y.shape) != 4:
        return False
    image, own = Channels.of(y, 1), Channels.of(way[0].outputs[0], -1)
    if settings.images & 1 or not move.is_half or not _leads_to(image, own, ChainMap({y: move}, draft.makers)):
        return False
    x, *others = operands
    pixels = draft.operand(Channels.of(x, -1), torch.float16, image.rows)
    result = replace(own.x, shape=y.shape)
    draft.add(replace(way[0], args=([pixels, *others], replace(settings, gives_image=True)), outputs=[result]))
    draft.call(aten.view.default, (result, y.shape), y, torch.float16)
    return True


def _adds(draft: Draft, node: Node, x: Value, other: Value) -> bool:
    way = sole_way_to(draft, x)
    operands, settings = call_at_start_of(way)
    if not isinstance(settings, Product) or settings.has_shortcut or x.shape != node.outputs[0].shape:
        return False
    own = Channels.of(way[0].outputs[0], 1 if settings.gives_image else -1)
    axis = next((axis for axis in range(len(x.shape)) if _leads_to(Channels.of(x, axis), own, draft.makers)), None)
    if axis is None or (settings.gives_image and not node.is_half):
        return False
    if other.constant is not None and other.constant.numel() == own.count:
        is_bias = other.shape[axis - len(x.shape) :][:1] == (own.count,) and len(other.shape) >= len(x.shape) - axis
        if is_bias and node.is_half and not settings.activation:
            more = other.constant.detach().flatten().cpu().repeat(settings.enlargement**2)
            bias = aten.add(operands[-1].constant, more)
            _end_with(draft, way, node, [*operands[:-1], Value.of(bias, is_learned=True)], settings)
            return True

    def type_of(found: Channels) -> torch.dtype:
        return torch.float16 if node.is_half or draft.is_in_half(found.x) else torch.float32

    if other.shape != x.shape:
        return False
    found = draft.earliest(Channels.of(other, axis), lambda each: type_of(each) == torch.float16 or not each.is_image)
    if found is None:
        return False
    shortcut: dict[str, Any] = {"shortcut_channel": found.first, "adds_last": bool(settings.activation)}
    shortcut.update(images=settings.images | found.is_image << len(operands) - 2, has_shortcut=True)
    settings = replace(settings, **shortcut, gives_half=node.is_half, gives_float=not node.is_half)
    _end_with(draft, way, node, [*operands[:-2], draft.operand(found, type_of(found)), *operands[-2:]], settings)
    return True


def _leads_to(start: Channels, end: Channels, makers: Mapping[Value, Node]) -> bool:
    return start.count == end.count and end in trail(start, makers)


def _end_with(draft: Draft, way: list[Node], ending: Node, operands: list[Value], settings: Convolving) -> None:
    """The layer and its moves go to the end, since a shortcut may have been made after them."""
    layer, first, *moves = way
    dtype = torch.float16 if settings.gives_half else torch.float32
    result = replace(layer.outputs[0], dtype=dtype)
    del draft.makers[layer.outputs[0]]
    draft.add(replace(layer, args=(operands, settings), outputs=[result]))
    for move in (replace(first, args=(result, *first.args[1:])), *moves):
        draft.add(replace(move, precision=dtype))
    draft.call(aten.alias.default, (way[-1].outputs[0],), ending.outputs[0], dtype)
