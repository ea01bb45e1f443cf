"""Chooses the products in half precision to widen to float32, because TensorRT's half kernels also add in half."""

from __future__ import annotations

import contextlib
from typing import Collection, Sequence

import torch

from .._base.errors import Location
from .._capture import Capture
from .._ir.graph import Node
from .full_float32 import full_float32
from .products import is_product
from .simulation import Simulation, in_groups, simulations

# RMS errors, as multiples of eager half's. The bound of 2 is on the largest error, which varies more. What is left in
# half has been chosen for looking harmless, so a model that is widened at all gets more margin.
# Labels get no more room: the share that changes grows in step with the RMS error of their scores.
_TOLERATED, _GOAL = 1.6, 1.35


def products_to_widen(
    captured: Capture, fp16_mode: bool, kept: Collection[str], widened: Collection[Location] = ()
) -> list[Location]:
    """Their locations, in a graph whose constants are folded. `kept` are submodules that `fp16_mode` leaves alone."""
    origins = {location.origin for location in widened}

    def is_in_half(node: Node) -> bool:
        if node.origin in origins:
            return False
        return node.outputs[0].dtype == torch.float16 or (fp16_mode and node.location.submodule not in kept)

    if captured.problems or any(node.is_random for node in captured.graph.nodes):
        return []
    if not (products := [node for node in captured.graph.nodes if is_product(node) and is_in_half(node)]):
        return []
    # If the simulation fails, as for want of memory, no product is known to be safe.
    with contextlib.suppress(RuntimeError, IndexError), full_float32():
        products = _cheapest(simulations(captured), products)
    return [node.location for node in products]


def _cheapest(trials: Sequence[Simulation], products: list[Node]) -> list[Node]:
    """An engine's other roundings are taken to cost as much as all of eager half's."""
    sums = trials[0].sums
    products = [node for node in products if node in sums]
    allowances = {}
    for trial in trials:
        eagers = trial.error_of_eager_half()
        if trial.error_of_half_sums(set(products)) > (_TOLERATED**2 - 1) * eagers > 0:
            allowances[trial] = (_GOAL**2 - 1) * eagers
    if not allowances:
        return []
    groups = in_groups(products)
    by_trial = [[error / own for error in trial.errors_of_half_sums(groups)] for trial, own in allowances.items()]
    shares = dict(zip(groups, zip(*by_trial)))
    spent = [0.0] * len(allowances)
    widened: list[Node] = []
    # Those stay in half that save the most time for their error.
    for group in sorted(groups, key=lambda group: max(shares[group]) / sum(sums[node].cost for node in group)):
        totals = [a + b for a, b in zip(spent, shares[group])]
        if max(totals) <= 1:
            spent = totals
        else:
            widened += group
    return widened
