"""Check: finds the nodes that no converter can be asked to lower."""

from __future__ import annotations

from .._base.errors import Problem, dtype_name
from .._ir.dtypes import DTYPES
from .._ir.graph import Graph, Node
from .._ir.ports import MOST_AXES
from .._ir.quantization import INTEGER_ADVICE, is_of_a_quantized_model
from .._ir.registry import find_converter


def check(graph: Graph) -> dict[Node, Problem]:
    used = set(graph.used_values())
    problems = {}
    for node in graph.nodes:
        tensors = [value for value in (*node.inputs, *node.outputs) if value.constant is None and value in used]
        foreign = next((value.dtype for value in tensors if value.dtype not in DTYPES), None)
        if node.is_random:
            advice = "If it is there for training, call model.eval(). Otherwise pass the numbers in as an input."
            problems[node] = Problem(f"{node} draws random numbers, which an engine cannot.", node.location, advice)
        elif not find_converter(node.op):
            advice = (
                "Move this call out of the converted module, or register an @aten_converter or @tensorrt_converter."
            )
            advice = INTEGER_ADVICE if is_of_a_quantized_model(node.op) else advice
            problems[node] = Problem(f"{node} has no converter.", node.location, advice)
        elif foreign:
            advice = f"Use one of {', '.join(map(dtype_name, DTYPES))}."
            cause = f"computes with {dtype_name(foreign)}"
            problems[node] = Problem(f"{node} {cause}.", node.location, advice, cause)
        elif any(len(value.shape) > MOST_AXES for value in tensors):
            cause = f"has more than TensorRT's {MOST_AXES} axes"
            problems[node] = Problem(f"{node} {cause}.", node.location, cause=cause)
    return problems
