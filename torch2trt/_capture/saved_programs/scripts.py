"""An interpreter for TorchScript. It refuses what it does not know, and any change to a module's attributes."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Mapping, NoReturn, Sequence

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ..._base.trees import leaves, map_leaves
from ..._ir.schemas import SYMBOLIC
from ..._ir.structure import named_tuple
from ..isolation.model_code import STATE_ADVICE, Stopped
from ..locations import recorded_location, run_at
from .operators import call_operator
from .script_builtins import ALWAYS, CHANGES, WITHOUT_TENSORS, SizeTensor, SizeText, pinned, size_arithmetic
from .script_graphs import MODULE_CALL, Block, Step, read_graph

_UNPACKINGS = ("prim::TupleUnpack", "prim::ListUnpack")
_TEXT_OPS = ("aten::format", "aten::warn", "prim::Print", "prim::RaiseException", "aten::add")
_CLASSES: dict[str, Any] = {
    "TensorType": (torch.Tensor, torch.nn.Parameter),
    "IntType": (int, torch.SymInt),
    "FloatType": (float, torch.SymFloat),
    "BoolType": (bool, torch.SymBool),
    "StringType": (str,),
    "NoneType": (type(None),),
}


@dataclass
class _Module:
    compiled: Any
    path: str  # from the module that Python called


class _Instance(SimpleNamespace):
    """Of a scripted class. The call made it, and so may change it."""

    __slots__ = ("python_class",)
    python_class: Any


_OBJECTS: tuple[Any, ...] = _Module, _Instance, torch._C.ScriptObject


def refuse_change(name: str, old: Any, new: Any) -> None:
    if old is not new and not (type(old) is type(new) and isinstance(old, (int, float, str)) and old == new):
        what = f"A call changes the attribute {name} of a TorchScript module, and an engine cannot keep it"
        raise Stopped(what, STATE_ADVICE)


class Interpreter:
    """For one call from Python. `compiled` keeps the graphs that earlier ones have read."""

    def __init__(self, script: Any, compiled: dict[Any, Any]) -> None:
        self._script = script
        self._blocks: dict[tuple[str, str], Block] = compiled.setdefault(id(script), (script, {}))[1]
        self._kept: dict[int, tuple[Any, str]] = {}  # the lists and dicts that outlive the call, and their attributes

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        script = self._script
        typed = [_as_type(x, p.type) for x, p in zip(bound(script, args, kwargs), script.schema.arguments)]
        return _for_python(self._invoke(script, "", typed))

    def _invoke(self, script: Any, path: str, args: Sequence[Any]) -> Any:
        if (path, script.name) not in self._blocks:
            self._blocks[path, script.name] = read_graph(script.graph)
        return self._run(self._blocks[path, script.name], args, {}, path)[0]

    def _run(self, block: Block, args: Sequence[Any], values: dict[int, Any], path: str) -> list[Any]:
        def locate() -> Any:
            return recorded_location(step.lines, path)

        values.update(zip(block.inputs, args))
        for step in block.steps:
            given = [values[value] for value in step.inputs]
            if step.kind in ("prim::If", "prim::Loop"):
                results = run_at(locate, self._control_flow, step, given, values, path)
            else:
                results = run_at(locate, self._result, step, given)
                results = results if len(step.outputs) > 1 or step.kind in _UNPACKINGS else [results]
            values.update(zip(step.outputs, results))
            for value in step.last_read:
                del values[value]
        return [values[value] for value in block.outputs]

    def _control_flow(self, step: Step, args: list[Any], values: dict[int, Any], path: str) -> list[Any]:
        if step.kind == "prim::If":
            return self._run(step.blocks[0 if args[0] else 1], (), values, path)
        most, goes_on, *carried = args
        for number in range(most):
            if not goes_on:
                break
            goes_on, *carried = self._run(step.blocks[0], (number, *carried), values, path)
        return carried

    def _result(self, step: Step, args: list[Any]) -> Any:
        kind, node = step.kind, step.node
        if kind == "prim::Constant":
            return _constant(node.output())
        if kind == "prim::GetAttr":
            return self._attribute(args[0], node.s("name"))
        if kind == "prim::ModuleContainerIndex" and isinstance(args[1], str):
            return self._attribute(*args)
        if kind == "prim::SetAttr":
            if isinstance(args[0], _Instance):
                return setattr(args[0], node.s("name"), args[1])
            return refuse_change(node.s("name"), self._attribute(args[0], node.s("name")), args[1])
        if kind == MODULE_CALL and isinstance(args[0], _Module):
            return self._invoke(args[0].compiled._get_method(node.s("name")), args[0].path, args)
        if kind in CHANGES and isinstance(args[0], (list, dict)):
            if id(args[0]) in self._kept:
                refuse_change(self._kept[id(args[0])][1], args[0], None)
            return CHANGES[kind](*args)
        return _stateless_result(step, args)

    def _attribute(self, owner: Any, name: str) -> Any:
        value = owner.compiled.getattr(name) if isinstance(owner, _Module) else getattr(owner, name)
        if isinstance(value, torch._C.ScriptModule):
            return _Module(value, f"{owner.path}.{name}".lstrip("."))
        pending = [] if isinstance(owner, (_Instance, tuple)) else [value]
        for item in pending:
            if isinstance(item, (list, dict, tuple)):
                self._kept[id(item)] = item, name
                pending += item.values() if isinstance(item, dict) else item
        return value


def _stateless_result(step: Step, args: list[Any]) -> Any:
    kind, node = step.kind, step.node
    if kind == "prim::TupleConstruct":
        return _tuple(node.output().type(), args)
    if kind in _UNPACKINGS:
        if len(args[0]) != len(step.outputs):
            raise ValueError(f"Expected {len(step.outputs)} values to unpack, but found {len(args[0])}.")
        return args[0]
    if kind == "prim::NumToTensor":
        if type(args[0]) in (int, torch.SymInt):
            return SizeTensor(args[0])
        return torch.full((), args[0], dtype=torch.bool if isinstance(args[0], bool) else torch.float64, device="cpu")
    if kind == "prim::CreateObject":
        instance = _Instance()
        instance.python_class = torch.jit._state._get_python_class(node.output().type().annotation_str)
        return instance
    if kind in ("prim::Enter", "prim::Exit") and _changes_nothing(node.inputsAt(0).type().annotation_str, args[0]):
        return None
    if kind not in _TEXT_OPS and any(isinstance(x, SizeText) for x in args):
        _refuse(f"{kind} of a text that has a dynamic size in it")
    if (number := size_arithmetic(kind, args)) is not None:
        return number
    if kind in ("prim::ListConstruct", "prim::DictConstruct", "prim::unchecked_cast"):
        return ALWAYS[kind](*args)
    if any(isinstance(x, SizeTensor) for x in args):
        may_share = not step.op or any(parameter.alias_info for parameter in step.op._schema.arguments)
        args = [x.tensor(may_share) if isinstance(x, SizeTensor) else x for x in args]
    if kind in ALWAYS:
        return ALWAYS[kind](*args)
    has_tensors = any(isinstance(x, torch.Tensor) for x in args)
    if kind in WITHOUT_TENSORS and not has_tensors:
        return WITHOUT_TENSORS[kind](*args)
    args = _with_tensors(args)
    if kind == "prim::ConstantChunk":
        return args[0].chunk(node.i("chunks"), node.i("dim"))
    if kind == "prim::isinstance":
        return any(_is_instance(args[0], wanted) for wanted in node.tys("types"))
    if kind == "prim::PythonOp":
        given, constants = (x.compiled if isinstance(x, _Module) else x for x in args), iter(node.scalar_args())
        return node.pyobj()(*(next(constants if letter == "c" else given) for letter in node.cconv()))
    return _call(step, args)


def _call(step: Step, args: list[Any]) -> Any:
    if step.op is None or step.blocks or any(leaves(kind, args) for kind in _OBJECTS):
        _refuse(step.kind)
    parameters = step.op._schema.arguments
    if len(parameters) != len(args):
        _refuse(step.kind)
    for parameter, value in zip(parameters, args):
        if isinstance(value, (list, dict)) and parameter.alias_info and parameter.alias_info.is_write:
            _refuse(step.kind)  # torch would change a copy
    if not any("Tensor" in str(result.type) for result in step.op._schema.returns):
        args = pinned(args)
    named = {parameter.name: value for parameter, value in zip(parameters, args) if parameter.kwarg_only}
    result = call_operator(step.op, args[: len(args) - len(named)], named)
    return list(result) if isinstance(result, tuple) and len(step.outputs) == 1 else result


def _changes_nothing(name: str, context: Any) -> bool:
    if name.endswith("autocast_mode.autocast"):
        return not (context._enabled or torch._C._is_any_autocast_enabled())
    return name.endswith((".no_grad", ".profiler.record_function"))


def _for_python(result: Any) -> Any:
    def rebuilt(instance: _Instance) -> Any:
        if instance.python_class is None:
            _refuse("result of a class that Python does not have")
        made = object.__new__(instance.python_class)
        vars(made).update(_for_python(vars(instance)))
        return made

    return map_leaves(_Instance, rebuilt, _with_tensors(result))


def _with_tensors(tree: Any) -> Any:
    return map_leaves(SizeTensor, SizeTensor.tensor, tree)


def _refuse(what: str) -> NoReturn:
    raise Stopped(f"Capture cannot follow TorchScript's {what}", "Convert the original nn.Module.")


def _constant(value: Any) -> Any:
    """A trace keeps the 2 of `size * 2` in a tensor as well."""
    constant: Any = None if value.type().kind() == "FunctionType" else value.toIValue()
    is_whole = isinstance(constant, torch.Tensor) and not constant.ndim and constant.dtype == torch.int64
    return SizeTensor(constant.item(), constant) if is_whole and constant.is_cpu else constant


def _is_instance(value: Any, wanted: Any) -> bool:
    if wanted.kind() == "ListType":
        return isinstance(value, list) and all(_is_instance(item, wanted.getElementType()) for item in value)
    inner = wanted.containedTypes()
    if wanted.kind() == "TupleType":
        return isinstance(value, tuple) and len(value) == len(inner) and all(map(_is_instance, value, inner))
    if wanted.kind() == "DictType":
        return isinstance(value, dict) and all(all(map(_is_instance, pair, inner)) for pair in value.items())
    if wanted.kind() == "OptionalType":
        return value is None or _is_instance(value, inner[0])
    if wanted.kind() not in _CLASSES:
        _refuse(f"isinstance(..., {wanted})")
    return isinstance(value, _CLASSES[wanted.kind()]) and (wanted.kind() == "BoolType" or type(value) is not bool)


def _tuple(kind: Any, items: Sequence[Any]) -> tuple[Any, ...]:
    """The fields of a named one are known only from its type's text."""
    text, names = kind.str().partition("NamedTuple(")[2], []
    if not kind.str().startswith("NamedTuple("):
        return tuple(items)
    for element in kind.elements():
        name, _, text = text.partition(" : ")
        names.append(name)
        text = text[len(f"{element.str()}, ") :]
    return named_tuple(kind.annotation_str.rpartition(".")[2], tuple(names))(*items)  # type: ignore[no-any-return]


def bound(script: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The inputs of its graph. One number stands for all those of a `BroadcastingList`."""
    schema = script.schema
    args = [script.owner, *args] if isinstance(script, torch._C.ScriptMethod) else args
    rest = schema.arguments[len(args) :]
    given = {**{p.name: p.default_value for p in rest if p.has_default_value()}, **kwargs}
    if len(args) > len(schema.arguments) or given.keys() != {p.name for p in rest}:
        raise TypeError(f"These are not the arguments of {schema}.")
    pairs = zip([*args, *(given[p.name] for p in rest)], schema.arguments)
    return [[x] * p.N if p.N and isinstance(x, (int, float, *SYMBOLIC)) else x for x, p in pairs]


def _number_of(value: torch.dtype | torch.layout) -> int:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        return int(torch.ops.aten.add.int(value, 0))


def _as_type(value: Any, kind: Any) -> Any:
    """TorchScript takes its own copy of a container, and casts numbers."""
    name, inner = kind.kind(), kind.containedTypes()
    if isinstance(value, (torch.jit.ScriptModule, torch._C.ScriptModule)):
        return _Module(getattr(value, "_c", value), "")
    if value is None:
        return None
    if name == "OptionalType":
        return _as_type(value, inner[0])
    if name == "ListType":
        return [_as_type(item, inner[0]) for item in value]
    if name == "DictType":
        return {key: _as_type(item, inner[1]) for key, item in value.items()}
    if name == "TupleType":
        return _tuple(kind, list(map(_as_type, value, inner)))
    if name == "DeviceObjType":
        return torch.device(value)
    if isinstance(value, (torch.dtype, torch.layout)):  # which are numbers to a script
        return _number_of(value)
    if name == "IntType" and not isinstance(value, torch.SymInt):
        return operator.index(value)
    return ALWAYS["aten::Float"](value) if name == "FloatType" else value
