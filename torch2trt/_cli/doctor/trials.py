"""What `doctor` tries on a GPU: every probe and the five failures. `checks` has the rest."""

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
from .five_failures import five_failures
from .isolation import Trial

# A type checker knows these only by their place in the checkout.
assumptions = importlib.import_module("torch2trt.converters.assumptions")
plugin_routes = importlib.import_module("torch2trt.converters.plugin_routes")


def of_probes() -> dict[str, Trial]:
    claims = [*assumptions.of_layers(torch.float32), *assumptions.of_layers(torch.float16)]
    if digest := _plugins_digest():
        kinds = [kind for name, kind in KINDS.items() if library.creator(name) and plugin_routes.runs_here(kind)]
        claims += [plugin_routes.assumption(kind, digest) for kind in kinds]
    return {each.claim: partial(_probe, each) for each in claims}


def of_failures() -> dict[str, Trial]:
    return {name: partial(_failure, name) for name in five_failures()}


def _plugins_digest() -> str | None:
    """Loads the library into this process, if it can. The report says elsewhere why not."""
    try:
        return library.load(()).digest
    except library.Unavailable:
        return None


def _probe(assumption: probes.Assumption) -> tuple[bool, str]:
    _plugins_digest()  # a trial may be its process's first
    return probes.renew(assumption), ""


def _failure(name: str) -> tuple[bool, str]:
    model, x = five_failures()[name]
    model, x = model.to(machine.device()).eval(), x.to(machine.device())
    converted = torch2trt(model, [x], plugins=bool(_plugins_digest()), build_cache=False)
    report = verify(model, converted, [x])
    routes = ", ".join(dict.fromkeys(route.route for route in converted.routes))
    return bool(report), f"by way of: {routes}" + ("" if report else f"\n{report}")
