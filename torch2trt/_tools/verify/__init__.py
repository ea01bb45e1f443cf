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

    It runs the engine on a GPU. With none, the reference evaluator computes the network, if the module has kept it.
    Eager runs in full float32, and the model, the inputs and the random state are left as they were.

    Each channel of a float result has its own tolerance, measured by running the model with the noise of the engine's
    precision. NaN and infinities must be in eager's places. A label, an index or a detection may differ only where a
    near-tie explains it.

    With state, the calls follow each other from the state at conversion, and each new state is compared too. The
    module's own is left as it was. A model that depends on its earlier calls in any other way agrees with no engine.

    Args:
        model: The module or function, in eval mode. It may be on the CPU while the engine is on a GPU.
        converted: From `torch2trt()`, a checkpoint, or an engine built elsewhere. The last is matched to the model by
            a dict's keys or else in order, and is allowed half precision's error.
        inputs: One call's arguments, as a list or a dict, or a `Dataset` of calls. The default is seeded random
            values at the opt, min and max shapes and up to three between. Real inputs show more: a detector may find
            nothing in noise, and an INT8 engine is right only within its calibrated ranges.

    Returns:
        A `Report`.

    Raises:
        RuntimeError: There is no GPU, and the module has no network, or one with a layer that the evaluator lacks.
        ValueError: The model is in training mode, or the engine does not take these inputs.

    Example:
        model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU()).cuda().eval()
        x = torch.randn(1, 3, 16, 16).cuda()
        report = torch2trt.verify(model, torch2trt.torch2trt(model, [x], fp16_mode=True), [x])
        print(report)
        assert report
    """
    if not isinstance(converted, TRTModule):
        raise TypeError(
            f"converted must be a TRTModule, not a {type(converted).__name__}. Write verify(model, converted)."
        )

    # Here, so that importing the package does not import the tracer.
    from ..._capture.saved_programs.exported import as_module
    from .comparison import compared

    model = as_module(model)
    if isinstance(model, TRTModule) or not callable(model):
        raise TypeError(f"model must be the PyTorch module or function, not a {type(model).__name__}.")
    return compared(model, converted, inputs)
