"""`torch2trt.diagnose`: finds the first operation whose layers do not give what eager gives."""

from __future__ import annotations

from typing import Any, Callable

from ..._ir.options import checked_options
from .diagnosis import Diagnosis


def diagnose(model: Callable[..., Any], inputs: Any, **options: Any) -> Diagnosis:
    """Converts as `torch2trt(model, inputs, **options)` does, and names the first operation that goes wrong.

    The diagnosis tells a faulty layer from an overflow in half precision and from error that has built up. Engines run
    on a GPU, and the reference evaluator elsewhere. It usually takes two builds.
    """
    checked = checked_options(model, inputs, options)

    # Here, so that importing the package does not import the tracer.
    from ... import _trt
    from ..._driver import arguments
    from ..._driver.request import Request
    from .engines import Engines
    from .search import search

    if checked.use_onnx:
        raise ValueError("An ONNX model's layers cannot be traced to the model's lines. Diagnose without use_onnx.")
    request = Request.of(model, inputs, checked)
    target = _trt.resolve_target(checked.target)
    arguments.check_devices(model, request.ports, request.samples, target)
    with request.on_its_device(), request.typing(), _trt.listening(checked.log_level) as messages:
        request, captured = request.with_capture()
        return search(Engines(request.with_safeguards(captured).with_sums_chosen(captured), captured, target, messages))
