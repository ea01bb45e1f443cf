"""A stable sort of any length and dtype, made of comparisons, so that it leans on no rule for ties.

It merges sorted runs several at a time. Each element's new place is the number of elements that go before it, which
one binary search in each run finds.
"""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from torch2trt._lower.layers import storage_dtype

from .._vocabulary import Dim, Net, Size, Tensor, ceil_div

_COMPARISONS = 1 << 24  # up to this many, comparing every pair of a run at once beats merging
_SHORTEST_RUN = 32
_RUNS_PER_MERGE = 8


def padded(net: Net, rows: Tensor, length: Dim, value: float) -> Tensor:
    count, old_length = rows.shape
    if length == old_length:
        return rows
    filler = net.cast(value, rows.dtype)
    if not isinstance(length - old_length, Size):
        return net.with_shape(net.concat([rows, net.expand(filler, [count, length - old_length])], 1), [count, length])
    positions = net.positions(length)
    return net.where(net.lt(positions, old_length), net.take(rows, 1, net.minimum(positions, old_length - 1)), filler)


def stable_order(net: Net, rows: Tensor, descending: bool) -> Tensor:
    """The indices that sort each row, with NaN above infinity."""
    count, length = rows.shape
    if descending:  # reversing before and after keeps equal values in their order
        backwards = net.sub(length - 1, net.positions(length))
        rising = stable_order(net, net.take(rows, 1, backwards), descending=False)
        return net.sub(length - 1, net.take(rising, 1, backwards))
    keys = net.cast(rows, torch.int32) if rows.dtype == torch.uint8 else rows
    longest = net.extremes(length)[1]
    affordable = _COMPARISONS // (net.extremes(count)[1] * longest)
    run, ways = 1, longest if affordable >= longest else max(1 << max(affordable.bit_length() - 1, 0), _SHORTEST_RUN)
    order: Tensor | None = None
    while order is None or run < longest:
        ways = min(ways, -(-longest // run))
        sources = _merge(net, keys, run, ways)
        keys, order = net.gather(keys, 1, sources), sources if order is None else net.gather(order, 1, sources)
        run, ways = run * ways, _RUNS_PER_MERGE
    return order


def _merge(net: Net, keys: Tensor, run: int, ways: int) -> Tensor:
    """Where each element comes from once sorted runs of length `run` are merged, `ways` at a time."""
    count, length = keys.shape
    span = run * ways
    groups = ceil_div(length, span)
    # Padding ties with the greatest value, and stays behind it because the merge is stable.
    greatest = math.nan if keys.dtype.is_floating_point else torch.iinfo(storage_dtype(keys.dtype)).max
    runs = net.reshape(padded(net, keys, groups * span, greatest), [count * groups, ways, run])
    places = net.sum(replace(_counts_before(net, runs, ways, run), limit=run), [1], keepdim=False)
    positions = net.reshape(net.expand(net.positions(groups * span), [count, groups * span]), places.shape)
    sources = net.scatter(net.expand(net.cast(0, torch.int32), places.shape), 1, places, positions)
    return net.narrow(net.reshape(sources, [count, groups * span]), 1, 0, length)


def _counts_before(net: Net, runs: Tensor, ways: int, run: int) -> Tensor:
    """[group, run, element of the group]: how many of that run's elements go before that element."""
    own = net.reshape(runs, [runs.shape[0], 1, ways * run])
    positions = net.reshape(net.positions(ways * run), [1, 1, ways * run])
    own_run, offset = net.divmod(positions, net.cast(run, torch.int32))
    other_run = net.reshape(net.positions(ways), [1, ways, 1])
    is_earlier = net.lt(other_run, own_run)

    def goes_before(other: Tensor) -> Tensor:
        is_tied = net.logical("AND", is_earlier, net.eq(other, own))
        return net.cast(net.logical("OR", net.lt(other, own), is_tied), torch.int32)

    counts = None
    for stride in [*(run >> shift for shift in range(1, run.bit_length())), 1]:
        if counts is None:
            counts = net.mul(goes_before(net.narrow(runs, 2, stride - 1, 1)), stride)
        else:
            counts = net.add(counts, net.mul(goes_before(net.gather(runs, 2, net.add(counts, stride - 1))), stride))
    assert counts is not None
    if runs.dtype.is_floating_point:
        numbers = net.sub(run, net.sum(net.cast(net.isnan(runs), torch.int32), [2], keepdim=True))
        counts = net.where(net.isnan(own), net.where(is_earlier, run, numbers), counts)
    return counts if run == 1 else net.where(net.eq(other_run, own_run), offset, counts)
