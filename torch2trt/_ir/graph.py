"""The graph that flows from capture to lowering: ATen calls on values, each with its source line."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Callable, Iterable, Mapping, Sequence

import torch

from .._base.errors import Location, tensor_text
from .._base.trees import leaves, map_leaves
from .sizes import Shape, Size

_COUNTING = ("aten::nonzero", "torch2trt::nms", "torch2trt::long_nms", "torch2trt::plugin_nms")


@dataclass(eq=False)
class Value:
    """A tensor, with the dtype that it has in eager."""

    shape: Shape
    dtype: torch.dtype
    device: torch.device
    constant: torch.Tensor | None = None
    is_learned: bool = False  # a parameter, or computed from one

    @staticmethod
    def of(constant: torch.Tensor, is_learned: bool) -> Value:
        return Value(tuple(constant.shape), constant.dtype, constant.device, constant, is_learned)

    def __str__(self) -> str:
        return tensor_text(self.dtype, ["?" if isinstance(length, Size) else length for length in self.shape])


@dataclass(eq=False)
class Node:
    """One call. Its arguments hold a `Value` for each tensor and a `Size` for each dynamic number."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[Value]
    location: Location
    precision: torch.dtype | None = None  # the float type to compute in, where rewriting chose one
    is_kept: bool = False  # by keep_float32, from half precision and INT8
    is_exact: bool = False  # float64 or complex in eager, so it needs all of float32
    is_widened: bool = False  # in float32 only so that a product adds in that
    may_be_tf32: bool = False  # a product for which half's mantissa is enough
    weight_steps: torch.Tensor | None = None  # of an INT8 product: one for each output channel

    @property
    def origin(self) -> int:
        return self.location.origin

    @cached_property
    def op_name(self) -> str:
        """The same for all of an op's overloads."""
        return str(self.op.overloadpacket.__name__)

    @cached_property
    def inputs(self) -> list[Value]:
        return leaves(Value, (self.args, self.kwargs))

    @property
    def sizes(self) -> list[Size]:
        return leaves(Size, (self.args, self.kwargs))

    @cached_property
    def is_flat(self) -> bool:
        """Whether it has no sizes, and no value in a list or a keyword."""
        return not self.sizes and len(self.inputs) == sum(isinstance(x, Value) for x in self.args)

    @cached_property
    def count_made(self) -> str | None:
        """The name of its result's first length, if this op finds that from values."""
        is_counting = self.op.name() in _COUNTING
        length = self.outputs[0].shape[0] if is_counting else None
        return length.args[0] if isinstance(length, Size) else None

    @property
    def is_half(self) -> bool:
        """Whether it computes in half, by its chosen precision or as in eager."""
        return (self.precision or self.outputs[0].dtype) == torch.float16

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.op.tags and "attention" not in str(self.op)

    def with_values(self, renamed: Mapping[Value, Value]) -> Node:
        args, kwargs = map_leaves(Value, lambda value: renamed.get(value, value), (self.args, self.kwargs))
        return Node(self.op, args, kwargs, self.outputs, self.location)

    def drop_arguments(self) -> None:
        """Lets go of its constants. Nothing else changes a node's arguments."""
        self.args, self.kwargs, self.inputs = (), {}, []

    def __str__(self) -> str:
        name = str(self.op).replace("torch2trt.", "F.").replace(".default", "")
        return f"{name}({', '.join(map(str, self.inputs))})"


@dataclass
class Graph:
    inputs: list[Value]
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)

    @staticmethod
    def of(nodes: list[Node], outputs: list[Value]) -> Graph:
        """Its inputs are the computed values that it uses and does not make."""
        made, used = {y for node in nodes for y in node.outputs}, Graph([], nodes, outputs).used_values()
        return Graph([x for x in dict.fromkeys(used) if x.constant is None and x not in made], nodes, outputs)

    def used_values(self) -> list[Value]:
        """Each value once for every use."""
        return [*(value for node in self.nodes for value in node.inputs), *self.outputs]

    def constants(self) -> list[Value]:
        return [value for value in dict.fromkeys(self.used_values()) if value.constant is not None]

    def location_of(self, value: Value) -> Location:
        return next((node.location for node in self.nodes if value in node.outputs), Location())

    def pruned(self, outputs: Sequence[Value] | None = None) -> Graph:
        """This graph without the nodes that the outputs do not need."""
        outputs = self.outputs if outputs is None else outputs
        needed, kept = set(outputs), []
        axes: set[str] = set()
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs) or node.count_made in axes:
                kept.append(node)
                needed.update(node.inputs)
                axes.update(*(size.axes for size in node.sizes))
        return Graph(self.inputs, kept[::-1], list(outputs))

    def split(self, place: int) -> tuple[Graph, Graph]:
        """The nodes before a place, and the rest, which take their outputs as inputs."""
        later = Graph.of(self.nodes[place:], self.outputs)
        return Graph(self.inputs, self.nodes[:place], later.inputs), later

    def replaced(self, replace: Callable[[Node], tuple[Sequence[Node], Sequence[Value]]]) -> Graph:
        """A graph in which each node has given way to `replace(node)`: new nodes, and values for its outputs."""
        renamed: dict[Value, Value] = {}
        nodes: list[Node] = []
        for node in self.nodes:
            new_nodes, outputs = replace(node.with_values(renamed))
            nodes.extend(new_nodes)
            renamed.update(zip(node.outputs, outputs))
        return Graph(self.inputs, nodes, [renamed.get(value, value) for value in self.outputs]).pruned()

    def run(
        self,
        known: Mapping[Value, Any],
        call: Callable[[Node, tuple[Any, ...], dict[str, Any]], Iterable[Any]],
        size: Callable[[Size], Any] = lambda size: size,
    ) -> list[Any]:
        """Computes the outputs from the known inputs and constants. `call` gives the results of one node."""
        results = dict(known)
        last_use = {value: node for node in self.nodes for value in (*node.outputs, *node.inputs)}
        outputs = set(self.outputs)

        def argument(leaf: Value | Size) -> Any:
            return results[leaf] if isinstance(leaf, Value) else size(leaf)

        for node in self.nodes:
            if node.is_flat:  # most are, and to walk their arguments takes as long as a GPU's op
                args, kwargs = tuple(results[x] if isinstance(x, Value) else x for x in node.args), dict(node.kwargs)
            else:
                args, kwargs = map_leaves((Value, Size), argument, (node.args, node.kwargs))
            results.update(zip(node.outputs, call(node, args, kwargs)))
            for value in (*node.inputs, *node.outputs):
                if last_use[value] is node and value not in outputs:
                    results.pop(value, None)
        return [results[value] for value in self.outputs]


def call_op(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Runs a node in PyTorch."""
    # The graph keeps no strides, so it means these ops as on a dense copy. The replay shows if eager differs.
    if node.op is torch.ops.aten.as_strided.default and (args[0].storage_offset() or not args[0].is_contiguous()):
        args = (args[0].clone(memory_format=torch.contiguous_format), *args[1:])
    is_view = node.op in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
    return leaves(torch.Tensor, args[0].reshape(args[1]) if is_view else node.op(*args, **kwargs))
