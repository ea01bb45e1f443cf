"""Finds the calls whose result depends on digits of a float64 input that float32 does not have.

Such an input is rounded on its way in. That shows where the model subtracts values that lie close together. So the
engine also runs on inputs that are moved a hundred times as far as rounding moves them.
"""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Mapping, Sequence

import torch

from .._ir.dtypes import as_real, from_real
from .._ir.signature import Signature

Run = Callable[..., Any]  # takes a call's arguments in order, and then its options

_LAST_PLACE = 0.75 * torch.finfo(torch.float32).eps  # of a value, on average
_STEPS = 127  # of that size, from the least move to the greatest. It is prime, so that every bit plays a part
_MOST_CHANGE = 0.05  # of a result's largest value. Rounding itself then changes it by about 0.04%
_VALUES_PER_NEAR_TIE = 1000
_MOST_COLUMNS = 16  # so few may each be another quantity


def with_digits_checked(signature: Signature, run: Run) -> Run:
    limits = [signature.limits.get(port.name) for port in signature.inputs]
    wide = [n for n, port in enumerate(signature.inputs) if port.dtype in (torch.float64, torch.complex128)]
    rounded = {n: limit.magnitude for n in wide if (limit := limits[n]) and limit.is_for_float64}
    may_fade = any(limit.least for limit in signature.limits.values())
    return partial(_checked, signature, run, rounded) if rounded or may_fade else run


def _checked(signature: Signature, run: Run, limits: dict[int, float], arguments: Sequence[Any], *options: Any) -> Any:
    tensors = signature.flatten(arguments)
    for port, tensor in zip(signature.inputs, tensors):
        if port.name in signature.limits:
            signature.limits[port.name].check_least(port.name, tensor)
    moved = {n: x for n, limit in limits.items() if (x := _moved(tensors[n], limit)) is not None}
    if not moved:
        return run(arguments, *options)

    def tried(changed: Mapping[int, torch.Tensor]) -> tuple[Any, list[torch.Tensor]]:
        """A call that raises must not write to its inputs."""
        inputs = [changed.get(n, x.clone() if n in signature.written_inputs else x) for n, x in enumerate(tensors)]
        result = run(signature.input_structure.unflatten(inputs), *options)
        return result, signature.outputs_of(result, inputs)

    result, outputs = tried({})
    if not all(map(_is_near, outputs, tried(moved)[1])):
        names = " or ".join(signature.inputs[n].name for n in moved)
        raise ValueError(
            f"The result depends on digits of {names} that float32 does not have, as where values that lie close "
            "together are subtracted, or one lies beside a threshold. TensorRT has no float64. Shift the values before "
            "the call, or pass x.float().double() to accept their rounding."
        )
    return run(arguments, *options) if signature.written_inputs else result


def _moved(given: torch.Tensor, limit: float) -> torch.Tensor | None:
    """None if float32 holds it. Equal values move alike. Others move both ways, since a threshold shows in only one."""
    x = as_real(given.detach())
    if not (is_rounded := (x.float() != x) & x.isfinite()).any():
        return None
    steps = x.contiguous().view(torch.int64) % _STEPS - _STEPS // 2
    steps = (steps + (steps >= 0)).double()
    moved = torch.where(is_rounded & (x.abs() <= limit), (x * (1 - steps * _LAST_PLACE)).clamp(-limit, limit), x)
    return from_real(moved, given.dtype) if given.is_complex() else moved


def _is_near(y: torch.Tensor, other: torch.Tensor) -> bool:
    if y.shape != other.shape or not y.numel():
        return y.shape == other.shape
    y, other = as_real(y), as_real(other)
    is_same = (y == other) | ((y != y) & (other != other))
    if y.is_floating_point():
        sizes = y.nan_to_num(0.0, 0.0, 0.0).abs()
        has_columns = y.ndim > 1 and y.shape[-1] <= _MOST_COLUMNS <= y.numel() // y.shape[-1]
        is_same |= (y - other).abs() <= _MOST_CHANGE * (sizes.flatten(0, -2).amax(0) if has_columns else sizes.amax())
    return int((~is_same).sum()) <= y.numel() // _VALUES_PER_NEAR_TIE
