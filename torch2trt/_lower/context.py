"""What converters know of the conversion that they are part of."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Sequence

import torch

from .._capture.custom_calls import CustomCall
from .._graph import Value
from .._routes import Route


@dataclass(frozen=True)
class Conversion:
    """What stays the same for all the converters in one conversion."""

    calls: Sequence[CustomCall]
    arguments: dict[str, Any]
    builder_config: Any
    is_for_this_gpu: bool
    routes: list[Route] = field(default_factory=list)
    samples: dict[str, torch.Tensor] = field(default_factory=dict)  # by name, in the order of the graph's inputs
    non_finite: dict[Value, str] = field(default_factory=dict)  # may hold NaN or infinities, and from where
