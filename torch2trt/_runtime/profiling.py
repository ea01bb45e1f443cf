"""`TRTModule.profile`: the GPU's time in each of an engine's layers."""

from __future__ import annotations

import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Mapping, Sequence

from .. import _trt
from .._trt import layer_names
from .executor import Executor

_WARM_UP_RUNS, _RUNS = 10, 25
_WIDEST_ALIGNED = 48
_NOTES = {
    "...": "... A fused layer that also holds others, which TensorRT does not name. They may be of any submodule.",
    "?": "?   A layer whose name does not tell its submodule. That name is shown. for_profiling=True may tell more.",
}


@dataclass(frozen=True)
class LayerTime:
    """The time of one TensorRT layer, and the parts of the model that it computes.

    Attributes:
        name: TensorRT's name for the layer.
        milliseconds: The median over the timed runs.
        submodules: Names from `model.named_modules()`, where `""` is the model's own `forward`. Empty if unknown.
        operations: The operations in the layer.
        is_complete: False if the layer holds more than these, or if its name does not tell.
    """

    name: str
    milliseconds: float
    submodules: tuple[str, ...]
    operations: tuple[str, ...]
    is_complete: bool


@dataclass(frozen=True, repr=False)
class Profile:
    """What `TRTModule.profile` measured. It prints as a table, with the slowest layer first.

    Attributes:
        layers: A `LayerTime` for each layer, in the order in which they run.
    """

    layers: tuple[LayerTime, ...]

    @property
    def milliseconds(self) -> float:
        """The layers' sum. Timing them adds overhead and leaves CUDA graphs out, so it is not a call's latency."""
        return sum(layer.milliseconds for layer in self.layers)

    def to_dict(self) -> dict[str, Any]:
        """The same facts as plain containers, for JSON."""
        layers = [
            {**vars(layer), "submodules": list(layer.submodules), "operations": list(layer.operations)}
            for layer in self.layers
        ]
        return {"milliseconds": self.milliseconds, "layers": layers}

    def __repr__(self) -> str:
        total, layers = self.milliseconds, sorted(self.layers, key=lambda layer: -layer.milliseconds)
        places = [_place(layer) for layer in layers]
        rows = [("ms", "share", "submodule", "operations")]
        for layer, place in zip(layers, places):
            share = layer.milliseconds / total if total else 0
            rows.append((f"{layer.milliseconds:.4f}", f"{share:.1%}", place, ", ".join(layer.operations) or layer.name))
        width = max(len(row[2]) for row in rows if len(row[2]) <= _WIDEST_ALIGNED)
        lines = [f"{time:>9}  {share:>6}  {place:<{width}}  {what}" for time, share, place, what in rows]
        count = "1 layer" if len(layers) == 1 else f"{len(layers)} layers"
        notes = [note for mark, note in _NOTES.items() if any(place.endswith(mark) for place in places)]
        return "\n".join([*lines, f"{total:9.4f}  in {count}, each the median of {_RUNS} runs", *notes])


def measure(executor: Executor, arguments: Sequence[Any], check_int64: bool) -> Profile:
    """TensorRT 8 cannot take a profiler off a context, so `executor` must serve nothing else."""
    shapes = [x.shape for x in executor.signature.flatten(arguments)]
    executor.signature.check_shapes(shapes)
    if not executor.signature.needs_engine(shapes):
        raise ValueError("An empty call runs no layers. Profile one with at least one row.")
    executor = executor.serving(arguments)
    runs: list[dict[str, float]] = []

    class Profiler(_trt.library().IProfiler):  # type: ignore[misc]
        def report_layer_time(self, name: str, milliseconds: float) -> None:
            runs[-1][name] += milliseconds  # a loop reports a layer again and again

    context, profiler = executor.share_context(), Profiler()
    context.profiler = profiler
    for _ in range(_WARM_UP_RUNS + _RUNS):
        runs.append(defaultdict(float))
        executor(arguments, False, check_int64)  # with a profiler, this waits for the GPU
    return _summary(runs[_WARM_UP_RUNS:], layer_names.read_metadata(executor.engine, context))


def _summary(runs: Sequence[Mapping[str, float]], metadata: Mapping[str, str]) -> Profile:
    layers = []
    for name in dict.fromkeys(name for run in runs for name in run):
        origin = layer_names.origin_of(metadata.get(name, ""))
        origin = origin if origin.submodules else layer_names.origin_of(name)
        layers.append(LayerTime(name, statistics.median(run.get(name, 0.0) for run in runs), *origin))
    return Profile(tuple(layers))


def _place(layer: LayerTime) -> str:
    names = [name or "(model)" for name in layer.submodules]
    return ", ".join(names if layer.is_complete else [*names, "..."]) if names else "?"
