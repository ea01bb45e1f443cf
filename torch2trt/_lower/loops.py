"""The vocabulary for TensorRT's loops."""

from __future__ import annotations

from typing import Any, Callable, List, Sequence

import torch

from .._ir.sizes import Shape
from .._trt import weak_typing
from .arithmetic import cast, gt, reduce_layer, sub, unary
from .layers import Layers, Tensor, storage_dtype

Step = Callable[[List[Tensor], List[Tensor]], Sequence[Tensor]]
_PLAIN_STEPS = 5  # few chains of overlapping boxes are longer
_FIRST_COUNT, _GROWTH = 16, 8


def fixed_point(layers: Layers, start: Tensor, step: Callable[[Tensor], Tensor], most_steps: int) -> Tensor:
    """Applies `step` to floats until they no longer change, which must be so after `most_steps`."""
    if layers.edges_between_fences:
        return _in_counted_rounds(layers, start, step, most_steps)
    loop, inputs = layers.network.add_loop(), (layers.handle(start), layers.handle(cast(layers, True, torch.bool)))
    value, goes_on = map(loop.add_recurrence, inputs)
    before = layers.with_shape(layers.wrap(value.get_output(0), start.dtype), start.shape)
    after = step(before)
    change = _largest_change(layers, before, after)
    value.set_input(1, layers.handle(after))
    goes_on.set_input(1, layers.handle(gt(layers, change, 0.0)))
    limit = loop.add_trip_limit(goes_on.get_output(0), layers.trt.TripLimit.WHILE)
    last = loop.add_loop_output(value.get_output(0), layers.trt.LoopOutput.LAST_VALUE)
    for layer in (value, goes_on, limit, last):
        layers.finish(layer, pin=lambda _: None)  # they compute nothing
    return layers.with_shape(layers.wrap(last.get_output(0), start.dtype), start.shape)


def _in_counted_rounds(layers: Layers, value: Tensor, step: Callable[[Tensor], Tensor], most_steps: int) -> Tensor:
    """For `quirks.CANNOT_BUILD_WHILE_LOOPS_WITH_A_SELECTOR`. Each test waits for the GPU, so most calls make one."""
    for _ in range(_PLAIN_STEPS):
        value = step(value)
    value = _unless_settled(layers, value, step, _FIRST_COUNT, most_steps - _PLAIN_STEPS - 1)
    return step(value)  # RTX fails where it takes a conditional's small result for a shape


def _unless_settled(layers: Layers, value: Tensor, step: Callable[[Tensor], Tensor], count: int, left: int) -> Tensor:
    """If a step changes anything, `count` more follow, and then the same test before a longer loop."""
    if left <= 0:
        return value
    after = step(value)
    goes_on = layers.handle(gt(layers, _largest_change(layers, value, after), 0.0))
    branch = layers.network.add_if_conditional()
    layers.finish(branch.set_condition(goes_on), pin=lambda _: None)
    given = _boundary(layers, branch.add_input(layers.handle(after)), value.dtype, value.shape)
    later = _repeated(layers, given, step, min(count, left))
    sides = _unless_settled(layers, later, step, count * _GROWTH, left - count - 1), layers.identity(given)
    return _boundary(layers, branch.add_output(*map(layers.handle, sides)), value.dtype, value.shape)


def _repeated(layers: Layers, start: Tensor, step: Callable[[Tensor], Tensor], count: int) -> Tensor:
    trips, loop = layers.handle(cast(layers, count, torch.int32)), layers.network.add_loop()
    layers.finish(loop.add_trip_limit(trips, layers.trt.TripLimit.COUNT), pin=lambda _: None)
    value = loop.add_recurrence(layers.handle(start))
    value.set_input(1, layers.handle(step(_boundary(layers, value, start.dtype, start.shape))))
    last = loop.add_loop_output(value.get_output(0), layers.trt.LoopOutput.LAST_VALUE)
    return _boundary(layers, last, start.dtype, start.shape)


def _largest_change(layers: Layers, before: Tensor, after: Tensor) -> Tensor:
    return reduce_layer(layers, "MAX", unary(layers, "ABS", sub(layers, after, before)), range(before.ndim), False)


def scan(layers: Layers, sequences: Sequence[Tensor], starts: Sequence[Tensor], step: Step) -> list[Tensor]:
    """Goes along the first axis of floats. `step(items, states)` gives the next states.

    The results are the first state after each step, and then the last states.
    """
    length, outputs = sequences[0].shape[0], layers.trt.LoopOutput
    count = layers.handle(cast(layers, length, torch.int32))
    loop, first = layers.network.add_loop(), layers.network.num_layers
    layers.finish(loop.add_trip_limit(count, layers.trt.TripLimit.COUNT), pin=lambda _: None)
    items = [_boundary(layers, loop.add_iterator(layers.handle(x)), x.dtype, x.shape[1:]) for x in sequences]
    recurrences = [loop.add_recurrence(layers.handle(x)) for x in starts]
    states = [_boundary(layers, layer, x.dtype, x.shape) for layer, x in zip(recurrences, starts)]
    following = step(items, states)
    for layer, x in zip(recurrences, following):
        layer.set_input(1, layers.handle(x))
    if layers.pins_precisions and all(x.dtype == torch.float16 for x in (*sequences, *starts)):
        weak_typing.pin_loop_in_half(list(map(layers.network.get_layer, range(first, layers.network.num_layers))))
    history = loop.add_loop_output(layers.handle(following[0]), outputs.CONCATENATE, 0)
    history.set_input(1, count)
    lasts = [loop.add_loop_output(layer.get_output(0), outputs.LAST_VALUE) for layer in recurrences]
    return [
        _boundary(layers, history, starts[0].dtype, (length, *starts[0].shape)),
        *(_boundary(layers, layer, x.dtype, x.shape) for layer, x in zip(lasts, starts)),
    ]


def _boundary(layers: Layers, layer: Any, dtype: torch.dtype, shape: Shape) -> Tensor:
    """It computes nothing, and so is not pinned. The cast is for `quirks.MISREPORTS_HALF_IN_LOOPS`."""
    layers.finish(layer, pin=lambda _: None)
    handle = layers.convert(layer.get_output(0), storage_dtype(dtype))
    layers.unconfirmed.append(layers.with_shape(Tensor(dtype, (), handle), shape))
    return layers.unconfirmed[-1]
