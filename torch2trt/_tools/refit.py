"""`torch2trt.refit`: new weights for an engine, without a build."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, Mapping, Sequence

from ..trt_module import TRTModule, engine_of, replace_engine
from .entrance import options_for

if TYPE_CHECKING:
    from torch.export import ExportedProgram


def refit(
    module: Callable[..., Any] | ExportedProgram,
    converted: TRTModule,
    inputs: Sequence[Any] | Mapping[str, Any],
    *,
    verify: bool = True,
) -> None:
    """Gives `converted` the weights of `module`, without a build, and compares it with eager again.

    If this raises, `converted` is as it was. Otherwise it has new input limits, and the state that `module` holds.
    Copies of it keep the old weights.

    Args:
        module: A model with the architecture of the one that was converted, in eval mode and on the engine's GPU.
        converted: What `torch2trt(..., refittable=True)` returned, or its checkpoint once loaded.
        inputs: Samples like those of the conversion, on which the limits are measured and the results compared.
        verify: False skips the comparison.

    Raises:
        ValueError: `converted` is not refittable, or does not take these inputs.
        ConversionError: `module` has another architecture, its weights need other layers, or the refitted engine
            differs from eager.

    Example:
        >>> x = torch.rand(1, 4).cuda()
        >>> converted = torch2trt.torch2trt(nn.Linear(4, 2).cuda().eval(), [x], refittable=True)
        >>> torch2trt.refit(nn.Linear(4, 2).cuda().eval(), converted, [x])
    """
    if not isinstance(converted, TRTModule):
        raise TypeError(f"refit() takes the model and then its TRTModule, not a {type(converted).__name__}.")
    if not (engine := engine_of(converted)).recipe:
        raise ValueError("This engine is not refittable. Convert the model again, with refittable=True.")

    from .._driver.refit import as_converted, refitted

    inputs, keywords = as_converted(engine, inputs)
    options = options_for(module, inputs, {**keywords, "verify": verify})
    replace_engine(converted, refitted(engine, module, inputs, options))
