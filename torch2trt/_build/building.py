"""From a network to an engine, which comes from the cache or from the builder."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from .. import _trt
from .._base.capacity import release_spare_memory
from .._base.errors import BuildError
from .._runtime.engine import Engine, Platform
from .._trt import weak_typing
from . import engine_cache, timing_cache
from .builder import build
from .definition import Definition
from .request import Request


class Build(NamedTuple):
    request: Request  # after any fallback, which a further build must not undo
    engine: Engine


def built(made: Definition, messages: list[str]) -> Build:
    return Build(made.request, engine_for(made, _plan(made.request, made, messages)))


def engine_for(made: Definition, plan: Any) -> Engine:
    """It is loaded on the samples' GPU, but one for a target only if it is ever called."""
    request, target = made.request, made.request.target
    platform = Platform(_trt.version(), target) if target else Platform.of(request.device)
    engine = Engine(plan, made.signature, platform, target, tuple(made.routes), made.network, made.borrowed)
    engine.initial_state = {slot.name: slot.sample(torch.device("cpu")) for slot in request.captured.state}
    return engine if target else engine.load(request.device)


def can_be_built(made: Definition, messages: list[str]) -> bool:
    try:
        _plan(made.request, made, messages)
    except BuildError:
        return False
    return True


def _plan(request: Request, made: Definition, messages: list[str]) -> Any:
    """The serialised engine."""

    def make_plan() -> Any:
        if made.pins_half and not request.options.edges_between_fences:
            weak_typing.refuse_loops_with_a_selector(made.network, request.model_name)
        parts = made.builder, made.network, made.config, made.pins_half
        release_spare_memory()  # the activations and folded weights of the earlier stages
        with made.around_the_build():
            plan = build(*parts, request.model_name, messages, request.caches_timings, made.borrowed)
        release_spare_memory()  # the builder's own, before the engine is loaded
        return plan

    if made.digest is None:
        return make_plan()
    setting = timing_cache.setting(made.config), request.options.for_profiling
    key = engine_cache.fingerprint(made.digest, request.ports, made.network, setting)
    return engine_cache.saved_or_built(key, make_plan)
