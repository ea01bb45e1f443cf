"""`F.embedding_bag`. Bags of one length are traced as an embedding and a reduction, and `offsets` are refused."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F

embedding_bag = F.embedding_bag


def traced_bags(input: torch.Tensor, weight: torch.Tensor, **options: Any) -> Any:
    """torch passes on every option by name."""
    if input.ndim != 2 or input.is_floating_point():
        return embedding_bag(input, weight, **options)
    mode, scales, padding = options["mode"], options["per_sample_weights"], options["padding_idx"]
    rows = F.embedding(input, weight, max_norm=options["max_norm"], norm_type=options["norm_type"])
    rows = rows.float() if rows.element_size() == 2 else rows
    rows = rows if scales is None else rows * scales[..., None]
    if padding is None:
        return {"sum": rows.sum, "mean": rows.mean, "max": rows.amax}[mode](1).to(weight.dtype)
    is_kept = (input != padding % weight.shape[0])[..., None]
    if mode == "max":
        return torch.where(is_kept.any(1), rows.where(is_kept, -math.inf).amax(1), 0.0).to(weight.dtype)
    sums = rows.where(is_kept, 0.0).sum(1)
    return (sums if mode == "sum" else sums / is_kept.sum(1).clamp(min=1)).to(weight.dtype)
