"""Chooses between TensorRT's calibrator and Q/DQ layers."""

from __future__ import annotations

from ... import _trt
from ..._ir.options import Options
from .cache import holds_ranges


def checked_route(options: Options, is_on_a_dla: bool) -> str:
    """A saved calibration leads to the route that made it."""
    route = options.int8_route
    if route == "auto":
        was_qdq = holds_ranges(options.int8_calib_cache) and not _obstacle_to_qdq(options, is_on_a_dla)
        return "qdq" if was_qdq else "auto"
    if route == "qdq" and (obstacle := _obstacle_to_qdq(options, is_on_a_dla)):
        raise ValueError(f'int8_route="qdq" cannot be had {obstacle}. Leave it out.')
    if route == "calibrator" and not _trt.has_calibrator():
        raise ValueError(f'{_trt.version()} has no calibrator. Leave out int8_route="calibrator".')
    return route


def may_change_to_qdq(options: Options, is_on_a_dla: bool) -> bool:
    """A saved calibration may stand in for the data, and serves only the route that made it."""
    is_free = options.int8_route == "auto" and not options.has_saved_calibration()
    return is_free and not _obstacle_to_qdq(options, is_on_a_dla)


def _obstacle_to_qdq(options: Options, is_on_a_dla: bool) -> str | None:
    if options.use_onnx:
        return "with use_onnx"
    if is_on_a_dla and _trt.has_calibrator():
        return f"on a DLA with {_trt.version()}"
    return None if _trt.can_quantize_explicitly() else f"with {_trt.version()}"
