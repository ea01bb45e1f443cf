"""Which nodes matter only on one side of a branch.

An engine computes both sides, and `CHOSEN` keeps one. A node whose result is not kept may not fail the call. That
follows from the graph alone, so no rewrite has to know of it.
"""

from __future__ import annotations

from collections import defaultdict
from itertools import product
from typing import FrozenSet, Tuple

from .graph import Graph, Node, Value
from .ops import CHOSEN

Answers = FrozenSet[Tuple[Value, bool]]  # conditions of `CHOSEN`, and what each must be
When = FrozenSet[Answers]  # any of these
_ALWAYS: When = frozenset([frozenset()])


def needed_only_when(graph: Graph) -> dict[Node, When]:
    """It leaves out the nodes that are always needed."""
    if not any(node.op is CHOSEN for node in graph.nodes):
        return {}
    needs: dict[object, set[Answers]] = defaultdict(
        set, {y: set(_ALWAYS) for y in graph.outputs}
    )  # of values and counts
    found = {}
    for node in reversed(graph.nodes):
        when = _simplified(needs[node.count_made].union(*(needs[y] for y in node.outputs)))
        operands = node.inputs
        if node.op is CHOSEN:
            operands = node.inputs[:1]
            for side, answer in zip(node.inputs[1:], (True, False)):
                needs[side].update(answers | {(operands[0], answer)} for answers in when)
        for needed in (*operands, *(axis for size in node.sizes for axis in size.axes)):
            needs[needed].update(when)
        if when != _ALWAYS:
            found[node] = when
    return found


def _simplified(ways: set[Answers]) -> When:
    """Two that differ in one answer become one, and a way goes if another asks less."""
    while True:
        ways = {way for way in ways if not any(other < way for other in ways)}
        joined = {a & b for a, b in product(ways, ways) if len(a ^ b) == 2 and len({x for x, _ in a ^ b}) == 1}
        if not joined:
            return frozenset(ways)
        ways |= joined
