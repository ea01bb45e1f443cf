"""The tables through which the core, which knows no op, finds converters."""

from __future__ import annotations

import enum
import importlib
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Callable, TypeVar

from . import user_converters
from .graph import Graph

F = TypeVar("F", bound=Callable[..., Any])


class Precision(enum.Enum):
    """What an op computes in under `fp16_mode`."""

    HALF = "half"  # gains from half precision and tolerates it
    FLOAT32 = "float32"  # overflows or drifts in half precision
    OPERANDS = "operands"  # whatever its operands already are
    EAGER = "eager"  # exactly eager's dtypes


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Any]
    precision: Precision
    uncast: tuple[int, ...]  # the places of arguments that keep eager's dtype, whatever the precision


USERS_OP = "an op that has an @aten_converter"
_CONVERTERS: dict[Any, Converter] = {}
_FUSIONS: list[Callable[..., Graph]] = []
_MERGERS: list[Callable[[Graph], Graph]] = []


def converter(*ops: Any, precision: Precision = Precision.OPERANDS, uncast: tuple[int, ...] = ()) -> Callable[[F], F]:
    """Registers `function(net, <the op's own parameters>)` for overloads, or by name for another package's."""

    def register(function: F) -> F:
        _CONVERTERS.update(dict.fromkeys(ops, Converter(function, precision, uncast)))
        return function

    return register


def fusion(function: F) -> F:
    """Registers `function(graph, conversion)`, a rewrite of the whole graph. It runs once constants are folded."""
    _FUSIONS.append(function)
    return function


def merger(function: F) -> F:
    """Registers `function(graph)`, which merges ops into the weights of others. It runs before the fusions."""
    _MERGERS.append(function)
    return function


def find_converter(op: Any) -> Converter | None:
    _load_built_ins()
    if op in user_converters.ATEN_CONVERTERS:
        return _CONVERTERS[USERS_OP]
    return _CONVERTERS.get(op) or _CONVERTERS.get(op.name())


def has_users_ops(graph: Graph) -> bool:
    """No digest covers what a user's converter does, so the engine of such a graph must not come from a cache."""
    return any(node.op in user_converters.ATEN_CONVERTERS for node in graph.nodes)


def fused(graph: Graph, conversion: object | None) -> Graph:
    """With no conversion, only the mergers run, which leave a graph that PyTorch can compute."""
    _load_built_ins()
    steps: list[Callable[[Graph], Graph]] = [
        *_MERGERS,
        *(partial(fuse, env=conversion) for fuse in _FUSIONS if conversion is not None),
    ]
    for step in [_disguised, *steps, _revealed] if user_converters.ATEN_CONVERTERS else steps:
        graph = step(graph).pruned()
    return graph


class _Disguise:
    """Equals no op, so that no fusion takes a node away from the user's converter."""

    def __init__(self, op: Any) -> None:
        self.true_op = op

    def __getattr__(self, name: str) -> Any:
        return getattr(self.true_op, name)


def _disguised(graph: Graph) -> Graph:
    return _with_ops(graph, lambda op: _Disguise(op) if op in user_converters.ATEN_CONVERTERS else op)


def _revealed(graph: Graph) -> Graph:
    return _with_ops(graph, lambda op: op.true_op if isinstance(op, _Disguise) else op)


def _with_ops(graph: Graph, new_op: Callable[[Any], Any]) -> Graph:
    return replace(graph, nodes=[replace(node, op=new_op(node.op)) for node in graph.nodes])


def _load_built_ins() -> None:
    importlib.import_module("torch2trt.converters")
