"""Keeps NaN, infinities and overflow from becoming plausible numbers."""

from __future__ import annotations

import itertools
import math
import warnings
from dataclasses import replace
from typing import Collection, Iterable, Sequence

import torch

from .._capture import Capture
from .._capture.inputs import is_varied
from .._ir.graph import Graph
from .._ir.limits import Limit, peak
from .._ir.options import Options
from .._ir.safeguards import Safeguards as Safeguards
from .._ir.signature import DTYPES
from .._numerics import is_product
from .._rewrite import as_computed
from . import roles
from .search import Search

Batches = Iterable[Sequence[torch.Tensor]]
_BEYOND_CALIBRATION, _BATCHES_READ = 8, 8


def safeguards_for(
    captured: Capture, options: Options, kept: Collection[str], calibration: Batches | None
) -> Safeguards:
    """`kept` are the submodules that `fp16_mode` leaves alone."""
    if captured.problems or any(node.is_random for node in captured.graph.nodes):
        return Safeguards()
    graph = as_computed(captured, options.fp16_mode, kept)
    if any(x.constant is None and x.dtype not in DTYPES for x in graph.used_values()):
        return Safeguards()  # lowering refuses it
    found = Search(graph, captured).safeguards()
    exact = (found.non_finite.get(node.origin) for node in graph.nodes if is_product(node))
    if not is_varied(captured.runs[0].inputs) and (source := next(filter(None, exact), None)):
        warnings.warn(
            f"On this sample, whose values are all the same, the model has NaN or infinities from {source}. An engine "
            "that carries those is several times slower. Convert on a real input if they will not come up.",
            stacklevel=5,
        )
    if options.use_onnx and (source := next(iter(found.non_finite.values()), None)):
        warnings.warn(
            f"NaN or infinities may come from {source}, and an ONNX network may turn them into plausible numbers. "
            "Convert without use_onnx to have them carried or refused.",
            stacklevel=5,
        )
    # With a saved calibration, the data at hand need not be what it was made of.
    return _within(calibration, graph, found) if calibration and not options.has_saved_calibration() else found


def _within(calibration: Batches, graph: Graph, found: Safeguards) -> Safeguards:
    """INT8 saturates beyond the calibrated ranges, so inputs on another scale are refused."""
    peaks = [list(map(peak, batch)) for batch in itertools.islice(calibration, _BATCHES_READ)]
    wide = (torch.int32, torch.int64)
    quantities = [number for number, x in enumerate(graph.inputs) if x.dtype in wide and roles.reaches_floats(graph, x)]
    limits = {
        number: replace(
            limit, magnitude=min(limit.magnitude, _BEYOND_CALIBRATION * max(1, *(p[number] for p in peaks)))
        )
        for number, limit in {**dict.fromkeys(quantities, Limit(math.inf)), **found.limits}.items()
    }
    return replace(found, limits=limits)
