"""`torch2trt.check`: whether a model converts, without the build."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable

from .._base.errors import ConversionError
from .entrance import options_for


@dataclass(frozen=True, repr=False)
class Verdict:
    """True if nothing stands in the way. Its text says what does, and where.

    Attributes:
        converts: Whether nothing stands in the way.
        text: Each obstacle with its line, or else how far the model was checked.
    """

    converts: bool
    text: str

    def __bool__(self) -> bool:
        return self.converts

    def __repr__(self) -> str:
        return self.text


def check(module: Callable[..., Any], inputs: Any, **options: Any) -> Verdict:
    """Does all that `torch2trt(module, inputs, **options)` does before it builds. It needs no GPU.

    Mistakes in the arguments themselves are raised. If a DLA is asked for, the text lists the operations that it would
    take, also on a machine that has none.

    Returns:
        A `Verdict`, which is true if the model converts, and prints the reasons if not.

    Example:
        >>> verdict = torch2trt.check(lambda x: x.lgamma(), [torch.rand(3)])
        >>> bool(verdict)
        False
    """
    try:
        return Verdict(True, rehearsed(module, inputs, options))
    except ConversionError as error:
        return Verdict(False, str(error))


def rehearsed(module: Callable[..., Any], inputs: Any, options: dict[str, Any]) -> str:
    checked = options_for(module, inputs, options)

    from .._driver.pipeline import rehearse_conversion

    return rehearse_conversion(module, inputs, checked)
