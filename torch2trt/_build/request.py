"""What an engine is to be built from."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Callable, Collection, ContextManager

import torch

from .. import _trt
from .._base.errors import Location
from .._capture import Capture
from .._ir.options import Options
from .._ir.ports import Input
from .._ir.quantization import Ranges
from .._ir.safeguards import Safeguards
from .._ir.structure import Structure
from .._lower import Lowering
from .dla import Placement
from .int8.batches import Batches


@dataclass(frozen=True)
class Request:
    """A captured model, with all that the driver has decided for it. A fallback is a changed copy."""

    model: Any
    structure: Structure
    samples: list[torch.Tensor]
    ports: list[Input]
    captured: Capture
    options: Options
    target: str | None  # the GPU to build for, unless it is this machine's
    calibration: Batches | None  # with int8_mode
    placement: Placement | None  # with a DLA
    kept: frozenset[str]  # the submodules that stay in float32
    to_widen: Collection[Location] = ()  # of the products that must add in float32. Reading it may take seconds
    safeguards: Safeguards = field(default_factory=Safeguards)  # against NaN, infinities and overflow
    on_lowered: Callable[[Lowering], None] | None = None  # also where some node was refused
    ranges: Ranges | None = None  # for Q/DQ layers, once they have been measured

    @property
    def model_name(self) -> str:
        if isinstance(self.model, torch.jit.ScriptModule):
            return str(self.model.original_name)
        return getattr(self.model, "__name__", type(self.model).__name__)

    @property
    def device(self) -> torch.device:
        return self.samples[0].device

    @property
    def calibrates(self) -> bool:
        """With TensorRT's own calibrator."""
        return self.calibration is not None and self.options.int8_route == "calibrator"

    @property
    def may_have_float32_parts(self) -> bool:
        """By inner engines or fences. A calibrator's table is for one network's tensors, and a DLA runs neither."""
        return not self.calibrates and (self.placement is None or self.placement.falls_back)

    @property
    def lowers_precision(self) -> bool:
        return self.options.fp16_mode or self.calibration is not None

    @property
    def caches_timings(self) -> bool:
        return bool(self.options.build_cache and _trt.times_kernels())

    def typing(self) -> ContextManager[Any]:
        """A calibrator, a DLA and half precision for a float32 ONNX model all need the builder to choose types."""
        is_weak = self.calibrates or self.placement or (self.options.use_onnx and self.options.fp16_mode)
        return _trt.weakly_typed(bool(is_weak))

    def changed(self, **options: Any) -> Request:
        return replace(self, options=replace(self.options, **options))

    def for_part(self, part: Capture) -> Request:
        """A calibration file is for one set of tensors, and must not be overwritten."""
        names = [f"marked_{number}" for number in range(len(part.graph.outputs))]
        return replace(self, captured=part, on_lowered=None).changed(output_names=names, int8_calib_cache=None)
