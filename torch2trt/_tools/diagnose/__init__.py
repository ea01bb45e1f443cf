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

    from .search import search  # here, so that importing the package does not import the tracer

    return search(model, inputs, checked)
