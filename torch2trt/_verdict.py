"""`torch2trt.check`: whether a model converts, without the build."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any, Callable

from ._errors import ConversionError
from ._options import checked_arguments
from .torch2trt import torch2trt


@dataclass(frozen=True, repr=False)
class Verdict:
    """True if nothing stands in the way. Its text says what does, and where."""

    converts: bool
    text: str

    def __bool__(self) -> bool:
        return self.converts

    def __repr__(self) -> str:
        return self.text


def with_defaults(module: Any, inputs: Any, options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """All the arguments of `torch2trt()` by name, and the options that it does not know."""
    given = inspect.signature(torch2trt).bind(module, inputs, **options)
    given.apply_defaults()
    arguments = dict(given.arguments)
    return arguments, arguments.pop("kwargs")


def check(module: Callable[..., Any], inputs: Any, **options: Any) -> Verdict:
    """Does all that `torch2trt(module, inputs, **options)` does before it builds. It needs no GPU.

    Mistakes in the arguments themselves are raised.
    """
    known, extra = with_defaults(module, inputs, options)

    from ._pipeline import rehearse_conversion

    try:
        return Verdict(True, rehearse_conversion(module, inputs, checked_arguments(known, extra)))
    except ConversionError as error:
        return Verdict(False, str(error))
