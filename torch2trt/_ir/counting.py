"""`bincount`, with a fixed number of bins."""

from __future__ import annotations

import torch

from .ops import define

MOST_BINS = 4096  # where the model names none
TOO_FEW_BINS = "bincount has a negative value, or one beyond its bins, which needs a greater minlength"
NOTHING_WEIGHED = "bincount has weights and no values, for which PyTorch gives another dtype. Use index_add"


def _counted(labels: torch.Tensor, weights: torch.Tensor | None, bins: int) -> torch.Tensor:
    if labels.numel() and int(labels.max()) >= bins:
        raise RuntimeError(
            f"it is given the value {int(labels.max())}, and an engine has only {bins} bins. Pass a minlength above "
            f"the greatest value that can occur, or none for values below {MOST_BINS}."
        )
    return torch.bincount(labels, weights, bins)


def _bins(labels: torch.Tensor, weights: torch.Tensor | None, bins: int) -> torch.Tensor:
    dtype = torch.int64 if weights is None else torch.float32 if weights.dtype == torch.float32 else torch.float64
    return labels.new_empty([bins], dtype=dtype)


BINCOUNT = define("bincount(Tensor labels, Tensor? weights, SymInt bins) -> Tensor", _counted, _bins)
