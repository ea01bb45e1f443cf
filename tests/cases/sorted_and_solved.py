"""Shifts, searches, order statistics, running extremes, counts and small linear systems."""

from math import inf, nan

import torch

from support import floats

from .table import AWKWARD_ROWS, BYTES, LARGE, between, case, integers

COUNTS = torch.tensor([-1, 0, 1, 7, 8, 30, 31, 32], dtype=torch.int32)


@case(LARGE, COUNTS, BYTES, integers(4, 8))
def shifts(large, counts, small, wide):
    in_place = wide.clone()
    in_place <<= 3
    by_tensors = large << counts, large >> counts, 3 << counts, wide >> counts * 3, wide << counts.clamp(max=20)
    return *by_tensors, small << 3, small >> 2, small >> small % 11, torch.bitwise_right_shift(wide, 2), in_place


@case(torch.tensor([[-inf, -1, 0, 0, 0, 2, inf], [0, 1, 2, 3, 4, nan, nan]]), AWKWARD_ROWS[:8].reshape(2, 20))
def searches(edges, x):
    turned = torch.arange(6, -1, -1, device=x.device)
    return (
        torch.searchsorted(edges, x),
        torch.searchsorted(edges, x, side="right", out_int32=True),
        torch.searchsorted(edges[0].flip(0), x, sorter=turned),
        torch.searchsorted(edges[0], 0.5),
        torch.bucketize(x, edges[1], right=True),
        torch.bucketize(turned, edges[0]),
    )


@case(floats(3, 9), **between((1, 1), (4, 70)))
def searches_among_any_number_of_edges(x):
    return torch.searchsorted(x.cumsum(1), x), torch.bucketize(x, x[0].sort().values)


@case(floats(9), **between((1,), (20,)))
def integers_spaced_between_fractions(x):
    return torch.linspace(-2.5, x.shape[0] * 0.5, 5, dtype=torch.int64, device=x.device)


@case(AWKWARD_ROWS, LARGE)
def medians(x, large):
    """Which of several equal values gives its index is open on CUDA."""
    values = [y.values for y in (x.median(1), x.nanmedian(1), x.nanmedian(0, keepdim=True), x.kthvalue(2))]
    return *values, x.median(), x.nanmedian(), x[0, 0].median(), large.median(1).values


@case(floats(3, 6), **between((1, 1), (4, 70)))
def medians_of_any_length(x):
    return x.median(1), x.median(), x.kthvalue(1, 0)


@case(AWKWARD_ROWS, LARGE, BYTES)
def running_extremes(x, large, small):
    return x.cummax(1), x.cummin(1), x.flatten().cummin(0), large.cummin(1), small.cummax(1), (small > 200).cummax(1)


@case(floats(2, 9), **between((1, 1), (3, 70)))
def running_extremes_of_any_length(x):
    return x.round().cummax(1), x.cummin(0)


@case(floats(3, 5), **between((1, 1), (4, 9)))
def distinct_values(x):
    labels = (x * 2).long()
    return (
        labels.unique(return_inverse=True, return_counts=True),
        labels.unique_consecutive(return_inverse=True, return_counts=True),
        x.round().abs().unique(),
    )


@case(floats(12, 2))
def distinct_rows(x):
    signs = x.sign()
    return signs.unique(dim=0, return_inverse=True, return_counts=True), signs.t().unique_consecutive(dim=1)


@case(floats(9), **between((1,), (20,)))
def bin_counts(x):
    labels = (x * 2).long().abs()
    return labels.bincount(), labels.bincount(x, minlength=7), labels.byte().bincount(minlength=5)


def _well_conditioned(x):
    """The large entries are off the diagonal, so that the pivots must be looked for."""
    return x + 9 * torch.eye(x.shape[-1], device=x.device).roll(1, 0)


@case(floats(2, 4, 4), **between((1, 4, 4), (5, 4, 4)))
def linear_systems(x):
    a = _well_conditioned(x)
    return torch.linalg.inv(a), torch.linalg.solve(a, x[:, :, :2]), a.det(), torch.linalg.slogdet(a / 5)
