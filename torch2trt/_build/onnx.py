"""`use_onnx`: PyTorch's exporter and TensorRT's parser take the place of the converters."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import os
import re
import tempfile
import warnings
from typing import Any, Sequence

import torch

from .. import _trt
from .._base.errors import ConversionError, dtype_name
from .._capture import Capture
from .._capture.isolation.sandbox import Sandbox
from .._capture.locations import call_model
from .._capture.state.slots import Carrier
from .._capture.unused_draws import unused_draws_untraced
from .._ir.dtypes import PLAIN_DTYPES
from .._ir.structure import Structure
from .request import Request

_ADVICE = "Try another onnx_opset, or convert without use_onnx."


class _Flat(torch.nn.Module):
    """Takes and gives the engine's tensors, in its order."""

    def __init__(self, request: Request, casts_to_half: bool) -> None:
        super().__init__()
        self.model, self._structure, self._casts_to_half = request.model, request.structure, casts_to_half
        self._written, self._carrier = request.captured.written_inputs, Carrier(request.captured.state)
        self._dtypes = [y.dtype for y in request.captured.graph.outputs]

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
    flat = _Flat(request, request.options.fp16_mode and _trt.is_strongly_typed())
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
            with unused_draws_untraced(request.captured):
                torch.onnx.export(flat, tuple(x.clone() for x in request.samples), path, **options)
    except Exception as error:
        reason = _fault_of_the_package() or f"{error}{_place_of(error, request.captured)}\n{_ADVICE}"
        raise ConversionError(f"PyTorch cannot export {request.model_name} to ONNX: {reason}") from error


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
