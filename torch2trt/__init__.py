"""Converts PyTorch modules to TensorRT. The result is eager PyTorch's, or the call fails and says why and where."""

import importlib as _importlib
import math as math
import typing as _typing
from pathlib import Path as _Path

from torch import nn as nn

from ._base.errors import BuildError as BuildError
from ._base.errors import ConversionError as ConversionError
from ._base.errors import UnsupportedOpError as UnsupportedOpError
from ._compat.star_names import *  # noqa: F403
from ._ir.aten_converter import aten_converter as aten_converter
from ._tools.check import check as check
from ._tools.diagnose import diagnose as diagnose
from ._tools.dynamo.report import compile_report as compile_report
from ._tools.reference import reference as reference
from ._tools.refit import refit as refit
from ._tools.verify import verify as verify
from .torch2trt import __getattr__ as _needing_tensorrt
from .torch2trt import torch2trt as torch2trt

# In a checkout, converters/ and plugins/ lie beside this package and not inside it.
if not (_Path(__file__).parent / "converters").is_dir():
    __path__.append(str(_Path(__file__).parent.parent))  # noqa: F405

__version__ = "1.1.0"
if not _typing.TYPE_CHECKING:  # a type checker cannot read a computed list, and follows the imports instead
    __all__ = ["BuildError", "ConversionError", "UnsupportedOpError", "aten_converter"]
    __all__ += ["check", "compile_report", "diagnose", "reference", "refit", "verify"]
    __all__ += [*_importlib.import_module(".torch2trt", __name__).__all__, "math", "nn"]


def __getattr__(name: str) -> _typing.Any:
    if name in ("converters", "dataset_calibrator", "module_test", "utils"):
        return _importlib.import_module(f".{name}", __name__)
    return _needing_tensorrt(name)
