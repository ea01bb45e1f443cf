"""Chooses shapes across an engine's range, and random values that the model takes, where no inputs are given."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Callable, Sequence, Tuple

import numpy as np
import torch

from ..._capture.inputs import drawn, within_limits
from ..._ir.ports import Input, axis_lengths
from ..._ir.signature import Signature
from ..._ir.sizes import Lengths, Size, all_hold, evaluate
from ..._numerics.oracle import Oracle
from .subject import Call

Shapes = Sequence[Sequence[int]]
Asked = Tuple[Call, Oracle]
_INTEGERS = ((0, 256), (0, 16), (1, 16), (0, 4), (0, 2), (1, 2), (0, 1))
_BETWEEN = 3
_FIRST_SEED = 7919  # not one that the sample is likely to have come from


def shapes_across(signature: Signature, ties_axes: bool) -> dict[str, Shapes]:
    """By their labels: the three named shapes, and a few between. A fixed shape comes twice."""
    ports = signature.inputs
    if signature.profile_count > 1:
        across = {}
        for number in range(signature.profile_count):
            alone = replace(signature, inputs=[port.in_profile(number) for port in ports])
            across.update({f"{label} of profile {number}": x for label, x in shapes_across(alone, ties_axes).items()})
        return across
    named = {f"{end}_shapes": [getattr(port, f"{end}_shape") for port in ports] for end in ("opt", "min", "max")}
    low, high = (axis_lengths(ports, named[end]) for end in ("min_shapes", "max_shapes"))
    if not low:
        return {"random values": named["opt_shapes"], "other random values": named["opt_shapes"]}
    tests, random = [condition.test for condition in signature.conditions], np.random.default_rng(0)
    groups = _shared_axes(low, high, tests, ties_axes)
    # All axes growing together meets most conditions. From there, each moves alone as far as they allow.
    line = {name: np.rint(np.linspace(low[name], high[name], 4097)).astype(np.int64) for name in low}
    allowed = np.flatnonzero(all_hold(tests, line, 4097))
    for count in range(_BETWEEN if len(allowed) else 0):
        start = random.choice(allowed)
        lengths = {name: int(line[name][start]) for name in line}
        for group in groups:
            span = np.arange(max(low[name] for name in group), min(high[name] for name in group) + 1)
            span = span[all_hold(tests, {**lengths, **dict.fromkeys(group, span)}, len(span))]
            lengths.update(dict.fromkeys(group, int(random.choice(span))) if len(span) else {})
        named[f"between {count + 1}"] = [tuple(evaluate(size, lengths) for size in port.shape) for port in ports]
    distinct: dict[str, Shapes] = {}
    for label, shapes in named.items():
        if shapes not in distinct.values() and all_hold(tests, axis_lengths(ports, shapes), 1).all():
            distinct[label] = shapes
    return distinct


def _shared_axes(low: Lengths, high: Lengths, tests: Sequence[Size], ties_axes: bool) -> list[list[str]]:
    """`ties_axes` takes all with one range for equal, as for an engine built elsewhere, which does not say."""
    keys: dict[str, Any] = {name: (low[name], high[name]) if ties_axes else name for name in low}
    for test in tests:
        if test.op == "==" and all(isinstance(side, Size) and side.op == "axis" for side in test.args):
            kept, dropped = (keys[side.args[0]] for side in test.args)
            keys = {name: kept if key == dropped else key for name, key in keys.items()}
    return [[name for name in keys if keys[name] == key] for key in dict.fromkeys(keys.values())]


def accepted(
    ask: Callable[[list[torch.Tensor]], Asked],
    signature: Signature,
    shapes: Shapes,
    seed: int,
    floats: Sequence[str],
) -> Asked:
    """The call with the widest values that eager takes, if possible with no NaN. Raises eager's error for none."""
    ports = signature.inputs
    integers = [n for n, port in enumerate(ports) if _is_integer(port.dtype)]
    errors: list[Exception] = []
    with_nan: list[Asked] = []

    def attempt(kind: str, bounds: dict[int, tuple[int, int]]) -> Asked | None:
        generator = torch.Generator().manual_seed(_FIRST_SEED + seed)
        values = [_drawn(port, shapes[n], kind, bounds.get(n, (0, 2)), generator) for n, port in enumerate(ports)]
        try:
            asked = ask(within_limits(signature, values))
        except Exception as error:  # a model may reject values with any kind
            errors[:] = [error]  # each keeps its run's tensors alive
            return None
        if not asked[1].decisions.has_nan:
            return asked
        with_nan[:] = with_nan or [asked]
        return None

    for kind in floats:
        for place, common in enumerate(_INTEGERS if integers else _INTEGERS[:1]):
            bounds = dict.fromkeys(integers, common)
            if asked := attempt(kind, bounds):
                for number in integers if len(integers) > 1 else ():  # a mask of 0 and 1 must not narrow the tokens
                    for wider in _INTEGERS[:place]:
                        if better := attempt(kind, {**bounds, number: wider}):
                            asked, bounds[number] = better, wider
                            break
                return asked
    if with_nan:
        return with_nan[0]
    raise errors[-1]


def _is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def _drawn(
    port: Input, shape: Sequence[int], kind: str, bounds: tuple[int, int], generator: torch.Generator
) -> torch.Tensor:
    like = torch.empty(tuple(shape), dtype=port.dtype, device="cpu")
    if like.is_floating_point() or like.is_complex():
        return drawn(kind, like, generator)
    return torch.randint(*bounds, like.shape, generator=generator, device="cpu").to(port.dtype)
