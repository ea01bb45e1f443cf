"""Whether an op may go through a plugin: only if that pays, and the library passes a probe on this machine."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Iterator, Sequence

import torch

from torch2trt import _trt
from torch2trt._base.errors import ConversionError, warn_caller
from torch2trt._build.probes import Assumption, Probe, first_doubt, tried_on
from torch2trt._ir.environment import Environment
from torch2trt._ir.sizes import Dim, Size, evaluate
from torch2trt._trt.plugins import library, specification
from torch2trt._trt.plugins.settings import FILTERS, SOFTMAX, Argmax, Layer, Nms, Resize, ResizeArgmax, Settings, TopK

from . import layer_probe, nms_probe
from ._vocabulary import Net, Tensor

# Below this, layers take the time of their launches, and a plugin saves microseconds on any GPU.
LEAST_WORK = 250_000
# Layers set memory aside for the largest shapes, and those of a resize refuse a dynamic length from 2**23.
LEAST_PEAK_WORK = 8_000_000
_SCORES = 1, 6, 5, 9  # the shape of the resizing probes' input


def obstacle(env: Environment, kind: type[Settings], work: Sequence[Dim] | None) -> str | None:
    """Why the op must take layers, or None. The library is built here, when the first op needs it.

    The product of `work` is the number of values that layers would visit. None says that any size is worth a plugin.
    """
    if env.options.plugins is False:
        return "plugins=False was passed"
    if not (env.is_for_this_gpu and _trt.has_plugins()):
        return f"{_trt.version()} has no plugins"
    is_forced = env.options.plugins or (env.options.resize == "plugin" and issubclass(kind, Resize))
    if not is_forced and work is not None and _is_small(env, work):
        return "a plugin would gain too little at this size"
    try:
        digest = library.load([kind.name]).digest
    except library.Unavailable as reason:
        if is_forced and not library.is_loadable():  # an earlier version's library may lack only this plugin
            argument = "plugins=True" if env.options.plugins else 'resize="plugin"'
            raise ConversionError(f"{argument} was passed, but {reason}.") from reason
        _tell_once(str(reason))
        return str(reason)
    return first_doubt(env, [assumption(kind, digest)])


def runs_here(kind: type[Settings]) -> bool:
    """The layers' kernels need Ampere's tensor cores."""
    return not issubclass(kind, Layer) or (_trt.has_gpu() and torch.cuda.get_device_capability() >= (8, 0))


def _is_small(env: Environment, work: Sequence[Dim]) -> bool:
    """A length that only a user's layer knows may be any."""
    if any(isinstance(length, Size) and not length.axes <= env.greatest_lengths.keys() for length in work):
        return False
    usual, peak = (
        math.prod(float(evaluate(length, lengths)) for length in work)
        for lengths in ({**env.greatest_lengths, **env.usual_lengths}, env.greatest_lengths)
    )
    return usual < LEAST_WORK and peak < LEAST_PEAK_WORK


def note(net: Net, reason: str) -> None:
    net.note_route("plugin", f"{reason}, and the plugin was probed on {tried_on(net.env)}")


def assumption(kind: type[Settings], digest: str) -> Assumption:
    return Assumption(f"{kind.name} of the library {digest} gives eager's results", functools.partial(_probe, kind))


@functools.lru_cache(maxsize=None)
def _tell_once(reason: str) -> None:
    warn_caller(
        "torch2trt goes on with TensorRT's layers. Its plugins would run part of this model faster, "
        f"but {reason}\nPass plugins=False to do without them and this message."
    )


def _forms(kind: type[Settings], is_half: bool) -> Iterator[Settings]:
    """Sizes are chosen so that labels do not hang on the last bit, which another build of torch may round otherwise."""
    enlarge = Resize(is_half, FILTERS.index("linear"), False, 0, 40, 36, 0, 0, 0)
    if kind is Resize:
        yield from (replace(enlarge, filter=number, height=3, width=22) for number in range(len(FILTERS)))
    elif kind is ResizeArgmax:
        labels = ResizeArgmax(**vars(enlarge), rounds_scores=is_half)
        yield from (labels, replace(labels, height=5, largest=False))
        yield replace(labels, softmax=SOFTMAX, rounds_softmax=is_half)
    elif kind is Argmax:
        yield from (Argmax(is_half, 0, True, False), Argmax(is_half, 1, False, True))
    else:
        yield from (TopK(is_half, 70, True), TopK(is_half, 5000, False))


def _probe(kind: type[Settings]) -> Probe:
    if issubclass(kind, Layer):
        return layer_probe.probe(kind)
    if kind is Nms:
        return nms_probe.probe()
    shape = _SCORES if issubclass(kind, Resize) else (3, 20000)
    generator = torch.Generator().manual_seed(0)
    scores = torch.randint(-4, 4, shape, generator=generator, device="cpu").float() + 200  # so that half makes ties
    spoiled = scores.clone()
    spoiled.view(-1)[[13, 100, 101, 200]] = torch.tensor([torch.nan, torch.inf, -torch.inf, torch.nan], device="cpu")

    def add_layers(net: Net, *inputs: Tensor) -> list[Tensor]:
        return [y for x in inputs for form in _forms(kind, x.dtype == torch.float16) for y in net.plugin(form, x)]

    def is_right(inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> bool:
        forms = [(form, x) for x in inputs for form in _forms(kind, x.dtype == torch.float16)]
        wanted = [y for form, x in forms for y in specification.results(form, x)]
        tolerances = {torch.float32: 1e-5, torch.float16: 1e-3} if kind is Resize else {}
        return all(
            a.shape == b.shape and torch.allclose(a, b, tolerances.get(a.dtype, 0), 0, equal_nan=True)
            for a, b in zip(outputs, wanted)
        )

    # Builds of torch differ in the taps of weight 0 at the ends of a filter, so a resize is given only numbers.
    return Probe(add_layers, [[x, x.half()] for x in ([scores] if kind is Resize else [scores, spoiled])], is_right)
