"""Build: from a network to a serialised engine."""

from __future__ import annotations

import contextlib
import locale
from typing import Any, Iterator, Sequence

import torch

from .. import _trt
from .._base import interrupts
from .._base.errors import BuildError
from .._ir.dtypes import engine_shape
from .._ir.options import Options
from .._ir.ports import Input, profile_count
from .._trt import layer_names, weak_typing
from . import timing_cache
from .progress import Progress


def configure(builder: Any, inputs: Sequence[Input], options: Options, target: str | None = None) -> Any:
    config = builder.create_builder_config()
    _trt.leave_out_vendor_libraries(config)
    config.clear_flag(_trt.library().BuilderFlag.TF32)  # until the layers are known
    if target:
        _trt.set_target(config, target)
    limits = options.workspace_limit, options.max_workspace_size if _trt.takes_max_workspace_size() else None
    if given := [limit for limit in limits if limit is not None]:
        config.set_memory_pool_limit(_trt.library().MemoryPoolType.WORKSPACE, min(given))
    if options.optimization_level is not None:
        _trt.set_optimization_level(config, options.optimization_level)
    if options.for_profiling:
        config.profiling_verbosity = _trt.library().ProfilingVerbosity.DETAILED
    if options.refittable and not target:  # quirks.REFITS_ONLY_ON_A_GPU
        config.set_flag(_trt.library().BuilderFlag.REFIT)
    if options.avg_timing_iterations is not None:
        config.avg_timing_iterations = options.avg_timing_iterations
    if any(port.dynamic_axes for port in inputs):
        _trt.compile_dynamic_shapes_symbolically(config)
        dynamic = [port for port in inputs if port.dynamic_axes]
        for number in range(profile_count(dynamic)):
            profile = builder.create_optimization_profile()
            for port in (port.in_profile(number) for port in dynamic):
                shapes = port.min_shape, port.opt_shape, port.max_shape
                profile.set_shape(port.name, *(engine_shape(shape, port.dtype) for shape in shapes))
            config.add_optimization_profile(profile)
    return config


def build(
    builder: Any,
    network: Any,
    config: Any,
    is_pinned: bool,
    model_name: str,
    messages: list[str],
    caches_timings: bool = False,
    borrowed: object = None,
) -> Any:
    """`borrowed` is what the network points into. After a Ctrl-C, the builder may need it longer than the caller."""
    layer_names.keep_in_metadata(network)
    weak_typing.allow_int8(config, network)
    job, progress = interrupts.Job(), Progress(model_name)
    device = torch.cuda.current_device() if _trt.has_gpu() else None

    def work() -> Any:
        if device is not None:
            torch.cuda.set_device(device)
            torch.cuda.current_stream().synchronize()  # a new thread has no CUDA context before such a call
        with _locale_kept(), progress.monitoring(config, lambda: job.is_abandoned), contextlib.ExitStack() as stack:
            if is_pinned:
                stack.enter_context(weak_typing.allowing_half(config, network, model_name))
            # A custom converter may have set a cache of its own.
            if caches_timings and config.get_timing_cache() is None:
                stack.enter_context(timing_cache.attached(config))
            return builder.build_serialized_network(network, config)

    with _locale_kept(), progress.shown():
        interrupts.wait_for_abandoned_builds()
        plan = job.run(work, borrowed)
    if plan is None:
        raise BuildError(f"{_trt.version()} could not build {model_name}:{_trt.quoted(messages)}")
    return plan


@contextlib.contextmanager
def _locale_kept() -> Iterator[None]:
    """Compiling kernels can reset the locale to "C", and open() would then take text for ASCII."""
    before = locale.setlocale(locale.LC_ALL)
    try:
        yield
    finally:
        locale.setlocale(locale.LC_ALL, before)
