"""Tries what TensorRT leaves unspecified on tiny engines, once for each TensorRT version and GPU."""

from __future__ import annotations

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Iterable, Sequence

import torch

from .. import _trt
from .._base import cache, files
from .._base.autocast import without_autocast
from .._base.errors import Refused, warn_caller
from .._evaluator import Evaluator
from .._ir.environment import Environment
from .._ir.graph import Value
from .._ir.options import Options
from .._ir.ports import Input
from .._ir.sizes import AxisRanges
from .._lower import Lowering
from .._lower.layers import Tensor
from .._lower.net import Net
from .._runtime import Engine, Names, executor_for
from .._runtime.engine import Platform
from .builder import build, configure

_REVISION = 1  # raise it whenever a probe changes, so that saved verdicts lapse


@dataclass(frozen=True)
class Probe:
    add_layers: Callable[..., Sequence[Tensor]]  # takes `net` and the inputs
    trials: Sequence[Sequence[torch.Tensor]]  # an axis is dynamic where these inputs differ
    is_right: Callable[[Sequence[torch.Tensor], Sequence[torch.Tensor]], bool]  # given inputs and outputs


@dataclass(frozen=True)
class Assumption:
    claim: str
    probe: Callable[[], Probe]


_verdicts: dict[tuple[str, str], bool] = {}


def first_doubt(env: Environment, assumptions: Iterable[Assumption]) -> str | None:
    """Why a route that leans on these may not be taken, of which the user is warned too. None if all hold."""
    for assumption in assumptions:
        if not verdict_on(assumption, env.is_for_this_gpu):
            doubt = f"a probe of {tried_on(env)} did not show that {assumption.claim}"
            warn_caller(f"torch2trt takes a slower, exact route, because {doubt}.")
            return doubt
    return None


def tried_on(env: Environment) -> str:
    return _machine(env.is_for_this_gpu)


def _machine(on_gpu: bool) -> str:
    """What the probes run on. An engine for another GPU cannot run here, so the evaluator stands in."""
    return str(Platform.of(None)) if on_gpu else "the reference evaluator"


def verdict_on(assumption: Assumption, on_gpu: bool) -> bool:
    key = _machine(on_gpu), assumption.claim
    if key not in _verdicts:
        _verdicts[key] = _saved_verdict(assumption, key) if on_gpu else holds(assumption, on_gpu=False)
    return _verdicts[key]


def renew(assumption: Assumption) -> bool:
    """Runs the probe on this GPU whatever is known of it. Later conversions go by the new verdict."""
    key = _machine(on_gpu=True), assumption.claim
    _verdicts[key] = _new_verdict(assumption, key)
    return _verdicts[key]


def holds(assumption: Assumption, on_gpu: bool) -> bool:
    with torch.no_grad(), without_autocast():
        probe = assumption.probe()
        run = _runner(probe, on_gpu)
        trials = ([x.cuda() if on_gpu else x for x in trial] for trial in probe.trials)
        return all(probe.is_right(inputs, run(inputs)) for inputs in trials)


def _runner(probe: Probe, on_gpu: bool) -> Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]:
    ports = []
    for number, samples in enumerate(zip(*probe.trials)):
        low, high = (tuple(map(pick, zip(*(x.shape for x in samples)))) for pick in (min, max))
        ports.append(Input(f"x{number}", samples[0].dtype, low, tuple(samples[0].shape), high))
    bounds = {name: (p.min_shape[axis], p.max_shape[axis]) for p in ports for axis, name in p.dynamic_axes.items()}
    uses_half = any(port.dtype == torch.float16 for port in ports)
    with _trt.listening() as messages:
        builder = _trt.library().Builder(_trt.logger())
        net = Net(_trt.create_network(builder), uses_half, messages, AxisRanges(bounds))
        lowering = Lowering(net)
        values = {port.name: Value(port.shape, port.dtype, torch.device("cpu")) for port in ports}
        results = probe.add_layers(net, *(lowering.add_input(name, value) for name, value in values.items()))
        inputs, outputs = [port.name for port in ports], [f"y{number}" for number in range(len(results))]
        for result, name in zip(results, outputs):
            lowering.mark(result, name)
        if not on_gpu:
            evaluator = Evaluator(net.network, (builder, net.arrays))
            return lambda tensors: list(evaluator(dict(zip(inputs, tensors))).values())
        config = configure(builder, ports, Options())
        plan = build(builder, net.network, config, net.pins_precisions, "a probe", messages, borrowed=net.arrays)
    run = executor_for(Engine(plan), Names(inputs, outputs))
    return lambda tensors: run(tensors, None) if len(outputs) > 1 else [run(tensors, None)]


def _path_for(key: tuple[str, str]) -> Path:
    return cache.path_for("probes", (_REVISION, key), ".json")


def _saved_verdict(assumption: Assumption, key: tuple[str, str]) -> bool:
    """The cache only saves time, so one that is damaged or cannot be written is no error."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        if isinstance(verdict := json.loads(_path_for(key).read_text())["holds"], bool):
            return verdict
    try:
        return _new_verdict(assumption, key)
    except (RuntimeError, ValueError, Refused) as error:  # it may be a passing lack of memory, so it is not saved
        warn_caller(f"torch2trt could not run a probe: {error}")
        return False


def _new_verdict(assumption: Assumption, key: tuple[str, str]) -> bool:
    verdict = holds(assumption, on_gpu=True)
    with contextlib.suppress(OSError):
        files.write(_path_for(key), json.dumps({"on": key[0], "claim": key[1], "holds": verdict}).encode())
    return verdict
