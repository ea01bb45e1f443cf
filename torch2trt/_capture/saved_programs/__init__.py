"""TorchScript and `torch.export` programs, run one operation at a time in Python, where capture can follow them.

TorchScript's own interpreter reads sizes as plain integers, keeps attributes in C++ and fuses ops as it warms up.
An exported program passes over its shape constraints when a size is symbolic.
"""

from __future__ import annotations

import inspect
import sys
from typing import Any, ContextManager

import torch
from torch.fx.graph_module import _WrappedCall
from torch.jit._fuser import optimized_execution

from ..patching import substituted
from ..plain_forms import plain_forms
from .exported import check_inputs, checker, is_exported, run_exported
from .script_graphs import inlined
from .scripts import Interpreter, bound, refuse_change

_CHECK = "_check_input_constraints_for_graph"
_SCRIPTS = torch._C.ScriptMethod, torch._C.ScriptFunction


class SavedPrograms:
    """Takes this thread's calls of them, wherever in the model they are."""

    def __init__(self) -> None:
        self.were_called = False
        self._compiled: dict[Any, Any] = {}

    def followed(self) -> ContextManager[None]:
        scripts = [(kind, "__call__", self._script) for kind in _SCRIPTS]
        others: list[Any] = [
            (torch._C.ScriptObject, "setattr", _assign),
            (_WrappedCall, "__call__", self._graph_module),
        ]
        if check := getattr(checks := sys.modules.get("torch._export.utils"), _CHECK, None):
            others.append((checks, _CHECK, checker if "graph" in inspect.signature(check).parameters else check_inputs))
        return substituted([*scripts, *others, *plain_forms()])

    def _script(self, real: Any, script: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not _has_graph(script):
            return real(script, *args, **kwargs)
        self.were_called = True
        return Interpreter(script, self._compiled).call(args, kwargs)

    def _graph_module(self, real: Any, call: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_exported(module):
            return real(call, module, *args, **kwargs)
        self.were_called = True
        with substituted([(type(module), "forward", run_exported)]):  # each has a class of its own
            return torch.nn.Module.__call__(module, *args, **kwargs)


def left_to_torch() -> ContextManager[None]:
    """This thread's scripts run in torch's own interpreter, and never fused, however often they have been called."""
    call_function = torch._C.ScriptFunction.__call__

    def call(real: Any, script: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not _has_graph(script):
            return real(script, *args, **kwargs)
        # A script keeps the fused plan that it has warmed up to. A copy has none.
        copy = torch._C._create_function_from_graph(script.name, inlined(script.graph.copy()))
        with optimized_execution(False):
            return call_function(copy, *bound(script, args, kwargs))

    return substituted([*((kind, "__call__", call) for kind in _SCRIPTS), *plain_forms()])


def _has_graph(script: Any) -> bool:
    """A method of a C++ class has none."""
    try:
        return script.graph is not None
    except RuntimeError:
        return False


def _assign(real: Any, owner: Any, name: str, value: Any) -> None:
    refuse_change(name, owner.getattr(name), value)
