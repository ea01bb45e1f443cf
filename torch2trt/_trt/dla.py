"""Tells which layers a builder will put on a Jetson's deep learning accelerator."""

from __future__ import annotations

from typing import Any

from .. import _trt


def is_dla(device_type: Any) -> bool:
    return getattr(device_type, "name", None) == "DLA"


def layers_on_it(config: Any, network: Any) -> list[Any]:
    """Those that are placed on a DLA, and that it can run."""
    return [
        layer
        for layer in _trt.layers_of(network)
        if is_dla(config.get_device_type(layer) if config.is_device_type_set(layer) else config.default_device_type)
        and config.can_run_on_DLA(layer)
    ]
