"""`torch2trt.diagnose`: finds the first operation whose layers do not give what eager gives."""

from __future__ import annotations

from typing import Any, Callable

from ..entrance import options_for
from .diagnosis import Diagnosis


def diagnose(model: Callable[..., Any], inputs: Any, **options: Any) -> Diagnosis:
    """Converts as `torch2trt(model, inputs, **options)` does, and names the first operation that goes wrong.

    It builds the model's own engine, and a second one that returns every intermediate value. Eager then computes each
    operation from that engine's inputs to it, so that no error carries over. Where returning those values hides the
    fault, it bisects over engines that end early.

    Engines run on a GPU, and the reference evaluator elsewhere. The evaluator shows the faults of converters and of
    half precision. Only a GPU shows those of TensorRT's builder.

    Args:
        model: The module or function.
        inputs: Sample arguments, as for `torch2trt()`.
        **options: Those of `torch2trt()`, except `use_onnx`. It looks at the engine that they give, which a
            conversion might go on to replace. With `int8_mode`, pass the calibration data, and not only its cache.

    Returns:
        A `Diagnosis`, which is true if nothing was found.

    Raises:
        ConversionError: The model cannot be converted, for another cause than a converter's wrong shape or a fault
            in a converter of yours.
        ValueError: `use_onnx` was given. Its layers do not lead back to the model's lines.

    Example:
        model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU()).cuda().eval()
        print(torch2trt.diagnose(model, [torch.randn(1, 3, 16, 16).cuda()], fp16_mode=True))
    """
    checked = options_for(model, inputs, options)
    if checked.use_onnx:
        raise ValueError("An ONNX model's layers cannot be traced to the model's lines. Diagnose without use_onnx.")

    from ..._driver.opening import opened
    from ..._driver.precautions import with_precautions
    from .engines import Engines
    from .search import search

    with opened(model, inputs, checked) as request:
        return search(Engines(with_precautions(request)))
