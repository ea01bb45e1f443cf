"""Measures the ranges of the activations that Q/DQ layers may round."""

from __future__ import annotations

from typing import Any, Sequence

import torch

from ..._capture import Capture, run_graph
from ..._ir.graph import Node, Value
from ..._ir.ops import BATCH_NORM
from ..._ir.ports import axis_lengths
from ..._ir.quantization import HIGHEST, Range, Ranges
from ..._rewrite.int8.choice import is_residual_sum, weighted_operand
from .batches import Batches
from .cache import CalibrationCache
from .sensitivity import errors_by_reader

_BINS_PER_OCTAVE = 16
_BINS = 128 * _BINS_PER_OCTAVE  # around 1
_HARM_OF_CLIPPING = 8  # beside rounding's: its errors have one sign, and hit the strongest features
_LEAST_FOR_A_PEAK = 5000  # values of a channel. In fewer, the feature that it stands for may not have come up


def calibrated_ranges(captured: Capture, batches: Batches, cache: CalibrationCache, clips: bool) -> Ranges:
    """The graph's constants must be folded. Without `clips`, each range takes in every value.

    Submodules that are kept in float32 are measured too, so that one cache serves whichever those are.
    """
    products, sums = _readers(captured)
    operands, shortcuts = (list(dict.fromkeys(readers.values())) for readers in (products, sums))

    def ranges_in(saved: dict[str, Any]) -> Ranges:
        known = {**dict(zip(shortcuts, saved["shortcuts"])), **dict(zip(operands, saved["operands"]))}
        found = {x: Range(**each) for x, each in known.items() if each["limit"]}
        return Ranges(*({node.origin: found[x] for node, x in by.items() if x in found} for by in (products, sums)))

    saved = cache.read()
    if isinstance(saved, list):  # version 1.0.0 saved the limits alone
        saved = {"operands": [{"limit": limit} for limit in saved], "shortcuts": []}
    elif saved is None:
        found = {x: each._asdict() for x, each in _measured(captured, [*operands, *shortcuts], batches, clips).items()}
        saved = {"operands": [found[x] for x in operands], "shortcuts": [found[x] for x in shortcuts]}
        errors = errors_by_reader(captured, ranges_in(saved), batches)
        for node, x in (*sums.items(), *products.items()):
            found[x]["error"] = errors.get(node.origin, found[x]["error"])
        cache.write(saved, batches.peaks)
    return ranges_in(saved)


def _readers(captured: Capture) -> tuple[dict[Node, Value], dict[Node, Value]]:
    """Each product with its activations, and each sum of two convolutions with the earlier one's result."""
    products, sums = {}, {}
    convolved: dict[Value, int] = {}
    for place, node in enumerate(captured.graph.nodes):
        if x := weighted_operand(node):
            if any(map(captured.symbols.is_counted, x.shape)):
                continue
            products[node] = x
        if (x and node.op_name == "convolution") or (node.op is BATCH_NORM and node.args[0] in convolved):
            convolved[node.outputs[0]] = place
        elif is_residual_sum(node) and convolved.keys() >= set(node.inputs):
            sums[node] = min(node.inputs, key=convolved.__getitem__)
    return products, sums


def _measured(captured: Capture, values: Sequence[Value], batches: Batches, clips: bool) -> dict[Value, Range]:
    tallies = {x: _Tally(has_channels=len(x.shape) > 1 and isinstance(x.shape[1], int)) for x in values}

    def count(made: Sequence[Value], tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        for value, x in zip(made, tensors):
            if value in tallies:
                tallies[value].add(x)
        return tensors

    graph = captured.graph
    for batch in batches:
        count(graph.inputs, batch)
        lengths = axis_lengths(batches.ports, [x.shape for x in batch])
        run_graph(graph, batch, lengths, captured.custom_calls, lambda node, _, made: count(node.outputs, made))
    return {x: tally.range(clips) for x, tally in tallies.items()}


class _Tally:
    def __init__(self, has_channels: bool) -> None:
        self._histogram = torch.zeros(_BINS, dtype=torch.float64, device="cpu")
        self._has_channels, self._count = has_channels, 0
        self._totals = self._peaks = torch.zeros((), device="cpu")

    def add(self, x: torch.Tensor) -> None:
        self._histogram += _histogram(x)
        if self._has_channels and x.numel():
            x, others = x.float().nan_to_num(0.0, 0.0, 0.0), [0, *range(2, x.ndim)]
            self._totals, self._peaks = self._totals + x.sum(others), self._peaks.maximum(x.abs().amax(others))
            self._count += x.numel() // x.shape[1]

    def range(self, clips: bool) -> Range:
        """Three digits are enough for a channel's figures, and keep the file short."""
        means = (self._totals / self._count).tolist() if self._count else []
        peaks = self._peaks.tolist() if self._count >= _LEAST_FOR_A_PEAK else []
        means, peaks = ([float(f"{n:.3g}") for n in figures] for figures in (means, peaks))
        return Range(_limit(self._histogram, clips), means, peaks)


def _histogram(x: torch.Tensor) -> torch.Tensor:
    """Of the magnitudes' logarithms, which need no first pass to find their range."""
    places = (x[x.isfinite() & (x != 0)].float().abs().log2() * _BINS_PER_OCTAVE).ceil() + _BINS // 2
    return places.clamp(0, _BINS - 1).long().bincount(minlength=_BINS).cpu()


def _limit(counts: torch.Tensor, clips: bool) -> float:
    """The one with the least squared error, of rounding below it and clipping above. 0 if there were only zeros."""
    (places,) = counts.nonzero(as_tuple=True)
    if not len(places):
        return 0.0
    sizes = 2.0 ** ((places.double() - _BINS // 2) / _BINS_PER_OCTAVE)
    limits = sizes[:, None]
    rounding = torch.minimum(sizes**2, (limits / HIGHEST) ** 2 / 12)
    errors = torch.where(sizes > limits, _HARM_OF_CLIPPING * (sizes - limits) ** 2, rounding) @ counts[places]
    return float(sizes[errors.argmin() if clips else -1])
