"""The keywords of `torch2trt()`, as one record that every stage reads."""

from __future__ import annotations

import difflib
import operator
import os
import reprlib
import sys
import warnings
from dataclasses import dataclass, field, fields, replace
from typing import Any, Mapping, Sequence

import numpy as np
import torch

from .._base.capacity import MOST_ELEMENTS, check_module_depth
from .._base.errors import Location


@dataclass(frozen=True)
class Options:
    """`torch2trt()` says what each means. What has the type `Any` is TensorRT's, or nested like the inputs."""

    input_names: Sequence[str] | None = None
    output_names: Sequence[str] | None = None
    log_level: Any = None
    fp16_mode: bool = False
    max_workspace_size: int | None = None
    strict_type_constraints: bool = False
    keep_network: bool = True
    int8_mode: bool = False
    int8_calib_dataset: Any = None
    int8_calib_algorithm: Any = None
    use_onnx: bool = False
    default_device_type: Any = None
    dla_core: int = 0
    gpu_fallback: bool = True
    device_types: Mapping[Any, Any] | None = None
    min_shapes: Any = None
    max_shapes: Any = None
    opt_shapes: Any = None
    onnx_opset: int | None = None
    max_batch_size: int | None = None
    avg_timing_iterations: int | None = None
    target: str | None = None
    resize: str = "auto"
    plugins: bool | None = None
    build_cache: bool = True
    verify: bool = True
    int8_calib_cache: str | os.PathLike[str] | None = None
    keep_float32: Any = None
    widen_sums: bool | None = None
    int8_route: str = "auto"
    workspace_limit: int | None = None
    optimization_level: int | None = None
    for_profiling: bool = False

    others: Mapping[str, Any] = field(default_factory=dict)  # the module, the inputs and unknown keywords
    unbuilt_resizes: frozenset[Location] = frozenset()  # these must avoid the layer, after a failed build

    def keywords(self) -> dict[str, Any]:
        """As the caller would give them."""
        return {**self.others, **{name: getattr(self, name) for name in KEYWORDS}}

    def has_saved_calibration(self) -> bool:
        return self.int8_calib_cache is not None and os.path.exists(self.int8_calib_cache)


KEYWORDS = [each.name for each in fields(Options) if each.name not in ("others", "unbuilt_resizes")]
# Each flag, and what None stands for. Programs pass None for an option that was not set, where that means off.
_FLAGS = {
    **dict.fromkeys(["fp16_mode", "int8_mode", "use_onnx", "strict_type_constraints", "for_profiling"], False),
    **dict.fromkeys(["plugins", "widen_sums"], None),
    **dict.fromkeys(["keep_network", "gpu_fallback", "build_cache", "verify"], ...),
}
_NUMBERS = {
    "max_workspace_size": (0, sys.maxsize),
    "workspace_limit": (0, sys.maxsize),
    "optimization_level": (0, 5),
    "avg_timing_iterations": (0, 2**31 - 1),
    "max_batch_size": (1, MOST_ELEMENTS),
    "onnx_opset": (1, 2**31 - 1),
    "dla_core": (0, 2**31 - 1),
}
_CHOICES = {"resize": ("auto", "exact-layers", "plugin"), "int8_route": ("auto", "calibrator", "qdq")}
_SEVERITIES = range(5)  # of trt.Logger


def checked_options(module: Any, inputs: Any, keywords: Mapping[str, Any]) -> Options:
    """With flags as bools and numbers as ints. What depends on the inputs is left to `_arguments`."""
    if torch.__version__ < "2.1.0a0":  # pip does not check that on a Jetson
        raise ImportError(f"Converting needs torch 2.1 or later, not {torch.__version__}. On a Jetson, take NVIDIA's.")
    unknown = {name: value for name, value in keywords.items() if name not in KEYWORDS}
    _warn_of_misspellings(unknown)
    known = {name: value for name, value in keywords.items() if name in KEYWORDS}
    given = Options(**known, others={**unknown, "module": module, "inputs": inputs})
    flags = {name: _flag(name, getattr(given, name), unset) for name, unset in _FLAGS.items()}
    numbers = {name: _number(name, getattr(given, name), *bounds) for name, bounds in _NUMBERS.items()}
    options = replace(given, **{**flags, **numbers, "dla_core": numbers["dla_core"] or 0})
    _check_choices(options)
    _check_objects(options)
    _check_combinations(options)
    check_module_depth(module)
    return options


def _warn_of_misspellings(unknown: Mapping[str, Any]) -> None:
    for name in unknown:
        guess = "".join(
            f" Did you mean {match}?" for match in difflib.get_close_matches(name, KEYWORDS, n=1, cutoff=0.5)
        )
        warnings.warn(f"torch2trt() has no argument {name}; only custom converters will see it.{guess}", stacklevel=4)


def _plain(value: Any) -> Any:
    """Python's own number for one of NumPy's or torch's."""
    is_scalar = isinstance(value, (np.generic, np.ndarray, torch.Tensor)) and value.ndim == 0
    return value.item() if is_scalar else value


def _flag(name: str, value: Any, unset: Any) -> Any:
    if value is None and unset is not ...:
        return unset
    if isinstance(plain := _plain(value), int) and plain in (0, 1):
        return bool(plain)
    allowed = "True, False or None" if unset is None else "True or False"
    raise ValueError(f"{name} must be {allowed}, not {reprlib.repr(value)}.")


def _number(name: str, value: Any, least: int, most: int) -> int | None:
    if value is None:
        return None
    number = _plain(value)
    if isinstance(number, float) and number.is_integer() and most == sys.maxsize:  # bytes, written as 1e9
        number = int(number)
    if isinstance(number, bool) or not isinstance(number, int):
        raise TypeError(f"{name} must be a whole number or None, not {reprlib.repr(value)}.")
    if not least <= number <= most:
        raise ValueError(f"{name} must be from {least} to {most:,}, not {reprlib.repr(number)}.")
    return number


def _check_choices(options: Options) -> None:
    for name, choices in _CHOICES.items():
        if not isinstance(value := getattr(options, name), str) or value not in choices:
            *others, last = (f'"{choice}"' for choice in choices)
            raise ValueError(f"{name} must be {', '.join(others)} or {last}, not {reprlib.repr(value)}.")


def _check_objects(options: Options) -> None:
    """TensorRT's enumerations are known by their members, since it may not be installed."""
    kinds = {
        "log_level": ("a severity such as trt.Logger.INFO", _is_severity),
        "int8_calib_algorithm": ("a trt.CalibrationAlgoType", lambda x: "CALIBRATION" in str(getattr(x, "name", ""))),
        "int8_calib_cache": ("the path of a file", lambda x: isinstance(x, (str, os.PathLike)) and os.fspath(x)),
        "device_types": ("a dict from submodules to device types", lambda x: isinstance(x, Mapping)),
        "target": ('a GPU such as "sm_89"', lambda x: isinstance(_plain(x), (str, int, float))),
    }
    for name, (kind, is_of_kind) in kinds.items():
        if getattr(options, name) is not None and not is_of_kind(getattr(options, name)):
            raise TypeError(f"{name} must be {kind}, not {reprlib.repr(getattr(options, name))}.")


def _is_severity(value: Any) -> bool:
    try:
        return not isinstance(value, bool) and operator.index(getattr(value, "value", value)) in _SEVERITIES
    except TypeError:
        return False


def _check_combinations(options: Options) -> None:
    given = [name for name in ("int8_calib_dataset", "int8_calib_cache") if getattr(options, name) is not None]
    given += ["int8_route"] * (options.int8_route != "auto")
    if given and not options.int8_mode:
        raise ValueError(f"{given[0]} has no effect without int8_mode=True. Pass that too, or leave {given[0]} out.")
    if options.widen_sums and (options.int8_mode or options.use_onnx):
        other = "int8_mode" if options.int8_mode else "use_onnx"
        raise ValueError(f"widen_sums=True cannot be had with {other}. Leave one of them out.")
