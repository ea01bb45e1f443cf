"""Recurrent layers, their cells, and packed sequences."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...._base.autocast import autocast_dtype
from ...._base.trees import leaves, map_leaves
from ...._ir.recurrent import KINDS, PACKABLE, RECURRENT, gru_step, lstm_step, split_gates
from ..symbols import Symbols

_SELECT = torch.ops.aten.select.int
MIXED_BY_AUTOCAST = (
    "The captured graph differs from eager. CPU autocast can mix dtypes within each step of this recurrent layer, "
    "which capture cannot follow."
)
MIXED_ADVICE = 'Call it on float32 tensors, inside `with torch.autocast("cpu", enabled=False)`. Or remove the autocast.'


def _as_under_autocast(x: Tensor, *others: Any) -> Any:
    if not (x.is_cuda and torch.is_autocast_enabled()):
        return x, *others
    return map_leaves(Tensor, lambda tensor: tensor.to(torch.get_autocast_gpu_dtype()), (x, *others))


def is_under_cpu_autocast(x: Tensor) -> bool:
    return x.device.type == "cpu" and x.dtype != torch.float64 and autocast_dtype("cpu") is not None


def _as_under_cpu_autocast(kind: str, is_packed: bool, x: Tensor, states: list[Tensor], weights: list[Tensor]) -> Any:
    """It casts all of oneDNN's LSTM. In other layers it casts only the products, so gated states keep their dtype."""
    is_whole = kind == "lstm" and not is_packed and states[0].shape[2] == states[1].shape[2]
    dtype = autocast_dtype("cpu") if is_whole or kind.startswith("rnn") else states[0].dtype
    return map_leaves(Tensor, lambda tensor: tensor.to(dtype), (x, states, weights))


def _as_when_fused(*tensors: Tensor) -> list[Tensor]:
    """CUDA's cells compute their gates in float32, where half would round 0.9999 to 1."""
    return [x.float() if x.is_cuda and x.dtype == torch.float16 else x for x in tensors]


def lstm_cell(input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None) -> Any:
    """As on the CPU. On CUDA, torch has a fused op for each cell."""
    x, (hidden, cell), of_input, of_state = _as_under_autocast(input, hx, (w_ih, b_ih), (w_hh, b_hh))
    own, given, wide = _as_when_fused(F.linear(hidden, *of_state), F.linear(x, *of_input), cell)
    ends = lstm_step(own + given, wide)
    return ends if wide is cell else tuple(end.to(cell.dtype) for end in ends)


def gru_cell(input: Tensor, hx: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None) -> Any:
    x, hidden, of_input, of_state = _as_under_autocast(input, hx, (w_ih, b_ih), (w_hh, b_hh))
    given = split_gates(_as_when_fused(F.linear(x, *of_input))[0], 3)
    own, wide = _as_when_fused(F.linear(hidden, *of_state), hidden)
    end = gru_step(given, split_gates(own, 3), wide)
    return end if wide is hidden else end.to(hidden.dtype)


def _check_unless_packed(real: Any, layer: Any, input: Tensor, hidden: Any, batch_sizes: Tensor | None) -> None:
    """torch would freeze the size of a packed batch with `int`. `Sequences` holds the states to it instead."""
    if batch_sizes is None:
        real(layer, input, hidden, batch_sizes)


PACKED_CHECKS: list[Any] = [(kind, "check_forward_args", _check_unless_packed) for kind in (nn.RNNBase, nn.LSTM)]


def _layers(kind: str, x: Tensor, lengths: Tensor | None, hx: Any, weights: Any, *settings: Any) -> list[Tensor]:
    has_biases, layers, dropout, is_training, is_bidirectional = settings
    x, states, weights = _as_under_autocast(x, list(hx) if kind == "lstm" else [hx], list(weights))
    if is_under_cpu_autocast(x):
        x, states, weights = _as_under_cpu_autocast(kind, lengths is not None, x, states, weights)
    y, *ends = RECURRENT(x, states, weights, lengths, kind, bool(has_biases), 1 + bool(is_bidirectional))
    is_random = is_training and dropout and layers > 1
    return [torch.dropout(z, dropout, True) if is_random else z for z in (y, *ends)]  # so that it is refused as such


@dataclass
class _Packing:
    """Which steps of a padded batch a packed sequence holds."""

    batch_sizes: Tensor  # held, so that its id stays its own
    lengths: Tensor
    mask: Tensor  # [time, batch]
    is_reached: Tensor  # [time], by the longest sequence


class Sequences:
    """Packed rows are traced as `padded[mask]`, so a model may do with them what it can with any such rows.

    Recurrent layers work on the padded batch that the rows were taken from. So usually nothing reads the rows, and the
    engine never packs.
    """

    def __init__(self, symbols: Symbols) -> None:
        self._symbols = symbols
        self._packings: dict[int, _Packing] = {}
        self._sources: dict[tuple[int, int, int], tuple[Tensor, Tensor]] = {}  # rows, and their padded batch

    def replacements(self, get_item: Callable[..., Any]) -> dict[Any, Callable[..., Any]]:
        return {
            **{function: partial(self._recurrent, kind) for kind, function in KINDS.items()},
            torch.lstm_cell: lstm_cell,
            torch.gru_cell: gru_cell,
            torch._pack_padded_sequence: self._pack,
            torch._pad_packed_sequence: self._pad,
            Tensor.__getitem__: partial(self._pick, get_item),
            _SELECT: partial(self._pick, _SELECT),  # in a saved program
        }

    def _recurrent(self, kind: str, x: Tensor, *args: Any) -> Any:
        if isinstance(args[0], Tensor) and not args[0].is_floating_point():
            packing = self._packing(args[0])
            with self._symbols.as_the_models():
                if any(state.shape[1] != packing.lengths.shape[0] for state in leaves(Tensor, args[1])):
                    raise RuntimeError("The states and the packed sequences differ in number.")
            y, *ends = _layers(kind, self._padded(x, packing), packing.lengths.to(x.device), *args[1:])
            return self._rows(y, packing), *ends
        *args, is_batch_first = args  # type: ignore[assignment]
        y, *ends = _layers(kind, x.transpose(0, 1) if is_batch_first else x, None, *args)
        return y.transpose(0, 1) if is_batch_first else y, *ends

    def _pack(self, input: Tensor, lengths: Tensor, batch_first: bool) -> Any:
        x = (input.transpose(0, 1) if batch_first else input).clone()  # the model may yet write to its own
        lengths = PACKABLE(lengths.expand(x.shape[1]), x.shape[0])
        mask = _mask(lengths.to(x.device), x.shape[0])
        is_reached = mask[:, 0]
        packing = _Packing(mask.sum(1)[is_reached].cpu(), lengths, mask, is_reached)
        self._packings[id(packing.batch_sizes)] = packing
        return self._rows(x, packing), packing.batch_sizes

    def _pad(self, data: Tensor, batch_sizes: Tensor, batch_first: bool, padding_value: Any, total_length: Any) -> Any:
        packing, size = self._packing(batch_sizes), self._symbols.size
        x, lengths, longest = self._padded(data, packing), packing.lengths, batch_sizes.shape[0]
        if size(total_length) == size(longest):
            x = x[packing.is_reached]
        else:
            if isinstance(is_too_short := total_length < longest, torch.SymBool):
                # `pad_packed_sequence` has asked this, only to raise an error. The engine checks it instead.
                self._symbols.guards.pop((is_too_short.node.expr, True), None)
            if size(total_length) != size(x.shape[0]):
                lengths = PACKABLE(lengths, total_length)
                x = F.pad(x, [0, 0] * (x.ndim - 1) + [0, total_length - x.shape[0]])
        mask = _mask(lengths.to(x.device), x.shape[0])
        x = torch.where(mask[(..., *[None] * (x.ndim - 2))], x, x.new_full((), padding_value))
        return x.transpose(0, 1) if batch_first else x, lengths.clone()

    def _pick(self, pick: Callable[..., Any], x: Tensor, *where: Any, **named: Any) -> Any:
        """A layer reads the size of the batch from `batch_sizes[0]`. No sequence is empty, so that is no value."""
        if id(x) in self._packings and where and not named and all(type(n) is int and n == 0 for n in where):
            return self._packings[id(x)].lengths.shape[0]
        return pick(x, *where, **named)

    def _packing(self, batch_sizes: Tensor) -> _Packing:
        if id(batch_sizes) not in self._packings:  # unless they are constant, this stops the capture and says why
            mask = _mask(batch_sizes, int(batch_sizes[0])).t()
            self._packings[id(batch_sizes)] = _Packing(batch_sizes, mask.sum(0), mask, mask[:, 0])
        return self._packings[id(batch_sizes)]

    def _rows(self, padded: Tensor, packing: _Packing) -> Tensor:
        rows = padded[packing.mask]
        self._sources[id(rows), rows._version, id(packing)] = rows, padded
        return rows

    def _padded(self, rows: Tensor, packing: _Packing) -> Tensor:
        if source := self._sources.get((id(rows), rows._version, id(packing))):
            return source[1]
        return rows.new_zeros([*packing.mask.shape, *rows.shape[1:]]).index_put([packing.mask], rows)


def _mask(lengths: Tensor, most: Any) -> Tensor:
    return torch.arange(most, device=lengths.device)[:, None] < lengths
