"""Chooses between TensorRT's calibrator and Q/DQ layers."""

from __future__ import annotations

from ... import _trt
from ..._ir.options import Options
from .cache import holds_a_table


def checked_route(options: Options, is_on_a_dla: bool) -> str:
    """What stays "auto" takes Q/DQ layers."""
    if not options.int8_mode:
        return options.int8_route
    route, has_calibrator = options.int8_route, _trt.has_calibrator()
    obstacle = "with use_onnx" if options.use_onnx else None
    obstacle = obstacle or (f"on a DLA with {_trt.version()}" if is_on_a_dla and has_calibrator else None)
    if route == "qdq" and obstacle:
        raise ValueError(f'int8_route="qdq" cannot be had {obstacle}. Leave it out.')
    if route == "calibrator" and not has_calibrator:
        raise ValueError(f'{_trt.version()} has no calibrator. Leave out int8_route="calibrator".')
    is_needed = route == "auto" and has_calibrator and (obstacle or holds_a_table(options.int8_calib_cache))
    if options.int8_tolerance is not None and (is_needed or route == "calibrator"):
        raise ValueError("int8_tolerance is for Q/DQ layers, and this takes TensorRT's calibrator. Leave it out.")
    return "calibrator" if is_needed else route


def may_change_to_the_calibrator(options: Options) -> bool:
    """Saved ranges may stand in for the data, and the calibrator cannot read them."""
    has_data = options.int8_calib_dataset is not None or options.int8_calib_cache is None
    return options.int8_route == "auto" and has_data and _trt.has_calibrator()
