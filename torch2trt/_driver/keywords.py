"""From the keywords that the caller typed to `Options`. An argument means what its writer meant, or is refused."""

from __future__ import annotations

import operator
import os
import reprlib
import sys
from dataclasses import replace
from typing import Any, Mapping

import numpy as np
import torch

from .._base.capacity import MOST_ELEMENTS, check_module_depth
from .._base.errors import did_you_mean, warn_caller
from .._ir.options import KEYWORDS, Options

# Each flag, and what None stands for. Programs pass None for an option that was not set, where that means off.
_FLAGS = {
    **dict.fromkeys(["fp16_mode", "int8_mode", "use_onnx", "strict_type_constraints", "for_profiling"], False),
    **dict.fromkeys(["plugins", "widen_sums"], None),
    "refittable": False,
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
_NOT_REFITTABLE = {
    "int8_mode": "other weights need other ranges",
    "use_onnx": "a refit needs the network that the converters make",
    "shape_profiles": "TensorRT 8.5 refits only an engine with one profile",
}
_SEVERITIES = range(5)  # of trt.Logger


def checked_options(module: Any, inputs: Any, keywords: Mapping[str, Any]) -> Options:
    """With flags as bools and numbers as ints. What depends on the inputs is checked later."""
    unknown = {name: value for name, value in keywords.items() if name not in KEYWORDS}
    for name in unknown:
        guess = did_you_mean(name, KEYWORDS, cutoff=0.5)
        warn_caller(f"torch2trt() has no argument {name}; only custom converters will see it.{guess}")
    known = {name: value for name, value in keywords.items() if name in KEYWORDS}
    given = Options(**known, others={**unknown, "module": module, "inputs": inputs})
    flags = {name: _flag(name, getattr(given, name), unset) for name, unset in _FLAGS.items()}
    numbers = {name: _number(name, getattr(given, name), *bounds) for name, bounds in _NUMBERS.items()}
    options = replace(given, **{**flags, **numbers, "dla_core": numbers["dla_core"] or 0})
    options = replace(options, int8_tolerance=_share("int8_tolerance", given.int8_tolerance))
    _check_choices(options)
    _check_objects(options)
    _check_combinations(options)
    check_module_depth(module)
    return options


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


def _share(name: str, value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(number := _plain(value), bool) or not isinstance(number, (int, float)):
        raise TypeError(f"{name} must be a number or None, not {reprlib.repr(value)}.")
    if not 0 <= number <= 1:
        raise ValueError(f"{name} must be a share from 0 to 1, such as 0.01 for 1%, not {reprlib.repr(number)}.")
    return float(number)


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
    of_int8 = "int8_calib_dataset", "int8_calib_cache", "int8_tolerance"
    given = [name for name in of_int8 if getattr(options, name) is not None]
    given += ["int8_route"] * (options.int8_route != "auto")
    if given and not options.int8_mode:
        raise ValueError(f"{given[0]} has no effect without int8_mode=True. Pass that too, or leave {given[0]} out.")
    if options.widen_sums and (options.int8_mode or options.use_onnx):
        other = "int8_mode" if options.int8_mode else "use_onnx"
        raise ValueError(f"widen_sums=True cannot be had with {other}. Leave one of them out.")
    for name, reason in _NOT_REFITTABLE.items() if options.refittable else ():
        if getattr(options, name):
            raise ValueError(f"refittable=True cannot be had with {name}: {reason}. Leave one of them out.")
