"""Puts our layers in the place of nodes whose precisions have been chosen."""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import replace
from typing import Sequence

import torch

from torch2trt._ir.environment import Environment
from torch2trt._ir.graph import Graph, Node, Value
from torch2trt._ir.registry import Precision, precision_of, rewrite
from torch2trt._trt.plugins.settings import Attention, Convolving, Layer, LayerNorm, Product

from .._vocabulary import Dim, aten
from ..attention import ATTENTION_BIAS
from .choice import chosen, is_within_capacity
from .endings import absorbs, call_at_start_of, sole_way_to
from .forms import Form, constants_of
from .operands import Draft
from .ops import OWN_LAYER
from .trail import Channels

HALF, FLOAT = torch.float16, torch.float32


@rewrite
def use_own_layers(graph: Graph, env: Environment) -> Graph:
    if not (forms := chosen(graph, env)):
        return graph
    draft = Draft(Counter(graph.used_values()))
    for node in graph.nodes:
        draft.location, form = node.location, forms.get(node)
        if form is None:
            node = _no_longer_widened(draft, node)
            if not absorbs(draft, node):
                draft.add(node)
        elif isinstance(form.settings, Attention):
            _add_attention(draft, node, form.settings, node.origin in env.safeguards.checked_masks)
        else:
            (_add_norm if isinstance(form.settings, LayerNorm) else _add_product)(draft, node.outputs[0], form)
    made = Graph(graph.inputs, draft.nodes, graph.outputs).pruned()
    return made if all(is_within_capacity(node, env) for node in made.nodes if node.op is OWN_LAYER) else graph


def _no_longer_widened(draft: Draft, node: Node) -> Node:
    """It was in float32 only to fuse with a widened product."""
    follows_one = any(draft.makers[x].is_widened for x in node.inputs if x in draft.makers)
    is_free = node.is_widened and precision_of(node.op) is Precision.OPERANDS and not follows_one
    return replace(node, precision=HALF, is_widened=False) if is_free else node


def _add_layer(draft: Draft, operands: list[Value], settings: Layer, shape: Sequence[Dim]) -> list[Value]:
    dtypes = [HALF] * settings.gives_half + [FLOAT] * settings.gives_float
    results = [Value(tuple(shape), dtype, operands[0].device) for dtype in dtypes]
    draft.add(Node(OWN_LAYER, (operands, settings), {}, results, draft.location))
    return results


def _stand_for(draft: Draft, y: Value, result: Value) -> None:
    draft.call(aten.view.default, (result, y.shape), y, result.dtype)


def _images(sources: Sequence[Channels]) -> int:
    return sum(found.is_image << place for place, found in enumerate(sources))


def _add_product(draft: Draft, y: Value, form: Form) -> None:
    settings, start = form.settings, Channels.of(form.x, 1)
    assert isinstance(settings, Convolving)
    pixels = start.rows if settings.gives_image else None

    def suits(found: Channels) -> bool:
        has_the_pixels = pixels is None or not found.is_image or found.rows == pixels
        return has_the_pixels and (found.is_whole or isinstance(form.settings, Product))

    if isinstance(settings, Product) and settings.is_planar:
        dtype = HALF if draft.is_in_half(form.x) else FLOAT
        operands = [draft.call(aten.alias.default, (form.x,), Value(form.x.shape, dtype, y.device), dtype)]
    else:
        is_product = isinstance(settings, Product)
        sources = draft.sources(start, suits) if is_product else [draft.earliest(start, suits) or start]
        operands = [draft.operand(found, HALF, pixels) for found in sources]
        settings, start = replace(settings, images=_images(sources)), sources[0]
        settings = replace(settings, first_channel=start.first) if isinstance(settings, Product) else settings
    shape = y.shape if settings.gives_image else (*start.rows, y.shape[1])
    _stand_for(draft, y, *_add_layer(draft, [*operands, *constants_of(form)], settings, shape))


def _add_norm(draft: Draft, y: Value, form: Form) -> None:
    start = Channels.of(form.x, -1)
    found = draft.earliest(start, lambda each: each.is_whole and (draft.is_in_half(each.x) or not each.is_image))
    assert found
    operands = [draft.operand(found, HALF if draft.is_in_half(found.x) else FLOAT), *constants_of(form)]
    settings = replace(form.settings, images=_images([found]))
    half, wide = _add_layer(draft, operands, settings, (*found.rows, found.count))
    draft.halves[wide] = half
    _stand_for(draft, y, half if y.dtype == HALF else wide)


def _add_attention(draft: Draft, node: Node, settings: Attention, is_checked: bool) -> None:
    *given, mask, is_causal, _ = node.args
    (y,), (batch, heads, queries, depth), keys = node.outputs, node.outputs[0].shape, given[1].shape[2]
    sources = _with_one_product(draft, given, [_tokens(draft, x) for x in given])
    rows = [found.rows if found.rows[:1] == (batch,) else (batch, x.shape[2]) for found, x in zip(sources, given)]
    operands = [draft.operand(found, HALF, own) for found, own in zip(sources, rows)]
    if mask or is_causal:
        shape = (1, 1, 1, 1, *(mask.shape if mask else ()))[-4:]
        bias = Value((*shape[:2], queries, keys) if is_causal else shape, FLOAT, y.device)
        operands.append(draft.shared(ATTENTION_BIAS, (mask, is_causal, queries, keys, is_checked), bias))
    query, key, value = (found.first for found in sources)
    settings = replace(settings, images=_images(sources), query_channel=query, key_channel=key, value_channel=value)
    (result,) = _add_layer(draft, operands, settings, (*rows[0], heads * depth))
    by_token = Value((batch, queries, heads, depth), HALF, y.device)
    _stand_for(draft, by_token, result)
    draft.call(aten.transpose.int, (by_token, 1, 2), y, HALF)


def _tokens(draft: Draft, x: Value) -> Channels:
    """Each with its heads side by side."""
    batch, heads, count, depth = x.shape
    if found := draft.earliest(Channels.of(x, 1, 3), lambda each: not each.is_image or each.x.shape[0] == batch):
        return found
    by_token = Value((batch, count, heads, depth), HALF, x.device)
    return Channels.of(draft.shared(aten.transpose.int, (x, 1, 2), by_token, HALF), 2, 3)


def _with_one_product(draft: Draft, given: Sequence[Value], sources: list[Channels]) -> list[Channels]:
    """Where linear layers make queries, keys and values of the same rows, one does it for all."""
    siblings: dict[object, list[int]] = {}
    for place, (x, found) in enumerate(zip(given, sources)):
        way = sole_way_to(draft, x)
        operands, settings = call_at_start_of(way)
        is_linear = isinstance(settings, Product) and not (settings.gives_image or settings.has_shortcut)
        if is_linear and found == Channels.of(way[0].outputs[0], -1):
            siblings.setdefault((*operands[:-2], settings), []).append(place)
    for places in (places for places in siblings.values() if len(places) > 1):
        layers, counts = [draft.makers[sources[n].x] for n in places], [sources[n].count for n in places]
        (*operands, _, _), settings = layers[0].args
        for own in (-2, -1):
            operands.append(Value.of(torch.cat([layer.args[0][own].constant for layer in layers]), is_learned=True))
        result = replace(layers[0].outputs[0], shape=(*layers[0].outputs[0].shape[:-1], sum(counts)))
        draft.add(replace(layers[0], args=(operands, settings), outputs=[result]))
        for place, first in zip(places, itertools.accumulate(counts, initial=0)):
            sources[place] = replace(sources[place], x=result, first=first)
    return sources
