"""The arguments of `torch2trt()`, checked."""

from __future__ import annotations

import contextlib
import warnings
from dataclasses import dataclass, field, replace
from typing import Any, Callable, ContextManager, Iterator, Sequence

import torch

from .. import _trt
from .._base.capacity import memory_explained
from .._base.errors import ConversionError, Location
from .._build.dla import Placement
from .._build.half_sums_probe import adds_in_half
from .._build.int8.batches import Batches
from .._build.int8.cache import holds_ranges
from .._capture import Capture, capture
from .._capture.batch_trials import why_batch_is_fixed
from .._capture.rehearsal import is_varied
from .._ir.options import Options
from .._ir.signature import Input
from .._ir.structure import Structure
from .._lower import Lowering
from .._numerics.sums import products_to_widen
from .._numerics.sums.products import is_product
from .._safety import Safeguards, safeguards_for
from ..dataset import Dataset
from . import arguments
from .verification import has_tf32


@dataclass(frozen=True)
class Request:
    model: Any
    structure: Structure
    samples: list[torch.Tensor]
    ports: list[Input]
    options: Options
    calibration: Batches | None  # with int8_mode
    placement: Placement | None  # with a DLA
    kept: frozenset[str] = frozenset()  # the submodules that stay in float32
    may_be_zero: Sequence[str] = ()  # the dynamic axes that start at 0 in min_shapes, and at 1 in `ports`
    to_widen: Sequence[Location] = ()  # of the products that must add in float32
    safeguards: Safeguards = field(default_factory=Safeguards)  # against NaN, infinities and overflow
    on_lowered: Callable[[Lowering], None] | None = None  # also where some node was refused

    @staticmethod
    def of(model: Any, inputs: Any, options: Options) -> Request:
        if not callable(model):
            raise TypeError(f"module must be a torch.nn.Module or a function, not a {type(model).__name__}.")
        arguments.check_routes(options.resize, options.plugins)
        dataset = inputs if isinstance(inputs, Dataset) else None
        if dataset is not None and not len(dataset):
            raise ValueError("inputs is an empty dataset. Insert at least one call's arguments.")
        structure, samples = arguments.read_samples(inputs if dataset is None else dataset[0])
        names = arguments.input_names(options.input_names, structure, len(samples))
        shapes = {name: getattr(options, name) for name in ("min_shapes", "opt_shapes", "max_shapes")}
        if dataset is not None:
            defaults = dataset.min_shapes, dataset.median_numel_shapes, dataset.max_shapes
            shapes = {name: own or default() for (name, own), default in zip(shapes.items(), defaults)}
        arguments.check_batch_range(structure, samples, options)
        given = arguments.describe_inputs(structure, samples, names, shapes, options.max_batch_size)
        ports, may_be_zero = arguments.starting_at_one(given)
        calibration = _calibration(options, dataset, samples, ports) if options.int8_mode else None
        placement = Placement.of(model, ports, options)
        options = replace(options, int8_route=_int8_route(options, placement))
        kept = arguments.kept_submodules(model, options.keep_float32, options.use_onnx)
        return Request(model, structure, samples, ports, options, calibration, placement, kept, may_be_zero)

    @property
    def model_name(self) -> str:
        return getattr(self.model, "__name__", type(self.model).__name__)

    @property
    def device(self) -> torch.device:
        return self.samples[0].device

    @property
    def calibrates(self) -> bool:
        """With TensorRT's own calibrator."""
        return self.calibration is not None and _trt.has_calibrator() and self.options.int8_route != "qdq"

    @property
    def may_leave_the_calibrator(self) -> bool:
        """For Q/DQ layers. A saved calibration may stand in for the data, and serves only the route that made it."""
        is_free = self.options.int8_route == "auto" and not self.options.has_saved_calibration()
        return self.calibrates and is_free and not _obstacle_to_qdq(self.options, self.placement)

    @property
    def caches_timings(self) -> bool:
        return bool(self.options.build_cache and _trt.times_kernels())

    @property
    def demands_plugins(self) -> bool:
        return bool(self.options.plugins or self.options.resize == "plugin")

    def typing(self) -> ContextManager[Any]:
        """A calibrator, a DLA and half precision for a float32 ONNX model all need the builder to choose types."""
        is_weak = self.calibrates or self.placement or (self.options.use_onnx and self.options.fp16_mode)
        return _trt.weakly_typed(bool(is_weak))

    @contextlib.contextmanager
    def on_its_device(self) -> Iterator[None]:
        device = torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext()
        with device, memory_explained(self.ports):
            yield

    def captured(self) -> Capture:
        return capture(self.model, self.structure, self.samples, self.ports, self.may_be_zero)

    def with_capture(self) -> tuple[Request, Capture]:
        """NVIDIA's torch2trt lets max_batch_size pass for a model that takes one batch alone, so programs give it."""
        try:
            captured = self.captured()
        except ConversionError:
            if (narrowed := self._for_its_only_batch()) is None:
                raise
        else:
            if not captured.problems or (narrowed := self._for_its_only_batch()) is None:
                return self, captured
        return narrowed, narrowed.captured()

    def _for_its_only_batch(self) -> Request | None:
        greatest = self.options.max_batch_size
        reason = greatest and why_batch_is_fixed(self.model, self.structure, self.samples, greatest)
        if not reason:
            return None
        warnings.warn(
            f"max_batch_size={greatest} has no effect: the engine takes only the sample's batch. {reason}", stacklevel=5
        )
        ports = [port.with_batch_of(sample.shape) for port, sample in zip(self.ports, self.samples)]
        return replace(self, ports=ports, calibration=self.calibration and replace(self.calibration, ports=ports))

    def with_safeguards(self, captured: Capture) -> Request:
        return replace(self, safeguards=safeguards_for(captured, self.options, self.kept, self.calibration))

    def with_sums_chosen(self, captured: Capture) -> Request:
        """Without TF32, as on Xavier, a widened product would leave the tensor cores. So there it must be asked for."""
        options, widens = self.options, self.options.widen_sums
        if widens is None:
            is_ours_to_type = not (self.calibration or self.placement or options.use_onnx)
            has_products = any(map(is_product, captured.graph.nodes)) and not captured.problems
            widens = options.fp16_mode and is_ours_to_type and has_products and has_tf32(self.device) and adds_in_half()
        return replace(self, to_widen=products_to_widen(captured, options.fp16_mode, self.kept)) if widens else self

    def changed(self, **options: Any) -> Request:
        return replace(self, options=replace(self.options, **options))

    def without_plugins(self) -> Request:
        return self.changed(plugins=False, resize=self.options.resize.replace("plugin", "auto"))


def _int8_route(options: Options, placement: Placement | None) -> str:
    route = options.int8_route
    if route == "auto":
        was_qdq = holds_ranges(options.int8_calib_cache) and not _obstacle_to_qdq(options, placement)
        return "qdq" if was_qdq else "auto"
    if route == "qdq" and (obstacle := _obstacle_to_qdq(options, placement)):
        raise ValueError(f'int8_route="qdq" cannot be had {obstacle}. Leave it out.')
    if route == "calibrator" and not _trt.has_calibrator():
        raise ValueError(f'{_trt.version()} has no calibrator. Leave out int8_route="calibrator".')
    return route


def _obstacle_to_qdq(options: Options, placement: Placement | None) -> str | None:
    if options.use_onnx:
        return "with use_onnx"
    if placement and _trt.has_calibrator():
        return f"on a DLA with {_trt.version()}"
    return None if _trt.can_quantize_explicitly() else f"with {_trt.version()}"


def _calibration(options: Options, dataset: Dataset | None, samples: list[torch.Tensor], ports: list[Input]) -> Batches:
    given = options.int8_calib_dataset
    if given is None and dataset is None and not is_varied(samples) and not options.has_saved_calibration():
        warnings.warn(
            "int8_mode calibrates on the sample, whose values are all the same, so its ranges will not fit real "
            "inputs. Pass those as int8_calib_dataset.",
            stacklevel=5,
        )
    return Batches(next(data for data in (given, dataset, [samples]) if data is not None), ports, samples[0].device)
