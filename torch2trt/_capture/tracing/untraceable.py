"""Words for an error that a model raises while it is traced, but not in eager."""

from __future__ import annotations

import copy
import traceback

import torch

from ..._base.errors import Location, Problem
from ..._ir.quantization import OBSERVER_ADVICE
from .recorder import OPAQUE_ADVICE


def explained(error: BaseException, where: Location, model: object, is_dynamic: bool) -> Problem:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(frame.f_globals.get("__name__") == "torch.ao.quantization.observer" for frame in frames):
        return Problem("This observer is on, so each call changes its scale.", where, OBSERVER_ADVICE)
    if any(frame.f_code is copy.deepcopy.__code__ for frame in frames):
        what = "This makes a deep copy during the call, which cannot be traced."
        return Problem(what, where, _advice_for_a_copy(model))
    summary = (str(error).strip().splitlines() or [""])[0]
    what = f"This runs in eager but cannot be traced ({type(error).__name__}: {summary})."
    hint = "A dynamic size is not a Python int while it is traced. " if is_dynamic else ""
    return Problem(what, where, hint + OPAQUE_ADVICE)


def _advice_for_a_copy(model: object) -> str:
    """A library's predictor copies the network that it wraps, as it sets itself up."""
    children = [name for name, _ in model.named_children()] if isinstance(model, torch.nn.Module) else []
    network = f"its .{children[0]}" if len(children) == 1 else "that network"
    return (
        f"If this object wraps a network with steps of its own before and after it, convert {network} in its place.\n"
        "Otherwise make the copy in __init__, or use clone() for a tensor."
    )
