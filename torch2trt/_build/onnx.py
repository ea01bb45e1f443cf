"""`use_onnx`: PyTorch's exporter and TensorRT's parser take the place of the converters."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import os
import re
import tempfile
import warnings
from typing import Any, ContextManager, Sequence

import torch
from torch.fx.graph_module import _WrappedCall

from .. import _trt
from .._base.errors import ConversionError, dtype_name
from .._base.trees import leaves
from .._capture import Capture
from .._capture.isolation.sandbox import Sandbox
from .._capture.locations import call_model
from .._capture.patching import substituted
from .._capture.saved_programs.exported import is_exported
from .._capture.saved_programs.scripts import bound
from .._capture.state.slots import Carrier
from .._capture.unused_draws import untraced, unused_draws_untraced
from .._ir.dtypes import PLAIN_DTYPES
from .._ir.structure import Structure
from .request import Request

_ADVICE = "Try another onnx_opset, or convert without use_onnx."
_FOREIGN_WEIGHTS = "it uses weights that are not its own. Make them part of the module, or convert without use_onnx."


class _Flat(torch.nn.Module):
    """Takes and gives the engine's tensors, in its order."""

    def __init__(self, request: Request, casts_to_half: bool) -> None:
        super().__init__()
        self.model, self._structure, self._casts_to_half = request.model, request.structure, casts_to_half
        self._written, self._carrier = request.captured.written_inputs, Carrier(request.captured.state)
        self._dtypes = [y.dtype for y in request.captured.graph.outputs]

    def train(self, mode: bool = True) -> _Flat:
        """The exporter would set the model's mode, and afterwards leave a script in that of this wrapper."""
        return self

    def forward(self, *given: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs = [x.clone() if number in self._written else x for number, x in enumerate(given)]
        in_half = torch.autocast(given[0].device.type, torch.float16, cache_enabled=False)
        with in_half if self._casts_to_half else contextlib.nullcontext():
            result = self._carrier.call(lambda own: call_model(self.model, self._structure.unflatten(own)), inputs)
        results = [*Structure.of(result, "result")[1], *(inputs[number] for number in self._written)]
        return tuple(y if y.dtype == dtype else y.to(dtype) for y, dtype in zip(results, self._dtypes))


def parse(request: Request, network: Any, output_names: Sequence[str]) -> Any:
    """Fills the network, and gives the parser, which owns its weights."""
    captured = request.captured
    if any(captured.symbols.is_counted(length) for y in captured.graph.outputs for length in y.shape):
        raise ConversionError("A result's length depends on values, which use_onnx cannot return. Convert without it.")
    if line := captured.follows_values_at:
        what = "With use_onnx, the exporter would keep the branch or the number that the sample gives"
        raise ConversionError(f"{what} {line.with_source()}\nConvert without it.")
    if others := [x.dtype for x in captured.graph.inputs if x.dtype not in PLAIN_DTYPES]:
        raise ConversionError(f"With use_onnx, no input can be {dtype_name(others[0])}. Convert without it.")
    parser = _trt.library().OnnxParser(network, _trt.logger())
    with tempfile.TemporaryDirectory() as folder:  # a model beyond 2 GB needs files
        path = os.path.join(folder, "model.onnx")
        _export(request, output_names, path)
        if not parser.parse_from_file(path):
            errors = [str(parser.get_error(index)) for index in range(parser.num_errors)]
            raise ConversionError(
                f"{_trt.version()} cannot parse {request.model_name} as ONNX:{_trt.quoted(errors)}\n{_ADVICE}"
            )
    return parser


def _export(request: Request, output_names: Sequence[str], path: str) -> None:
    # A strongly typed builder chooses no precisions, so the casts must be in the model.
    casts_to_half = request.options.fp16_mode and _trt.is_strongly_typed()
    flat = _Flat(request, casts_to_half)
    options: dict[str, Any] = {
        "input_names": [port.name for port in request.ports],
        "output_names": list(output_names),
        "dynamic_axes": {
            port.name: {axis: f"input_{number}_axis_{axis}" for axis in port.dynamic_axes}
            for number, port in enumerate(request.ports)
        },
        "opset_version": request.options.onnx_opset,
    }
    if "dynamo" in inspect.signature(torch.onnx.export).parameters:
        options["dynamo"] = False  # the other exporter needs more packages, and writes opsets that TensorRT 8 lacks
    try:
        with Sandbox(request.model).restored(), torch.inference_mode(False), torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # capture has settled what the tracer would warn of
            with unused_draws_untraced(request.captured), _saved_programs_traced(request, casts_to_half):
                torch.onnx.export(flat, tuple(x.clone() for x in request.samples), path, **options)
    except ConversionError:
        raise
    except Exception as error:
        reason = _fault_of_the_package() or f"{error}{_place_of(error, request.captured)}\n{_ADVICE}"
        reason = _FOREIGN_WEIGHTS if "requires grad as a constant" in str(error) else reason
        raise ConversionError(f"PyTorch cannot export {request.model_name} to ONNX: {reason}") from error


def _saved_programs_traced(request: Request, casts_to_half: bool) -> ContextManager[None]:
    """The exporter's tracer takes a script's function, but no module's method. So each is frozen into a function."""
    functions: dict[Any, Any] = {}

    def refuse_if_dynamic(what: str) -> None:
        if any(port.dynamic_axes for port in request.ports):
            raise ConversionError(f"With use_onnx, the exporter would keep the sample's {what}. Convert without it.")

    def call_method(_: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        if casts_to_half or request.captured.state:
            lost = f"run in half precision on {_trt.version()}" if casts_to_half else "be part of a model with state"
            raise ConversionError(f"With use_onnx, a TorchScript module cannot {lost}. Convert without it.")
        if (key := (method.owner, method.name)) not in functions:
            functions[key] = _as_function(method)
        function, weights = functions[key]
        return function(*bound(method, args, kwargs)[1:], *weights)

    def call_function(real: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        # To the tracer a size is a tensor, until a script takes it for a number.
        for parameter, value in zip(function.schema.arguments, bound(function, args, kwargs)):
            if "Tensor" not in str(parameter.type) and leaves(torch.Tensor, value):
                refuse_if_dynamic(f"size as the argument {parameter.name} of TorchScript's {function.name}")
        return real(function, *args, **kwargs)

    def call_graph(real: Any, call: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_exported(module):
            refuse_if_dynamic("sizes in an exported program")
        return real(call, module, *args, **kwargs)

    calls = {torch._C.ScriptMethod: call_method, torch._C.ScriptFunction: call_function, _WrappedCall: call_graph}
    return substituted((kind, "__call__", call) for kind, call in calls.items())


def _as_function(method: Any) -> tuple[Any, list[torch.Tensor]]:
    """With the weights that it takes after the method's arguments. Only a module in training mode has any left."""
    jit: Any = torch._C
    with untraced():
        frozen = jit._freeze_module(method.owner, [method.name])
        graph, weights = jit._jit_pass_lower_graph(frozen._get_method(method.name).graph, frozen)
        return jit._create_function_from_graph(method.name, graph), [x.detach() for x in weights]


def _fault_of_the_package() -> str | None:
    """The exporter says that onnx is not installed whenever importing it fails."""
    try:
        importlib.import_module("onnx")
    except Exception as error:  # a clash with protobuf or numpy raises all kinds of errors
        if isinstance(error, ModuleNotFoundError) and error.name == "onnx":
            return "it needs the onnx package. Run: pip install onnx"
        return f"onnx is installed, but importing it fails with {type(error).__name__}: {error}"
    return None


def _place_of(error: Exception, captured: Capture) -> str:
    """The first line that calls an op which the error names."""
    named = re.findall(r"\w+::\w+", str(error).partition("\n")[0])
    calls = (node for node in captured.graph.nodes if node.op.name().partition(".")[0] in named)
    return next((f"\n{node.location.with_source()}" for node in calls), "")
