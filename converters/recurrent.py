"""`nn.RNN`, `nn.GRU` and `nn.LSTM`. Each layer is one loop, in which both directions run side by side.

The input's share of the gates needs no state, so it is one large product before the loop.
"""

from __future__ import annotations

from typing import Any, Sequence

import torch

from torch2trt._ir.recurrent import PACKABLE, RECURRENCE, RECURRENT
from torch2trt._ir.registry import decomposition
from torch2trt._trt import quirks

from ._vocabulary import Dim, Net, Precision, Tensor, converter
from .activation import relu, sigmoid, tanh
from .non_finite import weighted_sums
from .padding import padded_along

_LEAST_DEPTH = 8


@decomposition(RECURRENT)
def layer_by_layer(
    x: torch.Tensor,
    states: Sequence[torch.Tensor],
    weights: Sequence[torch.Tensor],
    lengths: torch.Tensor | None,
    kind: str,
    has_biases: bool,
    directions: int,
) -> list[torch.Tensor]:
    steps, batch = x.shape[:2]
    size = len(weights) // len(states[0])
    cells = [weights[start : start + size] for start in range(0, len(weights), size)]
    mask = masks = None
    if lengths is not None:  # backwards, the padding comes first, and the states wait for the sequence's last step
        mask = (torch.arange(steps, device=x.device)[:, None] < lengths.to(x.device))[..., None]
        x, masks = x.where(mask, 0.0), torch.stack([_in_order(mask, way) for way in range(directions)], 1)
    is_dynamic = any(isinstance(length, torch.SymInt) for length in (steps, batch))
    projects_outside = size % 2 and is_dynamic and quirks.ABORTS_ON_PROJECTIONS_IN_LOOPS
    ends = []
    for first in range(0, len(cells), directions):
        own = cells[first : first + directions]
        terms = [_input_terms(_in_order(x, way), cell, kind, has_biases) for way, cell in enumerate(own)]
        y, *last = (_projected_outside if projects_outside else RECURRENCE)(
            torch.stack(terms, 1),
            [state[first : first + directions].expand(directions, batch, -1) for state in states],
            masks,
            kind,
            torch.stack([cell[3][None] for cell in own]) if has_biases and kind == "gru" else None,
            torch.stack([cell[-1].t() for cell in own]) if size % 2 else None,
            torch.stack([cell[1].t() for cell in own]),
        )
        x = torch.cat([_in_order(y[:, way], way) for way in range(directions)], 2)
        ends.append(last)
    return [x if mask is None else x.where(mask, 0.0), *map(torch.cat, zip(*ends))]


def _projected_outside(
    terms: torch.Tensor, states: Any, mask: Any, kind: str, bias: Any, projection: Any, weight: torch.Tensor
) -> list[torch.Tensor]:
    """The loop carries the hidden state as it is before its projection. The given one joins the first step's terms."""
    hidden, cell = states
    times = torch.arange(terms.shape[0], device=terms.device).view(-1, 1, 1, 1)
    first = 0 if mask is None else torch.where(mask, times, terms.shape[0]).amin(0)
    terms = terms + torch.where(times == first, hidden.bmm(weight), 0.0)
    y, hidden, cell = RECURRENCE(terms, [torch.zeros_like(cell), cell], mask, kind, None, None, projection.bmm(weight))
    rows = y.transpose(0, 1).flatten(1, 2).bmm(projection)
    return [rows.unflatten(1, (y.shape[0], y.shape[2])).transpose(0, 1), hidden.bmm(projection), cell]


def _in_order(x: torch.Tensor, direction: int) -> torch.Tensor:
    return x.flip(0) if direction else x


def _input_terms(x: torch.Tensor, cell: Sequence[torch.Tensor], kind: str, has_biases: bool) -> torch.Tensor:
    """With the state's bias too, but for a GRU's, which its reset gate scales."""
    rows, weight = x.flatten(0, 1), cell[0].t()
    terms = (
        torch.addmm(cell[2] if kind == "gru" else cell[2] + cell[3], rows, weight) if has_biases else rows.mm(weight)
    )
    return terms.view(*x.shape[:2], weight.shape[1])


@converter(RECURRENCE, precision=Precision.HALF)
def recurrence(
    net: Net,
    terms: Tensor,
    starts: Sequence[Tensor],
    mask: Tensor | None,
    kind: str,
    bias: Tensor | None,
    projection: Tensor | None,
    weight: Tensor,
) -> list[Tensor]:
    def times(x: Tensor, matrix: Tensor) -> Tensor:
        return weighted_sums(net, x, matrix, None, lambda a, b, _: _product(net, a, b))

    def step(items: list[Tensor], states: list[Tensor]) -> list[Tensor]:
        own = net.add(times(states[0], weight), bias) if bias else times(states[0], weight)
        if kind == "lstm":
            hidden, cell = _lstm(net, net.add(items[0], own), states[1])
            after = [times(hidden, projection) if projection else hidden, cell]
        elif kind == "gru":
            after = [_gru(net, items[0], own, states[0])]
        else:
            after = [(tanh if kind == "rnn_tanh" else relu)(net, net.add(items[0], own))]
        if mask is None:
            return after
        is_running = net.gt(items[1], 0.5)
        return [net.where(is_running, new, old) for new, old in zip(after, states)]

    return net.scan([terms, net.cast(mask, terms.dtype)] if mask else [terms], starts, step)


def _product(net: Net, rows: Tensor, matrix: Tensor) -> Tensor:
    lacking = _LEAST_DEPTH - net.extremes(matrix.shape[1])[0]
    if rows.shape[1] == 1 and lacking > 0 and quirks.COMPILES_TINY_LOOPS_SLOWLY:
        rows, matrix = padded_along(net, rows, 2, 0, lacking), padded_along(net, matrix, 1, 0, lacking)
    return net.matmul(rows, matrix)


def _gates(net: Net, x: Tensor, count: int) -> list[Tensor]:
    width = x.shape[2] // count
    return [net.narrow(x, 2, number * width, width) for number in range(count)]


def _lstm(net: Net, gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    admit, keep, fresh, show = _gates(net, gates, 4)
    cell = net.add(net.mul(sigmoid(net, keep), cell), net.mul(sigmoid(net, admit), tanh(net, fresh)))
    return net.mul(sigmoid(net, show), tanh(net, cell)), cell


def _gru(net: Net, of_input: Tensor, of_state: Tensor, hidden: Tensor) -> Tensor:
    given, own = _gates(net, of_input, 3), _gates(net, of_state, 3)
    reset, keep = (sigmoid(net, net.add(given[number], own[number])) for number in (0, 1))
    fresh = tanh(net, net.add(given[2], net.mul(reset, own[2])))
    return net.add(net.mul(net.sub(hidden, fresh), keep), fresh)


@converter(PACKABLE)
def packable(net: Net, lengths: Tensor, most: Dim) -> Tensor:
    safe = net.clip(lengths, 1, most)
    net.fail_where(net.ne(lengths, safe), "A sequence's length is 0, or more than the steps that there is room for,")
    earlier = net.take(lengths, 0, net.maximum(net.sub(net.positions(lengths.shape[0]), 1), 0))
    net.fail_where(net.gt(lengths, earlier), "The lengths are not in falling order, which needs enforce_sorted=False,")
    return net.as_indices(safe, most + 1)
