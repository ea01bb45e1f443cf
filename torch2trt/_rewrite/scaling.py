"""Makes values smaller by a power of two, which the weights on both sides of them absorb. That changes no digit."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Collection, Mapping

import torch

from .._base.errors import Location
from .._base.trees import leaves, map_leaves
from .._ir.graph import Graph, Node, Value
from .._ir.ops import CURVES, GATED, SCALED_CURVE, curve_name
from .._ir.safeguards import is_users

aten: Any = torch.ops.aten
# The places of the operand, the weight and the bias.
WEIGHTED = {aten.convolution.default: (0, 1, 2), aten.addmm.default: (1, 2, 0), aten.mm.default: (0, 1)}
_NAMES = (
    "relu leaky_relu neg abs clone detach alias expand view _unsafe_view permute t transpose squeeze unsqueeze slice "
    "select split split_with_sizes unbind cat stack flip roll repeat pixel_shuffle pixel_unshuffle reflection_pad1d "
    "reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d max_pool2d_with_indices "
    "max_pool3d_with_indices adaptive_max_pool adaptive_avg_pool avg_pool2d avg_pool3d interpolate mean sum amax amin "
    "argmax argmin mul div"
)
_OF_THE_FIRST, _OF_BOTH = frozenset(_NAMES.split()), ("add", "sub", "maximum", "minimum")


def absorbs_scales(node: Node) -> bool:
    """A product with constant weights takes any scale, and gives any other."""
    if node.op not in WEIGHTED or not _is_plain(node):
        return False
    return [x for x in node.inputs if x.constant is None] == [node.args[WEIGHTED[node.op][0]]]


def is_curve(node: Node) -> bool:
    """It takes any scale, at the cost of a multiplication."""
    return node.op_name in CURVES and _is_plain(node) and node.args[0].constant is None


def gates_of(graph: Graph) -> set[Value]:
    """The sigmoids' results and what is made of them alone. None is ever scaled, so it may weigh a value that is."""
    gates: set[Value] = set()
    for node in graph.nodes:
        is_of_gates = scaling_places(node, ()) and all(x in gates for x in node.inputs if x.constant is None)
        if is_of_gates or (is_curve(node) and node.op_name not in GATED):
            gates.update(node.outputs)
    return gates


def scaling_places(node: Node, gates: Collection[Value]) -> tuple[int, ...]:
    """The arguments that give its results their own scale, if all are scaled alike. None for most ops."""
    name, args = node.op_name, node.args
    places: tuple[int, ...] = ()

    def is_a_factor(x: Any) -> bool:
        return isinstance(x, Value) and (x.constant is not None or (name == "mul" and x in gates))

    if name == "mul" and is_a_factor(args[0]) and isinstance(args[1], Value) and args[1].constant is None:
        places = (1,)
    elif name in _OF_THE_FIRST or name in GATED or (name == "constant_pad_nd" and not any(args[2:])):
        places = (0,)
    elif name in _OF_BOTH and len(leaves(Value, args[:2])) == 2:
        places = (0, 1)
    elif name == "batch_norm":
        places = (0, 1, 4)  # with the mean and the bias
    others = leaves(Value, [[arg for place, arg in enumerate(args) if place not in places], node.kwargs])
    is_linear = all(map(is_a_factor, others)) and not node.kwargs.get("rounding_mode")
    is_computed = any(x.constant is None for x in node.inputs)  # a constant may be expanded to a dynamic shape
    return places if places and is_linear and is_computed and _is_plain(node) else ()


def scaled_operands(node: Node, places: Collection[int]) -> list[Value]:
    return [x for x in leaves(Value, [node.args[place] for place in places]) if x.constant is None]


def _is_plain(node: Node) -> bool:
    gives = {node.outputs[0].dtype} - ({torch.int64} if node.op_name.startswith("arg") else set())
    has_one_float = gives.union(x.dtype for x in node.inputs) in ({torch.float32}, {torch.float16})
    return has_one_float and node.op.namespace in ("aten", "torch2trt") and not is_users(node)


def scaled(graph: Graph, scales: Mapping[int, float], dtype: torch.dtype | None = None) -> Graph:
    """`scales` are for the results of products, by their origins. New weights keep their dtype, unless one is given.

    A value is multiplied back for whatever cannot take it scaled, so any graph keeps its results. Each such
    multiplication has an origin of its own, and must not be moved to half precision.
    """
    scale_of: dict[Value, float] = {}
    restored: dict[Value, Value] = {}
    nodes: list[Node] = []
    gates = gates_of(graph)

    def whole(x: Value) -> Value:
        if scale_of.get(x, 1) != 1 and x not in restored:
            restored[x], at = replace(x), graph.location_of(x)
            location = Location(at.file, at.line, at.submodule)
            nodes.append(Node(aten.mul.Tensor, (x, 1 / scale_of[x]), {}, [restored[x]], location))
        return restored.get(x, x)

    for node in graph.nodes:
        places = scaling_places(node, gates)
        given = {scale_of.get(x, 1) for x in scaled_operands(node, places)}
        if is_curve(node) and (scale := scale_of.get(node.args[0], 1)) != 1:
            args = node.args[0], curve_name(node.op_name, node.kwargs), 1 / scale
            nodes.append(replace(node, op=SCALED_CURVE, args=args, kwargs={}))
            scale_of[node.outputs[0]] = scale if places else 1
            continue
        if absorbs_scales(node):
            scale, (operand, *weights) = scales.get(node.origin, 1), WEIGHTED[node.op]
            factors = dict(zip(weights, (scale / scale_of.get(node.args[operand], 1), scale)))
        elif len(given) == 1:
            scale = given.pop()
            factors = dict.fromkeys(places, scale)
        else:
            args, kwargs = map_leaves(Value, whole, (node.args, node.kwargs))
            nodes.append(replace(node, args=args, kwargs=kwargs))
            continue
        args = tuple(_times(arg, factors.get(place, 1), dtype) for place, arg in enumerate(node.args))
        nodes.append(replace(node, args=args))
        scale_of.update((y, scale) for y in node.outputs if y.dtype.is_floating_point)
    return Graph(graph.inputs, nodes, list(map(whole, graph.outputs)))


def _times(argument: Any, factor: float, dtype: torch.dtype | None) -> Any:
    def times(x: Value) -> Value:
        if x.constant is None or factor == 1:
            return x
        return Value.of((x.constant.detach().float() * factor).to(dtype or x.dtype), x.is_learned)

    return map_leaves(Value, times, argument)
