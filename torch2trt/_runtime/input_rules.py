"""What the screen asks of each of an engine's inputs."""

from __future__ import annotations

import math
from typing import Mapping, NamedTuple

import torch

from .._ir.dtypes import INT32, LARGEST_EXACT
from .._ir.limits import Limit
from .._ir.signature import Signature

# The kernel compares floats. So it suspects the last few values that do fit, and indices that float32 would round.
_FITS_INT32 = INT32.max - 255


class Rule(NamedTuple):
    name: str
    dtype: torch.dtype
    limit: Limit = Limit(math.inf)
    indices: tuple[int, int] | None = None  # the least and the greatest, of an input that is used as such
    is_narrowed: bool = False  # it is int64, and the kernel copies it for an engine that has only int32

    @property
    def span(self) -> tuple[float, float]:
        most = self.limit.magnitude
        if self.indices is None:
            return -most, most
        most = min(most, LARGEST_EXACT - 1)
        return max(self.indices[0], -most), min(self.indices[1], most)

    @property
    def can_be_broken(self) -> bool:
        return not self.is_narrowed or math.isfinite(self.span[1])


def rules_for(signature: Signature, dtypes: Mapping[str, torch.dtype], check_int64: bool) -> dict[int, Rule]:
    """By their place among the inputs that the engine has. `dtypes` are the engine's own."""
    spans = signature.safe_indices.spans if signature.safe_indices else {}
    rules = {}
    for place, port in enumerate(port for port in signature.inputs if port.name in dtypes):
        name, is_narrowed = port.name, (port.dtype, dtypes[port.name]) == (torch.int64, torch.int32)
        limit = signature.limits.get(name, Limit(math.inf))
        if is_narrowed and check_int64:
            limit = Limit(min(limit.magnitude, _FITS_INT32))
        if is_narrowed or name in signature.limits or name in spans:
            rules[place] = Rule(name, port.dtype if is_narrowed else dtypes[name], limit, spans.get(name), is_narrowed)
    return rules
