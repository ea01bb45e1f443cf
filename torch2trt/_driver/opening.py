"""From the caller's arguments to a captured model. `torch2trt`, `check` and `diagnose` all begin here."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from functools import partial
from typing import Any, Iterator, Sequence

import torch

from .. import _trt
from .._base.capacity import memory_explained
from .._base.errors import ConversionError, warn_caller
from .._build.dla import Placement
from .._build.int8.batches import Batches
from .._build.int8.cache import predates_following
from .._build.int8.route import checked_route
from .._build.int8.steps import Steps
from .._build.interface import Unsorted, off_their_keys, placed, tensor_names
from .._build.request import Request
from .._capture import Capture, capture
from .._capture.checks.batches import why_batch_is_fixed
from .._capture.inputs import is_varied
from .._capture.saved_programs.exported import as_module
from .._capture.tracing.float_sizes import reordering
from .._ir.options import Options
from .._ir.ports import Input
from .._ir.structure import Structure
from .._lower.unconvertible import check
from .._rewrite import simplified
from . import arguments, shapes


@contextlib.contextmanager
def opened(model: Any, inputs: Any, options: Options, builds: bool = True) -> Iterator[Request]:
    """Every argument is checked before the model runs. Inside, the samples' GPU is the current one."""
    model = as_module(model)
    if not callable(model):
        raise TypeError(f"module must be a torch.nn.Module or a function, not a {type(model).__name__}.")
    arguments.check_routes(options)
    dataset = inputs if hasattr(inputs, "median_numel_shapes") else None  # a torch2trt.Dataset
    if dataset is not None and not len(dataset):
        raise ValueError("inputs is an empty dataset. Insert at least one call's arguments.")
    structure, samples = arguments.read_samples(inputs if dataset is None else dataset[0])
    names = arguments.input_names(_placed(options, "input_names", structure), structure, len(samples))
    ports, may_be_zero = shapes.starting_at_one(shapes.describe_inputs(structure, samples, names, options, dataset))
    calibration = _calibration(options, dataset, samples, ports) if options.int8_mode else None
    placement = Placement.of(model, ports, options)
    options = replace(options, int8_route=checked_route(options, bool(placement)))
    kept = arguments.kept_submodules(model, options.keep_float32, options.use_onnx)
    target = _trt.resolve_target(options.target) if builds else None
    if builds:
        arguments.check_devices(model, ports, samples, target)

    device = torch.cuda.device(samples[0].device) if samples[0].is_cuda else contextlib.nullcontext()
    with device, memory_explained(ports), _trt.listening(options.log_level):
        ports, captured = _captured(model, structure, samples, ports, may_be_zero, options)
        options = replace(options, output_names=_placed(options, "output_names", captured.output_structure))
        calibration = calibration and replace(calibration, ports=ports)
        if captured.state:
            samples, ports = captured.runs[0].inputs, [*ports, *(slot.port for slot in captured.state)]
            arguments.check_input_count(len(ports))
            tensor_names([port.name for port in ports], len(ports), "input")
            calibration = calibration and Steps(calibration.dataset, ports, calibration.device, captured)
        yield Request(model, structure, samples, ports, captured, options, target, calibration, placement, kept)


def _placed(options: Options, argument: str, structure: Structure | None) -> Any:
    """Version 1.0.0 gave all names in turn, and its calibrations know the tensors by those."""
    given, keys = getattr(options, argument), structure.keys() if structure else {}
    names, cache = placed(given, keys), options.int8_calib_cache
    if names is given or names == list(given) or isinstance(given, Unsorted) or not predates_following(cache):
        return names
    warn_caller(
        f"{cache} is from a version that named tensors by their order alone, so {argument} still gives "
        f"{', '.join(off_their_keys(given, keys))}. Delete it to calibrate again, with each name on its own key."
    )
    return given


def _calibration(options: Options, dataset: Any, samples: list[torch.Tensor], ports: list[Input]) -> Batches:
    given = options.int8_calib_dataset
    if given is None and dataset is None and not is_varied(samples) and not options.has_saved_calibration():
        warn_caller(
            "int8_mode calibrates on the sample, whose values are all the same, so its ranges will not fit real "
            "inputs. Pass those as int8_calib_dataset."
        )
    return Batches(next(data for data in (given, dataset, [samples]) if data is not None), ports, samples[0].device)


def _captured(
    model: Any,
    structure: Structure,
    samples: list[torch.Tensor],
    ports: list[Input],
    may_be_zero: Sequence[str],
    options: Options,
) -> tuple[list[Input], Capture]:
    """NVIDIA's torch2trt lets max_batch_size pass for a model that takes one batch alone, so programs give it."""
    max_batch_size = options.max_batch_size

    def capture_for(ports: list[Input]) -> Capture:
        if predates_following(options.int8_calib_cache):  # the file fits only the graph that its version made
            unfollowed = partial(capture, model, structure, samples, ports, may_be_zero, follows_python=False)
            if not (as_then := unfollowed()).problems and not check(simplified(as_then).graph):
                first = reordering(unfollowed) if as_then.symbols.ranges.bounds else as_then
                return replace(as_then, reordered=None if first.problems else first.graph)
        return capture(model, structure, samples, ports, may_be_zero)

    def why_fixed() -> str | None:
        return why_batch_is_fixed(model, structure, samples, max_batch_size) if max_batch_size else None

    try:
        captured = capture_for(ports)
    except ConversionError:
        if not (reason := why_fixed()):
            raise
    else:
        if not captured.problems or not (reason := why_fixed()):
            return ports, captured
    warn_caller(f"max_batch_size={max_batch_size} has no effect: the engine takes only the sample's batch. {reason}")
    ports = [port.with_batch_of(sample.shape) for port, sample in zip(ports, samples)]
    return ports, capture_for(ports)
