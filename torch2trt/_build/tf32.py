"""Sets TensorRT's one switch for TF32, where torch has one for convolutions and one for matrix products.

By default eager uses TF32 only in convolutions. So that a classifier's head does not cost its convolutions their tensor
cores, small matrix products are spelled as a multiplication and a sum, which the switch does not round.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Sequence

import torch

from .. import _trt
from .._capture import Capture, tf32
from .._ir import user_converters
from .._ir.graph import Graph, Node, Value
from .._ir.recurrent import RECURRENT
from .._ir.sizes import Dim
from .._lower import Step
from .._numerics import has_tf32, is_product
from .._rewrite.fold import folded
from .._rewrite.padded.ops import SURVIVORS

aten = torch.ops.aten
_CONVOLUTION_LAYERS = ("CONVOLUTION", "DECONVOLUTION")
_PRODUCT_LAYERS = (*_CONVOLUTION_LAYERS, "MATRIX_MULTIPLY", "EINSUM", "FULLY_CONNECTED", "RNN_V2")
_MOST_TERMS = 1 << 26  # of one spelled product, which TensorRT 8 holds in memory at once
_COST_OF_A_TERM = 200  # writing and reading it, in multiplications of a convolution


@dataclass(frozen=True)
class Allowed:
    """The products in which eager may use TF32."""

    convolutions: bool
    matrix_products: bool
    recurrent: frozenset[int] = frozenset()  # the origins of such layers, which eager leaves to cuDNN

    @staticmethod
    def in_eager(graph: Graph) -> Allowed:
        """By torch's flags now, and as capture found them at each product: a model may turn them off for itself."""
        exact = {node.op for node in graph.nodes if _is_float32_product(node) and not node.may_be_tf32}
        return Allowed(
            tf32.eager_allows_convolutions() and aten.convolution.default not in exact,
            tf32.eager_allows_matrix_products() and exact <= {aten.convolution.default},
            frozenset(node.origin for node in graph.nodes if node.op is RECURRENT and node.may_be_tf32),
        )


def is_available(target: str | None, device: torch.device) -> bool:
    return int(target[3:]) >= 80 if target else has_tf32(device)


def with_exact_products(captured: Capture, allowed: Allowed) -> Capture:
    """Spells out every matrix product, if that lets the convolutions use TF32 and costs less than they gain."""
    if captured.problems or not allowed.convolutions or allowed.matrix_products:
        return captured
    products = filter(_is_float32_product, captured.graph.nodes)
    if len({node.op is aten.convolution.default for node in products}) < 2:
        return captured

    def most(lengths: Sequence[Dim]) -> float:
        is_known = not any(map(captured.symbols.is_counted, lengths))
        return math.prod(captured.symbols.ranges.extremes(n)[1] for n in lengths) if is_known else math.inf

    graph, saving = folded(captured.graph), 0.0
    for node in filter(_is_float32_product, graph.nodes):
        if node.op is aten.convolution.default:
            x, weight, is_transposed = node.args[0], node.args[1], node.args[6]
            saving += most([*(x if is_transposed else node.outputs[0]).shape, *weight.shape[1:]])
        elif _can_be_spelled(node) and (terms := most([*node.outputs[0].shape, node.args[-1].shape[0]])) <= _MOST_TERMS:
            saving -= _COST_OF_A_TERM * terms
        else:
            return captured
    return replace(captured, graph=graph.replaced(_spelled)) if saving > 0 else captured


def switch_on_if_harmless(config: Any, network: Any, steps: Sequence[Step], allowed: Allowed) -> bool:
    """Returns whether any layer may use TF32. An ONNX model has no `steps`."""
    trt = _trt.library()
    step_of = {index: step for step in steps for index in step.layers}
    products = [
        (layer, step_of.get(index))
        for index, layer in enumerate(map(network.get_layer, range(network.num_layers)))
        if _trt.layer_type(layer) in _PRODUCT_LAYERS and layer.get_input(0).dtype.name not in ("HALF", "BF16")
        # NMS multiplies only zeros and ones, so it neither loses nor gains.
        if index not in step_of or step_of[index].op is not SURVIVORS
    ]
    gains = any(not _is_depthwise(layer) for layer, _ in products)
    if gains and all(_may_be_tf32(layer, step, allowed) for layer, step in products):
        config.set_flag(trt.BuilderFlag.TF32)
    return bool(products) and bool(config.get_flag(trt.BuilderFlag.TF32))  # a custom converter may have set it


def _is_depthwise(layer: Any) -> bool:
    """Tensor cores have nothing to offer such a convolution, and eager computes it in full float32."""
    return _trt.layer_type(layer) == "CONVOLUTION" and 1 < _trt.downcast(layer).num_groups == layer.num_output_maps


def _may_be_tf32(layer: Any, step: Step | None, allowed: Allowed) -> bool:
    is_convolution = _trt.layer_type(layer) in _CONVOLUTION_LAYERS
    if step is None:
        return allowed.convolutions if is_convolution else allowed.matrix_products
    if step.is_exact:
        return False
    if step.may_be_tf32 or step.origin in allowed.recurrent:  # the first in the place of half precision
        return True
    if step.op is aten.convolution.default:
        return allowed.convolutions
    # A user's converter may have made a convolution layer of either kind of product.
    return allowed.matrix_products and (allowed.convolutions or not is_convolution)


def _is_float32_product(node: Node) -> bool:
    return is_product(node) and node.op is not RECURRENT and node.outputs[0].dtype == torch.float32


def _can_be_spelled(node: Node) -> bool:
    """A linear layer can, unless the user has a converter for it."""
    if node.op not in (aten.mm.default, aten.addmm.default) or node.op in user_converters.ATEN_CONVERTERS:
        return False
    weight = node.args[-1]
    return weight.constant is not None and 0 not in weight.shape and all(n == 1 for n in node.kwargs.values())


def _spelled(node: Node) -> tuple[list[Node], list[Value]]:
    if not _is_float32_product(node) or node.op is aten.convolution.default:
        return [node], node.outputs
    nodes: list[Node] = []

    def add(op: Any, args: tuple[Any, ...], shape: Sequence[Dim]) -> Value:
        nodes.append(Node(op, args, {}, [replace(node.outputs[0], shape=tuple(shape))], node.location))
        return nodes[-1].outputs[0]

    *bias, x, weight = node.args
    (rows, depth), columns = x.shape, weight.shape[1]
    row = add(aten.unsqueeze.default, (x, 1), (rows, 1, depth))
    terms = add(aten.mul.Tensor, (row, Value.of(weight.constant.t()[None], weight.is_learned)), (rows, columns, depth))
    total = add(aten.sum.dim_IntList, (terms, [2]), (rows, columns))
    if bias:
        add(aten.add.Tensor, (total, *bias), (rows, columns))
    nodes[-1].outputs = node.outputs
    return nodes, node.outputs
