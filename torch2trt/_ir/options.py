"""The keywords of `torch2trt()`, as one record that every stage reads."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, fields
from typing import Any, Mapping, Sequence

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
    int8_tolerance: float | None = None
    workspace_limit: int | None = None
    optimization_level: int | None = None
    for_profiling: bool = False
    shape_profiles: Any = None
    refittable: bool = False

    others: Mapping[str, Any] = field(default_factory=dict)  # the module, the inputs and unknown keywords
    unbuilt_resizes: frozenset[Location] = frozenset()  # these must avoid the layer, after a failed build
    has_first_layers: bool = False  # those of version 1.0.0, to know its calibrations. Never built
    islands: frozenset[int] = frozenset()  # the origins that go to inner engines
    may_have_islands: bool = True  # until one has failed to build
    edges_between_fences: int | None = None  # the most, where half precision would be lost without fences
    rounds_in_floats: bool = False  # fake quantisation gets no Q/DQ layers, after those have failed

    @property
    def must_match_a_network(self) -> bool:
        """That of other weights or of version 1.0.0. So no layer may be spared for what a constant holds."""
        return self.refittable or self.has_first_layers

    def keywords(self) -> dict[str, Any]:
        """As the caller would give them."""
        return {**self.others, **{name: getattr(self, name) for name in KEYWORDS}}

    def has_saved_calibration(self) -> bool:
        return self.int8_calib_cache is not None and os.path.exists(self.int8_calib_cache)


_NAMES = [each.name for each in fields(Options)]
KEYWORDS = _NAMES[: _NAMES.index("others")]
