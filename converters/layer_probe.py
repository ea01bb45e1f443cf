"""What each of our layers' plugins must get right on this machine before it is used."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Sequence

import torch

from torch2trt._build.probes import Probe
from torch2trt._trt.plugins import layer_specification
from torch2trt._trt.plugins.settings import ACTIVATIONS, Attention, Convolving, Depthwise, Layer, LayerNorm, Product

from ._vocabulary import Net, Tensor, noise

_HALF, _FLOAT = torch.float16, torch.float32
_WINDOW: dict[str, Any] = {"vertical_length": 3, "horizontal_length": 3, "vertical_stride": 2, "horizontal_padding": 1}
_WINDOW.update(gives_image=True, activation=ACTIVATIONS.index("silu"), gain=2.0)
_IMAGE, _ROWS = (2, 16, 9, 7), (2, 70, 16)
# Each call's settings, and the shapes of its operands.
_CALLS: list[tuple[Layer, list[tuple[int, ...]]]] = [
    (Product(images=0b11, floats=0b1100, **_WINDOW, channels=32), [_IMAGE, _IMAGE, (24, 288), (24,)]),
    (Product(images=0b1, floats=0b110, **_WINDOW, channels=64), [(1, 64, 41, 40), (96, 576), (96,)]),
    (Product(floats=0b111, **_WINDOW, channels=3, is_planar=True), [(2, 3, 9, 7), (24, 32), (24,)]),
    (
        Product(floats=0b1110, gives_half=False, gives_float=True, channels=16, has_shortcut=True),
        [_ROWS, _ROWS, (16, 16), (16,)],
    ),
    (Depthwise(images=0b1, floats=0b110, **_WINDOW), [_IMAGE, (3, 3, 16), (16,)]),
    (LayerNorm(floats=0b111, gives_float=True, epsilon=1e-5), [_ROWS, (16,), (16,)]),
    (LayerNorm(images=0b1, floats=0b110, epsilon=1e-5), [_IMAGE, (16,), (16,)]),
    (Attention(floats=0b1000, heads=2, key_channel=16), [_ROWS, (2, 70, 32), _ROWS, (2, 1, 1, 70)]),
]


def _operand(settings: Layer, place: int, shape: tuple[int, ...]) -> torch.Tensor:
    x = noise(shape, _HALF).roll(place) - 0.5
    if isinstance(settings, Convolving) and place == settings.inputs - 1:
        return x.view(_FLOAT)
    return x.float() if settings.floats >> place & 1 else x


def _call(settings: Layer, shapes: Sequence[tuple[int, ...]]) -> tuple[Layer, list[torch.Tensor]]:
    count = len(shapes) - (not isinstance(settings, Attention))
    settings = replace(settings, inputs=count)
    inputs = [_operand(settings, place, shape) for place, shape in enumerate(shapes)]
    if count < len(shapes):
        inputs[-2:] = [layer_specification.joined(*inputs[-2:])]
    return replace(settings, floats=settings.floats % 2**count), inputs


def probe(kind: type[Layer]) -> Probe:
    calls = [_call(settings, shapes) for settings, shapes in _CALLS if type(settings) is kind]
    given = [x for _, own in calls for x in own]

    def each_call(inputs: Sequence[Any]) -> list[tuple[Layer, list[Any]]]:
        rest = iter(inputs)
        return [(settings, [next(rest) for _ in own]) for settings, own in calls]

    wanted = [layer_specification.results_of_the_plugin(settings, *own) for settings, own in calls]

    def add_layers(net: Net, *inputs: Tensor) -> list[Tensor]:
        pairs = zip(each_call(inputs), wanted)
        return [y for (form, (x, *rest)), like in pairs for y in net.plugin(form, x, (), rest, tuple(like[0].shape))]

    def is_right(inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> bool:
        pairs = zip(outputs, (y for own in wanted for y in own))
        return all(a.shape == b.shape and torch.allclose(a.cpu().float(), b.float(), 2e-3, 1e-3) for a, b in pairs)

    return Probe(add_layers, [given], is_right)
