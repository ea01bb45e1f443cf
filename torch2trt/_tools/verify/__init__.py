"""`torch2trt.verify`: whether a converted module gives eager's results."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, Mapping, Sequence

from ...dataset import Dataset
from ...trt_module import TRTModule

if TYPE_CHECKING:
    from .report import Report


def verify(
    model: Callable[..., Any], converted: TRTModule, inputs: Sequence[Any] | Mapping[str, Any] | Dataset | None = None
) -> Report:
    """Compares `converted` with `model` in eager, and returns a report that is true if they agree.

    It runs the engine on a GPU, and the reference evaluator elsewhere. The report prints as a table, has pictures in
    Jupyter, and gives its figures with `to_dict()`.

    Args:
        inputs: One call's arguments, as for `torch2trt()`, or a `Dataset`. The default is seeded random values at
            shapes across the engine's range.
    """
    if not isinstance(converted, TRTModule):
        raise TypeError(
            f"converted must be a TRTModule, not a {type(converted).__name__}. Write verify(model, converted)."
        )
    if isinstance(model, TRTModule) or not callable(model):
        raise TypeError(f"model must be the PyTorch module or function, not a {type(model).__name__}.")

    from .comparison import compared  # here, so that importing the package does not import the tracer

    return compared(model, converted, inputs)
