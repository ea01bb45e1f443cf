"""Keeps what a trial's ops were given, and goes back over them for the gradient of its peaks.

Each op is differentiated by itself, so one that has no gradient stops only its own. Where the calls do not fit in
memory, the last ones are kept, and the trial is run again for those before them.
"""

from __future__ import annotations

from typing import Any, Callable, Mapping, Optional, Sequence, Tuple, Union

import torch

from .._base.autocast import without_autocast
from .._base.trees import leaves, replace_leaves
from .._capture.isolation.indices import check_indices
from .._ir.graph import Node, Value, call_op
from .._ir.ops import KERNELS
from .._ir.quantization import FAKE_QUANTIZATIONS
from .._numerics.eager import unless_eager_rejects
from . import ops

Drawn = Union[Value, Tuple[Node, Value]]  # an input, a switch, rows from a table, or a checked product's operand
Place = Union[Value, Node]  # a node stands for the scores inside it
Switches = Mapping[Value, Optional[float]]  # each goes from that value to 1, or else over the range that it has
_LEAST_BYTES, _SHARE_OF_THE_FREE = 1 << 28, 0.25
aten = torch.ops.aten
_RESHAPES = aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default, aten.clone.default
_OWN_INVERSES = aten.t.default, aten.transpose.int


class Tape:
    def __init__(self, device: torch.device, switches: Switches) -> None:
        self.switches = switches  # which take the tape's values too, whatever their operands
        self.units: dict[Drawn, torch.Tensor] = {}  # what the trial takes, from -1 to 1
        free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0
        self._most_bytes = max(_LEAST_BYTES, free * _SHARE_OF_THE_FREE)
        self._done: set[Node] = set()
        self.clear()

    def clear(self) -> None:
        self._calls: dict[Node, tuple[Any, Sequence[torch.Tensor], int]] = {}
        self._bytes, self._is_whole = 0, True

    def record(self, node: Node, args: Any, results: Sequence[torch.Tensor]) -> None:
        if node in self._done:
            return
        copies = [tensor for x, tensor in zip(node.inputs, leaves(torch.Tensor, args)) if tensor.dtype != x.dtype]
        size = sum(x.numel() * x.element_size() for x in (*copies, *results))
        self._calls[node], self._bytes = (args, results, size), self._bytes + size
        while self._bytes > self._most_bytes and len(self._calls) > 1:
            self._bytes, self._is_whole = self._bytes - self._calls.pop(next(iter(self._calls)))[2], False

    def gradients(self, weights: Mapping[Place, float], run_again: Callable[[], object]) -> dict[Drawn, torch.Tensor]:
        """Of the weighted sum of the peaks at these places."""
        found: dict[Drawn, torch.Tensor] = {}
        while self._calls:
            node, (args, results, _) = self._calls.popitem()
            self._done.add(node)
            for y, tensor in zip(node.outputs, results):
                if weights.get(y) and tensor.numel():
                    _add(found, y, _at_the_peak(tensor, weights[y]))
            given = [None if y in self.units else found.pop(y, None) for y in node.outputs]
            if weights.get(node) or any(each is not None for each in given):
                own = _of_operands(node, args, given, weights.get(node, 0.0))
                own += _of_masks(node, args, given[0], self.switches)
                for x, gradient in _past_plateaus(node, args, given[0], own):
                    _add(found, (node, x) if (node, x) in self.units else x, gradient.nan_to_num(0.0, 0.0, 0.0))
            if not self._calls and not self._is_whole:
                run_again()
        self._done.clear()
        return {key: found[key] for key, unit in self.units.items() if key in found and found[key].shape == unit.shape}


def _add(found: dict[Drawn, torch.Tensor], key: Drawn, gradient: torch.Tensor) -> None:
    found[key] = found[key] + gradient if key in found and found[key].shape == gradient.shape else gradient


def _at_the_peak(x: torch.Tensor, weight: float) -> torch.Tensor:
    values = x.flatten().nan_to_num(0.0, 0.0, 0.0)
    place = values.abs().argmax(0, keepdim=True)  # an index with no axis would wait for the GPU
    slope = values.gather(0, place).sign_().mul_(weight)
    return values.zero_().scatter_(0, place, slope).view(x.shape)


def _past_plateaus(
    node: Node, args: Any, given: torch.Tensor | None, own: list[tuple[Value, torch.Tensor]]
) -> list[tuple[Value, torch.Tensor]]:
    """A rounding, a detach or a saturated activation has no slope at all, though its result follows its operand."""
    may_be_flat = node.op_name in ops.WITH_PLATEAUS or node.op in FAKE_QUANTIZATIONS or node.kwargs.get("rounding_mode")
    if given is None or not may_be_flat:
        return own
    x = node.args[0]
    if not isinstance(x, Value) or x.constant is not None or args[0].shape != given.shape:
        return own
    slope = next((gradient for operand, gradient in own if operand is x), torch.zeros_like(given))
    return [(x, torch.where(slope.any(), slope, given)), *(pair for pair in own if pair[0] is not x)]


def _of_masks(
    node: Node, args: Any, given: torch.Tensor | None, switches: Switches
) -> list[tuple[Value, torch.Tensor]]:
    """A mask's slope is what its other answer changes."""
    masks = {x: axes for x, axes in ops.choosing(node).items() if x in switches} if switches else {}
    if given is None or not masks:
        return []
    found, operands = [], dict(zip(leaves(Value, node.args), leaves(torch.Tensor, args)))

    def result(mask: Value, answer: bool) -> torch.Tensor:
        tensors = {**operands, mask: torch.full_like(operands[mask], answer)}
        changed = replace_leaves(torch.Tensor, [tensors[x] for x in leaves(Value, node.args)], args)
        return call_op(node, changed, node.kwargs)[0].float()

    for x, axes in masks.items():
        with unless_eager_rejects():
            slope, shape = (given * (result(x, True) - result(x, False))).nan_to_num_(), operands[x].shape
            found.append((x, slope.sum_to_size((*shape, *[1] * axes)).reshape(shape)))
    return found


def _of_operands(
    node: Node, args: Any, given: Sequence[torch.Tensor | None], of_scores: float
) -> list[tuple[Value, torch.Tensor]]:
    """Integers count as numbers too, unless they say where to read."""
    values, held = leaves(Value, node.args), ops.steering(node)
    varied = [n for n, x in enumerate(values) if x.constant is None and x.dtype != torch.bool and x not in held]
    if not varied or ops.is_opaque(node):
        return []
    if node.op_name == "_to_copy":
        return [(values[0], each) for each in given if each is not None]
    if node.op in (*_RESHAPES, *_OWN_INVERSES) and given[0] is not None and args[0].is_floating_point():
        with unless_eager_rejects():  # half of a transformer's ops, and autograd takes ten times as long
            slope = given[0].to(args[0].dtype)
            return [(values[0], slope.reshape(args[0].shape) if node.op in _RESHAPES else node.op(slope, *args[1:]))]
    with unless_eager_rejects(TypeError), without_autocast():
        check_indices(node.op, args, node.kwargs)  # on a side of a branch that is not taken, they may be anything
        if node.op_name == "convolution" and varied == [0]:  # this spares computing it again
            wanted = [True, False, False]
            return [(values[0], torch.ops.aten.convolution_backward(given[0], *args[:2], None, *args[3:], wanted)[0])]
        with torch.inference_mode(False), torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            tensors = [x.clone() if x.is_inference() else x.detach() for x in leaves(torch.Tensor, args)]
            for n in varied:
                tensors[n] = (tensors[n] if tensors[n].is_floating_point() else tensors[n].float()).requires_grad_()
            args = replace_leaves(torch.Tensor, tensors, args)
            kernel = KERNELS.get(node.op)
            results = leaves(torch.Tensor, kernel(*args, **node.kwargs)) if kernel else call_op(node, args, node.kwargs)
            pairs = [(y, each.to(y.dtype)) for y, each in zip(results, given) if each is not None and y.requires_grad]
            if of_scores and node.op_name == "attention":
                score = ops.largest_score(args[0], args[1], args[5])
                pairs.append((score, torch.full_like(score, of_scores)))
            ends, seeds = [y for y, _ in pairs], [each for _, each in pairs]
            found = torch.autograd.grad(ends, [tensors[n] for n in varied], seeds, allow_unused=True) if pairs else ()
        return [(values[n], gradient) for n, gradient in zip(varied, found) if gradient is not None]
    return []
