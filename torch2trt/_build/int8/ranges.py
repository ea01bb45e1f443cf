"""Measures the ranges of the activations that Q/DQ layers may round."""

from __future__ import annotations

from collections import Counter
from typing import Any, Sequence

import torch

from ..._capture import Capture, run_graph
from ..._ir.graph import Node, Value
from ..._ir.ops import BATCH_NORM
from ..._ir.quantization import HIGHEST, Range, Ranges
from ..._ir.signature import axis_lengths
from ..._rewrite.int8.choice import is_residual_sum, weighted_operand
from .batches import Batches
from .cache import CalibrationCache
from .sensitivity import sensitive_products

_BINS_PER_OCTAVE = 16
_BINS = 128 * _BINS_PER_OCTAVE  # around 1


def calibrated_ranges(captured: Capture, batches: Batches, cache: CalibrationCache, clips: bool) -> Ranges:
    """The graph's constants must be folded. Without `clips`, each range takes in every value.

    Submodules that are kept in float32 are measured too, so that one cache serves whichever those are.
    """
    products, sums = _readers(captured)
    operands, shortcuts = (list(dict.fromkeys(readers.values())) for readers in (products, sums))

    def ranges_in(saved: dict[str, Any]) -> Ranges:
        in_floats = {operands[place] for place in saved["sensitive"]}
        of_operands = dict(zip(operands, map(Range, saved["limits"], saved["means"])))
        of_shortcuts = dict(zip(shortcuts, map(Range, saved["shortcuts"])))
        return Ranges(
            {
                node.origin: of_operands[x]
                for node, x in products.items()
                if of_operands[x].limit and x not in in_floats
            },
            {node.origin: of_shortcuts[x] for node, x in sums.items() if x in of_shortcuts and of_shortcuts[x].limit},
        )

    saved = cache.read()
    if isinstance(saved, list):  # version 1.0.0 saved the limits alone
        saved = {"limits": saved, "means": [()] * len(saved), "shortcuts": [], "sensitive": []}
    elif saved is None:
        found = _measured(captured, [*operands, *shortcuts], batches, clips)
        saved = {"limits": [found[x].limit for x in operands], "means": [found[x].means for x in operands]}
        saved.update(shortcuts=[found[x].limit for x in shortcuts], sensitive=[])
        origins = sensitive_products(captured, ranges_in(saved), batches)
        saved["sensitive"] = sorted({operands.index(x) for node, x in products.items() if node.origin in origins})
        cache.write(saved)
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
    histograms = {x: torch.zeros(_BINS, dtype=torch.float64, device="cpu") for x in values}
    totals: dict[Value, torch.Tensor] = {}
    counts: Counter[Value] = Counter()

    def count(made: Sequence[Value], tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        for value, x in zip(made, tensors):
            if value in histograms:
                histograms[value] += _histogram(x)
                if x.ndim > 1 and x.numel() and isinstance(value.shape[1], int):
                    own = x.sum([0, *range(2, x.ndim)], dtype=torch.float32).nan_to_num(0.0, 0.0, 0.0)
                    totals[value] = totals.get(value, 0) + own
                    counts[value] += x.numel() // len(own)
        return tensors

    for batch in batches:
        count(captured.graph.inputs, batch)
        lengths = axis_lengths(batches.ports, [x.shape for x in batch])
        run_graph(
            captured.graph, batch, lengths, captured.custom_calls, lambda node, _, made: count(node.outputs, made)
        )
    # Three digits are enough to correct a bias, and keep the file short.
    means = {x: [float(f"{mean:.3g}") for mean in (total / counts[x]).tolist()] for x, total in totals.items()}
    return {x: Range(_limit(histogram, clips), means.get(x, [])) for x, histogram in histograms.items()}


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
    errors = torch.where(sizes > limits, (sizes - limits) ** 2, rounding) @ counts[places]
    return float(sizes[errors.argmin() if clips else -1])
