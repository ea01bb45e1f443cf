"""Chooses the nodes that go to our kernels."""

from __future__ import annotations

import math
from collections import Counter
from typing import Sequence

import torch

from torch2trt import _trt
from torch2trt._base.capacity import MOST_ELEMENTS
from torch2trt._build import dla
from torch2trt._ir.environment import Environment
from torch2trt._ir.graph import Graph, Node
from torch2trt._ir.quantization import QUANTIZED
from torch2trt._ir.sizes import Dim, Lengths, evaluate
from torch2trt._trt import quirks
from torch2trt._trt.plugins import library
from torch2trt._trt.plugins.settings import Layer, LayerNorm, Product

from .. import plugin_routes
from .forms import Form, form_of

# Multiplications for each of the GPU's multiprocessors. Up to about this, a convolution's time is mostly its start and
# its end, which are shorter in our kernel. Beyond it, TensorRT's is faster, unless ours has Hopper's own instructions.
_MOST_WORK = 4e6


def chosen(graph: Graph, env: Environment) -> dict[Node, Form]:
    if not are_possible(env) or any(node.op is QUANTIZED for node in graph.nodes):
        return {}
    uses = Counter(graph.used_values())
    plain = (n for n in graph.nodes if n.origin not in env.safeguards.checked and not any(map(uses.get, n.outputs[1:])))
    forms = {node: form for node in plain if (form := form_of(node)) and _may_gain(node)}
    large = {node for node, form in forms.items() if _is_large_convolution(node, form, env) and not node.is_widened}
    if large and not _multiplies_on_hopper(env):
        forms = {node: form for node, form in forms.items() if node not in large}
    if all(isinstance(form.settings, LayerNorm) for form in forms.values()):
        return {}
    shapes = (x.shape for node in forms for x in (*node.inputs, node.outputs[0]))
    work = max(shapes, key=lambda shape: _usual(shape, env))
    kinds = [kind for kind in dict.fromkeys(type(form.settings) for form in forms.values()) if takes(env, kind, work)]
    return {node: form for node, form in forms.items() if type(form.settings) in kinds}


def are_possible(env: Environment) -> bool:
    """Refitting, INT8 and a DLA all need TensorRT's own layers."""
    options = env.options
    is_ours = not (options.must_match_a_network or options.int8_mode or dla.is_asked_for(options))
    return is_ours and env.is_for_this_gpu and plugin_routes.runs_here(Layer)


def takes(env: Environment, kind: type[Layer], work: Sequence[Dim] | None) -> bool:
    return plugin_routes.obstacle(env, kind, work) is None


def is_within_capacity(layer: Node, env: Environment) -> bool:
    """The kernels count in 32 bits. A layer's tensors may be larger than those of the nodes that it stands for."""
    return all(_count(x.shape, env.greatest_lengths) <= MOST_ELEMENTS for x in (*layer.inputs, *layer.outputs))


def _may_gain(node: Node) -> bool:
    return node.is_widened or bool(quirks.LEAVES_TIME_IN_HALF_LAYERS)


def _is_large_convolution(node: Node, form: Form, env: Environment) -> bool:
    if not isinstance(form.settings, Product) or not form.settings.gives_image:
        return False
    assert form.weights is not None
    return _usual(node.outputs[0].shape, env) * form.weights[0].numel() > _MOST_WORK * _multiprocessors()


def _multiplies_on_hopper(env: Environment) -> bool:
    """That depends on the library's nvcc too. On another GPU it is not built just to be asked."""
    if not (_trt.has_gpu() and torch.cuda.get_device_capability() == (9, 0) and takes(env, Product, None)):
        return False
    ask = library.load([Product.name]).multiplies_on_hopper
    return bool(ask and ask())


def _multiprocessors() -> int:
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count)


def _usual(shape: Sequence[Dim], env: Environment) -> float:
    return _count(shape, {**env.greatest_lengths, **env.usual_lengths})


def _count(shape: Sequence[Dim], lengths: Lengths) -> float:
    """Its number of values. A length that only a user's layer knows counts as 1."""
    return math.prod(
        float(evaluate(n, lengths)) if isinstance(n, int) or n.axes <= lengths.keys() else 1 for n in shape
    )
