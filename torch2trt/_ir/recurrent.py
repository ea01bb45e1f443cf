"""The ops that stand for `nn.RNN`, `nn.GRU` and `nn.LSTM`. Their sequences are [time, batch, feature].

torch would unroll such a layer, or hand it to cuDNN or oneDNN, by device and dtype. A `kind` is the name of torch's
function: "rnn_tanh", "rnn_relu", "gru" or "lstm". The states are the hidden one and, for an LSTM, the cell's.
"""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from .ops import define

KINDS = {name: getattr(torch, name) for name in ("rnn_tanh", "rnn_relu", "gru", "lstm")}


def split_gates(x: Tensor, count: int) -> Sequence[Tensor]:
    """torch's own cells use `unsafe_chunk`, which cannot be traced with dynamic shapes."""
    return x.unsafe_split(x.shape[-1] // count, x.ndim - 1)


def lstm_step(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    admit, keep, fresh, show = split_gates(gates, 4)
    admit, keep, fresh, show = admit.sigmoid(), keep.sigmoid(), fresh.tanh(), show.sigmoid()
    cell = keep * cell + admit * fresh
    return show * cell.tanh(), cell


def gru_step(given: Sequence[Tensor], own: Sequence[Tensor], hidden: Tensor) -> Tensor:
    """The three gates' terms from the input, and those from the state."""
    reset = (own[0] + given[0]).sigmoid()
    keep = (own[1] + given[1]).sigmoid()
    fresh = (given[2] + own[2] * reset).tanh()
    return (hidden - fresh) * keep + fresh


def _by_torch(
    x: Tensor, states: list[Tensor], weights: list[Tensor], lengths: Any, kind: str, has_biases: bool, directions: int
) -> list[Tensor]:
    states = [state.contiguous() for state in states]  # as cuDNN demands
    start = states if kind == "lstm" else states[0]
    settings = start, weights, has_biases, len(states[0]) // directions, 0.0, False, directions == 2
    if lengths is None:
        return list(KINDS[kind](x, *settings, False))
    rows, batch_sizes = torch._pack_padded_sequence(x, lengths.cpu(), False)
    rows, *ends = KINDS[kind](rows, batch_sizes, *settings)
    return [torch._pad_packed_sequence(rows, batch_sizes, False, 0.0, len(x))[0], *ends]


def _like(*tensors: Tensor) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in tensors]


# A whole stack of layers, with torch's own arguments. It gives the outputs, which are 0 beyond each sequence's length,
# and the last states. It runs eager's kernel, since a recurrence can magnify any other rounding.
RECURRENT = define(
    "recurrent(Tensor x, Tensor[] states, Tensor[] weights, Tensor? lengths, str kind, bool has_biases, "
    "int directions) -> Tensor[]",
    _by_torch,
    lambda x, states, *rest: [x.new_empty([*x.shape[:2], rest[-1] * states[0].shape[2]]), *_like(*states)],
)


def step_by_step(
    terms: Tensor, states: list[Tensor], mask: Any, kind: str, bias: Any, projection: Any, weight: Tensor
) -> list[Tensor]:
    outputs = []
    for time, given in enumerate(terms):
        own = states[0] @ weight if bias is None else states[0] @ weight + bias
        if kind == "lstm":
            hidden, cell = lstm_step(given + own, states[1])
            after = [hidden if projection is None else hidden @ projection, cell]
        elif kind == "gru":
            after = [gru_step(split_gates(given, 3), split_gates(own, 3), states[0])]
        else:
            after = [(given + own).tanh() if kind == "rnn_tanh" else (given + own).relu()]
        states = after if mask is None else [new.where(mask[time], old) for new, old in zip(after, states)]
        outputs.append(states[0])
    return [torch.stack(outputs), *states]


# The part of one layer that must be a loop. `terms` are the input's share of the gates, as [time, direction, batch,
# gate], with each direction in its own order of time. The states stand still where `mask` is false.
RECURRENCE = define(
    "recurrence(Tensor terms, Tensor[] states, Tensor? mask, str kind, Tensor? bias, Tensor? projection, "
    "Tensor weight) -> Tensor[]",
    step_by_step,
    lambda terms, states, *_: [terms.new_empty([terms.shape[0], *states[0].shape]), *_like(*states)],
)


def packable(lengths: Tensor, most: int) -> Tensor:
    """Made-up lengths become ones that eager can pack: from 1 to `most`, and never rising."""
    return lengths.clamp(1, most).cummin(0).values


# Gives the lengths, and has the engine's call fail unless they could be packed as they are.
PACKABLE = define("packable(Tensor lengths, SymInt most) -> Tensor", packable, lambda lengths, _: _like(lengths)[0])
