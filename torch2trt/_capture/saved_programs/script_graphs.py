"""Reads a TorchScript graph into plain steps."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

MODULE_CALL = "torch2trt::call_module"
_PLAIN_PRIMS = re.compile(r"prim::(is_\w+|dtype|layout|type|index|requires_grad|abs)")


@dataclass
class Step:
    node: Any
    kind: str
    inputs: list[int]
    outputs: list[int]
    blocks: list[Block]
    last_read: set[int] = field(default_factory=set)  # values that can be freed after it

    @functools.cached_property
    def lines(self) -> list[tuple[str, str]]:
        """Innermost first. A script has one line, and a trace has the stack up to the tracer and beyond."""
        source = self.node.inputsAt(1).node() if self.kind == "prim::SetAttr" else self.node  # which has no line
        text = re.split(r"jit._trace\.py|(?<=\n)Serialized ", source.sourceRange())[0]
        return re.findall(r'File "(.+?)", line (\d+)', text)[:1] or re.findall(r"(?m)^(.+)\((\d+)\): ", text)

    @functools.cached_property
    def op(self) -> Any:
        """None for what only TorchScript's interpreter knows."""
        return _operator(self.node.schema())


@dataclass
class Block:
    inputs: list[int]
    steps: list[Step]
    outputs: list[int]
    reads: set[int]  # also in its inner blocks
    source: Any  # which owns the nodes


def read_graph(original: Any) -> Block:
    """Functions are inlined. Calls of submodules stay, so that each op is known by its submodule."""
    graph = original.copy()
    for node in graph.findAllNodes("prim::CallMethod"):
        if _may_be_a_module(node.inputsAt(0)):
            call = graph.create(MODULE_CALL, list(node.inputs()), 1).insertBefore(node)
            call.s_("name", node.s("name")).output().setType(node.output().type())
            call.copyMetadata(node)
            node.replaceAllUsesWith(call)
            node.destroy()
    return _read_block(inlined(graph))


def inlined(graph: Any) -> Any:
    with _disable_current_modes():  # torch compares and folds the callees' constants, which is no part of the call
        torch._C._jit_pass_inline(graph)
    return graph


def _may_be_a_module(value: Any) -> bool:
    """A scripted class has the same kind of type."""
    is_given = value.node().kind() in ("prim::Param", "prim::GetAttr", "prim::ModuleContainerIndex")
    name = value.type().annotation_str
    return is_given and (value.type().kind() == "InterfaceType" or torch.jit._state._get_python_class(name) is None)


def _read_block(block: Any) -> Block:
    steps = [
        Step(node, node.kind(), _ids(node.inputs()), _ids(node.outputs()), list(map(_read_block, node.blocks())))
        for node in block.nodes()
    ]
    outputs = _ids(block.outputs())
    reads, made = set(outputs), {value for step in steps for value in step.outputs}
    for step in reversed(steps):
        own = set(step.inputs).union(*(inner.reads for inner in step.blocks))
        step.last_read = (own & made) - reads
        reads |= own
    return Block(_ids(block.inputs()), steps, outputs, reads, block)


def _ids(values: Any) -> list[int]:
    return [value.unique() for value in values]


def _is_dispatched(schema: str) -> bool:
    return torch._C._dispatch_has_kernel(schema.partition("(")[0])


@functools.lru_cache(maxsize=None)
def _operator(schema: str) -> Any:
    if not (found := re.match(r"(\w+)::(\w+)\.?(\w*)\(", schema)):
        return None
    namespace, name, overload = found.groups()
    if not (namespace == "aten" or _PLAIN_PRIMS.fullmatch(f"{namespace}::{name}") or _is_dispatched(schema)):
        return None  # it may read its node, and crash when called without one
    return getattr(getattr(getattr(torch.ops, namespace), name, None), overload or "default", None)
