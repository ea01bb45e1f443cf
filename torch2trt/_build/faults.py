"""Finds the lines of the model at which a build fails."""

from __future__ import annotations

import re
import textwrap
import time
from typing import Any, Callable, Sequence

from .._base.errors import ConversionError, Location
from .._capture import Capture
from .._lower import Step
from .._trt import layer_names

_MOST_LINES = 5
_SECONDS_TO_SEARCH = 60  # no further build is started after these


def named_steps(text: str, network: Any, steps: Sequence[Step]) -> list[Step]:
    """Those whose layers TensorRT names in `text`, in that order."""
    by_number = {
        number: step
        for step in steps
        for index in step.layers
        for number in layer_names.numbers_in(network.get_layer(index).name)[-1:]
    }
    return [by_number[number] for number in layer_names.numbers_in(text) if number in by_number]


def named_lines(text: str, network: Any, steps: Sequence[Step]) -> str:
    """Empty if `text` names no layer."""
    locations = [step.location for step in named_steps(text, network, steps)]
    if not locations:
        return ""
    is_a_region = re.search(r"\{ForeignNode\[[^\n]*\.\.\.", text)
    return _listed(f"The layers that it names{', and those between them,' if is_a_region else ''} are made", locations)


def searched_lines(captured: Capture, builds: Callable[[Capture], bool]) -> str:
    """Builds the model up to one operation after another, by bisection. Empty if a part cannot even be tried."""
    nodes = captured.graph.pruned().nodes
    good, bad, start = 0, len(nodes), time.monotonic()  # how many nodes are known to build, and not to
    while bad - good > 1 and time.monotonic() - start < _SECONDS_TO_SEARCH:
        middle = (good + bad) // 2
        try:
            good, bad = (middle, bad) if builds(_first_nodes(captured, middle)) else (good, middle)
        except ConversionError:
            break
    suspects = list(dict.fromkeys(node.location for node in nodes[good:bad]))
    if len(suspects) > 1:
        return _listed("The build fails at or between the operations", [suspects[0], suspects[-1]])
    return _listed("The build first fails with the operation", suspects) if suspects else ""


def _first_nodes(captured: Capture, count: int) -> Capture:
    graph = captured.graph.pruned()
    read = {value for node in graph.nodes[:count] for value in node.inputs}
    needed = set(graph.used_values())
    ends = [y for node in graph.nodes[:count] for y in node.outputs if y in needed and y not in read]
    return captured.part(ends)


def _listed(heading: str, locations: Sequence[Location]) -> str:
    lines = [location.with_source() for location in dict.fromkeys(locations)]
    more = [f"and in {len(lines) - _MOST_LINES} more places"] * (len(lines) > _MOST_LINES)
    return f"\n{heading}\n" + textwrap.indent("\n".join([*lines[:_MOST_LINES], *more]), "  ")
