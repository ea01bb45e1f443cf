"""Capture runs a saved program itself. This holds its results to those of torch's own interpreter."""

from __future__ import annotations

import contextlib
from typing import Sequence

from ..._base.errors import Location, Problem
from ..patching import patched
from ..rehearsal.runs import Rehearsal, Run
from .replay import agree


def difference_from_torchs_interpreter(rehearsal: Rehearsal, runs: Sequence[Run]) -> Problem | None:
    for run in runs if rehearsal.programs.were_called else ():
        own = Run(run.label, run.inputs, run.lengths, is_sample=run.is_sample)
        with patched([(rehearsal.sandbox, "around", contextlib.nullcontext)]):
            rehearsal.perform(own)
        if own.structure != run.structure or not all(map(agree, run.results, own.results)):
            what = f"Capture's reading of this saved program differs from PyTorch's on {run.label}."
            return Problem(what, Location(), "Convert the original nn.Module.")
    return None
