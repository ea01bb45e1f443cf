"""What `doctor` tries on a GPU: every probe, the five failures, and the checks."""

from __future__ import annotations

import importlib
from functools import partial

import torch

from ... import verify
from ..._build import probes
from ..._trt.plugins import library
from ..._trt.plugins.settings import KINDS
from ...torch2trt import torch2trt
from .. import machine
from . import checks
from .five_failures import five_failures
from .isolation import Trial

# A type checker knows these only by their place in the checkout.
assumptions = importlib.import_module("torch2trt.converters.assumptions")
plugin_routes = importlib.import_module("torch2trt.converters.plugin_routes")


def of_probes() -> list[Trial]:
    claims = [*assumptions.of_layers(torch.float32), *assumptions.of_layers(torch.float16)]
    trials = [Trial(each.claim, partial(_probe, each)) for each in claims]
    try:
        digest = library.load().digest
    except library.Unavailable:
        return trials
    claims = [plugin_routes.assumption(kind, digest) for kind in KINDS.values()]
    return trials + [Trial(each.claim, partial(_plugin_probe, each)) for each in claims]


def of_failures() -> list[Trial]:
    return [Trial(name, partial(_failure, name)) for name in five_failures()]


def of_checks() -> list[Trial]:
    return [Trial(name, check) for name, check in checks.by_name().items()]


def _probe(assumption: probes.Assumption) -> tuple[bool, str]:
    return probes.renew(assumption), ""


def _plugin_probe(assumption: probes.Assumption) -> tuple[bool, str]:
    library.load()
    return _probe(assumption)


def _failure(name: str) -> tuple[bool, str]:
    model, x = five_failures()[name]
    model, x = model.to(machine.device()).eval(), x.to(machine.device())
    try:
        plugins = bool(library.load())
    except library.Unavailable:  # the report says so once already
        plugins = False
    converted = torch2trt(model, [x], plugins=None if plugins else False, build_cache=False)
    report = verify(model, converted, [x])
    routes = ", ".join(dict.fromkeys(route.route for route in converted.routes))
    return bool(report), f"by way of: {routes}" + ("" if report else f"\n{report}")
