"""Keeps NaN, infinities, overflow and underflow from becoming plausible numbers."""

from __future__ import annotations

from dataclasses import replace
from typing import Collection, Sequence

import torch

from .._base.errors import ConversionError, warn_caller
from .._capture import Capture
from .._capture.inputs import is_varied
from .._ir.dtypes import DTYPES, as_real
from .._ir.graph import Graph
from .._ir.limits import Limit
from .._ir.options import Options
from .._ir.safeguards import Safeguards
from .._numerics import is_product
from .._rewrite import as_computed
from . import roles
from .drift import drifting, long_memories
from .float64 import with_float64_limits
from .search import Search

_BEYOND_CALIBRATION = 2
_ADVICE = (
    "Convert without use_onnx, which gives eager's result or an error there. Otherwise keep the values finite, as with "
    "clamp or nan_to_num, or leave out fp16_mode if half precision cannot hold them."
)


def safeguards_for(
    captured: Capture, options: Options, kept: Collection[str], calibrated_peaks: Sequence[float]
) -> Safeguards:
    """`kept` are the submodules that `fp16_mode` leaves alone. INT8 has a peak for each input, if they are known."""
    if captured.problems or any(node.is_random for node in captured.graph.nodes):
        return Safeguards()
    graph = as_computed(captured, options.fp16_mode, kept)
    if any(x.constant is None and x.dtype not in DTYPES for x in graph.used_values()):
        return Safeguards()  # lowering refuses it
    runs = [replace(run, inputs=list(map(as_real, run.inputs))) for run in captured.runs]
    captured = replace(captured, runs=runs)
    search = Search(graph, captured, options)
    for node, fault in search.faults_without_safeguards() if options.use_onnx else ():
        raise ConversionError(f"In an ONNX network, {node} {fault}. It is {node.location.with_source()}\n{_ADVICE}")
    found = search.safeguards()
    remembering = drifting(graph, captured) | long_memories(graph, captured, search.seen)
    if not options.use_onnx:
        found = replace(found, beyond_half=found.beyond_half | remembering)
    elif first := next((node for node in graph.nodes if node.origin in remembering), None):
        warn_caller(
            f"In an ONNX network, {first} may remember for so long that half precision's roundings add up. It is "
            f"{first.location.with_source()}\nConvert without use_onnx to have that cured."
        )
    for node in search.at_risk[:1]:
        warn_caller(
            f"In an ONNX network, {node} may overflow in half precision for an input that is optimised against the "
            f"weights. It is {node.location.with_source()}\nConvert without use_onnx to have that cured."
        )
    found = replace(found, limits=with_float64_limits(graph, captured, found.limits))
    exact = (found.non_finite.get(node.origin) for node in graph.nodes if is_product(node))
    if not is_varied(captured.runs[0].inputs) and (source := next(filter(None, exact), None)):
        warn_caller(
            f"On this sample, whose values are all the same, the model has NaN or infinities from {source}. An engine "
            "that carries those is several times slower. Convert on a real input if they will not come up."
        )
    if options.use_onnx and (found.checked or found.checked_masks):  # all else that leads there was refused above
        warn_caller(
            "A mask that hides a whole row of attention gives NaN, which an ONNX network may turn into plausible "
            "numbers. Convert without use_onnx to have that carried or refused."
        )
    return _within(calibrated_peaks, graph, found)


def _within(peaks: Sequence[float], graph: Graph, found: Safeguards) -> Safeguards:
    """INT8 saturates beyond the calibrated ranges, so inputs on another scale are refused."""
    limits = dict(found.limits)
    before_products = set(roles.before_products(graph).used_values())
    for number, (x, largest) in enumerate(zip(graph.inputs, peaks)):
        if x not in before_products:
            continue
        magnitude = _BEYOND_CALIBRATION * (largest or 1)
        if limit := limits.get(number):
            limits[number] = replace(limit, magnitude=min(limit.magnitude, magnitude))
        elif x.dtype != torch.bool and magnitude < torch.iinfo(x.dtype).max and roles.reaches_floats(graph, x):
            limits[number] = Limit(magnitude)
    return replace(found, limits=limits)
