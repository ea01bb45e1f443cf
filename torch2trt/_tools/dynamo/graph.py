"""Dynamo's graph as plain records, which hold none of its fake tensors."""

from __future__ import annotations

import operator
import re
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Callable, Collection, Dict, Mapping, NamedTuple, Protocol, Sequence

import torch
from torch.fx import GraphModule, Node

from ..._base.errors import Location
from ..._base.trees import leaves, map_leaves
from ..._capture.locations import recorded_location
from ..._ir.schemas import SYMBOLIC

Values = Dict[str, Any]  # of one call, by the names of their nodes
ARGUMENTS = "*"  # the name of the call's arguments among them
_COMPUTED: Any = (torch.Tensor, int, float, *SYMBOLIC)
_TRANSFORMS = re.compile(r"functorch|forward_ad|dual_level")


@dataclass(frozen=True)
class Ref:
    name: str


class Step(Protocol):
    @property
    def reads(self) -> Sequence[str]: ...

    @property
    def makes(self) -> Sequence[str]: ...

    def run(self, values: Values) -> None: ...


@dataclass(frozen=True, eq=False)
class Op:
    """One call of a function, a method or, on older versions of torch, a module."""

    name: str
    function: Callable[..., Any]
    args: Any
    kwargs: Any
    reads: Sequence[str]
    title: str = ""
    location: Location = field(default_factory=Location)
    obstacle: str = ""  # why it must not even be tried

    @property
    def makes(self) -> Sequence[str]:
        return (self.name,)

    def run(self, values: Values) -> None:
        values[self.name] = self.function(*filled(self.args, values), **filled(self.kwargs, values))


class Schedule:
    """Steps, and the values that each is the last to need."""

    def __init__(self, steps: Sequence[Step], kept: Collection[str]) -> None:
        last = {name: step for step in steps for name in (*step.reads, *step.makes) if name not in kept}
        self.steps: dict[Step, list[str]] = {step: [] for step in steps}
        for name, step in last.items():
            self.steps[step].append(name)

    def run(self, values: Values) -> None:
        for step, spent in self.steps.items():
            step.run(values)
            for name in spent:
                values.pop(name, None)


class Symbol(NamedTuple):
    """A dynamic size of Dynamo's."""

    argument: int
    axis: int | None  # None if the argument is the size itself
    least: int
    most: float


@dataclass
class Graph:
    inputs: list[str] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    result: Any = ()
    numbers: list[Op] = field(default_factory=list)  # these unwrap the Python floats that Dynamo passes as tensors
    held: dict[str, tuple[Mapping[str, Any], str]] = field(default_factory=dict)  # where each attribute is looked up
    modules: list[torch.nn.Module] = field(default_factory=list)  # that are called whole
    weights: set[str] = field(default_factory=set)  # the names of the tensors that belong to the model
    in_modules: set[str] = field(default_factory=set)  # those of them that a module looks up for itself
    sizes: dict[str, list[Any]] = field(default_factory=dict)  # sympy's expression for each dynamic length, or None
    symbols: dict[Any, Symbol] = field(default_factory=dict)

    def values_for(self, arguments: Sequence[Any]) -> Values:
        values = dict(zip(self.inputs, arguments))
        values[ARGUMENTS] = arguments
        for name, (holder, key) in self.held.items():
            values[name] = holder[key]
        for op in self.numbers:
            op.run(values)
        return values


def picker(names: Sequence[str]) -> Callable[[Values], Sequence[Any]]:
    """Looks up hundreds of weights in one call."""
    return operator.itemgetter(*names) if len(names) > 1 else lambda values: [values[name] for name in names]


def filled(tree: Any, values: Values) -> Any:
    return map_leaves(Ref, lambda ref: values[ref.name], tree)


def read(module: GraphModule) -> Graph:
    graph, nodes = Graph(), list(module.graph.nodes)
    is_transformed = any(
        _TRANSFORMS.search(f"{getattr(node.target, '__module__', '')} {node.name}")
        for node in nodes
        if node.op == "call_function"
    )
    for node in nodes:
        example = node.meta.get("example_value")
        graph.sizes[node.name] = list(map(_expression, _lengths(example)))
        if node.op == "placeholder":
            _add_input(graph, node, example)
        elif node.op == "get_attr":
            graph.held[node.name] = {"": operator.attrgetter(str(node.target))(module)}, ""
            graph.weights.add(node.name)
        elif node.op == "output":
            graph.result = _with_refs(node.args[0])
        else:
            obstacle = "The graph uses torch.func or forward-mode gradients." if is_transformed else _obstacle(node)
            (graph.numbers if _unwraps_a_number(node) else graph.ops).append(_op(graph, module, node, obstacle))
    return graph


def _add_input(graph: Graph, node: Node, example: Any) -> None:
    if isinstance(example, torch.nn.Parameter) or node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"):
        graph.weights.add(node.name)
    for axis, length in enumerate(_lengths(example)):
        if (symbol := _expression(length)) is not None and symbol.is_Symbol:
            bounds = length.node.shape_env.var_to_range[symbol]
            place = len(graph.inputs), axis if isinstance(example, torch.Tensor) else None
            least, most = (float(end) if end.is_Integer else None for end in (bounds.lower, bounds.upper))
            graph.symbols.setdefault(symbol, Symbol(*place, int(max(least or 1, 1)), most or float("inf")))
    graph.inputs.append(node.name)


def _lengths(example: Any) -> Sequence[Any]:
    if isinstance(example, torch.Tensor):
        return () if example.is_nested else example.shape
    return [example]


def _expression(length: Any) -> Any:
    return length.node.expr if isinstance(length, torch.SymInt) and length.node.expr.free_symbols else None


def _op(graph: Graph, root: GraphModule, node: Node, obstacle: str) -> Op:
    target: Any = node.target
    function: Any
    reads = [each.name for each in node.all_input_nodes]
    if node.op == "call_method":
        function, title = partial(_call_method, target), target
    elif node.op == "call_module":
        function = root.get_submodule(target)
        title = type(function).__name__
        reads += _add_module(graph, function)
    else:
        function, title = target, getattr(target, "__name__", str(target))
    args, kwargs = _with_refs((node.args, node.kwargs))
    return Op(node.name, function, args, kwargs, reads, title, _location(node), obstacle)


def _add_module(graph: Graph, module: torch.nn.Module) -> list[str]:
    """Gives the names of its tensors."""
    graph.modules += module.modules()
    holders = [holder for each in module.modules() for holder in (each._parameters, each._buffers)]
    held = {f"{id(holder)}.{key}": (holder, key) for holder in holders for key in holder if holder[key] is not None}
    graph.held.update(held)
    graph.weights.update(held)
    graph.in_modules.update(held)
    return list(held)


def _call_method(name: str, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(owner, name)(*args, **kwargs)


def _with_refs(tree: Any) -> Any:
    """Also makes fx's own lists and dicts Python's."""
    if isinstance(tree, dict):
        return {key: _with_refs(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return list(map(_with_refs, tree))
    return tuple(map(_with_refs, tree)) if type(tree) is tuple else map_leaves(Node, lambda node: Ref(node.name), tree)


def _unwraps_a_number(node: Node) -> bool:
    source = node.all_input_nodes[0].meta.get("grapharg") if node.target == "item" else None
    return bool(getattr(source, "pass_arg_as_tensor", False))


def _obstacle(node: Node) -> str:
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return "It runs a graph or a kernel of its own."
    if node.target is not operator.setitem and not leaves(_COMPUTED, node.meta.get("example_value")):
        return "It gives no tensor, so it is there for its effect."
    return ""


def _location(node: Node) -> Location:
    """Dynamo spells a submodule as Python, such as `getattr(L['self'].layers, '0')`."""
    lines = re.findall(r'File "(.+?)", line (\d+)', node.meta.get("stack_trace") or "")
    paths = ["", *(path for path, _ in (node.meta.get("nn_module_stack") or {}).values())]
    names = re.findall(r"\w+", paths[-1].partition("]")[2])
    return recorded_location(lines[::-1], ".".join(name for name in names if name != "_modules"))
