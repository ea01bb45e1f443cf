"""A mask that a model spreads over its queries reaches attention as it was before that."""

import pytest
import torch
import torch.nn.functional as F

from support import assert_matches_eager, floats
from torch2trt.converters import attention

DYNAMIC = {"min_shapes": [(1, 2, 2, 8), (1, 2)], "max_shapes": [(3, 2, 9, 8), (3, 9)]}


def spread(keeps):
    return keeps[:, None, None].expand(-1, 1, keeps.shape[1], -1)


def as_transformers_4(keeps):
    hides = 1.0 - spread(keeps).float()
    return hides.masked_fill(hides.bool(), torch.finfo(torch.float32).min)


def from_query(first, offset=0):
    def mask(keeps):
        queries = (torch.arange(keeps.shape[1], device=keeps.device) + offset)[None, None, :, None]
        is_open = queries.new_ones((), dtype=torch.bool) & (queries >= first)
        return (is_open & keeps.bool()[:, None, None]).expand(len(keeps), -1, -1, -1)

    return mask


def causal(keeps):
    places = torch.arange(keeps.shape[1], device=keeps.device)
    return spread(keeps).bool() & (places[:, None] >= places)


# Each mask, and whether it differs from query to query.
MASKS = {
    "expanded": (lambda keeps: spread(keeps.bool()), False),
    "as transformers 4": (as_transformers_4, False),
    "as transformers 5": (from_query(0), False),
    "chosen": (lambda keeps: torch.where(~spread(keeps).bool(), -3.0, spread(keeps) * 0.5), False),
    "from the second query": (lambda keeps: from_query(1)(keeps).float(), True),
    "from a shifted query": (lambda keeps: from_query(0, -1)(keeps).float(), True),
    "causal": (causal, True),
}


@pytest.mark.parametrize("shapes", [{}, DYNAMIC], ids=["fixed", "dynamic"])
@pytest.mark.parametrize("name", MASKS)
def test_only_a_mask_that_differs_by_query_stays_spread(name, shapes, monkeypatch):
    def forward(x, keeps):
        return F.scaled_dot_product_attention(x, x * 2, x + 1, make(keeps))

    def inputs(count, length):
        return floats(count, 2, length, 8), (torch.arange(length) <= torch.arange(count)[:, None]).long()

    (make, differs), masks, bias = MASKS[name], [], attention._bias
    monkeypatch.setattr(attention, "_bias", lambda net, mask, *rest: masks.append(mask) or bias(net, mask, *rest))
    assert_matches_eager(forward, *inputs(2, 5), also=[inputs(1, 2), inputs(3, 9)] if shapes else [], **shapes)
    assert (masks[-1].shape[2] != 1) == differs
