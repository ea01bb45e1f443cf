"""What ITopKLayer must do with ties, though NVIDIA does not promise it, and the probe that finds out."""

from __future__ import annotations

from functools import partial
from typing import Sequence

import torch

from torch2trt._base.errors import dtype_name
from torch2trt._build.probes import Assumption, Probe

from .._vocabulary import Net, Tensor, noise

_LONGEST_ROW = 5000
LARGEST_K = 3840  # the topk layer's limit
# The topk layer is given 0, and magnitudes from the inverse of this to 4 times it.
KEY_LIMITS = {torch.float32: 2.0**100, torch.float16: 2.0**13}


def of_the_topk_layer(dtype: torch.dtype, is_stable: bool) -> list[Assumption]:
    dtype = dtype if dtype == torch.float16 else torch.float32  # as the layer is given it
    claim = "keeps ties in their order" if is_stable else "gives ties valid, distinct indices"
    return [Assumption(f"topk of {dtype_name(dtype)} {claim}", partial(_ties, dtype, is_stable))]


def _ties(dtype: torch.dtype, is_stable: bool) -> Probe:
    forms = [(k, largest) for k in ((100, 1000, LARGEST_K) if is_stable else (1, 5, 300)) for largest in (True, False)]

    def add_layers(net: Net, x: Tensor) -> list[Tensor]:
        return [net.topk(x, k, 1, largest)[1] for k, largest in forms]

    def is_ranked(index: torch.Tensor, x: torch.Tensor, k: int, largest: bool) -> bool:
        values, order = (part[:, :k] for part in x.sort(descending=largest, stable=True))
        if is_stable:
            return torch.equal(index, order)
        is_valid = ((index >= 0) & (index < x.shape[1])).all() and index.sort().values.diff().all()
        return bool(is_valid) and torch.equal(x.gather(1, index), values)

    def is_right(inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> bool:
        return all(is_ranked(y.cpu().long(), inputs[0].cpu().float(), *form) for y, form in zip(outputs, forms))

    # Few distinct scores, out to the largest and smallest that the layer is ever given.
    scores = torch.tensor([0.0, 1 / KEY_LIMITS[dtype], 1.0, 4 * KEY_LIMITS[dtype]], dtype=dtype, device="cpu")
    scores = torch.cat([scores, -scores])
    lengths = forms[-1][0], _LONGEST_ROW
    trials = [[scores[(noise([3, length], torch.float32) * len(scores)).long()]] for length in lengths]
    return Probe(add_layers, trials, is_right)
